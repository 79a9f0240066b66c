"""A program in the making: sums of counts, and tests of them in disjunctive normal form."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple


class Measure(NamedTuple):
    """Something with a value at each position.

    A `letter` is `number` positions back, and a `phase` is the position modulo `number`. `now`
    and `before` are the sum of that number, with and without the current position.
    """

    kind: str
    number: int

    @property
    def is_sum(self) -> bool:
        return self.kind in ("now", "before")


CURRENT = Measure("letter", 0)


class Check(NamedTuple):
    measure: Measure
    op: str
    """`==`, `!=`, `>=` or `<=`"""
    value: int

    def opposite(self) -> "Check":
        op, shift = {"==": ("!=", 0), "!=": ("==", 0), ">=": ("<=", -1), "<=": (">=", 1)}[self.op]
        return Check(self.measure, op, self.value + shift)


Term = tuple[Check, ...]


class Cover(NamedTuple):
    """True where all the checks of some term are, or with `is_negated` where that is not so."""

    terms: tuple[Term, ...]
    is_negated: bool = False

    @property
    def measures(self) -> set[Measure]:
        return {check.measure for term in self.terms for check in term}


ALWAYS = Cover(((),))

WeightedSum = tuple[tuple[int, Cover], ...]
"""Weights, each with the body of a count."""


@dataclass(frozen=True)
class Sketch:
    sums: dict[int, WeightedSum]
    """Each reads only those with lower numbers."""
    outputs: tuple[Cover, ...]

    def measures(self) -> set[Measure]:
        """Return all that the outputs depend on."""
        found = set().union(*(x.measures for x in self.outputs))
        for number in sorted(self.sums, reverse=True):
            if {Measure("now", number), Measure("before", number)} & found:
                found = found.union(*(body.measures for _, body in self.sums[number]))
        return found

    def trimmed(self) -> "Sketch":
        used = {x.number for x in self.measures() if x.is_sum}
        return Sketch({x: self.sums[x] for x in sorted(used)}, self.outputs)


def factored(terms: Iterable[Term]) -> Iterator[tuple[Term, tuple[Term, ...]]]:
    """Write a disjunction as one of `checks and (terms)`, with shared checks taken out."""
    left = list(terms)
    while left:
        shared = Counter(check for term in left for check in term).most_common(1)
        if not shared or shared[0][1] == 1:
            yield from ((term, ()) for term in left)
            return
        group = [term for term in left if shared[0][0] in term]
        left = [term for term in left if shared[0][0] not in term]
        common = tuple(check for check in group[0] if all(check in term for term in group))
        rest = tuple(tuple(x for x in term if x not in common) for term in group)
        yield common, rest if all(rest) else ()


@cache
def written_checks(terms: tuple[Term, ...]) -> tuple[Check, ...]:
    """Return the checks of a disjunction, as often as each stands in its factored form."""
    parts = [(*common, *written_checks(rest)) for common, rest in factored(terms)]
    return tuple(check for part in parts for check in part)
