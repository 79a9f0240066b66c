"""A way in which length may do harm, with the intervention that shows whether it does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.trials import Exact, Half
from circuitmatch.experiment.criteria import ACCOUNTS_FOR
from circuitmatch.experiment.estimate import Estimate, Mark
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models import Model
from circuitmatch.records.diagnosis import CauseKind
from circuitmatch.sites import Sites


@dataclass(frozen=True)
class Evidence:
    share: Estimate
    """Of the loss at length: what the intervention wins back, or what it costs short inputs."""
    figures: dict[str, float]
    text: str
    checks: list[tuple[Estimate, Mark]] = field(default_factory=list)
    """Whatever else must hold."""

    @classmethod
    def lacking(cls, why: str, **figures: float) -> "Evidence":
        return cls(Estimate(0, 0, 1, 0), figures, why)

    @property
    def is_suggestive(self) -> bool:
        """Whether every figure is past its level. On the selection split, that names a cause."""
        return all(estimate.value >= mark.level for estimate, mark in self._every)

    @property
    def is_clear(self) -> bool:
        """Whether every interval is above its floor. On the test split, that confirms a cause."""
        return all(estimate.low > mark.floor for estimate, mark in self._every)

    @property
    def _every(self) -> list[tuple[Estimate, Mark]]:
        return [(self.share, ACCOUNTS_FOR), *self.checks]


@dataclass(frozen=True, eq=False)
class Suspect(ABC):
    """It can be measured on either split."""

    kind: CauseKind
    step: str | None = field(default=None, kw_only=True)
    sites: Sites = field(default=(), kw_only=True)

    @abstractmethod
    def measure(self, half: Half) -> Evidence: ...


Suggested = tuple[Suspect, Evidence]


def strongest(selection: Half, options: Iterable[Suspect]) -> list[Suggested]:
    """Return the option with the greatest share, if any is suggestive."""
    measured = [(x, x.measure(selection)) for x in options]
    suggested = [x for x in measured if x[1].is_suggestive]
    return sorted(suggested, key=lambda x: -x[1].share.value)[:1]


def exact(model: Model, sample: Sample) -> Exact:
    return sample.throughout(Scorer(model, sample).right)


def difference(one: Exact, other: Exact) -> np.ndarray:
    return one.astype(float) - other
