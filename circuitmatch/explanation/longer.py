"""Inputs beyond the training lengths, in ranges."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from circuitmatch.alignment.binding import Binding
from circuitmatch.alignment.inputs import Inputs, Lengths, draw_for
from circuitmatch.alignment.settings import Settings
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.explanation.scoring import affordable, effort

MOST_TOKENS = 1_024
"""The most in an input that is drawn from a task, whatever the model's context."""

_RANGES = 3
_LEAST_IN_RANGE = 10
_WORK, _MOST, _LEAST = 3e10, 192, 16
_SPLIT_FROM = 64


@dataclass(frozen=True)
class Range:
    """Repairs are chosen on `selection` and measured on `test`, which may be the same."""

    lengths: Lengths
    whole: Sample
    selection: Sample
    test: Sample


@dataclass(frozen=True)
class Longer:
    ranges: list[Range]
    source: str
    unit: Literal["task length", "tokens"]
    trained: Lengths
    """The lengths of the verdict, in the same unit."""


def from_task(bound: Binding, inputs: Inputs, settings: Settings) -> Longer | None:
    """Twice and three times the training lengths, and from there to the model's context."""
    if inputs.record.source != "task" or bound.task is None:
        return None
    task, high = bound.task.over(inputs.select.batch.vocab), inputs.record.lengths[1]
    task = replace(task, max_length=MOST_TOKENS) if task.any_length else task
    context = min(bound.model.cfg.n_ctx, MOST_TOKENS)
    last = max(n for n in task.lengths_in((1, task.max_length)) if task.tokens_at(n) <= context)
    # A few lengths more are not worth a range of their own.
    ends = [high, *(k * high for k in (2, 3) if (k + 0.5) * high < last), max(last, high)]
    spans = [(a + 1, b) for a, b in pairwise(ends) if task.lengths_in((a + 1, b))]
    rng, bound = settings.rng("longer"), replace(bound, task=task)
    batches = {
        x: draw_for(bound, max(int(_MOST * min(effort(bound.model, settings), 1)), _LEAST), x, rng)
        for x in spans
    }
    return _longer(bound, inputs, batches, rng, f"the task {task.name}", "task length")


def from_batch(
    bound: Binding, inputs: Inputs, batch: Batch, name: str, settings: Settings
) -> tuple[Longer | None, list[str]]:
    """Those of the user's inputs that are longer than any of the verdict's, and notes on them."""
    longest, distinct = _tokens(inputs)[1], batch.distinct()
    batch = distinct.take(np.flatnonzero(distinct.lengths > longest))
    notes = [
        f"Of the {len(distinct):,} longer inputs, {len(distinct) - len(batch):,} were left out: "
        f"they have at most {longest} tokens, as the inputs of the verdict do."
    ] * (len(batch) < len(distinct))
    if not len(batch):
        return None, notes
    ranges = np.clip(len(batch) // _LEAST_IN_RANGE, 1, _RANGES)
    cuts = np.unique(np.quantile(batch.lengths, np.arange(1, ranges + 1) / ranges, method="lower"))
    which = np.searchsorted(cuts, batch.lengths)
    parts = (batch.take(np.flatnonzero(which == k)) for k in range(len(cuts)))
    batches = {(int(x.lengths.min()), int(x.lengths.max())): x for x in parts}
    found = _longer(bound, inputs, batches, settings.rng("longer"), name, "tokens")
    return found, notes + ["The program has no answer on the longer inputs."] * (not found)


def _tokens(inputs: Inputs) -> Lengths:
    lengths = np.concatenate([x.batch.lengths for x in (inputs.select, inputs.report)])
    own = (
        inputs.record.lengths if inputs.record.unit == "tokens" else (lengths.min(), lengths.max())
    )
    return int(own[0]), int(own[1])


def _longer(
    bound: Binding,
    inputs: Inputs,
    batches: dict[Lengths, Batch],
    rng: np.random.Generator,
    source: str,
    unit: Literal["task length", "tokens"],
) -> Longer | None:
    ranges = []
    for span, batch in batches.items():
        sample = inputs.select.of(batch.take(rng.permutation(len(batch))[: 2 * _MOST]))
        if not len(sample.answered):
            continue
        sample = affordable(bound.model, sample, _WORK, _MOST, _LEAST)
        n = len(sample.batch)
        halves = [sample.of(sample.batch.take(np.arange(k, n, 2))) for k in (0, 1)]
        ranges.append(Range(span, sample, *(halves if n >= _SPLIT_FROM else [sample] * 2)))
    trained = _tokens(inputs) if unit == "tokens" else inputs.record.lengths
    return Longer(ranges, source, unit, trained) if ranges else None
