"""The command line. Heavy imports wait until a command needs them."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from circuitmatch import tasks
from circuitmatch.batch import encode, read_lines
from circuitmatch.crasp import display, load_program
from circuitmatch.errors import CircuitMatchError, InputError
from circuitmatch.files import check_writable, write_atomically
from circuitmatch.progress import Progress

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ProgramPath = Annotated[Path, typer.Argument(metavar="PROGRAM", help="A .crasp file.")]
InputsPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="One sequence a line, tokens between spaces.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds everything random.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or mps.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"circuitmatch {version('circuitmatch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Match trained transformers to C-RASP programs."""


@app.command()
def analyze(
    model: Annotated[str, typer.Argument(help="Our .pt, a Hugging Face folder, or a hub name.")],
    program: ProgramPath,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"One of {', '.join(tasks.names())}.")
    ] = None,
    inputs: InputsPath = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("out"),
    seed: Seed = 0,
    device: Device = "auto",
    lengths: Annotated[
        str | None,
        typer.Option(metavar="LOW..HIGH", help="Lengths to draw. Default: the training lengths."),
    ] = None,
    pairs: Annotated[int, typer.Option(help="Pairs of inputs behind each score.")] = 256,
    sequences: Annotated[int, typer.Option(help="The most inputs to use.")] = 2_048,
) -> None:
    """Find which heads of MODEL implement which steps of PROGRAM.

    Example: circuitmatch analyze examples/unique_copy.pt examples/unique_copy.crasp
    """
    if model.endswith(".crasp"):
        raise InputError(f"{model} is a program; the order is: analyze MODEL PROGRAM")
    parsed, span = load_program(program), _span(lengths) if lengths else None
    check_writable(out)
    with _progress() as progress:
        progress("Loading the model", 0, 1)
        import circuitmatch as cm
        from circuitmatch.report import summary

        settings = cm.Settings(seed=seed, pairs=pairs, sequences=sequences, lengths=span)
        loaded = cm.load_model(model, device)
        progress("Loading the model", 1, 1)
        result = cm.analyze(
            loaded, parsed, task=task, inputs=inputs, settings=settings, progress=progress
        )
        progress("Drawing the report", 0, 1)
        result.save(out)
        progress("Drawing the report", 1, 1)
    Console(highlight=False).print(summary(result.report))
    typer.echo(f"Report: {out / 'report.html'} (with report.json and figures/)")


@app.command()
def run(
    program: ProgramPath,
    tokens: Annotated[list[str] | None, typer.Argument(help="One sequence.")] = None,
    inputs: InputsPath = None,
    trace: Annotated[bool, typer.Option("--trace", help="Show every step at every token.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every value as JSON.")] = False,
) -> None:
    """Run PROGRAM on sequences, with no model.

    Example: circuitmatch run examples/bin_majority.crasp "<bos> 1 0 1 <sep>" --trace
    """
    parsed = load_program(program)
    words = " ".join(tokens or []).split()
    if bool(words) == bool(inputs):
        raise InputError("give either tokens or --inputs FILE")
    lines = read_lines(inputs) if inputs else {"the input": words}
    vocab = parsed.vocab or (tasks.get(parsed.task).vocab if parsed.task else None)
    parsed = parsed.with_vocab(vocab := vocab or parsed.infer_vocab(lines.values()))
    result = parsed.run(encode(vocab, lines))
    if as_json:
        typer.echo(json.dumps(display.to_json(result)))
        return
    console = Console(highlight=False)
    for part in display.to_terminal(parsed, result, trace, console.width):
        console.print(part, soft_wrap=isinstance(part, str), markup=False, emoji=False)


