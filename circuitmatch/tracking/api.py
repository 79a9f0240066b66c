"""`track`, and what it returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from pydantic import ValidationError

from circuitmatch.alignment import provenance, sentences
from circuitmatch.alignment.analysis import Analysis, StepTests
from circuitmatch.alignment.claims import Claim
from circuitmatch.alignment.steps import step_records
from circuitmatch.arguments import checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.files import check_format, read_text
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.names import readable
from circuitmatch.diagnosis.lengths import plain_accuracy
from circuitmatch.errors import InputError, brief
from circuitmatch.experiment.longer import Longer, drawn_longer, given_longer
from circuitmatch.experiment.settings import Settings
from circuitmatch.models.loading import Source, check_exists, load_model
from circuitmatch.models.model import Model
from circuitmatch.plots.tracking import plot_tracking
from circuitmatch.progress import Progress, silent
from circuitmatch.records.base import FORMAT
from circuitmatch.records.tracking import CheckpointRecord, Tracking
from circuitmatch.report import tracking
from circuitmatch.tasks import Task
from circuitmatch.tracking.following import Follower
from circuitmatch.tracking.forming import forming, last_to_form
from circuitmatch.tracking.order import natural_order, short_names
from circuitmatch.versions import versions

Checkpoints = dict[str, Source]
"""By name, in the order of training."""

_STAGE = "Checkpoints"


@dataclass(frozen=True, repr=False)
class Tracked:
    """A program's steps over training. `record` has all that `track.json` has."""

    record: Tracking

    @classmethod
    @checked
    def load(cls, path: str | Path) -> "Tracked":
        """Read a `track.json`, or the folder that has it."""
        path = Path(path, "track.json") if Path(path).is_dir() else Path(path)
        try:
            record = Tracking.model_validate_json(read_text(path, "track"))
        except ValidationError as error:
            raise InputError(f"{path} is not a track, or is damaged: {brief(error)}") from None
        check_format(path, record.format, FORMAT)
        return cls(record)

    @property
    def table(self) -> pd.DataFrame:
        """One row for each `model` and `step`, with its `score`, its `verdict`, and the accuracy.

        `accuracy` and `longer_accuracy` are shares of whole sequences.
        """
        return tracking.table(self.record)

    @property
    def forming(self) -> pd.DataFrame:
        """One row for each tested step, with the checkpoints `after` and `by` which it forms."""
        rows = [(name, x.after, x.by) for x in self.record.forming for name in x.steps]
        return pd.DataFrame(rows, columns=["step", "after", "by"]).set_index("step")

    @checked
    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each step's IIA by checkpoint, beside accuracy on short and on long inputs."""
        return plot_tracking(tracking.for_readers(self.record), ax)

    @checked
    def save(self, folder: str | Path) -> None:
        """Write `track.json`, the table as CSV and LaTeX, and the figure as PNG and PDF."""
        tracking.write_folder(self.record, Path(folder))

    def __repr__(self) -> str:
        return f"<Tracked: {self.record.summary}>"

    def _repr_html_(self) -> str:
        return tracking.to_html(self.record)


