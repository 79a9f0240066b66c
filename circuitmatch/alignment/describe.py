"""From findings to the records and notes that a report shows."""

from collections.abc import Mapping

from circuitmatch.alignment.behaviour import agreement
from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.findings import Finding, Level
from circuitmatch.alignment.hypotheses import restates_token
from circuitmatch.alignment.inputs import Inputs
from circuitmatch.alignment.judge import carriers, later_carriers
from circuitmatch.alignment.records import LengthRecord, Report, StepRecord
from circuitmatch.alignment.search import shapley
from circuitmatch.alignment.settings import AGREES, PASSES_LOW, Settings
from circuitmatch.alignment.verdicts import STEP_VERDICTS
from circuitmatch.alignment.writing import MODES, Writer
from circuitmatch.crasp import Program
from circuitmatch.crasp.printer import format_step
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.crasp.syntax import Step
from circuitmatch.models import Model
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, names, site_set


def describe(
    step: Step, finding: Finding, writers: Mapping[Experiment, Writer], full: bool
) -> StepRecord:
    """If `full`, with the evidence that is shown but that the step's verdict did not need."""
    record = StepRecord(
        name=step.name,
        definition=format_step(step),
        verdict=STEP_VERDICTS[finding.level],
        reason=finding.reason,
        is_evidence=finding.is_evidence,
    )
    place, score = finding.place, finding.score
    if place is None or score is None:
        return record
    experiment, sites = place.experiment, place.sites
    record.score, record.interval, record.pairs = score.score, score.interval, score.pairs
    record.control, record.chance = score.control, score.chance
    record.tested_at, record.carriers = names(sites), names(carriers(finding))
    record.tested_with = [name for name in place.steps if name != step.name]
    record.indistinguishable_from = [
        x[0]
        for x in experiment.testable
        if len(x) == 1 and x[0] != step.name and experiment.same_effect(x, (step.name,))
    ]
    record.sites = names(finding.holders or sites) if finding.level >= Level.PARTIAL else []
    record.in_subspace = bool(place.within) or finding.learned
    if not finding.credited or not full:
        return record
    if experiment.models[0].is_large:
        return record
    if len(sites) > 1:
        rng = experiment.settings.rng("shapley")
        record.shapley = shapley(place.trial.real, place.steps, sites, rng)
    # A table in keys and values is spread over positions, and an encoder sees one at a time.
    is_table = sites[0].is_read and (sites[0].kind == "kv" or len(step.indices) > 1)
    # An encoder regresses the current token out, which would leave nothing of such a step.
    if is_table or place.within or restates_token(experiment.samples[0].program, step.name):
        return record
    writer = writers[experiment]
    record.indistinguishable_from.sort(key=lambda x: -round(writer.encoder((x,), sites).fit, 2))
    written = [writer.write(step.name, place.steps, sites, mode) for mode in MODES]
    best = max((x.score for x in written if x), default=1.0)
    if finding.level == Level.IMPLEMENTED and best < PASSES_LOW:
        record.reason += (
            f" Writing it there scores only {best:.2f}: the sites decide the step, but may not "
            "hold it in a linear form."
        )
    for site in later_carriers(finding):
        if site.kind in ("q", "k", "v"):
            writer.write(step.name, place.steps, (site,), "add")
    return record


def fold_parts(
    program: Program, records: list[StepRecord]
) -> tuple[list[StepRecord], list[StepRecord]]:
    """The program's own steps, each answering for the counts inside it; and those counts."""
    own = {x.name: x for x in records if whole_of(x.name) == x.name}
    parts = [x for x in records if x.name not in own]
    for step in program.steps:
        record, inner = own[step.name], [x for x in parts if whole_of(x.name) == step.name]
        record.definition = format_step(step)
        if not inner or not record.sites:
            continue
        record.sites = names(
            site_set(Site.parse(site) for x in (record, *inner) for site in x.sites)
        )
        record.is_evidence = any(x.is_evidence for x in (record, *inner))
        if short := [x.name for x in inner if x.verdict in ("partial", "not-found")]:
            record.reason += f" The count inside it falls short: {', '.join(short)}."
            record.verdict = "partial" if record.is_evidence else "not-found"
            record.sites = record.sites if record.is_evidence else []
    return list(own.values()), parts


def by_length(
    model: Model,
    inputs: Inputs,
    findings: Mapping[str, Finding],
    settings: Settings,
    progress: Progress,
) -> list[LengthRecord]:
    """Agreement, and each step's score at the sites already chosen, in each bin of lengths."""
    places = [x.place for x in findings.values() if x.place and not x.learned]
    records = []
    bins = [(span, x) for span, x in inputs.bins.items() if len(x.batch) and len(x.answered)]
    for span, sample in track(bins, "Scoring by length", progress):
        scores = []
        # A large model's steps are scored again only at the greatest lengths.
        again = places if span == bins[-1][0] or not model.is_large else []
        for experiment in dict.fromkeys(x.experiment for x in again):
            tests = {(x.steps, x.sites): x for x in places if x.experiment is experiment}
            steps = list(dict.fromkeys(steps for steps, _ in tests))
            # Long sequences have many scored positions each, or cost many times more for one.
            size = settings.pairs // (8 if len(sample.answered) > 8 * len(sample.batch) else 2)
            if trial := experiment.on(sample, steps, max(size, 8)):
                for bench in (trial.real, trial.control):
                    bench.patcher.prefetch(site for _, sites in tests for site in sites)
                scores += [
                    place.on(trial).record(place.steps, place.sites)
                    for place in tests.values()
                    if trial.pairs.enough(trial.pairs.counterfactual(place.steps).changed)
                ]
        measured = agreement(model, sample, settings.seed)
        records.append(LengthRecord(lengths=span, behaviour=measured, scores=scores))
    return records


def notes(report: Report) -> list[str]:
    """What a reader must know before quoting the verdict."""
    found, answers = [], report.behaviour
    if answers.left_out > answers.positions / 4:
        found.append(
            f"The program predicts no token, or several, at {answers.left_out:,} scored positions. "
            f"The verdict covers only the other {answers.positions:,}; predict lines can add more."
        )
    worst = min(report.by_length, key=lambda x: x.behaviour.agreement, default=None)
    if worst and worst.behaviour.interval[1] < min(answers.interval[0], AGREES):
        low, high = report.inputs.lengths
        found.append(
            f"The verdict is for lengths {low} to {high} together. At lengths {worst.lengths[0]} "
            f"to {worst.lengths[1]} agreement is {worst.behaviour.agreement:.1%}."
        )
    if absent := [f"{x.source} to {x.target}" for x in report.wiring if x.verdict == "absent"]:
        found.append(f"Path patching does not find the program's edge from {'; '.join(absent)}.")
    return found
