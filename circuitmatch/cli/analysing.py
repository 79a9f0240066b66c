"""Commands that analyse a model, or show an analysis."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

import circuitmatch as cm
from circuitmatch.cli.shared import (
    Column,
    Device,
    InputsPath,
    KeepEmpty,
    ProgramPath,
    Seed,
    import_engine,
    progress_bars,
)
from circuitmatch.data.files import MODEL_SUFFIXES, check_size, check_writable
from circuitmatch.data.inputs import MAX_BYTES
from circuitmatch.data.outputs import check_apart
from circuitmatch.errors import InputError
from circuitmatch.progress import Progress

if TYPE_CHECKING:
    from circuitmatch.models import Model

_REPORT = ["report.json", "report.html", "hypothesis.json"]

ModelName = Annotated[
    str, typer.Argument(help="A checkpoint, a Hugging Face folder, or a hub name.")
]


@dataclass(frozen=True)
class Flags:
    """What `analyze`, `repair`, `compare` and `discover` all take."""

    task: Annotated[str | None, typer.Option(metavar="NAME", help="See: circuitmatch tasks.")] = (
        None
    )
    inputs: InputsPath = None
    longer: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Inputs beyond the training lengths, to diagnose on."),
    ] = None
    column: Column = None
    keep_empty: KeepEmpty = False
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")] = Path("out")
    seed: Seed = 0
    device: Device = "auto"
    lengths: Annotated[
        str | None,
        typer.Option(metavar="LOW..HIGH", help="To draw. Default: the training lengths."),
    ] = None
    pairs: Annotated[int, typer.Option(help="Behind each score. 0: by the model's size.")] = 0
    sequences: Annotated[int, typer.Option(help="The most to use. 0: by the model's size.")] = 0
    brief: Annotated[bool, typer.Option("--brief", help="Only give the verdict.")] = False
    add_bos: Annotated[
        bool | None, typer.Option(help="Put <bos> before inputs that lack it. Default: try both.")
    ] = None
    keep_padding: Annotated[
        bool | None, typer.Option(help="Let the model read the padding. Default: try both.")
    ] = None
    n_heads: Annotated[int | None, typer.Option(help="Per layer, if the file does not say.")] = None
    activation: Annotated[str | None, typer.Option(help="relu, gelu, gelu_new, ...")] = None
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The model's, as JSON.")] = (
        None
    )
    hypothesis: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help='Test these sites, with no search: {"P": ["L0H0"]}'),
    ] = None
    module: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="Run this to build the model; MODEL has its weights."
        ),
    ] = None
    bf16: Annotated[bool, typer.Option("--bf16", help="Run the model in bfloat16.")] = False

    def start(
        self, model: str, programs: list[Path], written: list[str], progress: Progress
    ) -> tuple["Model", dict[str, Any]]:
        """Check what is quick to check; then load the model, and gather the keyword arguments.

        `written` are the files of `out` that the command will write.
        """
        code = (self.module or "").rpartition(":")[0]
        read = [model, *programs, self.inputs, self.longer, self.hypothesis, self.config, code]
        check_apart((self.out / name for name in written), read)
        lengths = _span(self.lengths) if self.lengths else None
        for path in filter(None, [self.inputs, self.longer]):
            check_size(path, "inputs file", MAX_BYTES)
        if self.hypothesis:
            check_size(self.hypothesis, "hypothesis", MAX_BYTES)
        if Path(model).suffix in MODEL_SUFFIXES and not Path(model).expanduser().exists():
            raise InputError(f"there is no model at {model}")
        if self.task:
            cm.tasks.get(self.task)
        check_writable(self.out)
        progress("Loading the model", 0, 1)
        import_engine()
        settings = cm.Settings(
            seed=self.seed,
            pairs=self.pairs,
            sequences=self.sequences,
            lengths=lengths,
            brief=self.brief,
            add_bos=self.add_bos,
            keep_padding=self.keep_padding,
            column=self.column,
            keep_empty=self.keep_empty,
        )
        loaded = cm.load_model(
            model,
            self.device,
            n_heads=self.n_heads,
            activation=self.activation,
            config=self.config,
            bf16=self.bf16,
            module=self.module,
        )
        progress("Loading the model", 1, 1)
        given = {"task": self.task, "inputs": self.inputs, "longer": self.longer}
        return loaded, {**given, "settings": settings, "progress": progress}


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Flags` in place of the command's parameter `flags`."""
    own, shared = dict(inspect.signature(command).parameters), inspect.signature(Flags).parameters
    del own["flags"]

    @wraps(command)
    def wrapper(**values: Any) -> None:
        if values["model"].endswith((".crasp", ".cr")):
            order = (
                f"{command.__name__} MODEL{'' if command.__name__ == 'discover' else ' PROGRAM'}"
            )
            raise InputError(f"{values['model']} is a program; the order is: {order}")
        flags = Flags(**{name: values.pop(name) for name in shared})
        command(flags=flags, **values)

    parameters = own | dict(shared)
    wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: x.annotation for name, x in parameters.items()}
    return wrapper


