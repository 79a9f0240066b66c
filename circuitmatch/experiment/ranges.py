"""Counterfactuals that no real input resembles. A model was never taught what to do there."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.crasp.structure import counted
from circuitmatch.experiment.criteria import UNSEEN_SETS


class Ranges:
    """What the program's comparisons and outputs do on the real inputs of `pool`."""

    def __init__(self, pool: Sample) -> None:
        self.pool = pool
        self._counted = counted(pool.program, pool.readout)

    def strays(
        self, base: Sample, run: Trace, steps: Collection[str] | None = None
    ) -> Bool[np.ndarray, "cell"]:
        """Return where a comparison meets what it never does, such as a depth of -1 or a tie.

        If `steps` are given, only the comparisons after them are checked.
        """
        batch, program = base.batch, base.program
        strays = np.zeros(len(batch.symbols), bool)
        after = {
            x.name for x in program.steps if steps is None or program.ancestors[x.name] & {*steps}
        }
        for name, gap, low, high, ties in self._gaps:
            if name in (steps or ()) or gap.steps.isdisjoint({*after, *(steps or ())}):
                continue
            cells = np.flatnonzero(base.needs([name])) if name else base.answered
            here, values = np.zeros_like(strays), run.value(gap, Points.at(cells))
            here[cells] = (values < low) | (values > high) | ((values == 0) & (not ties))
            if name in self._counted:
                so_far = np.cumsum(here)
                here = so_far > (so_far - here)[batch.starts][batch.sequence]
            strays |= here
        return strays

    def answers(self, sample: Sample) -> Answers:
        """Return the program's answer at each cell of other inputs, if it is like the pool's."""
        strays = self.strays(sample, sample.trace) | self.unheard_of(sample.answers)
        return np.where(strays, UNDEFINED, sample.answers)

    def unheard_of(self, answers: Answers) -> Bool[np.ndarray, "n"]:
        """Return which sets are never the answer on real inputs, if those show all that are."""
        return np.zeros(len(answers), bool) if self._sets is None else ~np.isin(answers, self._sets)

    @cached_property
    def _sets(self) -> Answers | None:
        seen, times = np.unique(self.pool.wanted, return_counts=True)
        complete = (
            self.pool.readout.mode == "set" and (times == 1).sum() <= UNSEEN_SETS * times.sum()
        )
        return seen if complete and len(seen) > 1 else None

    @cached_property
    def _gaps(self) -> list[tuple[str, s.Expr, int, int, bool]]:
        """Each comparison's step ("" for an output), its least and greatest gap, and if it ties."""
        pool = self.pool
        places = [(x.name, x.expr, pool.needed[x.name].cells) for x in pool.program.steps]
        places += [("", x.expr, pool.answered) for x in pool.readout.outputs]
        found = []
        for name, expr, cells in places:
            for gap in _gaps(expr) if len(cells) else ():
                values = pool.trace.value(gap, Points.at(cells))
                found.append((name, gap, values.min(), values.max(), not values.all()))
        return found


def _gaps(expr: s.Expr) -> Iterator[s.Expr]:
    """Yield the difference of the two sides of each plain comparison at the current position."""
    if isinstance(expr, s.Compare) and not expr.free:
        yield s.Arithmetic("-", expr.left, expr.right)
    if not isinstance(expr, s.Count):
        for child in expr.children:
            yield from _gaps(child)
