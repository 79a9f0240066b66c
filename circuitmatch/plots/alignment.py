"""Steps against sites."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from circuitmatch.alignment.records import Report, ScoreRecord
from circuitmatch.plots.style import COLOURS, GREY, joined, new_axes, say
from circuitmatch.sites import Site

_MAX_COLUMNS = 24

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
            ink = "white" if record.strict > 0.6 else "black"
            ax.text(x, y - 0.1, f"{record.strict:.2f}", ha="center", va="center", color=ink, size=9)
            control = f"({record.control:.2f})"
            ax.text(x, y + 0.24, control, ha="center", va="center", color=ink, size=6.5, alpha=0.75)
    ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for step in report.steps:
        tested = {step.name, *step.tested_with}
        for y, row in enumerate(rows):
            if step.sites and set(row) == tested:
                corner = (columns.index(tuple(step.sites)) - 0.47, y - 0.46)
                line = "-" if step.verdict == "implemented" else "--"
                ax.add_patch(
                    Rectangle(corner, 0.94, 0.92, fill=False, ec=COLOURS[4], lw=2.5, ls=line)
                )
    labels = [joined(list(column), 4).replace(" + ", "\n+ ") for column in columns]
    ax.set_xticks(range(len(columns)), labels, size=8)
    ax.set_yticks(range(len(rows)), [joined(list(row)) for row in rows])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title("Does swapping the site do what swapping the step does?", loc="left")
    pairs = sorted({record.pairs for record in cells.values()})
    ax.set_xlabel(
        "Lowest of changed, unchanged and distinct agreement (control in brackets).\n"
        f"{pairs[0]}{f' to {pairs[-1]}' if len(pairs) > 1 else ''} held-out pairs. "
        "Outline: implemented; dashed: partial.",
        color=GREY,
        size=8,
    )
    return ax


def size(report: Report) -> tuple[float, float]:
    rows, columns, _ = _table(report)
    return max(1.6 + 0.62 * len(columns), 7), 1.7 + 0.48 * max(len(rows), 1)


def _table(report: Report) -> tuple[list[Key], list[Key], dict[tuple[Key, Key], ScoreRecord]]:
    """With too many sites, the credited ones stay, then outputs before inputs, by score."""
    cells = {(tuple(x.steps), tuple(x.sites)): x for x in report.scores if x.sites != ["embed"]}
    credited = {tuple(step.tested_at) for step in report.steps}
    best: dict[Key, float] = {}
    for (_, column), record in cells.items():
        best[column] = max(best.get(column, 0), record.strict)
    kept = sorted(best, key=lambda c: (c not in credited, Site.parse(c[0]).is_read, -best[c]))
    columns = kept[:_MAX_COLUMNS]
    if ("embed",) in credited:
        cells |= {(tuple(x.steps), ("embed",)): x for x in report.scores if x.sites == ["embed"]}
        columns.append(("embed",))
    columns.sort(key=lambda c: (Site.parse(c[-1]).depth, len(c), Site.parse(c[0])))
    return list(dict.fromkeys(row for row, _ in cells)), columns, cells
