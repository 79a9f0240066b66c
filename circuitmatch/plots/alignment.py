"""Steps against sites."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from circuitmatch.errors import InputError
from circuitmatch.experiment.criteria import PASSES
from circuitmatch.plots.style import COLOURS, caption, new_axes, plain, room, say
from circuitmatch.records.report import Report
from circuitmatch.records.scores import ScoreRecord
from circuitmatch.sites import Site, joined

_MAX_COLUMNS = 18
_MAX_ROWS = 20
_CELL = (0.62, 0.48)
"""Inches that a cell with all its figures takes."""
_DENSE_CELL = 0.17
_SMALLEST = 0.62
"""Figures shrink with their cells to this share of their size; below it, colour alone is left."""

Key = tuple[str, ...]


@dataclass(frozen=True)
class _Table:
    rows: list[Key]
    columns: list[Key]
    cells: dict[tuple[Key, Key], ScoreRecord]

    @property
    def size(self) -> tuple[float, float]:
        rows, columns = len(self.rows), len(self.columns)
        if max(rows, columns) > _MAX_ROWS + 4:
            return max(3 + _DENSE_CELL * columns, 8), 2.5 + _DENSE_CELL * rows
        return max(1.6 + _CELL[0] * columns, 7), 1.8 + _CELL[1] * max(rows, 1)


def plot_alignment(
    report: Report, ax: Axes | None = None, sites: Sequence[str] | None = None
) -> Axes:
    """Interchange scores with their controls. An outline marks the sites that are credited."""
    table = _table(report, sites)
    ax = ax or new_axes(table.size)
    if not table.cells:
        return say(ax, "No step could be tested by interchange")
    width, height = room(ax)
    if sites is None and (most := int(width / (_SMALLEST * _CELL[0]))) < _MAX_COLUMNS:
        table = _table(report, None, most)
    rows, columns = table.rows, table.columns
    scale = min(width / len(columns) / _CELL[0], height / len(rows) / _CELL[1], 1)
    is_dense = scale < _SMALLEST
    grid = np.full((len(rows), len(columns)), np.nan)
    for y, x in np.ndindex(grid.shape):
        if record := table.cells.get((rows[y], columns[x])):
            grid[y, x] = record.score
            _label(ax, x, y, record, 0 if is_dense else scale)
    ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    _outline(ax, report, table)
    labels = [
        "\n+ ".join(x) if len(x) <= 4 else f"{len(x)} sites\n{x[0]} to\n{x[-1]}" for x in columns
    ]
    if is_dense:
        labels = [joined(x, 1) for x in columns]
        ax.figure.colorbar(ax.images[-1], ax=ax, shrink=0.3, boundaries=np.linspace(0, 1, 11))
    small = 8 if is_dense else 8 * scale
    ax.set_xticks(range(len(columns)), labels, size=small, rotation=90 * is_dense)
    ax.set_yticks(range(len(rows)), [joined(x, by=", ") for x in rows], size=small + 2 * scale**2)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    title = "Does swapping the site do what swapping the step does?"
    ax.set_title(title if width > 4.8 else "Interchange scores", loc="left")
    caption(ax, _caption(table, is_dense))
    return plain(ax)


def size(report: Report) -> tuple[float, float]:
    return _table(report).size


def _only_answer(record: ScoreRecord) -> bool:
    return record.strict < PASSES.level <= record.score


def _label(ax: Axes, x: int, y: int, record: ScoreRecord, scale: float) -> None:
    def write(drop: float, text: str, size: float) -> None:
        ink = "white" if record.score > 0.6 else "black"
        ax.text(x, y + drop, text, ha="center", va="center", color=ink, size=size)

    mark = "†" if _only_answer(record) else ""
    if scale:
        write(-0.12, f"{record.score:.2f}{mark}", 9 * scale)
        write(0.24, f"{record.chance:.2f} {record.control:.2f}".replace("0.", "."), 6.5 * scale)
    elif mark:
        write(0, mark, 7)


def _outline(ax: Axes, report: Report, table: _Table) -> None:
    for step in (*report.steps, *report.parts):
        tested, column = {step.name, *step.tested_with}, tuple(step.tested_at)
        for y, row in enumerate(table.rows):
            if step.sites and set(row) == tested and column in table.columns:
                corner = (table.columns.index(column) - 0.47, y - 0.46)
                line = ":" if step.in_subspace else "-" if step.verdict == "implemented" else "--"
                ax.add_patch(
                    Rectangle(corner, 0.94, 0.92, fill=False, ec=COLOURS[4], lw=2.5, ls=line)
                )


def _caption(table: _Table, is_dense: bool) -> str:
    shown = [
        x for key, x in table.cells.items() if key[0] in table.rows and key[1] in table.columns
    ]
    low, high = min(x.pairs for x in shown), max(x.pairs for x in shown)
    controls = "the table has its controls" if is_dense else "under it, chance and shuffled weights"
    bases = f"{low} to {high}" if high > low else str(low)
    caption = (
        f"IIA on {bases} held-out bases; {controls}. Steps in one row are one variable. "
        "Outline: implemented; dashed: partial; dotted: only a subspace of the site."
    )
    if any(map(_only_answer, shown)):
        caption += " † Fails where the output should not be the source's own."
    return caption


def _table(report: Report, sites: Sequence[str] | None = None, most: int = _MAX_COLUMNS) -> _Table:
    """Choose the cells to draw.

    With too many sites, the credited ones stay, then outputs before inputs, by score.
    """
    steps = (*report.steps, *report.parts)
    cells = {(tuple(x.steps), tuple(x.sites)): x for x in report.scores}
    credited = {tuple(step.tested_at) for step in steps if step.tested_at}
    best: dict[Key, float] = {}
    for (_, column), record in cells.items():
        if column != ("embed",) or column in credited:
            best[column] = max(best.get(column, 0), record.strict)
    kept = sorted(best, key=lambda c: (c not in credited, Site.parse(c[0]).is_read, -best[c]))
    columns = kept[: max(most, len(credited), 1)]
    columns.sort(key=lambda c: (Site.parse(c[-1]).depth, len(c), Site.parse(c[0])))
    if sites is not None:
        known = {"+".join(column): column for _, column in cells}
        if not sites or not set(sites) <= known.keys():
            raise InputError(f"sites must be a list of some of {', '.join(list(known)[:40])}")
        columns = [known[x] for x in sites]
    rows = list(dict.fromkeys(row for row, _ in cells))
    if len(rows) > _MAX_ROWS:
        tested = [{x.name, *x.tested_with} for x in steps]
        rows = [row for row in rows if set(row) in tested]
    return _Table(rows, columns, cells)
