"""The diagnosis: accuracy by length, and what the selection split blames, on the test split."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.blame import Accusation, accuse
from circuitmatch.diagnosis.causes import suspects
from circuitmatch.diagnosis.repair import Repairer, Repairs
from circuitmatch.diagnosis.suspects import Suspect
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.criteria import ENOUGH, GENERALIZES, HOLDS, LONGEST_SHARE
from circuitmatch.experiment.estimate import Estimate, share
from circuitmatch.experiment.longer import Longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.splits import Splits
from circuitmatch.models import Model
from circuitmatch.records.base import Lengths
from circuitmatch.records.diagnosis import Accuracy, Blame, Cause, Diagnosis, RepairRecord
from circuitmatch.sites import Sites, names, site_set


def diagnose(
    splits: Splits, longer: Longer, repairer: Repairer, heads: Sites, agrees: bool
) -> tuple[Diagnosis, Repairs]:
    """Return the diagnosis, and the repairs of the steps that it blames.

    `heads` may hold the program's counts. `agrees` says whether the model gives the program's
    answers at the training lengths.
    """
    test = Half(repairer, splits.test, longer.test)
    found = _by_length(test, longer, agrees)
    if found.outcome != "fails":
        return found, ()
    selection = Half(repairer, splits.selection, longer.selection)
    accusation = accuse(selection)
    samples = splits.selection.sample, splits.test.sample
    reach = 1 + max(int(x.batch.place[x.live].max()) for x in samples)
    suspected = suspects(selection, accusation, heads, reach)
    # All is chosen by now. Whatever the test split shows of it is reported.
    found.repairs = [_repair_record(test, accusation.lengths, (x,)) for x in accusation.best]
    found.blamed = _blames(test, accusation, longer.trained)
    found.causes = [_cause(test, x) for x in suspected]
    found.split = "sequences" if len(longer.parts(accusation.lengths)) > 1 else "none"
    return found, accusation.blamed


def _by_length(test: Half, longer: Longer, agrees: bool) -> Diagnosis:
    """Measure the model as it is. Nothing has been chosen, so all the longer inputs serve."""
    model = test.split.model
    ranges = [_plain_accuracy(model, longer.parts(x), x) for x in longer.test]
    mark = min(GENERALIZES.level, test.trained.low)
    failing = [x.lengths for x in ranges if x.interval[1] < mark]
    holding = [*takewhile(lambda x: _estimate(x).reaches(HOLDS), ranges)]
    found = Diagnosis(
        outcome="fails" if failing else "unsure",
        exact_match=ranges[-1].exact_match,
        by_length=[_accuracy([test.short.sample], [test.short.right()], longer.trained), *ranges],
        holds_to=holding[-1].lengths[1] if holding else None,
        fails_at=failing[0] if failing else None,
        source=longer.source,
        unit=longer.unit,
    )
    if not agrees:
        found.outcome, found.holds_to, found.fails_at = "disagrees", None, None
    elif all(_estimate(x).reaches(GENERALIZES) for x in ranges):
        longest = _longest(model, longer.parts(ranges[-1].lengths))
        found.outcome = "generalizes"
        found.longest = longest if _estimate(longest).misses(GENERALIZES) else None
    return found


def _longest(model: Model, samples: list[Sample]) -> Accuracy:
    lengths = np.concatenate([x.batch.lengths[x.answering] for x in samples])
    least = int(lengths[lengths >= np.quantile(lengths, 1 - LONGEST_SHARE)].min())
    chosen = [(x, x.answering[x.batch.lengths[x.answering] >= least]) for x in samples]
    parts = [sample.take(rows) for sample, rows in chosen if len(rows)]
    return _plain_accuracy(model, parts, (least, int(lengths.max())))


def _repair_record(test: Half, lengths: Lengths, repairs: Repairs) -> RepairRecord:
    trials = test.ranges[lengths]
    scrambled = test.repairer.patch(trials.scorer, repairs, scramble=test.split.rng("scrambling"))
    return RepairRecord(
        **dict(_repaired_accuracy(trials, repairs, lengths)),
        steps=[name for x in repairs for name in x.variable.steps],
        sites=names(site_set(site for x in repairs for site in x.sites)),
        kinds=[x.kind for x in repairs],
        before=trials.exact().mean(),
        control=trials.exact_under(scrambled).mean(),
        in_training=test.short.exact(repairs).mean(),
    )


def _blames(test: Half, accusation: Accusation, trained: Lengths) -> list[Blame]:
    lengths, repairs = accusation.lengths, accusation.blamed
    if not repairs:
        return []
    record = _repair_record(test, lengths, repairs)
    every = {trained: test.short} | test.ranges
    by_length = [_repaired_accuracy(x, repairs, span) for span, x in every.items()]
    won_back = test.won_back(lengths, test.ranges[lengths].exact(repairs))
    steps = [test.repairer.step(x) for x in repairs]
    return [
        Blame(
            step=name,
            sites=names(repair.sites),
            repaired=record.exact_match,
            tested_with=[x for x in repair.variable.steps if x != name],
            together_with=[x for x in steps if x != name],
            repair=record,
            by_length=by_length,
            confirmed=won_back.low > ENOUGH.floor,
        )
        for repair, name in zip(repairs, steps, strict=True)
    ]


def _cause(test: Half, suspect: Suspect) -> Cause:
    evidence = suspect.measure(test)
    return Cause(
        kind=suspect.kind,
        step=suspect.step,
        sites=names(suspect.sites),
        evidence=evidence.text,
        figures=evidence.figures,
        confirmed=evidence.is_clear,
    )


def _plain_accuracy(model: Model, samples: list[Sample], lengths: Lengths) -> Accuracy:
    return _accuracy(samples, [Scorer(model, x).right for x in samples], lengths)


def _repaired_accuracy(trials: Trials, repairs: Repairs, lengths: Lengths) -> Accuracy:
    return _accuracy([trials.sample], [trials.right(repairs)], lengths)


def _accuracy(samples: Sequence[Sample], right: Sequence[np.ndarray], lengths: Lengths) -> Accuracy:
    exact = share(np.concatenate([x.throughout(y) for x, y in zip(samples, right, strict=True)]))
    return Accuracy(
        lengths=lengths,
        exact_match=exact.value,
        interval=exact.interval,
        agreement=np.concatenate(right).mean(),
        sequences=exact.sequences,
    )


def _estimate(accuracy: Accuracy) -> Estimate:
    return Estimate(accuracy.exact_match, *accuracy.interval, accuracy.sequences)
