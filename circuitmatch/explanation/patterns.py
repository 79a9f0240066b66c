"""Attention that reads just the given positions, with the weights that a head gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.explanation.pairs import Mask, Pairs, Weights, roles

Factor = Literal["token", "distance", "position"] | int
"""What a weight may depend on. A number stands for the distance modulo that number."""
Selector = Callable[[Pairs], Mask]

_ROUNDS = 12
_FARTHEST = 63
_LAST_PLACE = 255
_PRIOR = 1e-9
_NEGLIGIBLE = 0.02


@dataclass(frozen=True, eq=False)
class Pattern:
    """A key's weight is a product of table entries, and the weights of a query sum to 1."""

    selector: Selector
    tables: dict[Factor, Float[np.ndarray, "entry"]]
    sink: tuple[float, float]
    """The first token weighs `a + b * n` beside `n` keys, so the head may sum or average."""

    @classmethod
    def fit(
        cls, selector: Selector, factors: tuple[Factor, ...], pairs: Pairs, attention: Weights
    ) -> "Pattern":
        """By iterative proportional fitting to the attention that falls on those positions."""
        mask = selector(pairs) | pairs.is_sink
        pairs, attention = pairs.where(mask), attention[mask]
        mass, count = pairs.total(attention)[pairs.row], pairs.total(~pairs.is_sink)
        # Keys that a query weighs alike are fitted as one, which starts with their number.
        alike = 2 * pairs.row + pairs.is_sink
        for at, size in (_entries(x, pairs) for x in factors):
            alike = alike * size + at
        _, first, group, times = np.unique(alike, True, True, True)
        pairs, attention = pairs.where(first), np.bincount(group, attention)
        entries, mass = {x: _entries(x, pairs) for x in factors}, mass[first]
        tables = {x: np.ones(size) for x, (_, size) in entries.items()}
        seen = {x: np.bincount(at, attention, size) + _PRIOR for x, (at, size) in entries.items()}
        weights = times.astype(float)
        resting = _resting(pairs, count, sink := _sink(pairs, attention, weights, count))
        for turn in range(_ROUNDS):
            for name, (at, size) in entries.items():
                shares = pairs.normalised(weights * resting)
                step = seen[name] / (np.bincount(at, shares * mass, size) + _PRIOR)
                tables[name] *= step
                weights *= step[at]
            if turn % 4 == 1:
                resting = _resting(pairs, count, sink := _sink(pairs, attention, weights, count))
        return cls(selector, tables, sink)

    def weights(self, pairs: Pairs) -> Weights:
        mask = self.selector(pairs) | pairs.is_sink
        own, found = pairs.where(mask), np.zeros(len(mask))
        weights = _resting(own, own.total(~own.is_sink), self.sink)
        for name, table in self.tables.items():
            weights *= table[_entries(name, own)[0]]
        found[mask] = own.normalised(weights)
        return found


def _entries(factor: Factor, pairs: Pairs) -> tuple[Int[np.ndarray, "pair"], int]:
    """Each pair's entry in the factor's table, and the table's size."""
    if isinstance(factor, int):
        return np.where(pairs.is_sink, factor, pairs.distance % factor), factor + 1
    if factor == "token":
        role, size = roles(pairs.sample)
        return role[pairs.query] * size + role[pairs.key], size**2
    if factor == "distance":
        return np.where(pairs.is_sink, 0, 1 + pairs.distance.clip(max=_FARTHEST)), _FARTHEST + 2
    place = pairs.sample.batch.place.clip(max=_LAST_PLACE)
    return place[pairs.query] * (_LAST_PLACE + 1) + place[pairs.key], (_LAST_PLACE + 1) ** 2


def _resting(pairs: Pairs, count: Float[np.ndarray, "query"], sink: tuple[float, float]) -> Weights:
    return np.where(pairs.is_sink, (sink[0] + sink[1] * count).clip(1e-9)[pairs.row], 1.0)


def _sink(
    pairs: Pairs, attention: Weights, weights: Weights, count: Float[np.ndarray, "query"]
) -> tuple[float, float]:
    """A line through the weights that the first token would need, if one fits."""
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
