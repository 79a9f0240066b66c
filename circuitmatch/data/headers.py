"""Finding the header of a table that was written as text."""

from collections.abc import Collection
from dataclasses import replace

from circuitmatch.data.alphabet import Alphabet, has_letters, whole_number
from circuitmatch.data.tables import (
    MAX_COLUMNS,
    OTHERS,
    SEQUENCES,
    Row,
    Table,
    counts_up,
    is_blank,
    numbered,
    sampled,
    series,
    shortened,
)
from circuitmatch.errors import InputError

HEADER = "header"
"""The `--column` which says that there is one."""

_MOST_TITLES = 50


def with_header(
    table: Table, alphabet: Alphabet, given: Collection[str], is_spreadsheet: bool
) -> list[Table]:
    """Return the table without its header, or both with and without a row that may be one.

    `given` are the words of `--column`.
    """
    top = _Top(table, alphabet, is_spreadsheet or table.width > 1)
    index = top.header()
    if index is not None and len(table.rows[index]) == 1 < table.width:
        # This may be a title, with a row below it that may be the header.
        untitled = replace(_below(table, index), names=[])
        if (found := with_header(untitled, alphabet, given, is_spreadsheet))[-1].names:
            return found
    if index is None and not given:
        doubtful = top.doubtful_header()
        if doubtful is None:
            return [table]
        return [table, replace(_below(table, doubtful), key=HEADER)]
    if index is None and HEADER in given and top.written:
        index = top.doubtful_header() or top.written[0]
    if index is None:
        index = top.row_with(given)
    if index is None:
        return [table]
    headed = _below(table, index)
    _check_ends(headed, alphabet)
    is_asked = HEADER in given and HEADER not in headed.folded_names
    return [replace(headed, key=HEADER) if is_asked else headed]


def are_all_names(words: list[str]) -> bool:
    """Return whether each of several words is a name with a meaning, or one of a series."""
    if len(words) < 2 or not has_letters(words[0]):
        return False
    folded = [word.casefold() for word in words]
    in_series = {k for family in series(folded) for k in family if has_letters(folded[k])}
    return all(k in in_series or x in SEQUENCES or x in OTHERS for k, x in enumerate(folded))


