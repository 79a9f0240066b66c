"""Evaluating expressions at points, and finding the members of a family that are not zero.

No family is tabulated here. `value` computes it at the points asked for, and `solve` works like
a database join: token tests and counts *propose* the members that can be true, and only where
nothing proposes any is the vocabulary enumerated.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Shaped

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.events import Events
from circuitmatch.crasp.points import Column, Domain, Points, check_size, concat
from circuitmatch.crasp.scans import Scan, as_scan
from circuitmatch.data.batch import Batch

Values = Shaped[np.ndarray, "n"]
Domains = dict[str, Domain]

_CHUNK = 2_000_000
_PASSES = 16
"""Members that are tried a chunk at a time may be this many times more than can be held."""
_NARROW = 4
_DENSE = 9
OPS: dict[str, Callable[..., Any]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "+": operator.add, "-": operator.sub},
    **{"min": np.minimum, "max": np.maximum},
}


def is_narrow(count: s.Count) -> bool:
    """Return whether looking back directly is cheaper than keeping a list of events."""
    return count.far is not None and count.far - count.near < _NARROW


class Evaluator(ABC):
    """Knows every operation. A subclass says what steps are worth."""

    def __init__(self, steps: Iterable[s.Step], batch: Batch) -> None:
        self.steps = {step.name: step for step in steps}
        self.batch = batch
        self._events: dict[tuple[s.Count, tuple[str, ...]], Events] = {}
        self._step_costs: dict[str, int] = {}
        for step in self.steps.values():
            self._step_costs[step.name] = self._cost(step.expr, step.expr.free)

    @abstractmethod
    def step_value(self, step: s.Step, points: Points) -> Values:
        """Return the step's value at points that bind all its indices, within their domains."""

    @abstractmethod
    def step_solve(self, step: s.Step, points: Points) -> Points:
        """Return the points extended to every member of the step that is not zero there."""

    @abstractmethod
    def is_plain_count(self, step: s.Step) -> bool:
        """Return whether the step's values come from counting, and so are never negative."""

    def domain(self, index: s.Index) -> Domain:
        sigma = self.batch.vocab.sigma
        return sigma if index.in_sigma else np.ones_like(sigma)

    def value(self, expr: s.Expr, points: Points) -> Values:
        """Return the expression at points that bind all its free indices."""
        match expr:
            case s.Truth(constant) | s.Number(constant):
                return np.full(len(points), constant)
            case s.IsToken(symbol):
                return self.batch.symbols[points.cells] == self._column(symbol, points)
            case s.Periodic(modulus, remainder):
                return self.batch.position[points.cells] % modulus == remainder
            case s.Ref(name):
                step, inner = self.steps[name], self.call(expr, points)
                values = np.zeros(len(points), bool if step.is_boolean else np.int64)
                values[inner.origin] = self.step_value(step, inner)
                return values
            case s.Order(op, a, b):
                return OPS[op](self._column(a, points), self._column(b, points))
            case s.Not(body):
                return ~self.value(body, points)
            case s.Logic(op, operands):
                open_rows = points.as_query()
                for operand in operands:
                    holds = self.value(operand, open_rows) != 0
                    open_rows = open_rows.take(holds == (op == "and"))
                values = np.full(len(points), op != "and")
                values[open_rows.origin] = op == "and"
                return values
            case s.Binary(op, left, right):
                return OPS[op](self.value(left, points), self.value(right, points))
            case s.Scale(body, factor):
                return factor * self.value(body, points)
            case s.Conditional(test, then, otherwise):
                return np.where(*(self.value(x, points) for x in (test, then, otherwise)))
            case s.Count():
                return self._count(expr, points)
            case s.Quantifier(_, "all"):
                return ~self.value(s.negate(expr), points)
            case s.Quantifier():
                scan = as_scan(expr)
                return self._scan(scan, expr.index, points) if scan else self._total(expr, points)
        raise TypeError(f"not an expression: {expr!r}")

    def solve(self, expr: s.Expr, points: Points, domains: Domains) -> Points:
        """Extend the points by every binding of `domains` under which the expression is not zero.

        Each free index of the expression is either bound by the points or a key of `domains`.
        """
        found = self._solve(expr, points, domains)
        check_size(
            len(found) * math.prod(int(x.sum()) for n, x in domains.items() if n not in found.bound)
        )
        for name, domain in domains.items():
            if name not in found.bound:
                found = found.expand(name, domain)
        return found

    def call(self, ref: s.Ref, points: Points) -> Points:
        """Return a query for the step under its own index names.

        Members that it lacks are left out.
        """
        inner = Points.at(points.cells)
        inside = np.ones(len(points), bool)
        for symbol, index in zip(ref.member, self.steps[ref.name].indices, strict=True):
            if not symbol.is_index or symbol.name in points.bound:
                column = self._column(symbol, points)
                inner = inner.bind({index.name: column})
                inside &= self.domain(index)[column]
        return inner if inside.all() else inner.take(inside)

    def look_back(self, points: Points, distance: int) -> Points:
        """Return the points moved back, without those that land where no count looks."""
        kept = points.take(self.batch.position[points.cells] - distance >= 1)
        return kept.moved(kept.cells - distance)

    def events(self, count: s.Count, first: Iterable[str] = ()) -> Events:
        """Return where the body of a count is true, grouped first by the indices `first`."""
        known = count.free.intersection(first)
        names = (*sorted(known), *sorted(count.free - known))
        if (count, names) not in self._events:
            counted = Points.at(np.flatnonzero(self.batch.position >= 1))
            domains = {name: self.domain(s.Index(name)) for name in names}
            true_at = self.solve(count.body, counted, domains)
            self._events[count, names] = Events(self.batch, count, true_at, names)
        return self._events[count, names]

    def _column(self, symbol: s.Symbol, points: Points) -> Column:
        if symbol.is_index:
            return points.bound[symbol.name]
        return np.full(len(points), self.batch.vocab.symbols[symbol.name])

    def _chunks(self, points: Points) -> Iterator[Points]:
        """Yield pieces that stay small when each point is paired with every symbol."""
        return points.chunks(_CHUNK // len(self.batch.vocab))

    def _count(self, count: s.Count, points: Points) -> Values:
        if not is_narrow(count):
            first, last = self.events(count).ranges(points)
            return last - first
        assert count.far is not None
        total = np.zeros(len(points), np.int64)
        for distance in range(count.near, count.far + 1):
            earlier = self.look_back(points.as_query(), distance)
            total[earlier.origin] += self.value(count.body, earlier)
        return total

    def _scan(self, scan: Scan, index: s.Index, points: Points) -> Values:
        def side(x: s.Expr | s.Symbol, at: Points) -> Values:
            return self._column(x, at) if isinstance(x, s.Symbol) else self.value(x, at)

        is_below, ends = "<" in scan.op, np.iinfo(np.int64)
        extreme = np.full(len(self.batch.symbols), ends.max if is_below else ends.min)
        for part in self._chunks(Points.at(np.flatnonzero(self.batch.mask(points.cells)))):
            found = self.solve(scan.inner, part, {index.name: self.domain(index)})
            (np.minimum if is_below else np.maximum).at(extreme, found.cells, side(scan.key, found))
        holds = OPS[scan.op](extreme[points.cells], side(scan.limit, points))
        return holds & self.value(scan.outer, points)

    def _total(self, expr: s.Quantifier, points: Points) -> Values:
        """Evaluate an `any` or a `sum` over the symbols for which the body is not zero."""
        total = np.zeros(len(points), bool if expr.op == "any" else np.int64)
        for part in self._chunks(points.without(expr.index.name).as_query()):
            found = self.solve(expr.body, part, {expr.index.name: self.domain(expr.index)})
            if expr.op == "any":
                total[found.origin] = True
            else:
                np.add.at(total, found.origin, self.value(expr.body, found))
        return total

    def _solve(self, expr: s.Expr, points: Points, domains: Domains) -> Points:
        """Solve as `solve` does, but bind only the indices that the expression uses."""
        unbound = {name: domains[name] for name in sorted(expr.free - points.bound.keys())}
        if not unbound:
            return points.take(self.value(expr, points) != 0)
        match expr:
            case s.IsToken(symbol):
                found = points.bind({symbol.name: self.batch.symbols[points.cells]})
                return _within(found, unbound)
            case s.Ref():
                return _within(self._solve_ref(expr, points), unbound)
            case s.Logic("and", operands):
                left = list(operands)
                while left:
                    cheapest = min(left, key=lambda x: self._cost(x, x.free - points.bound.keys()))
                    left.remove(cheapest)
                    points = self._solve(cheapest, points, domains)
                return points
            case s.Not(body) if not isinstance(pushed := s.negate(body), s.Not):
                return self._solve(pushed, points, domains)
        parts = []
        for part in self._chunks(points):
            query = part.as_query()
            proposed = self._propose(expr, query, unbound)
            if proposed is None:
                check_size(
                    len(points) * math.prod(int(x.sum()) for x in unbound.values()) // _PASSES
                )
                name = next(iter(unbound))
                parts.append(self._solve(expr, part.expand(name, unbound[name]), domains))
            else:
                proposed = _within(proposed, unbound)
                if not self._proposes_exactly(expr):
                    proposed = proposed.take(self.value(expr, proposed) != 0)
                parts.append(part.extend(proposed, unbound))
        return concat(parts)

    def _proposes_exactly(self, expr: s.Expr) -> bool:
        """Return whether `_propose` gives no zeros.

        Checking would double the work at each level.
        """
        match expr:
            case s.Logic() | s.Quantifier(_, "any"):
                return True
            case s.Count(_, near, far):
                return is_narrow(expr) or (near, far) == (0, None)
            case s.Compare(op, left, s.Number(limit)) if (op, limit) in ((">=", 1), (">", 0)):
                return isinstance(left, s.Count) or (
                    isinstance(left, s.Ref) and self.is_plain_count(self.steps[left.name])
                )
        return False

    def _solve_ref(self, ref: s.Ref, points: Points) -> Points:
        step = self.steps[ref.name]
        found = self.step_solve(step, self.call(ref, points))
        outer = points.take(found.origin)
        same = np.ones(len(found), bool)
        for symbol, index in zip(ref.member, step.indices, strict=True):
            if symbol.is_index and symbol.name in outer.bound:
                same &= outer.bound[symbol.name] == found.bound[index.name]
            elif symbol.is_index:
                outer = outer.bind({symbol.name: found.bound[index.name]})
        return outer.take(same)

    def _propose(self, expr: s.Expr, query: Points, unbound: Domains) -> Points | None:
        """Distinct bindings that include all with a value not zero, or None if any might have."""

        def union(*options: s.Expr) -> Points:
            return concat(self.solve(x, query, unbound) for x in options).distinct()

        match expr:
            case s.Logic(_, options):
                return union(*options)
            case s.Compare(op, left, right):
                for side, other, flip in ((left, right, 1), (right, left, -1)):
                    if not other.free & unbound.keys():
                        holds_at_zero = OPS[op](0, flip * self.value(other, query))
                        sparse = self.solve(side, query.take(~holds_at_zero), unbound)
                        everything = self.solve(s.Truth(True), query.take(holds_at_zero), unbound)
                        return concat([sparse, everything])
                return None if OPS[op](0, 0) else union(left, right)
            case s.Arithmetic(_, left, right):
                return union(left, right)
            case s.Scale(body):
                return self.solve(body, query, unbound)
            case s.Conditional(test, then, otherwise):
                return union(s.Logic("and", (test, then)), otherwise)
            case s.Count(body, near, far) if is_narrow(expr):
                assert far is not None
                earlier = (self.look_back(query, distance) for distance in range(near, far + 1))
                found = concat(self.solve(body, points, unbound) for points in earlier)
                return query.extend(found, unbound).distinct()
            case s.Count():
                return self.events(expr, query.bound).members(query)
            case s.Quantifier(body, "any" | "sum", index):
                domains = unbound | {index.name: self.domain(index)}
                found = self.solve(body, query.without(index.name), domains)
                return query.extend(found, unbound).distinct()
        return None

    def _cost(self, expr: s.Expr, unbound: frozenset[str]) -> int:
        """Return a rank for how many bindings the expression proposes. It affects only speed."""
        if not expr.free & unbound:
            return 0
        match expr:
            case s.IsToken():
                return 1
            case s.Ref(name):
                return max(self._step_costs[name], 1)
            case s.Logic("and", operands):
                return min(self._cost(x, unbound) for x in operands if x.free & unbound)
            case s.Count(body) if not is_narrow(expr):
                return max(self._cost(body, unbound), 2)
            case s.Quantifier(body, "any" | "sum", index):
                return self._cost(body, unbound | {index.name})
            case s.Compare(op, _, s.Number(limit)) if OPS[op](0, limit):
                return _DENSE
            case s.Not() | s.Order() | s.Quantifier():
                return _DENSE
        return max(self._cost(child, unbound) for child in expr.children)


def _within(points: Points, domains: Domains) -> Points:
    for name, domain in domains.items():
        if not domain.all():
            points = points.take(domain[points.bound[name]])
    return points
