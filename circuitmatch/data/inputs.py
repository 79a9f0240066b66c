"""Input sequences, from files or memory. Every source is a table, and one rule reads it.

A sequence is one column of a row, or its cells together. A table with one such reading in the
vocabulary is read, and one with several is refused.
"""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from circuitmatch.data import tables
from circuitmatch.data.batch import Batch, encode
from circuitmatch.data.ends import with_bos as with_bos
from circuitmatch.data.ends import without_padding as without_padding
from circuitmatch.data.files import check_size
from circuitmatch.data.reading import MASK, ColumnReading, Lines, are_numbers, spaced, words_of
from circuitmatch.data.tables import IDS, SEQUENCE, Table
from circuitmatch.data.vocab import BOS, Vocab, is_special
from circuitmatch.errors import InputError, Notice, suggest

MAX_BYTES = 64_000_000

Written = str | Path | Iterable[Any]
"""A file, or sequences in memory: strings, rows of tokens or of ids, or a table of them."""
Sequences = Batch | Written

_SHOWN = 24
_OTHER = re.compile(rf"id|index|idx|unnamed: 0|labels?|targets?|class|y|length|{MASK}")


def read_inputs(
    source: Sequences, vocab: Vocab, column: str | None = None, keep_empty: bool = False
) -> Batch:
    """Read sequences as they stand in a file, a list or a table.

    Parameters
    ----------
    source
        A path, strings, rows of tokens or ids, a DataFrame, or the output of a tokenizer.
    vocab
        The tokens that may occur.
    column
        The column that is the sequence, if the table has several readings.
    keep_empty
        Read an empty row as `<bos>` alone, and do not skip it.

    Returns
    -------
    Batch
        The sequences, with nothing added.

    Examples
    --------
    >>> cm.read_inputs(["a b", "abb"], cm.Vocab.parse("a b")).tokens(1)
    ['a', 'b', 'b']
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
    """Return the tokens of each input, and notes on how they were read.

    With no vocabulary, `named` are the program's tokens.
    """
    notes: list[str] = []
    chunks = read_chunks(source, vocab, named, column, keep_empty, notes)
    return {x: own for lines in chunks for x, own in lines.items()}, notes


def read_chunks(
    source: Written,
    vocab: Vocab | None,
    named: Collection[str],
    column: str | None,
    keep_empty: bool,
    notes: list[str],
) -> Iterator[Lines]:
    """Yield the inputs some rows at a time. Notes are added to `notes` after the last."""
    what, column = "the list of inputs", str(column or "").strip().casefold()
    if is_file := isinstance(source, str | Path):
        what, path = f"the inputs file {source}", Path(str(source))
        check_size(path, "inputs file", MAX_BYTES)
        table = tables.from_file(path, vocab.symbols if vocab else named, bool(vocab), column)
    else:
        table = tables.from_data(source)
    choices = _choices(table, column, vocab, named)
    readings = {x: ColumnReading(table, own, vocab, named) for x, own in choices.items()}
    # One mistyped token must be an error, and not a reason to read another column.
    fitting = {x: own for x, own in readings.items() if len(readings) == 1 or own.fits()}
    if any(x != y for pair in pairwise(fitting.values()) for x, y in zip(*pair, strict=True)):
        shown = (f"--column {x} gives {_first(own)[1]}" for x, own in fitting.items())
        raise InputError(
            f"{what} has several readings, so which is the sequence? {'; '.join(shown)}"
        )
    chunks: Iterable[Lines] = next(iter((fitting or readings).values()), [])
    if not (first := _first(chunks))[0]:
        raise InputError(f"{what} has no sequences")
    if is_file:
        notes += [*table.notes, "The first input ({}) was read as {}".format(*first)]
    empty: list[str] = []
    for lines in chunks:
        empty += (x for x in lines if not lines[x])
        if empty and keep_empty and vocab and BOS not in vocab:
            raise InputError(
                f"{empty[0]}: the empty string is {BOS} alone, which the vocabulary lacks"
            )
        if kept := {x: own or [BOS] for x, own in lines.items() if own or keep_empty}:
            yield kept
    if empty and not keep_empty:
        notes.append(
            f"Empty lines were skipped: {len(empty):,}, the first at {empty[0]}. --keep-empty "
            "reads each as the empty string."
        )


def _choices(
    table: Table, column: str, vocab: Vocab | None, named: Collection[str]
) -> dict[str, list[int]]:
    """Return sets of columns that may be the sequence, each by the `--column` that chooses it."""
    rows, names = table.rows.values(), [x.casefold() for x in table.names]
    labels = names or [str(k + 1) for k in range(max(map(len, rows), default=0))]

    def span(name: str) -> list[int]:
        """Return the columns of a name, which also covers the unnamed columns after it."""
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
    if not any(map(is_special, cells)) and not (len(own) > 2 and are_numbers(table, cells, vocab)):
        for k in own:
            words = {x: [*map(str, words_of(row[k : k + 1]))] for x, row in table.rows.items()}
            is_text = any(not isinstance(x, int) for row in rows for x in row[k : k + 1])
            if is_text and any(len(x) > 1 for x in spaced(words, vocab, named).values()):
                found[labels[k] or str(k + 1)] = [k]
    return found


def _first(chunks: Iterable[Lines]) -> tuple[str, str]:
    filled = ((x, own) for lines in chunks for x, own in lines.items() if own)
    origin, words = next(filled, ("", ["nothing"]))
    shown = " ".join(words[:_SHOWN])
    return origin, f"{shown} ..." if len(words) > _SHOWN else shown
