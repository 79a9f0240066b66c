"""A trace as plain data, and as tables for a terminal or a notebook."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from circuitmatch.crasp.program import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.texts import Column, texts_of
from circuitmatch.crasp.trace import Trace


def to_json(trace: Trace) -> list[dict[str, Any]]:
    return [{"accepts": x, "steps": trace.plain(n)} for n, x in enumerate(trace.accepts)]


def to_terminal(program: Program, trace: Trace, full: bool, width: int) -> Iterator[str | Table]:
    """Yield for each sequence a line with its outcome, after its table if `full`."""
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
        final = outcome or [f"{last} is {texts_of(trace.plain(n)[last][-1:])[0]}"]
        verdict = {True: "accept: ", False: "reject: ", None: ""}[accepts]
        yield f"{verdict}{' '.join(trace.batch.tokens(n))}  ->  {'; '.join(final)}"


def _predicted(program: Program, trace: Trace) -> dict[int, str]:
    """Return the output at each scored cell: a token, or a set in braces."""
    predicts = program.outputs or (program.classes and not program.steps[-1].is_boolean)
    if not predicts or (program.scoring and program.scoring.mode == "label"):
        return {}
    readout = Readout.of(program)
    cells = np.flatnonzero(readout.scored(trace))
    predictions = readout.predictions(trace, cells)
    return {cell: readout.describe(predictions, row) for row, cell in enumerate(cells.tolist())}


def _tables(trace: Trace, sequence: int, extra: dict[str, list[str]], width: int) -> list[Table]:
    """Return one row a token and one column a step, split into tables that fit the width."""
    position, token, *columns = trace.columns(sequence)

    def size(column: Column) -> int:
        return 3 + max(map(cell_len, [column[0], *column[1]]))

    pages: list[list[Column]] = []
    for column in [*columns, *extra.items()]:
        if not pages or sum(map(size, [*pages[-1], column])) > width:
            pages.append([position, token])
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
