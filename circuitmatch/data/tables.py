"""Files and Python objects as rows of cells. What the cells mean is for `inputs` to say."""

import ast
import csv
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from circuitmatch.data.files import read_text
from circuitmatch.errors import InputError, brief

IDS = ("input_ids", "ids", "token_ids")
SEQUENCE = re.compile(rf"{'|'.join(IDS)}|(token|seq|sequence|input|text|string|word)s?", re.I)
PIECE = re.compile(r"<[^\s<>]+>|\S")
_ENCLOSED = re.compile("[\\[\"“”'‘’]")


@dataclass
class Table:
    rows: dict[str, list[Any]]
    """Cells by where their row stands. A cell is text, a number, or a list of those."""
    names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_spreadsheet: bool = False
    """Whether text may stand for numbers."""
    are_records: bool = False
    """Whether each row named its own fields, so that no sequence runs across them."""


def from_file(path: Path, tokens: Collection[str], is_whole: bool, column: str) -> Table:
    """Read a file as a table.

    `tokens` are the vocabulary if `is_whole`, and else some of it. `column` may be a name.
    """
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz", ".pt", ".pth"):
        table = from_data(_arrays(path), f"{path}, row")
        if not all(type(x) is int for row in table.rows.values() for x in row[0]):
            raise InputError(f"{path} must hold integer ids, with one sequence a row")
        return table
    text = read_text(path, "inputs file")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{"|\[("|\d+,))', text):
        return _from_json(text, path, tokens if is_whole else None)
    table = _delimited(text, path, tokens, is_whole)
    _take_header(table, tokens if is_whole else (), column)
    return table


def from_data(data: Any, origin: str = "sequence") -> Table:
    """Make a table of rows or records, or of named columns as in a DataFrame."""
    data = data.to_dict("list") if hasattr(data, "columns") else data
    data = {IDS[0]: data} if getattr(data, "ndim", 0) == 2 else data
    if isinstance(data, Mapping):
        lists = {k: _plain(x) for k, x in data.items() if isinstance(_plain(x), list)}
        data = [
            dict(zip(lists, x, strict=True)) for x in zip_longest(*lists.values(), fillvalue="")
        ]
        # A list of records may stand under a name, beside notes on it.
        data = next((x for x in lists.values() if x and isinstance(x[0], Mapping)), data)
    if not isinstance(data, Iterable):
        raise InputError(
            f"inputs are a file or a list, and these have the type {type(data).__name__}"
        )
    return _from_rows({f"{origin} {n}": x for n, x in enumerate(data, 1)})


def _from_rows(given: dict[str, Any]) -> Table:
    names = [*dict.fromkeys(k for x in given.values() if isinstance(x, Mapping) for k in x)]
    first = next((x for x in names if SEQUENCE.fullmatch(str(x))), names[0] if names else None)
    rows = {}
    for origin, row in given.items():
        if names:
            record = row if isinstance(row, Mapping) else {first: row}
            rows[origin] = [_plain(record.get(name, "")) for name in names]
        else:
            rows[origin] = cells if isinstance(cells := _plain(row), list) else [cells]
    return Table(rows, [*map(str, names)], are_records=bool(names))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str):
        return intern(str(value))
    if isinstance(value, Mapping) and all(str(key).isdecimal() for key in value):
        return list(value.values())  # A column, as pandas writes it.
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _arrays(path: Path) -> Any:
    try:
        if path.suffix.lower() in (".npy", ".npz"):
            stored = np.load(path, allow_pickle=False)
        else:
            import torch

            stored = torch.load(path, map_location="cpu", weights_only=True)
        found = {**stored} if isinstance(stored, Mapping) else {IDS[0]: stored}
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise InputError(
            f"{path} is truncated, or holds more than arrays; save one array of ids, padded with -1"
        ) from None
    # An array holds ids, whatever its name.
    key = next((x for x in found if SEQUENCE.fullmatch(str(x))), None)
    if key is None and len(found) != 1:
        raise InputError(f"{path}: which of {list(found)[:6]} is the sequence? Name it input_ids")
    own = {IDS[0]: found[key or next(iter(found))], "attention_mask": found.get("attention_mask")}
    own = {
        k: x if isinstance(x := _plain(y), list) else [x] for k, y in own.items() if y is not None
    }
    return {k: x if all(isinstance(y, list) for y in x) else [x] for k, x in own.items()}


def _shared(value: Any) -> Any:
    """Share equal tokens as one string, so that a line's own are freed before the next is read."""
    return {k: _plain(x) for k, x in value.items()} if isinstance(value, dict) else _plain(value)


def _from_json(text: str, path: Path, vocabulary: Collection[str] | None) -> Table:
    def is_token(x: Any) -> bool:
        is_word = isinstance(x, str) and (x in vocabulary if vocabulary else " " not in x)
        return is_word or isinstance(x, int)

    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        whole = None
    # Only a file that is one value, and more than one sequence, is not JSON Lines.
    columns = [*map(_plain, whole.values())] if isinstance(whole, dict) else [whole]
    if any(isinstance(x, list) and not all(map(is_token, x)) for x in columns):
        return from_data(whole, f"{path}, item")
    rows = {f"{path}, line 1": whole} if whole is not None else {}
    for n, line in enumerate(text.split("\n") if whole is None else (), 1):
        try:
            rows |= {f"{path}, line {n}": _shared(json.loads(line))} if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {n} is not JSON: {brief(error)}") from None
    return _from_rows(rows)


