"""Writing a Boolean that the model computes as a formula over the steps found so far."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Bool

from circuitmatch.crasp import syntax as s
from circuitmatch.data.batch import Batch
from circuitmatch.discovery import features, formulas, weights
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.features import Feature
from circuitmatch.discovery.tuning import JOIN_COST, ODD_SUM, SLIPS
from circuitmatch.experiment.linear import Span

Marks = Bool[np.ndarray, "row"]

_MOST_THRESHOLDS = 48
_NEAR_ZERO = 8
_MOST_PAIRED = 12
_MOST_WEIGHED = 48
_READABLE = 32


@dataclass(frozen=True)
class Query:
    """What a formula should give, and what it may use."""

    target: Marks
    care: Marks
    budget: Budget
    width: int = 2
    most: int = 8
    """Tests in the formula."""
    banned: frozenset[Feature] = frozenset()
    paid: Collection[Feature] = ()
    """What the program already has comes free."""
    mends_all: bool = True
    """Whether a formula with no errors is worth any cost. It may follow the model's own slips."""

    @property
    def rarer(self) -> int:
        return int(min((self.target & self.care).sum(), (~self.target & self.care).sum()))


class Tests:
    """Booleans with their values as bits. Each row is a cell, or a cell and a symbol."""

    def __init__(self, member: tuple[s.Symbol, ...] = ()) -> None:
        self.tests: list[Feature] = []
        self._bits: list[formulas.Bits] = []
        self._member = member

    def add_test(self, test: Feature, rows: Marks | None = None) -> None:
        self.tests.append(test)
        self._bits.append(formulas.pack(test.values if rows is None else rows))

    def explain(self, query: Query) -> tuple[Feature, int]:
        """Return the best formula and its errors.

        Of tests with equal values, the cheapest is tried.
        """
        paid, care = {y for x in query.paid for y in x.lineage}, formulas.pack(query.care)
        tried: list[int] = []
        prices: dict[bytes, float] = {}

        def offered(first: int) -> formulas.Offer:
            costs = {
                k: _price(sum(y.own_cost for y in x.lineage if y not in paid))
                for k, x in enumerate(self.tests[first:], first)
                if query.banned.isdisjoint(x.lineage)
            }
            new = []
            for k in sorted(costs, key=costs.__getitem__):
                if costs[k] < prices.get(key := (self._bits[k] & care).tobytes(), np.inf):
                    prices[key] = costs[k]
                    new.append(k)
            tried.extend(new)
            return [self._bits[k] for k in new], [costs[k] for k in new]

        def fitted(rows: Marks) -> formulas.Offer:
            first = len(self.tests)
            for test in self._fitted(rows, query) if np.ptp(query.target[rows] * 1) else ():
                self.add_test(test)
            return offered(first)

        query.budget.spend("formula", len(self.tests) / 4)
        search = formulas.Search(offered(0), query.target, query.care, query.most, fitted)
        formula = search.best(query.width, max(query.rarer / SLIPS, 1), query.budget)
        has_few_errors = 0 < sum(search.errors(formula)) < query.rarer / 20
        if query.mends_all and has_few_errors and query.rarer > SLIPS:
            exact = search.best(query.width, 1, query.budget, formula)
            formula = formula if sum(search.errors(exact)) else exact
        used = [self.tests[tried[k]] for k in formulas.tests_in(formula)]
        is_odd = any(y.own_cost > ODD_SUM for x in used for y in x.inputs if y.is_optional)
        is_near = sum(search.errors(formula)) < query.rarer / 20
        if is_near and (is_odd or (query.width > 1 and len(used) > 2)):
            formula = search.cheaper(formula, query.width, query.budget.share(0.2))
        tests = [self.tests[k] for k in tried]
        values = formulas.unpack(search.value(formula), len(query.target))
        return self._feature(formula, tests, values), sum(search.errors(formula))

    def distance(self, target: Marks, care: Marks) -> int:
        """Return the errors of the nearest single test, or of its negation."""
        errors = np.bitwise_count((self._bits ^ formulas.pack(target)) & formulas.pack(care)).sum(1)
        return int(min(errors.min(), care.sum() - errors.max()))

    def _fitted(self, rows: Marks, query: Query) -> Iterator[Feature]:
        """New tests that may give the target at these rows."""
        return iter(())

    def _feature(self, formula: formulas.Formula, tests: list[Feature], values: Marks) -> Feature:
        def written(part: formulas.Formula) -> s.Expr:
            if isinstance(part, formulas.Join):
                return s.Logic(part.op, tuple(map(written, part.parts)))
            if isinstance(part, bool):
                return s.Truth(part)
            test = tests[part.number]
            expr = test.ref(*self._member[: len(test.indices)])
            return expr if part.holds else s.Not(expr)

        inputs = tuple(tests[k] for k in formulas.tests_in(formula))
        if isinstance(formula, formulas.Leaf) and formula.holds and not self._member:
            return inputs[0]
        cost, label = JOIN_COST * max(len(inputs) - 1, 0), _label(formula, tests)
        return Feature(written(formula), inputs, values, cost, label=label)


