"""The contents of `discovery.json`."""

from circuitmatch.records.base import FORMAT, Record, Verdict
from circuitmatch.records.behaviour import Mismatch


class CandidateRecord(Record):
    """The figures are those by which it was chosen. The report has the winner's on fresh inputs."""

    program: str
    agreement: float
    coverage: float
    size: int
    verdict: Verdict | None = None
    alignment: float | None = None


class TaskCheck(Record):
    """The winner against the task's language or program, as `verify` compares them."""

    outcome: str
    length: int
    scope: str
    input: str | None = None
    """After which the two part. The next three fields are the answers there."""
    program: str | None = None
    task: str | None = None
    model: str | None = None
    """None if the input is longer than its context."""
    is_allowed: bool | None = None
    """Whether the input is one of the task's, if that is known."""


class Summary(Record):
    format: int = FORMAT
    fits: bool
    summary: str
    out_of_time: bool
    candidates: list[CandidateRecord]
    """Best first."""
    wrong_on: list[Mismatch]
    outside_crasp: dict[str, str] = {}
    """The operation of each needed head that C-RASP cannot express, by its site."""
    against_task: TaskCheck | None = None
