"""How far a model generalizes, and why it fails at length."""

from typing import Literal

from circuitmatch.records.base import Interval, Lengths, Record, Unit

RepairKind = Literal["attention", "written", "copied"]
CauseKind = Literal["attention", "untrained positions", "diluted count", "count out of range"]


class Accuracy(Record):
    """Agreement with the program in one range of lengths."""

    lengths: Lengths
    exact_match: float
    interval: Interval
    """Of `exact_match`."""
    agreement: float
    sequences: int


class RepairRecord(Accuracy):
    steps: list[str]
    sites: list[str]
    kinds: list[RepairKind]
    before: float
    """`exact_match` on the same sequences, with no repair."""
    control: float
    """The same repair, with each position given what another should have."""
    in_training: float
    """`exact_match` with the same repair at the training lengths."""


class Blame(Record):
    """A step that the selection split blamed, with its repair as measured on the test split."""

    step: str
    sites: list[str]
    repaired: float
    """Exact match with this step made ideal, and those in `together_with`."""
    tested_with: list[str] = []
    """Steps that the repair cannot tell from this one."""
    together_with: list[str] = []
    repair: RepairRecord
    by_length: list[Accuracy]
    """With the repair, on the test split's part of each range of `Diagnosis.by_length`."""
    confirmed: bool
    """Whether the repair clearly wins back most of the loss on the test split too."""


class Cause(Record):
    """A cause that the selection split suggested, with its figures on the test split."""

    kind: CauseKind
    step: str | None
    sites: list[str]
    evidence: str
    figures: dict[str, float]
    confirmed: bool


class Diagnosis(Record):
    outcome: Literal["generalizes", "fails", "unsure", "disagrees"]
    """`disagrees`: it differs from the program at the training lengths already."""
    exact_match: float
    """In the longest range."""
    blamed: list[Blame] = []
    causes: list[Cause] = []
    repairs: list[RepairRecord] = []
    """The best of each variable, enough or not."""
    unplaced: list[str] = []
    """Steps that have no site, and so could not be repaired. With blame, those before it."""
    by_length: list[Accuracy]
    """The training lengths first."""
    longest: Accuracy | None = None
    """The longest fifth of the last range, in tokens, if that is clearly under the mark."""
    holds_to: int | None
    """The end of the last range up to which 0.9 of the sequences are right."""
    fails_at: Lengths | None
    """The first range in which it clearly fails."""
    source: str
    unit: Unit
    split: Literal["sequences", "none"] = "sequences"
    """`none`: there were so few that repairs were chosen and measured on the same ones."""

    @property
    def confirmed_causes(self) -> list[Cause]:
        return [x for x in self.causes if x.confirmed]
