"""Inputs with one letter changed. Accounts that agree on all real inputs may part on these.

A language may fix a count by the position alone, for example, and only edited inputs then show
which of the two a model uses.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells

_DELETED = 1 / 4


def edited(sample: Sample, size: int, rng: np.random.Generator, is_mild: bool = False) -> Sample:
    """Return up to `size` different inputs, each one edit away from one of the sample's."""
    real = sample.batch
    batch = real.take(np.resize(rng.permutation(len(real)), size))
    return sample.of(with_one_edit(batch, real, rng, is_mild).distinct())


def with_one_edit(
    batch: Batch, real: Batch, rng: np.random.Generator, is_mild: bool = False
) -> Batch:
    """Return each sequence with one letter replaced by another of `real`, or now and then deleted.

    If the edit `is_mild`, the new letter is one that `real` has after the same token, and a letter
    that has no such other is deleted.
    """
    symbols = batch.symbols.copy()
    marks = np.where(batch.vocab.sigma[symbols], rng.random(len(symbols)), np.inf)
    least = np.minimum.reduceat(marks, batch.starts).clip(max=1)
    cells = np.flatnonzero(marks <= least[batch.sequence])
    others = _other_letters(batch, cells, real, rng, is_mild)
    symbols[cells[others >= 0]] = others[others >= 0]
    is_deleted = rng.random(len(cells)) < _DELETED
    if is_mild:
        is_deleted |= others < 0
    gone = cells[is_deleted & (batch.lengths[batch.sequence[cells]] > 1)]
    lengths = batch.lengths - np.bincount(batch.sequence[gone], minlength=len(batch))
    return replace(batch, symbols=np.delete(symbols, gone), lengths=lengths)


def _other_letters(
    batch: Batch, cells: Cells, real: Batch, rng: np.random.Generator, is_mild: bool
) -> Int[np.ndarray, "n"]:
    """Draw another letter for each cell, or -1 if there is none."""
    size = len(real.vocab)

    def keys(own: Batch) -> Int[np.ndarray, "cell"]:
        before = np.where(own.place > 0, np.roll(own.symbols, 1), size)
        return before * size + own.symbols if is_mild else own.symbols

    seen, wanted = np.unique(keys(real)[real.vocab.sigma[real.symbols]]), keys(batch)[cells]
    first, end = (np.searchsorted(seen, (wanted // size + k) * size) for k in (0, 1))
    has_others = end - first > 1
    if not has_others.any():
        return np.full(len(cells), -1)
    options = np.where(has_others, end - first, 2)
    moved = (np.searchsorted(seen, wanted) - first + rng.integers(1, options)) % options
    return np.where(has_others, seen[(first + moved).clip(max=len(seen) - 1)] % size, -1)
