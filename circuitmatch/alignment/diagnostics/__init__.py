"""Evidence that is shown beside the verdict. No verdict rests on it."""

from collections.abc import Mapping

from circuitmatch.alignment.diagnostics import counterexamples, das, paths, writing
from circuitmatch.alignment.diagnostics.attention import compare_patterns
from circuitmatch.alignment.diagnostics.examples import worked
from circuitmatch.alignment.diagnostics.scores import by_length, score_table, shapley
from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.inputs import Inputs, for_probes
from circuitmatch.alignment.verdict import Finding, Level
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.probes.layers import probe_all
from circuitmatch.progress import Progress, track
from circuitmatch.report.records import Report
from circuitmatch.sites import Site, site_set

__all__ = ["add", "score_table"]


def add(
    report: Report,
    selection: Experiment,
    test: Experiment,
    inputs: Inputs,
    findings: Mapping[str, Finding],
    progress: Progress,
) -> None:
    """Fill in the parts of the report that a brief analysis leaves empty."""
    model, settings, program = test.model, test.settings, test.program
    tested = {x.place: x for x in findings.values() if x.place and x.score}
    credited = [variable for variable, x in tested.items() if x.credited]
    edges = track(paths.edges(program, credited), "Tracing paths", progress)
    report.wiring = [paths.trace_edge(test, *edge, credited) for edge in edges]
    report.worked = [x for y in tested for x in worked(test, y, y in credited)]
    for variable in credited:
        heads = site_set(x.owner for x in variable.location.sites if x.owner)
        for name in (x for x in variable.steps if own_count(program.step(x))):
            report.attention += compare_patterns(test.models, test.sample, name, list(heads))
    report.by_length = by_length(test, inputs.bins, list(tested), progress)
    named = (Site.parse(y) for x in report.scores for y in x.sites)
    sites = site_set([*model.sites_of("embed", "post"), *(x for x in named if x.kind == "head")])
    (fit, held), some = for_probes(inputs), sites if model.is_large else None
    if model.is_large:
        fit, held = fit.first(test.pairs), held.first(test.pairs)
    report.probes = probe_all(*test.models, fit, held, inputs.longer, settings.seed, progress, some)
    if model.is_large:
        return
    for variable in track(credited, "Writing steps", progress):
        shares = shapley(test, variable)
        for step in (*report.steps, *report.parts):
            step.shapley = shares if step.name in variable.steps else step.shapley
        writing.add(report, selection, test, variable)
    short = [y for y, x in tested.items() if x.level in (Level.NOT_FOUND, Level.PARTIAL)]
    for variable in track(short, "Searching subspaces", progress):
        report.subspaces += das.search(selection, test, variable)
    progress("Seeking counterexamples", 0, 1)
    rng = settings.rng("counterexamples")
    report.counterexamples = counterexamples.search(model, test.sample, 2 * test.pairs, rng)
    progress("Seeking counterexamples", 1, 1)
