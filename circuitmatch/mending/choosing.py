"""A remedy, what the selection split showed of it, and the choice among several."""

from collections.abc import Sequence
from dataclasses import dataclass

from circuitmatch.experiment.criteria import CLEAR_LOSS, REPAIR_TIE, SURELY_MENDED
from circuitmatch.models import Model
from circuitmatch.models.adjusting import Adjustment
from circuitmatch.models.importers.stored import Weights
from circuitmatch.records.diagnosis import Factor


@dataclass(frozen=True)
class Remedy:
    name: str
    description: str
    weights: Weights
    answers: tuple[Factor, ...] = ()
    adjustment: Adjustment | None = None
    steps: int = 0
    most_tokens: int = 0
    highest_position: int | None = None


@dataclass(frozen=True)
class Tried:
    remedy: Remedy
    model: Model
    score: float
    """The share of the longer inputs that are right: of all, or of the longest if that is less."""
    is_harmless: bool

    @property
    def is_enough(self) -> bool:
        return self.is_harmless and self.score >= SURELY_MENDED


def chosen(tried: Sequence[Tried]) -> Tried | None:
    """Return the mildest remedy that is enough, or else the best that helps.

    One that changes only the weights goes before one that changes the user's code.
    """
    as_it_is, *remedies = tried
    if enough := [x for x in remedies if x.is_enough and not x.remedy.adjustment]:
        return enough[0]
    helping = [x for x in remedies if x.is_harmless and x.score > as_it_is.score + REPAIR_TIE]
    best = max((x.score for x in helping), default=0)
    near = [x for x in helping if not x.remedy.adjustment and x.score >= best - CLEAR_LOSS]
    return max(near or helping, key=lambda x: x.score, default=None)
