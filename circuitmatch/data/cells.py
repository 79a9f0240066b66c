"""The cells of a text file, with lists and quoted tokens as programs print them."""

import ast
import re
from sys import intern
from typing import Any

from circuitmatch.data.alphabet import Alphabet, whole_number

ENCLOSING = re.compile("[\\[(,\"“”'‘’]")
"""A cell without one of these characters stands as it is."""

_LIST = re.compile(r"(?:array\(|tensor\()?\[(.*)\](?:(?:,\s*\w+=\S+)*\))?|\((.*,.*)\)", re.S)
_SCALAR = re.compile(r"(?:np\.\w+|tensor)\((-?[\d.]+|'[^']*'|\"[^\"]*\")\)")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+|,(?=\s*,)""")
_QUOTED = re.compile(r"(?<!\S)(?:[\"“”](?! )([^\"“”]+)[\"“”]|['‘’](?! )([^'‘’]+)['‘’])(?!\S)")
_CUT_SHORT = "..."


class CellParser:
    """Brackets, quotes and commas are taken as punctuation only if they are not tokens."""

    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        self._items: dict[str, Any] = {}

    def parse(self, text: str) -> Any:
        text = text.strip()
        if not ENCLOSING.search(text):
            return intern(text)
        if (items := self.as_list(text)) is not None:
            return items
        if self._alphabet.vocab and "," not in self._alphabet:
            parts = [part.strip() for part in text.split(",")]
            if all(part and self._alphabet.spells(part) for part in {*parts}):
                return " ".join(parts)
        return _QUOTED.sub(self._unquoted, text)

    def as_list(self, text: str) -> list[Any] | None:
        """Return the items of a list, tuple, array or tensor, or None if it is not one."""
        if not (found := _LIST.fullmatch(text)):
            return None
        if self._could_be_tokens(text):
            return None
        words = _ITEM.findall(_SCALAR.sub(r"\1", found[1] or found[2] or ""))
        for word in {*words} - self._items.keys():
            if (item := self._item(word)) is None:
                return None
            self._items[word] = item
        return [*map(self._items.__getitem__, words)]

    def _could_be_tokens(self, text: str) -> bool:
        if self._alphabet.vocab:
            return text[0] in self._alphabet and self._alphabet.spells(text)
        is_named = text[0] in self._alphabet or text[-1] in self._alphabet
        return (is_named or text[-2] == " ") and "'" not in text and '"' not in text

    def _item(self, word: str) -> Any:
        if (number := whole_number(word.removesuffix("."))) is not None:
            return number
        if word[0] in "'\"" and word not in self._alphabet:
            try:
                return intern(str(ast.literal_eval(word)))
            except (ValueError, SyntaxError):
                return None
        if word == _CUT_SHORT:
            return Ellipsis
        return word if self._alphabet.vocab and word in self._alphabet else None

    def _unquoted(self, found: re.Match[str]) -> str:
        is_tokens = found[0] in self._alphabet or found[0][0] in self._alphabet
        return found[0] if is_tokens else found[1] or found[2]
