"""Probes by layer."""

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    GREY,
    new_axes,
    plain,
    room,
    say,
    tidy,
    wrapped,
)
from circuitmatch.records.report import Report
from circuitmatch.sites import Site

_A_LABEL = 0.11
"""The inches that each site takes."""


def plot_probes(
    report: Report, step: str, encoding: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot one step's probe at each site, by default in its first encoding.

    Below 0 is drawn at 0.
    """
    ax = ax or new_axes((COLUMN, 2.2))
    own = [x for x in report.probes if x.step == step]
    records = [x for x in own if x.encoding == (encoding or own[0].encoding)]
    if not records:
        return say(ax, f"No probe of {step}")
    most = int((room(ax)[0] - 0.4) / _A_LABEL)
    if len(records) > most:
        # With many sites, the residual stream shows where the step appears.
        records = [x for x in records if Site.parse(x.site).kind in ("embed", "post")]
    places = np.arange(len(records))
    for field, style in _STYLES.items():
        values = np.array([getattr(x, field) for x in records], dtype=float)
        ax.plot(places, values.clip(min=0), **style)
    tidy(ax)
    every = 1 + len(records) // (most + 1)
    ax.set_xticks(places[::every], [x.site for x in records[::every]], rotation=90, size="small")
    first = records[0]
    name = wrapped(step, room(ax)[0] - 0.5)
    ax.set_title(f"{name}\n{first.encoding}; n = {first.rows:,}", loc="left", size="small")
    ax.set_ylabel(first.metric.replace("R2", "R²"))
    if len(ax.figure.axes) == 1:
        ax.legend(fontsize="small", frameon=False)
    return plain(ax)


_STYLES: dict[str, dict] = {
    "baseline": {"label": "token and position alone", "color": "black", "ls": ":", "lw": 1},
    "control": {"label": "shuffled weights", "color": GREY, "marker": "x", "ls": "--", "lw": 1},
    "score": {"label": "model", "color": COLOURS[0], "marker": "o"},
    "transfer": {"label": "model, longer inputs", "color": COLOURS[1], "marker": "^", "ls": ""}
    | {"markerfacecolor": "none"},
}
