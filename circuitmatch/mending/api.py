"""`repair`: analyse a model, try remedies on it, and analyse what they make of it."""

from dataclasses import replace
from pathlib import Path

from circuitmatch.alignment import provenance
from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.claims import Claim
from circuitmatch.arguments import check_range, checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.inputs import Sequences
from circuitmatch.diagnosis.lengths import estimate_of, plain_accuracy
from circuitmatch.errors import ModelError
from circuitmatch.experiment.binding import Binding, bind
from circuitmatch.experiment.criteria import MENDED, SHORT_LOSS
from circuitmatch.experiment.longer import Longer, like_the_others, read_longer
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import Splits, split_inputs
from circuitmatch.mending import preparing
from circuitmatch.mending.choosing import Remedy, Tried, chosen
from circuitmatch.mending.journal import Journal
from circuitmatch.mending.originals import Original, original_of
from circuitmatch.mending.remedies import Workshop
from circuitmatch.mending.result import Mended
from circuitmatch.models import Model
from circuitmatch.models.adjusting import adjusted
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent
from circuitmatch.records.mending import Mending, Outcome, RemedyRecord
from circuitmatch.records.report import Report
from circuitmatch.report.mending import summary
from circuitmatch.result import Alignment
from circuitmatch.stages import full_report
from circuitmatch.tasks import Task
from circuitmatch.versions import versions

MOST_WEIGHTS = 100_000_000
_LONGEST = 1_000_000


@checked
def repair(
    model: Source,
    program: Program | str | Path,
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    longer: Sequences | None = None,
    max_length: int | None = None,
    every_remedy: bool = False,
    hypothesis: Claim | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    state: str | Path | None = None,
) -> Mended:
    """Mend a model that fails on longer inputs, by the mildest remedy that does.

    The model that is given is left as it was.

    Parameters
    ----------
    model, program, task, inputs, settings, progress
        As for `analyze`. The program gives the labels for training.
    longer
        Inputs beyond the training lengths. Half of them choose the remedy, and the rest measure
        it; none is trained on. A task otherwise draws them, or they are made from `inputs`.
    max_length
        The longest input to train on: a task's own length, or else the tokens after `<bos>`. By
        default it is twice the training length.
    every_remedy
        Try a remedy for each kind of cause, even after one has mended the model.
    hypothesis
        As for `validate`. It takes the place of the first search.
    state
        A file in which the repair keeps its progress. A later call goes on from there. Delete it
        once the result is safe.

    Returns
    -------
    Mended
        It has the mended `model` and `module`, and a table of the `remedies`.

    Examples
    --------
    >>> small = cm.Settings(pairs=64, sequences=300)
    >>> cm.repair("examples/bin_majority.pt", "examples/bin_majority.crasp", settings=small).outcome
    'not needed'
    """
    program = program if isinstance(program, Program) else load_program(program)
    if max_length is not None:
        check_range("max_length", max_length, 1, _LONGEST)
    loaded, settings = load_model(model), replace(settings or Settings(), brief=True)
    _check(loaded)
    original = original_of(loaded)
    given = read_longer(loaded, program, task, longer, settings)
    splits = split_inputs(bind(loaded, program, task, inputs, settings), settings)
    is_made_up = given is None and splits.source != "task"
    given = like_the_others(given, splits)
    preparing.check_context(splits)
    given = preparing.made_longer(splits) if is_made_up else given
    ranges = preparing.divided(splits, given)
    max_length = max_length or 2 * preparing.usual_length(splits)
    source, short = preparing.material(splits, ranges, given, max_length)
    identity = _identity(splits, ranges, max_length) | {"hypothesis": str(hypothesis)}
    journal = Journal(Path(state) if state else None, identity)
    before = _first_report(splits, given, hypothesis, journal, progress)
    shop = preparing.workshop(splits, ranges, source, short, before, original, journal, progress)
    is_needed = before.verdict != "disagrees" and not shop.as_it_is.is_enough
    tried = shop.climb(every_remedy) if is_needed else [shop.as_it_is]
    best = chosen(tried)
    # All is chosen by now. Whatever the test split shows of it is reported.
    mended = _in_full(loaded, original, best.remedy) if best else loaded
    if best:
        seen = splits.for_model(mended).test.model
        tried = [replace(x, model=seen) if x is best else x for x in tried]
    record = Mending(
        outcome="disagrees",
        chosen=best.remedy.name if best else None,
        remedies=[_measured(x, shop, splits, ranges) for x in tried],
        max_length=shop.source.max_length,
        source="stretches of the test inputs" if is_made_up else ranges.source,
        unit=ranges.unit,
        verdict_before=before.verdict,
        notes=[*before.notes, *_notes(splits, ranges)],
        seed=settings.seed,
        versions=versions(),
    )
    if before.verdict != "disagrees":
        record.outcome = _outcome(record) if is_needed else "not needed"
    after = _analysed_again(splits, given, mended, progress) if best else None
    record.verdict_after = after.report.verdict if after else None
    record.summary = summary(record)
    weights = best.remedy.weights if best else original.weights
    return Mended(record, mended, Alignment(before), after, original, weights)


