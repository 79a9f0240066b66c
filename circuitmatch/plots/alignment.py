"""Steps against sites."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from circuitmatch.errors import InputError
from circuitmatch.experiment.criteria import PASSES
from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    caption,
    new_axes,
    plain,
    room,
    say,
    title,
    wrapped,
)
from circuitmatch.records.report import Report, StepRecord
from circuitmatch.records.scores import ScoreRecord
from circuitmatch.sites import Site, counted

_MOST_ROWS = 20
_NAMES = 0.85
"""The inches that the names of steps take."""
_NUMBERED, _NARROWEST = 0.24, 0.11
"""The inches of a cell that has its score written in it, and of any."""

Key = tuple[str, ...]
_OWN: Key = ()
"""The column that has each step's score at its whole location."""


@dataclass(frozen=True)
class _Table:
    rows: list[Key]
    columns: list[Key]
    cells: dict[tuple[Key, Key], ScoreRecord]
    singles: int
    """The number of sites that were patched alone."""


def plot_alignment(
    report: Report, ax: Axes | None = None, sites: Sequence[str] | None = None
) -> Axes:
    """Plot interchange scores. An outline marks the sites that are credited."""
    ax = ax or new_axes(size(report))
    width = room(ax)[0] - _NAMES
    table = _table(report, sites, max(int(width / _NARROWEST) - 3, 2))
    if not table.cells:
        return say(ax, "No step could be tested by interchange")
    rows, columns = table.rows, table.columns
    is_numbered = width / len(columns) >= _NUMBERED
    grid = np.full((len(rows), len(columns)), np.nan)
    for y, x in np.ndindex(grid.shape):
        if record := table.cells.get((rows[y], columns[x])):
            grid[y, x] = record.score
            _label(ax, x, y, record, is_numbered)
    image = ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    if not is_numbered:
        bar = ax.figure.colorbar(image, ax=ax, boundaries=np.linspace(0, 1, 11), ticks=[0, 1])
        bar.outline.set_visible(False)
    if columns[0] == _OWN:
        ax.axvline(0.5, color="white", lw=3)
    _outline(ax, report, table)
    labels = [counted(x) or "its location" for x in columns]
    is_upright = width / len(columns) < 0.055 * max(map(len, labels))
    ax.set_xticks(range(len(columns)), labels, size="small", rotation=90 * is_upright)
    ax.set_yticks(range(len(rows)), [_name(x) for x in rows], size="small")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    title(ax, "IIA of each step at each site", _NAMES)
    caption(ax, _caption(table, sites is None), _NAMES + 0.3)
    return plain(ax)


def size(report: Report) -> tuple[float, float]:
    lines = max((_name(x).count("\n") + 1 for x in _rows(report)), default=1)
    return COLUMN, 1.6 + max(0.11 * lines + 0.04, 0.22) * len(_rows(report))


def _name(row: Key) -> str:
    return wrapped(", ".join(row), 1.2 * _NAMES)


def _only_answer(record: ScoreRecord) -> bool:
    return record.strict < PASSES.level <= record.score


def _label(ax: Axes, x: int, y: int, record: ScoreRecord, is_numbered: bool) -> None:
    text = f"{record.score:.2f}" if is_numbered else ""
    if _only_answer(record):
        text += "†"
    if text:
        ink = "white" if record.score > 0.6 else "black"
        ax.text(x, y, text, ha="center", va="center", color=ink, size="small")


def _is_of(step: StepRecord, row: Key) -> bool:
    return set(row) == {step.name, *step.tested_with}


def _outline(ax: Axes, report: Report, table: _Table) -> None:
    for step in (x for x in (*report.steps, *report.parts) if x.sites):
        column = _OWN if _OWN in table.columns else tuple(step.tested_at)
        for y, row in enumerate(table.rows):
            if _is_of(step, row) and column in table.columns:
                corner = (table.columns.index(column) - 0.47, y - 0.46)
                line = ":" if step.in_subspace else "-" if step.verdict == "implemented" else "--"
                box = Rectangle(corner, 0.94, 0.92, fill=False, ec=COLOURS[4], lw=1.5, ls=line)
                ax.add_patch(box)
                box.set_zorder(3)


def _caption(table: _Table, chose_sites: bool) -> str:
    shown = [
        x for key, x in table.cells.items() if key[0] in table.rows and key[1] in table.columns
    ]
    low, high = min(x.pairs for x in shown), max(x.pairs for x in shown)
    bases = f"{low} to {high}" if high > low else str(low)
    said = f"On {bases} held-out bases; at most {max(x.control for x in shown):.2f} with shuffled "
    said += "weights. Outline: credited; dashed if partial, dotted if a subspace."
    drawn = sum(len(x) == 1 for x in table.columns)
    if chose_sites and drawn < table.singles:
        said += f" These are the best {drawn} of {table.singles} sites."
    if any(map(_only_answer, shown)):
        said += " † Holds only the answer."
    return said


def _rows(report: Report) -> list[Key]:
    rows = list(dict.fromkeys(tuple(x.steps) for x in report.scores))
    if len(rows) <= _MOST_ROWS:
        return rows
    return [row for row in rows if any(_is_of(x, row) for x in (*report.steps, *report.parts))]


def _table(report: Report, sites: Sequence[str] | None, most: int) -> _Table:
    """Choose the cells to draw: those `sites`, or else the `most` single ones that score best.

    A location that is more than a whole site then gets a column apart.
    """
    rows, cells = _rows(report), {(tuple(x.steps), tuple(x.sites)): x for x in report.scores}
    if sites is not None:
        known = {"+".join(column): column for _, column in cells}
        if not sites or not set(sites) <= known.keys():
            raise InputError(f"sites must be a list of some of {', '.join(list(known)[:40])}")
        return _Table(rows, [known[x] for x in sites], cells, 0)
    tested = [x for x in (*report.steps, *report.parts) if x.tested_at]
    located = {tuple(x.tested_at) for x in tested}
    best: dict[Key, float] = {}
    for (_, column), record in cells.items():
        is_output = column != ("embed",) and not Site.parse(column[0]).is_read
        if len(column) == 1 and (is_output or column in located):
            best[column] = max(best.get(column, 0), record.strict)
    columns = sorted(best, key=lambda x: (x not in located, -best[x]))[:most]
    columns.sort(key=lambda x: Site.parse(x[0]))
    if not located <= set(columns):
        columns.insert(0, _OWN)
        for step in tested:
            for row in (x for x in rows if _is_of(step, x)):
                if own := cells.get((row, tuple(step.tested_at))):
                    cells[row, _OWN] = own
    return _Table(rows, columns, cells, len(best))
