"""What is known of the tokens while a file is read."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from circuitmatch.data.vocab import Vocab, is_special

_PIECE = re.compile(r"<[^\s<>]+>|\S")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,8})(\.0+)?|-?[0-9](\.[0-9]+)?[eE]\+?0?[0-9]")


class Alphabet:
    """The vocabulary or, if there is none, the tokens that the program names."""

    def __init__(self, vocab: Vocab | None, named: Collection[str] = ()) -> None:
        self.vocab = vocab
        self.tokens: Collection[str] = vocab.symbols if vocab else {*named}

    def __contains__(self, word: str) -> bool:
        return word in self.tokens

    @cached_property
    def has_short_tokens(self) -> bool:
        """Whether every token is one character or `<...>`, so that they need no spaces."""
        return all(len(token) == 1 or is_special(token) for token in self.tokens)

    @cached_property
    def has_numbers(self) -> bool:
        return any(token.isdecimal() for token in self.tokens)

    @cached_property
    def by_id(self) -> dict[int, str]:
        return dict(zip(self.vocab.ids, self.vocab.tokens, strict=True)) if self.vocab else {}

    @cached_property
    def _folded(self) -> set[str]:
        return {token.casefold() for token in self.tokens}

    def seen_in(self, texts: Iterable[str]) -> "Alphabet":
        """Return a stand-in for a missing vocabulary, with the words and characters of `texts`."""
        if self.vocab:
            return self
        text = " ".join(texts)
        return Alphabet(None, {*self.tokens, *text.split(), *pieces(text)})

    def cut(self, word: str) -> list[str]:
        """Return the tokens of a word such as `aabb`, or the word if it cannot be cut."""
        if word in self.tokens or not self.has_short_tokens:
            return [word]
        parts = pieces(word)
        return parts if not self.vocab or all(x in self.tokens for x in {*parts}) else [word]

    def spells(self, text: str) -> bool:
        """Return whether the text is nothing but tokens."""
        return all(x in self.tokens for word in text.split() for x in self.cut(word))

    def resembles(self, text: str) -> bool:
        """Return whether the text is mostly tokens, in any case. A slip does not change that."""
        words, parts = text.casefold().split(), list[str]()
        if all(len(word) == 1 for word in words):
            # Spaced characters are no name and no remark, however few of them are tokens.
            return any(word in self._folded for word in words)
        for word in words:
            if (number := whole_number(word)) is not None:
                word = word if word in self._folded else str(number)
            parts += [word] if word in self._folded else pieces(word)
        return 2 * sum(x in self._folded for x in parts) > len(parts)

    def is_prose(self, texts: Collection[str]) -> bool:
        """Return whether the texts have letters, and none of them is mostly tokens."""
        return any(map(has_letters, texts)) and not any(map(self.resembles, texts))

    def is_label(self, text: str) -> bool:
        """Return whether the text is not even of the kind that a forgotten token would be."""
        if not self.vocab or is_special(text) or self.resembles(text):
            return False
        if text.isdecimal():
            return not self.has_numbers
        return len(text) > 1 and self.has_short_tokens


def pieces(word: str) -> list[str]:
    """Return the characters of a word, with each `<...>` in one piece."""
    return _PIECE.findall(word) if "<" in word else [*word]


def is_marker(word: Any) -> bool:
    """Return whether it is one token such as `<bos>`, and not a string such as `<bos>01<sep>`."""
    return isinstance(word, str) and is_special(word) and bool(_PIECE.fullmatch(word))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text)) and whole_number(text) is None


def whole_number(word: Any) -> int | None:
    """Return the value of `3`, `3.0` or `3e+00`. A word such as `011` is a string of digits."""
    if isinstance(word, str) and _WHOLE_NUMBER.fullmatch(word):
        word = float(word)
    if isinstance(word, float):
        return int(word) if word.is_integer() else None
    return word if isinstance(word, int) else None