def _check(model: Model) -> None:
    if model.network.transformer is None:
        raise ModelError(
            f"{model.name} runs only through the hooks of TransformerLens, and cannot be fine-tuned"
        )
    if (size := sum(x.numel() for x in model.network.module.parameters())) > MOST_WEIGHTS:
        raise ModelError(
            f"{model.name} has {size / 1e6:,.0f} million weights, and a repair takes at most "
            f"{MOST_WEIGHTS / 1e6:,.0f} million"
        )


def _identity(splits: Splits, longer: Longer, max_length: int) -> dict[str, object]:
    sample, long = splits.selection.sample, [*longer.selection.values()]
    return {
        "model": provenance.model_record(splits.test.model).sha256,
        "program": str(sample.program),
        "seed": splits.settings.seed,
        "set of inputs": provenance.inputs_hash(sum((x.batch for x in long), sample.batch)),
        "--max-length": max_length,
    }


def _first_report(
    splits: Splits, given: Binding | None, claim: Claim | None, journal: Journal, progress: Progress
) -> Report:
    if "analysis" not in journal.entries:
        analysis = Analysis(splits, progress, claim)
        report, _ = full_report(analysis, given, progress, with_diagnosis=True)
        journal.keep("analysis", report.model_dump_json())
    return Report.model_validate_json(journal.entries["analysis"])


def _in_full(loaded: Model, original: Original, remedy: Remedy) -> Model:
    """Return the mended model, as the user's own class or file gives it."""
    if remedy.adjustment:
        assert loaded.network.transformer
        mended = loaded.running(adjusted(loaded.network.transformer, remedy.adjustment))
    else:
        mended = original.model(remedy.weights)
        mended.network.move(loaded.device, next(loaded.network.module.parameters()).dtype)
        mended = replace(loaded, network=mended.network, opened=mended.opened, parity=mended.parity)
    return replace(mended, name=f"{loaded.name} (mended)", origin=(), training={})


def _measured(tried: Tried, shop: Workshop, splits: Splits, longer: Longer) -> RemedyRecord:
    """Return a remedy with its accuracy on the test split."""
    remedy, samples = tried.remedy, {longer.trained: splits.test.sample} | longer.test
    short, *long = (
        plain_accuracy(tried.model, [x], span, longer.is_whole) for span, x in samples.items()
    )
    usual = plain_accuracy(shop.model, [splits.test.sample], longer.trained)
    keeps_short = short.exact_match >= usual.exact_match - SHORT_LOSS
    return RemedyRecord(
        name=remedy.name,
        description=remedy.description,
        change=str(remedy.adjustment) if remedy.adjustment else None,
        answers=[*remedy.answers],
        steps=remedy.steps,
        longest_input=shop.source.length_of(remedy.most_tokens) if remedy.steps else 0,
        longest_tokens=remedy.most_tokens if remedy.steps else 0,
        highest_position=remedy.highest_position,
        selection=tried.score,
        is_harmless=tried.is_harmless,
        by_length=[short, *long],
        keeps_short=keeps_short,
        mends=keeps_short and all(estimate_of(x).reaches(MENDED) for x in long),
    )


def _outcome(record: Mending) -> Outcome:
    if (taken := record.taken) is None:
        return "nothing helps"
    if taken.mends:
        return "mended"
    before = record.remedies[0].by_length[1:]
    pairs = zip(taken.by_length[1:], before, strict=True)
    return "improved" if any(x.interval[0] > y.exact_match for x, y in pairs) else "nothing helps"


def _notes(splits: Splits, longer: Longer) -> list[str]:
    found = []
    if splits.test.is_whole:
        found.append("The short inputs were so few that all were trained on, and measured on.")
    if longer.is_whole:
        found.append("The task has so few strings that those up to --max-length were trained on.")
    if any(len(longer.parts(x)) == 1 for x in longer.test):
        found.append(
            "Some ranges have so few inputs that the remedy was chosen and measured on the same."
        )
    return found


def _analysed_again(
    splits: Splits, given: Binding | None, mended: Model, progress: Progress
) -> Alignment:
    def again(stage: str, done: int, total: int) -> None:
        progress(f"Mended: {stage[0].lower()}{stage[1:]}", done, total)

    analysis = Analysis(splits.for_model(mended), again)
    return Alignment(*full_report(analysis, given, again, with_diagnosis=True))
