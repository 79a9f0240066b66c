"""Ranking the programs that were found, by how well the model runs them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.verdict import alignment
from circuitmatch.crasp import Program
from circuitmatch.discovery.budget import SECONDS, Budget
from circuitmatch.discovery.observed import Fit, Observed
from circuitmatch.discovery.rounds import Wave, is_fit
from circuitmatch.discovery.writing import Draft
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.criteria import (
    AS_ALIGNED,
    AS_EXACT,
    CLEAR_PASS,
    CLEARLY_COMPLETE,
    FAR_BEHIND,
    GOOD_ENOUGH,
    LEAST_COVERAGE,
    STRAY_SEQUENCES,
)
from circuitmatch.experiment.sizes import multiplications
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.progress import Progress, silent
from circuitmatch.records.base import ORDER
from circuitmatch.records.discovery import CandidateRecord

RANKED = 4
_A_WAVE = 3
_SEQUENCES = 384
_PAIRS, _PAIRS_IF_SPARSE = 96, 256
"""Of a brief analysis. With a few scored positions an input, it takes more to test a step."""
_PASSES_A_STEP = 12


def candidate(program: Program, fit: Fit) -> CandidateRecord:
    return CandidateRecord(
        program=str(program), agreement=fit.agreement, coverage=fit.coverage, size=program.size
    )


def analysis_work(seen: Observed, program: Program, pairs: int) -> tuple[int, float]:
    """Return about the steps and the multiplications that a brief analysis takes."""
    steps = len(program.steps)
    each = multiplications(seen.model, seen.batch.lengths).mean()
    return steps, _PASSES_A_STEP * (steps + 1) * pairs * float(each)


def analysis_seconds(seen: Observed, program: Program, pairs: int) -> float:
    steps, products = analysis_work(seen, program, pairs)
    return steps * SECONDS["step"] + products * SECONDS["multiplication"]


class Shortlist:
    """The programs so far. They are analysed on two halves of the selection split."""

    def __init__(self, seen: Observed, progress: Progress) -> None:
        self._seen, self._progress = seen, progress
        pairs = _PAIRS if len(seen.cells) > 4 * len(seen.batch) else _PAIRS_IF_SPARSE
        settings = replace(seen.split.settings, pairs=pairs, sequences=_SEQUENCES, lengths=None)
        self._splits = split_inputs(Binding(seen.model, seen.frame, None, seen.batch), settings)
        self._fits, self._found, self._clear = Wave(), dict[Draft, CandidateRecord](), set[Draft]()

    def take(self, waves: Iterable[tuple[Wave, bool]], budget: Budget) -> None:
        """Take in rounds, until the model clearly implements one of the programs that fit best."""
        waiting = set[Draft]()
        for wave, is_settled in waves:
            # A program with next to no answers could not even be analysed as the nearest miss.
            wave = {x: fit for x, fit in wave.items() if fit.coverage >= LEAST_COVERAGE}
            self._fits |= wave
            if not self._fits:
                continue
            self._found = {x: candidate(x.program, y) for x, y in wave.items()} | self._found
            waiting.update(wave)
            if is_settled:
                best = [*filter(self._is_best, self._close())]
                self._analyse([x for x in best if x in waiting] or best, budget)
                waiting.clear()
                if self._clear:
                    return
        self._analyse(self._close(), budget)

    def best(self) -> dict[Draft, CandidateRecord]:
        """Return those that fit as well as any by verdict, alignment and size, and then others."""
        if not self._fits:
            return {}
        fits, found, close = self._fits, self._found, self._close()
        rest = sorted(
            fits.keys() - close, key=lambda x: (-fits[x].worth, -fits[x].share, self._size(x))
        )

        def standing(x: CandidateRecord) -> int:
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
                int((best - (x.alignment or 0)) / AS_ALIGNED),
            )

        order = sorted(close, key=key) + rest
        order = [x for x in order if fits[x].share >= fits[order[0]].share - FAR_BEHIND]
        # A program's two forms are one algorithm.
        first = {x.origin: x for x in reversed(order)}
        return {x: found[x] for x in [x for x in order if first[x.origin] is x][:RANKED]}

    def _size(self, draft: Draft) -> tuple[int, bool, str]:
        """Return the key that sorts by size. Naming a step makes no program larger."""
        return draft.origin.size, draft.is_terse, str(draft.program)

    def _is_best(self, draft: Draft, slack: float = 0) -> bool:
        """Return whether it fits about as well as any."""
        fit, best = self._fits[draft], max(self._fits.values(), key=lambda x: x.share)
        if len(np.setdiff1d(fit.wrong, best.wrong)) <= STRAY_SEQUENCES and is_fit(fit, GOOD_ENOUGH):
            return True
        return 1 - fit.share <= AS_EXACT * (1 - best.share) + slack

    def _close(self) -> list[Draft]:
        """Return those that fit about as well as any: the best fits, and then the smallest."""
        close = (
            x for x, y in self._fits.items() if is_fit(y) and self._is_best(x, 1 - GOOD_ENOUGH)
        )
        return sorted(close, key=lambda x: (not self._is_best(x), *self._size(x)))

    def _analyse(self, drafts: list[Draft], budget: Budget) -> None:
        """Analyse them in turn, until the model implements one."""
        new, pairs = (
            [x for x in drafts if not self._found[x].verdict][:_A_WAVE],
            self._splits.settings.pairs,
        )
        for done, draft in enumerate(new):
            is_settled = any(self._found[x].verdict == "implements" for x in drafts)
            if is_settled or budget.left < analysis_seconds(self._seen, draft.program, pairs):
                break
            self._progress("Ranking by alignment", done, len(new))
            tested, found = (
                Analysis(self._splits.for_program(draft.program), silent),
                self._found[draft],
            )
            found.verdict, found.alignment = tested.verdict, alignment(tested.findings)
            if _is_clear(tested):
                self._clear.add(draft)
            steps, products = analysis_work(self._seen, draft.program, pairs)
            budget.spend("step", steps)
            budget.spend("multiplication", products)
            # What could not be foreseen must not be taken from the winner's own analysis.
            budget.spend("round", min(tested.rounds, budget.left / SECONDS["round"]))
            self._progress("Ranking by alignment", len(new), len(new))


def _is_clear(tested: Analysis) -> bool:
    """Return whether it passes with room to spare, so that it should pass on other inputs."""
    scores = [x.score.score for x in tested.findings.values() if x.credited and x.score]
    kept = tested.others.ablated.agreement if tested.others else 1
    is_complete = kept >= CLEARLY_COMPLETE * tested.behaviour.agreement
    is_faithful = min(scores, default=1) >= CLEAR_PASS
    return tested.verdict == "implements" and is_complete and is_faithful
