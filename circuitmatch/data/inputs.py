"""Input sequences, from files or memory. Every source is a table, and one rule reads it.

A reading is a choice of rows and columns. It leaves something out only where the source says so.
A source with one reading is read, and one with several is refused with the `--column` of each.
"""

import re
import shlex
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from circuitmatch.arguments import checked
from circuitmatch.data import columns, reading
from circuitmatch.data.alphabet import Alphabet, whole_number
from circuitmatch.data.batch import Batch, encode
from circuitmatch.data.delimited import from_text
from circuitmatch.data.files import check_size, read_text
from circuitmatch.data.objects import from_arrays, from_json, from_object
from circuitmatch.data.reading import AS_IDS, AS_TOKENS, ColumnReading, Lines, kinds_of
from circuitmatch.data.tables import LENGTHS, Table
from circuitmatch.data.vocab import BOS, PAD, Vocab
from circuitmatch.errors import InputError, Notice

MAX_BYTES = 64_000_000

Written = str | Path | Iterable[Any]
"""A file, or sequences in memory: strings, rows of tokens or of ids, or a table of them."""
Sequences = Batch | Written

_SHOWN = 24
_MOST_READINGS = 8


@checked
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
    keeps_padding: bool = False,
) -> Iterator[Lines]:
    """Yield the inputs some rows at a time. Notes are added to `notes` after the last.

    Rows of ids lose the `<pad>` that fills them up, unless that is left to the caller.
    """
    is_file = isinstance(source, str | Path)
    what = f"the inputs file {source}" if is_file else "the list of inputs"
    alphabet = Alphabet(vocab, named)
    flag = "" if column is None else str(column).strip().casefold()
    if is_file:
        tables = _from_file(Path(str(source)), alphabet, flag)
    else:
        tables = from_object(source, alphabet)
    only = _only_reading(_readings(tables, alphabet, flag), alphabet, what)
    table, first = only.table, _first(only)
    if not first:
        raise InputError(f"{what} has no sequences")
    if not flag:
        _check_lengths(only, what)
    empty: list[str] = []
    for start in range(0, len(table.rows), reading.CHUNK):
        lines: Lines = {}
        for index in range(start, min(start + reading.CHUNK, len(table.rows))):
            tokens = only.tokens(index)
            if bare := _unfilled(tokens) if only.kind == AS_IDS else tokens:
                lines[table.origin(index)] = tokens if keeps_padding else bare
            elif not keep_empty:
                empty.append(table.origin(index))
            elif vocab and BOS not in vocab:
                raise InputError(
                    f"{table.origin(index)}: the empty string is {BOS} alone, which the "
                    "vocabulary lacks"
                )
            else:
                lines[table.origin(index)] = [BOS]
        if lines:
            yield lines
    if is_file:
        notes += table.notes
        notes.append(f"The first input ({first[0]}) was read as {_shown(first[1])}")
    if empty:
        notes.append(
            f"Empty lines were skipped: {len(empty):,}, the first at {empty[0]}. --keep-empty "
            "reads each as the empty string."
        )


def _unfilled(tokens: list[str]) -> list[str]:
    end = len(tokens)
    while end and tokens[end - 1] == PAD:
        end -= 1
    return tokens[:end]


def _from_file(path: Path, alphabet: Alphabet, flag: str) -> list[Table]:
    check_size(path, "inputs file", MAX_BYTES)
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz", ".pt", ".pth"):
        return from_arrays(path, alphabet)
    text = read_text(path, "inputs file")
    starts_as_json = re.match(r'\s*(\{\s*"|\[\s*[\[{]\s*["\d]|\[\s*")', text)
    if suffix in (".json", ".jsonl", ".ndjson") or (
        starts_as_json and starts_as_json[1][0] not in alphabet
    ):
        return from_json(text, path, alphabet)
    given = {flag, *re.split(r"\.\.|[,:=]", flag)} - {"", AS_IDS, AS_TOKENS} | {flag}
    return from_text(text, path, alphabet, given - {""})


