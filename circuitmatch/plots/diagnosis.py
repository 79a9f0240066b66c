"""Accuracy on longer inputs, before and after a step is repaired."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.style import COLOURS, GREY, new_axes, plain, say, tidy
from circuitmatch.records.diagnosis import Accuracy
from circuitmatch.records.report import Report
from circuitmatch.sites import joined

SIZE = (8.0, 3.4)
_MOST_REPAIRS = 10


def plot_diagnosis(report: Report, ax: Axes | None = None) -> Axes:
    """Plot accuracy by length, of sequences and positions, and with the blamed steps repaired."""
    ax = ax or new_axes(SIZE)
    if not (found := report.diagnosis):
        return say(ax, "No longer inputs were tested")
    places = np.arange(len(found.by_length))

    def draw(rows: Sequence[Accuracy], shift: float, **style: Any) -> None:
        exact = [x.exact_match for x in rows]
        errors = np.abs(np.array([x.interval for x in rows]).T - exact)
        ax.errorbar(places + shift, exact, errors, lw=1.6, markersize=5, **style)

    draw(found.by_length, 0, color="black", marker="o", label="whole sequences", zorder=3)
    agreement = [x.agreement for x in found.by_length]
    ax.plot(places, agreement, color=GREY, ls=":", marker=".", label="positions")
    if found.blamed:
        steps = joined([x.step for x in found.blamed], 2, ", ")
        label = f"whole sequences,\nwith {steps} repaired"
        draw(found.blamed[0].by_length, 0.04, color=COLOURS[2], marker="s", label=label)
    tidy(ax)
    ax.axvspan(-0.4, 0.4, color="#f2f2f2", zorder=0)
    ticks = [f"{_span(x)}\n{x.sequences:,} inputs" for x in found.by_length]
    ax.set_xticks(places, [f"training: {ticks[0]}", *ticks[1:]])
    ax.set(xlim=(-0.4, len(places) - 0.6), xlabel=found.unit.capitalize())
    ax.set_ylabel("Agreement with the program")
    ax.set_title("How far does it generalize?", loc="left")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    return plain(ax)


def plot_repairs(report: Report, ax: Axes | None = None) -> Axes:
    """Plot whole sequences before and after each step's repair, the earliest step first."""
    ax, found = ax or new_axes(SIZE), report.diagnosis
    if not found or not found.repairs:
        return say(ax, "No step was repaired")
    together = [x.repair for x in found.blamed[:1] if x.together_with]
    blamed = [x.repair.steps for x in found.blamed[:1]]
    shown = sorted([*found.repairs, *together], key=lambda x: x.steps not in blamed)[:_MOST_REPAIRS]
    repairs = [x for x in (*found.repairs, *together) if x in shown]
    places, after = np.arange(len(repairs)), [x.exact_match for x in repairs]
    errors = np.abs(np.array([x.interval for x in repairs]).T - after)
    ax.bar(places - 0.15, [x.before for x in repairs], 0.3, color="#bbbbbb", label="as it is")
    ax.bar(places + 0.15, after, 0.3, yerr=errors, color=COLOURS[2], label="repaired")
    controls = [x.control for x in repairs]
    ax.plot(places + 0.15, controls, "x", color="black", label="scrambled repair", clip_on=False)
    for place, x in zip(places, repairs, strict=True):
        ax.text(place - 0.15, x.before + 0.02, f"{x.before:.2f}", ha="center", size=8, color=GREY)
    tidy(ax)
    mark = "\n(blamed)" if any(x.confirmed for x in found.blamed) else "\n(not confirmed)"
    ticks = [
        f"{joined(x.steps, 2, ', ')}\n{joined(x.sites, 2)}{mark if x.steps in blamed else ''}"
        for x in repairs
    ]
    ax.set_xticks(places, ticks, fontsize=8 if len(repairs) < 7 else 6)
    ax.set(xlim=(-0.7, len(repairs) - 0.3), ylabel="Whole sequences right")
    first = repairs[0]
    title = f"Each step made ideal ({found.unit}: {_span(first)}; {first.sequences} inputs)"
    ax.set_title(title, loc="left")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    return plain(ax)


def _span(x: Accuracy) -> str:
    return "–".join(map(str, dict.fromkeys(x.lengths)))
