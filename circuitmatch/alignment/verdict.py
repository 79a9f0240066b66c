"""From the outcomes of the five tests to a verdict on each step, and on the program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from circuitmatch.alignment.settings import AGREES, MARGIN, PASSES_LOW
from circuitmatch.causal import Variable
from circuitmatch.causal.metric import MIN_CASES, PASSES, beats
from circuitmatch.report import records, sentences
from circuitmatch.report.records import Contest, ScoreRecord, StepVerdict, Verdict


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
    **dict.fromkeys(("unused", "token", "constant", "no effect", "inside"), Level.IDLE),
    **dict.fromkeys(("not given", "rare", "uncertain", "screened"), Level.UNTESTED),
    **dict.fromkeys(("no site", "fails", "lost"), Level.NOT_FOUND),
    **dict.fromkeys(("not separable", "position"), Level.CONFOUNDED),
    **dict.fromkeys(("unreliable", "neighbour", "padded"), Level.PARTIAL),
    "passes": Level.IMPLEMENTED,
}
"""Every outcome that a variable can have. `report/sentences.py` words them."""


@dataclass(frozen=True)
class Finding:
    """What the tests showed of one variable."""

    outcome: str
    place: Variable | None = None
    score: ScoreRecord | None = None
    contests: Sequence[Contest] = ()
    detail: str = ""
    """The constant value, or the spare sites."""
    is_evidence: bool = False
    """Whether finding it says more of the model than that it gives the right answers."""

    @property
    def level(self) -> Level:
        return LEVELS[self.outcome]

    @property
    def credited(self) -> Variable | None:
        return self.place if self.level >= Level.PARTIAL else None

    @property
    def reason(self) -> str:
        return sentences.reason(self.outcome, self.detail, self.score, self.contests)


def grade(score: ScoreRecord) -> str:
    """The outcome of faithfulness alone."""
    low, high = score.interval
    if score.score >= PASSES and low >= max(PASSES_LOW, score.control + MARGIN):
        return "passes"
    if score.score < PASSES and low >= max(score.chance, score.control) + MARGIN:
        return "unreliable"
    return "uncertain" if high >= PASSES else "fails"


def is_close(score: ScoreRecord) -> bool:
    """Whether more bases could change its grade."""
    return grade(score) == "uncertain" or score.interval[0] < PASSES <= score.interval[1]


def outcome(graded: str, contests: Sequence[Contest], is_padded: bool, is_inside: bool) -> str:
    """The first row that applies. `is_inside`: no site could hold the step but its inputs'."""
    lost = {x.kind for x in contests if x.outcome == "lost"}
    tied = {x.kind for x in contests if x.outcome == "not separable" and x.must_win}
    rows = [
        (any(x.outcome == "lost" and x.by == "edited inputs" for x in contests), "lost"),
        (graded not in ("passes", "unreliable"), graded),
        (graded == "passes" and "ingredients" in lost | tied and is_inside, "inside"),
        (bool(lost - {"neighbour"}), "lost"),
        (bool(lost), "neighbour"),
        (bool(tied), "not separable"),
        (graded == "passes" and is_padded, "padded"),
    ]
    return next((name for holds, name in rows if holds), graded)


def decide(
    behaviour: records.Behaviour,
    findings: Mapping[str, Finding],
    contests: Sequence[Contest],
    joint: ScoreRecord | None,
    others: records.OtherHeads | None,
) -> tuple[Verdict, str]:
    """The first row that applies, and its name. `contests` are those on edited inputs."""
    miss, levels = behaviour.near_miss, {x.level for x in findings.values()}
    followed, cases = (miss.followed, miss.sequences) if miss else (0, 0)
    least = 0 if behaviour.tested_on else AGREES
    found = any(x.is_evidence for x in findings.values())
    is_complete = not (others and others.needed)
    together = joint is None or grade(joint) == "passes"
    lost = Level.NOT_FOUND in levels or any(x.outcome == "lost" for x in contests)
    tied = any(x.outcome == "not separable" and x.must_win for x in contests)
    is_open = tied or not levels.isdisjoint((Level.UNTESTED, Level.CONFOUNDED))
    rows: list[tuple[bool, Verdict, str]] = [
        (behaviour.interval[1] < least, "disagrees", "other answers"),
        (bool(behaviour.rare_failure and not behaviour.tested_on), "disagrees", "rare answer"),
        (beats(followed, cases - followed, cases), "disagrees", "near miss"),
        (2 * followed > cases, "inconclusive", "near miss"),
        (behaviour.agreement < least or behaviour.positions < MIN_CASES, "inconclusive", "unsure"),
        (found and (lost or Level.PARTIAL in levels), "partly", "some steps"),
        (found and not together and not (joint and is_close(joint)), "partly", "unfaithful"),
        (found and not is_complete and Level.CONFOUNDED not in levels, "partly", "incomplete"),
        (lost and Level.UNTESTED not in levels, "differs", "no step"),
        (only_token(findings) and not is_complete, "differs", "incomplete"),
        (is_open or not together, "inconclusive", "untested"),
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
