"""The command line. Heavy imports wait until a command needs them."""

import io
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from circuitmatch.cli import analysing, languages, making, reading
from circuitmatch.errors import CircuitMatchError, Notice
from circuitmatch.tasks.registry import FILES

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(analysing.analyze, analysing.repair, analysing.compare, analysing.discover),
    *(analysing.track, analysing.report),
    *(reading.run, reading.check, reading.tasks, reading.examples),
    *(languages.decide, languages.verify),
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


def _show(usual: Callable[..., None], message: Warning | str, *details: Any) -> None:
    if isinstance(message, Notice):
        typer.echo(f"Note: {message}", err=True)
    else:
        usual(message, *details)


def main() -> None:
    for stream in (x for x in (sys.stdout, sys.stderr) if isinstance(x, io.TextIOWrapper)):
        # A console may lack the letters of a token.
        stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = partial(_show, warnings.showwarning)
            app()
    except CircuitMatchError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
