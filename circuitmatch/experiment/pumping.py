"""Making inputs longer or shorter by stretches that they, or others like them, already have.

A stretch runs between two cells of one *kind*, and goes in after a third. Cells of a kind have the
same token and the same place modulo the period, so each pair of neighbours is one that real inputs
have, and every test of the position stays as it is.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.crasp import structure
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells, spans

_FURTHER = 0.5
"""The chance that a stretch goes back over one more cell of its kind."""
_ROUNDS_A_DOUBLING = 24


@dataclass(frozen=True)
class Stretches:
    """One for each sequence. It may be empty."""

    after: Cells
    """Where it would go in."""
    ends: Cells
    sizes: Int[np.ndarray, "seq"]

    def where(self, is_kept: Bool[np.ndarray, "seq"]) -> "Stretches":
        return replace(self, sizes=self.sizes * is_kept)

    @property
    def cells(self) -> tuple[Int[np.ndarray, "n"], Cells]:
        """Each cell of each stretch, after the number of its stretch."""
        return spans(self.ends - self.sizes + 1, self.sizes)


@dataclass(frozen=True)
class Pump:
    batch: Batch
    kinds: Int[np.ndarray, "cell"]

    @classmethod
    def of(cls, sample: Sample, state: Int[np.ndarray, "row cell"] | None = None) -> "Pump":
        """Cells of a kind also agree in each row of `state`."""
        batch = sample.batch
        rows = [batch.symbols, batch.place % structure.period(sample.program)]
        rows += [] if state is None else [*state]
        kinds = np.zeros_like(batch.symbols)
        for row in rows:
            kinds = np.unique(kinds * (np.ptp(row) + 1) + row - row.min(), return_inverse=True)[1]
        plain = Batch(batch.vocab, batch.symbols, batch.lengths, 0 * batch.offsets)
        # Small integers sort in linear time.
        return cls(plain, kinds.astype(np.min_scalar_type(kinds.max())))

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Pump":
        return Pump(self.batch.take(sequences), self.kinds[self.batch.cells(sequences)])

    def __add__(self, other: "Pump") -> "Pump":
        return Pump(self.batch + other.batch, np.concatenate([self.kinds, other.kinds]))

    def stretches(
        self, rng: np.random.Generator, borrows: Bool[np.ndarray, "seq"] | bool = False
    ) -> Stretches:
        """Draw a stretch of each sequence, or one of any sequence where it `borrows`."""
        batch, kinds = self.batch, self.kinds
        order = np.argsort(kinds, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        after = batch.starts + rng.integers(batch.lengths)
        first, last = (np.searchsorted(kinds[order], kinds[after], x) for x in ("left", "right"))
        ends = np.where(borrows, order[rng.integers(first, last)], after)
        before = order[(rank[ends] - rng.geometric(1 - _FURTHER, len(batch))).clip(min=0)]
        special = np.cumsum(~batch.vocab.sigma[batch.symbols])
        is_loop = (kinds[before] == kinds[ends]) & (special[before] == special[ends])
        is_loop &= batch.sequence[before] == batch.sequence[ends]
        return Stretches(after, ends, np.where(is_loop, ends - before, 0))

    def inserted(self, stretches: Stretches) -> "Pump":
        which, copied = stretches.cells
        cells = np.insert(np.arange(len(self.kinds)), stretches.after[which] + 1, copied)
        return self._at(cells, self.batch.lengths + stretches.sizes)

    def shortened(self, rng: np.random.Generator) -> "Pump":
        """Return the sequences, each without one of its stretches."""
        stretches = self.stretches(rng)
        cells = np.delete(np.arange(len(self.kinds)), stretches.cells[1])
        return self._at(cells, self.batch.lengths - stretches.sizes)

    def grown(self, lengths: Int[np.ndarray, "seq"], rng: np.random.Generator) -> "Pump":
        """Return the sequences grown to at most these lengths. Half borrow from the others."""
        pump, borrows = self, rng.random(len(self.batch)) < 0.5
        for _ in range(self.rounds(lengths)):
            drawn = pump.stretches(rng, borrows)
            pump = pump.inserted(drawn.where(pump.batch.lengths + drawn.sizes <= lengths))
        return pump

    def rounds(self, lengths: Int[np.ndarray, "seq"]) -> int:
        """Return how many insertions to try, for the sequences to reach about these lengths."""
        return int(_ROUNDS_A_DOUBLING * np.log2(1 + lengths.mean() / self.batch.lengths.mean()))

    def _at(self, cells: Cells, lengths: Int[np.ndarray, "seq"]) -> "Pump":
        batch = replace(self.batch, symbols=self.batch.symbols[cells], lengths=lengths)
        return Pump(batch, self.kinds[cells])
