"""The cases that a program distinguishes, so that inputs can be drawn to show them all."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells

_MOST_CLAUSES = 10


class Cases:
    """Cells grouped by the answer, by which clauses of each `and` and `or` hold, and by the
    difference between the sides of each comparison, as far as `reach`. Perhaps only those `among`
    some."""

    def __init__(
        self,
        sample: Sample,
        reach: int | None = None,
        among: Bool[np.ndarray, "cell"] | None = None,
    ) -> None:
        self._groups: list[tuple[Cells, Int[np.ndarray, "case"], Int[np.ndarray, "case"]]] = []
        for cells, values in _outcomes(sample, reach):
            if among is not None:
                cells, values = cells[among[cells]], values[among[cells]]
            order = np.argsort(values, kind="stable")
            _, starts, sizes = np.unique(values[order], return_index=True, return_counts=True)
            if len(cells):
                self._groups.append((cells[order], starts, sizes))

    def draw(
        self, n: int, rng: np.random.Generator, rarity: float = 0.0, answers: float = 0.0
    ) -> Cells:
        """Draw cells.

        Each case is as likely as any other. With `rarity`, rarer ones are more likely. A share
        `answers` of the cells is drawn by the answer alone.
        """
        found, group = np.zeros(n, np.int64), rng.integers(len(self._groups), size=n)
        group[: int(answers * n)] = 0
        for k, (cells, starts, sizes) in enumerate(self._groups):
            chances = sizes**-rarity
            case = rng.choice(len(sizes), np.sum(group == k), p=chances / chances.sum())
            found[group == k] = cells[starts[case] + rng.integers(sizes[case])]
        return found


def _outcomes(sample: Sample, reach: int | None) -> Iterator[tuple[Cells, Int[np.ndarray, "n"]]]:
    def within(expr: s.Expr, cells: Cells) -> Iterator[tuple[Cells, np.ndarray]]:
        if isinstance(expr, s.Compare | s.Logic) and not expr.free:
            sides = np.array([sample.trace.value(x, Points.at(cells)) for x in expr.children], int)
            if isinstance(expr, s.Compare):
                yield cells, np.clip(sides[0] - sides[1], reach and -reach, reach)
            else:
                yield cells, sides.sum(0)
                if len(sides) <= _MOST_CLAUSES:
                    yield cells, 2 ** np.arange(len(sides)) @ sides
        for child in expr.children:
            yield from within(child, sample.live if isinstance(expr, s.Count) else cells)

    yield np.flatnonzero(sample.is_scored), sample.answers[sample.is_scored]
    for step in sample.program.steps:
        yield from within(step.expr, np.unique(sample.needed[step.name].cells))
    for output in sample.readout.outputs:
        yield from within(output.expr, sample.answered)
