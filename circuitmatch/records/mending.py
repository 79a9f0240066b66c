"""What `repair.json` holds: the remedies that were tried, and which was taken."""

from typing import Literal

from circuitmatch.records.base import FORMAT, Record, Unit, Verdict
from circuitmatch.records.diagnosis import Accuracy, Factor

Outcome = Literal["mended", "improved", "nothing helps", "not needed", "disagrees"]
AS_IT_IS, BASELINE = "as it is", "plain training"


class RemedyRecord(Record):
    name: str
    description: str
    change: str | None = None
    """The change to the user's code, if it is one. The weights are then as they were."""
    answers: list[Factor] = []
    steps: int = 0
    longest_input: int = 0
    """That it was trained on, in the unit of `max_length`."""
    longest_tokens: int = 0
    """The same input's number of tokens."""
    highest_position: int | None = None
    """The highest position id that it was trained on."""
    selection: float
    """Its share of the longer inputs on the selection split, by which it was judged."""
    is_harmless: bool
    """Whether it kept the short inputs of that split."""
    by_length: list[Accuracy]
    """On the test split, with the training lengths first."""
    keeps_short: bool
    """Whether it keeps the short inputs of the test split too."""
    mends: bool
    """Whether it does that, and reaches the mark in every range of longer ones."""


class Mending(Record):
    format: int = FORMAT
    outcome: Outcome
    summary: str = ""
    chosen: str | None
    remedies: list[RemedyRecord]
    """The model as it is, and then the remedies from the mildest."""
    max_length: int
    """In a task's own lengths if a task drew the inputs, and else in tokens after `<bos>`."""
    source: str
    """Of the longer inputs."""
    unit: Unit
    verdict_before: Verdict
    verdict_after: Verdict | None = None
    notes: list[str] = []
    seed: int
    versions: dict[str, str]

    @property
    def taken(self) -> RemedyRecord | None:
        return next((x for x in self.remedies if x.name == self.chosen), None)

    def longest_seen(self, remedy: RemedyRecord) -> int:
        """Return the longest input that it was trained on, in the unit of the ranges."""
        return remedy.longest_tokens if self.unit == "tokens" else remedy.longest_input
