"""The whole analysis, stage by stage, from a model and a program to a `Report`."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from circuitmatch.alignment.behaviour import agreement, behaviour, other_heads
from circuitmatch.alignment.experiment import Experiment, owners, plan
from circuitmatch.alignment.findings import Finding, Judge, Level, grade
from circuitmatch.alignment.hypotheses import restates_token
from circuitmatch.alignment.inputs import Inputs, for_probes, prepare
from circuitmatch.alignment.records import (
    Behaviour,
    LengthRecord,
    ModelRecord,
    ProgramRecord,
    Report,
    StepRecord,
)
from circuitmatch.alignment.search import shapley
from circuitmatch.alignment.settings import AGREES, PASSES_LOW, Settings
from circuitmatch.alignment.verdicts import STEP_VERDICTS, decide
from circuitmatch.alignment.writing import MODES, Writer
from circuitmatch.batch import Batch
from circuitmatch.crasp import Program
from circuitmatch.crasp.printer import format_step
from circuitmatch.crasp.syntax import Step
from circuitmatch.models import Model
from circuitmatch.probes.layers import probe_all
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, Sites, names
from circuitmatch.tasks import Task

_PACKAGES = ("circuitmatch", "torch", "transformer-lens", "transformers", "numpy", "scikit-learn")


def run_analysis(
    model: Model,
    program: Program,
    task: str | Task | None,
    sequences: Batch | str | Path | None,
    settings: Settings,
    progress: Progress,
) -> Report:
    inputs = prepare(model, program, task, sequences, settings)
    program, seed = inputs.select.program, settings.seed
    models = model, model.shuffled(seed)

    progress("Comparing answers, choosing pairs", 0, 2)
    answers = behaviour(*models, inputs.report, seed)
    progress("Comparing answers, choosing pairs", 1, 2)
    experiments, tolerance = plan(models, inputs, settings)
    progress("Comparing answers, choosing pairs", 2, 2)
    for experiment in experiments:
        experiment.sweep(progress)

    writers = {experiment: Writer(experiment) for experiment in experiments}
    judge = Judge(inputs.select, writers)
    for step in track(program.steps, "Placing steps", progress):
        judge.place(step.name)
    findings = judge.findings
    steps = [
        _describe(step, findings[step.name], writers)
        for step in track(program.steps, "Writing steps", progress)
    ]
    others = None
    if placed := [x for x in findings.values() if x.level >= Level.PARTIAL]:
        credited = owners([site for x in placed for site in (*x.sites, *_relays(x))])
        others = other_heads(model, credited, *experiments[-1].samples, seed)
    verdict, summary = decide(answers, findings, others)

    by_length = _by_length(model, inputs, experiments, findings, settings, progress)
    probes = probe_all(*models, *for_probes(inputs), inputs.longer, seed, progress)
    cfg = model.cfg
    return Report(
        verdict=verdict,
        summary=summary,
        notes=[*model.notes, *inputs.notes, *_notes(answers, by_length, inputs)],
        behaviour=answers,
        steps=steps,
        other_heads=others,
        by_length=by_length,
        scores=[
            record
            for experiment in experiments
            for record in experiment.table(
                [x.sites for x in findings.values() if x.experiment is experiment]
            )
        ],
        writing=[record for x in writers.values() for record in x.writing],
        encoders=[record for x in writers.values() for record in x.encoders],
        probes=probes,
        model=ModelRecord(
            name=model.name,
            layers=cfg.n_layers,
            heads=cfg.n_heads,
            d_model=cfg.d_model,
            context=cfg.n_ctx,
            device=model.device.type,
            parity=model.parity,
        ),
        program=ProgramRecord(
            name=program.name, text=program.source or str(program), score=inputs.select.readout.mode
        ),
        inputs=inputs.record.model_copy(update={"offset_agreement": tolerance}),
        settings=asdict(settings),
        versions={name: version(name) for name in _PACKAGES},
    )


def _carriers(finding: Finding) -> Sites:
    """Other single sites that pass. The embedding is the whole input, so it always would."""
    experiment = finding.experiment
    if experiment is None:
        return ()
    return tuple(
        site
        for site in experiment.swept
        if site.kind != "embed"
        and (finding.level < Level.PARTIAL or site not in finding.sites)
        and grade(experiment.report.record(finding.steps, (site,))) == Level.IMPLEMENTED
    )


def _later_carriers(finding: Finding) -> list[Site]:
    return [site for site in _carriers(finding) if site.depth > finding.sites[-1].depth]


def _relays(finding: Finding) -> list[Site]:
    """Later heads that hand the step on. They are part of its mechanism, not another one."""
    return [site for site in _later_carriers(finding) if site.kind == "head"]


def _describe(step: Step, finding: Finding, writers: dict[Experiment, Writer]) -> StepRecord:
    """The step's record, with the evidence that is shown but that its verdict did not need."""
    record = StepRecord(
        name=step.name,
        definition=format_step(step),
        verdict=STEP_VERDICTS[finding.level],
        reason=finding.reason,
        is_evidence=finding.is_evidence,
    )
    experiment, score, sites = finding.experiment, finding.score, finding.sites
    if experiment is None or score is None:
        return record
    record.score, record.interval, record.pairs = score.score, score.interval, score.pairs
    record.control, record.chance = score.control, score.chance
    record.tested_at, record.carriers = names(sites), names(_carriers(finding))
    record.tested_with = [name for name in finding.steps if name != step.name]
    alike = [
        x[0]
        for x in experiment.testable
        if len(x) == 1 and x[0] != step.name and experiment.same_effect(x, (step.name,))
    ]
    record.indistinguishable_from = alike
    if finding.level < Level.PARTIAL:
        return record
    record.sites = names(sites)
    if len(sites) > 1:
        rng = experiment.settings.rng("shapley")
        record.shapley = shapley(experiment.report.real, finding.steps, sites, rng)
    # A table in keys and values is spread over positions, and an encoder sees one at a time.
    is_table = sites[0].is_read and (sites[0].kind == "kv" or len(step.indices) > 1)
    # An encoder regresses the current token out, which would leave nothing of such a step.
    if not is_table and not restates_token(experiment.samples[0].program, step.name):
        writer = writers[experiment]
        alike.sort(key=lambda name: -round(writer.encoder((name,), sites).fit, 2))
        record.indistinguishable_from = alike
        written = [writer.write(step.name, finding.steps, sites, mode) for mode in MODES]
        best = max((x.score for x in written if x), default=1.0)
        if finding.level == Level.IMPLEMENTED and best < PASSES_LOW:
            record.reason += (
                f" Writing it there scores only {best:.2f}: the sites decide the step, but may "
                "not hold it in a linear form."
            )
        for site in _later_carriers(finding):
            if site.kind in ("q", "k", "v"):
                writer.write(step.name, finding.steps, (site,), "add")
    return record


