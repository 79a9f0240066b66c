"""Commands that need no model, and so never import torch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from circuitmatch import tasks as known
from circuitmatch.cli.shared import Column, InputsPath, KeepEmpty, ProgramPath
from circuitmatch.crasp import display, load_program
from circuitmatch.crasp.fragment import fragment
from circuitmatch.data.batch import encode
from circuitmatch.data.inputs import read_lines
from circuitmatch.data.names import shell_word
from circuitmatch.data.outputs import write_keeping
from circuitmatch.data.reading import spaced
from circuitmatch.data.vocab import BOS, Vocab
from circuitmatch.errors import InputError
from circuitmatch.tasks.registry import task_name
from circuitmatch.tasks.regular import language_of

# A wheel has them in the package, and a checkout beside it.
_EXAMPLES = [Path(__file__).parents[k] / "examples" for k in (1, 2)]


def run(
    program: ProgramPath,
    tokens: Annotated[list[str] | None, typer.Argument(help="One sequence.")] = None,
    inputs: InputsPath = None,
    column: Column = None,
    keep_empty: KeepEmpty = False,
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
    vocab = parsed.vocab or (known.get(name).vocab if (name := task_name(parsed)) else None)
    named = {symbol.name for symbol in parsed.literals()}
    lines, notes = {"the input": spaced(words, vocab, named)}, list[str]()
    if vocab and keep_empty and BOS not in vocab:
        # No model reads these, so position 0 can always be had.
        vocab = Vocab((*vocab.tokens, BOS), (*vocab.ids, max(vocab.ids) + 1))
    if inputs:
        lines, notes = read_lines(inputs, vocab, named, column, keep_empty)
    parsed = parsed.with_vocab(vocab := vocab or parsed.infer_vocab(lines.values()))
    result = parsed.run(encode(vocab, lines))
    for note in notes:
        typer.echo(f"Note: {note}", err=True)
    if as_json:
        typer.echo(json.dumps(display.to_json(result)))
        return
    console = Console(highlight=False)
    for part in display.to_terminal(parsed, result, trace, console.width):
        console.print(part, soft_wrap=isinstance(part, str), markup=False, emoji=False)


def check(
    program: ProgramPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Say which fragment of C-RASP holds PROGRAM, and what the theory then predicts.

    Example: circuitmatch check examples/aastar.crasp
    """
    parsed = load_program(program)
    language_of(parsed)  # The parser does not read the expression, and a fault in it shows here.
    found = fragment(parsed)
    predicted = {"ape": True, "nope": not found.needs_positions}
    typer.echo(
        json.dumps({"fragment": found.name, **asdict(found), **predicted})
        if as_json
        else str(found)
    )


def examples(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where they go.")] = Path(
        "examples"
    ),
) -> None:
    """Copy the example models, programs and notebooks to DIR, for the demo and the tutorial.

    Example: circuitmatch examples
    """
    source = next((x for x in _EXAMPLES if (x / "unique_copy.pt").is_file()), None)
    if source is None:
        raise InputError("this installation has no examples; install circuitmatch again")
    paths = (x for x in source.rglob("*") if x.is_file() and x.suffix != ".pyc")
    files = {folder / x.relative_to(source): x.read_bytes() for x in paths}
    write_keeping(files)
    model, program = (shell_word(str(folder / f"unique_copy.{x}")) for x in ("pt", "crasp"))
    typer.echo(f"Copied {len(files)} files to {folder}. For the demo, run:")
    typer.echo(f"circuitmatch analyze {model} {program} --out out/demo")


def tasks(
    name: Annotated[str | None, typer.Argument(help="Print this task's program.")] = None,
) -> None:
    """List the tasks, each with its program's fragment or the reason that it has none.

    Example: circuitmatch tasks sort > sort.crasp
    """
    if name:
        task = known.get(name)
        if (program := task.program) is None:
            raise InputError(f"{task.name} has no program: {task.no_program or 'none was given'}")
        typer.echo(program.source, nl=False)
        return
    width = max(map(len, known.names()))
    for task in map(known.get, known.names()):
        program = task.program
        status = (
            f"program: {fragment(program).name}"
            if program
            else f"no program: {task.no_program or 'none given'}"
        )
        typer.echo(f"{task.name:{width}}  {task.summary}\n{'':{width}}    {status}")
