"""Commands that analyse a model, or show an analysis."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import circuitmatch as cm
from circuitmatch.cli.flags import Detail, Flags, ModelName, with_flags
from circuitmatch.cli.shared import ProgramPath, import_engine, progress_bars
from circuitmatch.data.files import MODEL_SUFFIXES
from circuitmatch.data.names import shell_word
from circuitmatch.errors import InputError
from circuitmatch.progress import Progress

_REPORT = ["report.json", "report.html", "hypothesis.json"]


@with_flags
def analyze(flags: Flags, model: ModelName, program: ProgramPath) -> None:
    """Find which heads of MODEL implement which steps of PROGRAM.

    Example: circuitmatch analyze examples/unique_copy.pt examples/unique_copy.crasp
    """
    parsed = cm.load_program(program)
    with progress_bars(keep=flags.detail) as progress:
        loaded, options = flags.start(model, [program], _REPORT, progress)
        if flags.hypothesis:
            result = cm.validate(loaded, parsed, flags.hypothesis, **options)
        else:
            result = cm.analyze(loaded, parsed, **options)
        _save(result, flags.out, progress)
    _show(result, flags.out, flags.detail)
    if (found := result.report.diagnosis) and found.outcome == "fails":
        typer.echo("To mend the model, give the same arguments to circuitmatch repair.")


@with_flags
def repair(
    flags: Flags,
    model: ModelName,
    program: ProgramPath,
    max_length: Annotated[
        int | None,
        typer.Option(min=1, help="The longest input to train on. Default: twice the training's."),
    ] = None,
    every_remedy: Annotated[
        bool, typer.Option("--every-remedy", help="Try one for each kind of cause, to compare.")
    ] = False,
) -> None:
    """Mend MODEL on longer inputs, by the mildest remedy that does, and write it to DIR/model.

    A repair that was killed goes on if it is started again.

    Example: circuitmatch repair examples/d2.pt examples/d2.crasp --out out/mended
    """
    parsed, state = cm.load_program(program), flags.out / "repair.state"
    if Path(model).expanduser().resolve().is_relative_to((flags.out / "model").resolve()):
        raise InputError(f"{model} lies where the mended weights would go; give another --out")
    with progress_bars(keep=flags.detail) as progress:
        written = ["repair.json", "remedies.csv", state.name, *(f"before/{x}" for x in _REPORT)]
        loaded, options = flags.start(model, [program], written, progress)
        options |= {"max_length": max_length, "every_remedy": every_remedy}
        options |= {"hypothesis": flags.hypothesis, "state": state}
        result = cm.repair(loaded, parsed, **options)
        progress("Drawing the report", 0, 1)
        path = result.save(flags.out)
        progress("Drawing the report", 1, 1)
    state.unlink(missing_ok=True)
    from circuitmatch.report import lengths, mending

    found = result.before.report.diagnosis
    fault = lengths.fault(result.before.report) if found and found.outcome == "fails" else ""
    Console(highlight=False).print(mending.terminal(result.record, fault))
    if path:
        typer.echo(f"Weights: {path}")
    reports = "before/ and after/" if result.after else "before/"
    typer.echo(
        f"Remedies: {flags.out / 'remedies.csv'} (with remedies.png, and reports in {reports})"
    )


@with_flags
def compare(
    flags: Flags,
    model: ModelName,
    programs: Annotated[list[Path], typer.Argument(help="Two or more .crasp files.")],
) -> None:
    """Rank PROGRAMS by how well MODEL runs them, and say which the data cannot separate.

    Example: circuitmatch compare examples/unique_copy.pt examples/unique_copy.crasp
    examples/unique_copy_two_back.crasp
    """
    parsed = [cm.load_program(path) for path in programs]
    if len(parsed) < 2:
        raise InputError("compare takes at least two programs; for one, use analyze")
    with progress_bars(keep=flags.detail) as progress:
        loaded, options = flags.start(model, programs, ["compare.json"], progress)
        result = cm.compare(loaded, parsed, hypothesis=flags.hypothesis, **options)
        _save(result, flags.out, progress)
    from circuitmatch.report.terminal import ranking

    every = [x.report.notes for x in result.results.values()]
    notes = [note for note in every[0] if all(note in own for own in every)]
    Console(highlight=False).print(ranking(result.comparison, notes))
    typer.echo(f"Ranking: {flags.out / 'compare.json'} (with each program's report beside it)")


@with_flags
def discover(
    flags: Flags,
    model: ModelName,
    vocab: Annotated[str | None, typer.Option(help="The tokens in id order.")] = None,
    classes: Annotated[str | None, typer.Option(help="The logits' names, in order.")] = None,
    score: Annotated[str | None, typer.Option(help="token, set or label.")] = None,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Positions to score.")] = None,
    start: Annotated[Path | None, typer.Option("--from", help="A program to mend.")] = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="The most work, in about one core's seconds.")
    ] = 110,
) -> None:
    """Find a program that MODEL runs, and write it to DIR/program.crasp with its analysis.

    Example: circuitmatch discover examples/bin_majority.pt --out out/found
    """
    first = cm.load_program(start) if start else None
    if flags.hypothesis:
        raise InputError("a hypothesis names the steps of a program; test it with analyze")
    if not budget > 0:
        raise InputError(f"--budget must be above 0 seconds, not {budget}")
    with progress_bars(keep=flags.detail) as progress:
        written = [*_REPORT, "program.crasp", "discovery.json"]
        written += [f"runners_up/{x.name}" for x in flags.out.glob("runners_up/[0-9].crasp")]
        loaded, options = flags.start(model, [start] if start else [], written, progress)
        found = cm.discover(
            loaded,
            vocab=vocab,
            classes=classes,
            score=score,
            where=where,
            start=first,
            budget=budget,
            **options,
        )
        _save(found, flags.out, progress)
    _show(found.result, flags.out, flags.detail)
    typer.echo(f"\n{found.program.source}")
    from circuitmatch.report.text import mismatch

    for example in [] if found.summary.fits else found.summary.wrong_on:
        typer.echo(f"Wrong on: {mismatch(example)}")
    typer.echo(f"Program: {flags.out / 'program.crasp'} (with runners_up/ and discovery.json)")


@with_flags
def track(
    flags: Flags,
    program: ProgramPath,
    models: Annotated[list[str], typer.Argument(help="Checkpoints of one run, in any order.")],
    keep_order: Annotated[
        bool, typer.Option("--keep-order", help="Take MODELS in the order given.")
    ] = False,
) -> None:
    """Test PROGRAM's steps in each of MODELS, and say when in training each step forms.

    The checkpoints are put in the order of the numbers in their names.

    Example: circuitmatch track program.crasp run/step*.pt --out out/track
    """
    if program.suffix in MODEL_SUFFIXES or program.is_dir() or models[-1].endswith(".crasp"):
        raise InputError(f"{program} is not a program; the order is: track PROGRAM MODEL...")
    parsed = cm.load_program(program)
    flags.check(models, [program], [f"track.{x}" for x in ("json", "csv", "tex", "png", "pdf")])
    with progress_bars(keep=flags.detail) as progress:
        settings = flags.options(progress)["settings"]
        from circuitmatch.report.tracking import terminal
        from circuitmatch.tracking.api import follow, in_order
        from circuitmatch.tracking.following import Follower

        given = flags.task, flags.inputs, flags.longer
        follower = Follower(parsed, *given, settings, flags.hypothesis)
        checkpoints = in_order({x: x for x in models} if keep_order else models, flags.device)
        result = follow(checkpoints, flags.load, follower, progress)
        _save(result, flags.out, progress)
    Console(highlight=False).print(terminal(result.record, flags.detail))
    typer.echo(f"Figure: {flags.out / 'track.png'}, beside track.pdf, .csv, .tex and .json.")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with a report.json.")],
    detail: Detail = False,
) -> None:
    """Redraw the page, figures and tables from DIR/report.json, without the model.

    Example: circuitmatch report out/demo
    """
    import_engine()
    from circuitmatch.report.folder import write_folder

    result = cm.Alignment.load(folder)
    folder = folder if folder.is_dir() else folder.parent
    write_folder(result.report, folder, keep_json=True)
    _show(result, folder, detail)


def _save(result: Any, out: Path, progress: Progress) -> None:
    progress("Drawing the report", 0, 1)
    result.save(out)
    progress("Drawing the report", 1, 1)


def _show(result: "cm.Alignment", out: Path, detail: bool) -> None:
    from circuitmatch.report.terminal import summary

    Console(highlight=False).print(summary(result.report, detail))
    typer.echo(f"Report: {out / 'report.html'}, beside report.json, figures/ and tables/.")
    if not detail:
        typer.echo(f"For the evidence here: circuitmatch report {shell_word(str(out))} --detail")
