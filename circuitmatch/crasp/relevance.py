"""Which positions and members of each step can reach a scored output.

A model computes a step only where it is needed, so this is where a step is probed and written.
The analysis walks back from the outputs. Only the current token and position rule a plain step
out: if other counts could, each side of an `or` would be seen only where it equals the whole.
"""

from dataclasses import replace

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import is_narrow
from circuitmatch.crasp.points import Points, concat
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.rewrite import BODY
from circuitmatch.crasp.trace import Trace
from circuitmatch.data.batch import Cells


def needed(trace: Trace, readout: Readout, cells: Cells) -> dict[str, Points]:
    """Return for each step the distinct points that the outputs at `cells` rest on, by cell."""
    walk = _Walk(trace)
    for output in readout.outputs:
        roots = Points.at(cells)
        if output.index:
            # Of many tokens, the ones that are predicted; the rest are false by default.
            roots = readout.firing(trace, output, cells)
        walk.visit(output.expr, roots)
    found = {}
    for step in reversed(trace.steps.values()):
        nothing = Points.at(cells[:0], {index.name: cells[:0] for index in step.indices})
        found[step.name] = _merge([nothing, *walk.demands[step.name]])
        walk.visit(step.expr, found[step.name])
    return found


def _merge(parts: list[Points]) -> Points:
    joined = concat(parts)
    return Points(joined.cells, joined.bound, np.zeros_like(joined.cells)).distinct().as_query()


class _Walk:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.demands: dict[str, list[Points]] = {name: [] for name in trace.steps}
        self._variables: set[str] = set()
        for step in trace.steps.values():
            if not self._is_given(step.expr) or step.expr.has(s.Periodic):
                self._variables.add(step.name)

    def _is_given(self, expr: s.Expr) -> bool:
        """Return whether token and position give it, through no step that can be set."""
        return not expr.has(s.Count) and expr.steps.isdisjoint(self._variables)

    def visit(self, expr: s.Expr, points: Points) -> None:
        if not expr.steps or not len(points):
            return
        match expr:
            case s.Ref(name):
                members = self.trace.call(expr, points)
                # A count's body may ignore an index, and then all its members are read.
                for index in self.trace.steps[name].indices:
                    if index.name not in members.bound:
                        members = members.expand(index.name, self.trace.domain(index))
                self.demands[name].append(members)
            case s.Logic():
                self._logic(expr, points)
            case s.Conditional(test, then, otherwise) if self._is_given(test):
                taken = self.trace.value(test, points)
                self.visit(test, points)
                self.visit(then, points.take(taken))
                self.visit(otherwise, points.take(~taken))
            case s.Count():
                self.visit(expr.body, self._counted(expr, points))
            case s.Quantifier():
                self._quantifier(expr, points.without(expr.index.name).as_query())
            case _:
                for child in expr.children:
                    self.visit(child, points)

    def _logic(self, expr: s.Logic, points: Points) -> None:
        """Visit each operand, except where the token and position decide through another."""
        decides = {
            x: self.trace.value(x, points) != (expr.op == "and")
            for x in expr.operands
            if self._is_given(x)
        }
        for operand in expr.operands:
            others = [decided for x, decided in decides.items() if x != operand]
            self.visit(operand, points.take(~np.any(others, axis=0)) if others else points)

    def _quantifier(self, expr: s.Quantifier, points: Points) -> None:
        """Visit the symbols that decide it if there are any, and otherwise all."""
        name, domain = expr.index.name, self.trace.domain(expr.index)
        deciding = s.negate(expr.body) if expr.op == "all" else expr.body
        witnesses = self.trace.solve(deciding, points, {name: domain})
        self.visit(expr.body, witnesses)
        rest = points.take(np.bincount(witnesses.origin, minlength=len(points)) == 0)
        # Symbols that a test of the token rules out need no step, and they are nearly all.
        tests = deciding.operands if isinstance(deciding, s.Logic) and deciding.op == "and" else ()
        guard = s.Logic("and", tuple(x for x in tests if not x.steps and self._is_given(x)))
        for part in rest.chunks(1_000_000 // len(domain)):
            if guard.operands:
                self.visit(expr.body, self.trace.solve(guard, part, {name: domain}))
            else:
                self.visit(expr.body, part.expand(name, domain))

    def _naming(self, body: s.Expr) -> s.Expr:
        """Return the body without the conditions that are the same for all members."""
        if isinstance(body, s.Ref) and body.name.endswith(BODY):
            inner = self.trace.steps[body.name].expr
            return body if self._naming(inner) == inner else self._naming(inner)
        if isinstance(body, s.Logic) and body.op == "and" and body.free:
            return s.Logic("and", tuple(self._naming(x) for x in body.operands if x.free))
        return body if body.free else s.Truth(True)

    def _counted(self, count: s.Count, points: Points) -> Points:
        """Return every position in range; but over a long range, only those where the parts of the
        body that name a member are true."""
        if is_narrow(count):
            assert count.far is not None
            distances = range(count.near, count.far + 1)
            return concat(self.trace.look_back(points, distance) for distance in distances)
        events = self.trace.events(replace(count, body=self._naming(count.body)))
        first, last = events.ranges(points)
        size = len(events.points) + 1
        covered = np.cumsum(np.bincount(first, minlength=size) - np.bincount(last, minlength=size))
        return events.points.take(covered[:-1] > 0)
