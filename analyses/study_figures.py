"""The figures of the length-generalization study."""

import json
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from analyses import signs, study
from analyses.drawing import band, headed
from analyses.running import RESULTS
from circuitmatch.plots.style import COLOURS, GREY, MARKERS, tidy

PUBLISHED = ["bin_0_50", "bin_51_100", "bin_101_150"]
LONGEST = ["longest_1", "longest_2", "longest_3"]
POSITIONS = {"ape": "learned positions", "nope": "no positions"}
RELATIVE = {"rope": ("rotary", COLOURS[2]), "alibi": ("ALiBi", COLOURS[3])}
_TRAINED = "#eeeeee"


def _curves(ax: Axes, runs: pd.DataFrame, colour: str) -> None:
    """A line a seed, dotted if the run never fitted. The training lengths are shaded."""
    for (_, fits), own in runs.groupby(["seed", "fits"]):
        ax.plot(own.length, own.accuracy, color=colour, alpha=0.75, ls="-" if fits else ":")
    _lengths(ax, int(runs.max_length.iloc[0]))


def _relative(ax: Axes, curves: pd.DataFrame, has_counts: bool = False) -> None:
    """A line for rotary positions and one for ALiBi: the mean of the seeds, dotted if none fits."""
    for positions, (name, colour) in RELATIVE.items():
        own = curves[curves.positions == positions]
        fitting = own[own.fits]
        if has_counts:
            name += f" ({fitting.seed.nunique()} of {own.seed.nunique()} fit)"
        mean = (fitting if len(fitting) else own).groupby("length").accuracy.mean()
        ax.plot(mean, color=colour, ls="-" if len(fitting) else ":", lw=0.9, label=name)


def _lengths(ax: Axes, longest: int) -> None:
    ax.axvspan(0, longest, color=_TRAINED, zorder=0)
    ax.set(xticks=longest * np.arange(4), xlim=(0, 3 * longest + 1))
    tidy(ax)


def _published(ax: Axes, run: pd.Series, colour: str) -> None:
    """Over the longest input of each of its own ranges. Training covered the first."""
    ends = run[LONGEST].to_numpy(int)
    ax.plot(ends, run[PUBLISHED].to_numpy(float) / 100, "o--", color=colour)
    ax.axvspan(0, ends[0], color=_TRAINED, zorder=0)
    ax.set(xticks=ends, xlim=(0, 1.08 * ends[-1]))
    tidy(ax)


def copying() -> Figure:
    runs, curves = study.runs().query("positions == 'ape'"), pd.read_csv(RESULTS / "curves.csv")
    patterns = json.loads((RESULTS / "copying.json").read_text())
    figure = headed(
        "With learned positions, copying generalizes if symbols are distinct, and not if they "
        "repeat; with rotary ones or ALiBi, none of ours does",
        4.6,
        "Training lengths are shaded. Ours: a line a seed for learned positions, and the mean of "
        "three for the others, dotted if none fits; on up to "
        f"{study.CURVE_SEQUENCES} sequences a length. Published: Huang et al., by the end of each "
        "range. Attention, at two lengths: the last layer of seed 0, as a mean over heads and "
        "inputs; darker is more, by the square root. A diagonal reads the symbol that is due.",
    )
    titles = (
        "Distinct symbols: an induction head finds the symbol that followed this one",
        "Repeating symbols: no C-RASP program exists, and attention loses its place",
    )
    parts = figure.subfigures(2, squeeze=False).ravel()
    for part, task, title, colour in zip(parts, study.COPYING, titles, COLOURS, strict=False):
        part.suptitle(title, x=0.01, ha="left", color=colour, size=8.5)
        ours, theirs, *pictures = part.subplots(1, 4, width_ratios=[1.15, 0.8, 1, 1])
        _curves(ours, curves[(curves.task == task) & (curves.positions == "ape")], colour)
        ours.lines[0].set_label("learned")
        _relative(ours, curves[curves.task == task])
        ours.legend(loc="lower right", fontsize=6, handlelength=1, bbox_to_anchor=(1.08, 0.04))
        ours.set(title="Ours", xlabel="Length", ylabel="Sequences right")
        _published(theirs, runs[runs.task == task].iloc[0], colour)
        theirs.set(title="Published", xlabel="Length", yticklabels=[])
        for ax, found in zip(pictures, patterns[task], strict=True):
            n = found["length"]
            extent = 0.5, n + 0.5, n + 0.5, 0.5
            ax.imshow(np.sqrt(found["attention"]), "Greys", vmin=0, vmax=1, extent=extent)
            ax.set(title=f"Attention at {n}", xticks=[1, n], yticks=[1, n])
            ax.set_xlabel("Symbol read", labelpad=-5)
            ax.set_ylabel("Symbol due", labelpad=-9)
    return figure


