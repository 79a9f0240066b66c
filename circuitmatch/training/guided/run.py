"""A training run towards a program."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.vocab import BOS
from circuitmatch.errors import InputError, Notice
from circuitmatch.tasks import Task
from circuitmatch.tasks.task import Defaults
from circuitmatch.training.data import Data, digest
from circuitmatch.training.guided.guide import Guide
from circuitmatch.training.guided.layout import Layout
from circuitmatch.training.objective import Labelled
from circuitmatch.training.recipe import FITS, GUIDED, Recipe
from circuitmatch.training.run import TrainingRun
from circuitmatch.training.strings import lengthened

HOLDS = 0.95
"""The objective holds if the labels are fitted, and both kinds of intervention reach this."""

_SEQUENCES = 512
_LONGER_TOKENS = 200_000


class GuidedRun(TrainingRun):
    """`given` is the recipe as the user gave it, with the sizes that were left open still so."""

    _is_tied = False

    def __init__(self, data: Data, given: Recipe, towards: Program, device: torch.device) -> None:
        if towards.vocab not in (None, data.vocab):
            raise InputError(f"{towards.name} has another vocabulary than the labels' program")
        rng = np.random.default_rng([given.seed, 0, 1])
        labelled = data.label(data.draw(_SEQUENCES, data.bins[0], rng))
        classes = towards.classes or (data.readout.classes if data.readout else None)
        towards = replace(towards, vocab=data.vocab, classes=classes)
        self.layout = layout = Layout(towards, data.context, labelled.score)
        own = Labelled.by_program(Sample(layout.program, layout.readout, labelled.batch))
        _check_labels(labelled, own, towards)
        if given.positions in ("rope", "alibi"):
            raise InputError(
                f"training towards a program needs heads that weigh all distances alike, which "
                f"{given.positions} prevents; give --positions ape or nope"
            )
        if given.positions == "nope" and (layout.position_width or layout.periods):
            raise InputError(
                "the program reads positions or distances, so it needs --positions ape"
            )
        if given.dropout or given.penalty or given.optimizer == "adamw":
            raise InputError("training towards a program has no dropout, no penalty and no AdamW")
        # What the labels ask beyond the program's answers is left to a head of its own.
        spare = int((labelled.covered & ~own.covered).any())
        self._everywhere = not spare and not any(x.table for x in layout.heads)
        shape = layout.shape(given.layers, given.heads, given.d_model, spare)
        assert GUIDED.lr and data.recipe.max_length
        recipe = given.filled(Defaults(*shape, GUIDED.lr), data.recipe.max_length)
        recipe, self.period = replace(recipe, optimizer="soap"), layout.period
        super().__init__(data, recipe, device)
        self.identity["towards"] = digest(str(towards))

    def _prepare(self) -> None:
        rng, data = np.random.default_rng([self.recipe.seed, 0, 2]), self.data
        short = data.draw(max(_LONGER_TOKENS // data.context, 16), data.bins[0], rng)
        # The edge of the counts that are seen is learnt worst, so it is put beyond the context.
        margin = data.context * (self.recipe.bins - 1) // (4 * self.recipe.bins)
        if data.task and data.task.near_misses:
            # Joined words would nearly all be outside the language from early on.
            size = data.context + margin
            longer = replace(data.task, max_length=size).sample(len(short), (size // 2, size), rng)
            longer = longer.with_vocab(data.vocab)
        else:
            longer = lengthened(short, data.context + margin, rng)
        self.guide = Guide(self.model, self.layout, longer, self._everywhere)

    def finished(self) -> Any:
        return self.guide.network.exported()

    def _loss(self, labelled: Labelled, rng: np.random.Generator) -> Float[Tensor, ""]:
        return self.guide.loss(labelled, rng)

    def _update(self) -> None:
        self.guide.network.constrain()
        super()._update()
        self.guide.network.constrain(gradients=False)

    def _record(self) -> dict[str, Any]:
        rng, data = np.random.default_rng([self.recipe.seed, 0, 3]), self.data
        found = self.guide.measure(data.held_out(_SEQUENCES, data.bins[0], rng), rng)
        least = min([found["resampled"], *found["interchange"].values()])
        holds = least >= HOLDS and self.measure(self.held_out[0])[0] >= FITS
        about = {"program": str(self.layout.written), "truth": self.layout.truth}
        return {"towards": {**about, **found, "holds": bool(holds)}}


def with_bos(source: Task | Program, towards: Program) -> tuple[Task | Program, Program]:
    """Add `<bos>`, which heads need, if no index ranges over it and so no answer changes."""
    if isinstance(source, Task) or not any(x.has(s.Count) for x in towards.expressions):
        return source, towards
    vocab, indices = source.vocab or towards.vocab, [*_indices(source), *_indices(towards)]
    is_shared = towards.vocab in (None, vocab)
    if not vocab or BOS in vocab or not is_shared or not all(x.in_sigma for x in indices):
        return source, towards
    vocab = vocab.with_bos()
    note = f"Heads need {BOS}, so it was added with the id {vocab.ids[-1]}. Start inputs with it."
    warnings.warn(note, Notice, stacklevel=3)
    return source.with_vocab(vocab), towards.with_vocab(vocab)


def _indices(program: Program) -> Iterator[s.Index]:
    yield from (index for step in program.steps for index in step.indices)
    yield from (x.index for x in program.outputs if x.index)
    nodes = (node for expr in program.expressions for node in expr.walk())
    yield from (x.index for x in nodes if isinstance(x, s.Quantifier))


def _check_labels(labelled: Labelled, own: Labelled, towards: Program) -> None:
    name, both = towards.name or "the program", labelled.covered & own.covered
    is_apart = labelled.covered.any() and not both.any()
    if (labelled.score, labelled.allowed.shape) != (own.score, own.allowed.shape) or is_apart:
        raise InputError(
            f"{name} does not answer as the labels do (score {labelled.score}, with "
            f"{labelled.allowed.shape[1]} logits); give it predict and score lines that match"
        )
    batch, wrong = own.batch, np.flatnonzero(both & (labelled.allowed != own.allowed).any(1))
    if len(wrong):
        cell = wrong[batch.place[wrong].argmin()]
        shown = " ".join(batch.tokens(batch.sequence[cell])[: batch.place[cell] + 1])
        raise InputError(
            f"{name} contradicts the labels at {len(wrong):,} of {both.sum():,} positions, as "
            f"after {shown}; to train on its own answers, give it in the place of the task too"
        )
