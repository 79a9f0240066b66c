"""Which columns of a table may be the sequence, and how `--column` names them."""

import re
from itertools import pairwise
from typing import Any

from circuitmatch.data.alphabet import Alphabet, is_marker, whole_number
from circuitmatch.data.reading import AS_IDS, kinds_of
from circuitmatch.data.tables import (
    IDS,
    MAX_COLUMNS,
    OTHERS,
    SEQUENCES,
    Table,
    counts_up,
    is_blank,
    is_list,
    numbered,
    series,
)
from circuitmatch.errors import InputError, suggest

Columns = list[int]
"""Places in a row, in the order in which they are read."""

ALL = "all"


def possible(table: Table, alphabet: Alphabet) -> list[Columns]:
    """Return each set of columns that the table does not rule out as the sequence."""
    if table.width > MAX_COLUMNS:
        raise InputError(
            f"the inputs have {table.width:,} columns; if each row is a sequence, give --column all"
        )
    found = [x for group in _by_name(table, alphabet) for x in _by_content(table, group, alphabet)]
    return [[*columns] for columns in dict.fromkeys(map(tuple, found)) if columns]


def has_tokens(table: Table, column: int, alphabet: Alphabet) -> bool:
    """Return whether at least half of a column's cells look like tokens or lists of ids."""
    if not alphabet.vocab:
        return True
    # A negative number may be padding, and so shows nothing.
    cells = [cell for cell in table.filled(column) if (whole_number(cell) or 0) >= 0]

    def looks_right(cell: Any) -> bool:
        if not isinstance(cell, list):
            return alphabet.resembles(str(cell))
        are_ids = all(isinstance(item, int) for item in cell)
        return are_ids or alphabet.resembles(" ".join(map(str, cell)))

    return 2 * sum(map(looks_right, cells)) >= len(cells)


def chosen(table: Table, column: str) -> Columns:
    """Return the columns of a `--column` value."""
    names = table.folded_names
    if column in names:
        return _span(table, column)
    if column == ALL:
        return [*range(table.width)]
    if "," in column:
        return [k for part in column.split(",") for k in chosen(table, part.strip())]
    low, dots, high = column.partition("..")
    if not dots:
        return _span(table, column)
    first, last = _span(table, low.strip())[0], _span(table, high.strip())[-1]
    for family in series(names) if low in names and high in names else []:
        if first in family and last in family:
            ends = sorted((family[first], family[last]))
            inside = [k for k in family if ends[0] <= family[k] <= ends[1]]
            return sorted(inside, key=family.__getitem__, reverse=family[first] > family[last])
    return [*range(first, last + 1)] if first <= last else [*range(first, last - 1, -1)]


def flag_for(table: Table, columns: Columns) -> str:
    """Return a `--column` value that chooses these columns."""

    def label(k: int) -> str:
        name = table.folded_names[k]
        is_usable = name and not re.search(r"\.\.|[,=]", name) and _span(table, name) == [k]
        return name if is_usable else str(k + 1)

    first, last = label(columns[0]), label(columns[-1])
    short = [first, ALL] if table.width > 1 or table.names else [ALL]
    for flag in (*short, f"{first}..{last}"):
        if chosen(table, flag) == columns:
            return flag
    return ",".join(map(label, columns))


def _span(table: Table, name: str) -> Columns:
    """Return a column by its name or number. A name also covers the unnamed columns after it."""
    names = table.folded_names
    if name and name in names:
        end = names.index(name) + 1
        while end < len(names) and not names[end]:
            end += 1
        return [*range(names.index(name), end)]
    if 1 <= (whole_number(name) or 0) <= table.width:
        return [int(float(name)) - 1]
    labels = [x or str(k + 1) for k, x in enumerate(names)]
    hint = suggest(name, labels) or f"; they are {', '.join(labels[:20])}"
    raise InputError(f"the inputs have no column {name}{hint}")


def _by_name(table: Table, alphabet: Alphabet) -> list[Columns]:
    """Return the groups of columns that the header leaves open."""
    names = table.folded_names
    if not any(names):
        return [[*range(table.width)]]
    # An unnamed column belongs to the name before it. Those before every name are an index.
    owners: list[str] = []
    for name in names:
        owners.append(name or (owners[-1] if owners else "index"))
    rest = [k for k, owner in enumerate(owners) if owner not in OTHERS and owner not in SEQUENCES]
    named = [k for k, name in enumerate(names) if name in SEQUENCES]
    ids = [k for k in named if names[k] in IDS[:2]]
    if ids and alphabet.vocab:
        named = ids[:1]
    elif len(ids) < len(named):
        named = [k for k in named if k not in ids]
    groups = [_span(table, names[k]) if names.count(names[k]) == 1 else [k] for k in named]
    # A column called seq may only number the rows.
    if rest and all(_numbers_the_rows(table, k) for k in named):
        groups.append(rest)
    if not groups:
        raise InputError(
            f"no column ({', '.join(table.names[:20])}) is named as a sequence; give --column"
        )
    return groups


