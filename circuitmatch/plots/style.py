"""What the figures share."""

import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from circuitmatch.plots.fonts import add_fonts, drawable

Size = tuple[float, float]

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"
GREY = "#666666"
COLUMN = 3.15
"""The inches of a column in a paper that has two. Figures are saved at this width."""
POINTS = 7.5
"""The size of their type. Sizes in the plots are relative, so that on a user's axes they follow
the user's settings."""
IN_A_COLUMN: Any = {
    "font.size": POINTS,
    "axes.titlesize": "medium",
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
}


def figure_of(draw: Callable[[Axes], Any], size: Size) -> Figure:
    """Draw a figure for a paper. Pyplot does not hold it, so nothing needs closing."""
    with matplotlib.rc_context(IN_A_COLUMN):
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
    return figure


def new_axes(size: Size) -> Axes:
    """Return axes of a pyplot figure, so that a notebook shows them, in the user's size of type."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=np.multiply(size, _zoom()), layout="constrained")[1]


def room(ax: Axes) -> Size:
    """Return the inches that the axes have with their labels, as if the type were `POINTS`."""
    width, height = (x / ax.figure.dpi / _zoom() for x in ax.figure.bbox.size)
    if (spec := ax.get_subplotspec()) is None:
        return width * ax.get_position().width, height * ax.get_position().height
    grid = spec.get_gridspec()
    across, down = np.array(grid.get_width_ratios()), np.array(grid.get_height_ratios())
    return (
        width * across[spec.colspan].sum() / across.sum(),
        height * down[spec.rowspan].sum() / down.sum(),
    )


def wrapped(text: str, inches: float) -> str:
    """Break a text into lines of about this width."""
    return textwrap.fill(text, max(int(inches * 72 / (0.56 * POINTS)), 8))


def title(ax: Axes, text: str, margin: float = 0.5) -> None:
    """Set a title that fits. `margin` is about what the labels on the left take."""
    ax.set_title(wrapped(text, room(ax)[0] - margin), loc="left")


def caption(ax: Axes, text: str, margin: float = 0.5) -> None:
    ax.set_xlabel(wrapped(text, 1.2 * (room(ax)[0] - margin)), color=GREY, size="small")


def legend(ax: Axes, lines_below: float, columns: int = 2) -> None:
    """Put the legend beside wide axes, and else under their `lines_below` lines of labels."""
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 1.8}
    if room(ax)[0] > 1.5 * COLUMN:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), **style)
        return
    style |= {"borderaxespad": 1.5 * lines_below + 1.2, "ncols": columns, "columnspacing": 1}
    ax.legend(loc="upper center", bbox_to_anchor=(0.45, 0), **style)


def _zoom() -> float:
    return float(matplotlib.rcParams["font.size"]) / POINTS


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
