"""Accuracy by length under each remedy."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.diagnosis import label_ranges
from circuitmatch.plots.style import COLOURS, COLUMN, GREY, MARKERS, legend, new_axes, plain, tidy
from circuitmatch.records.mending import AS_IT_IS, BASELINE, Mending, RemedyRecord

SIZE = (COLUMN, 3.4)
_SPREAD = 0.22
"""Points are set apart by this much in all, so that equal ones can be seen."""


def plot_remedies(record: Mending, ax: Axes | None = None) -> Axes:
    """Plot each remedy's share of whole sequences by length, with its 95% interval."""
    ax, ranges = ax or new_axes(SIZE), record.remedies[0].by_length
    places, size = np.arange(len(ranges)), len(record.remedies)
    others = [x for x in record.remedies if x.name not in (AS_IT_IS, BASELINE)]
    for k, remedy in enumerate(record.remedies):
        style: dict[str, Any] = {
            "color": "black" if remedy.name == AS_IT_IS else GREY,
            "marker": ".",
        }
        if remedy in others:
            n = others.index(remedy)
            style = {"color": COLOURS[n % len(COLOURS)], "marker": MARKERS[n % len(MARKERS)]}
        is_chosen = remedy.name == record.chosen
        exact = [x.exact_match for x in remedy.by_length]
        ax.errorbar(
            places + _SPREAD * (k - (size - 1) / 2) / size,
            exact,
            np.abs(np.array([x.interval for x in remedy.by_length]).T - exact),
            label=_label(record, remedy),
            lw=2 if is_chosen else 1,
            ls=":" if remedy.change else "-",
            elinewidth=0.7,
            zorder=3 + is_chosen,
            **style,
        )
    tidy(ax)
    label_ranges(ax, ranges, record.unit)
    ax.set_ylabel("Whole sequences right")
    ax.set_title("Each remedy, on the test split", loc="left")
    legend(ax, 3)
    return plain(ax)


def _label(record: Mending, remedy: RemedyRecord) -> str:
    name = f"{remedy.name} (taken)" if remedy.name == record.chosen else remedy.name
    if remedy.change:
        return f"{name}\na change of code"
    if not remedy.steps:
        return name
    longest = record.longest_seen(remedy)
    size = f"{longest} tokens" if record.unit == "tokens" else f"length {longest}"
    return f"{name}\nsaw {size}, position {remedy.highest_position}"