class Pool(Tests):
    """The plain steps so far, with every threshold on each number and on their differences."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._batch = batch
        self.numbers: list[Feature] = []
        self.leading: list[Feature] = []
        """The numbers that a site clearly holds. Only these are combined without a fit."""
        self._known: dict[bytes, Feature] = {}
        self._made: dict[object, Feature] = {}

    def add(self, feature: Feature, leads: bool = False) -> Feature | None:
        """Add a feature unless it is constant. Return the known one with its values, or None."""
        if (feature.values == feature.values[0]).all():
            return None
        known = self._known.setdefault(feature.values.tobytes(), feature)
        if known is not feature and feature.cost < known.cost:
            known = self._known[feature.values.tobytes()] = feature
        if known is feature and feature.is_boolean:
            self.add_test(feature)
        elif known is feature:
            self.numbers.append(feature)
            self._thresholds(feature, _MOST_THRESHOLDS)
        if leads and not feature.is_boolean and known not in self.leading:
            for other in self.leading[-_MOST_PAIRED:]:
                sign = features.leaning({other: 1, known: -1})
                self._thresholds(self._weighted({other: sign, known: -sign}), 2 * _NEAR_ZERO)
            self.leading.append(known)
        return known

    def readable(self, span: Span) -> list[Feature]:
        """Return the tests that a site's probes read best."""
        fits = span.read([x.values for x in self.tests])
        return [self.tests[k] for k in np.argsort(-fits, kind="stable")[:_READABLE]]

    def _thresholds(self, number: Feature, most: int) -> None:
        """Add the thresholds nearest 0. Others are fitted when they are needed."""
        low, high = int(number.values.min()), int(number.values.max())
        for k in sorted(range(low + 1, high + 1), key=abs)[:most]:
            for op in (">=", "==") if k < high and abs(k) <= most // 4 else (">=",):
                self.add_test(features.compared(number, op, k))

    def _weighted(self, terms: dict[Feature, int]) -> Feature:
        if (key := frozenset(terms.items())) not in self._made:
            self._made[key] = features.weighted(terms)
        return self._made[key]

    def _fitted(self, rows: Marks, query: Query) -> Iterator[Feature]:
        target = query.target[rows]
        for period in weights.periods(self._batch.position[rows], target):
            period = (2, 0) if period == (2, 1) else period
            if period not in self._made:
                self._made[period] = features.periodic(self._batch, *period)
                yield self._made[period]
        usable = [x for x in self.numbers if query.banned.isdisjoint(x.lineage)]
        usable = [x for x in usable if not x.expr.has(s.Quantifier)]
        usable = sorted(usable, key=lambda x: (x not in self.leading, x.cost))[:_MOST_WEIGHED]
        # Where the numbers that sites clearly hold will do, others would only be a way round.
        leading = tuple(x for x in usable if x in self.leading)
        for some in filter(None, dict.fromkeys([leading, tuple(usable)])):
            table = np.stack([x.values[rows] for x in some], 1).astype(np.int64)
            query.budget.spend("fit", len(table) * (len(some) + 8))
            fits = (*weights.equalities(table, target), *weights.inequalities(table, target))
            yield from (tests := [y for x in fits for y in self._written(x, some)])
            if any(not np.ptp((x.values[rows] == target) * 1) for x in tests):
                return

    def _written(self, relation: weights.Relation, usable: Sequence[Feature]) -> Iterator[Feature]:
        """Yield a relation in lowest terms and with one sign, so that equal sums are one step."""
        pairs = zip(relation.columns, relation.weights, strict=True)
        terms = sorted(
            ((usable[k], w) for k, w in pairs if w), key=lambda x: self.numbers.index(x[0])
        )
        if terms and not any(self._disguise(x, y) for (x, _), (y, _) in combinations(terms, 2)):
            divisor, sign = math.gcd(*relation.weights), features.leaning(dict(terms))
            limit = -(-relation.limit // divisor) * sign + (sign < 0 and relation.op == ">=")
            number = self._weighted({x: w // divisor * sign for x, w in terms})
            yield features.compared(number, relation.op, limit)

    def _disguise(self, one: Feature, other: Feature) -> bool:
        """Return whether two counts of a test differ only by that test at the current position."""
        if len(one.inputs) != 1 or one.inputs != other.inputs:
            return False
        is_counted, difference = self._batch.position > 0, np.abs(one.values - other.values)
        return np.array_equal(difference[is_counted], one.inputs[0].values[is_counted])


def _price(cost: float) -> float:
    """Return what a test adds to the cost of a formula.

    Steps can earn a test a discount, but no test is free.
    """
    return JOIN_COST + cost if cost >= 0 else JOIN_COST / (1 - cost)


def _label(formula: formulas.Formula, tests: Sequence[Feature]) -> str:
    if isinstance(formula, formulas.Join):
        return f"_{formula.op}_".join(_label(x, tests) for x in formula.parts)
    if isinstance(formula, bool):
        return "all" if formula else "none"
    label = tests[formula.number].label
    return label if formula.holds else f"not_{label}"
