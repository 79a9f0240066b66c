"""Each head's and MLP's share of a step, by layer."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.errors import InputError
from circuitmatch.plots.style import caption, new_axes, plain, room
from circuitmatch.records.report import Report, StepRecord
from circuitmatch.sites import Site, joined

_CELL = 0.42
"""Inches that a cell takes, if its share is to be written in it."""
_WIDEST, _PAGE = 6.0, 11.0
_MOST_PANELS = 9


def shared_steps(report: Report) -> list[StepRecord]:
    """Return the steps that have shares, one for each variable."""
    found: dict[frozenset[str], StepRecord] = {}
    for step in (*report.steps, *report.parts):
        if step.shapley:
            found.setdefault(frozenset([step.name, *step.indistinguishable_from]), step)
    return list(found.values())


def plot_shares(report: Report, step: str, ax: Axes | None = None) -> Axes:
    """Plot a row for each layer. A site outside the step's location is left blank."""
    steps = {x.name: x for x in (*report.steps, *report.parts) if x.shapley}
    if step not in steps:
        raise InputError(f"{step} has no shares; the steps that do: {', '.join(steps) or 'none'}")
    ax, record, model = ax or new_axes(_size(report)), steps[step], report.model
    grid = np.full((model.layers, model.heads + 1), np.nan)
    for name, share in record.shapley.items():
        site = Site.parse(name)
        if site.owner:
            grid[site.layer, site.head] = share
        elif site.kind == "mlp":
            grid[site.layer, -1] = share
    most = max(map(abs, record.shapley.values()))
    image = ax.imshow(grid, cmap="RdBu", vmin=-most, vmax=most, aspect="auto", origin="lower")
    if room(ax)[0] >= 0.7 * _CELL * grid.shape[1]:
        for layer, column in np.argwhere(~np.isnan(grid)):
            share = grid[layer, column]
            ink = "white" if abs(share) > 0.6 * most else "black"
            ax.text(column, layer, f"{share:.2f}", ha="center", va="center", color=ink, size=7)
    else:
        ax.figure.colorbar(image, ax=ax, shrink=0.6)
    ax.set_xticks(range(grid.shape[1]), [*(f"H{x}" for x in range(model.heads)), "MLP"], size=7)
    ax.set_yticks(range(model.layers), [f"L{x}" for x in range(model.layers)], size=7)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_facecolor("#e4e4e4")
    named = joined([step, *record.tested_with], 3, ", ")
    ax.set_title(f"Shares of {named} ({record.verdict})", loc="left", size=10)
    if widest := max(record.shapley_margin.values(), default=0):
        caption(ax, f"The widest 95% interval is ± {widest:.2f}.")
    return plain(ax)


def panels(report: Report) -> Figure:
    """Draw the shares of each variable, of which there must be one."""
    steps, (width, height) = shared_steps(report)[:_MOST_PANELS], _size(report)
    columns = min(int(_PAGE / width), len(steps))
    rows = -(-len(steps) // columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for ax, step in zip(axes, steps, strict=False):
        plot_shares(report, step.name, ax)
    for ax in axes[len(steps) :]:
        ax.set_axis_off()
    return figure


def _size(report: Report) -> tuple[float, float]:
    width = float(np.clip(1.2 + _CELL * (report.model.heads + 1), 3.4, _WIDEST))
    return width, 1.0 + min(0.3 * report.model.layers, _WIDEST)