def _readings(tables: list[Table], alphabet: Alphabet, flag: str) -> dict[str, ColumnReading]:
    """Return the readings that the source and `flag` allow, by the `--column` that chooses each.

    That has up to three parts, as in `train:text=ids`: the table, its columns, and their kind.
    """
    spec, _, kind = flag.rpartition("=")
    if kind not in (AS_TOKENS, AS_IDS) or not spec:
        spec, kind = flag, ""
    found = {}
    for table, rest in _chosen_tables(tables, alphabet, spec):
        choices = [columns.chosen(table, rest)] if rest else columns.possible(table, alphabet)
        for own in choices[: 10 * _MOST_READINGS]:
            name = columns.flag_for(table, own)
            if table.key:
                name = f"{table.key}:{name}" if rest or len(choices) > 1 else table.key
            kinds = [kind] if kind else kinds_of(table, own, alphabet)
            for each in kinds:
                full = f"{name}={each}" if kind or len(kinds) > 1 else name
                found[full] = ColumnReading(table, own, each, alphabet)
    return found


def _chosen_tables(tables: list[Table], alphabet: Alphabet, spec: str) -> list[tuple[Table, str]]:
    """Return the tables that `spec` leaves, each with what it says of their columns."""
    tables = [table for table in tables if table.rows and table.width]
    keyed = []
    for table in (x for x in tables if x.key and spec):
        key = table.key.casefold()
        if f"{spec}:".startswith(f"{key}:") or key.startswith(f"{spec}:"):
            keyed.append((table, spec[len(key) + 1 :]))
    if keyed:
        return keyed
    if spec:
        tables = [table for table in tables if not table.key] or tables
    if len(tables) > 1 and not tables[0].is_text:
        # Parts with no tokens are notes on the data.
        tables = [x for x in tables if _has_sequences(x, alphabet)] or tables
    return [(table, spec) for table in tables]


def _has_sequences(table: Table, alphabet: Alphabet) -> bool:
    return any(
        columns.has_tokens(table, k, alphabet) or not isinstance(table.filled(k)[0], str)
        for k in range(table.width)
    )


def _only_reading(
    readings: dict[str, ColumnReading], alphabet: Alphabet, what: str
) -> ColumnReading:
    """Return the one reading. One that fails still counts, or a slip would choose another."""
    if not readings:
        raise InputError(f"{what} has no sequences")
    first, *others = readings.values()
    if all(_are_equal(first, other) for other in others):
        return first
    working, failing = [], []
    for flag, own in readings.items():
        try:
            _check_start(own, alphabet)
        except InputError as error:
            failing.append(f"{flag} would fail: {error}")
            continue
        example = _first(own)
        shown = _shown(example[1]) if example else "nothing"
        working.append(f"--column {shlex.quote(flag)} gives {shown}")
        if len(working) == _MOST_READINGS:
            break
    if not working:
        _check_start(first, alphabet)
    listed = "; ".join([*working, *failing[:2]])
    raise InputError(f"{what} has several readings, so which is the sequence? {listed}")


def _are_equal(one: ColumnReading, other: ColumnReading) -> bool:
    try:
        return all(a == b for a, b in zip_longest(one, other))
    except InputError:
        return False


def _check_start(own: ColumnReading, alphabet: Alphabet) -> None:
    """Raise the first fault in the first rows."""
    lines = {own.table.origin(k): tokens for k, tokens in enumerate(islice(own, 200)) if tokens}
    if alphabet.vocab:
        encode(alphabet.vocab, lines)


def _check_lengths(own: ColumnReading, what: str) -> None:
    """Refuse rows that are filled up with a real token, which only a column of lengths shows."""
    table = own.table
    column = next((k for k, name in enumerate(table.folded_names) if name in LENGTHS), None)
    if column is None:
        return
    sizes, lengths, tails = set(), set(), set()
    for row, tokens in islice(zip(table.rows, own, strict=True), 200):
        if tokens and column < len(row) and (length := whole_number(row[column])):
            sizes.add(len(tokens))
            lengths.add(length)
            tails.update(tokens[length:][-1:])
    if len(sizes) == 1 and len(lengths) > 1 and len(tails) == 1 and PAD not in tails:
        raise InputError(
            f"{what} has rows of one length, but its column {table.names[column]} varies, so is "
            f"{tails.pop()} padding? If so, pad with -1 or add an attention_mask; if not, give "
            f"--column {shlex.quote(columns.flag_for(table, own.columns))}"
        )


def _first(own: ColumnReading) -> tuple[str, list[str]] | None:
    return next(((own.table.origin(k), tokens) for k, tokens in enumerate(own) if tokens), None)


def _shown(tokens: list[str]) -> str:
    shown = " ".join(token[:40] for token in tokens[:_SHOWN])
    return f"{shown} ..." if len(tokens) > _SHOWN else shown
