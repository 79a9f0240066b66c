"""An operation that may stand in for a head: what it reads, how it weighs, and what it carries."""

from dataclasses import dataclass, field

from circuitmatch.heads.cargoes import AbsolutePosition, Cargo, Remainder, Token
from circuitmatch.heads.readings import (
    PREFIX,
    TRUE,
    Counting,
    FromSeparator,
    Matching,
    Reading,
    all_of,
    written,
)
from circuitmatch.heads.weighings import ByDistance, ByPeriod, ByPosition, Weighing


@dataclass(frozen=True)
class Operation:
    """With no reading, the output is a table over the cargo at the current position. With no
    cargo, the head keeps its own values."""

    reading: Reading | None = None
    weighing: Weighing = field(default_factory=Weighing)
    cargo: Cargo | None = None

    @property
    def cost(self) -> float:
        """It orders operations from the simplest."""
        cost = sum(x.cost for x in (self.reading, self.cargo) if x)
        if isinstance(self.weighing, ByPeriod):
            return cost + 2 + self.weighing.modulus / 10
        if isinstance(self.weighing, ByPosition):
            return cost + 10
        return cost + 6 if self._weighs_every_distance else cost

    @property
    def is_absolute(self) -> bool:
        return self._has_position_table or isinstance(self.reading, FromSeparator)

    @property
    def is_table(self) -> bool:
        """Whether it has so many weights that it can imitate most other operations."""
        return self._has_position_table or self._weighs_every_distance

    @property
    def in_crasp(self) -> bool:
        return not self.is_table and isinstance(self.reading, Counting | None)

    @property
    def reads(self) -> str:
        """The positions that it reads, in words."""
        if self.reading is None:
            return "no other token"
        if isinstance(self.weighing, ByPosition):
            return "positions that a table over i and j gives"
        if isinstance(self.weighing, ByPeriod):
            modulus = self.weighing.modulus
            return f"{self.reading.words}, with a weight for each value of (i - j) % {modulus}"
        if self._weighs_every_distance:
            return f"{self.reading.words}, with a weight for each distance"
        return self.reading.words

    def __str__(self) -> str:
        """Return it in C-RASP, or as near to that as it can be written."""
        if self.cargo is None:
            return f"its own values, from {self.reads}"
        carried, remark = self.cargo.expression, self.cargo.remark
        if self.reading is None and self._has_position_table:
            return "a table over the token and the absolute position i"
        if self.reading is None:
            return written(carried) + remark
        if isinstance(self.weighing, ByPosition):
            text = f"{written(carried, 'j')}, weighted by the absolute positions i and j"
        elif self._weighs_every_distance:
            text = f"{written(carried, 'j')}, weighted by i - j over all j <= i"
        elif isinstance(self.weighing, ByPeriod):
            period = Remainder(self.weighing.modulus)
            text = self.reading.text(all_of(period.expression, carried))
            remark = remark or period.remark
        elif isinstance(self.reading, Matching) and not self.reading.back and self.cargo == Token():
            # What it would carry is the current token again.
            text = self.reading.text(TRUE)
        else:
            text = self.reading.text(carried)
        return text + remark

    @property
    def _weighs_every_distance(self) -> bool:
        return isinstance(self.weighing, ByDistance) and self.reading == PREFIX

    @property
    def _has_position_table(self) -> bool:
        carries_position = self.cargo and isinstance(self.cargo.main, AbsolutePosition)
        return bool(carries_position) or isinstance(self.weighing, ByPosition)
