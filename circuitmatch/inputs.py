"""Input sequences, from files or memory. Every source is a table, and one rule reads it.

A sequence is one column of a row, or its cells together. A table with one such reading in the
vocabulary is read, and one with several is refused.
"""

import re
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from itertools import chain, pairwise, takewhile
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from circuitmatch import tables
from circuitmatch.batch import Batch, encode
from circuitmatch.errors import InputError, Notice, suggest
from circuitmatch.files import check_size
from circuitmatch.tables import IDS, PIECE, SEQUENCE, Table
from circuitmatch.vocab import BOS, PAD, Vocab, is_special

MAX_BYTES = 64_000_000

Lines = dict[str, list[str]]
"""The tokens of each sequence, by where in the file it stands. A file can have millions, so equal
tokens are one string, and rows are rewritten one at a time, in place."""
Written = str | Path | Iterable[Any]
"""A file, or sequences in memory: strings, rows of tokens or of ids, or a table of them."""
Sequences = Batch | Written

_MASK, _SHOWN = "attention_mask", 24
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,8})(\.0+)?|-?\d(\.\d+)?[eE]\+0\d")
_OTHER = re.compile(rf"id|index|idx|unnamed: 0|labels?|targets?|class|y|length|{_MASK}")


def read_inputs(
    source: Sequences, vocab: Vocab, column: str | None = None, keep_empty: bool = False
) -> Batch:
    """The sequences as they stand in a file, a list or a table; see `docs/inputs.md`.

    `column` settles a table with several readings. `keep_empty` reads an empty row as `<bos>`.
    """
    if isinstance(source, Batch):
        return source.with_vocab(vocab)
    lines, notes = read_lines(source, vocab, (), column, keep_empty)
    for note in (x for x in notes if "--keep-empty" in x):
        warnings.warn(note, Notice, stacklevel=2)
    return encode(vocab, lines)


def read_lines(
    source: Written,
    vocab: Vocab | None,
    named: Collection[str] = (),
    column: str | None = None,
    keep_empty: bool = False,
) -> tuple[Lines, list[str]]:
    """Also notes on how it was read. With no vocabulary, `named` are the program's tokens."""
    what, column = "the list of inputs", str(column or "").strip().casefold()
    if is_file := isinstance(source, str | Path):
        what, path = f"the inputs file {source}", Path(str(source))
        check_size(path, "inputs file", MAX_BYTES)
        table = tables.from_file(path, vocab.symbols if vocab else named, bool(vocab), column)
    else:
        table = tables.from_data(source)
    choices = _choices(table, column, vocab, named)
    readings = {x: _read(table, own, vocab, named) for x, own in choices.items()}
    # One mistyped token must be an error, and not a reason to read another column.
    fitting = {
        x: own
        for x, own in readings.items()
        if 2 * _strays(own, vocab) <= sum(map(bool, own.values())) > 0
    }
    if any(x != y for x, y in pairwise(fitting.values())):
        shown = (f"--column {x} gives {_first(own)[1]}" for x, own in fitting.items())
        raise InputError(
            f"{what} has several readings, so which is the sequence? {'; '.join(shown)}"
        )
    lines = next(iter((fitting or readings).values()), {})
    if not any(lines.values()):
        raise InputError(f"{what} has no sequences")
    notes = [*table.notes, "The first input ({}) was read as {}".format(*_first(lines))] * is_file
    if (empty := [x for x in lines if not lines[x]]) and not keep_empty:
        notes.append(
            f"Empty lines were skipped: {len(empty):,}, the first at {empty[0]}. --keep-empty "
            "reads each as the empty string."
        )
    elif empty and vocab and BOS not in vocab:
        raise InputError(f"{empty[0]}: the empty string is {BOS} alone, which the vocabulary lacks")
    return {x: own or [BOS] for x, own in lines.items() if own or keep_empty}, notes


