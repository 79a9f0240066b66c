"""What a head carries from a position. Each kind gives its labels, its expression and its words.

Every label gets a vector of its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.sample import Sample
from circuitmatch.heads.pairs import earlier, scrambled, values
from circuitmatch.heads.readings import TRUE, all_of, at_key, held_at

Labels = Int[np.ndarray, "cell"]


class Cargo(ABC):
    @abstractmethod
    def labels(self, sample: Sample) -> Labels: ...

    @property
    @abstractmethod
    def expression(self) -> s.Expr:
        """The test for one of its labels."""

    @property
    @abstractmethod
    def words(self) -> str:
        """What it is, to follow "the head carries"."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """It orders cargoes from the simplest."""

    @property
    def remark(self) -> str:
        """What its expression leaves unsaid."""
        return ""

    @property
    def main(self) -> "Cargo":
        """What it is besides the token."""
        return self


@dataclass(frozen=True)
class Token(Cargo):
    """The token at the position, or `back` positions before it. `index` names it in a formula."""

    back: int = 0
    index: str = "a"

    def labels(self, sample: Sample) -> Labels:
        return earlier(sample, self.back)

    @property
    def expression(self) -> s.Expr:
        return held_at(self.back, s.IsToken(s.Symbol(self.index, is_index=True)))

    @property
    def words(self) -> str:
        return {0: "the token", 1: "the previous token"}.get(
            self.back, f"the token {self.back} back"
        )

    @property
    def cost(self) -> float:
        return 0.5 if self.back else 0


@dataclass(frozen=True)
class Remainder(Cargo):
    """The position modulo a number. A placebo has as many classes, and no period."""

    modulus: int
    is_placebo: bool = False

    def labels(self, sample: Sample) -> Labels:
        position = sample.batch.position
        return scrambled(position, self.modulus) if self.is_placebo else position % self.modulus

    @property
    def expression(self) -> s.Expr:
        return s.Periodic(self.modulus, 0)

    @property
    def words(self) -> str:
        return f"the position modulo {self.modulus}"

    @property
    def cost(self) -> float:
        return self.modulus / 10

    @property
    def remark(self) -> str:
        return " // and each other remainder" if self.modulus > 2 else ""


@dataclass(frozen=True)
class AbsolutePosition(Cargo):
    expression = TRUE
    words = "the absolute position"
    cost = 11
    remark = ", and the absolute position j"

    def labels(self, sample: Sample) -> Labels:
        return sample.batch.position


@dataclass(frozen=True)
class Holding(Cargo):
    """Whether a test of the program holds."""

    test: s.Expr
    cost = 1

    def labels(self, sample: Sample) -> Labels:
        return values(sample, self.test)

    @property
    def expression(self) -> s.Expr:
        return self.test

    @property
    def words(self) -> str:
        return at_key(self.test)


@dataclass(frozen=True)
class WithToken(Cargo):
    """The token together with something else."""

    other: Token | Holding | Remainder | AbsolutePosition

    def labels(self, sample: Sample) -> Labels:
        return self.other.labels(sample) * (len(sample.batch.vocab) + 1) + Token().labels(sample)

    @property
    def expression(self) -> s.Expr:
        return all_of(Token().expression, self.other.expression)

    @property
    def words(self) -> str:
        return f"the token and {self.other.words}"

    @property
    def cost(self) -> float:
        both = {Token: 1.5, Holding: 1.75, Remainder: 2, AbsolutePosition: 10}
        return both[type(self.other)] + self.other.cost / 10

    @property
    def remark(self) -> str:
        return self.other.remark

    @property
    def main(self) -> Cargo:
        return self.other
