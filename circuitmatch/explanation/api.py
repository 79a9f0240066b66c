"""Adding to a report what the model does instead, and why it fails at length."""

from dataclasses import dataclass
from pathlib import Path

from circuitmatch import tasks
from circuitmatch.alignment import Analysis, Settings
from circuitmatch.alignment.binding import bind
from circuitmatch.alignment.verdict import Level
from circuitmatch.crasp import Program, structure
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences
from circuitmatch.errors import InputError
from circuitmatch.explanation import exhaustive, heads, longer
from circuitmatch.explanation.causes import causes
from circuitmatch.explanation.diagnosis import Diagnoser
from circuitmatch.explanation.pictures import pictures
from circuitmatch.explanation.prescribed import Prescription
from circuitmatch.explanation.repair import Repair, Repairer
from circuitmatch.explanation.running import Interventions
from circuitmatch.explanation.scoring import affordable, effort
from circuitmatch.explanation.split import Split
from circuitmatch.models import Model
from circuitmatch.progress import Progress, track
from circuitmatch.report.accounts import NOT_DESCRIBED
from circuitmatch.report.provenance import with_longer
from circuitmatch.report.records import Counterexamples, Report
from circuitmatch.sites import Site, Sites, site_set
from circuitmatch.tasks import Task

MOST_HEADS = 12
"""Of a large model, only this many heads of the hypothesis are described."""

_WORK, _MOST, _LEAST = 8e9, 256, 24


@dataclass(frozen=True)
class Given:
    """The user's longer inputs."""

    batch: Batch
    name: str
    notes: list[str]


def read_longer(
    model: Model,
    program: Program,
    task: str | Task | None,
    sequences: Sequences | None,
    settings: Settings,
) -> Given | None:
    """Read before the analysis, so that a fault in the file costs no time."""
    if sequences is None:
        return None
    if task and not (program.vocab or model.vocab):
        program = program.with_vocab((task if isinstance(task, Task) else tasks.get(task)).vocab)
    try:
        bound = bind(model, program, None, sequences, settings)
    except InputError as error:
        raise InputError(f"the longer inputs: {error}") from None
    assert bound.batch is not None
    name = str(sequences) if isinstance(sequences, str | Path) else ""
    return Given(bound.batch, name, [f"Longer inputs: {x}" for x in bound.notes])


def explain(
    analysis: Analysis,
    report: Report,
    given: Given | None,
    progress: Progress,
    diagnose: bool,
    describe: bool = False,
) -> Interventions:
    """A brief analysis gets only the diagnosis, and that only with `diagnose` or longer inputs.

    With `describe` it gets the heads too.
    """
    model, inputs, settings = analysis.models[0], analysis.inputs, analysis.settings
    repairer = Repairer(model, inputs.select, analysis.credited)
    found = site_set(head for x in analysis.credited for head in x.heads)
    if not settings.brief or describe:
        found = _describe(analysis, report, repairer, found, progress)
    beyond, blamed = None, list[Repair]()
    if given:
        batch = given.batch.with_vocab(inputs.select.batch.vocab)
        name = given.name or "the given sequences"
        beyond, notes = longer.from_batch(analysis.bound, inputs, batch, name, settings)
        report.notes += given.notes + notes
        report.command = with_longer(report.command, given.name)
    elif diagnose or not settings.brief:
        beyond = longer.from_task(analysis.bound, inputs, settings)
    if beyond:
        progress("Diagnosing longer inputs", 0, 1)
        short = affordable(model, inputs.report, _WORK, _MOST, _LEAST)
        diagnoser = Diagnoser(repairer, short, beyond, settings.rng("repairs"))
        report.diagnosis = diagnosis = diagnoser.diagnose(report.verdict != "disagrees")
        diagnosis.causes, blamed = causes(diagnoser, found), list(diagnoser.blamed)
        lacking = (x for x, y in analysis.findings.items() if Level.IDLE < y.level < Level.PARTIAL)
        before = structure.before(analysis.program, [x.step for x in diagnosis.blamed])
        diagnosis.unplaced = [x for x in lacking if x in before or not blamed]
        progress("Diagnosing longer inputs", 1, 1)
    if not settings.brief:
        progress("Checking every string", 0, 1)
        examples = report.counterexamples or Counterexamples(tried=0, failing=0, shortest=[])
        further = (diagnoser.mismatches(x.whole) for x in (beyond.ranges if beyond else ()))
        is_task = inputs.record.source == "task"
        task = analysis.bound.task if is_task else None
        examples.given = list(report.behaviour.mismatches) or next(filter(None, further), [])
        examples.exhaustive = exhaustive.every_string(
            model, inputs.report, task, effort(model, settings)
        )
        report.counterexamples = examples
        progress("Checking every string", 1, 1)
    return Interventions(repairer, inputs.report, blamed, settings.add_bos)


def _describe(
    analysis: Analysis, report: Report, repairer: Repairer, credited: Sites, progress: Progress
) -> Sites:
    """The heads of the hypothesis, and the others that the model needs."""
    model, inputs, settings = analysis.models[0], analysis.inputs, analysis.settings
    agrees = report.verdict != "disagrees"
    size = agrees, min(effort(model, settings), 1)
    # No pass of a large model is patched on the selection split, so it can have more inputs.
    least = settings.pairs if model.is_large else _LEAST // 2
    selection = Split(model, inputs.select, settings.rng("selection edits"), *size, least)
    test = Split(model, inputs.report, settings.rng("test edits"), *size)
    every = credited if model.is_large else model.sites_of("head")
    describers = {x: heads.Describer(selection, test, x) for x in every}
    if model.is_large:
        chosen = heads.strongest(describers, test, MOST_HEADS)
    else:
        chosen = site_set([*credited, *heads.needed(describers, selection)])
    selection.watch(chosen)
    test.watch(chosen)
    patterns = {}
    for head in track(chosen, "Describing heads", progress):
        record, account = describers[head].describe()
        report.heads.append(record)
        patterns[head] = account if record.reads != NOT_DESCRIBED else ()
    prescribed: dict[Site, Prescription] = {}
    for head, own in (x for y in repairer.variables for x in repairer.prescribed(y).items()):
        if head not in prescribed or own.overlap > prescribed[head].overlap:
            prescribed[head] = own
    report.attention_pictures = pictures(model, inputs.report, chosen, prescribed, patterns)
    return chosen
