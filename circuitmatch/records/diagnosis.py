"""How far a model generalizes, and why it fails at length."""

from typing import Literal

from circuitmatch.records.base import Interval, Lengths, Record, Unit

RepairKind = Literal["nearer", "attention", "written", "copied"]
CauseKind = Literal[
    "untrained positions",
    "distances",
    "turning positions",
    "competing keys",
    "diluted count",
    "count out of range",
    "attention",
]
Factor = Literal["position ids", "distances", "keys", "counts"]
"""What changes with length."""
FACTORS: dict[CauseKind, Factor] = {
    "untrained positions": "position ids",
    "distances": "distances",
    "turning positions": "distances",
    "competing keys": "keys",
    "diluted count": "keys",
    "count out of range": "counts",
}
"""Stray attention has none: it says how a head fails, and any of them can bring it about."""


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
    step: str | None = None
    """The one of `steps` that stands for them."""
    share: float | None = None
    """Of the loss, which it wins back after the repairs before it. None if it does harm."""
    share_interval: Interval | None = None


class Blame(Record):
    """A step that the selection split blamed, with its repair as measured on the test split."""

    step: str
    sites: list[str]
    repaired: float
    """Exact match with this step made ideal, and those in `together_with`."""
    share: float | None = None
    """Of the loss: what its repair wins back beyond those of the steps before it."""
    share_interval: Interval | None = None
    tested_with: list[str] = []
    """Steps that the repair cannot tell from this one."""
    together_with: list[str] = []
    unrepaired: list[str] = []
    """Steps before it that could not be repaired, so that the fault may be theirs."""
    repair: RepairRecord
    by_length: list[Accuracy]
    """With the repair, on the test split's part of each range of `Diagnosis.by_length`."""
    confirmed: bool
    """Whether its share is clear on the test split too, and no step is `unrepaired`."""


class Cause(Record):
    """A cause that the selection split suggested, with its figures on the test split."""

    kind: CauseKind
    factor: Factor | None = None
    share: float | None = None
    """Of the loss: what the intervention wins back on long inputs, or costs on short ones."""
    share_interval: Interval | None = None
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
    """One for each location, in the program's order. The accuracies are of that repair alone."""
    unplaced: list[str] = []
    """Steps that have no site, and so could not be repaired. With blame, those before it."""
    by_length: list[Accuracy]
    """The training lengths first."""
    holds_to: int | None
    """The end of the last range up to which 0.9 of the sequences are right."""
    fails_at: Lengths | None
    """The first range with a clear loss."""
    onset: int | None = None
    """The number of tokens by which the beginnings of the longest inputs show such a loss."""
    source: str
    unit: Unit
    split: Literal["sequences", "none"] = "sequences"
    """`none`: there were so few that repairs were chosen and measured on the same ones."""

    @property
    def confirmed_causes(self) -> list[Cause]:
        return [x for x in self.causes if x.confirmed]
