"""Steps against sites."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from circuitmatch.alignment.records import Report, ScoreRecord
from circuitmatch.plots.style import COLOURS, GREY, joined, new_axes, plain, say
from circuitmatch.sites import Site

_MAX_COLUMNS = 18
_MAX_ROWS = 20

Key = tuple[str, ...]


def plot_alignment(report: Report, ax: Axes | None = None) -> Axes:
    """Interchange scores with their controls. An outline marks the sites that are credited."""
    ax = ax or new_axes(size(report))
    rows, columns, cells = _table(report)
    if not cells:
        return say(ax, "No step could be tested by interchange")
    grid = np.full((len(rows), len(columns)), np.nan)
    for y, x in np.ndindex(grid.shape):
        if record := cells.get((rows[y], columns[x])):
            grid[y, x] = record.strict
            if max(grid.shape) > _MAX_ROWS + 4:
                continue
            ink = "white" if record.strict > 0.6 else "black"
            ax.text(x, y - 0.1, f"{record.strict:.2f}", ha="center", va="center", color=ink, size=9)
            control = f"({record.control:.2f})"
            ax.text(x, y + 0.24, control, ha="center", va="center", color=ink, size=6.5, alpha=0.75)
    ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for step in (*report.steps, *report.parts):
        tested = {step.name, *step.tested_with}
        for y, row in enumerate(rows):
            if step.sites and set(row) == tested and tuple(step.tested_at) in columns:
                corner = (columns.index(tuple(step.tested_at)) - 0.47, y - 0.46)
                line = ":" if step.in_subspace else "-" if step.verdict == "implemented" else "--"
                ax.add_patch(
                    Rectangle(corner, 0.94, 0.92, fill=False, ec=COLOURS[4], lw=2.5, ls=line)
                )
    labels = [
        "\n+ ".join(x) if len(x) <= 4 else f"{len(x)} sites\n{x[0]} to\n{x[-1]}" for x in columns
    ]
    if is_dense := max(grid.shape) > _MAX_ROWS + 4:
        labels = [joined(list(x), 1) for x in columns]
        ax.figure.colorbar(ax.images[-1], ax=ax, shrink=0.3, boundaries=np.linspace(0, 1, 11))
    ax.set_xticks(range(len(columns)), labels, size=8, rotation=90 * is_dense)
    ax.set_yticks(range(len(rows)), [joined(list(row)) for row in rows], size=10 - 2 * is_dense)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title("Does swapping the site do what swapping the step does?", loc="left")
    pairs = sorted({record.pairs for record in cells.values()})
    controls = "controls are in the table" if is_dense else "control in brackets"
    ax.set_xlabel(
        f"Lowest of changed, unchanged and distinct agreement ({controls}).\n"
        f"{pairs[0]}{f' to {pairs[-1]}' if len(pairs) > 1 else ''} held-out pairs. "
        "Outline: implemented; dashed: partial; dotted: only a subspace of the site.",
        color=GREY,
        size=8,
    )
    return plain(ax)


def size(report: Report) -> tuple[float, float]:
    rows, columns, _ = _table(report)
    if max(len(rows), len(columns)) > _MAX_ROWS + 4:
        return max(3 + 0.17 * len(columns), 8), 2.5 + 0.17 * len(rows)
    return max(1.6 + 0.62 * len(columns), 7), 1.7 + 0.48 * max(len(rows), 1)


def _table(report: Report) -> tuple[list[Key], list[Key], dict[tuple[Key, Key], ScoreRecord]]:
    """With too many sites, the credited ones stay, then outputs before inputs, by score."""
    cells = {(tuple(x.steps), tuple(x.sites)): x for x in report.scores if x.sites != ["embed"]}
    credited = {tuple(step.tested_at) for step in (*report.steps, *report.parts)}
    best: dict[Key, float] = {}
    for (_, column), record in cells.items():
        best[column] = max(best.get(column, 0), record.strict)
    kept = sorted(best, key=lambda c: (c not in credited, Site.parse(c[0]).is_read, -best[c]))
    columns = kept[: max(_MAX_COLUMNS, len(credited))]
    if ("embed",) in credited:
        cells |= {(tuple(x.steps), ("embed",)): x for x in report.scores if x.sites == ["embed"]}
        columns.append(("embed",))
    columns.sort(key=lambda c: (Site.parse(c[-1]).depth, len(c), Site.parse(c[0])))
    rows = list(dict.fromkeys(row for row, _ in cells))
    if len(rows) > _MAX_ROWS:
        tested = [{x.name, *x.tested_with} for x in (*report.steps, *report.parts)]
        rows = [row for row in rows if set(row) in tested]
    return rows, columns, cells
