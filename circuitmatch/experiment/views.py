"""A step as a matrix with one row a position, which is what a linear map can read or write."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Shaped

from circuitmatch.crasp import Trace
from circuitmatch.crasp.points import Points, pack
from circuitmatch.crasp.syntax import Step
from circuitmatch.data.batch import Batch, Cells

MAX_MEMBERS = 256
_FITTING_CELLS = 4_000

Labels = Shaped[np.ndarray, "n *member"]
Matrix = Float[np.ndarray, "n column"]


@dataclass(frozen=True, eq=False)
class View:
    """Columns are members of the step: the commonest, if it has too many.

    A *row view* of a family with several indices holds all but one of them `fixed`, at the values
    that the output needs at each position: for a bigram table, the row of the current token.
    """

    step: Step
    fixed: tuple[str, ...]
    members: Int[np.ndarray, "column"]
    """Sorted keys of the indices that are not fixed."""
    is_whole: bool
    """Whether the columns cover every member that was seen."""
    is_one_hot: bool
    is_binary: bool

    @property
    def encodings(self) -> list[str]:
        """The ways in which a probe tries to read it."""
        if len(self.step.indices) > 1:
            name = "row" if self.fixed else "table"
            return [name] if self.is_binary else [name, f"{name}-per-position"]
        if self.is_one_hot:
            return ["categorical"]
        return ["boolean"] if self.step.is_boolean else ["raw", "per-position"]

    def anchored(self, needed: Points) -> Points:
        """Return one point for each cell that is needed, with the fixed indices bound."""
        cells, first = np.unique(needed.cells, return_index=True)
        return Points.at(cells, {name: needed.bound[name][first] for name in self.fixed})

    def matrix(self, trace: Trace, points: Points) -> Matrix:
        rows, keys, values = _entries(trace, self.step, points.as_query())
        matrix = np.zeros((len(points), len(self.members)))
        column = np.searchsorted(self.members, keys).clip(max=len(self.members) - 1)
        seen = self.members[column] == keys
        matrix[rows[seen], column[seen]] = values[seen]
        return matrix

    def target(self, trace: Trace, points: Points, encoding: str) -> Labels:
        """Return `y` for a `StepProbe`.

        A categorical value is a symbol, or -1 if no member is true.
        """
        if self.is_one_hot:
            rows, keys, _ = _entries(trace, self.step, points.as_query())
            labels = np.full(len(points), -1)
            labels[rows] = keys
            return labels
        y = self.matrix(trace, points)
        if encoding.endswith("per-position"):
            y = per_position(y, trace.batch, points.cells)
        elif self.step.is_boolean or (self.is_binary and len(self.step.indices) > 1):
            y = y != 0
        return y if self.step.indices else y[:, 0]


def per_position(values: Matrix, batch: Batch, cells: Cells) -> Matrix:
    """Divide by the number of tokens so far, as attention does to a count when it averages."""
    return values / (batch.place[cells, None] + 1)


def views(trace: Trace, step: Step, needed: Points) -> list[View]:
    """Return the step's views, with columns chosen on this trace. A row view comes first."""
    options: list[tuple[str, ...]] = [()]
    if len(step.indices) > 1 and needed.bound:
        options.insert(0, _fixed_indices(trace, step, needed))
    found = []
    for fixed in options:
        points = View(step, fixed, np.zeros(1, np.int64), True, False, False).anchored(needed)
        points = points.take(slice(None, None, 1 + len(points) // _FITTING_CELLS)).as_query()
        rows, keys, values = _entries(trace, step, points)
        members, times = np.unique(keys, return_counts=True)
        is_binary = bool((values == 1).all())
        one_free = len(step.indices) - len(fixed) == 1
        found.append(
            View(
                step,
                fixed,
                np.sort(members[np.argsort(-times, kind="stable")[:MAX_MEMBERS]])
                if len(members)
                else np.zeros(1, np.int64),
                is_whole=len(members) <= MAX_MEMBERS,
                is_one_hot=one_free and is_binary and len(np.unique(rows)) == len(rows),
                is_binary=is_binary,
            )
        )
    return found


def _entries(trace: Trace, step: Step, points: Points) -> tuple[np.ndarray, ...]:
    """Row, member key and value of every entry that is not zero."""
    found = trace.step_solve(step, points)
    free = [found.bound[x.name] for x in step.indices if x.name not in points.bound]
    keys = pack(np.zeros(len(found), np.int64), free, len(trace.batch.vocab))
    return found.origin, keys, trace.step_value(step, found)


def _fixed_indices(trace: Trace, step: Step, needed: Points) -> tuple[str, ...]:
    """Return the indices that vary least within a position, then those that follow its token."""
    names = [index.name for index in step.indices]

    def rank(fixed: tuple[str, ...]) -> tuple[int, int]:
        columns = {name: needed.bound[name] for name in fixed}
        rows = Points(needed.cells, columns, np.zeros_like(needed.cells)).distinct()
        token = trace.batch.symbols[needed.cells]
        return len(rows), -sum(int((column == token).sum()) for column in columns.values())

    return min((tuple(n for n in names if n != free) for free in reversed(names)), key=rank)
