"""Filling in the parts of a report that a brief analysis leaves empty."""

import numpy as np

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.diagnostics import paths, viewing, writing
from circuitmatch.alignment.diagnostics.attention import compare_patterns
from circuitmatch.alignment.diagnostics.counterexamples import made_up
from circuitmatch.alignment.diagnostics.examples import worked
from circuitmatch.alignment.diagnostics.exhaustive import every_string
from circuitmatch.alignment.diagnostics.scores import at_lengths
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.answers import mismatches
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.longer import Longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import DIAGNOSTIC, can_survey, passes_allowed, usual_pairs
from circuitmatch.experiment.splits import Splits
from circuitmatch.probes.layers import probe_all
from circuitmatch.progress import Progress, track
from circuitmatch.records.base import Lengths
from circuitmatch.records.behaviour import Counterexamples
from circuitmatch.records.report import Report
from circuitmatch.sites import Site, site_set

_TRANSFER_RANGES = 2


def add_interventions(report: Report, analysis: Analysis, progress: Progress) -> None:
    """Add the paths, the worked examples, the attention, and writing."""
    tested, credited, test = _tested(analysis), analysis.credited, analysis.test
    if test.pairs > usual_pairs(test.model):
        test = Experiment.of_usual_size(test.split, lambda x: map(x.data, tested))
    edges = track(paths.edges(test.program, credited), "Tracing paths", progress)
    report.wiring = [paths.trace_edge(test, *edge, credited) for edge in edges]
    report.worked = [x for variable in tested for x in worked(test, variable, variable in credited)]
    for variable in credited:
        for name in (x for x in variable.steps if own_count(test.program.step(x))):
            report.attention += compare_patterns(test.split, name, site_set(variable.heads))
    # An encoder says what whole sites hold, and learned directions are a small part of many.
    for variable in track(
        [x for x in credited if not x.location.directions], "Writing steps", progress
    ):
        writing.add(report, analysis.selection, test, variable)


def add_lengths(
    report: Report, analysis: Analysis, drawn: Longer | None, progress: Progress
) -> None:
    """Add the scores by length, and the probes with their transfer to longer inputs.

    Those are the first ranges that the task has `drawn`, or else the longest of the given inputs.
    """
    splits, model, bins = analysis.splits, analysis.test.model, _bins(analysis.splits)
    fit, held, beyond = splits.selection.sample, splits.test.sample, None
    if drawn:
        further = dict(list(drawn.test.items())[:_TRANSFER_RANGES])
        batches = [x.batch for x in further.values()]
        beyond, bins = held.of(sum(batches[1:], batches[0])), bins | further
        report.inputs.transfer_lengths = min(further)[0], max(further)[1]
    elif splits.source != "task" and len(bins) > 1:
        report.inputs.transfer_lengths = span = max(bins)
        beyond = bins[span]
        if len(shorter := _between(fit, 1, span[0] - 1).batch):
            fit, held = fit.of(shorter), _between(held, 1, span[0] - 1)
    for span in track(list(bins), "Scoring by length", progress):
        again = _tested(analysis)
        # Where passes are dear, steps are scored again only at the greatest lengths.
        if span != max(bins) and passes_allowed(DIAGNOSTIC, model, bins[span]) < len(bins) * len(
            again
        ):
            again = []
        report.by_length.append(at_lengths(analysis.test.split.on(bins[span]), span, again))
    sites = None
    if not can_survey(model):
        named = (Site.parse(name) for x in report.scores for name in x.sites)
        sites = site_set(
            [*model.sites_of("embed", "post"), *(x for x in named if x.kind == "head")]
        )
        fit, held = fit.first(usual_pairs(model)), held.first(usual_pairs(model))
    seed = splits.settings.seed
    report.probes = probe_all(model, splits.test.control, fit, held, beyond, seed, progress, sites)


def add_examples(report: Report, analysis: Analysis, longer: Longer | None) -> None:
    """Add the inputs that the page's viewer shows."""
    shares = {x: {site: y.value for site, y in own.items()} for x, own in analysis.shares.items()}
    report.examples, report.readings = viewing.examples(analysis.splits, longer, shares)


def counterexamples(splits: Splits, longer: Longer | None, progress: Progress) -> Counterexamples:
    """Return the shortest inputs on which model and program differ: made up, given, and of all."""
    test, found = splits.test, Counterexamples(tried=0, failing=0, shortest=[])
    progress("Seeking counterexamples", 0, 1)
    if can_survey(test.model):
        found = made_up(test, 2 * min(test.settings.pairs, usual_pairs(test.model)))
    progress("Seeking counterexamples", 1, 1)
    samples = [test.sample]
    if longer:
        samples += [x for span in longer.test for x in longer.parts(span)]
    found.given = next(filter(None, (mismatches(Scorer(test.model, x)) for x in samples)), [])
    progress("Checking every string", 0, 1)
    found.exhaustive = every_string(test, splits.bound.task if splits.source == "task" else None)
    progress("Checking every string", 1, 1)
    return found


def _tested(analysis: Analysis) -> list[Variable]:
    return [*dict.fromkeys(x.place for x in analysis.findings.values() if x.place and x.score)]


def _bins(splits: Splits) -> dict[Lengths, Sample]:
    """Return the test split in two halves of a task's lengths, or else in quarters of its own."""
    sample, task = splits.test.sample, splits.bound.task
    if splits.source == "task" and task:
        (low, high), tokens_at = splits.lengths, task.over(sample.batch.vocab).tokens_at
        middle = (low + high) // 2
        bins = {
            (low, middle): _between(sample, 1, tokens_at(middle)),
            (middle + 1, high): _between(sample, tokens_at(middle) + 1, tokens_at(high)),
        }
    else:
        lengths = sample.batch.lengths
        cuts = np.unique(np.quantile(lengths, [0.25, 0.5, 0.75, 1], method="lower")).tolist()
        starts = [int(lengths.min()), *(cut + 1 for cut in cuts[:-1])]
        bins = {span: _between(sample, *span) for span in zip(starts, cuts, strict=True)}
    return {span: x for span, x in bins.items() if len(x.batch) and len(x.answered)}


def _between(sample: Sample, shortest: int, longest: int) -> Sample:
    lengths = sample.batch.lengths
    return sample.take(np.flatnonzero((lengths >= shortest) & (lengths <= longest)))