class _Top:
    """The rows at the top of a table, as text."""

    def __init__(self, table: Table, alphabet: Alphabet, is_table: bool) -> None:
        self._table, self._alphabet, self._is_table = table, alphabet, is_table
        self._rows: dict[int, list[str]] = {}
        for index, row in enumerate(table.rows):
            if row:
                self._rows[index] = _texts([*map(shortened, row[:MAX_COLUMNS])])
            if len(self._rows) > _MOST_TITLES:
                break
        self.written = [*self._rows]

    def header(self) -> int | None:
        """Return the row that cannot be data, and has nothing but titles above it."""
        named = [k for k in self._under_titles() if self._has_names(k) and self._is_set_off(k)]
        prose = self._prose(self._alphabet) if self._alphabet.vocab else []
        return self._best(named, prose)

    def doubtful_header(self) -> int | None:
        """Return the row that looks like a header, and could also be data."""
        if not self._is_table or len(self.written) < 2:
            return None
        first = self.written[0]
        cells = self._rows[first]
        is_title = len(cells) == 1 < self._table.width and has_letters(cells[0])
        if is_title and first + 1 not in self._rows and not self._alphabet.spells(cells[0]):
            return self.written[1]
        if self._is_numbering(first) and "0" in cells[:2]:
            return first
        if any(x.casefold() in SEQUENCES for x in cells) or self._has_words_over_numbers(first):
            return first
        lower = sampled(self._table.rows[len(self._table.rows) // 2 :], self._table.width)
        seen = self._alphabet.seen_in(text for row in lower for text in _texts(row))
        prose = [k for k in self._prose(seen) if all(map(has_letters, filter(None, self._rows[k])))]
        return self._best([], prose)

    def row_with(self, given: Collection[str]) -> int | None:
        """Return the first row that has one of these names. Numbers are places, but for 0."""
        names = {name for name in given if not name.isdecimal()} - {"all"}
        for index in self._under_titles():
            if any(cell.casefold() in names for cell in self._rows[index]):
                return index
            if "0" in given and "0" in self._rows[index] and self._is_numbering(index):
                return index
        return None

    def _best(self, named: list[int], prose: list[int]) -> int | None:
        """Return the row that spans the table best. Known names, then a lower place, break ties."""
        rows = {*named, *prose}
        if not rows:
            return None
        width = max(map(len, self._below(max(rows))), default=1)
        return max(rows, key=lambda k: (min(len(self._rows[k]), width), k in named, k))

    def _below(self, index: int) -> list[Row]:
        return [row for row in sampled(self._table.rows[index + 1 :], self._table.width) if row]

    def _prose(self, alphabet: Alphabet) -> list[int]:
        """Return the rows of words that stand before the first row with tokens."""
        for count, index in enumerate(self.written if self._is_table else []):
            if not alphabet.is_prose(self._rows[index]) or self._recurs(index):
                return [k for k in self.written[:count] if _are_distinct(self._rows[k])]
        return []

    def _under_titles(self) -> list[int]:
        """Return the rows with nothing above them that starts with tokens or lacks words."""
        for count, cells in enumerate(self._rows.values(), 1):
            if self._alphabet.spells(next(filter(None, cells))) or not has_letters("".join(cells)):
                return self.written[:count]
        return self.written

    def _recurs(self, index: int) -> bool:
        """Return whether a cell comes again in its column, as a label does and a name does not."""
        cells = self._rows[index]
        below = map(_texts, self._below(index))
        return any(x and x == y for row in below for x, y in zip(cells, row, strict=False))

    def _is_set_off(self, index: int) -> bool:
        """Return whether the rows above differ from data. With no vocabulary, only shape shows."""
        above = [row for k, row in self._rows.items() if k < index]
        if self._alphabet.vocab or not above or index - 1 not in self._rows:
            return True
        return all(len(row) < len(self._rows[index]) for row in above)

    def _has_names(self, index: int) -> bool:
        cells = self._rows[index]
        names = [x.casefold() for x in cells if x and x not in self._alphabet]
        if any(name in SEQUENCES for name in names):
            return True
        if not self._is_table:
            return False
        # The label of a row can be y.
        if len(cells) > 1 and any(name in OTHERS and name != "y" for name in names):
            return True
        return self._is_series(index) or (self._is_numbering(index) and not self._fits(index))

    def _is_series(self, index: int) -> bool:
        """Return whether it is mostly names such as `t1`, which the rows below are not."""
        cells = [x for x in self._rows[index] if x]
        names = [x for x in cells if has_letters(x) and not self._alphabet.spells(x)]
        stems = [found[0] for name in names if (found := numbered(name))]
        if not series(names) or 2 * len(stems) < len(cells):
            return False
        below = {text for row in self._below(index) for text in _texts(row)}
        return not any(found[0] in stems for text in below if (found := numbered(text)))

    def _is_numbering(self, index: int) -> bool:
        """Return whether it numbers the columns, as pandas does where they have no names."""
        cells = self._rows[index]
        digits = [x for x in cells if x and (x in self._alphabet or not x.isidentifier())]
        if not digits or not all(x.isdecimal() and x == str(whole_number(x)) for x in digits):
            return False
        words = [x for x in cells if x and x not in digits]
        if any(map(self._alphabet.spells, words)) or len(cells) < self._width_below(index):
            return False
        below = {text for row in self._below(index) for text in _texts(row)}
        return counts_up([*map(int, digits)]) and below.isdisjoint(words)

    def _width_below(self, index: int) -> int:
        return max(map(len, self._table.rows[index + 1 :]), default=0)

    def _fits(self, index: int) -> bool:
        """Return whether a row that numbers the columns could be data after all."""
        cells, below = self._rows[index], self._below(index)
        if not cells[0]:
            # pandas leaves its index unnamed, and no two rows have the same.
            starts = {str(row[0]) for row in below}
            if cells[1] == "0" and len(starts - {""}) == len(below):
                return False
        if not self._alphabet.vocab:
            return True
        digits = [x for x in cells if x.isdecimal()]
        strangers = [x for x in digits if not self._alphabet.spells(x)]
        texts = {text for row in below for text in _texts(row)} - {""}
        are_numbers = all(whole_number(text) is not None for text in texts)
        if are_numbers and all(int(x) in self._alphabet.by_id for x in digits):
            return True
        # One wrong number may be a slip, unless pandas would have written just this row.
        return len(strangers) < (1 if digits[0] == "0" else 2)

    def _has_words_over_numbers(self, index: int) -> bool:
        cells, below = self._rows[index], self._below(index)
        if not all(has_letters(x) for x in cells if x):
            return False
        for column, cell in enumerate(cells):
            under = [str(row[column]) for row in below if column < len(row)]
            if cell and under and all(x.isdecimal() for x in under):
                return True
        return False


def _check_ends(table: Table, alphabet: Alphabet) -> None:
    """Refuse a row of totals or of units, either of which could pass for a sequence."""
    written = [index for index, row in enumerate(table.rows) if row]
    if len(written) < 3 or len(table.names) < 2:
        return
    start = str(table.rows[written[-1]][0])
    if start.casefold() in ("total", "totals", "grand total") and not alphabet.spells(start):
        raise InputError(f"{table.origin(written[-1])} seems to be a row of totals; remove it")
    if not alphabet.vocab:
        first, *others = ({*"".join(_texts(row))} for row in filter(None, table.sample))
        if first.isdisjoint({*"".join(alphabet.tokens)}.union(*others)) and len(others) > 1:
            raise InputError(
                f"{table.origin(written[0])} has nothing in common with the rows below it; remove "
                "it, or give the program a vocab line"
            )


def _are_distinct(cells: list[str]) -> bool:
    filled = [*filter(None, cells)]
    return len({*filled}) == len(filled)


def _texts(row: Row) -> list[str]:
    return [" ".join(map(str, x)) or "[]" if isinstance(x, list) else x for x in row]


def _below(table: Table, index: int) -> Table:
    """Return the rows below this one, with its cells as their names."""
    names, rows, origin = _texts(table.rows[index]), table.rows[index + 1 :], table.origin(index)
    width = max(map(len, rows), default=0)
    if width > len(names) > 1 and not any(map(is_blank, names[1:])):
        raise InputError(
            f"{origin} names {len(names)} columns, but rows are wider than the header "
            f"({width}); name every column, or remove the header"
        )
    note = f"{origin} was taken as the header, and nothing above it as data."
    numbers = table.numbers[index + 1 :]
    return replace(table, rows=rows, numbers=numbers, names=names, notes=[*table.notes, note])
