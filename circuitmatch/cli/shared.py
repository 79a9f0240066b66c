"""Options and progress bars that several commands have."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from circuitmatch.progress import Progress

ProgramPath = Annotated[Path, typer.Argument(metavar="PROGRAM", help="A .crasp file.")]
InputsPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Sequences: text, JSON Lines, CSV, .npy or .pt.")
]
Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The inputs' column: a name, a number, FIRST..LAST or all."),
]
KeepEmpty = Annotated[
    bool, typer.Option("--keep-empty", help="Read an empty line as the empty string.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds everything random.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]


def import_engine() -> None:
    """PyTorch and Transformers make millions of objects that never die. The garbage collector
    would spend a third of the start, and a second at exit, on looking them over."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("circuitmatch.result")
        gc.freeze()
        gc.enable()


@contextmanager
def progress_bars(keep: bool = True) -> Iterator[Progress]:
    """Show a bar for each stage on stderr. If they are to be kept, they stay at the end, and away
    from a terminal they are printed once, on success."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn()
    bars = Bars(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=not keep,
        disable=not console.is_terminal,
    )
    stages: dict[str, TaskID] = {}

    def update(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(stage, total=total)
        bars.update(stages[stage], completed=done)

    with bars:
        yield update
    if keep and not console.is_terminal:
        console.print(bars.get_renderable())
