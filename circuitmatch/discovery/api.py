"""`discover`: search on the selection split, and analyse the winner on the test split."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.provenance import command
from circuitmatch.arguments import checked
from circuitmatch.crasp import Program, load_program, parse_program
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.outputs import write_keeping, write_results
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.choosing import choose
from circuitmatch.discovery.summary import annotated, runner_up, summarise
from circuitmatch.errors import InputError
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.framing import Names, as_vocab, framed
from circuitmatch.experiment.longer import like_the_others, read_longer
from circuitmatch.experiment.settings import MOST_SEQUENCES, Settings
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent
from circuitmatch.records.discovery import Summary
from circuitmatch.result import Alignment
from circuitmatch.stages import full_report
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import drawn_by

BUDGET = 110.0
_WHOLE_ANALYSIS = 2_000
"""A whole analysis costs about as much as a brief one of this many pairs."""
_FEWEST_PAIRS, _MOST_PAIRS = 48, 192


@dataclass(frozen=True, repr=False)
class Discovery:
    """If `summary.fits` is false, `program` is only the nearest miss."""

    program: Program
    result: Alignment
    summary: Summary

    @property
    def verdict(self) -> str:
        return self.result.verdict

    @checked
    def save(self, folder: str | Path) -> None:
        """Write `program.crasp`, `runners_up/`, `discovery.json`, and the usual report."""
        self.result.save(folder)
        others = enumerate(self.summary.candidates[1:], 2)
        texts = {f"runners_up/{place}.crasp": runner_up(x) for place, x in others}
        texts["discovery.json"] = self.summary.model_dump_json(indent=1)
        write_results(Path(folder), {x: y.encode() for x, y in texts.items()}, ["runners_up"])
        # Even one that we wrote took a search to find.
        write_keeping({Path(folder, "program.crasp"): self.program.source.encode()})

    def __repr__(self) -> str:
        return f"{self.summary.summary}\n\n{self.program.source}"


@checked
def discover(
    model: Source,
    *,
    vocab: Names = None,
    score: str | None = None,
    where: str | None = None,
    start: Program | str | Path | None = None,
    budget: float = BUDGET,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    classes: Names = None,
    longer: Sequences | None = None,
) -> Discovery:
    """Find a short program that a model runs.

    The labels are the model's own outputs, so a task only draws inputs.

    Parameters
    ----------
    model, task, inputs, settings, progress, longer
        As for `analyze`.
    vocab
        The tokens in id order, if neither the model nor the task names them.
    classes
        The names of the logits. Where nothing names them and they cannot be the tokens, they are
        numbered.
    score
        How the output is read: `token`, `set` or `label`.
    where
        A C-RASP test for the positions to score. By default, those from `<sep>` on.
    start
        A program to mend.
    budget
        The most work to do, in about the seconds that one core takes for it. Work is counted and
        not timed, so the result does not depend on the machine or its load.

    Returns
    -------
    Discovery
        The `program`, its analysis as `result`, and a `summary`. If
        `summary.fits` is false, the program is only the nearest miss.

    Examples
    --------
    >>> brief = cm.Settings(brief=True, pairs=64, sequences=300)
    >>> "i % 2" in str(cm.discover("examples/aastar.pt", settings=brief).program)
    True
    """
    if not budget > 0:
        raise InputError(f"the budget must be above 0 seconds, not {budget}")
    loaded, settings = load_model(model), settings or Settings()
    start = start if isinstance(start, Program | None) else load_program(start)
    bound = framed(loaded, (vocab, classes), score, where, start, task, inputs, settings)
    if bound.batch is None and bound.task is None:
        raise InputError(f"{loaded.name} names no task; give --task or --inputs")
    further = read_longer(loaded, bound.program, None, longer, settings)
    # The search needs more inputs than an analysis does.
    wide = replace(settings, sequences=min(2 * settings.sized(loaded).sequences, MOST_SEQUENCES))
    splits = split_inputs(bound, wide)
    further = like_the_others(further, splits)
    chosen = choose(splits.selection, start, not (where or start), Budget(budget), progress)
    for found, record in chosen.programs.items():
        record.program = str(_as_written(found, bound))
    program, final = (
        _as_written(next(iter(chosen.programs)), bound),
        _affordable(settings, chosen.pairs),
    )
    tested = splits.for_program(replace(program, vocab=bound.program.vocab, source=""), final)
    analysis = Analysis(tested, progress)
    report, mechanism = full_report(analysis, further, progress, analysis.verdict != "implements")
    report.notes += chosen.notes
    if final.brief and not settings.brief:
        report.notes.append(
            "The budget left room only for a brief analysis; run analyze for the rest."
        )
    summary = summarise(report, chosen, program, tested)
    flags = {
        "vocab": vocab if isinstance(vocab, str) else as_vocab(vocab),
        "classes": classes if isinstance(classes, str) else as_vocab(classes),
        "score": score,
        "where": where,
        "from": start and start.name,
        "longer": further and further.name,
    }
    words = [x for name, y in flags.items() if y for x in (f"--{name}", str(y))]
    is_typed = (not start or Path(start.name).is_file()) and (not further or further.name)
    if budget != BUDGET:
        words += ["--budget", f"{budget:g}"]
    report.command = None
    if is_typed:
        report.command = command("discover", loaded, words, splits, asdict(settings))
    text = annotated(program, chosen.comments, report, summary)
    return Discovery(parse_program(text, program.name), Alignment(report, mechanism), summary)


def _affordable(settings: Settings, pairs: float) -> Settings:
    """Return the settings of the last analysis, if a brief one of this many pairs is affordable."""
    if pairs >= _WHOLE_ANALYSIS:
        return settings
    size = int(np.clip(pairs, _FEWEST_PAIRS, _MOST_PAIRS))
    return replace(
        settings, brief=True, pairs=settings.pairs or size, sequences=settings.sequences or 3 * size
    )


def _as_written(program: Program, bound: Binding) -> Program:
    """Return a program with the model's own ids, and with the task if that is a known one."""
    vocab = bound.whole[1] if bound.whole else program.vocab
    return replace(drawn_by(program, bound.task), vocab=vocab, name="program.crasp")
