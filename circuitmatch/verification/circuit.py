"""A circuit that reads one token at a time. Equal parts of it are one node."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circuitmatch.errors import InputError

MAX_NODES = 20_000
TRUE, FALSE = 0, 1


class Gate(NamedTuple):
    """A value at each position from 1 on. Its inputs are the numbers of earlier nodes.

    | kind | is |
    |---|---|
    | `constant` | the Boolean `value` |
    | `token` | whether the token is `value` |
    | `phase` | whether the position has the modulus and remainder `value` |
    | `state` | whether the automaton's state is in `value` |
    | `not`, `and` | logic |
    | `sum` | an integer, with the inputs' weights and a constant as `value` |
    | `nonnegative` | whether a sum is at least 0 |
    | `choose` | the second input if the first is true, and otherwise the third |
    | `previous` | a Boolean one position back, and false at the first |
    | `total` | a sum, added up over all earlier positions |
    """

    kind: str
    inputs: tuple[int, ...] = ()
    value: Any = None

    @property
    def is_memory(self) -> bool:
        return self.kind in ("previous", "total")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("sum", "choose", "total")


@dataclass(frozen=True)
class WeightedSum:
    """A constant, with weights of nodes at this position and of their counts before it.

    Counts stay open until a test reads them, so that `C_a - C_b` is one total. That often has few
    values where the counts themselves have no bound.
    """

    constant: int = 0
    now: dict[int, int] = field(default_factory=dict)
    before: dict[int, int] = field(default_factory=dict)

    @classmethod
    def sum(cls, terms: Iterable[tuple[int, "WeightedSum"]]) -> "WeightedSum":
        constant, now, before = 0, Counter[int](), Counter[int]()
        for weight, term in terms:
            constant += weight * term.constant
            now.update({node: weight * x for node, x in term.now.items()})
            before.update({node: weight * x for node, x in term.before.items()})
        constant += now.pop(TRUE, 0)
        own, earlier = ({k: x for k, x in y.items() if x and k != FALSE} for y in (now, before))
        return cls(constant, own, earlier)

    def __sub__(self, other: "WeightedSum") -> "WeightedSum":
        return WeightedSum.sum([(1, self), (-1, other)])


class StepCircuit:
    def __init__(self) -> None:
        self.nodes = [Gate("constant", (), True), Gate("constant", (), False)]
        self._numbers: dict[Gate, int] = {}

    def add(self, kind: str, inputs: tuple[int, ...] = (), value: Any = None) -> int:
        node = Gate(kind, inputs, value)
        if node not in self._numbers:
            if len(self.nodes) >= MAX_NODES:
                raise InputError(
                    f"with its families and windows written out, the comparison has over "
                    f"{MAX_NODES:,} parts, which is the limit; use fewer tokens or shorter windows"
                )
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def negation(self, x: int) -> int:
        if x in (TRUE, FALSE):
            return TRUE + FALSE - x
        return self.nodes[x].inputs[0] if self.nodes[x].kind == "not" else self.add("not", (x,))

    def all_of(self, operands: Iterable[int]) -> int:
        kept = set(operands) - {TRUE}
        if FALSE in kept or any(self._numbers.get(Gate("not", (x,))) in kept for x in kept):
            return FALSE
        return self.add("and", tuple(sorted(kept))) if len(kept) > 1 else min(kept, default=TRUE)

    def any_of(self, operands: Iterable[int]) -> int:
        return self.negation(self.all_of(map(self.negation, operands)))

    def unlike(self, x: int, y: int) -> int:
        return self.any_of(self.all_of([a, self.negation(b)]) for a, b in ((x, y), (y, x)))

    def previous(self, x: int) -> int:
        return FALSE if x == FALSE else self.add("previous", (x,))

    def at_least(self, x: WeightedSum, least: int) -> int:
        x -= WeightedSum(least)
        if not x.now and not x.before:
            return TRUE if x.constant >= 0 else FALSE
        weights = x.before or x.now
        if weights[min(weights)] < 0:
            # One form for a test and its opposite.
            return self.negation(self.at_least(WeightedSum() - x, 1))
        return self.add("nonnegative", (self._sum(x),))

    def equal(self, x: WeightedSum, value: int) -> int:
        return self.all_of([self.at_least(x, value), self.negation(self.at_least(x, value + 1))])

    def choice(self, test: int, then: WeightedSum, otherwise: WeightedSum) -> WeightedSum:
        gap = then - otherwise
        if test in (TRUE, FALSE):
            return then if test == TRUE else otherwise
        if not gap.now and not gap.before:
            return WeightedSum.sum([(1, otherwise), (gap.constant, WeightedSum(now={test: 1}))])
        return WeightedSum(
            now={self.add("choose", (test, self._sum(then), self._sum(otherwise))): 1}
        )

    def feeding(self, outputs: Iterable[int]) -> list[int]:
        """Return these nodes and all that they depend on, in order."""
        live = set(outputs)
        for number in range(max(live), -1, -1):
            if number in live:
                live.update(self.nodes[number].inputs)
        return sorted(live)

    def _sum(self, x: WeightedSum) -> int:
        weights = dict(x.now)
        if x.before:
            factor = math.gcd(*x.before.values()) * (1 if x.before[min(x.before)] > 0 else -1)
            each = WeightedSum(now={node: weight // factor for node, weight in x.before.items()})
            weights[self.add("total", (self._sum(each),))] = factor
        inputs = tuple(sorted(weights))
        return self.add("sum", inputs, (tuple(weights[k] for k in inputs), x.constant))
