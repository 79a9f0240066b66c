"""Some columns of a table as sequences of tokens, a chunk of rows at a time."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from sys import intern
from typing import Any

from circuitmatch.data.tables import IDS, PIECE, Table
from circuitmatch.data.vocab import PAD, Vocab, is_special
from circuitmatch.errors import InputError

Lines = dict[str, list[str]]
"""The tokens of each sequence, by where in the file it stands. Equal tokens are one string."""

MASK = "attention_mask"
CHUNK = 4_096
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,8})(\.0+)?|-?\d(\.\d+)?[eE]\+0\d")


class ColumnReading:
    """Whether the words are tokens or ids is decided on all rows, so chunks cannot differ in it."""

    def __init__(
        self, table: Table, columns: list[int], vocab: Vocab | None, named: Collection[str]
    ) -> None:
        self._table, self._columns, self._vocab, self._named = table, columns, vocab, named
        self._names = names = [x.casefold() for x in table.names]
        used, kinds, is_long = set[Any](), set[type](), False
        for _, words in self._rows():
            used.update(words)
            kinds.update(map(type, words))
            is_long |= len(words) > 1
        texts, is_named = {*map(str, used)}, any(names[k] in IDS for k in columns if names)
        are_ids = is_named and all(map(_NUMBER.fullmatch, texts))
        self._are_text, self._tokens, self._are_ids = kinds <= {str}, None, False
        if are_ids or kinds == {int} or (is_long and are_numbers(table, texts, vocab)):
            # Negative numbers are padding.
            numbers = {x: int(float(x)) for x in used if float(x) >= 0}
            tokens, self._are_ids = self._from_numbers(numbers, are_ids)
            self._tokens = {x: tokens[k] for x, k in numbers.items()}

    def __iter__(self) -> Iterator[Lines]:
        # With no vocabulary, how words are cut depends on all the rows.
        rows, size = self._rows(), CHUNK if self._vocab else None
        while lines := dict(islice(rows, size)):
            if (tokens := self._tokens) is None:
                lines = lines if self._are_text else _rewritten(lines, str)
                yield spaced(lines, self._vocab, self._named)
                continue
            for words in lines.values():
                words[:] = [tokens[x] for x in words if x in tokens]
                while self._are_ids and words and words[-1] == PAD:
                    words.pop()
            yield lines

    def fits(self) -> bool:
        """Return whether at least half of its sequences have only tokens of the vocabulary."""
        known = self._vocab and self._vocab.symbols.keys()
        rows = (x for lines in self for x in lines.values() if x)
        marks = [not known or known >= {*x} for x in rows]
        return 2 * sum(marks) >= len(marks) > 0

    def _rows(self) -> Iterator[tuple[str, list[Any]]]:
        masks = [k for k, name in enumerate(self._names) if name == MASK]
        for origin, row in self._table.rows.items():
            words = words_of(row[k] for k in self._columns if k < len(row))
            mask = words_of(row[k] for k in masks if k < len(row))
            if any(hidden := [x in (0, "0") for x in mask]):
                if len(mask) != len(words):
                    raise InputError(f"{origin}: the {MASK} does not have the sequence's length")
                words = [x for x, is_hidden in zip(words, hidden, strict=True) if not is_hidden]
            yield origin, words

    def _from_numbers(self, numbers: dict[Any, int], are_ids: bool) -> tuple[dict[int, str], bool]:
        """Return the token of each, and whether they are ids. They are, unless only tokens fit."""
        vocab, used = self._vocab, {*numbers.values()}
        if not vocab:
            if are_ids:
                raise InputError(
                    "the inputs are ids, so the program needs a vocab line to name them"
                )
            return {x: str(x) for x in used}, False
        tokens = dict(zip(vocab.ids, vocab.tokens, strict=True))
        if not are_ids and all(str(x) in vocab for x in used):
            if used <= tokens.keys() and (odd := [x for x in sorted(used) if tokens[x] != str(x)]):
                raise InputError(
                    f"{next(iter(self._table.rows))}: {odd[0]} could be the token {odd[0]} or the "
                    f"id of {tokens[odd[0]]}; quote tokens, or put ids under the name input_ids"
                )
            return {x: str(x) for x in used}, False
        for origin, row in self._rows() if not used <= tokens.keys() else ():
            if unknown := [numbers[x] for x in row if x in numbers and numbers[x] not in tokens]:
                raise InputError(
                    f"{origin}: no token has the id {unknown[0]}; pad with -1 or with {PAD}"
                )
        return tokens, True


def spaced(lines: Lines, vocab: Vocab | None, named: Collection[str] = ()) -> Lines:
    """Cut words such as `aabb` into characters, in place, if every token is one character."""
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


def words_of(cells: Iterable[Any]) -> list[Any]:
    """Text, and whole numbers where the cells hold those."""
    words: list[Any] = []
    for cell in cells:
        if isinstance(cell, str):
            words += map(intern, cell.split())
        else:
            items = cell if isinstance(cell, list) else [cell]
            words += (x if isinstance(x, (str, int)) else repr(x) for x in items)
    return words


def are_numbers(table: Table, words: set[str], vocab: Vocab | None) -> bool:
    """Return whether a spreadsheet's cells are tokens or ids as numbers, and not as text."""
    are_whole = (_NUMBER.fullmatch(x) and float(x).is_integer() for x in words)
    if not (table.is_spreadsheet and vocab and all(are_whole)):
        return False
    numbers = {x for word in words if (x := int(float(word))) >= 0}
    fits = numbers <= {*vocab.ids} or all(str(x) in vocab for x in numbers)
    return fits and not all(x in vocab for x in words)


def _rewritten(rows: dict[str, list[Any]], token: Callable[[Any], str]) -> Lines:
    shared = lru_cache(None, typed=True)(token)
    for row in rows.values():
        row[:] = map(shared, row)
    return rows
