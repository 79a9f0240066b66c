"""A trace as plain data, and as tables for a terminal or a notebook."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from circuitmatch.crasp.program import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.trace import Trace

_SHOWN_MEMBERS = 6
_SHOWN_SEQUENCES = 3


def to_plain(trace: Trace, sequence: int) -> dict[str, Any]:
    """Each step's value at each token. A family gives `{"a,b": value}` for members not zero."""
    cells = trace.batch.cells(np.array([sequence]))
    steps: dict[str, Any] = {}
    for name, step in trace.steps.items():
        if not step.indices:
            steps[name] = trace.at(name, cells).tolist()
            continue
        found, values = trace.members(name, cells)
        columns = [found.bound[index.name] for index in step.indices]
        steps[name] = [{} for _ in cells]
        for row in np.lexsort(columns[::-1]):
            member = ",".join(trace.batch.vocab.tokens[column[row]] for column in columns)
            steps[name][found.origin[row]][member] = values[row].item()
    return steps


def to_json(trace: Trace) -> list[dict[str, Any]]:
    return [{"accepts": x, "steps": to_plain(trace, n)} for n, x in enumerate(trace.accepts)]


def to_terminal(program: Program, trace: Trace, full: bool, width: int) -> Iterator[str | Table]:
    """For each sequence a line with its outcome, after its table if `full`."""
    predicted = _predicted(program, trace)
    last = program.steps[-1].name
    for n, accepts in enumerate(trace.accepts):
        cells = trace.batch.cells(np.array([n]))
        own = [predicted.get(cell, "") for cell in cells]
        if full:
            for table in _tables(trace, n, {"predicts": own} if predicted else {}, width):
                yield from (table, "")
        outcome = [] if accepts is None else [f"{last} is {str(accepts).lower()}"]
        if program.outputs or predicted:
            outcome.append(f"predicts {' '.join(filter(None, own)) or 'nothing'}")
        final = outcome or [f"{last} is {_cell(to_plain(trace, n)[last][-1], {})}"]
        verdict = {True: "accept: ", False: "reject: ", None: ""}[accepts]
        yield f"{verdict}{' '.join(trace.batch.tokens(n))}  ->  {'; '.join(final)}"


def _predicted(program: Program, trace: Trace) -> dict[int, str]:
    """The output at each scored cell: a token, or a set in braces."""
    predicts = program.outputs or (program.classes and not program.steps[-1].is_boolean)
    if not predicts or (program.scoring and program.scoring.mode == "label"):
        return {}
    readout = Readout.of(program)
    cells = np.flatnonzero(readout.scored(trace))
    predictions = readout.predictions(trace, cells)
    return {cell: readout.describe(predictions, row) for row, cell in enumerate(cells.tolist())}


def to_html(trace: Trace) -> str:
    """A table for each of the first few sequences, with one row a step."""
    tables = []
    for n in range(min(len(trace.batch), _SHOWN_SEQUENCES)):
        rows = (
            f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(x)}</td>' for x in texts)}</tr>"
            for part in _columns(trace, n)
            for name, texts in part.items()
        )
        tables.append(f"<table>{''.join(rows)}</table>")
    more = len(trace.batch) - len(tables)
    return "".join(tables) + f"<p>and {more:,} more sequences</p>" * bool(more)


def _columns(trace: Trace, sequence: int) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Positions and tokens; and the steps."""
    cells = trace.batch.cells(np.array([sequence]))
    fixed = {"i": [str(i) for i in trace.batch.position[cells]]}
    fixed["token"] = trace.batch.tokens(sequence)
    columns = {}
    for name, values in to_plain(trace, sequence).items():
        indices = ",".join(index.name for index in trace.steps[name].indices)
        before: list[Any] = [{}, *values[:-1]]
        columns[f"{name}[{indices}]" if indices else name] = list(map(_cell, values, before))
    return fixed, columns


def _tables(trace: Trace, sequence: int, extra: dict[str, list[str]], width: int) -> list[Table]:
    """One row a token and one column a step, split into tables that fit the width."""
    fixed, columns = _columns(trace, sequence)

    def size(column: tuple[str, list[str]]) -> int:
        return 3 + max(map(cell_len, [column[0], *column[1]]))

    pages: list[list[tuple[str, list[str]]]] = []
    for column in [*columns.items(), *extra.items()]:
        if not pages or sum(map(size, [*pages[-1], column])) > width:
            pages.append(list(fixed.items()))
        pages[-1].append(column)
    tables = []
    for page in pages:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title, _ in page:
            table.add_column(Text(title), overflow="fold")
        for row in zip(*(texts for _, texts in page), strict=True):
            table.add_row(*map(Text, row))
        tables.append(table)
    return tables


def _cell(value: Any, before: Any) -> str:
    if isinstance(value, bool):
        return "T" if value else "."
    if isinstance(value, int):
        return str(value)
    # A large family shows what is new first, so that the cut hides only what was seen above.
    members = list(value)
    if len(members) > _SHOWN_MEMBERS:
        members.sort(key=lambda member: before.get(member) == value[member])
    words = [m if value[m] is True else f"{m}={value[m]}" for m in members[:_SHOWN_MEMBERS]]
    more = len(members) - len(words)
    return " ".join(words) + (f" +{more}" if more else "") or "."
