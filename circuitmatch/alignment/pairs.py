"""Choosing pairs of inputs. The program is cheap, so many are drawn and the telling ones kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from circuitmatch.alignment.counterfactuals import Pairs, Sources
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.ranges import Ranges
from circuitmatch.alignment.statistics import Mask
from circuitmatch.batch import Batch
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.probes.sample import Sample

CANDIDATES_PER_PAIR = 4
_NEIGHBOURS = 8

Sequences = Int[np.ndarray, "pair"]


@dataclass(frozen=True)
class Pairing:
    """How places are paired. Aligned pairs never differ in a step that depends on `i` alone."""

    shifted: bool = False
    n_ctx: int | None = None
    """Set for a model that tolerates position offsets. Paired places then get the same position
    id, so that a patch moves what was computed from positions, and not the positions."""


def candidates(
    pool: Sample, pairing: Pairing, size: int, steps: Sequence[Steps], rng: np.random.Generator
) -> Pairs:
    """Pairs of the pool's sequences; and relabellings, if those leave too little defined."""
    origin = np.resize(rng.permutation(len(pool.batch)), size)
    if pairing.shifted:
        return _shifted(pool, origin, pairing.n_ctx, rng)
    real, none = Ranges(pool), np.zeros(size, np.int64)
    drawn = (Sources(pool.batch.take(_partners(pool.batch, origin, rng)), none) for _ in range(2))
    pairs = Pairs(real, origin, none, *drawn)
    scored = len(pairs.base.answered)
    defined = (len(pairs.cells) - pairs.counterfactual(x).undefined.sum() for x in steps)
    if all(2 * count >= scored for count in defined):
        return pairs
    relabelled = (Sources(_relabelled(pairs.base.batch, rng), none) for _ in range(2))
    extra = Pairs(real, origin, none, *relabelled)
    return pairs + extra.take(np.flatnonzero(_plausible(extra.base, extra.source)))


def choose(pairs: Pairs, steps: Sequence[Steps], size: int, rng: np.random.Generator) -> Pairs:
    """Take turns among the cases that each score needs, so that no kind of case is swamped."""
    outcomes = [pairs.counterfactual(x) for x in steps]
    cases: list[Mask] = []
    for one in outcomes:
        unique = one.changed & one.distinct
        for other in outcomes:
            if not np.array_equal(one.answers, other.answers):
                unique = unique & (one.answers != other.answers)
        cases += [unique, one.changed, one.unchanged & one.distinct, one.unchanged]
    scored = np.maximum(np.bincount(pairs.pair, minlength=len(pairs)), 1)
    # A pair's turn in a queue is its rank in a draw weighted by its share of such cases.
    turn = np.full(len(pairs), np.inf)
    noise = rng.exponential(size=len(pairs))
    for case in cases:
        share = np.bincount(pairs.pair[case], minlength=len(pairs)) / scored
        useful = np.flatnonzero(share)
        queue = useful[np.argsort(noise[useful] / share[useful], kind="stable")]
        turn[queue] = np.minimum(turn[queue], np.arange(len(queue)))
    useful = np.flatnonzero(np.isfinite(turn))
    return pairs.take(np.sort(useful[np.argsort(turn[useful], kind="stable")[:size]]))


def _partners(batch: Batch, origin: Sequences, rng: np.random.Generator) -> Sequences:
    """Another sequence of the same length, or of a near one where there is none."""
    order = np.argsort(batch.lengths, kind="stable")
    rank, lengths = np.argsort(order)[origin], batch.lengths[order]
    first = np.searchsorted(lengths, batch.lengths[origin])
    last = np.searchsorted(lengths, batch.lengths[origin], side="right")
    alone = last - first < 2
    first = np.where(alone, np.maximum(rank - 1, 0), first)
    last = np.where(alone, np.minimum(rank + _NEIGHBOURS, len(batch)), last)
    drawn = rng.integers(first, np.maximum(last - 1, first + 1))
    return order[np.minimum(drawn + (drawn >= rank), len(batch) - 1)]


def _shifted(pool: Sample, origin: Sequences, n_ctx: int | None, rng: np.random.Generator) -> Pairs:
    """Longer sources, with their ends in line or shifted by any amount that still fits."""
    batch = pool.batch
    own, order = batch.lengths[origin], np.argsort(batch.lengths, kind="stable")
    first = np.searchsorted(batch.lengths[order], own, side="right")
    first = np.minimum(first, np.searchsorted(batch.lengths[order], batch.lengths.max()))

    def draw() -> Sources:
        source = batch.take(order[rng.integers(first, len(batch))])
        spare = source.lengths - own
        anywhere = rng.integers(1, np.maximum(spare, np.minimum(own // 2, _NEIGHBOURS)).clip(1) + 1)
        return Sources(
            source, np.where((spare > 0) & (rng.random(len(own)) < 0.3), spare, anywhere)
        )

    sources, offsets = draw(), np.zeros_like(origin)
    if n_ctx:
        shift = np.minimum(sources.shift, n_ctx - own)
        start = rng.integers(n_ctx - np.maximum(sources.batch.lengths, own + shift) + 1)
        sources, offsets = Sources(sources.batch.with_offsets(start), shift), start + shift
    return Pairs(Ranges(pool), origin, offsets, sources, draw())


def _relabelled(batch: Batch, rng: np.random.Generator) -> Batch:
    """Each sequence with its own symbols of Sigma permuted: for copying, a reordering."""
    rows = []
    for n in range(len(batch)):
        used, label = np.unique(batch.row(n), return_inverse=True)
        free = batch.vocab.sigma[used]
        used[free] = rng.permutation(used[free])
        rows.append(used[label])
    return Batch.from_symbols(batch.vocab, rows)


def _plausible(real: Sample, made: Sample) -> Mask:
    """Made-up sequences that are new, and that the program treats as it does their originals.

    It must have an answer at the same places, and predict the next token wherever it did before.
    """
    batch = real.batch

    def foresees(sample: Sample) -> Mask:
        cells = np.flatnonzero(sample.is_scored)
        following = np.array(batch.vocab.ids)[np.roll(sample.batch.symbols, -1)[cells]]
        found = sample.predictions.tocoo()
        hits = np.zeros(len(batch.symbols), bool)
        hits[cells[found.row[found.col == following[found.row]]]] = True
        return hits & ~batch.is_last & (sample.readout.mode != "label")

    odd = (real.answers == UNDEFINED) != (made.answers == UNDEFINED)
    odd |= foresees(real) & ~foresees(made)
    new = batch.symbols != made.batch.symbols
    return np.add.reduceat(new, batch.starts).astype(bool) & ~np.logical_or.reduceat(
        odd, batch.starts
    )
