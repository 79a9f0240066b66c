"""Input sequences: text, JSON Lines, CSV and arrays of ids, in files or in memory."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitmatch.batch import Batch, encode
from circuitmatch.errors import InputError, brief
from circuitmatch.files import check_size, read_text
from circuitmatch.vocab import BOS, PAD, Vocab, is_special

MAX_BYTES = 64_000_000

Lines = dict[str, list[str]]
"""The tokens of each sequence, by where in the file it stands."""

Written = str | Path | Iterable[Any]
"""A file, or sequences in memory: strings, or rows of tokens or of ids."""
Sequences = Batch | Written

_ID_KEYS = ("input_ids", "ids", "token_ids")
_KEYS = (*_ID_KEYS, "tokens", "sequence", "sequences", "input", "inputs", "text", "string", "word")
_OTHER_COLUMNS = ("", "id", "index", "label", "target", "length")
_PIECE = re.compile(r"<[^\s<>]+>|.")


def read_inputs(source: Sequences, vocab: Vocab) -> Batch:
    """The sequences as they stand in a file, or in a list of strings or of rows of tokens or ids.

    `docs/language.md` lists the formats.
    """
    if isinstance(source, Batch):
        return source.with_vocab(vocab)
    return encode(vocab, read_lines(source, vocab))


def read_lines(source: Written, vocab: Vocab | None, named: Collection[str] = ()) -> Lines:
    """With no vocabulary, `named` are the tokens that the program names."""
    is_file = isinstance(source, str | Path)
    lines = (
        _from_file(Path(source), vocab, named)
        if isinstance(source, str | Path)
        else _from_memory(source, vocab)
    )
    lines = {origin: tokens for origin, tokens in lines.items() if tokens}
    if not lines:
        what = f"the inputs file {source}" if is_file else "the list of inputs"
        raise InputError(f"{what} has no sequences")
    return spaced(lines, vocab, named)


def _from_memory(source: Iterable[Any], vocab: Vocab | None) -> Lines:
    are_ids = hasattr(source, "shape")
    if isinstance(source, Mapping):
        source, key = _field(source, "the inputs")
        are_ids = key in _ID_KEYS
    if not isinstance(source, Iterable):
        raise InputError(
            f"inputs are a file or a list, and these have the type {type(source).__name__}"
        )
    rows = (x.tolist() if hasattr(x, "tolist") else x for x in source)
    return _from_values({f"sequence {n}": x for n, x in enumerate(rows, 1)}, vocab, are_ids)


def _from_file(path: Path, vocab: Vocab | None, named: Collection[str]) -> Lines:
    check_size(path, "inputs file", MAX_BYTES)
    if path.suffix.lower() in (".npy", ".npz", ".pt", ".pth"):
        rows = {f"{path}, row {n}": row for n, row in enumerate(_array_rows(path), 1)}
        return _from_numbers(rows, vocab, are_ids=True)
    text, suffix = read_text(path, "inputs file"), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _from_csv(text, path, vocab)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{"|\[("|\d+,))', text):
        return _from_json(text, path, vocab)
    return _from_text(text, path, vocab.symbols if vocab else named)


def spaced(lines: Lines, vocab: Vocab | None, named: Collection[str] = ()) -> Lines:
    """Words such as `aabb` cut into characters, where every token is one."""
    known = vocab.symbols if vocab else named
    if any(len(token) > 1 and not is_special(token) for token in known):
        return lines
    if not vocab and any(sum(not is_special(x) for x in words) > 1 for words in lines.values()):
        return lines

    def pieces(word: str) -> list[str]:
        if word in known:
            return [word]
        cut = _PIECE.findall(word)
        return cut if not vocab or all(x in vocab for x in cut) else [word]

    return {origin: [x for word in words for x in pieces(word)] for origin, words in lines.items()}


def without_padding(batch: Batch) -> Batch:
    """Padding at either end is no part of a sequence."""
    real = np.flatnonzero(batch.symbols != batch.vocab.symbols.get(PAD, -1))
    if len(real) == len(batch.symbols):
        return batch
    kept, first, sizes = np.unique(batch.sequence[real], return_index=True, return_counts=True)
    rows = [
        batch.symbols[a : b + 1] for a, b in zip(real[first], real[first + sizes - 1], strict=True)
    ]
    return Batch.from_symbols(batch.vocab, rows).with_offsets(batch.offsets[kept])


def with_bos(batch: Batch) -> Batch:
    """Each sequence starting with `<bos>`, if the vocabulary has one."""
    lacking = batch.position[batch.starts] > 0
    if BOS not in batch.vocab or not lacking.any():
        return batch
    symbols = np.insert(batch.symbols, batch.starts[lacking], batch.vocab.symbols[BOS])
    return Batch(batch.vocab, symbols, batch.lengths + lacking, batch.offsets)


def _from_text(text: str, path: Path, known: Collection[str]) -> Lines:
    def plain(word: str) -> str:
        quoted = (
            re.fullmatch(r"[\"“”](.+)[\"“”]|['‘’](.+)['‘’]", word) if word not in known else None
        )
        return quoted[1] or quoted[2] if quoted else word

    lines = {}
    for n, line in enumerate(text.split("\n"), 1):
        if "//" not in known and "/" not in known:
            line = re.sub(r"(^|\s)//.*", "", line)
        if "#" in known or not line.lstrip().startswith("#"):
            lines[f"{path}, line {n}"] = [x if x in known else plain(x) for x in line.split()]
    return lines


def _from_json(text: str, path: Path, vocab: Vocab | None) -> Lines:
    values: dict[str, Any] = {}
    try:
        whole = json.loads(text)
        whole = _field(whole, str(path))[0] if isinstance(whole, dict) else whole
        is_one = not isinstance(whole, list) or all(_is_token(x, vocab) for x in whole)
    except (ValueError, RecursionError):
        is_one = True
    if is_one:
        for n, line in enumerate(text.split("\n"), 1):
            try:
                values |= {f"{path}, line {n}": json.loads(line)} if line.strip() else {}
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {n} is not JSON: {brief(error)}") from None
    else:
        values = {f"{path}, item {n}": x for n, x in enumerate(whole, 1)}
    are_ids = bool(re.match(rf'\s*\{{\s*"({"|".join(_ID_KEYS)})"', text))
    return _from_values(values, vocab, are_ids)


def _from_values(values: dict[str, Any], vocab: Vocab | None, are_ids: bool) -> Lines:
    rows: dict[str, list[Any]] = {}
    for origin, value in values.items():
        if isinstance(value, dict):
            value, key = _field(value, origin)
            are_ids |= key in _ID_KEYS
        rows[origin] = value.split() if isinstance(value, str) else value
        if not isinstance(rows[origin], list | tuple) or not all(
            isinstance(x, str | int | np.integer) and not isinstance(x, bool) for x in rows[origin]
        ):
            raise InputError(f"{origin}: a sequence is a string, or a list of tokens or ids")
    if not any(isinstance(x, str) for row in rows.values() for x in row):
        return _from_numbers(rows, vocab, are_ids)
    return {origin: [*map(str, row)] for origin, row in rows.items()}


def _is_token(value: Any, vocab: Vocab | None) -> bool:
    return isinstance(value, int) or (
        isinstance(value, str) and (value in vocab if vocab else " " not in value)
    )


def _field(record: Mapping[str, Any], origin: str) -> tuple[Any, str]:
    """The sequence in a record, without what its `attention_mask` hides."""
    keys = [key for key in _KEYS if key in record] or list(record)
    if len(keys) != 1 and not (keys and keys[0] in _ID_KEYS):
        raise InputError(
            f"{origin}: which of {keys[:6]} is the sequence? Name it tokens or input_ids"
        )
    value, mask = record[keys[0]], record.get("attention_mask")
    try:
        return (value if mask is None else np.where(np.asarray(mask), value, -1).tolist()), keys[0]
    except ValueError:
        raise InputError(f"{origin}: the attention_mask does not have the ids' shape") from None


def _from_csv(text: str, path: Path, vocab: Vocab | None) -> Lines:
    if declared := re.match(r"sep=(.)\n", text):
        text = "\n" + text[declared.end() :]
    mark = declared[1] if declared else max(",;\t", key=text.count)
    try:
        table = enumerate(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True), 1)
        rows = {
            f"{path}, line {n}": [x.strip() for x in row]
            for n, row in table
            if "".join(row).strip()
        }
    except csv.Error as error:
        raise InputError(f"{path} is not CSV: {error}") from None
    if not rows:
        return {}
    origin, first = next(iter(rows.items()))
    named = [k for k, x in enumerate(first) if x.lower() in _KEYS and not (vocab and x in vocab)]
    titles = [x for x in first if x]
    is_numbering = len(titles) > 3 and titles == [str(k) for k in range(len(titles))]
    unknown = vocab and all(
        x.isidentifier() and x not in vocab and not set(x) <= set(vocab.tokens) for x in titles
    )
    if named or is_numbering or unknown:
        del rows[origin]
        columns = named[:1] or [k for k, x in enumerate(first) if x.lower() not in _OTHER_COLUMNS]
        rows = {key: [row[k] for k in columns if k < len(row)] for key, row in rows.items()}
    for origin, row in rows.items():
        if sum(map(bool, row)) > 1 and any(" " in x for x in row):
            raise InputError(
                f"{origin}: it has several columns and one holds several tokens, so which is the "
                "sequence? Add a header that names it tokens"
            )
    lines = {origin: " ".join(row).split() for origin, row in rows.items()}
    words = {x for row in lines.values() for x in row}
    if (
        vocab
        and not words <= set(vocab.tokens)
        and all(re.fullmatch(r"-?(0|[1-9]\d{0,8})(\.0)?", x) for x in words)
    ):
        numbers = {key: [int(float(x)) for x in row] for key, row in lines.items()}
        if any(len(row) > 1 for row in numbers.values()):
            return _from_numbers(numbers, vocab, bool(named) and first[named[0]] in _ID_KEYS)
    return lines


def _array_rows(path: Path) -> list[list[int]]:
    try:
        if path.suffix.lower() in (".npy", ".npz"):
            stored = np.load(path, allow_pickle=False)
        else:
            import torch

            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise InputError(
            f"{path} is truncated, or holds more than arrays; save one array of ids, padded with -1"
        ) from None
    stored = _field(stored, str(path))[0] if isinstance(stored, Mapping) else stored
    rows = [np.asarray(row) for row in stored] if np.iterable(stored) else []
    if rows and rows[0].ndim == 0:
        rows = [np.asarray(stored)]
    if not all(row.ndim == 1 and row.dtype.kind in "iu" for row in rows):
        raise InputError(f"{path} must hold integer ids, with one sequence a row")
    return [row.tolist() for row in rows]


def _from_numbers(rows: dict[str, list[int]], vocab: Vocab | None, are_ids: bool) -> Lines:
    """Negative numbers are padding. Others are ids, or tokens if that is the only way they fit."""
    rows = {origin: [x for x in row if x >= 0] for origin, row in rows.items()}
    written = {origin: [*map(str, row)] for origin, row in rows.items()}
    if not vocab:
        if are_ids:
            raise InputError("the inputs are ids, so the program needs a vocab line to name them")
        return written
    tokens, used = dict(zip(vocab.ids, vocab.tokens, strict=True)), set().union(*rows.values())
    if not are_ids and all(str(x) in vocab for x in used):
        if used <= tokens.keys() and (odd := [x for x in sorted(used) if tokens[x] != str(x)]):
            raise InputError(
                f"{next(iter(rows))}: {odd[0]} could be the token {odd[0]} or the id of "
                f"{tokens[odd[0]]}; quote tokens, or put ids under the name input_ids"
            )
        return written
    for origin, row in rows.items():
        if unknown := [x for x in row if x not in tokens]:
            raise InputError(
                f"{origin}: no token has the id {unknown[0]}; pad with -1 or with {PAD}"
            )
    lines = {origin: [tokens[x] for x in row] for origin, row in rows.items()}
    for words in lines.values():
        while words and words[-1] == PAD:
            words.pop()
    return lines
