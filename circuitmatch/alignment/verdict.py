"""From the outcomes of the five tests to a verdict on each step, and on the program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from circuitmatch.alignment import sentences
from circuitmatch.experiment.contests import Tally
from circuitmatch.experiment.criteria import AGREES, FEWEST_CASES, MARGIN, PASSES
from circuitmatch.experiment.estimate import Estimate
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.iia import estimate_of
from circuitmatch.experiment.split import Split
from circuitmatch.records.base import Verdict
from circuitmatch.records.behaviour import Behaviour, OtherHeads
from circuitmatch.records.report import Contest, StepVerdict
from circuitmatch.records.scores import ScoreRecord


class Level(IntEnum):
    IDLE = 0
    """There is nothing to find, so it is neither evidence nor a shortfall."""
    UNTESTED = 1
    NOT_FOUND = 2
    CONFOUNDED = 3
    """Its location passes, as it would for a rival that these inputs cannot rule out."""
    PARTIAL = 4
    IMPLEMENTED = 5


STEP_VERDICTS: dict[Level, StepVerdict] = {
    Level.NOT_FOUND: "not-found",
    Level.PARTIAL: "partial",
    Level.IMPLEMENTED: "implemented",
}
"""The other levels are `untestable`."""

LEVELS = {
    **dict.fromkeys(("unused", "token", "constant", "no effect", "inside", "term"), Level.IDLE),
    **dict.fromkeys(("not given", "rare", "uncertain"), Level.UNTESTED),
    **dict.fromkeys(("no site", "too early", "fails", "lost"), Level.NOT_FOUND),
    **dict.fromkeys(("not separable", "position"), Level.CONFOUNDED),
    **dict.fromkeys(("unreliable", "borderline", "neighbour", "padded"), Level.PARTIAL),
    "passes": Level.IMPLEMENTED,
}
"""Every outcome that a variable can have. `sentences.py` words them."""


@dataclass(frozen=True)
class Finding:
    """What the tests showed of one variable."""

    outcome: str
    place: Variable | None = None
    score: ScoreRecord | None = None
    contests: Sequence[Contest] = ()
    detail: str = ""
    """The constant value, the spare sites, the layers that it lacks, or the sum that it is in."""
    only_exists: bool = False
    """Whether it is a count that the output only asks for being zero."""
    is_evidence: bool = False
    """Whether finding it says more of the model than that it gives the right answers."""
    instead: str = ""
    """What the model is shown to do in its place, if anything is."""

    @property
    def level(self) -> Level:
        return LEVELS[self.outcome]

    @property
    def credited(self) -> Variable | None:
        return self.place if self.level >= Level.PARTIAL else None

    @property
    def reason(self) -> str:
        return sentences.reason(
            self.outcome, self.detail, self.score, self.contests, self.only_exists
        )


PROMISING = ("passes", "borderline", "unreliable")
"""The grades of a location that is clearly better than chance."""


def grade(score: ScoreRecord) -> str:
    """Return the outcome of faithfulness alone."""
    estimate = estimate_of(score)
    clear_of_control = score.control + min(MARGIN, (1 - score.control) / 2)
    is_telling = estimate.low >= clear_of_control and estimate.low > score.chance
    if estimate.reaches(PASSES) and is_telling:
        return "passes"
    is_above_chance = estimate.low >= max(score.chance, score.control) + MARGIN
    if estimate.misses(PASSES):
        return "unreliable" if is_above_chance else "fails"
    return "borderline" if is_above_chance and estimate.value < PASSES.level else "uncertain"


def outcome(graded: str, contests: Sequence[Contest], is_padded: bool, is_inside: bool) -> str:
    """Return a variable's outcome. `is_inside`: no site could hold the step but its inputs'."""
    lost = {x.kind for x in contests if x.outcome == "lost"}
    tied = {x.kind for x in contests if x.outcome == "not separable" and x.must_win}
    if any(x.outcome == "lost" and x.by == "edited inputs" for x in contests):
        return "lost"
    if graded not in PROMISING:
        return graded
    if graded == "passes" and "ingredients" in lost | tied and is_inside:
        return "inside"
    if lost:
        return "neighbour" if lost == {"neighbour"} else "lost"
    if tied:
        return "not separable"
    return "padded" if graded == "passes" and is_padded else graded


def decide_on_answers(
    test: Split, behaviour: Behaviour, near_miss: Tally | None
) -> tuple[Verdict, str] | None:
    """Return the verdict and the name of its row, unless the model gives the program's answers."""
    agreement = Estimate(behaviour.agreement, *behaviour.interval, behaviour.sequences)
    if agreement.misses(AGREES):
        return "disagrees", "other answers"
    if behaviour.rare_failure:
        return "disagrees", "rare answer"
    if near_miss and near_miss.winner == 1:
        return "disagrees", "near miss"
    if behaviour.positions < FEWEST_CASES or not test.reaches(agreement, AGREES):
        return "inconclusive", "unsure"
    return None


def decide(
    findings: Mapping[str, Finding],
    contests: Sequence[Contest],
    joint: ScoreRecord | None,
    others: OtherHeads | None,
) -> tuple[Verdict, str]:
    """Return the verdict on a model that gives the program's answers, and the name of its row.

    `contests` are those on edited inputs. The first row that applies is taken.
    """
    levels = {x.level for x in findings.values()}
    found = any(x.is_evidence for x in findings.values())
    needed = others.needed if others else False
    together = grade(joint) if joint else "passes"
    has_other_way = any(x.instead for x in findings.values())
    has_other_way |= any(x.outcome == "lost" for x in contests)
    lost = Level.NOT_FOUND in levels or has_other_way
    tied = any(x.outcome == "not separable" and x.must_win for x in contests)
    # A head outside the hypothesis may be that of a step which could not be tested.
    has_untested = not levels.isdisjoint((Level.UNTESTED, Level.CONFOUNDED))
    rows: list[tuple[bool, Verdict, str]] = [
        (found and (lost or Level.PARTIAL in levels), "partly", "some steps"),
        (found and together in ("unreliable", "fails"), "partly", "unfaithful"),
        (found and needed is True and not has_untested, "partly", "incomplete"),
        (has_other_way and Level.UNTESTED not in levels, "differs", "no step"),
        (lost and Level.UNTESTED not in levels, "inconclusive", "nothing found"),
        (only_token(findings) and needed is True, "differs", "incomplete"),
        (tied or has_untested or together != "passes", "inconclusive", "untested"),
        (needed is None and (found or only_token(findings)), "inconclusive", "other heads"),
        (found, "implements", "all"),
        (only_token(findings), "implements", "only token"),
        (True, "inconclusive", "only answer"),
    ]
    return next((verdict, row) for holds, verdict, row in rows if holds)


def only_token(findings: Mapping[str, Finding]) -> bool:
    return all(x.outcome in ("token", "unused") for x in findings.values())


def alignment(findings: Mapping[str, Finding]) -> float | None:
    scores = [x.score.score for x in findings.values() if x.is_evidence and x.score]
    scores += [0.0 for x in findings.values() if x.level == Level.NOT_FOUND]
    return sum(scores) / len(scores) if scores else None
