"""Inputs beyond the training lengths, in ranges. Each range is divided as the other inputs are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from circuitmatch import tasks
from circuitmatch.crasp import Program
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.names import readable
from circuitmatch.errors import InputError
from circuitmatch.experiment import drawing
from circuitmatch.experiment.binding import Binding, bind
from circuitmatch.experiment.criteria import FEWEST_TO_SPLIT
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.sizes import LONGER, LONGEST_DRAWN
from circuitmatch.experiment.splits import Splits
from circuitmatch.models import Model
from circuitmatch.records.base import Lengths, Unit
from circuitmatch.tasks import Task

_MOST_RANGES = 3
_DRAWS_EACH = 8
"""If each string was drawn this many times on average, hardly any can have been missed."""
_LEAST_IN_RANGE = 2 * FEWEST_TO_SPLIT


@dataclass(frozen=True)
class Longer:
    """Each split's part of every range. A range with too few inputs to divide is whole in both."""

    selection: dict[Lengths, Sample]
    test: dict[Lengths, Sample]
    source: str
    unit: Unit
    trained: Lengths
    """The lengths of the verdict, in the same unit."""
    is_whole: bool = False
    """Whether they are all the strings that a small language has at those lengths."""

    def parts(self, lengths: Lengths) -> list[Sample]:
        """Return the samples that make up a range, with each input once."""
        return list(dict.fromkeys([self.selection[lengths], self.test[lengths]]))


def read_longer(
    model: Model,
    program: Program,
    task: str | Task | None,
    sequences: Sequences | None,
    settings: Settings,
) -> Binding | None:
    """Read the user's longer inputs. That comes first, so that a fault in them costs no time."""
    if sequences is None:
        return None
    if task and not (program.vocab or model.vocab):
        program = program.with_vocab((task if isinstance(task, Task) else tasks.get(task)).vocab)
    try:
        return bind(model, program, None, sequences, settings)
    except InputError as error:
        raise InputError(f"the longer inputs: {error}") from None


def like_the_others(longer: Binding | None, splits: Splits) -> Binding | None:
    """Do to the ends of the longer inputs what was done to those of the verdict's."""
    try:
        return longer and longer.under(splits.ends)
    except InputError as error:
        raise InputError(f"the longer inputs: {error}") from None


def drawn_longer(splits: Splits) -> Longer | None:
    """Draw twice and three times the training lengths, and from there to the model's context."""
    bound, settings = splits.bound, splits.settings
    if splits.source != "task" or bound.task is None:
        return None
    task, high = bound.task.over(splits.test.sample.batch.vocab), splits.lengths[1]
    task = replace(task, max_length=LONGEST_DRAWN) if task.any_length else task
    context = min(bound.model.cfg.n_ctx, LONGEST_DRAWN)
    last = max(n for n in task.lengths_in((1, task.max_length)) if task.tokens_at(n) <= context)
    # A few lengths more are not worth a range of their own.
    ends = [high, *(k * high for k in (2, 3) if (k + 0.5) * high < last), max(last, high)]
    spans = [(a + 1, b) for a, b in pairwise(ends) if task.lengths_in((a + 1, b))]
    rng, size = settings.rng("longer"), LONGER.scaled(min(settings.effort(bound.model), 1)).most
    batches = {x: drawing.from_task(replace(bound, task=task), size, x, rng) for x in spans}
    is_whole = splits.test.is_whole and all(_DRAWS_EACH * len(x) <= size for x in batches.values())
    selection, test = _divided(splits, batches, rng, is_whole)
    if not test:
        return None
    source = f"the task {task.name}"
    return Longer(selection, test, source, "task length", splits.lengths, is_whole)


def given_longer(splits: Splits, given: Binding) -> tuple[Longer | None, list[str]]:
    """Return those of the user's inputs that are longer than any of the verdict's, with notes."""
    assert given.batch is not None
    trained, notes = _tokens(splits), [f"Longer inputs: {readable(x)}" for x in given.notes]
    distinct = given.batch.with_vocab(splits.test.sample.batch.vocab).distinct()
    batch = distinct.take(np.flatnonzero(distinct.lengths > trained[1]))
    if len(batch) < len(distinct):
        notes.append(
            f"Of the {len(distinct):,} longer inputs, {len(distinct) - len(batch):,} were left "
            f"out: they have at most {trained[1]} tokens, as the inputs of the verdict do."
        )
    if not len(batch):
        return None, notes
    ranges = np.clip(len(batch) // _LEAST_IN_RANGE, 1, _MOST_RANGES)
    cuts = np.unique(np.quantile(batch.lengths, np.arange(1, ranges + 1) / ranges, method="lower"))
    which = np.searchsorted(cuts, batch.lengths)
    parts = (batch.take(np.flatnonzero(which == k)) for k in range(len(cuts)))
    batches = {(int(x.lengths.min()), int(x.lengths.max())): x for x in parts}
    selection, test = _divided(splits, batches, splits.settings.rng("longer"))
    if not test:
        return None, [*notes, "The program has no answer on the longer inputs."]
    source = readable(given.name) or "the given sequences"
    return Longer(selection, test, source, "tokens", trained), notes


def _tokens(splits: Splits) -> Lengths:
    if splits.source != "task":
        return splits.lengths
    lengths = np.concatenate([x.sample.batch.lengths for x in (splits.selection, splits.test)])
    return int(lengths.min()), int(lengths.max())


def _divided(
    splits: Splits,
    batches: Mapping[Lengths, Batch],
    rng: np.random.Generator,
    is_whole: bool = False,
) -> tuple[dict[Lengths, Sample], dict[Lengths, Sample]]:
    selection, test, like = {}, {}, splits.test.sample
    for span, batch in batches.items():
        order = rng.permutation(len(batch))
        order = order[: LONGER.count(splits.bound.model, batch.lengths[order])]
        halves = [like.of(batch.take(x)) for x in (order[::2], order[1::2]) if len(x)]
        if is_whole or sum(len(x.answering) for x in halves) < FEWEST_TO_SPLIT:
            halves = [like.of(batch.take(order))] * 2
        if all(len(x.answered) for x in halves):
            selection[span], test[span] = halves
    return selection, test
