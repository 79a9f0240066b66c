"""Attention that reads just the given positions, with the weights that a head gives them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from circuitmatch.heads.pairs import Mask, Pairs, Weights
from circuitmatch.heads.readings import Reading
from circuitmatch.heads.weighings import Weighing

_ROUNDS = 12
_PRIOR = 1e-9
_NEGLIGIBLE = 1 / 50


@dataclass(frozen=True, eq=False)
class Pattern:
    """A key's weight is a product of table entries, and the weights of a query sum to 1."""

    reading: Reading
    weighing: Weighing
    tables: list[Float[np.ndarray, "entry"]]
    sink: tuple[float, float]
    """The first token weighs `a + b * n` beside `n` keys, so the head may sum or average."""
    reach: int | None = None
    """The farthest that the head's own mask lets it see, which holds for the first token too."""

    @classmethod
    def fit(
        cls,
        reading: Reading,
        weighing: Weighing,
        pairs: Pairs,
        attention: Weights,
        reach: int | None = None,
    ) -> "Pattern":
        """Fit the tables to the attention on those positions (iterative proportional fitting)."""
        mask = reading.mask(pairs) | _sinks(pairs, reach)
        pairs, attention = pairs.where(mask), attention[mask]
        mass, count = pairs.total(attention)[pairs.row], pairs.total(~pairs.is_sink)
        # Keys that a query weighs alike are fitted as one, which starts with their number.
        alike = 2 * pairs.row + pairs.is_sink
        for at, size in weighing.tables(pairs):
            alike = alike * size + at
        _, first, group, times = np.unique(alike, True, True, True)
        pairs, attention = pairs.where(first), np.bincount(group, attention)
        entries, mass = weighing.tables(pairs), mass[first]
        tables = [np.ones(size) for _, size in entries]
        seen = [np.bincount(at, attention, size) + _PRIOR for at, size in entries]
        weights = times.astype(float)
        resting = _resting(pairs, count, sink := _sink(pairs, attention, weights, count))
        for turn in range(_ROUNDS):
            for k, (at, size) in enumerate(entries):
                shares = pairs.normalised(weights * resting)
                step = seen[k] / (np.bincount(at, shares * mass, size) + _PRIOR)
                tables[k] *= step
                weights *= step[at]
            if turn % 4 == 1:
                resting = _resting(pairs, count, sink := _sink(pairs, attention, weights, count))
        return cls(reading, weighing, tables, sink, reach)

    def weights(self, pairs: Pairs) -> Weights:
        mask = self.reading.mask(pairs) | _sinks(pairs, self.reach)
        own, found = pairs.where(mask), np.zeros(len(mask))
        weights = _resting(own, own.total(~own.is_sink), self.sink)
        for table, (at, _) in zip(self.tables, self.weighing.tables(own), strict=True):
            weights *= table[at]
        found[mask] = own.normalised(weights)
        return found


def _sinks(pairs: Pairs, reach: int | None) -> Mask:
    return pairs.is_sink if reach is None else pairs.is_sink & (pairs.distance <= reach)


def _resting(pairs: Pairs, count: Float[np.ndarray, "query"], sink: tuple[float, float]) -> Weights:
    return np.where(pairs.is_sink, (sink[0] + sink[1] * count).clip(1e-9)[pairs.row], 1.0)


def _sink(
    pairs: Pairs, attention: Weights, weights: Weights, count: Float[np.ndarray, "query"]
) -> tuple[float, float]:
    """Return a line through the weights that the first token would need, if one fits."""
    rest, read, own, others = (
        pairs.total(x * side)
        for x in (attention, weights)
        for side in (pairs.is_sink, ~pairs.is_sink)
    )
    usable = np.minimum(rest, read) > _NEGLIGIBLE / 20
    if len(np.unique(count[usable])) < 2:
        return 1.0, 0.0
    needed, n = (rest * others)[usable] / (read * own)[usable], count[usable]
    slope, start = np.polyfit(n, needed, 1)
    if np.var(needed - start - slope * n) > _NEGLIGIBLE * np.var(needed):
        return 1.0, 0.0
    return float(start), float(slope)
