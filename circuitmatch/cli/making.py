"""Commands that make models."""

import json
from pathlib import Path
from typing import Annotated

import typer

from circuitmatch import tasks
from circuitmatch.cli.shared import Device, ProgramPath, Seed, progress_bars
from circuitmatch.crasp import load_program
from circuitmatch.errors import InputError
from circuitmatch.files import check_writable
from circuitmatch.outputs import check_apart, write_keeping
from circuitmatch.tasks.registry import task_files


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
    check_apart([out, truth], [program])
    for path in filter(None, (out, truth)):
        _check_file(path)
    import circuitmatch as cm

    model = cm.compile(parsed, context, device="cpu")
    sites_file = {truth: (json.dumps(model.truth, indent=1) + "\n").encode()} if truth else {}
    write_keeping({out: model.checkpoint.to_bytes(), **sites_file})
    cfg = model.cfg
    typer.echo(
        f"Saved {out}: layers {cfg.n_layers}, heads per layer {cfg.n_heads}, width {cfg.d_model}; "
        f"exact up to {context} tokens. Its vocabulary is {model.vocab}."
    )
    for step, sites in model.truth.items():
        typer.echo(f"  {step}: {' + '.join(sites) or 'a constant'}")


def train(
    task: Annotated[str, typer.Argument(help="See: circuitmatch tasks.")],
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
    check_apart([out], task_files())
    _check_file(out)
    from circuitmatch import training

    recipe = training.Recipe(
        layers=layers,
        heads=heads,
        d_model=d_model,
        max_length=max_length,
        steps=steps,
        lr=lr,
        batch_size=batch_size,
        dropout=dropout,
        eval_every=eval_every,
        seed=seed,
        positions=positions,
        penalty=penalty,
        warmup=warmup,
    )
    state = out.with_name(f"{out.name}.state")
    with progress_bars() as progress:
        checkpoint = training.train(
            chosen,
            recipe,
            device,
            progress,
            state=state,
            snapshot_every=snapshot_every,
            on_snapshot=lambda step, x: write_keeping(
                {out.with_suffix(f".step{step}{out.suffix}"): x.to_bytes()}
            ),
        )
    write_keeping({out: checkpoint.to_bytes()})
    state.unlink(missing_ok=True)
    accuracy = checkpoint.training["accuracy"]
    typer.echo(f"Saved {out} after {checkpoint.training['steps_taken']:,} steps.")
    typer.echo(f"Sequences right, of {recipe.eval_size:,} in each range of lengths:")
    for span, share in accuracy.items():
        typer.echo(f"  {span}: {share:.2%}")
    if next(iter(accuracy.values())) < training.FITS:
        typer.echo("It has not learnt the training lengths; try another --seed or --lr.")


def sweep(
    grid: Annotated[Path, typer.Argument(metavar="GRID.toml", help="What to train and analyse.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the cells and the table go.")],
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Of Dask.")] = None,
    cell: Annotated[int | None, typer.Option(metavar="N", help="Only this one, from 0.")] = None,
    show: Annotated[bool, typer.Option("--list", help="List the cells, and stop.")] = False,
    device: Device = "auto",
) -> None:
    """Train and analyse a grid, or analyse checkpoints, into DIR/results.csv.

    A rerun skips the cells that are done, and tries failed ones again.

    Example: circuitmatch sweep examples/grid.toml --out out/sweep
    """
    check_writable(out)
    from circuitmatch import sweep as sweeps

    if show:
        for number, one in enumerate(sweeps.read_grid(grid)):
            typer.echo(f"{number} {one.name}")
        return
    with progress_bars() as progress:
        table = sweeps.sweep(
            grid, out, jobs=jobs, scheduler=scheduler, cell=cell, device=device, progress=progress
        )
    cells = table.drop_duplicates("cell")
    for row in cells[cells.status == "failed"].to_dict("records"):
        typer.echo(f"Cell {row['number']} ({row['cell']}) failed: {row['error']}")
    counts = ", ".join(f"{n} {status}" for status, n in cells.status.value_counts().items())
    typer.echo(f"Cells: {counts}. Table: {out / 'results.csv'}")


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    check_writable(path.parent)
