"""What the figures share. Each is as wide as a paper's text column, and states its point."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.experiment.estimate import share_of

WIDTH = 5.5
STYLE: Any = {
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize", "figure.labelsize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
}


def headed(point: str, height: float, note: str = "") -> Figure:
    """With its point above it, and a note on how to read it below."""
    figure = Figure((WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(point, 72), x=0.01, ha="left", weight="bold", size=9)
    if note:
        figure.supxlabel(textwrap.fill(note, 104), x=0.01, ha="left", size=7, color="#444444")
    return figure


def band(ax: Axes, x: Any, share: Any, n: Any, **style: Any) -> None:
    """Plot a share with its 95% interval."""
    ax.plot(x, share, **style)
    ends = np.array(
        [share_of(round(p * k), int(k)).interval for p, k in zip(share, n, strict=True)]
    )
    ax.fill_between(x, ends[:, 0], ends[:, 1], color=style["color"], alpha=0.2, lw=0)
