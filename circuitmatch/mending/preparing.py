"""From an analysis to the workshop in which remedies are tried."""

from dataclasses import replace
from functools import partial

import numpy as np

from circuitmatch.alignment.claims import read_hypothesis
from circuitmatch.crasp.sample import Sample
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
from circuitmatch.sites import Site

_TIMES = 4
"""A model is mended for this many times its training length, or for its longest longer input."""
_HELD_OUT = 4
"""At most one in this many inputs of the selection split is kept to judge remedies on."""
_SAME_ANSWERS = 0.98


def check_context(splits: Splits) -> None:
    if (context := splits.test.model.cfg.n_ctx) <= splits.longest:
        raise InputError(
            f"the inputs already fill the model's context of {context} tokens, so there is no "
            "longer input to mend it for"
        )


def made_longer(splits: Splits) -> Binding:
    """Return longer inputs for a user who has given none, and no task that would draw them."""
    model, trained = splits.test.model, splits.longest
    rng, pump = splits.settings.rng("made longer"), pump_of(splits.test.sample)
    longest = min(_TIMES * trained, model.cfg.n_ctx, max(LONGEST_DRAWN, 2 * trained))
    # Two that grew from one input are alike, and must not lie in different halves.
    size = 2 * LONGER.most if splits.test.is_whole else min(len(pump.batch), 2 * LONGER.most)
    rows = np.resize(rng.permutation(len(pump.batch)), size)
    batch = pump.take(rows).grown(rng.integers(trained + 1, longest + 1, len(rows)), rng).batch
    note = (
        "None were given, so some were made by repeating stretches of the test inputs. "
        "Give real ones with --longer."
    )
    return replace(splits.bound, batch=batch, notes=[note], name="")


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


def material(
    splits: Splits, longer: Longer, given: Binding | None, max_length: int
) -> tuple[Source, Sample]:
    """Return what draws the inputs to train on, and the short inputs that judge a remedy.

    Nothing that is measured on is drawn, unless a language is so small that nothing else is left.
    """
    real, context = splits.selection.sample, splits.test.model.cfg.n_ctx
    short, withheld = real, list[Batch]()
    if given and given.batch:
        withheld.append(given.batch.with_vocab(real.batch.vocab))
    if not longer.is_whole:
        withheld += [x.batch for span in longer.test for x in longer.parts(span)]
    if not splits.selection.is_whole:
        size = min(len(real.answering) // _HELD_OUT + 1, TRAINED.most)
        short, real = (real.take(x) for x in np.split(real.answering, [size]))
        withheld += [short.batch, splits.test.sample.batch]
    if splits.source != "task" or splits.bound.task is None:
        max_length = min(max_length, context - splits.lengths[1] + usual_length(splits))
        return Source(real, None, splits.lengths, max_length, withheld), short
    task = splits.bound.task.over(real.batch.vocab)
    task = replace(task, max_length=max_length) if task.any_length else task
    fitting = [n for n in task.lengths_in((1, max_length)) if task.tokens_at(n) <= context]
    return Source(real, task, splits.lengths, max(fitting, default=max_length), withheld), short


def workshop(
    splits: Splits,
    longer: Longer,
    source: Source,
    short: Sample,
    report: Report,
    original: Original,
    journal: Journal,
    progress: Progress,
) -> Workshop:
    model = splits.selection.model
    longest = max(int(x.batch.lengths.max()) for span in longer.test for x in longer.parts(span))
    reach = min(
        max(_TIMES * (splits.longest - 1) + 1, longest, source.most_tokens), model.cfg.n_ctx
    )
    return Workshop(
        model=model,
        original=original,
        trace=partial(_traced, splits, original, reach),
        source=source,
        short=short,
        longer=[*longer.selection.values()],
        variables=_located(report, splits),
        trained=splits.longest,
        reach=reach,
        seed=splits.settings.seed,
        journal=journal,
        progress=progress,
    )


def _traced(splits: Splits, original: Original, reach: int) -> Tracing:
    model, sample = splits.selection.model, RELYING.of(splits.test.model, splits.selection.sample)
    # A table of positions is rewritten to its end. Any other context is only costly to trace.
    longest = model.cfg.n_ctx if Site("pos") in model.sites else reach
    try:
        tracing = traced(original, longest).to(model.device)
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
