"""Where model and program differ: on which answers, and after which inputs."""

from dataclasses import dataclass

import numpy as np

from circuitmatch.crasp.readout import Answers
from circuitmatch.experiment.criteria import FEWEST_SEQUENCES, ON_EACH_ANSWER
from circuitmatch.experiment.estimate import Estimate, Flags, Units, share
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.records.behaviour import Agreement, Mismatch

SHOWN_MISMATCHES = 5


@dataclass(frozen=True)
class WeakAnswer:
    row: int
    """A case that has this answer."""
    estimate: Estimate
    """How often it is right, with each sequence that has it counted once."""


def agreement_record(right: Flags, units: Units) -> Agreement:
    estimate = share(right, units)
    return Agreement(
        agreement=estimate.value,
        interval=estimate.interval,
        positions=len(right),
        sequences=estimate.sequences,
        exact_match=1 - len(np.unique(units[~right])) / estimate.sequences,
    )


def weakest_answer(answers: Answers, right: Flags, units: Units) -> WeakAnswer | None:
    """Return the answer that is most clearly under `ON_EACH_ANSWER`, if any is measured under it.

    Its interval allows for its being the lowest of all the answers.
    """
    kinds, found = len(np.unique(answers)), []
    for answer in np.unique(answers[~right]):
        rows = np.flatnonzero(answers == answer)
        weights = 1 / np.bincount(units[rows])[units[rows]]
        estimate = share(right[rows] * weights, units[rows], weights, among=kinds)
        if estimate.sequences >= FEWEST_SEQUENCES and estimate.value < ON_EACH_ANSWER.level:
            found.append(WeakAnswer(int(rows[0]), estimate))
    return min(found, key=lambda x: x.estimate.high, default=None)


def mismatches(scorer: Scorer) -> list[Mismatch]:
    """Return the shortest prefixes after which model and program differ."""
    sample, wrong = scorer.sample, np.flatnonzero(~scorer.right)
    places, found = sample.batch.place[sample.answered], dict[str, Mismatch]()
    for row in wrong[np.argsort(places[wrong], kind="stable")]:
        prefix = " ".join(sample.batch.tokens(sample.sequence[row])[: places[row] + 1])
        found[prefix] = Mismatch(
            input=prefix,
            program=sample.readout.describe(sample.answered_predictions, row),
            model=sample.readout.describe(scorer.predictions, row),
        )
        if len(found) == SHOWN_MISMATCHES:
            break
    return list(found.values())
