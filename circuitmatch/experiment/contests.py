"""Two accounts of a model, set against each other on the cases where they predict otherwise."""

from dataclasses import dataclass

import numpy as np

from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.experiment.criteria import AHEAD, DECIDED
from circuitmatch.experiment.estimate import Units, share_of


@dataclass(frozen=True)
class Tally:
    """The sequences on which two accounts differ, and those where the model sides with each."""

    cases: int = 0
    first: int = 0
    second: int = 0

    @classmethod
    def of(cls, given: Answers, first: Answers, second: Answers, units: Units) -> "Tally":
        """Count each sequence once, for the account that the model follows at most of its cases."""
        differ = (first != second) & (first != UNDEFINED) & (second != UNDEFINED)
        total, for_first, for_second = (
            np.bincount(units[differ], x[differ]) for x in (differ, given == first, given == second)
        )
        counted = total > 0, 2 * for_first > total, 2 * for_second > total
        return cls(*(int(x.sum()) for x in counted))

    @property
    def winner(self) -> int | None:
        """0 or 1, if the model clearly follows that account more than the other."""
        for side, wins in enumerate((self.first, self.second)):
            is_ahead = share_of(wins, self.first + self.second).low > AHEAD
            if is_ahead and wins >= DECIDED * self.cases:
                return side
        return None
