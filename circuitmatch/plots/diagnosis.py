"""Accuracy on longer inputs, what repairs win back, and how the loss is shared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.style import COLOURS, GREY, new_axes, plain, say, tidy
from circuitmatch.records.diagnosis import Accuracy, Blame, Cause, Diagnosis, RepairRecord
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
        last = max(found.blamed, key=lambda x: len(x.together_with))
        steps = joined([*last.together_with, last.step], 3, ", ")
        label = f"whole sequences,\nwith {steps} repaired"
        draw(last.by_length, 0.04, color=COLOURS[2], marker="s", label=label)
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
    shown = sorted(found.repairs, key=lambda x: not _blame_of(found, x))[:_MOST_REPAIRS]
    repairs = [x for x in found.repairs if x in shown]
    places, after = np.arange(len(repairs)), [x.exact_match for x in repairs]
    errors = np.abs(np.array([x.interval for x in repairs]).T - after)
    ax.bar(places - 0.15, [x.before for x in repairs], 0.3, color="#bbbbbb", label="as it is")
    ax.bar(places + 0.15, after, 0.3, yerr=errors, color=COLOURS[2], label="repaired")
    controls = [x.control for x in repairs]
    ax.plot(places + 0.15, controls, "x", color="black", label="scrambled repair", clip_on=False)
    for place, x in zip(places, repairs, strict=True):
        ax.text(place - 0.15, x.before + 0.02, f"{x.before:.2f}", ha="center", size=8, color=GREY)
    tidy(ax)
    ticks = [
        f"{x.step or joined(x.steps, 2, ', ')}\n{joined(x.sites, 1)}\n{_mark(_blame_of(found, x))}"
        for x in repairs
    ]
    ax.set_xticks(places, ticks, fontsize=8 if len(repairs) < 7 else 6)
    ax.set(xlim=(-0.7, len(repairs) - 0.3), ylabel="Whole sequences right")
    first = repairs[0]
    title = f"Each step made ideal, alone ({found.unit}: {_span(first)}; {first.sequences} inputs)"
    ax.set_title(title, loc="left")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    return plain(ax)


def plot_causes(report: Report, ax: Axes | None = None) -> Axes:
    """Plot each step's share of the loss at length, in the program's order, and each cause's."""
    ax, found = ax or new_axes(SIZE), report.diagnosis
    if not found or not has_shares(found):
        return say(ax, "No loss at length was shared out")
    steps = [x for x in found.repairs if x.share is not None]
    shown = sorted(steps, key=lambda x: -(x.share or 0))[:_MOST_REPAIRS]
    rows: list[tuple[str, RepairRecord | Cause, bool]] = []
    for repair in (y for y in steps if y in shown):
        blame = _blame_of(found, repair)
        rows.append((f"step {repair.step}", repair, bool(blame and blame.confirmed)))
    rows += [(f"cause: {x.kind}", x, x.confirmed) for x in found.causes]
    for place, (_, row, is_confirmed) in enumerate(rows):
        value, (low, high) = row.share or 0, row.share_interval or (0, 0)
        colour = COLOURS[isinstance(row, Cause)] if is_confirmed else "#bbbbbb"
        ax.barh(place, value, 0.6, xerr=[[value - low], [high - value]], color=colour)
        ax.text(max(high, 0) + 0.015, place, f"{value:.2f}", va="center", size=8, color=GREY)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    ax.set_xlim(min(ax.get_xlim()[0], 0), max(ax.get_xlim()[1], 1) + 0.1)
    ax.set_xticks(np.linspace(0, 1, 5))
    ax.invert_yaxis()
    ax.set_title("Share of the loss at length", loc="left")
    note = "Lines are 95% intervals, and grey bars are not confirmed.\n"
    note += "Steps' shares add up. Each cause is tried alone, so theirs need not."
    ax.set_xlabel(note, color=GREY, size=8)
    return plain(ax)


def has_shares(diagnosis: Diagnosis) -> bool:
    shares = [x.share for x in diagnosis.repairs] + [x.share for x in diagnosis.causes]
    return any(x is not None for x in shares)


def _blame_of(diagnosis: Diagnosis, repair: RepairRecord) -> Blame | None:
    return next((x for x in diagnosis.blamed if x.step in repair.steps), None)


def _mark(blame: Blame | None) -> str:
    if blame is None:
        return ""
    return "(blamed)" if blame.confirmed else "(not confirmed)"


def _span(x: Accuracy) -> str:
    return "–".join(map(str, dict.fromkeys(x.lengths)))