@checked
def track(
    models: Iterable[Source] | Mapping[Any, Source],
    program: Program | str | Path,
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    longer: Sequences | None = None,
    settings: Settings | None = None,
    hypothesis: Claim | None = None,
    module: str | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> Tracked:
    """Test a program's steps in each checkpoint of a training run, and say when each one forms.

    Parameters
    ----------
    models
        Each is anything that `load_model` takes. Files are put in the order of the numbers in
        their names. A dict gives the checkpoints names, and keeps its own order.
    program, task, inputs, longer, settings, progress
        As for `analyze`. Every checkpoint is tested on the same inputs.
    hypothesis
        As for `validate`. Only these sites are then tested.
    module, device
        As for `load_model`.

    Returns
    -------
    Tracked
        The scores, as a table and a plot.

    Examples
    --------
    >>> trained = cm.load_model("examples/bin_majority.pt")
    >>> run = {"before": trained.shuffled(seed=1), "after": trained}
    >>> small = cm.Settings(pairs=64, sequences=300)
    >>> track(run, "examples/bin_majority.crasp", settings=small).forming.by["C_1"]
    'after'
    """
    program = program if isinstance(program, Program) else load_program(program)
    follower = Follower(program, task, inputs, longer, settings or Settings(), hypothesis)
    load = partial(load_model, device=device, module=module)
    return follow(in_order(models, device), load, follower, progress)


def in_order(models: Iterable[Source] | Mapping[Any, Source], device: str) -> Checkpoints:
    """Name the checkpoints, and order them. Files are only looked for, and not yet loaded."""
    if isinstance(models, str | Path):
        raise InputError(f"models is a list of checkpoints, and not the one path {models}")
    pairs = models.items() if isinstance(models, Mapping) else ((None, x) for x in models)
    names, sources = list[str](), list[Source]()
    for name, source in pairs:
        if isinstance(source, str | Path):
            check_exists(source)
            name = source if name is None else name
        else:
            # A loop may yield one module again and again, so each is copied as it comes.
            source = load_model(source, device)
            if name is None:
                name = source.origin[0] if source.origin else f"checkpoint {len(names) + 1}"
        names.append(readable(str(name)))
        sources.append(source)
    if not names:
        raise InputError("there are no checkpoints to track")
    if twice := next((x for x in names if names.count(x) > 1), None):
        raise InputError(f"the checkpoint {twice} is given twice")
    are_files = all(isinstance(x, str | Path) or getattr(x, "origin", ()) for x in sources)
    is_named = isinstance(models, Mapping)
    order = natural_order(names) if are_files and not is_named else range(len(names))
    return {names[k]: sources[k] for k in order}


def follow(
    checkpoints: Checkpoints,
    load: Callable[[Source], Model],
    follower: Follower,
    progress: Progress,
) -> Tracked:
    """Load and analyse the checkpoints one at a time, from the latest back."""
    names = list(checkpoints)
    labels = dict(zip(names, short_names(names), strict=True))
    progress(_STAGE, 0, len(names))
    latest = follower.analyse(load(checkpoints[names[-1]]), progress)
    splits, model = latest.splits, latest.splits.bound.model
    longer, notes = drawn_longer(splits), [*model.notes, *splits.notes]
    if follower.given_longer:
        longer, on_longer = given_longer(splits, follower.given_longer)
        notes += on_longer
    if splits.test.is_whole:
        notes.append(sentences.all_inputs(len(splits.test.sample.batch)))
    verdict, found = latest.verdict, [latest.hypothesis]
    measured = {names[-1]: _measured(names[-1], labels[names[-1]], latest, longer)}
    for name in reversed(names[:-1]):
        progress(_STAGE, len(found), len(names))
        tests = follower.test_steps(load(checkpoints[name]))
        found.insert(0, tests.hypothesis)
        measured[name] = _measured(name, labels[name], tests, longer)

    def again(number: int) -> StepTests:
        own = load(checkpoints[names[number]])
        return follower.analyse(own) if number == len(names) - 1 else follower.test_steps(own)

    for number, tests in follower.second_looks(found, again):
        name = names[number]
        measured[name] = _measured(name, labels[name], tests, longer)
        verdict = tests.verdict if isinstance(tests, Analysis) else verdict
    progress(_STAGE, len(names), len(names))
    records = [measured[name] for name in names]
    formed, inputs = forming(records), splits.record
    inputs.sha256 = provenance.inputs_hash(splits.selection.sample.batch + splits.test.sample.batch)
    record = Tracking(
        summary="",
        verdict=verdict,
        notes=[readable(x) for x in notes],
        checkpoints=records,
        forming=formed,
        last=last_to_form(formed, list(labels.values())),
        long_unit=longer.unit if longer else None,
        program=provenance.program_record(splits.bound.program, splits.test.sample.readout.mode),
        inputs=inputs,
        settings=asdict(splits.settings),
        versions=versions(),
    )
    record.summary = tracking.summary(tracking.for_readers(record))
    return Tracked(record)


def _measured(name: str, label: str, tests: StepTests, longer: Longer | None) -> CheckpointRecord:
    splits, test = tests.splits, tests.splits.test
    steps, parts = step_records(splits.bound.program, test.sample, tests.findings, [], {})
    short, long = plain_accuracy(test.model, [test.sample], splits.lengths, test.is_whole), None
    if longer:
        longest = max(longer.test)
        long = plain_accuracy(test.model, longer.parts(longest), longest, longer.is_whole)
    tests.test.release()
    splits.release()
    return CheckpointRecord(
        model=name,
        label=label,
        sha256=provenance.model_record(test.model).sha256,
        short=short,
        long=long,
        steps=steps,
        parts=parts,
    )