def periods() -> Figure:
    runs = study.runs().query("task == 'aastar'")
    curves = pd.read_csv(RESULTS / "curves.csv").query("task == 'aastar'")
    figure = headed(
        "(aa)* can generalize with learned positions, and never does with others or none",
        3.7,
        "Training lengths are shaded. There is one string of each length, and a line is the share "
        "of the seeds that fit which get it right. The penalty is the paper's, on attention from "
        "position to position. The recipes differ in steps and learning rate too. Published: Huang "
        "et al., by the end of each range.",
    )
    ours, theirs = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    arms = {
        "positions, penalty, dropout 0.3": ("study", "ape", "-"),
        "positions, penalty, dropout 0.1": ("less dropout", "ape", "--"),
        "positions, dropout 0.1": ("no penalty", "ape", ":"),
        "no positions": ("study", "nope", "-"),
    }
    for name, (label, positions, line) in arms.items():
        own = curves[(curves.label == label) & (curves.positions == positions)]
        name += f" ({own[own.fits].seed.nunique()} of {own.seed.nunique()} fit)"
        mean = own[own.fits].groupby("length").accuracy.mean()
        # The line for none would be hidden under that of ALiBi.
        width = 3 if positions == "nope" else None
        ours.plot(mean, color=COLOURS[positions == "nope"], ls=line, lw=width, label=name)
    _relative(ours, curves, has_counts=True)
    _lengths(ours, int(curves.max_length.iloc[0]))
    ours.set(title="Ours", xlabel="Length", ylabel="Sequences right")
    ours.legend(loc="lower left", bbox_to_anchor=(0, 1.1), borderaxespad=0)
    for positions, colour in zip(POSITIONS, COLOURS, strict=False):
        _published(theirs, runs[runs.positions == positions].iloc[0], colour)
    theirs.set(title="Published", xlabel="Length")
    return figure


def _cells(ax: Axes, row: int, values: np.ndarray, has_program: bool) -> None:
    for column, value in enumerate(values):
        ax.add_patch(Rectangle((column, row), 1, 1, fc=(COLOURS[0], 0.55 * value), ec="white"))
        ax.text(column + 0.5, row + 0.55, f"{100 * value:.0f}", ha="center", va="center", size=6.5)
    ax.plot(-0.25, row + 0.5, "o", ms=3 * has_program, color="black")


def accuracy() -> Figure:
    runs = study.runs()
    order = runs.groupby("task").in_crasp.mean().sort_values(ascending=False, kind="stable").index
    figure = headed(
        "Models mostly generalize where a C-RASP program exists (●), and fail where none does",
        6.0,
        "Percent of whole sequences right in three ranges of length; training covers the first. "
        "Ours: the mean of the n seeds that fit, of 3 (10 for aastar), on 500 sequences a range. "
        "Published: Huang et al., with larger models. Their lengths differ from ours, and for the "
        "languages so do the labels. Chance is 50 for parity.",
    )
    widths = [4.4, 6.4, 3.7, 6.4]
    axes = figure.subplots(1, 4, sharey=True, width_ratios=widths)
    ours, theirs = axes[:2], axes[2:]
    for k, positions in enumerate(POSITIONS):
        for row, task in enumerate(order):
            own = runs[(runs.task == task) & (runs.positions == positions)]
            first, fitting = own.iloc[0], own[own.fits]
            _cells(ours[k], row, fitting[study.BINS].mean().dropna().to_numpy(), first.in_crasp)
            _cells(theirs[k], row, first[PUBLISHED].to_numpy(float) / 100, first.in_crasp)
            aside: Any = {"va": "center", "size": 6.5, "color": "#444444"}
            if not len(fitting):
                ours[k].text(1.5, row + 0.55, "never fitted", ha="center", style="italic", **aside)
            ours[k].text(3.1, row + 0.55, f"{len(fitting)}", **aside)
            if k:
                ends = first.max_length * np.arange(1, 4)
                ours[k].text(4.0, row + 0.55, "/".join(map(str, ends)), **aside)
                theirs[k].text(3.2, row + 0.55, "/".join(map(str, first[LONGEST])), **aside)
        for ax, source in ((ours[k], "Ours"), (theirs[k], "Published")):
            ax.set_title(f"{source}:\n" + POSITIONS[positions].replace(" ", "\n"), size=7)
            heads = {0.5: "1st", 1.5: "2nd", 2.5: "3rd"} | ({3.25: "n"} if source == "Ours" else {})
            heads |= {4.7: "lengths"} if k else {}
            ax.set_xticks([*heads], [*heads.values()], size=6.5)
    for ax, width in zip(axes, widths, strict=True):
        ax.set(xlim=(-0.5, width - 0.5), ylim=(len(order), 0))
        ax.set_yticks(np.arange(len(order)) + 0.5, order)
        ax.tick_params(length=0, labeltop=True, labelbottom=False)
        ax.spines[:].set_visible(False)
    return figure


