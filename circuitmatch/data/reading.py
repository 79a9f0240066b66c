"""Some columns of a table as sequences of tokens."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import compress
from sys import intern
from typing import Any

from circuitmatch.data.alphabet import Alphabet, is_marker, whole_number
from circuitmatch.data.tables import IDS, MASK, Row, Table, is_blank, is_list, words_of
from circuitmatch.data.vocab import BOS, PAD, Vocab
from circuitmatch.errors import InputError

Lines = dict[str, list[str]]
"""The tokens of each sequence, by where in the file it stands. Equal tokens are one string."""

CHUNK = 4_096
AS_TOKENS, AS_IDS = "tokens", "ids"

# What an empty cell and a negative number become. Neither can be a token.
_BLANK, _NEGATIVE = "", "\0"


class ColumnReading:
    """The sequences that some columns give, if their numbers are of one kind: tokens or ids."""

    def __init__(self, table: Table, columns: list[int], kind: str, alphabet: Alphabet) -> None:
        self.table, self.columns, self.kind, self._alphabet = table, columns, kind, alphabet
        is_run = columns == [*range(columns[0], columns[0] + len(columns))]
        self._run = slice(columns[0], columns[-1] + 1) if is_run else None
        self._known: dict[Any, str] = {_BLANK: _BLANK}
        self._has_padding = False

    def __iter__(self) -> Iterator[list[str]]:
        return map(self.tokens, range(len(self.table.rows)))

    def tokens(self, index: int) -> list[str]:
        """Return the tokens of one row, without empty cells or negative numbers at its ends."""
        try:
            return self.tokens_of(self.table.rows[index])
        except InputError as error:
            raise InputError(f"{self.table.origin(index)}: {error}") from None

    def tokens_of(self, row: Row) -> list[str]:
        cells = row[self._run] if self._run else _cells(row, self.columns)
        is_single = len(cells) == 1
        words = self._words(cells[0]) if is_single else cells
        if self._mask is not None:
            words = _unmasked(words, _cells(row, [self._mask])[0])
        try:
            tokens = [*map(self._known.__getitem__, words)]
        except (KeyError, TypeError):
            may_cut, tokens = not (is_single and is_list(cells[0])), []
            for word in words:
                if isinstance(word, str | int) and word in self._known:
                    tokens.append(self._known[word])
                else:
                    tokens += self._tokens(word, may_cut)
        if not all(tokens) or (self._has_padding and _NEGATIVE in tokens):
            tokens = _without_padding(tokens)
        return tokens

    @cached_property
    def _mask(self) -> int | None:
        """The column of the attention mask. If the table has ids, it is theirs alone."""
        names = self.table.folded_names
        ids = [k for k, name in enumerate(names) if name in IDS]
        if MASK not in names or (ids and self.columns[0] not in ids):
            return None
        return names.index(MASK)

    @cached_property
    def _are_numbers(self) -> bool:
        return _numbers(self.table, self.columns) is not None

    @cached_property
    def _is_unspaced(self) -> bool:
        """Whether words are cut. With no vocabulary, they are if no row has several."""
        if self._alphabet.vocab:
            return True
        rows = (_cells(row, self.columns) for row in self.table.rows)
        return not any(_has_spaces([x for cell in row for x in words_of(cell)]) for row in rows)

    def _words(self, cell: Any) -> list[Any]:
        if not isinstance(cell, str):
            return words_of(cell)
        if self.table.is_text and "\n" in cell:
            raise InputError("a quoted cell runs over several lines; is a quote left open?")
        return [cell] if cell in self._alphabet else cell.split()

    def _tokens(self, word: Any, may_cut: bool) -> list[str]:
        """Return the tokens of a cell or a word that was not met before."""
        if word is Ellipsis:
            raise InputError("the array was cut short with ... when it was saved; save lists")
        if is_list(word) or isinstance(word, dict):
            if not may_cut or isinstance(word, dict):
                raise InputError(
                    "a sequence is a list of tokens, and this one has lists or records in it"
                )
            return [x for item in words_of(word) for x in self._tokens(item, may_cut=False)]
        if word in self._known:
            return [self._known[word]]
        if isinstance(word, str) and may_cut:
            if (words := self._words(word)) != [word]:
                return [x for part in words for x in self._tokens(part, may_cut)]
            is_number = self._are_numbers and (self.kind == AS_IDS or not word.isdecimal())
            if not is_number and self._is_unspaced and len(cut := self._alphabet.cut(word)) > 1:
                return cut if word.isascii() and "<" not in word else [*map(intern, cut)]
        self._known[word] = token = intern(self._token(word))
        self._has_padding |= token == _NEGATIVE
        return [token]

    def _token(self, word: Any) -> str:
        alphabet, number = self._alphabet, whole_number(word)
        if word == "nan" and self._are_numbers and word not in alphabet:
            return _BLANK
        if number is None:
            return str(word)
        if self.kind == AS_IDS and (self.table.is_text or not isinstance(word, str)):
            if not alphabet.vocab:
                raise InputError("the inputs are ids, so the program needs a vocab line")
            if number >= 0 and number not in alphabet.by_id:
                raise InputError(f"no token has the id {number}; pad with -1 or with {PAD}")
            return alphabet.by_id.get(number, _NEGATIVE)
        if str(word) in alphabet:
            return str(word)
        if number < 0 and self._are_numbers and str(number) not in alphabet:
            if alphabet.vocab or not isinstance(word, str):
                return _NEGATIVE
            if _could_be_padding(number, _numbers(self.table, self.columns) or []):
                raise InputError(f"{word} could be a token or padding; a vocab line settles that")
        return str(number) if str(number) in alphabet or not alphabet.vocab else str(word)


def kinds_of(table: Table, columns: list[int], alphabet: Alphabet) -> list[str]:
    """Return what the numbers in these columns may be: tokens, ids, or either."""
    if table.has_ids or table.folded_names[columns[0]] in IDS:
        return [AS_IDS]
    rows = _numbers(table, columns)
    if rows is None or not alphabet.vocab:
        return [AS_TOKENS]
    cells = [cell for row in table.sample for cell in _cells(row, columns)]
    words = [word for cell in cells for word in words_of(cell)[:1] if not is_blank(word)]
    is_quoted = any(isinstance(word, str) for word in words)
    if is_quoted and not table.is_text:
        return [AS_TOKENS]
    used = {x for row in rows for x in row if x >= 0 or str(x) in alphabet}
    are_tokens = all(str(x) in alphabet for x in used)
    are_ids = used <= alphabet.by_id.keys()
    if not is_quoted and (not table.names or any(map(is_list, cells))):
        # A list of numbers is as likely to hold ids as tokens.
        if not are_tokens or (are_ids and all(alphabet.by_id[x] == str(x) for x in used)):
            return [AS_IDS]
        return [AS_TOKENS, AS_IDS] if are_ids else [AS_TOKENS]
    if are_tokens or not are_ids:
        return [AS_TOKENS]
    # Text is tokens, so a slip in it or a wrong vocabulary must not turn it into ids.
    sequences = [[alphabet.by_id[x] for x in row if x >= 0] for row in rows]
    starts = [[x for x in tokens if x != PAD] for tokens in sequences if tokens]
    have_bos = all(tokens[:1] == [BOS] and BOS not in tokens[1:] for tokens in starts)
    if have_bos or (len(columns) > 1 and not alphabet.has_numbers):
        return [AS_IDS]
    return [AS_TOKENS, AS_IDS]


def spaced(words: list[str], vocab: Vocab | None, named: Collection[str]) -> list[str]:
    """Return the tokens of one typed sequence, with words such as `aabb` cut into characters."""
    alphabet = Alphabet(vocab, named)
    if not vocab and _has_spaces(words):
        return words
    return [token for word in words for token in alphabet.cut(word)]


def _has_spaces(words: list[Any]) -> bool:
    return len(words) > 1 and sum(not is_marker(word) for word in words) > 1


def _cells(row: Row, columns: list[int]) -> Row:
    return [row[k] if k < len(row) else "" for k in columns]


def _numbers(table: Table, columns: list[int]) -> list[list[int]] | None:
    """Return the sampled rows if they are all numbers, and not strings of digits."""
    rows, values = [], dict[Any, int]()
    is_string = True
    for row in table.sample:
        words = [x for cell in _cells(row, columns) for x in words_of(cell)]
        words = [x for x in words if x not in ("", "nan")]
        is_string &= len(words) < 2 and all(isinstance(word, str) for word in words)
        for word in words:
            if is_list(word) or isinstance(word, dict):
                return None
            if word not in values:
                if (number := whole_number(word)) is None:
                    return None
                values[word] = number
        rows.append([values[word] for word in words])
    return None if is_string else rows


def _could_be_padding(number: int, rows: list[list[int]]) -> bool:
    """Return whether the rows have one length, and nothing else follows this number in any."""
    tails = (row[row.index(number) :] for row in rows if number in row)
    return len({len(row) for row in rows if row}) == 1 and all({*x} == {number} for x in tails)


def _unmasked(words: list[Any], mask: Any) -> list[Any]:
    is_shown = [x != "False" and whole_number(x) != 0 for x in words_of(mask)]
    if all(is_shown):
        return words
    if len(is_shown) != len(words):
        raise InputError(f"the {MASK} does not have the sequence's length")
    return [*compress(words, is_shown)]


def _without_padding(tokens: list[str]) -> list[str]:
    start, end = 0, len(tokens)
    while end and tokens[end - 1] in (_BLANK, _NEGATIVE):
        end -= 1
    while start < end and tokens[start] in (_BLANK, _NEGATIVE):
        start += 1
    kept = tokens[start:end]
    if _BLANK in kept:
        raise InputError(
            "an empty cell stands between tokens, and padding is only at an end; fill it, or "
            "choose the columns with --column"
        )
    if _NEGATIVE in kept or (_NEGATIVE in tokens[:start] and _NEGATIVE in tokens[end:]):
        raise InputError(
            "negative numbers stand among the tokens, and padding is only at an end; if they "
            "are tokens, put them in the vocabulary"
        )
    return kept
