"""From an analysis to the workshop in which remedies are tried."""

from dataclasses import replace

import numpy as np

from circuitmatch.alignment.claims import read_hypothesis
from circuitmatch.data.batch import Batch
from circuitmatch.errors import InputError, ModelError
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.hypothesis import Hypothesis, Variable
from circuitmatch.experiment.longer import Longer, drawn_longer, given_longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import LONGER, LONGEST_DRAWN, RELYING, TRAINED
from circuitmatch.experiment.splits import Splits
from circuitmatch.mending.journal import Journal
from circuitmatch.mending.lessons import Source, pump_of
from circuitmatch.mending.originals import Original
from circuitmatch.mending.remedies import Workshop
from circuitmatch.mending.tracing import Tracing, traced
from circuitmatch.progress import Progress
from circuitmatch.records.hypothesis import HypothesisRecord
from circuitmatch.records.report import Report

_TIMES = 4
"""A model is mended for this many times its training length, or for its longest longer input."""
_HELD_OUT = 4
"""At most one in this many inputs of the selection split is kept to judge remedies on."""
_SAME_ANSWERS = 0.98


def longer_inputs(splits: Splits, given: Binding | None) -> tuple[Binding | None, list[str]]:
    """Return the user's longer inputs, none if a task draws them, or else some made of theirs."""
    model, trained = splits.test.model, splits.longest
    if model.cfg.n_ctx <= trained:
        raise InputError(
            f"the inputs already fill the model's context of {model.cfg.n_ctx} tokens, so there is "
            "no longer input to mend it for"
        )
    if given or splits.source == "task":
        return given, []
    rng, pump = splits.settings.rng("made longer"), pump_of(splits.test.sample)
    longest = min(_TIMES * trained, model.cfg.n_ctx, max(LONGEST_DRAWN, 2 * trained))
    rows = np.resize(rng.permutation(len(pump.batch)), 2 * LONGER.most)
    batch = pump.take(rows).grown(rng.integers(trained + 1, longest + 1, len(rows)), rng).batch
    note = (
        "No longer inputs were given, so some were made by repeating stretches of the test inputs. "
        "Give real ones with --longer."
    )
    return replace(splits.bound, batch=batch, notes=[note], name=""), [note]


def divided(splits: Splits, given: Binding | None) -> Longer:
    longer = given_longer(splits, given)[0] if given else drawn_longer(splits)
    if longer is None:
        raise InputError(
            f"there is no input of over {splits.longest} tokens that the program has an answer "
            "for; give some with --longer"
        )
    return longer


def usual_length(splits: Splits) -> int:
    """Return the longest training input, in the unit of `max_length`."""
    if splits.source == "task":
        return splits.lengths[1]
    return splits.lengths[1] - int(splits.selection.sample.batch.has_bos.all())


def workshop(
    splits: Splits,
    longer: Longer,
    given: Batch | None,
    report: Report,
    original: Original,
    max_length: int,
    journal: Journal,
    progress: Progress,
) -> Workshop:
    """`given` are the user's longer inputs, which are never trained on."""
    model, real = splits.selection.model, splits.selection.sample
    longest = max(
        int(x.batch.lengths.max()) for x in (*longer.selection.values(), *longer.test.values())
    )
    short, withheld = real, [] if given is None else [given.with_vocab(real.batch.vocab)]
    if not splits.selection.is_whole:
        size = min(len(real.answering) // _HELD_OUT + 1, TRAINED.most)
        short, real = (real.take(x) for x in np.split(real.answering, [size]))
        withheld += [short.batch, splits.test.sample.batch]
    task, context = None, model.cfg.n_ctx
    if splits.source == "task" and splits.bound.task:
        task = splits.bound.task.over(real.batch.vocab)
        task = replace(task, max_length=max_length) if task.any_length else task
        fitting = [n for n in task.lengths_in((1, max_length)) if task.tokens_at(n) <= context]
        max_length = max(fitting, default=max_length)
        tokens = task.tokens_at(max_length)
    else:
        start = splits.lengths[1] - usual_length(splits)
        max_length = min(max_length, context - start)
        tokens = max_length + start
    source = Source(real, task, splits.lengths, max_length, withheld)
    reach = min(max(_TIMES * (splits.longest - 1) + 1, longest, tokens), context)
    progress("Tracing the weights", 0, 1)
    tracing = _traced(splits, original, reach)
    progress("Tracing the weights", 1, 1)
    return Workshop(
        *(model, original, tracing, source, short, [*longer.selection.values()]),
        *(_located(report, splits), splits.longest, reach, splits.settings.seed, journal, progress),
    )


def _traced(splits: Splits, original: Original, reach: int) -> Tracing:
    model, sample = splits.selection.model, RELYING.of(splits.test.model, splits.selection.sample)
    try:
        tracing = traced(original, reach).to(model.device)
    except ModelError as error:
        raise ModelError(f"{model.name} cannot be fine-tuned in its own form: {error}") from None
    ours = Scorer(model.running(tracing.transformer(original.weights)), sample)
    if np.mean(ours.answers == Scorer(model, sample).answers) < _SAME_ANSWERS:
        raise ModelError(
            f"{model.name} no longer gives the answers that it gave when it was loaded, so one of "
            "the two has been changed; load it again"
        )
    return tracing


def _located(report: Report, splits: Splits) -> list[Variable]:
    """Return the variables that the analysis found."""
    if not isinstance(report.hypothesis, HypothesisRecord):
        return []
    hypothesis = read_hypothesis(report.hypothesis, splits.test.model, splits.selection.sample)
    assert isinstance(hypothesis, Hypothesis)
    found = {x.name for x in (*report.steps, *report.parts) if x.sites}
    return [x for x in hypothesis.variables if found.issuperset(x.steps)]