def _by_length(
    model: Model,
    inputs: Inputs,
    experiments: list[Experiment],
    findings: dict[str, Finding],
    settings: Settings,
    progress: Progress,
) -> list[LengthRecord]:
    """Agreement, and each step's score at the sites already chosen, in each bin of lengths."""
    records = []
    bins = [(span, x) for span, x in inputs.bins.items() if len(x.batch) and len(x.answered)]
    for span, sample in track(bins, "Scoring by length", progress):
        scores = []
        for experiment in experiments:
            tests = {
                (x.steps, x.sites): None for x in findings.values() if x.experiment is experiment
            }
            steps = list(dict.fromkeys(steps for steps, _ in tests))
            # Long sequences have many scored positions each, or cost many times more for one.
            size = settings.pairs // (8 if len(sample.answered) > 8 * len(sample.batch) else 2)
            if trial := tests and experiment.on(sample, steps, max(size, 16)):
                for bench in (trial.real, trial.control):
                    bench.patcher.prefetch(site for _, sites in tests for site in sites)
                pairs = trial.pairs
                scorable = (x for x in tests if pairs.enough(pairs.counterfactual(x[0]).changed))
                scores += [trial.record(*x) for x in scorable]
        measured = agreement(model, sample, settings.seed)
        records.append(LengthRecord(lengths=span, behaviour=measured, scores=scores))
    return records


def _notes(answers: Behaviour, by_length: list[LengthRecord], inputs: Inputs) -> list[str]:
    notes = []
    if answers.left_out > answers.positions / 4:
        notes.append(
            f"The program predicts no token, or several, at {answers.left_out:,} scored positions. "
            f"The verdict covers only the other {answers.positions:,}."
        )
    worst = min(by_length, key=lambda x: x.behaviour.agreement, default=None)
    if worst and worst.behaviour.interval[1] < min(answers.interval[0], AGREES):
        low, high = inputs.record.lengths
        notes.append(
            f"The verdict is for lengths {low} to {high} together. At lengths {worst.lengths[0]} "
            f"to {worst.lengths[1]} agreement is {worst.behaviour.agreement:.1%}."
        )
    return notes
