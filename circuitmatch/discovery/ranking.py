"""Ranking the programs that were found, by how well the model runs them."""

import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from circuitmatch.alignment import Analysis, Settings
from circuitmatch.alignment.settings import AGREES
from circuitmatch.alignment.verdict import alignment
from circuitmatch.causal.metric import PASSES
from circuitmatch.crasp import Program
from circuitmatch.discovery.observed import Clock, Fit, Observed
from circuitmatch.discovery.rounds import GOOD_ENOUGH, Wave, is_fit
from circuitmatch.discovery.writing import Draft
from circuitmatch.progress import Progress, silent
from circuitmatch.report.records import ORDER, Verdict

RANKED = 4
_FAR_BEHIND = 0.1
_A_WAVE = 3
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


class Ranking:
    """The programs so far. Their analyses only choose: the winner is tested on other inputs."""

    def __init__(self, seen: Observed, settings: Settings, progress: Progress) -> None:
        self._seen, self._progress = seen, progress
        # With one scored position an input, it takes more pairs to test a step.
        self._pairs = 96 if len(seen.cells) > 4 * len(seen.batch) else 256
        self._settings = replace(
            settings, pairs=self._pairs, sequences=384, lengths=None, column=None, brief=True
        )
        self._fits, self._found, self._clear = Wave(), dict[Draft, Candidate](), set[Draft]()
        began = time.monotonic()
        seen.model.run(seen.batch.take(np.arange(min(len(seen.batch), self._pairs))))
        self._guess, self._times = _PASSES * (time.monotonic() - began), list[float]()

    @property
    def seconds(self) -> float:
        """What a brief analysis takes for each pair."""
        return max(self._times, default=self._guess) / self._pairs

    def take(self, waves: Iterable[tuple[Wave, bool]], clock: Clock) -> None:
        """Until the model clearly implements one of the programs that fit best."""
        for wave, is_settled in waves:
            self._fits |= wave
            self._found = {x: Candidate.of(x.program, y) for x, y in wave.items()} | self._found
            if is_settled:
                best = [*filter(self._is_best, self._close())]
                self._analyse([x for x in best if x in wave] or best, clock)
                if self._clear:
                    return
        self._analyse(self._close(), clock)

    def best(self) -> dict[Draft, Candidate]:
        """Of those that fit as well as any: by verdict, alignment and size. Then the others."""
        fits, found, close = self._fits, self._found, self._close()
        rest = sorted(fits.keys() - close, key=lambda x: (-fits[x].share, self._size(x)))

        def standing(x: Candidate) -> int:
            # What could not be tested counts neither for a program nor against it.
            verdict = "partly" if x.verdict == "inconclusive" and x.alignment else x.verdict
            return ORDER.index(verdict) if verdict else len(ORDER)

        def key(draft: Draft) -> tuple[int, bool, bool, int]:
            x = found[draft]
            best = max(y.alignment or 0 for y in found.values() if standing(y) == standing(x))
            return (
                standing(x),
                not self._is_best(draft),
                draft not in self._clear,
                int((best - (x.alignment or 0)) / _AS_ALIGNED),
            )

        order = sorted(close, key=key) + rest
        order = [x for x in order if fits[x].share >= fits[order[0]].share - _FAR_BEHIND]
        # A program's two forms are one algorithm.
        first = {x.origin: x for x in reversed(order)}
        return {x: found[x] for x in [x for x in order if first[x.origin] is x][:RANKED]}

    def _size(self, draft: Draft) -> tuple[int, bool, str]:
        """Naming a step makes no program larger."""
        return draft.origin.size, draft.is_terse, str(draft.program)

    def _is_best(self, draft: Draft, slack: float = 0) -> bool:
        """Whether it misses at most twice as much as any. Those misses may be the model's slips."""
        least = 1 - max(x.share for x in self._fits.values())
        return 1 - self._fits[draft].share <= 2 * least + slack

    def _close(self) -> list[Draft]:
        """Those that fit about as well as any: the best fits first, and then the smallest."""
        close = (
            x for x, y in self._fits.items() if is_fit(y) and self._is_best(x, 1 - GOOD_ENOUGH)
        )
        return sorted(close, key=lambda x: (not self._is_best(x), *self._size(x)))

    def _analyse(self, drafts: list[Draft], clock: Clock) -> None:
        """In turn, until the model implements one."""
        new = [x for x in drafts if not self._found[x].verdict][:_A_WAVE]
        for done, draft in enumerate(new):
            is_settled = any(self._found[x].verdict == "implements" for x in drafts)
            if is_settled or clock.left < self.seconds * self._pairs:
                break
            self._progress("Ranking by alignment", done, len(new))
            began, seen, found = time.monotonic(), self._seen, self._found[draft]
            tested = Analysis(seen.model, draft.program, None, seen.batch, self._settings, silent)
            found.verdict, found.alignment = tested.verdict, alignment(tested.findings)
            self._clear |= {draft} if _is_clear(tested) else set()
            self._times.append(time.monotonic() - began)
            self._progress("Ranking by alignment", len(new), len(new))


def _is_clear(tested: Analysis) -> bool:
    """A shortcut of the model's own program can pass narrowly, and then fail on other inputs."""
    scores = [x.score.score for x in tested.findings.values() if x.credited and x.score]
    kept = tested.others.ablated.agreement if tested.others else 1
    is_complete = kept >= (1 + AGREES) / 2 * tested.behaviour.agreement
    is_faithful = min(scores, default=1) >= (1 + PASSES) / 2
    return tested.verdict == "implements" and is_complete and is_faithful
