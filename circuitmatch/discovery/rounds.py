"""Rounds of search, each on the inputs that broke the one before."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout
from circuitmatch.data.vocab import SEP
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.heads import needed_heads
from circuitmatch.discovery.layers import Effort, Layers
from circuitmatch.discovery.observed import Fit, Observed
from circuitmatch.discovery.plain import MOST_LETTERS, plain_steps
from circuitmatch.discovery.repair import as_features, repair
from circuitmatch.discovery.search import Searcher
from circuitmatch.discovery.values import integer_programs
from circuitmatch.discovery.writing import Draft
from circuitmatch.experiment.criteria import AGREES, COVERS, GOOD_ENOUGH, STRAY_SEQUENCES
from circuitmatch.heads.readings import PREFIX
from circuitmatch.progress import Progress, silent, track

EFFORTS = (
    Effort(level=0.5, width=2, share=0.5),
    Effort(level=0.2, width=3, every_head=True),
    Effort(level=0.2, width=3, every_head=True, guesses=1),
    Effort(level=0.2, width=4, every_head=True, guesses=2),
)
_WORKING_TOKENS, _WORKING_ENTRIES = 16_000, 1_500_000
_BREAKERS = 60
_ALTERNATIVES = 4
_FOR_PLAIN = 0.25
_AT_SEP = s.IsToken(s.Symbol(SEP))

Wave = dict[Draft, Fit]


def waves(
    pool: Observed,
    start: Program | None,
    rng: np.random.Generator,
    budget: Budget,
    progress: Progress,
) -> Iterator[tuple[Wave, bool]]:
    """Yield each round's programs, and whether the answers are explained as well as they will be.

    A round begins only when it is asked for. It adds the inputs that broke the best program, and
    tries harder. The last looks for longer programs that go through more of the model's heads.
    """
    chosen, best = _working(pool), Fit(0, 0, np.zeros(0, int))
    if start:
        progress("Mending the program", 0, 1)
        start = repair(start, pool.take(chosen), budget.share(0.5))
        progress("Mending the program", 1, 1)
        yield {Draft(start): (best := pool.fit(start, budget))}, is_fit(best, GOOD_ENOUGH)
    first = pool.take(chosen)
    sites, few = first.split.active, needed_heads(first, budget.share(0.25))

    def searched(effort: Effort) -> Wave:
        seen = pool.take(chosen)
        read = tuple(x for x in sites if effort.every_head or x.kind == "mlp" or x in few)
        given = as_features(start, seen) if start else []
        own = budget.share(effort.share)
        layers = Layers(seen, read, few, effort, given, rng, own.share(0.6))
        found = _written(pool, seen, layers, effort, own)
        if effort == EFFORTS[0] and seen.batch.vocab.sigma.sum() <= MOST_LETTERS:
            found = _plain(pool, seen, layers, budget.share(_FOR_PLAIN)) | found
        return found

    for effort in track(EFFORTS, "Searching", progress):
        # They come first, since a search over families reads only the first inputs.
        breakers = best.wrong[-_BREAKERS:]
        chosen = np.concatenate([breakers, np.setdiff1d(chosen, breakers)])
        wave, before = searched(effort), best
        best = max(best, *wave.values(), key=lambda x: x.share)
        # What another round does not mend may be the model's own slips.
        is_stuck = best is before or len(best.wrong) <= STRAY_SEQUENCES
        is_settled = is_stuck and is_fit(best, GOOD_ENOUGH)
        yield wave, is_settled
        if is_settled and budget.left:
            yield searched(replace(effort, every_head=True, follows_heads=True, share=1)), True
        if is_settled or not budget.left:
            return


def _working(pool: Observed) -> Int[np.ndarray, "n"]:
    """Return the first inputs, as many as tables over symbols and over pairs can hold."""
    lengths = pool.batch.lengths.astype(np.int64)
    entries = np.cumsum(lengths * np.maximum(len(pool.batch.vocab), lengths // 2))
    size = np.sum((np.cumsum(lengths) < _WORKING_TOKENS) & (entries < _WORKING_ENTRIES))
    return np.arange(max(int(size), 1))


def _written(
    pool: Observed, seen: Observed, layers: Layers, effort: Effort, budget: Budget
) -> Wave:
    """Return programs over the steps that were found. Once one fits, others are sought too."""
    numbers = integer_programs(seen, layers.pool.numbers, layers.pool.leading)
    found = {x: pool.fit(x.program, budget) for x in numbers}
    if any(is_fit(x, GOOD_ENOUGH) for x in found.values()):
        return found
    searcher = Searcher(seen, layers.pool, layers.families, effort.width)

    def add(drafts: Iterator[Draft]) -> tuple[Draft, Fit]:
        forms, fit = _fitted(pool, drafts, budget)
        found.update(dict.fromkeys(forms, fit))
        return forms[0], fit

    for as_family in searcher.styles:
        first, fit = add(searcher.drafts(as_family, frozenset(), budget.share(0.5)))
        steps, spare = first.gathered, budget.share(0.1)
        if as_family and not is_fit(fit):
            # The model may follow one rule where that has an answer, and none elsewhere.
            add(searcher.drafts(as_family, frozenset(), spare, most=1))
        if is_fit(fit) and not effort.follows_heads:
            periodic = frozenset(x for x in layers.pool.tests if x.expr.has(s.Periodic))
            bans = [periodic if x in periodic else frozenset([x]) for x in reversed(steps)]
            for banned in (x for x in [*dict.fromkeys(bans)][:_ALTERNATIVES] if spare.left):
                add(searcher.drafts(as_family, banned, spare))
        if is_fit(fit, GOOD_ENOUGH) and not searcher.has_symmetry:
            break
    return found


def _plain(pool: Observed, seen: Observed, layers: Layers, budget: Budget) -> Wave:
    """Return the least nested programs over plain steps that give the model's answers."""
    windows = sorted(layers.windows, key=lambda x: (x != PREFIX, x.near, x.far or 0))
    found = Wave()
    for steps in plain_steps(seen, windows, budget):
        searcher = Searcher(seen, steps, [], EFFORTS[0].width, mends_all=False)
        forms, fit = _fitted(pool, searcher.drafts(False, frozenset(), budget.share(0.6)), budget)
        if is_fit(fit):
            found |= dict.fromkeys(forms, fit)
        if is_fit(fit, GOOD_ENOUGH) or not budget.left:
            break
    return found


