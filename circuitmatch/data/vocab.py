"""Tokens, their order, and the ids by which a model knows them."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.arguments import checked
from circuitmatch.errors import InputError

BOS, SEP, EOS, PAD = "<bos>", "<sep>", "<eos>", "<pad>"
MAX_TOKENS = 1_000_000

QUOTED = r'"(?:[^"\\]|\\.)*"'
SINGLE_QUOTED = r"['‘`].+['’`]"
_ENTRY = re.compile(rf"(?:({QUOTED})|(\S+?))(?:=(\d{{1,9}}))?(?=\s|$)")
_OTHER_NAMES = {
    BOS: "bos|sos|cls|s|start|begin|startoftext|begin_of_text",
    SEP: "sep",
    EOS: "eos|/s|end|endoftext|end_of_text",
    PAD: "pad|padding",
}


@dataclass(frozen=True)
class Vocab:
    """A token's *symbol* is its place in `tokens`; its *id* is what the model reads."""

    tokens: tuple[str, ...]
    ids: tuple[int, ...]
    roles: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Each of `<bos>`, `<sep>`, `<eos>` and `<pad>` that another token stands for, with that token.
    An analysis sets this and `skips_padding`, from how the model answers."""
    skips_padding: bool = field(default=False, repr=False)
    """Whether the padding that opens a sequence is position 0, which no count includes."""

    def __post_init__(self) -> None:
        if not self.tokens:
            raise InputError("the vocabulary is empty")
        for what, values in (("token", self.tokens), ("id", self.ids)):
            value, times = Counter(values).most_common(1)[0]
            if times > 1:
                raise InputError(f"the vocabulary has the {what} {value} twice")

    @classmethod
    def of(cls, tokens: Iterable[str]) -> "Vocab":
        """Return the tokens with ids 0, 1, 2, ..."""
        names = tuple(tokens)
        return cls(names, tuple(range(len(names))))

    def with_bos(self) -> "Vocab":
        """Return the vocabulary with `<bos>` after the last id, if it has none."""
        return self if BOS in self else Vocab((*self.tokens, BOS), (*self.ids, max(self.ids) + 1))

    @classmethod
    @checked
    def parse(cls, text: str) -> "Vocab":
        """Read `0..9 a..z k0..k3 <bos> "(" word=1234`. An id not given is the one before plus 1."""
        tokens: list[str] = []
        ids: list[int] = []
        _check_slips(text)
        for quoted, bare, given in _ENTRY.findall(text):
            names = [unquote(quoted)] if quoted else _expand(bare)
            first = int(given) if given else ids[-1] + 1 if ids else 0
            tokens += names
            ids += range(first, first + len(names))
            if len(tokens) > MAX_TOKENS:
                raise InputError(f"a vocabulary may have at most {MAX_TOKENS:,} tokens")
        return cls(tuple(tokens), tuple(ids))

    def token_for(self, role: str) -> str:
        """Return the token that stands for `<bos>`, `<sep>`, `<eos>` or `<pad>`."""
        return dict(self.roles).get(role, role)

    def with_roles_of(self, other: "Vocab") -> "Vocab":
        """Return the same tokens and ids, in the roles that they have in another vocabulary."""
        return replace(self, roles=other.roles, skips_padding=other.skips_padding)

    def named_like(self, role: str) -> str:
        """Return `<bos>`, `<sep>`, `<eos>` or `<pad>`, or if we lack it a token such as `[CLS]`."""
        return self._named_like.get(role, role)

    @cached_property
    def _named_like(self) -> dict[str, str]:
        found = {}
        for role in (x for x in _OTHER_NAMES if x not in self):
            pattern = re.compile(
                rf"(?i:[<\[]\|?({_OTHER_NAMES[role]})\|?[>\]])|{role[1:-1].upper()}"
            )
            found[role] = next(filter(pattern.fullmatch, self.tokens), role)
        return found

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: str) -> bool:
        return token in self.symbols

    def __str__(self) -> str:
        """Text that `parse` reads back, with runs written as ranges."""
        words: list[str] = []
        start = 0
        while start < len(self):
            end = start + 1
            while (
                end < len(self)
                and self.ids[end] == self.ids[end - 1] + 1
                and self.tokens[end] == _successor(self.tokens[end - 1])
            ):
                end += 1
            first = self.tokens[start]
            if end - start > 3:
                word = f"{first}..{self.tokens[end - 1]}"
            else:
                word, end = quote(first), start + 1
            implied = self.ids[start - 1] + 1 if start else 0
            words.append(word if self.ids[start] == implied else f"{word}={self.ids[start]}")
            start = end
        return " ".join(words)

    @cached_property
    def symbols(self) -> dict[str, int]:
        return {token: symbol for symbol, token in enumerate(self.tokens)}

    @cached_property
    def id_array(self) -> Int[np.ndarray, "symbol"]:
        return np.array(self.ids)

    @cached_property
    def sigma(self) -> Bool[np.ndarray, "symbol"]:
        """Which symbols are in Sigma: all but the `<...>` ones."""
        standing_in = {token for _, token in self.roles}
        return np.array([not is_special(x) and x not in standing_in for x in self.tokens])

    @property
    def has_own_ids(self) -> bool:
        """Whether ids were given, so that the tokens may be a part of a larger vocabulary."""
        return self.ids != tuple(range(len(self)))


def is_special(token: str) -> bool:
    return len(token) > 2 and token[0] == "<" and token[-1] == ">"


def integer(token: str) -> int | None:
    return int(token) if re.fullmatch(r"-?\d{1,9}", token) else None


def quote(token: str) -> str:
    """Return the token as a program writes it."""
    plain = re.fullmatch(r"\w+|<\w+>", token)
    return token if plain else json.dumps(token, ensure_ascii=False)


def unquote(text: str) -> str:
    try:
        return str(json.loads(text))
    except ValueError:
        raise InputError(f'{text} has a bad escape; write \\\\ for \\ and \\" for "') from None


def _check_slips(text: str) -> None:
    """Refuse habits from other languages, which would add tokens and so shift every id."""
    words = re.sub(QUOTED, '""', text).split()
    slips = {
        r"[=:]|:=": ("takes no =", words[:1] if len(words) > 1 else []),
        r"#.*": ("has a comment only after //", _comment(words)),
        r"[^,]+,|\w+(,\w+)+": ("separates tokens by spaces, not commas", words),
        r"\w+;|\w+(;\w+)+": ("separates tokens by spaces, not semicolons", words),
        r".+": ("stands in no brackets", _opening_bracket(words)),
        rf"{SINGLE_QUOTED}(=\d+)?": ("has tokens bare or in double quotes", words),
        r"\.\.+|…": ("writes a range with no spaces, as a..z", words[1:-1]),
    }
    for pattern, (rule, among) in slips.items():
        for word in (x for x in among if re.fullmatch(pattern, x)):
            raise InputError(f'a list of tokens {rule}; if {word} is a token, write "{word}"')


def _opening_bracket(words: list[str]) -> list[str]:
    """Return the first word, if it opens a list such as `[0 1]`, `{a,b}` or `[0..9]`.

    Brackets that stand alone are tokens, and so are `[CLS]` and those of `(a a) (b b)`.
    """
    closer = {"[": "]", "(": ")", "{": "}"}.get(words[0][0]) if words else None
    if not closer or len(first := words[0]) == 1:
        return []
    if first.endswith(closer) and re.search(r'\w(\.\.|,)\w|""|^.\w-\w.$', first):
        return [first]
    unpaired = [x for x in words if x.count(first[0]) != x.count(closer)]
    is_list = len(unpaired) == 2 and unpaired[0] == first and unpaired[1].endswith(closer)
    return [first] if is_list else []


def _comment(words: list[str]) -> list[str]:
    """Return the words that start a remark.

    A `#` among signs and letters is a token. One before whole words starts a remark.
    """
    start = next((k for k, x in enumerate(words) if x.startswith("#")), len(words))
    is_remark = re.search(r"(?<![<\w])[^\W\d]{2,}(?![>\w=])", " ".join(words[start:]))
    return words[start:][:1] if is_remark else []


def _successor(token: str) -> str | None:
    if re.fullmatch(r"0|[1-9][0-9]{0,7}", token):
        return str(int(token) + 1)
    return chr(ord(token) + 1) if re.fullmatch("[a-yA-Y]", token) else None


def _expand(word: str) -> list[str]:
    if numbers := re.fullmatch(r"(-?[0-9]{1,9})\.\.(-?[0-9]{1,9})", word):
        span = range(int(numbers[1]), int(numbers[2]) + 1)
        names = [str(n) for n in span[: MAX_TOKENS + 1]]
    elif re.fullmatch(r"[a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]", word):
        names = [chr(c) for c in range(ord(word[0]), ord(word[-1]) + 1)]
    elif numbered := re.fullmatch(r"(\S*[^\d.])(\d{1,9})(\D*)\.\.\1(\d{1,9})\3", word):
        prefix, first, suffix, last = numbered.groups()
        span = range(int(first), int(last) + 1)[: MAX_TOKENS + 1]
        names = [f"{prefix}{n:0{len(first)}}{suffix}" for n in span]
    elif re.fullmatch(r"[^.]+(\.\.+|…)[^.]+|(\D*)\d+[-–]\2\d+|[a-z][-–][a-z]|[A-Z][-–][A-Z]", word):
        raise InputError(
            f"{word} is not a range such as 0..9, a..z or k0..k15; a token of that name is "
            f"{json.dumps(word, ensure_ascii=False)}"
        )
    else:
        return [word]
    if not names:
        raise InputError(f"the range {word} runs backwards")
    return names
