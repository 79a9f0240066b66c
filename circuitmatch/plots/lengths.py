"""Scores by input length."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    GREY,
    MARKERS,
    legend,
    new_axes,
    plain,
    say,
    tidy,
    title,
    wrapped,
)
from circuitmatch.records.base import Interval
from circuitmatch.records.report import Report
from circuitmatch.records.scores import ScoreRecord

SIZE = (COLUMN, 3.0)
_MOST_SERIES = 8


def plot_lengths(report: Report, ax: Axes | None = None) -> Axes:
    """Agreement, and each step's interchange score with its control, with 95% intervals."""
    ax = ax or new_axes(SIZE)
    bins = report.by_length
    if not bins:
        return say(ax, "No lengths to compare")
    series: dict[str, dict[int, ScoreRecord]] = {}
    for place, record in enumerate(bins):
        for score in record.scores:
            label = wrapped(", ".join(score.steps), COLUMN / 2)
            # A legend leaves out a label that starts with an underscore.
            series.setdefault(f" {label}" if label[0] == "_" else label, {})[place] = score

    question = "Does the match hold at every length?"
    if len(series) > _MOST_SERIES:
        question += f" (the {_MOST_SERIES} lowest of {len(series)})"
        lowest = sorted(series, key=lambda label: min(x.score for x in series[label].values()))
        series = {label: series[label] for label in lowest[:_MOST_SERIES]}

    def draw(x: np.ndarray, y: list[float], intervals: list[Interval], **style: object) -> None:
        errors = np.abs(np.array(intervals).T - y)
        ax.errorbar(x, y, errors, **style)  # type: ignore[arg-type]

    answers = [record.behaviour for record in bins]
    agreement, intervals = [x.agreement for x in answers], [x.interval for x in answers]
    draw(
        np.arange(len(bins)), agreement, intervals, color="black", ls="--", label="positions right"
    )
    if None not in (exact := [x.exact_match for x in answers]):
        ax.plot(np.array(exact), color="black", marker="o", label="whole sequences right", zorder=3)
    # Steps often score the same, so each is moved sideways a little.
    shifts = np.linspace(-0.12, 0.12, len(series) + 2)[1:-1]
    styles = zip(series.items(), shifts, cycle(COLOURS), cycle(MARKERS[:5]), strict=False)
    for (label, scores), shift, colour, marker in styles:
        x, found = np.array(list(scores)) + shift, list(scores.values())
        values, intervals = [s.score for s in found], [s.interval for s in found]
        draw(x, values, intervals, color=colour, marker=marker, label=label)
        ax.plot(x, [s.control for s in found], color=colour, marker="x", ls=":", lw=1, alpha=0.6)
    ax.plot([], [], color=GREY, marker="x", ls=":", label="shuffled weights")
    tidy(ax)
    ticks = [f"{x.lengths[0]}–{x.lengths[1]}\nn = {x.behaviour.sequences:,}" for x in bins]
    ax.set_xticks(range(len(bins)), ticks, size="small")
    ax.set_xlim(-0.4, len(bins) - 0.6)
    ax.set(xlabel=report.inputs.unit.capitalize(), ylabel="Agreement, or IIA")
    title(ax, question)
    legend(ax, 3)
    return plain(ax)
