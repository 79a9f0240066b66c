"""The contents of `report.json` and `compare.json`. All that users see is drawn from these."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from circuitmatch.causal.metric import MIN_SEQUENCES, Interval, Score, beats
from circuitmatch.probes.layers import ProbeRecord
from circuitmatch.report.accounts import AttentionPicture, Diagnosis, HeadRecord

FORMAT = 1

StepVerdict = Literal["implemented", "partial", "not-found", "untestable"]
Verdict = Literal["implements", "partly", "differs", "disagrees", "inconclusive"]
ORDER: tuple[Verdict, ...] = ("implements", "partly", "inconclusive", "differs", "disagrees")
RivalKind = Literal[
    "answer",
    "later step",
    "ingredients",
    "token and position",
    "look-alike",
    "neighbour",
    "cancelling term",
]


class ScoreRecord(Score):
    steps: list[str]
    sites: list[str]
    control: float
    """The score of the same intervention in the model with its weights shuffled."""
    pairing: Literal["aligned", "shifted"] = "aligned"
    """`shifted`: the sources were run at later position ids, to differ from the base in place."""
    context: list[str] = Field(default_factory=list)
    in_subspace: bool = False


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


class AttentionPattern(BaseModel):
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
    places: list[tuple[int, int]] = []
    """Each place of the base that was set, from 0, with its place in the source."""
    program_before: str
    program_after: str
    model_before: str
    model_after: str
    attention: AttentionPattern | None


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


class Contest(BaseModel):
    """The hypothesis against one rival, on the cases where the two predict different things."""

    steps: list[str]
    kind: RivalKind
    rival: str
    by: Literal["interventions", "edited inputs", "probe"]
    outcome: Literal["won", "lost", "not separable"]
    must_win: bool
    """Whether the steps go uncredited if the two cannot be separated."""
    cases: int
    """Sequences; or, for a probe, positions."""
    support: tuple[float, float]
    """For the hypothesis and for the rival: shares of the cases, or of the variance read."""


class SubspaceMaps(BaseModel):
    """`x @ read[k] @ write[k]` projects at `tokens[k]`, and the last map at any other token."""

    tokens: list[str] = []
    read: list[list[list[float]]]
    write: list[list[list[float]]]


class VariableRecord(BaseModel):
    steps: list[str]
    sites: list[str]
    context: list[Literal["token", "position"]] = []
    subspace: SubspaceMaps | None = None
    upstream: list[str] = []


class HypothesisRecord(BaseModel):
    """All that was tested, the closest misses included. It is also `hypothesis.json`."""

    format: int = FORMAT
    variables: list[VariableRecord]
    missed: list[str] = []
    """Steps that the search looked for in vain."""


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
    context: list[str] = []
    """What source and base had to share: the sites give the step only together with it."""
    in_subspace: bool = False
    """Whether the score is for some directions of the sites, which hold other things too."""
    is_evidence: bool = False
    """Whether finding it says more about the model than that it gives the right answers."""
    carriers: list[str] = []
    """Other sites that pass, since they carry what `sites` compute or are computed from."""
    indistinguishable_from: list[str] = []
    """Steps that no intervention tells from this one."""
    shapley: dict[str, float] = {}
    """Each site's share of the agreement where the output changed, if there are several."""


class Agreement(BaseModel):
    agreement: float
    interval: Interval
    positions: int
    sequences: int
    exact_match: float | None = None
    """The share of sequences on which they agree at every scored position."""


class Mismatch(BaseModel):
    input: str
    """Up to the position in question."""
    program: str
    model: str


class NearMiss(BaseModel):
    """A program one edit away that fits the model better."""

    line: str
    agreement: float
    sequences: int
    """Inputs on which the two programs differ."""
    followed: int
    """Those on which the model sides with the edited one."""


class Exhaustive(BaseModel):
    """Every string up to a length. The check stops at the first length with a difference."""

    allowed: bool
    """Whether they are the task's strings, or all those over the alphabet."""
    length: int
    strings: int
    failing: int
    shortest: list[Mismatch] = []


class Counterexamples(BaseModel):
    """The first three fields are for made-up inputs, which the task may never allow."""

    tried: int
    failing: int
    shortest: list[Mismatch]
    given: list[Mismatch] = []
    """The shortest among the test split and the longer inputs."""
    exhaustive: Exhaustive | None = None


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
    tested_on: int | None = None
    """If set, the mechanism was tested only on this many sequences: those with no wrong answer."""


class OtherHeads(BaseModel):
    """Whether the model still gives the answers with every other head resampled (completeness)."""

    heads: list[str]
    needed: bool
    ablated: Agreement
    control: float
    """Agreement with the credited heads resampled instead."""
    alone: dict[str, float] = {}
    """If they are needed: agreement with each resampled alone."""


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
    split: Literal["sequences", "none"] = "sequences"
    """`none`: there were so few that search and test used them all, with separate interventions."""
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
    hypothesis: HypothesisRecord | None = None
    wiring: list[EdgeRecord] = []
    attention: list[AttentionRecord] = []
    subspaces: list[SubspaceRecord] = []
    worked: list[Worked] = []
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


class Test(BaseModel):
    """Inputs or interventions on which two programs predict different outputs."""

    kind: Literal["answers", "edits", "interchange"]
    sites: list[str] = []
    steps: tuple[list[str], list[str]] = ([], [])
    """What each program has that fits those sites best. Empty: it expects no change."""
    sequences: int
    wins: tuple[int, int]
    """The inputs on which the model sides with each."""

    @property
    def winner(self) -> int | None:
        """The side that the model clearly follows more, if there are enough inputs to say."""
        sides = (0, 1) if self.sequences >= MIN_SEQUENCES else ()
        return next(
            (k for k in sides if beats(self.wins[k], self.wins[1 - k], self.sequences)), None
        )


class Duel(BaseModel):
    programs: tuple[str, str]
    winner: str | None
    """None if the data cannot separate them."""
    summary: str
    tests: list[Test]


class Rank(BaseModel):
    rank: int = 1
    """From 1. Programs with one verdict share a rank if the data cannot separate them."""
    program: str
    verdict: Verdict
    score: float
    """Agreement times alignment."""
    agreement: float
    alignment: float | None
    counterexamples: list[Mismatch]
    """The shortest inputs found, given or made up, on which model and program differ."""


class Comparison(BaseModel):
    format: int = FORMAT
    ranking: list[Rank]
    duels: list[Duel]
