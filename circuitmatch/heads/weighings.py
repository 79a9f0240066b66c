"""What the weight of a key may depend on. It may always depend on the tokens at both ends."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from circuitmatch.heads.pairs import Pairs, roles, scrambled

Entries = tuple[Int[np.ndarray, "pair"], int]
"""Each pair's entry in a table of weights, and the size of that table."""

_FARTHEST = 63
_LAST_PLACE = 255


@dataclass(frozen=True)
class ByToken:
    """By the two tokens alone. The other weighings add one table to this."""

    def tables(self, pairs: Pairs) -> list[Entries]:
        role, size = roles(pairs.sample)
        return [(role[pairs.query] * size + role[pairs.key], size**2)]


@dataclass(frozen=True)
class ByDistance(ByToken):
    def tables(self, pairs: Pairs) -> list[Entries]:
        entries = np.where(pairs.is_sink, 0, 1 + pairs.distance.clip(max=_FARTHEST))
        return [*super().tables(pairs), (entries, _FARTHEST + 2)]


@dataclass(frozen=True)
class ByPeriod(ByToken):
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
class ByPosition(ByToken):
    """By the absolute positions of query and key."""

    def tables(self, pairs: Pairs) -> list[Entries]:
        place, size = pairs.sample.batch.place.clip(max=_LAST_PLACE), _LAST_PLACE + 1
        return [*super().tables(pairs), (place[pairs.query] * size + place[pairs.key], size**2)]


Weighing = ByToken
BY_TOKEN = ByToken()
