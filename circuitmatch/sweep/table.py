"""Writing a sweep's table over an earlier one, and losing nothing of that."""

import csv
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from circuitmatch.data.files import write_atomically
from circuitmatch.data.outputs import back_up
from circuitmatch.report.tables import to_csv
from circuitmatch.sweep.cell import Row

Entries = frozenset[tuple[str, str]]
"""The cells of a row that are not empty, each with its column."""


def write_table(
    path: Path, gather: Callable[[], pd.DataFrame], retried: Sequence[Row]
) -> pd.DataFrame:
    """Write the table that `gather` gives, and return it.

    The earlier file gets a numbered backup if it has anything that the new one lacks, besides cells
    that were pending and the failures that are `retried`. Contents are compared, and not hashes,
    since the jobs of an array write the file in any order.
    """
    # Read first, so that whatever another job has written there is also gathered.
    earlier = path.read_bytes() if path.is_file() else b""
    table = gather()
    text = to_csv(table)
    known = _rows(text) | _rows(to_csv(pd.DataFrame(retried)))
    known |= _rows(to_csv(table[["cell"]].assign(status="pending")))
    try:
        is_lost = not (_rows(earlier) <= known and _columns(earlier) <= _columns(text))
    except (ValueError, csv.Error):
        is_lost = True

    def keep(path: Path) -> None:
        # Another job may have moved it already.
        with suppress(FileNotFoundError):
            if is_lost:
                back_up(path)

    write_atomically({path: text}, keep)
    return table


def _rows(text: bytes) -> set[Entries]:
    """Return the rows of a table, in a form that does not depend on its other rows."""
    reader = csv.DictReader(_lines(text), restkey="")
    # A cell's number changes with the grid, and 2 is written 2.0 in a column that has gaps.
    return {
        frozenset((x, str(y).removesuffix(".0")) for x, y in row.items() if y and x != "number")
        for row in reader
    }


def _columns(text: bytes) -> set[str]:
    return set(next(csv.reader(_lines(text)), []))


def _lines(text: bytes) -> io.StringIO:
    return io.StringIO(text.decode("utf-8-sig"), newline="")
