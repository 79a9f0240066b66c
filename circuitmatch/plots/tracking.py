"""Each step's score over training, beside the model's accuracy."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.experiment.criteria import PASSES
from circuitmatch.plots.diagnosis import length_label
from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    GREY,
    MARKERS,
    legend,
    new_axes,
    plain,
    room,
    tidy,
    wrapped,
)
from circuitmatch.records.base import Interval
from circuitmatch.records.diagnosis import Accuracy
from circuitmatch.records.tracking import Tracking

_A_LETTER = 0.055
"""Inches."""


def size(record: Tracking) -> tuple[float, float]:
    longest = max(len(x.label) for x in record.checkpoints)
    return COLUMN, 2.5 + 0.13 * len(record.forming) + 0.04 * min(longest, 30)


def plot_tracking(record: Tracking, ax: Axes | None = None) -> Axes:
    """Plot a line for each step, with a filled marker wherever it is implemented."""
    ax, points = ax or new_axes(size(record)), record.checkpoints
    places = np.arange(len(points))
    short, long = [x.short for x in points], [x.long for x in points if x.long]
    _accuracy(ax, short, record.inputs.unit, color="black")
    if long and record.long_unit:
        _accuracy(ax, long, record.long_unit, color=GREY, ls="--")
    # Steps often score the same, so each is moved sideways a little.
    shifts = np.linspace(-0.15, 0.15, len(record.forming) + 2)[1:-1]
    styles = zip(record.forming, shifts, cycle(COLOURS), cycle(MARKERS[:5]), strict=False)
    for entry, shift, colour, marker in styles:
        steps, x = record.series(entry.steps[0]), places + shift
        scores = np.array([step.score for step in steps], float)
        if np.isnan(scores).all():
            continue
        when = "not formed" if entry.by is None else f"formed by {entry.by}"
        # A legend leaves out a label that starts with an underscore.
        label = wrapped(f"IIA of {', '.join(entry.steps)}: {when}", COLUMN)
        _band(ax, x, [step.interval for step in steps], colour)
        ax.plot(x, scores, color=colour, marker=marker, mfc="white", label=label)
        are_formed = np.array([step.verdict == "implemented" for step in steps])
        ax.plot(x[are_formed], scores[are_formed], marker, color=colour)
        ax.plot(x, np.array([step.control for step in steps], float), ":", color=colour, lw=0.8)
    ax.plot([], [], ":", color=GREY, lw=0.8, label="IIA with shuffled weights")
    ax.axhline(PASSES.level, color=GREY, lw=0.5, zorder=0, label="pass mark")
    tidy(ax)
    lines = _label_checkpoints(ax, [x.label for x in points])
    ax.set_ylabel("IIA, or sequences right")
    ax.set_title("Over training (filled: implemented)", loc="left")
    legend(ax, lines, columns=1)
    return plain(ax)


def _accuracy(ax: Axes, rows: Sequence[Accuracy], unit: str, **style: Any) -> None:
    lengths = length_label(rows[0])
    where = f"{lengths} tokens" if unit == "tokens" else f"lengths {lengths}"
    label = f"sequences right at {where} (n = {rows[0].sequences:,})"
    _band(ax, np.arange(len(rows)), [x.interval for x in rows], style["color"])
    ax.plot([x.exact_match for x in rows], marker=".", label=label, **style)


def _band(ax: Axes, x: np.ndarray, intervals: Sequence[Interval | None], colour: str) -> None:
    ends = np.array([own or (np.nan, np.nan) for own in intervals])
    ax.fill_between(x, ends[:, 0], ends[:, 1], color=colour, alpha=0.15, lw=0)


def _label_checkpoints(ax: Axes, labels: list[str]) -> float:
    """Label as many as fit, and return about how many lines of text that takes."""
    labels = [x if len(x) <= 30 else f"…{x[-29:]}" for x in labels]
    each, longest = (room(ax)[0] - 0.6) / len(labels), _A_LETTER * max(map(len, labels))
    places = range(len(labels) - 1, -1, -int(np.ceil(0.13 / each)))
    style: dict[str, Any] = {"size": "small"}
    if longest > each:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(places, [labels[k] for k in places], **style)
    ax.set_xlim(-0.4, len(labels) - 0.6)
    return 1 if longest <= each else 0.7 + 5.6 * longest
