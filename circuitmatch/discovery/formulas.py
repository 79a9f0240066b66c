"""A short formula of `and`, `or` and `not` that gives a target, from thousands of tests.

Tests are rows of bits. For any place in a formula, the rows where it matters are known, so the
best test to put there, or to join to it, takes one pass over them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, UInt64

from circuitmatch.discovery.observed import Clock

Bits = UInt64[np.ndarray, "*test word"]
Path = tuple[int, ...]

_MOST_TESTS = 8
_PATIENCE = 3
# A true part of an `and` misses no true row, however many false ones it lets through; and the
# reverse for an `or`. So candidates are also ranked with either kind of error weighted up.
_WEIGHTS = ((1, 1), (12, 1), (1, 12))


@dataclass(frozen=True)
class Test:
    number: int
    holds: bool


@dataclass(frozen=True)
class Join:
    op: str
    parts: tuple["Formula", "Formula"]


Formula = bool | Test | Join


def pack(rows: Bool[np.ndarray, "*test n"]) -> Bits:
    packed = np.packbits(rows, axis=-1)
    spare = [(0, 0)] * (rows.ndim - 1) + [(0, -packed.shape[-1] % 8)]
    return np.ascontiguousarray(np.pad(packed, spare)).view(np.uint64)


def tests_in(formula: Formula) -> list[int]:
    if isinstance(formula, Join):
        return [x for part in formula.parts for x in tests_in(part)]
    return [formula.number] if isinstance(formula, Test) else []


class Search:
    """Minimises errors plus the costs of the tests used, which are in units of errors."""

    def __init__(
        self, tests: Bits, costs: Float[np.ndarray, "test"], target: np.ndarray, care: np.ndarray
    ) -> None:
        self._tests, self._costs = tests, costs
        self._true, self._false = pack(target & care), pack(~target & care)

    def best(self, width: int, clock: Clock) -> Formula:
        seen: dict[bytes, tuple[float, Formula]] = {}
        beam: list[Formula] = [False]
        result: Formula = min((True, False), key=self._loss)
        stale = 0
        while beam and stale < _PATIENCE:
            found: dict[bytes, Formula] = {}
            for formula in (x for old in beam if clock.left or not seen for x in self._moves(old)):
                key, loss = (
                    (self.value(formula) & (self._true | self._false)).tobytes(),
                    self._loss(formula),
                )
                if loss < seen.get(key, (np.inf,))[0]:
                    seen[key], found[key] = (loss, formula), formula
            leader = min(found.values(), key=self._loss, default=result)
            improved = self._loss(leader) < self._loss(result)
            result, stale = (
                (leader, 0) if improved else (result, stale + 1 + (not sum(self.errors(result))))
            )
            ranked = [
                sorted(found.values(), key=partial(self._loss, weights=w))[:width] for w in _WEIGHTS
            ]
            beam = list(dict.fromkeys(x for some in ranked for x in some))
        return result

    def value(self, formula: Formula) -> Bits:
        if isinstance(formula, Join):
            a, b = map(self.value, formula.parts)
            return a & b if formula.op == "and" else a | b
        bits = (
            self._tests[formula.number] if isinstance(formula, Test) else ~np.zeros_like(self._true)
        )
        return bits if (formula.holds if isinstance(formula, Test) else formula) else ~bits

    def errors(self, formula: Formula) -> tuple[int, int]:
        """True rows missed, and false rows let through."""
        value = self.value(formula)
        return int(_ones(self._true & ~value)), int(_ones(self._false & value))

    def _loss(self, formula: Formula, weights: tuple[int, int] = (1, 1)) -> float:
        missed, extra = self.errors(formula)
        return (
            weights[0] * missed
            + weights[1] * extra
            + sum(self._costs[x] for x in tests_in(formula))
        )

    def _moves(self, formula: Formula) -> Iterator[Formula]:
        has_room = 0 < len(tests_in(formula)) < _MOST_TESTS
        for path, node in _nodes(formula):
            matters = self.value(_put(formula, path, True)) & ~self.value(
                _put(formula, path, False)
            )
            yield from (_put(formula, path, x) for x in self._fillers(matters))
            if isinstance(node, Join):
                yield from (_put(formula, path, part) for part in node.parts)
            own = self.value(node)
            for op, rows in (("and", matters & own), ("or", matters & ~own)) if has_room else ():
                yield from (_put(formula, path, Join(op, (node, x))) for x in self._fillers(rows))

    def _fillers(self, rows: Bits) -> list[Test]:
        """The best tests for a place that matters at these rows."""
        true, false = self._true & rows, self._false & rows
        hits, extra = _ones(self._tests & true), _ones(self._tests & false)
        missed, spared = int(_ones(true)) - hits, int(_ones(false)) - extra
        found = []
        for a, b in _WEIGHTS:
            losses = np.concatenate(
                [a * missed + b * extra + self._costs, a * hits + b * spared + self._costs]
            )
            found += np.argpartition(losses, 1)[:2].tolist()
        size = len(self._costs)
        return [
            Test(k % size, k < size)
            for k in dict.fromkeys(found)
            if np.isfinite(self._costs[k % size])
        ]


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
