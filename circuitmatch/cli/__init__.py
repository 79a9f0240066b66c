"""The command line. Heavy imports wait until a command needs them."""

import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from circuitmatch.cli import analysing, making, reading
from circuitmatch.errors import CircuitMatchError
from circuitmatch.tasks.registry import FILES

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(analysing.analyze, analysing.compare, analysing.discover, analysing.report),
    *(reading.run, reading.check, reading.tasks),
    *(making.compile, making.train, making.sweep),
):
    app.command()(command)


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
    tasks: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Run this file, and add its tasks.")
    ] = None,
) -> None:
    """Match trained transformers to C-RASP programs."""
    if tasks:
        os.environ[FILES] = os.pathsep.join([os.environ.get(FILES, ""), str(tasks.absolute())])


def main() -> None:
    try:
        app()
    except CircuitMatchError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
