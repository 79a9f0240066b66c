"""Counterfactuals that no real input resembles. A model was never taught what to do there."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from circuitmatch.alignment.hypotheses import counted
from circuitmatch.alignment.statistics import Mask
from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import Answers
from circuitmatch.probes.sample import Sample


class Ranges:
    """What the program's counts and outputs do on the real inputs of `pool`."""

    def __init__(self, pool: Sample) -> None:
        self.pool = pool
        self._counted = counted(pool.program, pool.readout)

    def strays(self, base: Sample, swapped: Trace, steps: Collection[str]) -> Mask:
        """For each cell, whether swapping the steps makes a later one do what it never does.

        That is a count outside its range, like a depth of -1, or a tie where there never is one.
        """
        program, batch = base.program, base.batch
        strays = np.zeros(len(batch.symbols), bool)
        for step in program.steps:
            if step.indices or step.name in steps or program.ancestors[step.name].isdisjoint(steps):
                continue
            here, cells = np.zeros_like(strays), base.needed[step.name].cells
            if not step.is_boolean:
                real, values = self.pool.trace[step.name], swapped.at(step.name, cells)
                here[cells] = (values < real.min()) | (values > real.max())
            for gap in self._never_tied[step.name]:
                here[cells] |= swapped.value(gap, Points.at(cells)) == 0
            if step.name in self._counted:
                so_far = np.cumsum(here)
                here = so_far > (so_far - here)[batch.starts][batch.sequence]
            strays |= here
        cells = base.answered
        for gap in self._never_tied[None]:
            strays[cells] |= swapped.value(gap, Points.at(cells)) == 0
        return strays

    def unheard_of(self, answers: Answers) -> Mask:
        """Sets that are never the answer on real inputs, if those have shown all that are."""
        seen, times = np.unique(self.pool.answers[self.pool.answered], return_counts=True)
        complete = self.pool.readout.mode == "set" and (times == 1).sum() <= 0.001 * times.sum()
        return ~np.isin(answers, seen) & (complete and len(seen) > 1)

    @cached_property
    def _never_tied(self) -> dict[str | None, list[s.Expr]]:
        """For each step, and the outputs under None: differences that take both signs, never 0."""
        pool = self.pool

        def untied(expr: s.Expr, points: Points) -> Iterator[s.Expr]:
            for gap in _gaps(expr):
                if set(np.sign(pool.trace.value(gap, points)).tolist()) == {-1, 1}:
                    yield gap

        found: dict[str | None, list[s.Expr]] = {
            step.name: list(untied(step.expr, pool.needed[step.name]))
            for step in pool.program.steps
        }
        scored = Points.at(pool.answered)
        found[None] = [gap for x in pool.readout.outputs for gap in untied(x.expr, scored)]
        return found


def _gaps(expr: s.Expr) -> Iterator[s.Expr]:
    """The difference of the two sides of each plain comparison made at the current position."""
    if isinstance(expr, s.Compare) and not expr.free:
        yield s.Arithmetic("-", expr.left, expr.right)
    if not isinstance(expr, s.Count):
        for child in expr.children:
            yield from _gaps(child)
