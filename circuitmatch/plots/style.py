"""What the figures share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.text import Text

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"
GREY = "#777777"


def new_axes(size: tuple[float, float]) -> Axes:
    """Axes of a pyplot figure, so that a notebook shows them."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="#e6e6e6")
    ax.set_axisbelow(True)
    ax.set_ylim(-0.04, 1.04)


def plain(ax: Axes) -> Axes:
    """Names and tokens are text, whatever dollar signs they have."""
    for text in ax.findobj(Text):
        text.set_parse_math(False)
    return ax


def say(ax: Axes, message: str) -> Axes:
    ax.text(0.5, 0.5, message, ha="center", va="center", color=GREY, transform=ax.transAxes)
    ax.set_axis_off()
    return plain(ax)


def joined(names: Sequence[str], most: int = 3, by: str = " + ") -> str:
    rest = len(names) - most
    return by.join([*names[:most], *[f"{rest} more"] * (rest > 0)])