def spaced(lines: Lines, vocab: Vocab | None, named: Collection[str] = ()) -> Lines:
    """Words such as `aabb` cut into characters, in place, where every token is one."""
    known = vocab.symbols if vocab else named
    if any(len(token) > 1 and not is_special(token) for token in known):
        return lines
    if not vocab and any(sum(not is_special(x) for x in words) > 1 for words in lines.values()):
        return lines

    def pieces(word: str) -> list[str]:
        if word in known:
            return [word]
        cut = PIECE.findall(word)
        return cut if not vocab or all(x in vocab for x in cut) else [word]

    for words in lines.values():
        if not all(map(known.__contains__, words)):
            words[:] = map(intern, chain.from_iterable(map(pieces, words)))
    return lines


def without_padding(batch: Batch) -> Batch:
    """Padding at either end is no part of a sequence."""
    if (is_real := batch.symbols != batch.vocab.symbols.get(PAD, -1)).all():
        return batch
    real = np.flatnonzero(is_real)
    kept, first, sizes = np.unique(batch.sequence[real], return_index=True, return_counts=True)
    rows = [
        batch.symbols[a : b + 1] for a, b in zip(real[first], real[first + sizes - 1], strict=True)
    ]
    return Batch.from_symbols(batch.vocab, rows).with_offsets(batch.offsets[kept])


def with_bos(batch: Batch) -> Batch:
    """Each sequence starting with `<bos>`, if the vocabulary has one."""
    lacking = ~batch.has_bos
    if BOS not in batch.vocab or not lacking.any():
        return batch
    symbols = np.insert(batch.symbols, batch.starts[lacking], batch.vocab.symbols[BOS])
    return Batch(batch.vocab, symbols, batch.lengths + lacking, batch.offsets)


def _choices(
    table: Table, column: str, vocab: Vocab | None, named: Collection[str]
) -> dict[str, list[int]]:
    """Sets of columns that may be the sequence, each by the `--column` that chooses it."""
    rows, names = table.rows.values(), [x.casefold() for x in table.names]
    labels = names or [str(k + 1) for k in range(max(map(len, rows), default=0))]

    def span(name: str) -> list[int]:
        """A name also covers the unnamed columns after it."""
        if name not in labels:
            hint = suggest(name, labels) or f"; they are {', '.join(filter(None, labels[:20]))}"
            raise InputError(f"the inputs have no column {name}{hint}")
        first = labels.index(name)
        return [first, *takewhile(lambda k: not labels[k], range(first + 1, len(labels)))]

    if column:
        low, _, high = column.partition("..")
        is_all = column == "all" and column not in labels
        first, last = (0, len(labels) - 1) if is_all else (span(low)[0], span(high or low)[-1])
        return {column: [*range(first, last + 1)]}
    known = [x for x in names if x in IDS][:1] or [*filter(SEQUENCE.fullmatch, names)]
    if table.are_records or len(known) > 1 or (known and len(span(known[0])) == 1):
        return {x: span(x) for x in known or names}
    own = [k for k, x in enumerate(labels) if any(labels[: k + 1]) and not _OTHER.fullmatch(x)]
    numbers = {k: int(x[0]) for k in own if (x := re.search(r"\d{1,9}$", labels[k]))}
    numbered = sorted(numbers, key=numbers.__getitem__)
    own = span(known[0]) if known else numbered if len(numbered) > 1 else own
    if names and not own:
        raise InputError(f"no column ({', '.join(names)}) is named as a sequence; give --column")
    if all(sum(x != "" for x in row) < 2 for row in rows):
        return {"all": own}
    found = {f"{labels[own[0]]}..{labels[own[-1]]}" if len(own) < len(labels) else "all": own}
    if not names and len(rows) > 2 and all(x[:1] == [str(k)] for k, x in enumerate(rows)):
        found[f"2..{len(labels)}"] = own[1:]
    cells = {x for row in rows for x in row if isinstance(x, str)} - {""}
    if not any(map(is_special, cells)) and not (len(own) > 2 and _are_numbers(table, cells, vocab)):
        for k in own:
            words = {x: [*map(str, _words(row[k : k + 1]))] for x, row in table.rows.items()}
            is_text = any(not isinstance(x, int) for row in rows for x in row[k : k + 1])
            if is_text and any(len(x) > 1 for x in spaced(words, vocab, named).values()):
                found[labels[k] or str(k + 1)] = [k]
    return found


