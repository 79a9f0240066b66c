"""The positions that a head reads. Each kind gives its mask, its expression and its words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.printer import format_expr
from circuitmatch.heads.pairs import Mask, Pairs, earlier, separator, values

TRUE = s.Truth(True)
_CURRENT = s.Symbol("s", is_index=True)
_INDICES = frozenset({"a", "b", _CURRENT.name})


class Reading(ABC):
    @abstractmethod
    def mask(self, pairs: Pairs) -> Mask:
        """Return the keys that each query reads."""

    @property
    @abstractmethod
    def words(self) -> str:
        """What it reads, to follow "the head reads"."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """It orders readings from the simplest."""

    @abstractmethod
    def text(self, carried: s.Expr) -> str:
        """Return the operation that takes this from the positions read."""


class Counting(Reading):
    """A reading that C-RASP can express."""

    @abstractmethod
    def expression(self, carried: s.Expr) -> s.Expr:
        """Return the count of the positions read at which `carried` holds."""

    def text(self, carried: s.Expr) -> str:
        return written(self.expression(carried))


@dataclass(frozen=True)
class Window(Counting):
    """The keys from `near` to `far` positions back. With no `far`, it runs to the start."""

    near: int = 0
    far: int | None = None

    @property
    def is_offset(self) -> bool:
        return self.near == self.far

    def mask(self, pairs: Pairs) -> Mask:
        if self.far is None:
            return pairs.distance >= self.near
        return (pairs.distance >= self.near) & (pairs.distance <= self.far)

    def expression(self, carried: s.Expr) -> s.Count:
        return s.Count(all_of(carried), self.near, self.far)

    @property
    def words(self) -> str:
        if self.is_offset:
            return f"j = i - {self.near}" if self.near else "j = i"
        if self.far is not None:
            return f"a window, {self.near} to {self.far} positions back"
        if self.near > 1:
            return f"the whole prefix but the last {self.near} positions"
        return "the whole prefix but the current position" if self.near else "the whole prefix"

    @property
    def phrase(self) -> str:
        """Where it lies, to follow "the number of a" in a program's comment."""
        if self.is_offset:
            return "one back" if self.near == 1 else f"{self.near} back"
        if self.far is None:
            return {0: "so far", 1: "before this position"}.get(
                self.near, f"{self.near} or more back"
            )
        if not self.near:
            return f"in the last {self.far + 1} positions"
        return f"from {self.near} to {self.far} back"

    @property
    def cost(self) -> float:
        if self.far is None:
            return 2.5 if self.near else 2
        if self.is_offset:
            return 1
        # Its weights let a window imitate any inside it, so the narrower must always come first.
        width = self.far - self.near
        return 3 + 4 * width / (width + 4)


PREFIX = Window()


@dataclass(frozen=True)
class InStep(Counting):
    """The keys whose distance is `shift` modulo `modulus`, from `near` positions back."""

    modulus: int
    shift: int
    near: int = 0
    cost = 3.5

    def mask(self, pairs: Pairs) -> Mask:
        return (pairs.distance % self.modulus == self.shift) & (pairs.distance >= self.near)

    def expression(self, carried: s.Expr) -> s.Expr:
        def count(remainder: int) -> s.Count:
            keys = s.Periodic(self.modulus, (remainder - self.shift) % self.modulus)
            return s.Count(all_of(keys, carried), self.near)

        expr: s.Expr = count(self.modulus - 1)
        for remainder in reversed(range(self.modulus - 1)):
            expr = s.Conditional(s.Periodic(self.modulus, remainder), count(remainder), expr)
        return expr

    @property
    def words(self) -> str:
        return f"positions with (i - j) % {self.modulus} == {self.shift}"


@dataclass(frozen=True)
class Matching(Counting):
    """The keys that come `back` positions after a copy of the current token."""

    back: int
    near: int = 0
    cost = 3

    def mask(self, pairs: Pairs) -> Mask:
        theirs = earlier(pairs.sample, self.back)[pairs.key]
        return (theirs == pairs.sample.batch.symbols[pairs.query]) & (pairs.distance >= self.near)

    def expression(self, carried: s.Expr) -> s.Expr:
        count = s.Count(all_of(held_at(self.back, s.IsToken(_CURRENT)), carried), self.near)
        chosen = s.Conditional(s.IsToken(_CURRENT), count, s.Number(0))
        return s.Quantifier(chosen, "sum", s.Index(_CURRENT.name))

    @property
    def condition(self) -> str:
        return f"{at_key(held_at(self.back, s.IsToken(_CURRENT)))}, s = token i"

    @property
    def words(self) -> str:
        if self.back:
            return f"positions {'just' if self.back == 1 else self.back} after the current token"
        return f"{'earlier ' if self.near else ''}positions of the current token"


