"""The parts of `report.json` that say what the heads do, and why a model fails at length."""

from typing import Literal

from pydantic import BaseModel

from circuitmatch.causal.metric import Interval

NOT_DESCRIBED = "not described"

RepairKind = Literal["attention", "written", "copied"]
CauseKind = Literal["attention", "untrained positions", "diluted count", "count out of range"]


class HeadRecord(BaseModel):
    """What a head does, whatever the program says. Shares are of whole sequences."""

    site: str
    operation: str
    in_crasp: bool | None
    """None if the operation is not described, or only the positions that it reads."""
    kept: float
    """The sequences that keep all their answers with the head replaced by its operation; for a
    head that is not described, by the closest."""
    interval: Interval
    control: float
    """The same, with the head replaced by its mean at each token."""
    restored: float
    """The share of the control's squared change to the log-odds that the operation undoes."""
    kept_edited: float | None
    """`kept` on inputs with one letter changed."""
    sequences: int
    reads: str
    carries: str
    active: str = ""
    """Where its output matters, if not everywhere. Elsewhere it is replaced by its mean there."""
    absolute: bool = False
    """Whether the operation depends on absolute position."""
    overlap: float | None = None
    """The attention that the head shares with its operation."""
    closest: str = ""
    """For a head that is not described, the operation that the figures are for."""


class AttentionPicture(BaseModel):
    """A head's attention on one input, with a row for each query up to its own position."""

    site: str
    tokens: list[str]
    attention: list[list[float]]
    step: str | None
    """The step whose pattern `prescribed` is. With none, it is that of the head's operation."""
    prescribed: list[list[float]] | None
    """A row is empty where the pattern prescribes nothing."""


class Accuracy(BaseModel):
    """Agreement with the program in one range of lengths."""

    lengths: tuple[int, int]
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


class Blame(BaseModel):
    step: str
    sites: list[str]
    repaired: float
    """Exact match with this step made ideal, and those in `together_with`."""
    tested_with: list[str] = []
    """Steps that the repair cannot tell from this one."""
    together_with: list[str] = []
    repair: RepairRecord
    by_length: list[Accuracy]
    """With the repair, in each range of `Diagnosis.by_length`."""


class Cause(BaseModel):
    kind: CauseKind
    step: str | None
    sites: list[str]
    evidence: str
    figures: dict[str, float]


class Diagnosis(BaseModel):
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
    source: str
    unit: Literal["task length", "tokens"]
    split: Literal["sequences", "none"] = "sequences"
    """`none`: there were so few that repairs were chosen and measured on the same ones."""