def forming() -> Figure:
    table = pd.read_csv(RESULTS / "study.csv").query("label == 'forming'")
    scores, longest = pd.read_csv(RESULTS / "forming.csv"), int(table.max_length.iloc[0])
    figure = headed(
        "In unique copy, the circuit forms before long inputs are right",
        2.7,
        "PRED is the previous token and NEXT the answer. Their lines are interchange intervention "
        "accuracy at the head named. Bands are 95% intervals.",
    )
    axes = figure.subplots(1, table.seed.nunique(), sharey=True, squeeze=False)[0]
    for ax, (seed, run) in zip(axes, table.groupby("seed"), strict=True):
        for k, (name, own) in enumerate(scores[scores.seed == seed].groupby("test")):
            ax.plot(own.step, own.score, color=COLOURS[k + 2], marker=MARKERS[k + 2], label=name)
            ax.fill_between(own.step, own.low, own.high, color=COLOURS[k + 2], alpha=0.2, lw=0)
        for k, colour in ((1, GREY), (3, "black")):
            label = f"right at lengths {(k - 1) * longest + 1}–{k * longest}"
            band(ax, run.step, run[f"accuracy_{k}"], run.eval_size, color=colour, label=label)
        tidy(ax)
        ax.set(title=f"Seed {seed}", xlabel="Training step")
    axes[0].set_ylabel("Share")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def prediction() -> Figure:
    runs = study.runs()
    found, best = signs.correlations(runs), signs.chosen(runs)
    found = found[found.predictor != "chosen, less low loss"]
    test = found[found.half == "test"].set_index("predictor")
    figure = headed(
        f"On held-out tasks, the chosen predictor of generalization ({test.rho['chosen']:.2f}) "
        f"beats loss ({test.rho['low loss']:.2f}), but not asking whether a program exists "
        f"({test.rho['a program exists']:.2f})",
        3.5,
        "Runs that fit, measured at the training lengths, against accuracy at three times those. "
        f"The chosen predictor is the mean percentile of: {str(best.name).replace(' + ', '; ')}. "
        "Bars are 95% bootstrap intervals over tasks.",
    )
    left, right = figure.subplots(1, 2, width_ratios=[1.15, 1])
    handles = []
    for k, (half, own) in enumerate(found.groupby("half")):
        errors = np.abs(own[["low", "high"]].to_numpy().T - own.rho.to_numpy())
        colour, places = (GREY, COLOURS[0])[k], np.arange(len(own)) + (k - 0.5) / 3
        left.errorbar(own.rho, places, xerr=errors, fmt=MARKERS[k], color=colour, lw=0.9)
        some = best.index[signs.is_test(runs)[runs.fits] == bool(k)]
        right.plot(best[some], runs.accuracy_3[some], MARKERS[k], color=colour, alpha=0.6)
        label = f"{own.tasks.iloc[0]} {half} tasks, {len(some)} runs"
        handles.append(Line2D([], [], color=colour, marker=MARKERS[k], ls="", label=label))
    left.set_yticks(range(len(test)), test.index)
    left.axvline(0, color="black", lw=0.6)
    left.set(xlim=(-1, 1), ylim=(len(test) - 0.5, -0.5), xlabel="Rank correlation")
    left.spines[["top", "right"]].set_visible(False)
    tidy(right)
    right.set(xlabel="The chosen predictor", ylabel="Right at three times the length")
    right.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure
