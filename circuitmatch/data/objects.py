"""Python objects as tables, and with them the files that store objects: JSON and arrays."""

import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from circuitmatch.data.alphabet import Alphabet, pieces
from circuitmatch.data.tables import (
    IDS,
    OTHERS,
    SEQUENCES,
    Table,
    check_rows,
    is_blank,
    is_list,
    series,
)
from circuitmatch.errors import InputError, brief

MAX_IDS = 64_000_000


def from_object(data: Any, alphabet: Alphabet, place: str = "sequence") -> list[Table]:
    """Return the tables that an object may be. There are several if it has parts."""
    if _is_frame(data):
        return [_from_frame(data, place)]
    if isinstance(data, Mapping):
        return _from_mapping({str(k): _plain(x) for k, x in data.items()}, alphabet, place)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise InputError(
            f"inputs are a file or a list, and these have the type {type(data).__name__}"
        )
    rows = _plain(data)
    if isinstance(rows, np.ndarray):
        return [replace(_from_columns([("", rows)], place), names=[], has_ids=True)]
    rows = rows if isinstance(rows, list) else [rows]
    if any(isinstance(x, np.ndarray) for x in rows):
        return _parts({str(n): x for n, x in enumerate(rows, 1)}, alphabet, place)
    is_one_row = bool(rows) and all(isinstance(x, int) for x in rows)
    return [_from_rows([rows] if is_one_row else rows, place)]


def from_json(text: str, path: Path, alphabet: Alphabet) -> list[Table]:
    """Read one JSON value, or one a line."""
    try:
        whole = _plain(json.loads(text))
    except (ValueError, RecursionError) as error:
        if not getattr(error, "msg", "").startswith("Extra data") and text.strip():
            line = getattr(error, "lineno", 1)
            raise InputError(f"{path}, line {line} is not JSON: {brief(error)}") from None
        return [_from_json_lines(text, path)]
    if isinstance(whole, dict) or _has_rows(whole, alphabet):
        return from_object(whole, alphabet, f"{path}, item")
    return [_from_rows([whole], f"{path}, line")]


def from_arrays(path: Path, alphabet: Alphabet) -> list[Table]:
    """Read a file of NumPy or PyTorch, whose numbers are ids."""
    try:
        stored = _load(path)
    except InputError:
        raise
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise InputError(
            f"{path} is truncated, or holds more than arrays; save one array of ids, padded with -1"
        ) from None
    tables = from_object(stored, alphabet, f"{path}, row")
    return [replace(table, has_ids=True) for table in tables]


def _load(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > 8 * MAX_IDS:
            raise InputError(
                f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is "
                f"{8 * MAX_IDS / 1e6:,.0f} MB; give a part of it"
            )
    if path.suffix.lower() in (".npy", ".npz"):
        stored = np.load(path, allow_pickle=False)
    else:
        import torch

        stored = torch.load(path, map_location="cpu", weights_only=True)
    stored = dict(stored) if isinstance(stored, Mapping) else stored
    arrays = stored.values() if isinstance(stored, dict) else [stored]
    if all("float" in str(getattr(array, "dtype", "")) for array in arrays):
        raise InputError(f"{path} must hold integer ids, with one sequence a row")
    return stored


def _from_json_lines(text: str, path: Path) -> Table:
    check_rows(text.count("\n"), str(path))
    rows, numbers = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                rows.append(_plain(json.loads(line)))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number} is not JSON: {brief(error)}") from None
            numbers.append(number)
    return replace(_from_rows(rows, f"{path}, line"), numbers=numbers)


def _plain(value: Any) -> Any:
    """Return text, numbers, lists and dicts. Only a matrix of integers stays an array."""
    if isinstance(value, str):
        return intern(str(value))
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if kinds <= {int}:
            return list(value)
        return list(map(intern if kinds == {str} else _plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float):
        return value if value == value else ""
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items()}
    if _is_frame(value):
        return value
    if hasattr(value, "tolist"):
        return _plain_array(value)
    if hasattr(value, "to_pylist"):
        return _plain(value.to_pylist())
    if isinstance(value, Iterable):
        return _plain(list(value))
    return "" if value is None or str(value) == "<NA>" else str(value)


def _plain_array(array: Any) -> Any:
    shape = getattr(array, "shape", ())
    if len(shape) > 1 or "int" in str(getattr(array, "dtype", "")):
        if (size := np.prod(shape, dtype=float)) > MAX_IDS:
            raise InputError(
                f"an array of inputs has {size:,.0f} ids, and the limit is {MAX_IDS:,}; give a part"
            )
        check_rows(shape[0] if shape else 0, "an array of inputs")
    if len(shape) == 2 and "int" in str(array.dtype):
        return np.asarray(array.cpu() if hasattr(array, "cpu") else array)
    return _plain(array.tolist())


def _is_frame(value: Any) -> bool:
    """Return whether it is a table of pandas, Polars, Arrow or Hugging Face datasets."""
    has_columns = hasattr(value, "columns") or hasattr(value, "column_names")
    return has_columns and hasattr(value, "__len__") and not isinstance(value, Mapping)


def _from_frame(frame: Any, place: str) -> Table:
    if hasattr(frame, "items"):
        columns = frame.items()
    else:
        names = frame.column_names if hasattr(frame, "column_names") else frame.columns
        columns = ((name, frame[name]) for name in names)
    return _from_columns([(str(name), _plain(cells)) for name, cells in columns], place)


def _from_columns(columns: Sequence[tuple[str, Any]], place: str) -> Table:
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return Table(rows, place, range(1, len(rows) + 1), [name for name, _ in columns])


def _from_rows(given: list[Any], place: str) -> Table:
    """Make a table of strings, lists and records."""
    numbers = range(1, len(given) + 1)
    names = [*dict.fromkeys(name for row in given if isinstance(row, dict) for name in row)]
    if not names:
        return Table([row if isinstance(row, list) else [row] for row in given], place, numbers)
    if len(names) * len(given) > MAX_IDS:
        raise InputError(f"the records have {len(names):,} different keys; give them the same ones")
    main = next((name for name in names if name.casefold() in SEQUENCES), names[0])
    records = [row if isinstance(row, dict) else {main: row} for row in given]
    # A record that lacks the sequence is not an empty one: it has it under another key.
    if main.casefold() in SEQUENCES and not any(name.casefold() in IDS for name in names):
        for number, record in enumerate(records, 1):
            if record and not any(name.casefold() in SEQUENCES for name in record):
                raise InputError(f"{place} {number} has no key {main}, as the other records have")
    rows = [[record.get(name, "") for name in names] for record in records]
    return Table(rows, place, numbers, names)


def _from_mapping(data: dict[str, Any], alphabet: Alphabet, place: str) -> list[Table]:
    """Read a mapping as one record, as named columns, as numbered rows, or as several parts."""
    if {"columns", "data"} <= data.keys() and isinstance(data["columns"], list):
        return [_from_split(data, place)]
    if {"schema", "data"} <= data.keys():
        return from_object(data["data"], alphabet, place)
    if any(key.casefold() in SEQUENCES and isinstance(x, str) for key, x in data.items()):
        return [_from_rows([data], place)]
    values = list(data.values())
    if values and all(isinstance(x, dict) and not _is_table(x, alphabet) for x in values):
        return _from_grid(data, place)
    if all(map(str.isdecimal, data)) and not all(_is_token(x, alphabet) for x in values):
        return _from_numbered(data, place)
    tables = {key: x for key, x in data.items() if _is_table(x, alphabet)}
    lists = {key: x for key, x in data.items() if is_list(x) and key not in tables}
    if not tables and not any(_has_rows(x, alphabet) for x in lists.values()):
        is_wide = bool(series(lists)) and len({len(x) for x in lists.values()}) == 1
        return [_from_columns([*lists.items()], place) if is_wide else _from_rows([data], place)]
    # A mapping with no text in it holds settings.
    for key, value in data.items():
        if isinstance(value, dict) and any(isinstance(x, str | list) for x in value.values()):
            tables[key] = value
    parts = {k: x for k, x in data.items() if k in tables or k in lists}
    named = [x for key, x in lists.items() if key.casefold() in SEQUENCES]
    sizes = {len(x) for x in named or lists.values()}
    found = []
    if len(sizes) == 1 and (named or len(lists) > 1):
        # Lists of one length are the columns of one table.
        columns = [(k, x) for k, x in parts.items() if is_list(x) and len(x) in sizes]
        columns = [(k, x) for k, x in columns if named or k in lists]
        found.append(_from_columns(columns, place))
        parts = {k: x for k, x in parts.items() if k not in found[0].names}
    others = {k: x for k, x in parts.items() if k.casefold() not in OTHERS}
    return found + _parts(others, alphabet, place)


