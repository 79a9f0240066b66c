"""The program's side of an interchange: what it outputs when steps take a source's values."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array

from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.ranges import Ranges
from circuitmatch.alignment.statistics import Mask, enough
from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp import Borrowed, Trace
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.probes.sample import Sample


@dataclass(frozen=True)
class Counterfactual:
    """One entry for each scored cell of the pairs. The masks are false where it is left out."""

    predictions: csr_array
    answers: Answers
    undefined: Mask
    out_of_range: Mask
    changed: Mask
    unchanged: Mask
    distinct: Mask
    """The answer is not the source's own."""


@dataclass(frozen=True, eq=False)
class Sources:
    """One source a base. Base place `t` is paired with source place `t + shift`."""

    batch: Batch
    shift: Int[np.ndarray, "pair"]

    def take(self, rows: np.ndarray) -> "Sources":
        return Sources(self.batch.take(rows), self.shift[rows])

    def __add__(self, other: "Sources") -> "Sources":
        return Sources(self.batch + other.batch, np.concatenate([self.shift, other.shift]))


@dataclass(frozen=True, eq=False)
class Pairs:
    """Bases drawn from `real.pool`, each with a source, and an unrelated one for chance."""

    real: Ranges
    origin: Int[np.ndarray, "pair"]
    """Each base's sequence in the pool."""
    offsets: Int[np.ndarray, "pair"]
    sources: Sources
    unrelated: Sources
    _cache: dict[Steps, Counterfactual] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.origin)

    def take(self, rows: np.ndarray) -> "Pairs":
        sources, unrelated = self.sources.take(rows), self.unrelated.take(rows)
        return Pairs(self.real, self.origin[rows], self.offsets[rows], sources, unrelated)

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs(
            self.real,
            np.concatenate([self.origin, other.origin]),
            np.concatenate([self.offsets, other.offsets]),
            self.sources + other.sources,
            self.unrelated + other.unrelated,
        )

    @cached_property
    def base(self) -> Sample:
        return self.real.pool.of(self.real.pool.batch.take(self.origin).with_offsets(self.offsets))

    @cached_property
    def source(self) -> Sample:
        return self.real.pool.of(self.sources.batch)

    @cached_property
    def paired(self) -> Int[np.ndarray, "cell"]:
        """The source cell of each base cell, or -1. A shift leaves `<bos>` alone."""
        base, source = self.base.batch, self.sources.batch
        pair, shift = base.sequence, self.sources.shift[base.sequence]
        place = base.place + shift
        inside = (place < source.lengths[pair]) & ((shift == 0) | (base.position > 0))
        return np.where(inside, source.starts[pair] + place, -1)

    @cached_property
    def cells(self) -> Cells:
        """The base cells that are scored: both runs must have an answer there.

        A model need not compute anything at a position of the source that nothing reads.
        """
        cells = self.base.answered[self.paired[self.base.answered] >= 0]
        return cells[self.source.answers[self.paired[cells]] != UNDEFINED]

    @cached_property
    def every_cell(self) -> Cells:
        return np.arange(len(self.paired))

    @cached_property
    def pair(self) -> Int[np.ndarray, "n"]:
        """The pair of each scored cell."""
        return self.base.batch.sequence[self.cells]

    @cached_property
    def sequence(self) -> Int[np.ndarray, "n"]:
        """A number for each different base sequence, at each scored cell."""
        return np.unique(self.origin[self.pair], return_inverse=True)[1]

    @cached_property
    def same_token(self) -> Mask:
        return (
            self.base.batch.symbols[self.cells]
            == self.source.batch.symbols[self.paired[self.cells]]
        )

    @cached_property
    def predictions(self) -> csr_array:
        """The base's own."""
        return self.base.readout.predictions(self.base.trace, self.cells)

    @cached_property
    def _chance_pairs(self) -> "Pairs":
        return Pairs(self.real, self.origin, self.offsets, self.unrelated, self.sources)

    def enough(self, cases: Mask) -> bool:
        return enough(cases, self.sequence)

    def swapped(self, steps: Steps) -> Trace:
        """The base's run with the source's values for these steps."""
        borrowed = Borrowed(self.source.trace, self.paired)
        return self.base.trace.override(dict.fromkeys(steps, borrowed))

    def counterfactual(self, steps: Steps) -> Counterfactual:
        if steps not in self._cache:
            self._cache[steps] = self._outcome(self.swapped(steps), steps)
        return self._cache[steps]

    def define(self, key: Steps, trace: Trace, swapped: Steps) -> None:
        """Give `key` the counterfactual of this run, in which a swap took only some paths."""
        self._cache[key] = self._outcome(trace, swapped)
        self._cache["", *key] = self.chance(swapped)

    def chance(self, steps: Steps) -> Counterfactual:
        """The counterfactual at the same cells, from the unrelated source."""
        key = ("", *steps)
        if key not in self._cache:
            other = self._chance_pairs
            borrowed = Borrowed(other.source.trace, other.paired)
            trace = self.base.trace.override(dict.fromkeys(steps, borrowed))
            self._cache[key] = self._outcome(trace, steps)
        return self._cache[key]

    def differ_in(self, name: str) -> bool:
        """Whether any source gives the step another value where the base needs it."""
        step, points = self.base.program.step(name), self.base.needed[name]
        own, other = (t.step_value(step, points) for t in (self.base.trace, self.swapped((name,))))
        return bool((own != other).any())

    def _outcome(self, trace: Trace, steps: Steps) -> Counterfactual:
        readout = self.base.readout
        predictions = readout.predictions(trace, self.cells)
        answers = readout.answers(predictions)
        undefined = answers == UNDEFINED
        strays = self.real.strays(self.base, trace, steps)[self.cells]
        outside = ~undefined & (strays | self.real.unheard_of(answers))
        valid = ~undefined & ~outside
        changed = answers != self.base.answers[self.cells]
        distinct = answers != self.source.answers[self.paired[self.cells]]
        masks = valid & changed, valid & ~changed, valid & distinct
        return Counterfactual(predictions, answers, undefined, outside, *masks)
