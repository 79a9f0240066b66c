"""The contents of `track.json`."""

from typing import Any

from circuitmatch.records.base import FORMAT, Record, Unit, Verdict
from circuitmatch.records.diagnosis import Accuracy
from circuitmatch.records.report import InputsRecord, ProgramRecord, StepRecord


class CheckpointRecord(Record):
    model: str
    label: str
    """Its name, without what it shares with the others."""
    sha256: str
    short: Accuracy
    """On the test split."""
    long: Accuracy | None
    """In the longest range of the longer inputs."""
    steps: list[StepRecord]
    parts: list[StepRecord] = []


class Forming(Record):
    """When some steps, which are tested as one, come to be implemented. The names are labels."""

    steps: list[str]
    by: str | None
    """The first checkpoint from which they are implemented in every later one."""
    after: str | None
    """The last checkpoint before that in which their IIA clearly misses the pass mark."""


class Tracking(Record):
    format: int = FORMAT
    summary: str
    verdict: Verdict
    """Of the last checkpoint."""
    notes: list[str]
    checkpoints: list[CheckpointRecord]
    """In the order of training."""
    forming: list[Forming]
    last: list[str]
    """The steps that form clearly later than all the others, if any do."""
    long_unit: Unit | None
    program: ProgramRecord
    inputs: InputsRecord
    settings: dict[str, Any]
    versions: dict[str, str]

    def series(self, step: str) -> list[StepRecord]:
        """Return a step's record in each checkpoint."""
        return [next(y for y in (*x.steps, *x.parts) if y.name == step) for x in self.checkpoints]
