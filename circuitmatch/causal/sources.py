"""Drawing interventions: which cells are set, and the source cell of each."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.causal.counterfactuals import Counterfactuals, Interchange
from circuitmatch.causal.hypothesis import Context, Steps
from circuitmatch.causal.metric import is_testable
from circuitmatch.causal.ranges import Ranges
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch

CellMask = Bool[np.ndarray, "cell"]
Sources = Int[np.ndarray, "cell"]
"""For each base cell, a cell of a source sample, or -1."""
Draw = Callable[[np.random.Generator], Interchange]

REACH = 3
"""The farthest that a source lies from its base's position. Attention divides a count by the
position, so a far source has another scale."""
_DENSITY = 0.1, 0.6
_REDRAWS = 8
_TRIES = 6


class Sampler:
    """Draws interventions on `size` bases from `pool`, with sources from the same pool.

    `shifted` gives the pool at later position ids, if the model answers the same there. With
    `is_whole`, the pool is all the inputs that there are, so each base is an independent trial.
    """

    def __init__(
        self,
        pool: Sample,
        size: int,
        rng: np.random.Generator,
        shifted: Callable[[], Sample | None] = lambda: None,
        is_whole: bool = False,
    ) -> None:
        origin = np.resize(rng.permutation(np.unique(pool.batch.sequence[pool.answered])), size)
        self.pool, self.base, self.ranges = pool, pool.of(pool.batch.take(origin)), Ranges(pool)
        self.own = pool.batch.cells(origin)
        """Each base cell's place in the pool."""
        self._units = np.arange(size) if is_whole else origin
        self._shifted, self._seed = shifted, rng.integers(2**32)
        self._draws: dict[tuple[Steps, Context], Draw] = {}

    def data(self, *interchanges: Interchange) -> Counterfactuals:
        return Counterfactuals(self.base, self.ranges, self._units, interchanges)

    def single(self, steps: Steps, context: Context, rng: np.random.Generator) -> Counterfactuals:
        """Interventions on one variable, from the first kind of source that can test it."""
        found = {}
        for draw in self._kinds(steps, context):
            found[draw] = data = self._balanced(partial(lambda x: self.data(x(rng)), draw))
            if is_testable(data) and data.changed.sum() >= np.sum(data.answers == UNDEFINED):
                break
        best = self._draws[steps, context] = max(found, key=lambda x: found[x].changed.sum())
        return found[best]

    def joint(
        self, variables: Sequence[tuple[Steps, Context]], rng: np.random.Generator
    ) -> Counterfactuals:
        """Each base has a random subset of the variables set, each from sources of its own."""
        for variable in set(variables) - self._draws.keys():
            self.single(*variable, np.random.default_rng(self._seed))

        def draw() -> Counterfactuals:
            marks = rng.random((len(variables), len(self.base.batch)))
            chosen = ((marks < 0.5) | (marks == marks.min(0)))[:, self.base.batch.sequence]
            data = self.data(*(self._draws[x](rng) for x in variables))
            pairs = zip(data.interchanges, chosen, strict=True)
            return data.with_sources(np.where(own, x.cells, -1) for x, own in pairs)

        return self._balanced(draw)

    def match(
        self,
        source: Sample,
        allowed: CellMask,
        context: Context,
        rng: np.random.Generator,
        labels: Int[np.ndarray, "cell"] | int = 0,
    ) -> Sources:
        """For each base cell, another allowed cell near its position id, with the same context.

        `source` is the pool or a shifted copy. The two cells must also have equal `labels`.
        """
        batch, place = source.batch, self.base.batch.place
        shared = labels * len(batch.vocab) + batch.symbols * ("token" in context)
        shared = shared * (int(batch.lengths.max()) + 3 * REACH) + REACH
        keys = shared + batch.place + batch.offsets[batch.sequence]
        cells = np.flatnonzero(allowed)
        cells = cells[np.argsort(keys[cells], kind="stable")]
        keys, found = keys[cells], np.full(len(place), -1)
        reach = np.minimum(1 + place // 6, REACH) * ("position" not in context)
        for _ in range(_TRIES if len(cells) else 0):
            rows = np.flatnonzero(found < 0)
            wanted = shared[self.own[rows]] + place[rows]
            wanted += rng.integers(-reach[rows], reach[rows] + 1)
            first, last = (np.searchsorted(keys, wanted, side) for side in ("left", "right"))
            drawn = cells[rng.integers(first, np.maximum(last, first + 1)).clip(max=len(cells) - 1)]
            found[rows] = np.where((last > first) & (drawn != self.own[rows]), drawn, -1)
        return found

    def _kinds(self, steps: Steps, context: Context) -> Iterator[Draw]:
        """A model computes a step only where it is needed, so both cells must need it."""
        needs = self.pool.needs(steps)

        def matched(source: Sample, rng: np.random.Generator) -> Interchange:
            return self._some(steps, source, self.match(source, needs, context, rng), rng)

        def relabelled(rng: np.random.Generator) -> Interchange:
            twins, plausible = self._twins
            same = (twins.batch.symbols == self.base.batch.symbols) | ("token" not in context)
            cells = np.where(plausible & same & twins.needs(steps), np.arange(len(same)), -1)
            return self._some(steps, twins, cells, rng)

        yield partial(matched, self.pool)
        # Sources at the same place never differ in a step that depends on the place alone.
        if "position" in context and (shifted := self._shifted()):
            yield partial(matched, shifted)
        # For copying, a symbol from an unrelated sequence leaves the program without an answer.
        if self.pool.readout.mode == "token":
            yield relabelled

    def _some(
        self, steps: Steps, source: Sample, cells: Sources, rng: np.random.Generator
    ) -> Interchange:
        """A random subset of each base's cells, and at least one. Setting them all would also
        move a step that is held one position away."""
        batch = self.base.batch
        marks = np.where(self.base.needs(steps) & (cells >= 0), rng.random(len(cells)), np.inf)
        least = np.minimum.reduceat(marks, batch.starts).clip(max=1)
        limit = np.maximum(rng.uniform(*_DENSITY, len(batch)), least)[batch.sequence]
        return Interchange(steps, source, np.where(marks <= limit, cells, -1))

    def _balanced(self, draw: Callable[[], Counterfactuals]) -> Counterfactuals:
        """Redraw until both outcomes are common. Only the program's outputs are looked at."""
        data, size = draw(), len(self.base.batch)

        def tally(x: Counterfactuals) -> Int[np.ndarray, "stratum seq"]:
            return np.stack([np.bincount(x.sequence[y], minlength=size) for y in x.strata[:2]])

        counts = tally(data)
        for _ in range(_REDRAWS):
            totals = np.where([True, bool(data.touched.any())], np.count_nonzero(counts, 1), size)
            if totals.min() >= size / 3:
                break
            more = tally(other := draw())
            better = more[totals.argmin()] > counts[totals.argmin()]
            if not better.any():
                break
            counts[:, better], cells = more[:, better], better[self.base.batch.sequence]
            pairs = zip(other.interchanges, data.interchanges, strict=True)
            data = data.with_sources(np.where(cells, x.cells, y.cells) for x, y in pairs)
        return data

    @cached_property
    def _twins(self) -> tuple[Sample, CellMask]:
        """Each base with its own symbols of Sigma permuted, and the cells of those that the
        program treats like real inputs: it answers, and predicts the next token, as before."""
        batch, rng, rows = self.base.batch, np.random.default_rng(self._seed), []
        for n in range(len(batch)):
            used, label = np.unique(batch.row(n), return_inverse=True)
            used[batch.vocab.sigma[used]] = rng.permutation(used[batch.vocab.sigma[used]])
            rows.append(used[label])
        twins = self.base.of(Batch.from_symbols(batch.vocab, rows))

        def foresees(sample: Sample) -> CellMask:
            following = batch.vocab.id_array[np.roll(sample.batch.symbols, -1)]
            return (sample.answers == following) & ~batch.is_last

        odd = (self.base.answers == UNDEFINED) != (twins.answers == UNDEFINED)
        odd |= foresees(self.base) & ~foresees(twins)
        return twins, ~np.logical_or.reduceat(odd, batch.starts)[batch.sequence]
