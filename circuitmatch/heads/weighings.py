"""What the weight of a key may depend on: some of the tokens at both ends, and perhaps one more
table. The first token always has a weight of its own."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Int

from circuitmatch.heads.pairs import Pairs, roles, scrambled

Entries = tuple[Int[np.ndarray, "pair"], int]
"""Each pair's entry in a table of weights, and the size of that table."""
Tokens = Literal["none", "key", "match", "pair", "all"]
"""No token; the key's; whether the key is the query, a copy of its token or neither; both tokens;
or both, with the query's own position apart."""

FIRST, ITSELF, COPY, OTHER = range(4)
"""The entries of a table by `match`."""
_FARTHEST = 63
_LAST_PLACE = 255


@dataclass(frozen=True)
class Weighing:
    """By the tokens alone. The other weighings add one table to this."""

    tokens: Tokens = field(default="all", kw_only=True)

    def tables(self, pairs: Pairs) -> list[Entries]:
        if self.tokens == "none":
            return [(pairs.is_sink.astype(np.int64), 2)]
        if self.tokens == "match":
            return [(matches(pairs), 4)]
        role, size = roles(pairs.sample)
        if self.tokens == "key":
            return [(role[pairs.key], size)]
        keys = role[pairs.key]
        if self.tokens == "all":
            keys = np.where((pairs.distance == 0) & ~pairs.is_sink, size, keys)
        return [(role[pairs.query] * (size + 1) + keys, size * (size + 1))]


@dataclass(frozen=True)
class ByDistance(Weighing):
    first_too: bool = False
    """Whether the first token has a weight for each distance too. Under ALiBi it fades as any other
    key does, and in a sliding window it passes out of sight."""

    def tables(self, pairs: Pairs) -> list[Entries]:
        entries, size = 1 + pairs.distance.clip(max=_FARTHEST), _FARTHEST + 2
        entries = np.where(pairs.is_sink, size + entries if self.first_too else 0, entries)
        return [*super().tables(pairs), (entries, 2 * size)]


@dataclass(frozen=True)
class ByPeriod(Weighing):
    """By the remainder of the distance. A placebo has as many classes, and no period."""

    modulus: int
    is_placebo: bool = False

    def tables(self, pairs: Pairs) -> list[Entries]:
        classes = pairs.distance % self.modulus
        if self.is_placebo:
            classes = scrambled(pairs.distance, self.modulus)
        entries = np.where(pairs.is_sink, self.modulus, classes)
        return [*super().tables(pairs), (entries, self.modulus + 1)]


@dataclass(frozen=True)
class ByPosition(Weighing):
    """By the absolute positions of query and key."""

    def tables(self, pairs: Pairs) -> list[Entries]:
        place, size = pairs.sample.batch.place.clip(max=_LAST_PLACE), _LAST_PLACE + 1
        return [*super().tables(pairs), (place[pairs.query] * size + place[pairs.key], size**2)]


BY_TOKEN = Weighing(tokens="pair")


def matches(pairs: Pairs) -> Int[np.ndarray, "pair"]:
    symbols = pairs.sample.batch.symbols
    kinds = [pairs.is_sink, pairs.distance == 0, symbols[pairs.key] == symbols[pairs.query]]
    return np.select(kinds, [FIRST, ITSELF, COPY], OTHER)
