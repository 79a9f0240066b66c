"""The test of behaviour: does the model give the program's answers?"""

import numpy as np

from circuitmatch.experiment.answers import agreement_record, mismatches, weakest_answer
from circuitmatch.experiment.criteria import ON_EACH_ANSWER
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import usual_pairs
from circuitmatch.experiment.split import Split
from circuitmatch.records.behaviour import Behaviour


def behaviour(test: Split) -> Behaviour:
    sample, scorer = test.sample, test.scorer
    return Behaviour(
        **dict(agreement_record(scorer.right, sample.sequence)),
        control=Scorer(test.control, sample.first(usual_pairs(test.model))).right.mean(),
        constant=np.unique(sample.wanted, return_counts=True)[1].max() / len(sample.wanted),
        left_out=int(sample.is_scored.sum()) - len(sample.wanted),
        rare_failure=_rare_failure(scorer),
        mismatches=mismatches(scorer),
    )


def _rare_failure(scorer: Scorer) -> str | None:
    """Describe an answer, of the program or of the model, on which the two clearly disagree."""
    sample = scorer.sample
    sides = [
        ("program", sample.wanted, sample.answered_predictions),
        ("model", scorer.answers, scorer.predictions),
    ]
    for who, answers, predictions in sides:
        weak = weakest_answer(answers, scorer.right, sample.sequence)
        if weak and weak.estimate.misses(ON_EACH_ANSWER):
            return (
                f"where the {who} answers {sample.readout.describe(predictions, weak.row)}, they "
                f"agree {weak.estimate.value:.0%} of the time in {weak.estimate.sequences:,} "
                "sequences"
            )
    return None