@_with_flags
def analyze(flags: Flags, model: ModelName, program: ProgramPath) -> None:
    """Find which heads of MODEL implement which steps of PROGRAM.

    Example: circuitmatch analyze examples/unique_copy.pt examples/unique_copy.crasp
    """
    parsed = cm.load_program(program)
    with progress_bars() as progress:
        loaded, options = flags.start(model, [program], _REPORT, progress)
        if flags.hypothesis:
            result = cm.validate(loaded, parsed, flags.hypothesis, **options)
        else:
            result = cm.analyze(loaded, parsed, **options)
        _save(result, flags.out, progress)
    _show(result, flags.out)
    if (found := result.report.diagnosis) and found.outcome == "fails":
        typer.echo("To mend the model, give the same arguments to circuitmatch repair.")


@_with_flags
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
    with progress_bars() as progress:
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


@_with_flags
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
    with progress_bars() as progress:
        loaded, options = flags.start(model, programs, ["compare.json"], progress)
        result = cm.compare(loaded, parsed, hypothesis=flags.hypothesis, **options)
        _save(result, flags.out, progress)
    from circuitmatch.report.terminal import ranking

    every = [x.report.notes for x in result.results.values()]
    notes = [note for note in every[0] if all(note in own for own in every)]
    Console(highlight=False).print(ranking(result.comparison, notes))
    typer.echo(f"Ranking: {flags.out / 'compare.json'} (with each program's report beside it)")


@_with_flags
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
    with progress_bars() as progress:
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
    _show(found.result, flags.out)
    typer.echo(f"\n{found.program.source}")
    from circuitmatch.report.text import mismatch

    for example in [] if found.summary.fits else found.summary.wrong_on:
        typer.echo(f"Wrong on: {mismatch(example)}")
    typer.echo(f"Program: {flags.out / 'program.crasp'} (with runners_up/ and discovery.json)")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with a report.json.")],
) -> None:
    """Redraw the page, figures and tables from DIR/report.json, without the model.

    Example: circuitmatch report out/demo
    """
    import_engine()
    from circuitmatch.report.folder import write_folder

    result = cm.Alignment.load(folder)
    folder = folder if folder.is_dir() else folder.parent
    write_folder(result.report, folder, keep_json=True)
    _show(result, folder)


def _save(result: Any, out: Path, progress: Progress) -> None:
    progress("Drawing the report", 0, 1)
    result.save(out)
    progress("Drawing the report", 1, 1)


def _show(result: "cm.Alignment", out: Path) -> None:
    from circuitmatch.report.terminal import summary

    Console(highlight=False).print(summary(result.report))
    typer.echo(
        f"Report: {out / 'report.html'} (with report.json, hypothesis.json, figures/ and tables/)"
    )


def _span(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})(?:\.\.|-)(\d{1,9})", text)
    if not found or int(found[1]) > int(found[2]):
        raise InputError(f"--lengths takes a range such as 1..50, not {text}")
    return int(found[1]), int(found[2])
