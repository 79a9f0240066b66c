"""Programs one edit away that fit the model better. One split proposes, and the other tests."""

from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from circuitmatch.alignment.rivals import Rival
from circuitmatch.alignment.specificity import counted
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.rewrite import Variant, by_one, neighbours, shortened
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.experiment.contests import Tally
from circuitmatch.experiment.edits import with_one_edit
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import MOST_EDITED
from circuitmatch.experiment.split import Split
from circuitmatch.records.behaviour import NearMiss
from circuitmatch.records.report import Contest

KIND = "near miss"

_MOST_VARIANTS = 200
_SCREENING_SEQUENCES = 32
_ROUNDS_OF_EDITS = 24
_WANTED_CASES = 32


@dataclass(frozen=True)
class Proposal:
    variant: Variant
    tally: Tally
    """The program against the variant, on the split that proposed it."""


def propose(written: Program, split: Split) -> Proposal | None:
    """Return the program one edit away that fits the model best, if any fits better than this."""
    sample, scorer = split.sample, split.scorer
    wrong = np.unique(sample.sequence[~scorer.right])[:_SCREENING_SEQUENCES]
    if not len(wrong):
        return None
    few = Scorer(split.model, sample.take(wrong))
    best, most = None, scorer.right.sum()
    for variant in chain(
        *(islice(neighbours(written, x), _MOST_VARIANTS) for x in (by_one, shortened))
    ):
        if np.sum(_answers(variant, few.sample) == few.answers) > few.right.sum():
            other = _answers(variant, sample)
            if (hits := np.sum(other == scorer.answers)) > most:
                best, most = Proposal(variant, _tally(scorer, other)), hits
    return best


def measure(proposal: Proposal, split: Split) -> tuple[NearMiss, Tally]:
    """Set a proposal against the program, on a split that had no part in choosing it."""
    other = _answers(proposal.variant, split.sample)
    tally = _tally(split.scorer, other)
    record = NearMiss(
        line=proposal.variant.line,
        agreement=np.mean(other == split.scorer.answers),
        sequences=tally.cases,
        followed=tally.second,
        proposed_on=None if split.is_whole else (proposal.tally.second, proposal.tally.cases),
    )
    return record, tally


def on_edited_inputs(variant: Variant, split: Split, real: Tally) -> Contest:
    """Run the contest where real inputs were too few: each is edited until the two differ on it.

    An input gives one case at most, and the model plays no part in finding them. The program must
    win here if the model sided with the variant in `real`, the tally on this split: a slip would
    hardly fall on just the inputs that the other split pointed to.
    """
    sample, rng = split.sample, split.rng("near miss")
    left = sample.batch.take(np.arange(min(len(sample.batch), MOST_EDITED)))
    found = Batch.from_symbols(left.vocab, [])
    for _ in range(_ROUNDS_OF_EDITS):
        if len(found) >= _WANTED_CASES or not len(left):
            break
        changed = sample.of(with_one_edit(left, sample.batch, rng))
        own, other = split.ranges.answers(changed)[changed.answered], _answers(variant, changed)
        differing = np.unique(
            changed.sequence[(own != other) & (np.minimum(own, other) != UNDEFINED)]
        )
        found += changed.batch.take(differing)
        left = changed.batch.take(np.setdiff1d(np.arange(len(left)), differing))
    tally = Tally()
    if len(found):
        cases = sample.of(found.distinct())
        own = split.ranges.answers(cases)[cases.answered]
        given = Scorer(split.model, cases).answers
        tally = Tally.of(given, own, _answers(variant, cases), cases.sequence)
    steps = (variant.step,) if variant.step else ()
    must_win = real.second > real.first
    return counted(steps, Rival(KIND, variant.line), "edited inputs", tally, must_win)


def _tally(scorer: Scorer, other: Answers) -> Tally:
    return Tally.of(scorer.answers, scorer.sample.wanted, other, scorer.sample.sequence)


def _answers(variant: Variant, sample: Sample) -> Answers:
    readout = Readout.of(variant.program, sample.readout.width, sample.readout.mode)
    return readout.answers_at(variant.program.run(sample.batch), sample.answered)