def _read(table: Table, columns: list[int], vocab: Vocab | None, named: Collection[str]) -> Lines:
    names, rows = [x.casefold() for x in table.names], {}
    used, kinds = set[Any](), set[type]()
    for origin, row in table.rows.items():
        rows[origin] = words = _words(row[k] for k in columns if k < len(row))
        mask = _words(x for name, x in zip(names, row, strict=False) if name == _MASK)
        if any(hidden := [x in (0, "0") for x in mask]):
            if len(mask) != len(words):
                raise InputError(f"{origin}: the {_MASK} does not have the sequence's length")
            rows[origin] = [x for x, is_hidden in zip(words, hidden, strict=True) if not is_hidden]
        used.update(rows[origin])
        kinds.update(map(type, rows[origin]))
    texts = {*map(str, used)}
    are_ids = any(names[k] in IDS for k in columns if names) and all(map(_NUMBER.fullmatch, texts))
    is_long = any(len(row) > 1 for row in rows.values())
    if are_ids or kinds == {int} or (is_long and _are_numbers(table, texts, vocab)):
        # Negative numbers are padding.
        numbers = {x: int(float(x)) for x in used if float(x) >= 0}
        for row in rows.values():
            row[:] = [numbers[x] for x in row if x in numbers]
        return _from_numbers(rows, vocab, are_ids)
    return spaced(rows if kinds <= {str} else _rewritten(rows, str), vocab, named)


def _words(cells: Iterable[Any]) -> list[Any]:
    """Text, and whole numbers where the cells hold those."""
    words: list[Any] = []
    for cell in cells:
        if isinstance(cell, str):
            words += map(intern, cell.split())
        else:
            items = cell if isinstance(cell, list) else [cell]
            words += (x if isinstance(x, (str, int)) else repr(x) for x in items)
    return words


def _rewritten(rows: dict[str, list[Any]], token: Callable[[Any], str]) -> Lines:
    shared = lru_cache(None, typed=True)(token)
    for row in rows.values():
        row[:] = map(shared, row)
    return rows


def _are_numbers(table: Table, words: set[str], vocab: Vocab | None) -> bool:
    """Whether a spreadsheet's cells are no tokens as text, but are tokens or ids as numbers."""
    are_whole = (_NUMBER.fullmatch(x) and float(x).is_integer() for x in words)
    if not (table.is_spreadsheet and vocab and all(are_whole)):
        return False
    numbers = {x for word in words if (x := int(float(word))) >= 0}
    fits = numbers <= {*vocab.ids} or all(str(x) in vocab for x in numbers)
    return fits and not all(x in vocab for x in words)


def _strays(lines: Lines, vocab: Vocab | None) -> int:
    return sum(not vocab.symbols.keys() >= {*own} for own in lines.values()) if vocab else 0


def _first(lines: Lines) -> tuple[str, str]:
    origin, words = next(((x, own) for x, own in lines.items() if own), ("", ["nothing"]))
    return origin, " ".join(words[:_SHOWN]) + " ..." * (len(words) > _SHOWN)


def _from_numbers(rows: dict[str, list[int]], vocab: Vocab | None, are_ids: bool) -> Lines:
    """They are ids, or tokens if that is the only way they fit."""
    if not vocab:
        if are_ids:
            raise InputError("the inputs are ids, so the program needs a vocab line to name them")
        return _rewritten(rows, str)
    tokens, used = dict(zip(vocab.ids, vocab.tokens, strict=True)), set().union(*rows.values())
    if not are_ids and all(str(x) in vocab for x in used):
        if used <= tokens.keys() and (odd := [x for x in sorted(used) if tokens[x] != str(x)]):
            raise InputError(
                f"{next(iter(rows))}: {odd[0]} could be the token {odd[0]} or the id of "
                f"{tokens[odd[0]]}; quote tokens, or put ids under the name input_ids"
            )
        return _rewritten(rows, str)
    for origin, row in rows.items():
        if unknown := [x for x in row if x not in tokens]:
            raise InputError(
                f"{origin}: no token has the id {unknown[0]}; pad with -1 or with {PAD}"
            )
    lines = _rewritten(rows, tokens.__getitem__)
    for words in lines.values():
        while words and words[-1] == PAD:
            words.pop()
    return lines
