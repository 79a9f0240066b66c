"""The whole search, on the selection split: from a model's outputs to its likeliest programs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from circuitmatch.crasp import Program
from circuitmatch.discovery import rounds
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.ranking import RANKED, Shortlist, analysis_seconds, candidate
from circuitmatch.discovery.writing import Draft
from circuitmatch.experiment.split import Selection
from circuitmatch.progress import Progress
from circuitmatch.records.discovery import CandidateRecord


@dataclass(frozen=True)
class Chosen:
    programs: dict[Program, CandidateRecord]
    """The best first. Each has the frame's score line."""
    comments: Mapping[str, str]
    """What each step of the best is."""
    sought: float
    """The share of the scored positions that a program was sought for."""
    confidence: float
    """The median probability that the model gives its own answers."""
    out_of_time: bool
    pairs: float
    """The budget that is left allows a brief analysis of about this many pairs."""
    notes: list[str]


def choose(
    selection: Selection,
    start: Program | None,
    may_narrow: bool,
    budget: Budget,
    progress: Progress,
) -> Chosen:
    """Search for programs, or mend `start`. With `may_narrow`, they may answer only at `<sep>`."""
    seen = every = Observed(selection)
    frame, rng, notes = every.frame, selection.settings.rng("search"), list[str]()
    unnarrowed = {}
    if may_narrow and rounds.ends_with_answer(seen):
        seen, dropped = rounds.perhaps_at_sep(seen, rng, budget.share(0.2), notes)
        unnarrowed = {program: candidate(program, fit) for program, fit in dropped.items()}
    if start:
        start = replace(start, vocab=frame.vocab, scoring=frame.scoring, classes=frame.classes)
    searching, shortlist = budget.share(0.6), Shortlist(seen, progress)
    shortlist.take(rounds.waves(seen, start, rng, searching, progress), budget.share(0.75))
    # The frame always has an answer, and so stands in if nothing else does.
    best = shortlist.best() or {
        Draft(seen.frame): candidate(seen.frame, seen.fit(seen.frame, budget))
    }
    sought, programs = len(seen.cells) / len(every.cells), {}
    for draft, record in list(best.items())[: RANKED - len(unnarrowed)]:
        record.coverage *= sought
        programs[rounds.scored_like(draft.program, frame)] = record
    winner = next(iter(best))
    fixed, with_one = (analysis_seconds(seen, winner.program, pairs) for pairs in (0, 1))
    return Chosen(
        programs=programs | {x: y for x, y in unnarrowed.items() if x not in programs},
        comments=winner.comments,
        sought=sought,
        confidence=seen.confidence,
        out_of_time=not searching.left,
        pairs=(budget.left - fixed) / (with_one - fixed),
        notes=notes,
    )