def _by_content(table: Table, columns: Columns, alphabet: Alphabet) -> list[Columns]:
    """Return the ways in which the columns of one group may hold the sequence."""
    if len(columns) < 2:
        return [columns]
    names = [table.folded_names[k] for k in columns]
    is_in_series = any(0 in family for family in series(names))
    may_be_index = not is_in_series and (table.is_text or bool(names[0]))
    if may_be_index and _numbers_the_rows(table, columns[0]):
        without = _by_content(table, columns[1:], alphabet)
        if _is_past_the_vocabulary(table, columns[0], alphabet):
            return without
        return [*without, columns, columns[:1]]
    if len(columns) > 2 and kinds_of(table, columns, alphabet) == [AS_IDS]:
        return _a_token_a_cell(table, columns)
    fitting = [k for k in columns if has_tokens(table, k, alphabet)]
    if strings := [k for k in fitting if _has_strings(table, k, alphabet)]:
        if not any(names) and _have_one_cell_a_row(table, fitting):
            return [fitting]
        singles = [k for k in fitting if k not in strings]
        together = [fitting, singles if len(singles) > 1 else []]
        if len(strings) > 2:
            return [*_a_token_a_cell(table, fitting), *([k] for k in strings)]
        return [*([k] for k in strings), *together]
    if not fitting:
        return _a_token_a_cell(table, columns)
    kept = [k for k in columns if k in fitting or not _is_beside(table, k, columns, alphabet)]
    is_in_one_piece = fitting == [*range(fitting[0], fitting[-1] + 1)]
    return [*_a_token_a_cell(table, kept), fitting if fitting != kept and is_in_one_piece else []]


def _a_token_a_cell(table: Table, columns: Columns) -> list[Columns]:
    """Return the columns together, and whatever else their names suggest."""
    names = [table.folded_names[k] for k in columns]
    are_letters = all(len(name) == 1 for name in names) and all(
        ord(a) + 1 == ord(b) for a, b in pairwise(names)
    )
    if not any(names[1:]) or are_letters:
        return [columns]
    found = [columns]
    for family in series(names):
        found.append([columns[k] for k in family])
        found.append([columns[k] for k in sorted(family, key=family.__getitem__)])
    if columns not in found[1:]:
        # Nothing says that these belong together: the last may be a label, and a y among them
        # a token.
        found += [columns[:-1], [*range(columns[0], columns[-1] + 1)]]
    return found


def _is_beside(table: Table, column: int, group: Columns, alphabet: Alphabet) -> bool:
    """Return whether a column without tokens holds labels, and not tokens that were forgotten."""
    cells = [str(cell) for cell in table.filled(column)]
    if name := table.folded_names[column]:
        has_series = bool(series(table.folded_names[k] for k in group))
        is_short = all(is_marker(x) or (len(x) == 1 and not alphabet.is_label(x)) for x in cells)
        return has_series and not numbered(name) and not is_short
    is_full = len(cells) == sum(map(bool, table.sample)) and len({*cells}) > 1
    return column == group[-1] and len(group) > 2 and is_full and all(map(alphabet.is_label, cells))


def _has_strings(table: Table, column: int, alphabet: Alphabet) -> bool:
    """Return whether some cell of the column has several tokens."""
    cells = table.filled(column)
    if any(map(is_list, cells)):
        return True
    for text in {cell for cell in cells if isinstance(cell, str) and cell not in alphabet}:
        if whole_number(text) is not None and not text.isdecimal():
            continue
        if len(text.split()) > 1 or len(alphabet.cut(text)) > 1:
            return True
    return False


def _have_one_cell_a_row(table: Table, columns: Columns) -> bool:
    """Return whether no row has two cells, but for tokens such as `<bos>`, which are no labels."""
    for row in table.rows:
        cells = [row[k] for k in columns if k < len(row) and not is_blank(row[k])]
        if sum(not is_marker(cell) for cell in cells) > 1:
            return False
    return True


def _numbers_the_rows(table: Table, column: int) -> bool:
    numbers = []
    for row in filter(None, table.rows):
        numbers.append(whole_number(row[column]) if column < len(row) else None)
        if len(numbers) == 3 and not counts_up(numbers):
            return False
    return len(numbers) > 2 and counts_up(numbers)


def _is_past_the_vocabulary(table: Table, column: int, alphabet: Alphabet) -> bool:
    """Return whether a column of numbers can be neither tokens nor ids."""
    numbers = [whole_number(cell) for cell in table.filled(column)]
    are_tokens = all(alphabet.spells(str(number)) for number in numbers)
    could_be_ids = all(number in alphabet.by_id for number in numbers) and all(
        whole_number(cell) is not None for cell in table.filled(column + 1)
    )
    return bool(alphabet.vocab) and not are_tokens and not could_be_ids
