"""Rows of cells, and what the names of their columns say."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from circuitmatch.errors import InputError

MAX_ROWS, MAX_COLUMNS = 2_000_000, 50_000
MASK = "attention_mask"
IDS = ("input_ids", "token_ids", "ids")
SEQUENCES = {
    *IDS,
    *(
        x + s
        for x in ("token", "seq", "sequence", "input", "text", "string", "word")
        for s in ("", "s")
    ),
}
LENGTHS = ("length", "lengths")
OTHERS = {
    *("id", "idx", "index", "unnamed: 0", "__index_level_0__"),
    *("label", "labels", "target", "targets", "class", "y", MASK, *LENGTHS),
}

Row = list[Any]
"""Cells. Each is text, a number, or a list or array of those. An empty one is `""`."""

_SAMPLED_ROWS, _SAMPLED_CELLS, _SAMPLED_LENGTH = 500, 50_000, 500
_Item = TypeVar("_Item")


@dataclass
class Table:
    rows: list[Row]
    place: str
    """With a row's number after it, this says where the row stands."""
    numbers: Sequence[int]
    names: list[str] = field(default_factory=list)
    key: str = ""
    """The `--column` that chooses this table, if its source can be taken as several."""
    notes: list[str] = field(default_factory=list)
    is_text: bool = False
    """Whether it was written as text, in which numbers and strings of digits look the same."""
    has_ids: bool = False
    """Whether its numbers are ids, whatever their columns are called."""

    @cached_property
    def width(self) -> int:
        return max(len(self.names), max(map(len, self.rows), default=0))

    @cached_property
    def folded_names(self) -> list[str]:
        """The name of every column in lower case, or `""` if it has none."""
        names = [name.strip().casefold() for name in self.names]
        return names + [""] * (self.width - len(names))

    @cached_property
    def sample(self) -> list[Row]:
        """The rows on which the layout is judged. The others must then agree with it."""
        return sampled(self.rows, self.width)

    def filled(self, column: int) -> list[Any]:
        """Return the cells of a column in the sample, without the empty ones."""
        cells = (row[column] for row in self.sample if column < len(row))
        return [cell for cell in cells if not is_blank(cell)]

    def origin(self, index: int) -> str:
        return f"{self.place} {self.numbers[index]}"


def spread(items: Sequence[_Item], size: int = _SAMPLED_ROWS) -> Sequence[_Item]:
    """Return about `size` items from all over the sequence."""
    # An odd step meets both kinds of rows, where they alternate.
    return items[:: len(items) // size | 1]


def sampled(rows: list[Row], width: int) -> list[Row]:
    """Return some of the rows, fewer if they are wide, with long cells shortened."""
    size = min(_SAMPLED_ROWS, max(5, _SAMPLED_CELLS // (width + 1)))
    return [[*map(shortened, row[:MAX_COLUMNS])] for row in spread(rows, size)]


def shortened(cell: Any) -> Any:
    if isinstance(cell, str) and len(cell) > _SAMPLED_LENGTH:
        return cell[:_SAMPLED_LENGTH].rsplit(" ", 1)[0]
    return words_of(cell[:_SAMPLED_LENGTH]) if is_list(cell) else cell


def check_rows(count: int, what: str) -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"{what} has {count:,} rows, and the limit is {MAX_ROWS:,}; give a part of it"
        )


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)


def words_of(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        return cell.split()
    if isinstance(cell, np.ndarray):
        return list(cell.tolist())
    return cell if isinstance(cell, list) else [cell]


def numbered(name: str) -> tuple[str, int] | None:
    """Return the stem and the number of a name such as `t3`. That of `3` has an empty stem."""
    found = re.fullmatch(r"(\D*)(\d{1,9})(\D*)", name)
    return (found[1] + found[3], int(found[2])) if found else None


def series(names: Iterable[str]) -> list[dict[int, int]]:
    """Return each family such as `t1`, `t2`, as the number of each name by its place."""
    families: dict[str, dict[int, int]] = {}
    for place, name in enumerate(names):
        if name not in OTHERS and (found := numbered(name)):
            families.setdefault(found[0], {})[place] = found[1]
    if not counts_up(sorted(families.get("", {}).values())):
        del families[""]
    return [family for family in families.values() if len(family) > 1]


def counts_up(numbers: list[Any]) -> bool:
    """Return whether they are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(numbers == [*range(start, start + len(numbers))] for start in (0, 1))
