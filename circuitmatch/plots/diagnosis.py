"""Accuracy on longer inputs, what repairs win back, and how the loss is shared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    GREY,
    caption,
    legend,
    new_axes,
    plain,
    say,
    tidy,
    title,
    wrapped,
)
from circuitmatch.records.diagnosis import Accuracy, Blame, Cause, Diagnosis, RepairRecord
from circuitmatch.records.report import Report
from circuitmatch.sites import counted

SIZE = (COLUMN, 2.6)
_LABELS = 1.2
"""The inches that the names of steps take, left of their bars."""


def plot_diagnosis(report: Report, ax: Axes | None = None) -> Axes:
    """Plot accuracy by length, of sequences and positions, and with the blamed steps repaired."""
    ax = ax or new_axes(SIZE)
    if not (found := report.diagnosis):
        return say(ax, "No longer inputs were tested")
    places = np.arange(len(found.by_length))

    def draw(rows: Sequence[Accuracy], shift: float, **style: Any) -> None:
        exact = [x.exact_match for x in rows]
        errors = np.abs(np.array([x.interval for x in rows]).T - exact)
        ax.errorbar(places + shift, exact, errors, **style)

    draw(found.by_length, 0, color="black", marker="o", label="whole sequences", zorder=3)
    agreement = [x.agreement for x in found.by_length]
    ax.plot(places, agreement, color=GREY, ls=":", marker=".", label="positions")
    if found.blamed:
        last = max(found.blamed, key=lambda x: len(x.together_with))
        steps = ", ".join([*last.together_with, last.step])
        label = wrapped(f"whole sequences, with {steps} repaired", COLUMN / 2)
        draw(last.by_length, 0.04, color=COLOURS[2], marker="s", label=label)
    tidy(ax)
    label_ranges(ax, found.by_length, found.unit)
    ax.set_ylabel("Share that is right")
    ax.set_title("How far does it generalize?", loc="left")
    legend(ax, 3)
    return plain(ax)


def label_ranges(ax: Axes, ranges: Sequence[Accuracy], unit: str) -> None:
    """Mark ranges of lengths along the axes. The first is that of training."""
    ax.axvspan(-0.4, 0.4, color="#f2f2f2", zorder=0)
    ticks = [f"{length_label(x)}\nn = {x.sequences:,}" for x in ranges]
    ax.set_xticks(range(len(ranges)), ticks, size="small")
    ax.set(xlim=(-0.4, len(ranges) - 0.6), xlabel=f"{unit.capitalize()} (shaded: training)")


def bars_size(report: Report) -> tuple[float, float]:
    found = report.diagnosis
    return COLUMN, 1.1 + 0.36 * (len(found.repairs) + len(found.causes) if found else 1)


def plot_repairs(report: Report, ax: Axes | None = None) -> Axes:
    """Plot whole sequences before and after each step's repair, the earliest step first."""
    ax, found = ax or new_axes(bars_size(report)), report.diagnosis
    if not found or not found.repairs:
        return say(ax, "No step was repaired")
    repairs = found.repairs
    places, after = np.arange(len(repairs)), [x.exact_match for x in repairs]
    errors = np.abs(np.array([x.interval for x in repairs]).T - after)
    ax.barh(places - 0.17, [x.before for x in repairs], 0.34, color="#bbbbbb", label="as it is")
    ax.barh(places + 0.17, after, 0.34, xerr=errors, color=COLOURS[2], label="repaired")
    controls = [x.control for x in repairs]
    ax.plot(controls, places + 0.17, "x", color="black", label="scrambled", clip_on=False)
    ticks = []
    for repair in repairs:
        name = f"{repair.step or ', '.join(repair.steps)} {_mark(_blame_of(found, repair))}"
        ticks.append(f"{wrapped(name, _LABELS)}\n{wrapped(counted(repair.sites), _LABELS)}")
    ax.set_yticks(places, ticks, size="small")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlim=(0, 1.02), ylim=(len(repairs) - 0.5, -0.5), xlabel="Whole sequences right")
    where = f"{found.unit}: {length_label(repairs[0])}; n = {repairs[0].sequences}"
    title(ax, f"Each step made ideal, alone ({where})", _LABELS)
    legend(ax, 2, columns=3)
    return plain(ax)


def plot_causes(report: Report, ax: Axes | None = None) -> Axes:
    """Plot each step's share of the loss at length, in the program's order, and each cause's."""
    ax, found = ax or new_axes(bars_size(report)), report.diagnosis
    if not found or not has_shares(found):
        return say(ax, "No loss at length was shared out")
    rows: list[tuple[str, RepairRecord | Cause, bool]] = []
    for repair in (x for x in found.repairs if x.share is not None):
        blame = _blame_of(found, repair)
        rows.append((f"step {repair.step}", repair, bool(blame and blame.confirmed)))
    rows += [(f"cause: {x.kind}", x, x.confirmed) for x in found.causes]
    for place, (_, row, is_confirmed) in enumerate(rows):
        value, (low, high) = row.share or 0, row.share_interval or (0, 0)
        colour = COLOURS[isinstance(row, Cause)] if is_confirmed else "#bbbbbb"
        ax.barh(place, value, 0.6, xerr=[[value - low], [high - value]], color=colour)
        ax.text(max(high, 0) + 0.02, place, f"{value:.2f}", va="center", size="small", color=GREY)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_yticks(range(len(rows)), [wrapped(label, _LABELS - 0.2) for label, _, _ in rows])
    ax.set_xlim(min(ax.get_xlim()[0], 0), max(ax.get_xlim()[1], 1) + 0.15)
    ax.set_xticks(np.linspace(0, 1, 3))
    ax.invert_yaxis()
    ax.set_title("Share of the loss at length", loc="left")
    note = "Lines are 95% intervals, and grey bars are not confirmed. "
    caption(ax, f"{note}Steps' shares add up. Each cause is tried alone.", _LABELS)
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


def length_label(x: Accuracy) -> str:
    return "–".join(map(str, dict.fromkeys(x.lengths)))
