"""Commands that make models."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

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
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.files import check_writable
from circuitmatch.data.outputs import check_apart, check_file, write_keeping
from circuitmatch.errors import InputError
from circuitmatch.tasks.registry import source_of, task_files

_FITTED = "Default: the task's, or what the program needs."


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
        check_file(path)
    import_engine()
    import circuitmatch as cm

    model = cm.compile(parsed, context, device="cpu")
    sites_file = {truth: _sites_file(model.truth)} if truth else {}
    write_keeping({out: model.checkpoint.to_bytes(), **sites_file})
    cfg = model.cfg
    typer.echo(
        f"Saved {out}: layers {cfg.n_layers}, heads per layer {cfg.n_heads}, width {cfg.d_model}; "
        f"exact up to {context} tokens. Its vocabulary is {model.vocab}."
    )
    for step, sites in model.truth.items():
        typer.echo(f"  {step}: {' + '.join(sites) or 'a constant'}")


def train(
    task: Annotated[
        str, typer.Argument(metavar="TASK|PROGRAM", help="A task's name, or a .crasp file.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL.pt", help="Where the checkpoint goes.")],
    towards: Annotated[
        Path | None, typer.Option(metavar="PROGRAM", help="Also teach it this program's steps.")
    ] = None,
    truth: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="With --towards: each step's sites.")
    ] = None,
    inputs: InputsPath = None,
    column: Column = None,
    keep_empty: KeepEmpty = False,
    layers: Annotated[int | None, typer.Option(help=_FITTED)] = None,
    heads: Annotated[int | None, typer.Option(help=f"Per layer. {_FITTED}")] = None,
    d_model: Annotated[int | None, typer.Option(help=f"Width. {_FITTED}")] = None,
    max_length: Annotated[int | None, typer.Option(help="Longest input. Default: 50.")] = None,
    bins: Annotated[int, typer.Option(metavar="N", help="The context is N times that.")] = 3,
    steps: Annotated[
        int | None, typer.Option(help="Default: 30,000; 1,000 with --towards.")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="Falls to 0. Default: the task's.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Default: 64; 16 with --towards.")] = None,
    dropout: Annotated[float | None, typer.Option(help="Default: the task's.")] = None,
    eval_every: Annotated[int, typer.Option(help="Steps between checks for 100%.")] = 3_000,
    positions: Annotated[
        str, typer.Option(help="ape (learned), nope (none), rope or alibi.")
    ] = "ape",
    penalty: Annotated[float, typer.Option(help="On position-to-position attention.")] = 0.0,
    warmup: Annotated[int | None, typer.Option(help="Steps over which the rate rises.")] = None,
    curriculum: Annotated[int, typer.Option(help="Steps over which the lengths rise.")] = 0,
    optimizer: Annotated[
        str | None, typer.Option(help="adamw or soap. Default: adamw; soap with --towards.")
    ] = None,
    snapshot_every: Annotated[
        int, typer.Option(min=0, metavar="N", help="Also save MODEL.stepN.pt every N steps.")
    ] = 0,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a small GPT-2 on a task's or a program's answers, with random position offsets.

    If it is killed, the same command goes on from MODEL.pt.state.

    Example: circuitmatch train d4 --towards examples/d4.crasp --bins 10 --out model.pt
    """
    source = source_of(task)
    guide = load_program(towards) if towards else None
    if truth and not towards:
        raise InputError("--truth has the sites of a model trained --towards a program; add that")
    state = out.with_name(f"{out.name}.state")
    read = [x for x in (task if isinstance(source, Program) else None, towards, inputs) if x]
    check_apart([out, truth, state], [*read, *task_files()])
    for path in filter(None, (out, truth)):
        check_file(path)
    import_engine()
    from circuitmatch import training

    given: dict[str, Any] = {
        "layers": layers,
        "heads": heads,
        "d_model": d_model,
        "max_length": max_length,
        "bins": bins,
        "steps": steps,
        "lr": lr,
        "batch_size": batch_size,
        "dropout": dropout,
        "eval_every": eval_every,
        "seed": seed,
        "positions": positions,
        "penalty": penalty,
        "warmup": warmup,
        "curriculum": curriculum,
        "optimizer": optimizer,
    }
    usual = training.GUIDED if guide else training.Recipe()
    with progress_bars() as progress:
        checkpoint = training.train(
            source,
            replace(usual, **{name: x for name, x in given.items() if x is not None}),
            device,
            progress,
            state=state,
            snapshot_every=snapshot_every,
            on_snapshot=lambda step, x: write_keeping(
                {out.with_suffix(f".step{step}{out.suffix}"): x.to_bytes()}
            ),
            towards=guide,
            inputs=inputs,
            column=column,
            keep_empty=keep_empty,
        )
    record = checkpoint.training
    sites_file = {truth: _sites_file(record["towards"]["truth"])} if truth else {}
    write_keeping({out: checkpoint.to_bytes(), **sites_file})
    state.unlink(missing_ok=True)
    typer.echo(f"Saved {out} after {record['steps_taken']:,} steps.")
    for line in training.summary(record):
        typer.echo(line)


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


def _sites_file(truth: Mapping[str, Sequence[str]]) -> bytes:
    return (json.dumps(truth, indent=1) + "\n").encode()
