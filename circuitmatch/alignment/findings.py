"""What is concluded about one step, and how a score is graded."""

from dataclasses import dataclass
from enum import IntEnum

from circuitmatch.alignment import settings as limits
from circuitmatch.alignment.experiment import Experiment, Trial
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.records import ScoreRecord
from circuitmatch.alignment.statistics import wilson
from circuitmatch.probes.directions import Directions
from circuitmatch.sites import Sites, names


class Level(IntEnum):
    """When a step is tested alone and in groups, the highest finding stands."""

    IDLE = 0
    """It plays no part on these inputs, so there is nothing to find."""
    UNTESTED = 1
    """It plays a part, but there were too few cases."""
    NOT_FOUND = 2
    CONFOUNDED = 3
    """A site passes, but would also pass without holding it."""
    PARTIAL = 4
    IMPLEMENTED = 5


@dataclass(frozen=True)
class Placement:
    """A hypothesis: these sites hold these steps."""

    experiment: Experiment
    steps: Steps
    sites: Sites
    first: Sites
    """The earliest sites that pass. They differ from `sites` if they only hold its inputs."""
    within: tuple[Directions, Directions] | None = None
    """If set, only the step's directions are swapped, in the model and in its control."""

    def on(self, trial: Trial) -> Trial:
        return trial.narrowed(*(x.basis for x in self.within)) if self.within else trial

    @property
    def trial(self) -> Trial:
        return self.on(self.experiment.report)

    @property
    def where(self) -> str:
        return " + ".join(names(self.sites))


@dataclass(frozen=True)
class Finding:
    level: Level
    reason: str
    place: Placement | None = None
    score: ScoreRecord | None = None
    is_evidence: bool = False
    holders: Sites = ()
    """If its group was swapped at several heads, those that write this step."""
    learned: bool = False
    """Whether it was found only in a learned subspace, which further tests do not follow."""
    counts_places: bool = False
    """Whether it was left untested as a count of the place alone, for which a head may serve."""
    is_misplaced: bool = False
    """Whether its sites pass without holding it, so that later ones are worth a search."""

    @property
    def passes(self) -> bool:
        """Whether its intervention does, whatever that shows."""
        return self.score is not None and grade(self.score) == Level.IMPLEMENTED

    @property
    def credited(self) -> Placement | None:
        return self.place if self.level >= Level.PARTIAL and not self.learned else None


def grade(score: ScoreRecord) -> Level:
    """How well one intervention went, before asking what that shows."""
    floor = max(score.chance, score.control) + limits.MARGIN
    low = score.interval[0]
    if score.distinct is not None:
        low = min(low, wilson(round(score.distinct * score.n_distinct), score.n_distinct)[0])
    if score.strict >= limits.PASSES:
        # Chance is high when most sources have one effect; then those that differ must decide.
        if (score.specific or 0) >= limits.PASSES:
            floor = score.control + limits.MARGIN
        return Level.IMPLEMENTED if low >= max(limits.PASSES_LOW, floor) else Level.UNTESTED
    # A head can hold a count of the past, and leave the current token to the residual stream.
    if low >= floor or (score.same_token or 0) >= max(limits.PASSES, floor):
        return Level.PARTIAL
    too_wide = min(score.interval[1], score.distinct or 1) >= limits.PASSES
    return Level.UNTESTED if too_wide and score.distinct != 0 else Level.NOT_FOUND