def _fitted(pool: Observed, drafts: Iterator[Draft], budget: Budget) -> tuple[list[Draft], Fit]:
    """Return the forms of one program, and the fit that they share."""
    forms = list(drafts)
    return forms, pool.fit(forms[0].program, budget)


def is_fit(fit: Fit, least: float = AGREES.level) -> bool:
    return fit.agreement >= least and fit.coverage >= COVERS


def ends_with_answer(seen: Observed) -> bool:
    """Return whether each input is scored only at `<sep>` and at one last token after it."""
    batch, cells = seen.batch, seen.cells
    if seen.readout.mode != "token" or len(cells) != 2 * len(batch) or SEP not in batch.vocab:
        return False
    return bool(
        batch.is_last[cells[1::2]].all()
        and (batch.symbols[cells[::2]] == batch.vocab.symbols[SEP]).all()
    )


def perhaps_at_sep(
    seen: Observed, rng: np.random.Generator, budget: Budget, notes: list[str]
) -> tuple[Observed, dict[Program, Fit]]:
    """Narrow the search to `<sep>`, unless a simple program also gives the output after it.

    Training may never have said what to predict after the answer, so it can be erratic. If the
    search is narrowed, the best program for both positions is returned too.
    """
    fits = {x.program: y for x, y in next(waves(seen, None, rng, budget, silent))[0].items()}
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
    return seen.framed_by(frame), {best: fits[best]}


def scored_like(program: Program, frame: Program) -> Program:
    """Give it the frame's score line. If it was sought at `<sep>` alone, it answers only there."""
    if program.scoring == frame.scoring:
        return program
    every = Readout.of(program).outputs
    outputs = (replace(x, expr=s.Logic("and", (_AT_SEP, x.expr))) for x in every)
    return replace(program, outputs=tuple(outputs), scoring=frame.scoring)
