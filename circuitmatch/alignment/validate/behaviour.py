"""The test of behaviour: does the model give the program's answers?"""

from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from circuitmatch.alignment.settings import RARE_ANSWER, usual_pairs
from circuitmatch.causal.metric import MIN_CASES, Mask, interval, wilson
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model
from circuitmatch.report.records import Agreement, Behaviour, Mismatch

SHOWN_MISMATCHES = 5
_MOSTLY, _LEAST_RIGHT = 0.8, 12
_OUTPUTS = WeakKeyDictionary[Sample, dict[Model, csr_array]]()


def agreement(model: Model, sample: Sample, seed: int) -> Agreement:
    return summarise(model_answers(model, sample) == sample.answers[sample.answered], sample, seed)


def model_answers(model: Model, sample: Sample) -> Answers:
    """At the cells where the program has an answer."""
    return sample.readout.answers(_outputs(model, sample))


def where_right(sample: Sample, given: Answers) -> Sample:
    """The sequences on which a model that is mostly right gives all the program's answers.

    A pretrained model never gives nearly all. If it gives few, this is the sample itself.
    """
    is_wrong = given != sample.answers[sample.answered]
    sequence = sample.batch.sequence[sample.answered]
    right = np.setdiff1d(sequence, sequence[is_wrong])
    is_narrowed = 0 < is_wrong.mean() <= 1 - _MOSTLY and len(right) >= _LEAST_RIGHT
    return sample.of(sample.batch.take(right)) if is_narrowed else sample


def behaviour(model: Model, control: Model, sample: Sample, seed: int) -> Behaviour:
    outputs = _outputs(model, sample)
    given, wanted = sample.readout.answers(outputs), sample.answers[sample.answered]
    right, failure = given == wanted, None
    for who, answers, matrix in (
        ("program", wanted, sample.answered_predictions),
        ("model", given, outputs),
    ):
        if (row := _failing_answer(answers, right)) is not None:
            same = answers == answers[row]
            failure = failure or (
                f"where the {who} answers {sample.readout.describe(matrix, row)}, they agree at "
                f"{right[same].sum():,} of {same.sum():,} positions"
            )
    return Behaviour(
        **dict(summarise(right, sample, seed)),
        control=agreement(control, sample.first(usual_pairs(model.is_large)), seed).agreement,
        constant=np.unique(wanted, return_counts=True)[1].max() / len(wanted),
        left_out=int(sample.is_scored.sum()) - len(wanted),
        rare_failure=failure,
        mismatches=mismatches(model, sample),
    )


def mismatches(model: Model, sample: Sample) -> list[Mismatch]:
    """The shortest prefixes after which model and program differ."""
    outputs = _outputs(model, sample)
    batch, cells, predicted = sample.batch, sample.answered, sample.answered_predictions
    wrong = np.flatnonzero(sample.readout.answers(outputs) != sample.answers[cells])
    found: dict[str, Mismatch] = {}
    for row in wrong[np.argsort(batch.place[cells[wrong]], kind="stable")]:
        prefix = " ".join(batch.tokens(batch.sequence[cells[row]])[: batch.place[cells[row]] + 1])
        program, answer = (sample.readout.describe(x, row) for x in (predicted, outputs))
        found[prefix] = Mismatch(input=prefix, program=program, model=answer)
        if len(found) == SHOWN_MISMATCHES:
            break
    return list(found.values())


def _outputs(model: Model, sample: Sample) -> csr_array:
    """What the model predicts at the cells where the program has an answer."""
    if model not in (known := _OUTPUTS.setdefault(sample, {})):
        (known[model],) = model.outputs(sample.readout, sample.batch, sample.answers != UNDEFINED)
    return known[model]


def summarise(right: Mask, sample: Sample, seed: int) -> Agreement:
    sequence = sample.batch.sequence[sample.answered]
    return Agreement(
        agreement=right.mean(),
        interval=interval(right, [np.ones_like(right)], sequence, sequence, seed),
        positions=len(right),
        sequences=len(np.unique(sequence)),
        exact_match=1 - len(np.unique(sequence[~right])) / len(np.unique(sequence)),
    )


def _failing_answer(answers: Answers, right: Mask) -> int | None:
    """A row with an answer on which agreement is clearly poor, if there is such an answer."""
    _, first, label, total = np.unique(
        answers, return_index=True, return_inverse=True, return_counts=True
    )
    hits = np.bincount(label[right], minlength=len(total))
    upper = {k: wilson(hits[k], total[k])[1] for k in np.flatnonzero(total >= MIN_CASES)}
    worst = min(upper, key=upper.__getitem__, default=None)
    return int(first[worst]) if worst is not None and upper[worst] < RARE_ANSWER else None
