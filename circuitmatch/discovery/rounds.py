"""Rounds of search, each on the inputs that broke the one before."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from circuitmatch.alignment.settings import AGREES
from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout
from circuitmatch.discovery.observed import Clock, Fit, Observed
from circuitmatch.discovery.repair import as_features, repair
from circuitmatch.discovery.search import EFFORTS, Effort, Searcher
from circuitmatch.discovery.values import integer_programs
from circuitmatch.progress import Progress, silent, track
from circuitmatch.vocab import SEP

COVERS = 0.8
"""A program fits only if it has an answer at this share of the scored positions."""
GOOD_ENOUGH = 0.998
_WORKING_CELLS, _WORKING_TOKENS = 4_000, 16_000
_BREAKERS = 60
_INTEGER_PROGRAMS = 3
_AT_SEP = s.IsToken(s.Symbol(SEP))


def candidates(
    pool: Observed,
    start: Program | None,
    clock: Clock,
    progress: Progress,
    efforts: tuple[Effort, ...] = EFFORTS,
) -> Iterator[Program]:
    """Each round adds the inputs that broke the best program so far, and tries harder."""
    scored, tokens = np.searchsorted(pool.cells, pool.batch.starts), pool.batch.starts
    chosen = np.flatnonzero((scored < _WORKING_CELLS) & (tokens < _WORKING_TOKENS))
    best: Fit | None = None
    if start:
        progress("Mending the program", 0, 1)
        start = repair(start, pool.take(chosen), clock.share(0.5))
        progress("Mending the program", 1, 1)
        yield start
        if is_fit(best := pool.fit(start), GOOD_ENOUGH):
            return
    for n, effort in enumerate(track(efforts, "Searching", progress)):
        seen = pool.take(chosen)
        searcher = Searcher(seen, effort, as_features(start, seen) if start else [], clock)
        for program in islice(integer_programs(seen, searcher.numbers), _INTEGER_PROGRAMS):
            yield program
            best = max(filter(None, [best, pool.fit(program)]), key=lambda x: x.share)
        if best and is_fit(best, GOOD_ENOUGH):
            progress("Searching", len(efforts), len(efforts))
            return
        # Over a few symbols, a family can mimic a deeper plain program, so that is tried first.
        for as_family in searcher.styles[: 1 if n == 0 else None]:
            draft = searcher.draft(as_family, frozenset(), clock)
            yield draft.program
            fit = pool.fit(draft.program)
            best = fit if best is None or fit.share > best.share else best
            if is_fit(fit, GOOD_ENOUGH if n else 1):
                yield from (
                    x.program for x in searcher.alternatives(as_family, draft, clock.share(0.4))
                )
                progress("Searching", len(efforts), len(efforts))
                return
            if not clock.left:
                return
        assert best
        chosen = np.union1d(chosen, np.setdiff1d(best.wrong, chosen)[:_BREAKERS])


def is_fit(fit: Fit, least: float = AGREES) -> bool:
    return fit.agreement >= least and fit.coverage >= COVERS


def ends_with_answer(seen: Observed) -> bool:
    """Whether each input is scored at `<sep>` and at one last token, which nothing follows."""
    batch, cells = seen.batch, seen.cells
    if seen.readout.mode != "token" or len(cells) != 2 * len(batch) or SEP not in batch.vocab:
        return False
    return bool(
        batch.is_last[cells[1::2]].all()
        and (batch.symbols[cells[::2]] == batch.vocab.symbols[SEP]).all()
    )


def perhaps_at_sep(
    seen: Observed, clock: Clock, notes: list[str]
) -> tuple[Observed, dict[Program, Fit]]:
    """Training may never have said what to predict after the answer, so it can be erratic.

    If the search is narrowed to `<sep>`, the best program for both positions is returned too.
    """
    fits = {x: seen.fit(x) for x in candidates(seen, None, clock, silent, EFFORTS[:1])}
    best = max(fits, key=lambda x: fits[x].share)
    if is_fit(fits[best], GOOD_ENOUGH):
        notes.append(
            f'The position of the answer itself is scored too; --where "Q[{SEP}]" leaves it out.'
        )
        return seen, {}
    notes.append(
        f"The program answers only at {SEP}. No token follows the answer itself, and the best "
        "simple program that answers there too gave the model's output at "
        f"{fits[best].share:.1%} of the {len(seen.cells):,} positions searched. "
        "It is the last runner-up."
    )
    frame = replace(seen.frame, scoring=s.Scoring("token", _AT_SEP))
    return replace(seen, frame=frame), {best: fits[best]}


def scored_like(program: Program, frame: Program) -> Program:
    """With the frame's score line. If it was sought at `<sep>` alone, it answers only there."""
    if program.scoring == frame.scoring:
        return program
    every = Readout.of(program).outputs
    outputs = (replace(x, expr=s.Logic("and", (_AT_SEP, x.expr))) for x in every)
    return replace(program, outputs=tuple(outputs), scoring=frame.scoring)
