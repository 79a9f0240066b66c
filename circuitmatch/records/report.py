"""The contents of `report.json`. All that users see of an analysis is drawn from it."""

from typing import Any, Literal

from circuitmatch.records.base import FORMAT, Interval, Lengths, Record, Unit, Verdict
from circuitmatch.records.behaviour import Agreement, Behaviour, Counterexamples, OtherHeads
from circuitmatch.records.diagnosis import Diagnosis
from circuitmatch.records.diagnostics import (
    AttentionRecord,
    EdgeRecord,
    EncoderRecord,
    ProbeRecord,
    Worked,
)
from circuitmatch.records.examples import Example, ReadingRecord
from circuitmatch.records.heads import AttentionPicture, HeadRecord
from circuitmatch.records.hypothesis import HypothesisRecord
from circuitmatch.records.scores import ScoreRecord, SubspaceRecord, WritingRecord

StepVerdict = Literal["implemented", "partial", "not-found", "untestable"]


class Contest(Record):
    """The hypothesis against one rival, on the cases where the two predict different things."""

    steps: list[str]
    kind: str
    rival: str
    by: Literal["interventions", "edited inputs", "probe"]
    outcome: Literal["won", "lost", "not separable"]
    """For the hypothesis: if it is `lost`, the rival has won."""
    must_win: bool
    """Whether the steps go uncredited if the two cannot be separated."""
    cases: int
    """Sequences; or, for a probe, positions."""
    support: tuple[float, float]
    """For the hypothesis and for the rival: shares of the cases, or of the variance read."""


class StepRecord(Record):
    name: str
    definition: str
    verdict: StepVerdict
    reason: str
    sites: list[str] = []
    """Empty unless the step is implemented or partial."""
    score: float | None = None
    interval: Interval | None = None
    control: float | None = None
    chance: float | None = None
    pairs: int = 0
    tested_at: list[str] = []
    """The sites that the score is for: `sites`, or the closest miss."""
    tested_with: list[str] = []
    """Other steps that were swapped along with it."""
    context: list[str] = []
    """What source and base had to share: the sites give the step only together with it."""
    in_subspace: bool = False
    """Whether the score is for some directions of the sites, which hold other things too."""
    ranks: dict[str, int] = {}
    """If those directions were learned, their number in each site."""
    is_evidence: bool = False
    """Whether finding it says more about the model than that it gives the right answers."""
    instead: str = ""
    """What the model is shown to do in its place, if it falls short and that is known."""
    carriers: list[str] = []
    """Other sites that pass, since they carry what `sites` compute or are computed from."""
    indistinguishable_from: list[str] = []
    """Steps that no intervention tells from this one."""
    shapley: dict[str, float] = {}
    """Each site's share of the step. They sum to 1, and any other head or MLP has none."""
    shapley_margin: dict[str, float] = {}
    """Half the width of each share's 95% interval."""
    within: str = ""
    """For a count that has no name, the step that it is written in."""

    def shares_test_with(self, other: "StepRecord") -> bool:
        return other.name in self.indistinguishable_from and other.verdict == self.verdict


class LengthRecord(Record):
    lengths: Lengths
    behaviour: Agreement
    scores: list[ScoreRecord]


class InputsRecord(Record):
    source: Literal["task", "file", "batch", "random"]
    name: str
    unit: Unit
    lengths: Lengths
    transfer_lengths: Lengths | None
    select_sequences: int
    report_sequences: int
    split: Literal["sequences", "none"] = "sequences"
    """`none`: there were so few that search and test used them all, with separate interventions."""
    sha256: str = ""
    """Of the sequences that were used."""
    offset_agreement: float | None = None
    """Share of answers that stay when position ids start later. Measured for shifted pairs."""


class ModelRecord(Record):
    name: str
    layers: int
    heads: int
    d_model: int
    context: int
    device: str
    parity: float | None
    assumed: list[str] = []
    """What its file did not say."""
    sha256: str
    """Of the weights as they were run."""


class ProgramRecord(Record):
    name: str
    text: str
    score: str
    lines: dict[str, int]
    """The line of `text` that each step is on, from 1."""
    sha256: str


class Report(Record):
    format: int = FORMAT
    verdict: Verdict
    summary: str
    alignment: float | None = None
    """The mean score of the tested steps, leaving out those that only restate input or answer.
    A step that is not found counts as 0."""
    notes: list[str]
    behaviour: Behaviour
    faithfulness: ScoreRecord | None = None
    """The IIA of the credited variables together, with a random subset set on each base."""
    steps: list[StepRecord]
    parts: list[StepRecord] = []
    """Counts written inside larger expressions: `M.1` is the first in the step `M`."""
    other_heads: OtherHeads | None
    heads: list[HeadRecord] = []
    diagnosis: Diagnosis | None = None
    attention_pictures: list[AttentionPicture] = []
    contests: list[Contest] = []
    hypothesis: HypothesisRecord | dict[str, list[str]]
    """In either form that `--hypothesis` takes."""
    method: str
    """How the interventions were made, for a paper."""
    wiring: list[EdgeRecord] = []
    attention: list[AttentionRecord] = []
    subspaces: list[SubspaceRecord] = []
    worked: list[Worked] = []
    examples: list[Example] = []
    readings: list[ReadingRecord] = []
    counterexamples: Counterexamples | None = None
    by_length: list[LengthRecord] = []
    scores: list[ScoreRecord]
    writing: list[WritingRecord] = []
    encoders: list[EncoderRecord] = []
    probes: list[ProbeRecord] = []
    model: ModelRecord
    program: ProgramRecord
    inputs: InputsRecord
    settings: dict[str, Any]
    versions: dict[str, str]
    command: str | None = None

    @property
    def variables(self) -> list[list[StepRecord]]:
        """The steps in the program's order, joined where they share one test and its outcome.

        A count that has no name comes before its step, if it has a test of its own.
        """
        found: list[list[StepRecord]] = []
        for step in self.steps:
            for own in (*self.parts_of(step), step):
                group = next((x for x in found if x[0].shares_test_with(own)), None)
                if group is None:
                    found.append([own])
                else:
                    group.append(own)
        return found

    def parts_of(self, step: StepRecord) -> list[StepRecord]:
        """Return the counts inside a step that were tested apart from it.

        The last step also has those of the `predict` lines.
        """
        names, last = {x.name for x in self.steps}, self.steps[-1].name
        tested = (x for x in self.parts if x.score is not None or x.verdict != "untestable")
        own = (x for x in tested if (x.within if x.within in names else last) == step.name)
        return [x for x in own if not step.shares_test_with(x)]