def _parts(parts: dict[str, Any], alphabet: Alphabet, place: str) -> list[Table]:
    tables = []
    for key, part in parts.items():
        if is_list(part) or isinstance(part, dict) or _is_frame(part):
            for table in from_object(part, alphabet, place):
                table.key = f"{key}:{table.key}" if table.key else key
                table.has_ids |= key.casefold() in IDS
                tables.append(table)
    return tables


def _from_split(data: dict[str, Any], place: str) -> Table:
    """Read what pandas writes for `orient="split"`."""
    rows, names = _plain(data["data"]), [str(name) for name in data["columns"]]
    if not is_list(rows) or not all(is_list(x) and len(x) == len(names) for x in rows):
        raise InputError(f"each {place} of data must have a cell for each of the columns")
    return replace(_from_rows([_plain(row) for row in rows], place), names=names)


def _from_grid(data: dict[str, dict[str, Any]], place: str) -> list[Table]:
    """Read a mapping of mappings. The keys that look like names are those of the columns."""
    inner = [*dict.fromkeys(key for cells in data.values() for key in cells)]
    outer_rank, inner_rank = _rank_as_names([*data]), _rank_as_names(inner)
    tables = []
    if inner_rank >= outer_rank:
        tables.append(_from_rows([*data.values()], place))
    if outer_rank >= inner_rank:
        rows = [{name: cells.get(key, "") for name, cells in data.items()} for key in inner]
        tables.append(_from_rows(rows, place))
    return tables if len(tables) == 1 else _both_ways(*tables)


def _from_numbered(data: dict[str, Any], place: str) -> list[Table]:
    """Read `{"0": ..., "1": ...}`, whose values are rows. Lists of one length may be columns."""
    by_row = _from_rows([*data.values()], place)
    sizes = {len(x) if isinstance(x, list) else 0 for x in data.values()}
    if len(data) < 2 or len(sizes) > 1 or sizes == {0}:
        return [by_row]
    return _both_ways(by_row, _from_columns([*data.items()], place))


def _both_ways(by_row: Table, by_column: Table) -> list[Table]:
    return [replace(by_column, key="by-column"), replace(by_row, key="by-row")]


def _rank_as_names(keys: list[str]) -> int:
    if any(key.casefold() in SEQUENCES or key.casefold() in OTHERS for key in keys):
        return 2
    return 0 if all(map(str.isdecimal, keys)) else 1


def _is_token(value: Any, alphabet: Alphabet) -> bool:
    if not isinstance(value, str):
        return isinstance(value, int | float)
    return value in alphabet or is_blank(value) or len(pieces(value)) == 1


def _has_rows(value: Any, alphabet: Alphabet) -> bool:
    """Return whether it lists sequences, and not the tokens of one."""
    return is_list(value) and not all(_is_token(item, alphabet) for item in value)


def _is_table(value: Any, alphabet: Alphabet) -> bool:
    """Return whether it has both rows and names of its own."""
    if isinstance(value, dict):
        return any(isinstance(x, dict) or _has_rows(x, alphabet) for x in value.values())
    if isinstance(value, list):
        return any(isinstance(row, dict) for row in value)
    return _is_frame(value)
