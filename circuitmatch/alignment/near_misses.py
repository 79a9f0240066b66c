"""A program one edit from the model's can agree almost everywhere, so look where they differ."""

from itertools import chain, islice

import numpy as np

from circuitmatch.alignment.records import NearMiss
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.rewrite import by_one, neighbours, shortened
from circuitmatch.probes.sample import Sample

_MAX_VARIANTS = 200
_SCREENING_SEQUENCES = 32


def near_miss(
    program: Program, select: Sample, report: Sample, given: tuple[Answers, Answers], width: int
) -> NearMiss | None:
    """The variant that fits the model best on `select`, if any fits better, tried on `report`.

    `given` has the model's answers on each, at the cells where the program has one.
    """
    wrong = select.answered[given[0] != select.answers[select.answered]]
    sequences = np.unique(select.batch.sequence[wrong])[:_SCREENING_SEQUENCES]
    if not len(sequences):
        return None
    few = select.of(select.batch.take(sequences))
    on_few = given[0][np.isin(select.batch.sequence[select.answered], sequences)]

    def answers(variant: Program, sample: Sample) -> Answers:
        readout = Readout.of(variant, width, sample.readout.mode)
        return readout.answers_at(variant.run(sample.batch), sample.answered)

    def gain(variant: Program, sample: Sample, model: Answers) -> int:
        before = np.sum(sample.answers[sample.answered] == model)
        return int(np.sum(answers(variant, sample) == model) - before)

    variants = (islice(neighbours(program, edit), _MAX_VARIANTS) for edit in (by_one, shortened))
    hopeful = (x for x in chain(*variants) if gain(x.program, few, on_few) > 0)
    gains = [(gain(x.program, select, given[0]), x) for x in hopeful]
    best, variant = max(gains, key=lambda found: found[0], default=(0, None))
    if variant is None or best <= 0:
        return None
    other, own = answers(variant.program, report), report.answers[report.answered]
    cases = (other != own) & (other != UNDEFINED)
    lead = (other == given[1]).astype(int) - (own == given[1])
    sequence = report.batch.sequence[report.answered][cases]
    return NearMiss(
        line=variant.line,
        agreement=np.mean(other == given[1]),
        sequences=len(np.unique(sequence)),
        followed=int(np.sum(np.bincount(sequence, lead[cases]) > 0)),
    )
