"""Ranking the programs that were found, by how well the model runs them."""

import time
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from circuitmatch.alignment import Settings
from circuitmatch.crasp import Program
from circuitmatch.discovery.observed import Clock, Fit, Observed
from circuitmatch.discovery.rounds import GOOD_ENOUGH, is_fit
from circuitmatch.progress import Progress, track
from circuitmatch.report.records import ORDER, Verdict
from circuitmatch.result import analyze

RANKED = 4
_FAR_BEHIND = 0.1
_AS_ALIGNED = 0.1
_PASSES = 80
"""About how many passes over its pairs a brief analysis costs, until one has been timed."""


class Candidate(BaseModel):
    """The figures are those by which it was chosen. The report has the winner's on fresh inputs."""

    program: str
    agreement: float
    coverage: float
    size: int
    verdict: Verdict | None = None
    alignment: float | None = None

    @classmethod
    def of(cls, program: Program, fit: Fit) -> "Candidate":
        return cls(
            program=str(program), agreement=fit.agreement, coverage=fit.coverage, size=program.size
        )

    @property
    def text(self) -> str:
        verdict = f"Verdict in a brief analysis: {self.verdict}" if self.verdict else "Not analysed"
        return (
            f"// Agrees with the model at {self.agreement:.1%} of the positions where it answers "
            f"({self.coverage:.0%} of all). {verdict}.\n{self.program}"
        )


def rank(
    fits: dict[Program, Fit], held: Observed, settings: Settings, clock: Clock, progress: Progress
) -> tuple[dict[Program, Candidate], float]:
    """Of those that fit as well as any: by verdict, alignment and size.

    Also the seconds that a brief analysis takes for each pair.
    """
    top = max((x.agreement for x in fits.values() if is_fit(x)), default=1)
    close = [x for x in fits if is_fit(fits[x], top - (1 - GOOD_ENOUGH) - (1 - top))]
    order = sorted(close, key=lambda x: x.size) + sorted(
        fits.keys() - close, key=lambda x: (-fits[x].share, str(x))
    )
    order = [x for x in order if fits[x].share >= fits[order[0]].share - _FAR_BEHIND]
    found = {x: Candidate.of(x, fits[x]) for x in order[:RANKED]}
    # With one scored position an input, it takes more pairs to test a step.
    pairs = 96 if len(held.cells) > 4 * len(held.batch) else 256
    quick = replace(settings, pairs=pairs, sequences=384, lengths=None, column=None, brief=True)
    began = time.monotonic()
    held.model.run(held.batch.take(np.arange(min(len(held.batch), pairs))))
    seconds = _PASSES * (time.monotonic() - began)
    times: list[float] = []
    for program in track([x for x in found if x in close], "Ranking by alignment", progress):
        if clock.left > seconds:
            began = time.monotonic()
            report = analyze(held.model, program, inputs=held.batch, settings=quick).report
            found[program].verdict, found[program].alignment = report.verdict, report.alignment
            times.append(time.monotonic() - began)
            seconds = max(times)

    def standing(x: Candidate) -> int:
        # What could not be tested counts neither for a program nor against it.
        verdict = "partly" if x.verdict == "inconclusive" and x.alignment else x.verdict
        return ORDER.index(verdict) if verdict else len(ORDER)

    def key(program: Program) -> tuple[int, int]:
        x = found[program]
        best = max(y.alignment or 0 for y in found.values() if standing(y) == standing(x))
        return standing(x), int((best - (x.alignment or 0)) / _AS_ALIGNED)

    return {x: found[x] for x in sorted(found, key=key)}, seconds / pairs
