"""A short formula of `and`, `or` and `not` that gives a target, from thousands of tests.

Tests are rows of bits. For any place in a formula, the rows where it matters are known, so the
best test to put there, or to join to it, takes one pass over them all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Bool, Int, UInt64

from circuitmatch.discovery.budget import Budget

Bits = UInt64[np.ndarray, "*test word"]
Path = tuple[int, ...]
Offer = tuple[list[Bits], list[float]]
"""Tests and their costs."""

_PATIENCE = 3
# A true part of an `and` misses no true row, however many false ones it lets through; and the
# reverse for an `or`. So candidates are also ranked with either kind of error weighted up.
_WEIGHTS = ((1, 1), (12, 1), (1, 12))


@dataclass(frozen=True)
class Leaf:
    number: int
    holds: bool


@dataclass(frozen=True)
class Join:
    op: str
    parts: tuple["Formula", "Formula"]


Formula = bool | Leaf | Join


def pack(rows: Bool[np.ndarray, "*test n"]) -> Bits:
    packed = np.packbits(rows, axis=-1)
    spare = [(0, 0)] * (rows.ndim - 1) + [(0, -packed.shape[-1] % 8)]
    return np.ascontiguousarray(np.pad(packed, spare)).view(np.uint64)


def unpack(bits: Bits, size: int) -> Bool[np.ndarray, "n"]:
    return np.unpackbits(bits.view(np.uint8), count=size).astype(bool)


def tests_in(formula: Formula) -> list[int]:
    if isinstance(formula, Join):
        return [x for part in formula.parts for x in tests_in(part)]
    return [formula.number] if isinstance(formula, Leaf) else []


class Search:
    """Minimises errors plus the costs of the tests used.

    `fit` is given the rows at which a place in the formula matters, and offers new tests for it.
    """

    def __init__(
        self,
        offer: Offer,
        target: Bool[np.ndarray, "n"],
        care: Bool[np.ndarray, "n"],
        most: int,
        fit: Callable[[Bool[np.ndarray, "n"]], Offer] = lambda _: ([], []),
    ) -> None:
        self._true, self._false = pack(target & care), pack(~target & care)
        self._tests, self._costs = np.zeros((0, len(self._true)), np.uint64), np.zeros(0)
        self._size, self._most, self._fit, self._unit = len(target), most, fit, 1.0
        self._fitted: set[bytes] = set()
        self._counts: dict[int, Int[np.ndarray, "test"]] = {}
        self._budget = Budget(0)
        self._extend(offer)

    def best(self, width: int, unit: float, budget: Budget, start: Formula = False) -> Formula:
        """Return the best formula. `unit` is the number of errors that a cost of 1 is worth."""
        self._budget = budget
        seen: dict[bytes, float] = {}
        beam, stale, self._unit = [start], 0, unit
        result: Formula = min((True, False, start), key=self._loss)
        if start is False and any(self.errors(result)):
            self._refit(False)
        while beam and stale < _PATIENCE and (any(self.errors(result)) or tests_in(result)[1:]):
            found: dict[bytes, Formula] = {}
            for formula in (x for old in beam if budget.left or not seen for x in self._moves(old)):
                budget.spend("formula")
                key = (self.value(formula) & (self._true | self._false)).tobytes()
                if (loss := self._loss(formula)) < seen.get(key, np.inf):
                    seen[key], found[key] = loss, formula
            leader = min(found.values(), key=self._loss, default=result)
            if self._loss(leader) < self._loss(result):
                result, stale = leader, 0
            else:
                stale += 1 if sum(self.errors(result)) else _PATIENCE
            ranked = [
                sorted(found.values(), key=partial(self._loss, weights=w))[:width] for w in _WEIGHTS
            ]
            beam = list(dict.fromkeys(x for some in ranked for x in some))
            if sum(self.errors(result)) and budget.left and self._refit(result):
                beam = list(dict.fromkeys([result, *beam]))
        return result

    def cheaper(self, formula: Formula, width: int, budget: Budget) -> Formula:
        """Return a cheaper formula that is as right, if one is found.

        Two cheap tests may do for its dearest, and no single move finds both.
        """
        dearest = max(tests_in(formula), key=self._costs.__getitem__)
        cost, self._costs[dearest] = self._costs[dearest], self._size
        other = self.best(width, self._unit, budget, formula)
        self._costs[dearest] = cost
        is_as_right = sum(self.errors(other)) <= sum(self.errors(formula))
        return min(formula, other, key=self._loss) if is_as_right else formula

    def _extend(self, offer: Offer) -> None:
        if offer[0]:
            self._tests = np.vstack([self._tests, *offer[0]])
            self._costs, self._counts = np.append(self._costs, offer[1]), {}

    def _refit(self, formula: Formula) -> bool:
        """Ask for tests to put in place of each that it has, and to join to the whole."""
        leaves = (path for path, node in _nodes(formula) if not isinstance(node, Join))
        places, size = [self._matters(formula, x) for x in leaves], len(self._costs)
        if isinstance(formula, Leaf):
            places += [self.value(formula), ~self.value(formula)]
        for rows in (x & (self._true | self._false) for x in places):
            is_right = not _ones(rows & (self.value(formula) ^ self._true))
            if rows.tobytes() not in self._fitted and not is_right:
                self._fitted.add(rows.tobytes())
                self._extend(self._fit(unpack(rows, self._size)))
        return len(self._costs) > size

    def _matters(self, formula: Formula, path: Path) -> Bits:
        return self.value(_put(formula, path, True)) & ~self.value(_put(formula, path, False))

    def value(self, formula: Formula) -> Bits:
        if isinstance(formula, Join):
            a, b = map(self.value, formula.parts)
            return a & b if formula.op == "and" else a | b
        bits = (
            self._tests[formula.number] if isinstance(formula, Leaf) else ~np.zeros_like(self._true)
        )
        return bits if (formula.holds if isinstance(formula, Leaf) else formula) else ~bits

    def errors(self, formula: Formula) -> tuple[int, int]:
        """Count the true rows that are missed, and the false rows that are let through."""
        value = self.value(formula)
        return int(_ones(self._true & ~value)), int(_ones(self._false & value))

    def _loss(self, formula: Formula, weights: tuple[int, int] = (1, 1)) -> float:
        missed, extra = self.errors(formula)
        return (
            weights[0] * missed
            + weights[1] * extra
            + self._unit * sum(self._costs[x] for x in tests_in(formula))
        )

    def _moves(self, formula: Formula) -> Iterator[Formula]:
        has_room = 0 < len(tests_in(formula)) < self._most
        for path, node in _nodes(formula):
            matters = self._matters(formula, path)
            yield from (_put(formula, path, x) for x in self._fillers(matters))
            if isinstance(node, Join):
                yield from (_put(formula, path, part) for part in node.parts)
            own = self.value(node)
            for op, rows in (("and", matters & own), ("or", matters & ~own)) if has_room else ():
                yield from (_put(formula, path, Join(op, (node, x))) for x in self._fillers(rows))

    def _fillers(self, rows: Bits) -> list[Leaf]:
        """Return the best tests for a place that matters at these rows."""
        true, false = self._true & rows, self._false & rows
        hits, extra = self._within(true), self._within(false)
        costs = self._unit * self._costs
        self._budget.spend("test", len(costs) + 500)
        missed, spared = int(_ones(true)) - hits, int(_ones(false)) - extra
        found: list[int] = []
        for a, b in _WEIGHTS:
            losses = np.concatenate([a * missed + b * extra + costs, a * hits + b * spared + costs])
            found += np.argpartition(losses, 1)[:2].tolist() if len(costs) else []
        return [Leaf(k % len(costs), k < len(costs)) for k in dict.fromkeys(found)]

    def _within(self, rows: Bits) -> Int[np.ndarray, "test"]:
        """Return how many of the rows each test holds at. The same rows come up again and again."""
        if (key := hash(rows.tobytes())) not in self._counts:
            words = np.flatnonzero(rows) if 4 * np.count_nonzero(rows) < len(rows) else slice(None)
            self._budget.spend("word", len(self._tests) * len(rows[words]))
            self._counts[key] = _ones(self._tests[:, words] & rows[words])
        return self._counts[key]


def _ones(bits: Bits) -> np.ndarray:
    return np.bitwise_count(bits).sum(-1, dtype=np.int32)


def _nodes(formula: Formula, path: Path = ()) -> Iterator[tuple[Path, Formula]]:
    yield path, formula
    for k, part in enumerate(formula.parts if isinstance(formula, Join) else ()):
        yield from _nodes(part, (*path, k))


def _put(formula: Formula, path: Path, new: Formula) -> Formula:
    if not path:
        return new
    assert isinstance(formula, Join)
    a, b = formula.parts
    return Join(formula.op, (a, _put(b, path[1:], new)) if path[0] else (_put(a, path[1:], new), b))
