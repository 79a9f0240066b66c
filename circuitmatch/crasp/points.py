"""The points at which the interpreter evaluates: a cell, and a symbol for each bound index."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.data.batch import Cells
from circuitmatch.errors import InputError

MAX_POINTS = 60_000_000

Column = Int[np.ndarray, "n"]
Domain = Bool[np.ndarray, "symbol"]


@dataclass(frozen=True)
class Points:
    """A table with one row a point. `origin` is the row of the query that each grew from."""

    cells: Cells
    bound: dict[str, Column]
    origin: Column

    @classmethod
    def at(cls, cells: Cells, bound: dict[str, Column] | None = None) -> "Points":
        return cls(cells, bound or {}, np.arange(len(cells)))

    def __len__(self) -> int:
        return len(self.cells)

    def as_query(self) -> "Points":
        """Return the same points, each its own origin."""
        return Points.at(self.cells, self.bound)

    def take(self, rows: np.ndarray | slice) -> "Points":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        bound = {name: column[rows] for name, column in self.bound.items()}
        return Points(self.cells[rows], bound, self.origin[rows])

    def moved(self, cells: Cells) -> "Points":
        return Points(cells, self.bound, self.origin)

    def bind(self, columns: dict[str, Column]) -> "Points":
        return Points(self.cells, self.bound | columns, self.origin)

    def without(self, name: str) -> "Points":
        return Points(self.cells, {k: v for k, v in self.bound.items() if k != name}, self.origin)

    def extend(self, found: "Points", names: Iterable[str]) -> "Points":
        """Carry these columns of the answer to `self.as_query()` back to our own rows."""
        return self.take(found.origin).bind({name: found.bound[name] for name in names})

    def expand(self, name: str, domain: Domain) -> "Points":
        """Return one row for every point and every symbol of the domain."""
        symbols = np.flatnonzero(domain)
        check_size(len(self) * len(symbols))
        rows = np.repeat(np.arange(len(self)), len(symbols))
        return self.take(rows).bind({name: np.tile(symbols, len(self))})

    def chunks(self, size: int) -> Iterator["Points"]:
        """Yield the points in chunks, and one chunk even if there are no points."""
        size = max(size, 1)
        return (self.take(slice(k, k + size)) for k in range(0, max(len(self), 1), size))

    def distinct(self) -> "Points":
        """Return each row once, sorted by origin and then by cell."""
        columns = [*self.bound.values(), self.cells, self.origin]
        sizes = [int(x.max(initial=0)) + 1 for x in columns]
        if math.prod(sizes) < 2**63:
            # One key sorts many times faster than several.
            columns = [np.ravel_multi_index(columns[::-1], sizes[::-1])]
        order = np.lexsort(columns)
        new = np.arange(len(self)) == 0
        for column in columns:
            new[1:] |= np.diff(column[order]) != 0
        return self.take(order[new])


def concat(parts: Iterable[Points]) -> Points:
    """Return the rows of several tables that bind the same indices."""
    tables, size = [], 0
    for part in parts:
        size += len(part)
        check_size(size)
        tables.append(part)
    if len(tables) == 1:
        return tables[0]
    return Points(
        np.concatenate([t.cells for t in tables]),
        {name: np.concatenate([t.bound[name] for t in tables]) for name in tables[0].bound},
        np.concatenate([t.origin for t in tables]),
    )


def pack(first: Column, columns: Sequence[Column], base: int) -> Column:
    """Return one sortable integer a row, with `columns` as further digits after `first`."""
    for column in columns:
        first = first * base + column
    return first


def check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(
            f"a family has over {MAX_POINTS:,} values that are not zero or false on these "
            "inputs; restrict its indices with a token test, or give fewer sequences"
        )
