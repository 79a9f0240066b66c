"""What the figures share."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text

from circuitmatch.plots.fonts import add_fonts, drawable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"
GREY = "#777777"


def new_axes(size: tuple[float, float]) -> Axes:
    """Return axes of a pyplot figure, so that a notebook shows them."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def room(ax: Axes) -> tuple[float, float]:
    """Return about how many inches the axes will have inside their labels, once laid out."""
    width, height = (x / ax.figure.dpi for x in ax.figure.bbox.size)
    if (spec := ax.get_subplotspec()) is None:
        return width * ax.get_position().width, height * ax.get_position().height
    grid = spec.get_gridspec()
    across, down = np.array(grid.get_width_ratios()), np.array(grid.get_height_ratios())
    return (
        width * across[spec.colspan].sum() / across.sum() - 1.2,
        height * down[spec.rowspan].sum() / down.sum() - 1,
    )


def caption(ax: Axes, text: str) -> None:
    ax.set_xlabel(textwrap.fill(text, max(int(17 * room(ax)[0]), 36)), color=GREY, size=8)


def tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="#e6e6e6")
    ax.set_axisbelow(True)
    ax.set_ylim(-0.04, 1.04)


def plain(ax: Axes) -> Axes:
    """Make names and tokens plain text, whatever dollar signs or letters they have."""
    for axis in (ax.xaxis, ax.yaxis):
        # An axis writes its labels anew each time that it is drawn.
        labels = [x.get_text() for x in axis.get_ticklabels()]
        if (shown := [*map(drawable, labels)]) != labels:
            axis.set_ticklabels(shown)
    for text in ax.findobj(Text):
        text.set_parse_math(False)
        text.set_text(drawable(text.get_text()))
        add_fonts(text)
    return ax


def say(ax: Axes, message: str) -> Axes:
    ax.text(0.5, 0.5, message, ha="center", va="center", color=GREY, transform=ax.transAxes)
    ax.set_axis_off()
    return plain(ax)
