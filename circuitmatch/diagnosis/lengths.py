"""Accuracy by length, of a model as it is. Nothing is chosen, so all the longer inputs serve."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.criteria import CLEAR_LOSS, GENERALIZES, HOLDS
from circuitmatch.experiment.estimate import Estimate, share
from circuitmatch.experiment.longer import Longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.split import Split
from circuitmatch.models import Model
from circuitmatch.records.base import Lengths
from circuitmatch.records.diagnosis import Accuracy, Diagnosis


def by_length(test: Split, longer: Longer, agrees: bool) -> Diagnosis:
    trained = plain_accuracy(test.model, [test.sample], longer.trained, longer.is_whole)
    ranges = [plain_accuracy(test.model, longer.parts(x), x, longer.is_whole) for x in longer.test]
    found = Diagnosis(
        outcome="disagrees",
        exact_match=ranges[-1].exact_match,
        by_length=[trained, *ranges],
        holds_to=None,
        fails_at=None,
        source=longer.source,
        unit=longer.unit,
    )
    if not agrees:
        return found
    sound = [*takewhile(lambda x: not _has_lost(x, trained), ranges)]
    holding = [*takewhile(lambda x: estimate_of(x).reaches(HOLDS), sound)]
    found.holds_to = holding[-1].lengths[1] if holding else None
    if len(sound) < len(ranges):
        found.outcome, found.fails_at = "fails", ranges[len(sound)].lengths
        samples = longer.parts(ranges[-1].lengths)
        found.onset = _onset(test, samples, trained.exact_match - CLEAR_LOSS)
    elif all(estimate_of(x).reaches(GENERALIZES) for x in ranges):
        found.outcome = "generalizes"
    else:
        found.outcome = "unsure"
    return found


def _has_lost(long: Accuracy, trained: Accuracy) -> bool:
    is_clear = long.interval[1] < trained.interval[0]
    return is_clear and long.exact_match <= trained.exact_match - CLEAR_LOSS


def _onset(test: Split, samples: Sequence[Sample], mark: float) -> int | None:
    """Return the fewest tokens at which under `mark` of these inputs are right so far.

    That is where the failure sets in, if their beginnings are scored as the training inputs are.
    """
    reach, wrong_from = int(test.sample.batch.lengths.max()), []
    for sample in samples:
        place = sample.batch.place[sample.answered]
        starts = np.flatnonzero(np.diff(sample.sequence, prepend=-1))
        if np.median(place[starts]) >= reach:
            return None
        errors = np.where(Scorer(test.model, sample).right, np.inf, place + 1)
        wrong_from.append(np.minimum.reduceat(errors, starts))
    ordered = np.sort(np.concatenate(wrong_from))
    onset = ordered[min(int((1 - mark) * len(ordered)), len(ordered) - 1)]
    return int(onset) if reach < onset < np.inf else None


def plain_accuracy(
    model: Model, samples: Sequence[Sample], lengths: Lengths, is_whole: bool = False
) -> Accuracy:
    """On the whole of a language it is exact."""
    found = accuracy(samples, [Scorer(model, x).right for x in samples], lengths)
    if is_whole:
        found.interval = found.exact_match, found.exact_match
    return found


def accuracy(samples: Sequence[Sample], right: Sequence[np.ndarray], lengths: Lengths) -> Accuracy:
    exact = share(np.concatenate([x.throughout(y) for x, y in zip(samples, right, strict=True)]))
    return Accuracy(
        lengths=lengths,
        exact_match=exact.value,
        interval=exact.interval,
        agreement=np.concatenate(right).mean(),
        sequences=exact.sequences,
    )


def estimate_of(accuracy: Accuracy) -> Estimate:
    return Estimate(accuracy.exact_match, *accuracy.interval, accuracy.sequences)
