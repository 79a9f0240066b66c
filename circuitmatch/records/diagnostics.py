"""Evidence that is shown beside a verdict, and never changes it."""

from typing import Literal

from circuitmatch.records.base import Record
from circuitmatch.records.scores import ScoreRecord


class EdgeRecord(Record):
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


class AttentionRecord(Record):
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


class AttentionPattern(Record):
    """Attention from one place of the base, and the pattern that the step predicts there."""

    place: int
    heads: dict[str, list[float]]
    predicted: list[float] | None


class Worked(Record):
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


class EncoderRecord(Record):
    steps: list[str]
    sites: list[str]
    encoding: str
    fit: float
    beyond_answer: float
    readable: dict[str, float]
    control: float
    """`fit` in the model with its weights shuffled."""
    rows: int


class ProbeRecord(Record):
    """One probe, fitted on one set of sequences and scored on others. None: not measurable."""

    step: str
    site: str
    encoding: str
    metric: str
    score: float
    control: float
    """The same probe, refitted on the model with its weights shuffled."""
    baseline: float
    """A probe of the current token and the position alone."""
    transfer: float | None
    """On longer inputs, without refitting."""
    transfer_control: float | None
    elsewhere: float | None
    """Fitted and scored at the positions where the step is not needed."""
    rows: int
    transfer_rows: int
    sequences: int
