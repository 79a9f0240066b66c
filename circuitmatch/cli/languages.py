"""Commands on regular languages. They never import torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

import circuitmatch as cm
from circuitmatch.cli.shared import ProgramPath, Seed
from circuitmatch.data.names import shell_word
from circuitmatch.data.outputs import check_apart, check_file, write_keeping
from circuitmatch.data.vocab import BOS
from circuitmatch.errors import InputError
from circuitmatch.tasks.registry import is_known

Alphabet = Annotated[
    str | None,
    typer.Option(metavar='"a b c"', help="The letters. Default: those that are named."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_PAIRS = 100


def decide(
    regex: Annotated[
        str, typer.Argument(metavar="REGEX", help="In Python's syntax; or AUTOMATON.json.")
    ],
    alphabet: Alphabet = None,
    predict: Annotated[
        str, typer.Option(help="accept (membership), state, or next (the tokens that may follow).")
    ] = "accept",
    out: Annotated[
        Path | None, typer.Option(metavar="PROGRAM.crasp", help="Where the program goes.")
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(metavar="FILE.txt", help="Write strings that a model should confuse."),
    ] = None,
    length: Annotated[int, typer.Option(help="The most letters of those strings.")] = 150,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Say whether a regular language has a C-RASP program, and write it.

    Example: circuitmatch decide "(a(ab)*b)*" --out brackets.crasp
    """
    if is_known(regex):
        raise InputError(
            f"{regex} is the name of a task, whose program `circuitmatch tasks {regex}` gives; as "
            f"an expression it is one string, which you can write ({regex})"
        )
    check_apart([out, pairs], [regex if regex.lower().endswith(".json") else None])
    for path in filter(None, (out, pairs)):
        check_file(path)
    found, files = cm.decide(regex, alphabet, predict), {}
    if out and found.program:
        files[out] = found.program.source.encode()
    if pairs:
        drawn = ((" ".join(x), " ".join(y)) for x, y in found.pairs(length, _PAIRS, seed))
        lines = [f"{BOS} {x}\n{BOS} {y}\n" for x, y in dict.fromkeys(drawn)]
        files[pairs] = "".join(lines).encode()
    write_keeping(files)
    if as_json:
        typer.echo(json.dumps(found.to_json()))
    else:
        typer.echo(found.summary() if out else str(found).rstrip())
    if pairs and not as_json:
        typer.echo(f"\nPairs saved to {pairs}: {len(lines)}, each a member and then a non-member.")
    if out and not found.program:
        typer.echo(f"Note: {out} was not written, as there is no program to write.", err=True)
    elif out and not as_json:
        name = shell_word(str(out))
        typer.echo(f"\nSaved {out}. To train a model that runs it:")
        typer.echo(f"circuitmatch train {name} --towards {name} --bins 10 --out model.pt")


def verify(
    program: ProgramPath,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second .crasp file.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option("--regex", metavar="REGEX", help="Or AUTOMATON.json.")
    ] = None,
    alphabet: Alphabet = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Prove PROGRAM equal to another or to a regular language, or give a counterexample.

    With neither, it is compared with the language of its own language or task line.

    Example: circuitmatch verify examples/d2.crasp --regex "(a(ab)*b)*"
    """
    if other and other.suffix.lower() == ".json":
        raise InputError(f"give the automaton {other} after --regex")
    if other and not other.exists() and not set("(*|+[").isdisjoint(str(other)):
        raise InputError(f"there is no file {other}; give an expression after --regex")
    found = cm.verify(program, other, regex=regex, alphabet=alphabet, seed=seed)
    typer.echo(json.dumps(found.to_json()) if as_json else str(found))
