"""Does the model give the program's answers: as it is, at other position ids, without heads?"""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from circuitmatch.alignment.records import Agreement, Behaviour, Mismatch, OtherHeads
from circuitmatch.alignment.settings import AGREES, MIN_CASES, RARE_ANSWER
from circuitmatch.alignment.statistics import Mask, interval, wilson
from circuitmatch.batch import Batch
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.models import Model
from circuitmatch.patching.ablation import mean_ablations
from circuitmatch.probes.sample import Sample
from circuitmatch.sites import Site, names

SHOWN_MISMATCHES = 5


def agreement(model: Model, sample: Sample, seed: int) -> Agreement:
    return _summarise(model_answers(model, sample) == sample.answers[sample.answered], sample, seed)


def model_answers(model: Model, sample: Sample) -> Answers:
    """At the cells where the program has an answer."""
    return sample.readout.answers(_outputs(model, sample))


def behaviour(model: Model, control: Model, sample: Sample, seed: int) -> tuple[Behaviour, Answers]:
    """Also returns the model's answers."""
    outputs = _outputs(model, sample)
    given, wanted = sample.readout.answers(outputs), sample.answers[sample.answered]
    right = given == wanted
    failure = None
    for who, answers, matrix in (
        ("program", wanted, _predicted(sample)),
        ("model", given, outputs),
    ):
        if (row := _failing_answer(answers, right)) is not None:
            same = answers == answers[row]
            failure = failure or (
                f"where the {who} answers {sample.readout.describe(matrix, row)}, they agree at "
                f"{right[same].sum():,} of {same.sum():,} positions"
            )
    found = Behaviour(
        **dict(_summarise(right, sample, seed)),
        control=agreement(control, sample, seed).agreement,
        constant=np.unique(wanted, return_counts=True)[1].max() / len(wanted),
        left_out=int(sample.is_scored.sum()) - len(wanted),
        rare_failure=failure,
        mismatches=mismatches(model, sample, outputs),
    )
    return found, given


def mismatches(model: Model, sample: Sample, outputs: csr_array | None = None) -> list[Mismatch]:
    """The shortest prefixes after which model and program differ."""
    outputs = _outputs(model, sample) if outputs is None else outputs
    batch, cells, predicted = sample.batch, sample.answered, _predicted(sample)
    wrong = np.flatnonzero(sample.readout.answers(outputs) != sample.answers[cells])
    found: dict[str, Mismatch] = {}
    for row in wrong[np.argsort(batch.place[cells[wrong]], kind="stable")]:
        prefix = " ".join(batch.tokens(batch.sequence[cells[row]])[: batch.place[cells[row]] + 1])
        program, answer = (sample.readout.describe(x, row) for x in (predicted, outputs))
        found[prefix] = Mismatch(input=prefix, program=program, model=answer)
        if len(found) == SHOWN_MISMATCHES:
            break
    return list(found.values())


def _predicted(sample: Sample) -> csr_array:
    return sample.predictions[np.flatnonzero(sample.answers[sample.is_scored] != UNDEFINED)]


def offset_agreement(model: Model, sample: Sample, rng: np.random.Generator) -> float:
    """The share of the model's answers that stay when its position ids start somewhere else."""
    moved = sample.batch.with_offsets(rng.integers(model.cfg.n_ctx - sample.batch.lengths + 1))
    before, after = (sample.readout.answers(_outputs(model, sample, x)) for x in (None, moved))
    return float(np.mean(before == after))


def other_heads(
    model: Model, credited: set[Site], fit: Sample, test: Sample, seed: int
) -> OtherHeads:
    """MLPs are left alone: they see one position, so they can re-encode but not count."""
    heads = model.sites_of("head")
    others = [head for head in heads if head not in credited]
    edits = mean_ablations(model, heads, fit.batch, test.batch)

    def without(*sets: Iterable[Site]) -> list[Mask]:
        patches = [{site: edits[site] for site in sites} for sites in sets]
        found = model.outputs(test.readout, test.batch, test.answers != UNDEFINED, patches)
        return [test.readout.answers(x) == test.answers[test.answered] for x in found]

    intact, ablated, control = without([], others, sorted(credited))
    needed = bool(ablated.mean() < AGREES * intact.mean())
    alone = without(*([x] for x in others)) if needed and not model.is_large else []
    return OtherHeads(
        heads=names(others),
        needed=needed,
        ablated=_summarise(ablated, test, seed),
        control=control.mean(),
        alone={str(head): right.mean() for head, right in zip(others, alone, strict=False)},
    )


def _outputs(model: Model, sample: Sample, batch: Batch | None = None) -> csr_array:
    """What the model predicts at the cells where the program has an answer."""
    return model.outputs(sample.readout, batch or sample.batch, sample.answers != UNDEFINED)[0]


def _summarise(right: Mask, sample: Sample, seed: int) -> Agreement:
    sequence = sample.batch.sequence[sample.answered]
    return Agreement(
        agreement=right.mean(),
        interval=interval(right, [np.ones_like(right)], sequence, sequence, seed),
        positions=len(right),
        sequences=len(np.unique(sequence)),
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