def _delimited(text: str, path: Path, tokens: Collection[str], is_whole: bool) -> Table:
    is_spreadsheet, lines = path.suffix.lower() in (".csv", ".tsv"), text.rstrip().split("\n")
    marks = [x for x in ",;\t" if is_spreadsheet or x == "\t" or (is_whole and x not in tokens)]
    stated = re.fullmatch(r"sep=(.)", lines[0])
    mark = stated[1] if stated else max(marks, key=lambda x: (text.count(x), x == "\t"))
    quoting: Any = csv.QUOTE_MINIMAL if is_spreadsheet else csv.QUOTE_NONE
    reader, rows = (
        csv.reader(
            (f"{x}\n" for x in lines), delimiter=mark, skipinitialspace=True, quoting=quoting
        ),
        {},
    )
    try:
        for row in reader:
            line = lines[reader.line_num - 1].lstrip()
            # A spreadsheet's errors, such as #DIV/0!, start like a comment.
            start = re.match(rf"//|#(?![A-Z][^\s]*{re.escape(mark)})", line)
            is_comment = start and line[0] not in tokens and "//" not in tokens
            if not is_comment and not (stated and reader.line_num == 1):
                rows[f"{path}, line {reader.line_num}"] = _cells(row, tokens, is_spreadsheet)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} cannot be read: {error}") from None
    # Two words a line may be a string and its label.
    sizes = {len(_split(row)) if len(row) < 2 else -1 for row in rows.values()}
    if is_whole and sizes - {0} == {2}:
        rows = {origin: _split(row) for origin, row in rows.items()}
    return Table(rows, is_spreadsheet=is_spreadsheet)


def _split(row: list[Any]) -> list[str]:
    return " ".join(map(str, row)).split()


def _cells(row: list[str], tokens: Collection[str], is_spreadsheet: bool) -> list[Any]:
    def unquoted(found: re.Match[str]) -> str:
        return found[0] if found[0] in tokens else found[1] or found[2]

    def cell(text: str) -> Any:
        if not _ENCLOSED.search(text):
            return intern(text)
        if is_spreadsheet and re.fullmatch(
            r"\[(\d+|(['\"])[^\\'\"]+\2)(, ?(\d+|(['\"])[^\\'\"]+\5))*\]", text
        ):
            return ast.literal_eval(
                re.sub(r"(?<![^\[, ])0+(?=\d)", "", text)
            )  # As pandas writes a list.
        return re.sub(r"(?<!\S)(?:[\"“”](.+?)[\"“”]|['‘’](.+?)['‘’])(?!\S)", unquoted, text)

    if "//" not in tokens and "/" not in tokens and "//" in (line := "\0".join(row)):
        row = re.sub(r"(?<![^\s\0])//.*", "", line).split("\0")
    return [cell(x.strip()) for x in row]


def _take_header(table: Table, vocabulary: Collection[str], column: str) -> None:
    """Take off the header, which is the last row at the top that cannot be data.

    Titles stand above it.
    """
    folded = {x.casefold() for x in vocabulary}

    def is_named(row: list[Any]) -> bool:
        own = [str(x) for x in row if x and str(x) not in vocabulary]
        numbers = row[1:] if row[:1] == [""] else row if len(row) > 3 else []
        is_numbering = len(numbers) > 1 and numbers == [*map(str, range(len(numbers)))]
        is_given = any(x.casefold() == column and not x.isdecimal() for x in own)
        stems = [x[1] for cell in own if (x := re.fullmatch(r"(\w*?[^\W\d])\d+", cell))]
        is_series = (
            len(stems) > max(1, len(row) / 2) and len({*stems}) == 1 and not is_data(stems[0])
        )
        return is_numbering or is_series or is_given or any(map(SEQUENCE.fullmatch, own))

    def is_data(cell: Any) -> bool:
        """Return whether a cell is mostly tokens, in any case, so that a slip makes no header."""
        words = str(cell).casefold().split()
        pieces = [y for x in words for y in ([x] if x in folded else PIECE.findall(x))]
        return 2 * sum(x in folded for x in pieces) > len(pieces)

    def is_prose(row: list[Any]) -> bool:
        has_words = any(map(str.isalpha, "".join(map(str, row))))
        return not any(row) or (has_words and not any(map(is_data, row)))

    rows = table.rows
    top = [*takewhile(lambda x: is_named(rows[x]) or is_prose(rows[x]), rows)]
    written = [x for x in top if any(rows[x])]
    named = [x for x in written if is_named(rows[x])]
    is_table = table.is_spreadsheet or any(len(rows[x]) > 1 for x in written)
    if not named and not (written and vocabulary and is_table and len(top) < len(rows)):
        return
    header = max(named[::-1] or written[-1:], key=lambda x: sum(map(bool, rows[x])))
    header = header if named and len(rows[header]) >= len(rows[written[-1]]) else written[-1]
    table.names = [str(x) for x in rows[header]]
    table.notes.append(f"{header} was taken as the header, and nothing above it as data.")
    for origin in top[: top.index(header) + 1]:
        del rows[origin]
    width = max((k + 1 for row in rows.values() for k, x in enumerate(row) if x), default=0)
    if width > len(table.names) and sum(map(bool, table.names)) > 1:
        raise InputError(
            f"{header} names {len(table.names)} columns, but rows are wider than the header "
            f"({width}); name every column, or remove the header"
        )
    table.names += [""] * (width - len(table.names))
