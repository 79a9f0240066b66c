"""The diagnosis: accuracy by length, and what the selection split blames, on the test split."""

from collections.abc import Mapping, Sequence

from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis import positions
from circuitmatch.diagnosis.blame import Stage, accuse, unrepaired_before
from circuitmatch.diagnosis.causes import suspects
from circuitmatch.diagnosis.lengths import accuracy, by_length
from circuitmatch.diagnosis.repair import Repairer, Repairs
from circuitmatch.diagnosis.suspects import Suspect
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.criteria import ACCOUNTS_FOR
from circuitmatch.experiment.hypothesis import Steps
from circuitmatch.experiment.longer import Longer
from circuitmatch.experiment.split import Split
from circuitmatch.experiment.splits import Splits
from circuitmatch.records.base import Lengths
from circuitmatch.records.diagnosis import FACTORS, Blame, Cause, Diagnosis, RepairRecord
from circuitmatch.sites import Sites, names, site_set


def diagnose(
    splits: Splits, longer: Longer, repairer: Repairer, heads: Sites, unplaced: Steps, agrees: bool
) -> tuple[Diagnosis, Repairs]:
    """Return the diagnosis, and the repair that it chose for each location.

    `heads` may hold the program's counts, and the `unplaced` steps have no location. `agrees` says
    whether the model gives the program's answers at the training lengths.
    """
    found = by_length(splits.test, longer, agrees)
    if found.fails_at is None:
        return found, ()
    failing = [x for x in longer.test if x >= found.fails_at]
    lengths, reach = (failing[0][0], failing[-1][1]), splits.longest
    selection, test = (
        Half(repairer, split, _pooled(split, [ranges[x] for x in failing]), reach, longer.is_whole)
        for split, ranges in ((splits.selection, longer.selection), (splits.test, longer.test))
    )
    shortened = positions.shortened(selection)
    stages = accuse(selection, shortened.nearer if shortened else None)
    suspected = suspects(selection, stages, heads, shortened)
    # All is chosen by now. Whatever the test split shows of it is reported.
    found.repairs = [_alone(test, x, lengths) for x in stages]
    every = {longer.trained: test.short.sample} | longer.test
    blamed = [_blame(test, stages, x, lengths, every, unplaced) for x in stages if x.is_blamed]
    found.blamed = sorted(blamed, key=lambda x: (not x.confirmed, -(x.share or 0)))
    causes = [_cause(test, x) for x in suspected]
    found.causes = sorted(causes, key=lambda x: (not x.confirmed, not x.factor, -(x.share or 0)))
    before = {name for x in blamed for name in x.unrepaired}
    found.unplaced = [x for x in unplaced if x in before or not blamed]
    found.split = "sequences" if all(len(longer.parts(x)) > 1 for x in failing) else "none"
    return found, tuple(x.repair for x in stages if x.is_made)


def _pooled(split: Split, ranges: Sequence[Sample]) -> Sample:
    batch = sum((x.batch for x in ranges[1:]), ranges[0].batch)
    return ranges[0].of(batch.take(split.rng("failing").permutation(len(batch))))


def _record(test: Half, repairs: Repairs, lengths: Lengths) -> RepairRecord:
    long = test.long
    scrambled = test.repairer.patch(long.scorer, repairs, scramble=test.split.rng("scrambling"))
    return RepairRecord(
        **dict(accuracy([long.sample], [long.right(repairs)], lengths)),
        steps=[name for x in repairs for name in x.variable.steps],
        sites=names(site_set(site for x in repairs for site in x.sites)),
        kinds=[x.kind for x in repairs],
        before=long.exact().mean(),
        control=long.exact_under(scrambled).mean(),
        in_training=test.short.exact(repairs).mean(),
    )


def _alone(test: Half, stage: Stage, lengths: Lengths) -> RepairRecord:
    """Return the record of a stage's repair by itself, with its share after the earlier ones."""
    record = _record(test, (stage.repair,), lengths)
    record.step, record.steps = stage.step, [*stage.steps]
    if stage.is_made:
        share = test.gain(stage.repairs, stage.earlier)
        record.share, record.share_interval = share.value, share.interval
    return record


def _blame(
    test: Half,
    stages: Sequence[Stage],
    stage: Stage,
    lengths: Lengths,
    ranges: Mapping[Lengths, Sample],
    unplaced: Steps,
) -> Blame:
    record, share = _record(test, stage.repairs, lengths), test.gain(stage.repairs, stage.earlier)
    unrepaired = unrepaired_before(test, stages, stage.step, unplaced)
    return Blame(
        step=stage.step,
        sites=names(stage.sites),
        repaired=record.exact_match,
        share=share.value,
        share_interval=share.interval,
        tested_with=[x for x in stage.steps if x != stage.step],
        together_with=[x.step for x in stages if x.repair in stage.earlier],
        unrepaired=unrepaired,
        repair=record,
        by_length=[
            accuracy([x], [Trials(test.repairer, x).right(stage.repairs)], span)
            for span, x in ranges.items()
        ],
        confirmed=share.low > ACCOUNTS_FOR.floor and not unrepaired,
    )


def _cause(test: Half, suspect: Suspect) -> Cause:
    evidence = suspect.measure(test)
    return Cause(
        kind=suspect.kind,
        factor=FACTORS.get(suspect.kind),
        step=suspect.step,
        sites=names(suspect.sites),
        share=evidence.share.value,
        share_interval=evidence.share.interval,
        evidence=evidence.text,
        figures=evidence.figures,
        confirmed=evidence.is_clear,
    )
