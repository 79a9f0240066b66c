"""The measures found so far, and short tests made of them."""

from collections.abc import Iterable, Sequence

import numpy as np

from circuitmatch.languages.machine import Machine, TooLarge
from circuitmatch.languages.synthesis.ranges import (
    CaseSet,
    CountRanges,
    Known,
    ValueRange,
    members,
    packed,
)
from circuitmatch.languages.synthesis.sketch import (
    CURRENT,
    Check,
    Cover,
    Measure,
    Sketch,
    Term,
    WeightedSum,
    written_checks,
)

_COUNT_PRICE = 2
"""A count is a line to read and a head's work, so it weighs as much as this many checks."""
_BEFORE_PRICE = 12
"""A count that leaves out the current position takes an MLP after its head, and often a layer."""
_MAX_WORK = 30_000_000
"""Checks that are weighed. It bounds the time, and unlike a clock it is the same everywhere."""


class Stock:
    """`confused[case]` are the cases that no check in stock tells from that one."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.ranges = machine, CountRanges(machine)
        self.sums: dict[int, WeightedSum] = {}
        self.checks: list[Check] = []
        self.confused = [self.ranges.every] * self.ranges.size
        self.needs: dict[Measure, frozenset[Measure]] = {}
        self._prices: dict[Measure, float] = {}
        self._work = 0
        for measure in list(self.ranges.spans):
            self._offer(measure, frozenset(), 0 if measure == CURRENT else _COUNT_PRICE)

    def add(self, total: WeightedSum) -> None:
        number = len(self.sums)
        self.sums[number] = total
        self.ranges.define(number, total)
        needs = self.closure(x for _, body in total for x in body.measures)
        price = self._own_price(total)
        self._offer(Measure("now", number), needs, price)
        # Where the letter alone says what was added, the earlier value follows from the later.
        if needs - {CURRENT}:
            self._offer(Measure("before", number), needs, price + _BEFORE_PRICE)

    def closure(self, measures: Iterable[Measure]) -> frozenset[Measure]:
        return frozenset().union(*(self.needs[x] for x in measures))

    def price(self, covers: Sequence[Cover], paid: frozenset[Measure] = frozenset()) -> float:
        """Return the size of these tests, with all that they read and is not yet paid for."""
        needs = self.closure(x for cover in covers for x in cover.measures) - paid
        return sum(map(self._length, covers)) + sum(self._prices[x] for x in needs)

    def sum_price(self, total: WeightedSum) -> float:
        return _COUNT_PRICE * len(total) + self.price([body for _, body in total])

    def sketch_price(self, sketch: Sketch) -> float:
        """Return the size of a sketch, whose sums may have been shortened since they were added."""
        sums = [sketch.sums[x.number] for x in sketch.measures() if x.is_sum]
        bodies = {body for total in sums for _, body in total}
        covers = [*bodies, *sketch.outputs]
        checks = {x for cover in covers for term in cover.terms for x in term}
        letters = {(x.measure, x.value) for x in checks if x.measure.kind == "letter"}
        windows = sum(measure != CURRENT for measure, _ in letters)
        earlier = sum(x.kind == "before" for x in sketch.measures())
        counts = _COUNT_PRICE * (len(bodies) + windows) + _BEFORE_PRICE * earlier
        return sum(map(self._length, covers)) + counts + len(sums)

    def separates(self, true: CaseSet, false: CaseSet) -> bool:
        return not any(self.confused[case] & false for case in members(true))

    def split(self, confused: list[CaseSet], span: ValueRange) -> list[CaseSet]:
        """Return what is still confused once a measure with these values is at hand."""
        self.spend(len(confused))
        keys = list(zip(span.low.tolist(), span.high.tolist(), strict=True))
        overlap = {x: packed((span.low <= x[1]) & (span.high >= x[0])) for x in set(keys)}
        return [cases & overlap[key] for cases, key in zip(confused, keys, strict=True)]

    def cover(self, true: CaseSet, false: CaseSet, paid: frozenset[Measure] = frozenset()) -> Cover:
        """Return a short test that holds in some cases and fails in others, which it separates."""
        found = []
        for is_negated, wanted, unwanted in ((False, true, false), (True, false, true)):
            offers = self._offers(wanted, unwanted)
            for breadth in (1, 4):
                found.append(
                    Cover(self._terms(wanted, unwanted, offers, paid, breadth), is_negated)
                )
        return min(found, key=lambda x: self.price([x], paid))

    def spend(self, work: int) -> None:
        self._work += work * (1 + self.ranges.size // 1_000)
        if self._work > _MAX_WORK:
            raise TooLarge

    def _offer(self, measure: Measure, needs: frozenset[Measure], price: float) -> None:
        span = self.ranges.spans[measure]
        self.needs[measure], self._prices[measure] = needs | {measure}, price
        self.confused = self.split(self.confused, span)
        values = sorted({int(x) for x in np.concatenate(span) if np.isfinite(x)})
        # Bounds come first, as they say more than an equality that holds in the same cases.
        ops = (">=", "<=", "==", "!=") if measure.is_sum else ("==", "!=")
        checks = [Check(measure, op, x) for op in ops for x in values if measure.is_sum or x >= 0]
        distinct: dict[Known, Check] = {}
        for check in checks:
            if all(known := self.ranges.check(check)):
                distinct.setdefault(known, check)
        self.checks += distinct.values()

    def _offers(self, wanted: CaseSet, unwanted: CaseSet) -> list[tuple[Check, CaseSet, CaseSet]]:
        """Return the checks that keep some wanted cases and rule out some unwanted ones."""
        self.spend(len(self.checks))
        offers: dict[tuple[Measure, CaseSet, CaseSet], Check] = {}
        for check in self.checks:
            true, false = self.ranges.check(check)
            if true & wanted and false & unwanted:
                offers.setdefault((check.measure, true & wanted, false & unwanted), check)
        return [(check, kept, out) for (_, kept, out), check in offers.items()]

    def _terms(
        self,
        wanted: CaseSet,
        unwanted: CaseSet,
        offers: list[tuple[Check, CaseSet, CaseSet]],
        paid: frozenset[Measure],
        breadth: int,
    ) -> tuple[Term, ...]:
        """Cover the wanted cases greedily. A greater `breadth` favours terms that take in more."""
        terms: list[Term] = []
        left = wanted
        while left:
            term: list[Check] = []
            kept, unruled, useful = left, unwanted, offers
            while unruled:
                self.spend(len(useful))
                useful = [x for x in useful if x[1] & kept and x[2] & unruled]
                extra = {
                    x: sum(self._prices[y] for y in self.needs[x] - paid)
                    for x in {x[0].measure for x in useful}
                }
                scores = [
                    (keeps & kept).bit_count() ** breadth
                    * (rules_out & unruled).bit_count()
                    / (self._check_length(check) + extra[check.measure] / 4)
                    for check, keeps, rules_out in useful
                ]
                check, keeps, rules_out = useful[scores.index(max(scores))]
                term.append(check)
                kept, unruled = kept & keeps, unruled & ~rules_out
                paid |= self.needs[check.measure]
            terms.append(self._widened(term, unwanted))
            left &= ~self.ranges.cover(Cover((terms[-1],))).true
        for dropped in sorted(terms, key=len, reverse=True):
            others = [x for x in terms if x != dropped]
            if not wanted & ~self.ranges.cover(Cover(tuple(others))).true:
                terms = others
        return tuple(terms)

    def _widened(self, term: list[Check], unwanted: CaseSet) -> Term:
        """Drop the checks that later ones made needless, the dearest first."""
        for check in sorted(term, key=lambda x: -self.price([Cover(((x,),))])):
            others = [x for x in term if x != check]
            if not unwanted & ~self.ranges.cover(Cover((tuple(others),))).false:
                term = others
        return tuple(sorted(term, key=lambda x: (x.measure.is_sum, x.measure.number, x[1:])))

    def _own_price(self, total: WeightedSum) -> float:
        return sum(_COUNT_PRICE + self._length(body) for _, body in total)

    def _length(self, cover: Cover) -> float:
        # Negated terms are harder to read.
        extra = 0.3 * (len(cover.terms) - 1) * cover.is_negated
        return sum(map(self._check_length, written_checks(cover.terms))) + max(extra, 0)

    def _check_length(self, check: Check) -> float:
        if check.measure.kind == "letter":
            return len(self.machine.letters[check.value]) + 0.1 * (check.op == "!=")
        return 1.0
