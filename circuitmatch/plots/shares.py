"""Each head's and MLP's share of a step, as a grid of layers by heads."""

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from circuitmatch.errors import InputError
from circuitmatch.plots.style import COLUMN, GREY, caption, new_axes, plain, room, title, wrapped
from circuitmatch.records.report import Report, StepRecord
from circuitmatch.sites import Site

Grid = Float[np.ndarray, "layer column"]
"""A column for each head, and the last for the MLP. A site outside the location is NaN."""

_COLOURS = colormaps["RdBu"].with_extremes(bad="#dcdcdc")
_NUMBERED = 0.21
"""The inches that a cell needs, if its share is to be written in it."""
_AXIS = 0.35


def alike(report: Report) -> list[list[StepRecord]]:
    """Return the steps that were tested, joined where they would have the same grid."""
    found: list[list[StepRecord]] = []
    for steps in (x for x in report.variables if x[0].verdict != "untestable"):
        own = steps[0].verdict, steps[0].shapley
        if same := next((x for x in found if (x[0].verdict, x[0].shapley) == own), None):
            same += steps
        else:
            found.append(steps)
    # A count needs no mention beside the step that it is written in.
    return [[x for x in steps if x.within not in {y.name for y in steps}] for steps in found]


def grid(report: Report, step: StepRecord) -> Grid:
    found = np.full((report.model.layers, report.model.heads + 1), np.nan)
    for name, share in step.shapley.items():
        site = Site.parse(name)
        if site.owner:
            found[site.layer, site.head] = share
        elif site.kind == "mlp":
            found[site.layer, -1] = share
    return found


def greatest(step: StepRecord) -> float:
    """Return the share that gets the darkest shade. Among 144 heads, that may be 0.1."""
    return max(map(abs, step.shapley.values()), default=0) or 1


def shade(share: float, most: float) -> tuple[str, str]:
    """Return the colour of a cell, and one that can be read on it."""
    ink = "white" if abs(share) > 0.6 * most else "black"
    return to_hex(_COLOURS(0.5 + 0.45 * share / most)), ink


def plot_shares(report: Report, step: str, ax: Axes | None = None) -> Axes:
    """Plot a row for each layer, the first at the top. A site outside the location is grey."""
    steps = {x.name: x for x in (*report.steps, *report.parts) if x.shapley}
    if step not in steps:
        raise InputError(f"{step} has no shares; the steps that do: {', '.join(steps) or 'none'}")
    ax, record = ax or new_axes((COLUMN, _height(report, 1))), steps[step]
    _draw(ax, report, [record, *(steps[x] for x in record.tested_with if x in steps)])
    if widest := max(record.shapley_margin.values(), default=0):
        caption(ax, f"The widest 95% interval is ± {widest:.2f}.")
    return plain(ax)


def panels(report: Report) -> Figure:
    """Draw a grid for each variable that has shares, of which there must be one."""
    variables = [x for x in alike(report) if x[0].shapley]
    fits_twice = _AXIS + _NUMBERED * (report.model.heads + 1) <= COLUMN / 2
    columns = 2 if len(variables) > 1 and (fits_twice or len(variables) > 3) else 1
    rows = -(-len(variables) // columns)
    figure = Figure((COLUMN, 0.35 + _height(report, columns) * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for ax, steps in zip(axes, variables, strict=False):
        plain(_draw(ax, report, steps))
    for ax in axes[len(variables) :]:
        ax.set_axis_off()
    note = "Each site's share of the step. Grey sites have none."
    if widest := max(max(x[0].shapley_margin.values(), default=0) for x in variables):
        note += f" The widest 95% interval is ± {widest:.2f}."
    figure.supxlabel(wrapped(note, 1.15 * COLUMN), size="small", color=GREY)
    return figure


def _draw(ax: Axes, report: Report, steps: list[StepRecord]) -> Axes:
    step, model = steps[0], report.model
    shares, most = grid(report, step), greatest(step)
    reach = most / 0.9
    mesh = ax.pcolormesh(shares, cmap=_COLOURS, vmin=-reach, vmax=reach, ec="white", lw=0.5)
    cell = (room(ax)[0] - _AXIS) / shares.shape[1]
    if cell >= _NUMBERED:
        for layer, column in np.argwhere(~np.isnan(shares)):
            share = shares[layer, column]
            number, ink = f"{share:z.2f}".replace("0.", "."), shade(share, most)[1]
            style = {"ha": "center", "va": "center", "color": ink, "size": "small"}
            ax.text(column + 0.5, layer + 0.5, number, fontdict=style)
    else:
        ends = np.linspace(min(0, *step.shapley.values()), most, 32)
        bar = ax.figure.colorbar(mesh, ax=ax, boundaries=ends, ticks=[0, most], format="%.2f")
        bar.ax.tick_params(labelsize="small", length=0)
        bar.outline.set_visible(False)
    every = int(np.ceil(0.16 / cell))
    heads = [*range(0, model.heads - (every > 1), every)]
    labels = [f"H{x}" if cell >= _NUMBERED else str(x) for x in heads]
    ax.set_xticks(np.array([*heads, model.heads]) + 0.5, [*labels, "MLP"], size="small")
    layers = range(0, model.layers, every)
    ax.set_yticks(np.array(layers) + 0.5, [f"L{x}" for x in layers], size="small")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.invert_yaxis()
    named = ", ".join(x.name for x in steps)
    title(ax, named if step.verdict == "implemented" else f"{named} ({step.verdict})", _AXIS)
    return ax


def _height(report: Report, columns: int) -> float:
    cell = (COLUMN / columns - _AXIS) / (report.model.heads + 1)
    return 0.55 + min(0.85 * cell, 0.22) * report.model.layers