@dataclass(frozen=True)
class Passing(Counting):
    """The keys of the whole prefix at which a test holds."""

    test: s.Expr
    name: str
    cost = 2.5

    def mask(self, pairs: Pairs) -> Mask:
        return values(pairs.sample, self.test).astype(bool)[pairs.key]

    def expression(self, carried: s.Expr) -> s.Expr:
        return s.Count(all_of(self.test, carried))

    @property
    def condition(self) -> str:
        return at_key(self.test)

    @property
    def words(self) -> str:
        return self.name


@dataclass(frozen=True)
class Counted(Counting):
    """The keys that a step of the program counts. Of a family, only the members that are needed."""

    step: str
    count: s.Count
    cost = 3

    def mask(self, pairs: Pairs) -> Mask:
        (query, key), size = pairs.sample.counted(self.step), len(pairs.sample.answers)
        counted, every = query * size + key, pairs.query * size + pairs.key
        mask = np.zeros(len(every), bool)
        at = np.searchsorted(every, counted).clip(max=len(every) - 1)
        mask[at[every[at] == counted]] = True
        return mask

    def expression(self, carried: s.Expr) -> s.Expr:
        return s.Count(all_of(self.count.body, carried), self.count.near, self.count.far)

    @property
    def words(self) -> str:
        return f"the positions that {self.step} counts"


@dataclass(frozen=True)
class Latest(Reading):
    """The last of the keys that another reading has. C-RASP cannot express it."""

    among: Matching | Passing

    def mask(self, pairs: Pairs) -> Mask:
        mask = self.among.mask(pairs) & (pairs.sample.batch.position[pairs.key] > 0)
        last = np.full(len(pairs.cells), -1)
        last[pairs.row[mask]] = pairs.key[mask]
        return pairs.key == last[pairs.row]

    def text(self, carried: s.Expr) -> str:
        return f"{written(carried, 'j')} at the latest j <= i with {self.among.condition}"

    @property
    def words(self) -> str:
        return f"the latest of the {self.among.words}"

    @property
    def cost(self) -> float:
        return self.among.cost + 3.5


@dataclass(frozen=True)
class FromSeparator(Reading):
    """The key that a copy by position reads, forwards or backwards. It needs absolute positions."""

    is_forward: bool
    shift: int
    cost = 7

    def mask(self, pairs: Pairs) -> Mask:
        place, n = pairs.sample.batch.place, separator(pairs.sample)[pairs.query]
        wanted = place[pairs.query] - n if self.is_forward else 2 * n - place[pairs.query]
        return (n >= 0) & (place[pairs.key] == wanted + self.shift)

    def text(self, carried: s.Expr) -> str:
        return f"{written(carried, 'j')} at {self.words}"

    @property
    def words(self) -> str:
        place = "i - n" if self.is_forward else "2n - i"
        if self.shift:
            place += f" {'+' if self.shift > 0 else '-'} {abs(self.shift)}"
        return f"j = {place}, where n is the position of <sep>"


def held_at(back: int, test: s.Expr) -> s.Expr:
    """Return whether a test holds that many positions back."""
    return s.Compare(">=", s.Count(test, back, back), s.Number(1)) if back else test


def written(expr: s.Expr, position: str = "i") -> str:
    """Write part of an operation. `Q[a]` is for each token in turn, and `Q["a"]` for that one."""
    return format_expr(expr, position, _INDICES)


def at_key(test: s.Expr) -> str:
    """Write a test of position `j`, in brackets if it has several words."""
    text = written(test, "j")
    return f"({text})" if " " in text else text


def all_of(*parts: s.Expr) -> s.Expr:
    """Return the `and` of the parts, flat and with none twice."""
    flat: list[s.Expr] = []
    for part in parts:
        flat += part.operands if isinstance(part, s.Logic) and part.op == "and" else [part]
    kept = tuple(dict.fromkeys(x for x in flat if x != TRUE))
    if len(kept) > 1:
        return s.Logic("and", kept)
    return kept[0] if kept else TRUE