@app.command()
def compile(
    program: ProgramPath,
    out: Annotated[Path, typer.Option(metavar="MODEL.pt", help="Where the checkpoint goes.")],
    truth: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write each step's sites.")
    ] = None,
    context: Annotated[int, typer.Option(help="It is exact up to this many tokens.")] = 320,
) -> None:
    """Build a transformer that computes PROGRAM exactly.

    Example: circuitmatch compile examples/d4.crasp --out d4.pt --truth d4.json
    """
    parsed = load_program(program)
    for path in filter(None, (out, truth)):
        _check_file(path)
    import circuitmatch as cm

    model = cm.compile(parsed, context, device="cpu")
    model.save(out)
    if truth:
        write_atomically({truth: (json.dumps(model.truth, indent=1) + "\n").encode()})
    cfg = model.cfg
    typer.echo(
        f"Saved {out}: layers {cfg.n_layers}, heads per layer {cfg.n_heads}, width {cfg.d_model}; "
        f"exact up to {context} tokens. Its vocabulary is {model.vocab}."
    )
    for step, sites in model.truth.items():
        typer.echo(f"  {step}: {' + '.join(sites) or 'a constant'}")


@app.command()
def train(
    task: Annotated[str, typer.Argument(help=f"One of {', '.join(tasks.names())}.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.pt", help="Where the checkpoint goes.")],
    layers: Annotated[int | None, typer.Option(help="Default: the task's.")] = None,
    heads: Annotated[int | None, typer.Option(help="Per layer. Default: the task's.")] = None,
    d_model: Annotated[int | None, typer.Option(help="Width. Default: the task's.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Longest input. Default: 50.")] = None,
    steps: Annotated[int, typer.Option(help="The most steps to take.")] = 30_000,
    lr: Annotated[float | None, typer.Option(help="Falls to 0. Default: the task's.")] = None,
    batch_size: int = 64,
    dropout: Annotated[float | None, typer.Option(help="Default: the task's.")] = None,
    eval_every: Annotated[int, typer.Option(help="Steps between checks for 100%.")] = 3_000,
    positions: Annotated[str, typer.Option(help="ape (learned) or nope (none).")] = "ape",
    penalty: Annotated[float, typer.Option(help="On position-to-position attention.")] = 0.0,
    warmup: Annotated[int, typer.Option(help="Steps over which the rate rises.")] = 0,
    snapshot_every: Annotated[
        int, typer.Option(min=0, metavar="N", help="Also save MODEL.stepN.pt every N steps.")
    ] = 0,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a small GPT-2 on TASK, with random position offsets.

    If it is killed, the same command goes on from MODEL.pt.state.

    Example: circuitmatch train bin_majority --out model.pt
    """
    chosen = tasks.get(task)
    _check_file(out)
    from circuitmatch import training

    shape = layers, heads, d_model, max_length, steps, lr, batch_size, dropout, eval_every
    recipe = training.Recipe(*shape, seed=seed, positions=positions, penalty=penalty, warmup=warmup)
    state = out.with_name(f"{out.name}.state")
    with _progress() as progress:
        checkpoint = training.train(
            chosen,
            recipe,
            device,
            progress,
            state=state,
            snapshot_every=snapshot_every,
            on_snapshot=lambda step, x: x.save(out.with_suffix(f".step{step}{out.suffix}")),
        )
    checkpoint.save(out)
    state.unlink(missing_ok=True)
    accuracy = checkpoint.training["accuracy"]
    typer.echo(f"Saved {out} after {checkpoint.training['steps_taken']:,} steps.")
    typer.echo(f"Sequences right, of {recipe.eval_size:,} in each range of lengths:")
    for span, share in accuracy.items():
        typer.echo(f"  {span}: {share:.2%}")
    if next(iter(accuracy.values())) < training.FITS:
        typer.echo("It has not learnt the training lengths; try another --seed or --lr.")


def main() -> None:
    try:
        app()
    except CircuitMatchError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    check_writable(path.parent)


def _span(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})(?:\.\.|-)(\d{1,9})", text)
    if not found or int(found[1]) > int(found[2]):
        raise InputError(f"--lengths takes a range such as 1..50, not {text}")
    return int(found[1]), int(found[2])


@contextmanager
def _progress() -> Iterator[Progress]:
    """Bars on stderr, one a stage. Away from a terminal they are printed once, on success."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn()
    bars = Bars(*columns, TimeElapsedColumn(), console=console, disable=not console.is_terminal)
    stages: dict[str, TaskID] = {}

    def update(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(stage, total=total)
        bars.update(stages[stage], completed=done)

    with bars:
        yield update
    if not console.is_terminal:
        console.print(bars.get_renderable())
