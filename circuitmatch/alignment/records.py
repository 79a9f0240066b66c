"""The contents of `report.json`. Everything shown to the user is drawn from these."""

from typing import Any, Literal

from pydantic import BaseModel

from circuitmatch.probes.layers import ProbeRecord

FORMAT = 1

StepVerdict = Literal["implemented", "partial", "not-found", "untestable"]
Verdict = Literal["implements", "partly", "differs", "disagrees", "inconclusive"]
Interval = tuple[float, float]


class Score(BaseModel):
    """Agreement of the model and the program under one intervention."""

    score: float
    """The smaller of `changed` and `unchanged`."""
    interval: Interval
    changed: float
    """At positions where the intervention changed the program's output."""
    unchanged: float | None
    distinct: float | None
    """Where the program's new output is not the source's. A site with only the answer fails."""
    same_token: float | None
    """The smallest of those three, where base and source have the same current token."""
    chance: float
    """The score against the program's output for an unrelated source."""
    specific: float | None = None
    """Agreement where that output differs from the one for the real source."""
    recovered: float
    """How far the logits moved: 0 not at all, 1 as sure of the new output as of the old."""
    pairs: int
    n_changed: int
    n_unchanged: int
    n_distinct: int
    n_undefined: int
    """Left out: the program's new output is no token, or several."""
    n_out_of_range: int
    """Left out: a count, or the output, took a value that it never takes on real inputs."""

    @property
    def strict(self) -> float:
        """What a verdict rests on."""
        return self.score if self.distinct is None else min(self.score, self.distinct)


class ScoreRecord(Score):
    steps: list[str]
    sites: list[str]
    control: float
    """The score of the same intervention in the model with its weights shuffled."""
    pairing: Literal["aligned", "shifted"] = "aligned"


class WritingRecord(ScoreRecord):
    mode: Literal["add", "replace"]


class SubspaceRecord(ScoreRecord):
    """A learned subspace. `control` is the same search in the model with shuffled weights."""

    rank: int
    by_rank: dict[int, float]
    """The scores, on held-out pairs of the selection split, by which the rank was chosen."""
    placebo: float
    """The score of a random subspace of the same rank."""
    is_answer: bool
    """Whether a subspace that held only the answer would pass as well."""


class EdgeRecord(BaseModel):
    """Whether the sites of `target` read those of `source`, by path patching."""

    source: str
    target: str
    source_sites: list[str]
    target_sites: list[str]
    verdict: Literal["confirmed", "partial", "absent", "untestable", "internal"]
    """`internal`: the same heads hold both, or no site of `target` comes after `source`'s."""
    through: str | None = None
    """The narrowest input that passes, or the best: `q`, `k`, `v`, or `all`."""
    score: float | None = None
    inputs: dict[str, ScoreRecord] = {}


class AttentionRecord(BaseModel):
    """The mass that a head's attention shares with the pattern that its step predicts."""

    step: str
    head: str
    pattern: str
    """`range`: even over the count's range. `matches`: even over the positions that it counts."""
    overlap: float
    control: float
    uniform: float
    """The overlap that even attention over the whole prefix would have."""
    positions: int


class Gaze(BaseModel):
    """Attention from one place of the base, and the pattern that the step predicts there."""

    place: int
    heads: dict[str, list[float]]
    predicted: list[float] | None


class Worked(BaseModel):
    """One interchange. The outputs are those at the base's last token."""

    step: str
    swapped: list[str]
    sites: list[str]
    base: list[str]
    source: list[str]
    program_before: str
    program_after: str
    model_before: str
    model_after: str
    attention: Gaze | None


class EncoderRecord(BaseModel):
    steps: list[str]
    sites: list[str]
    encoding: str
    fit: float
    beyond_answer: float
    readable: dict[str, float]
    control: float
    """`fit` in the model with its weights shuffled."""
    rows: int


class StepRecord(BaseModel):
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
    in_subspace: bool = False
    """Whether the score is for some directions of the sites, which hold other things too."""
    is_evidence: bool = False
    """Whether finding it says more about the model than that it gives the right answers."""
    carriers: list[str] = []
    """Other sites that pass, since they carry what `sites` compute or are computed from."""
    indistinguishable_from: list[str] = []
    """Steps that interchange cannot tell from this one, best encoder fit first."""
    shapley: dict[str, float] = {}
    """Each site's share of the agreement where the output changed, if there are several."""


class Agreement(BaseModel):
    agreement: float
    interval: Interval
    positions: int
    sequences: int


class Mismatch(BaseModel):
    input: str
    """Up to the position in question."""
    program: str
    model: str


class NearMiss(BaseModel):
    """A program one edit away that fitted the model better on the selection split."""

    line: str
    agreement: float
    sequences: int
    """Held-out inputs on which the two programs differ."""
    followed: int
    """Those on which the model sides with the edited one."""


class Counterexamples(BaseModel):
    """From made-up inputs, which the task may never allow."""

    tried: int
    failing: int
    shortest: list[Mismatch]


class Behaviour(Agreement):
    control: float
    constant: float
    """The agreement that always giving the commonest answer would get."""
    left_out: int
    """Scored positions where the program predicts no token, or several."""
    rare_failure: str | None = None
    """An answer on which they clearly disagree, however seldom it occurs."""
    mismatches: list[Mismatch] = []
    near_miss: NearMiss | None = None


class OtherHeads(BaseModel):
    """Whether the model still gives the answers with all uncredited heads mean-ablated."""

    heads: list[str]
    needed: bool
    ablated: Agreement
    control: float
    """Agreement with the credited heads ablated instead."""
    alone: dict[str, float] = {}
    """If they are needed: agreement with each ablated alone."""


class LengthRecord(BaseModel):
    lengths: tuple[int, int]
    behaviour: Agreement
    scores: list[ScoreRecord]


class InputsRecord(BaseModel):
    source: Literal["task", "file", "batch", "random"]
    name: str
    unit: Literal["task length", "tokens"]
    lengths: tuple[int, int]
    transfer_lengths: tuple[int, int] | None
    select_sequences: int
    report_sequences: int
    sha256: str = ""
    """Of the sequences that were used."""
    offset_agreement: float | None = None
    """Share of answers that stay when position ids start later. Measured for shifted pairs."""


class ModelRecord(BaseModel):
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


class ProgramRecord(BaseModel):
    name: str
    text: str
    score: str
    lines: dict[str, int]
    """The line of `text` that each step is on, from 1."""
    sha256: str


class Report(BaseModel):
    format: int = FORMAT
    verdict: Verdict
    summary: str
    alignment: float | None = None
    """The mean score of the tested steps, leaving out those that only restate input or answer.
    A step that is not found counts as 0."""
    notes: list[str]
    behaviour: Behaviour
    steps: list[StepRecord]
    parts: list[StepRecord] = []
    """Counts written inside larger expressions: `M.1` is the first in the step `M`."""
    other_heads: OtherHeads | None
    wiring: list[EdgeRecord] = []
    attention: list[AttentionRecord] = []
    subspaces: list[SubspaceRecord] = []
    worked: list[Worked] = []
    counterexamples: Counterexamples | None = None
    by_length: list[LengthRecord] = []
    scores: list[ScoreRecord]
    writing: list[WritingRecord]
    encoders: list[EncoderRecord]
    probes: list[ProbeRecord] = []
    model: ModelRecord
    program: ProgramRecord
    inputs: InputsRecord
    settings: dict[str, Any]
    versions: dict[str, str]
    command: str | None = None
