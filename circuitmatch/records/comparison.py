"""The contents of `compare.json`."""

from typing import Literal

from circuitmatch.records.base import FORMAT, Record, Verdict
from circuitmatch.records.behaviour import Mismatch


class DuelTest(Record):
    """Inputs or interventions on which two programs predict different outputs."""

    kind: Literal["answers", "edits", "interchange"]
    sites: list[str] = []
    steps: tuple[list[str], list[str]] = ([], [])
    """What each program has that fits those sites best. Empty: it expects no change."""
    sequences: int
    wins: tuple[int, int]
    """The inputs on which the model sides with each."""


class Duel(Record):
    programs: tuple[str, str]
    winner: str | None
    """None if the data cannot separate them."""
    summary: str
    tests: list[DuelTest]


class Rank(Record):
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


class Comparison(Record):
    format: int = FORMAT
    ranking: list[Rank]
    duels: list[Duel]
