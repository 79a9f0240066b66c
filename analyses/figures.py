"""Draw `figures/` from the tables in `analyses/results/`. No model is run.

python -m analyses.figures
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.stats import binomtest

import circuitmatch as cm
from analyses import error_rates, error_summary, guidance, study
from analyses.running import RESULTS
from circuitmatch.plots.style import COLOURS, GREY, MARKERS, tidy

FIGURES = Path(__file__).parent.parent / "figures"
BINS = ["accuracy_1", "accuracy_2", "accuracy_3"]
PUBLISHED = ["bin_0_50", "bin_51_100", "bin_101_150"]
POSITIONS = {
    "ape": ("learned positions", COLOURS[0], "o"),
    "nope": ("no positions", COLOURS[1], "s"),
}
STYLE: Any = {"font.size": 9, "axes.titlesize": 9, "legend.frameon": False, "pdf.fonttype": 42}


def by_length(ax: Axes, runs: pd.DataFrame) -> None:
    """The mean of all seeds, in a band from the worst to the best, beside the published figure."""
    notes = []
    for positions, own in runs.groupby("positions"):
        _, colour, marker = POSITIONS[str(positions)]
        values = own[BINS].to_numpy()
        ax.fill_between(range(3), values.min(0), values.max(0), color=colour, alpha=0.18, lw=0)
        ax.plot(
            values.mean(0),
            color=colour,
            marker=marker,
            ms=4,
            mfc=colour if own.fits.all() else "white",
        )
        ax.plot(own[PUBLISHED].to_numpy()[0] / 100, color=colour, ls=":", lw=1.2)
        notes.append(f"{own.fits.sum()}/{len(own)}")
    longest = int(runs.max_length.iloc[0])
    tidy(ax)
    ax.set_xticks(range(3), [f"≤{longest * k}" for k in (1, 2, 3)])
    ax.set_title(f"{runs.task.iloc[0]}\n({', '.join(notes)})", loc="left")


def length_legend(figure: Figure) -> None:
    handles = [Line2D([], [], color=c, marker=m, label=x) for x, c, m in POSITIONS.values()]
    handles.append(Line2D([], [], color=GREY, ls=":", label="published (lengths to 50, 100, 150)"))
    figure.legend(handles=handles, loc="outside upper center", ncols=3)
    figure.supylabel("Sequences right", size=9)
    figure.supxlabel(
        "Length; training covers the first range. Mean and range of 3 seeds.\nIn brackets: "
        "seeds that "
        "fit the training lengths (learned positions, none); hollow markers if not all did.",
        size=9,
    )


def accuracy() -> Figure:
    runs, figure = study.runs(), Figure((11.5, 11.5), layout="constrained")
    covered = (
        runs.groupby("task", sort=False).in_crasp.sum()
        * 2
        // runs.groupby("task", sort=False).size()
    )
    titles = {
        2: "A program exists that needs no positions",
        1: "A program exists, and needs positions",
        0: "No program",
    }
    rows = [-(-(covered == k).sum() // 6) for k in titles]
    for (k, title), part, n in zip(
        titles.items(),
        figure.subfigures(3, height_ratios=[x + 0.15 for x in rows], squeeze=False).ravel(),
        rows,
        strict=True,
    ):
        part.suptitle(title, x=0.01, ha="left", weight="bold")
        axes, tasks = (
            part.subplots(n, 6, sharey=True, squeeze=False).ravel(),
            covered.index[covered == k],
        )
        for ax, task in zip(axes, tasks, strict=False):
            by_length(ax, runs[runs.task == task])
        for ax in axes[len(tasks) :]:
            ax.set_axis_off()
    length_legend(figure)
    return figure


def copying() -> Figure:
    runs, full = study.runs(), study.runs("full length")
    figure = Figure((8.5, 3.4), layout="constrained")
    shown = (
        runs[runs.task == "unique_copy"],
        runs[runs.task == "repeat_copy"],
        full[full.task == "unique_copy"],
    )
    for ax, own in zip(figure.subplots(1, 3, sharey=True), shown, strict=True):
        by_length(ax, own)
    length_legend(figure)
    return figure


def mechanisms() -> Figure:
    shown = {
        "majority": ("C", "per-position"),
        "aastar": ("EVEN", None),
        "unique_copy": ("PRED", None),
    }
    figure = Figure((12, 9.5), layout="constrained")
    axes = figure.subplots(3, 2, width_ratios=[2.4, 1], height_ratios=[1, 1, 1.6])
    for (left, right), (name, probed) in zip(axes, shown.items(), strict=True):
        result = cm.Alignment.load(RESULTS / f"report_{name}.json")
        result.plot_alignment(left).set_title(
            f"{name}: {result.verdict}", loc="left", weight="bold"
        )
        result.plot_probes(*probed, ax=right)
    figure.legend(*right.get_legend_handles_labels(), loc="outside upper right", ncols=4)
    return figure


def band(ax: Axes, x: pd.Series, share: pd.Series, n: pd.Series, **style: Any) -> None:
    """With Wilson's 95% interval."""
    ax.plot(x, share, ms=3, **style)
    ends = np.array([wilson(round(p * k), int(k)) for p, k in zip(share, n, strict=True)])
    ax.fill_between(x, ends[:, 0], ends[:, 1], color=style["color"], alpha=0.2, lw=0)


def wilson(count: int, of: int) -> tuple[float, float]:
    found = binomtest(count, of).proportion_ci(method="wilson")
    return found.low, found.high


def forming() -> Figure:
    table = pd.read_csv(RESULTS / "study.csv").query(
        "label == 'full length' and task == 'unique_copy'"
    )
    figure = Figure((10, 3.3), layout="constrained")
    axes = figure.subplots(1, table.seed.nunique(), sharey=True, squeeze=False)[0]
    for ax, (seed, run) in zip(axes, table.groupby("seed"), strict=True):
        scores = pd.read_csv(RESULTS / "forming.csv").query(f"seed == {seed}")
        for k, (name, own) in enumerate(scores.groupby("test")):
            ax.plot(
                own.step, own.score, color=COLOURS[k + 2], marker=MARKERS[k + 2], ms=3, label=name
            )
            ax.fill_between(own.step, own.low, own.high, color=COLOURS[k + 2], alpha=0.2, lw=0)
        band(
            ax,
            run.step,
            run.accuracy_1,
            run.eval_size,
            color=GREY,
            ls="--",
            label="right at lengths 1–50",
        )
        band(
            ax,
            run.step,
            run.accuracy_3,
            run.eval_size,
            color="black",
            label="right at lengths 101–150",
        )
        tidy(ax)
        ax.set_title(f"Unique copy, seed {seed}", loc="left")
        ax.set_xlabel("Training step")
    axes[0].set_ylabel("Score, or sequences right (95%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def prediction() -> Figure:
    runs = study.runs().dropna(subset="alignment")
    figure = Figure((11, 3.7), layout="constrained")
    one, two, three = figure.subplots(1, 3)
    for ax, column in ((one, "alignment"), (two, "loss_1")):
        for (positions, fits), own in runs.groupby(["positions", "fits"]):
            label, colour, marker = POSITIONS[str(positions)]
            style = {
                "mfc": colour if fits else "none",
                "label": label + ", does not fit" * (not fits),
            }
            ax.plot(own[column], own.accuracy_3, marker, color=colour, ms=4.5, alpha=0.7, **style)
        tidy(ax)
    one.set(
        xlabel="Alignment at the training lengths", ylabel="Sequences right in the longest range"
    )
    two.set(xlabel="Loss at the training lengths", xscale="log")
    found = study.predictors(runs)
    for k, name in enumerate(("alignment", "low loss")):
        own = found[found.predictor == name]
        errors = np.abs(own[["low", "high"]].to_numpy().T - own.rho.to_numpy())
        three.errorbar(
            np.arange(3) + k / 5 - 0.1,
            own.rho,
            errors,
            fmt=MARKERS[k + 2],
            color=COLOURS[k + 2],
            label=name,
        )
    tidy(three)
    three.axhline(0, color=GREY, lw=0.8)
    three.set_xticks(range(3), [f"{x}\nn = {n}" for x, n in zip(own.runs, own.n, strict=True)])
    three.set(
        ylim=(-1, 1),
        xlim=(-0.5, 2.5),
        ylabel="Rank correlation with that accuracy\n(95%, bootstrap over tasks)",
    )
    three.legend(loc="lower center", ncols=2)
    figure.legend(*one.get_legend_handles_labels(), loc="outside upper left", ncols=4)
    return figure


def convergence_and_errors() -> Figure:
    figure = Figure((14, 3.9), layout="constrained")
    left, planted, trained = figure.subplots(1, 3, width_ratios=[1, 1.2, 1.2])
    table = pd.read_csv(RESULTS / "inference.csv")
    for k, (task, own) in enumerate(table[table.chosen].groupby("task")):
        spread = own.groupby("n").unseen.agg(["mean", "min", "max", "size"])
        left.plot(spread.index, spread["mean"], color=COLOURS[k], marker=MARKERS[k], label=task)
        left.fill_between(
            spread.index, spread["min"], spread["max"], color=COLOURS[k], alpha=0.2, lw=0
        )
    tidy(left)
    left.set_xscale("log")
    left.set_xticks(table.n.unique(), table.n.unique())
    left.minorticks_off()
    left.set(
        xlabel="Context n (no point: no model fitted n/2)",
        ylabel="Right at lengths n/2 to n (mean, range)",
    )
    never = ", ".join(sorted(set(table.task) - set(table[table.chosen].task)))
    left.set_title(
        "The fitting model of least R" + f" (none fits {never})" * bool(never), loc="left"
    )
    left.legend(loc="lower right")
    error_bars(planted, "planted")
    error_bars(trained, "trained")
    return figure


def error_bars(ax: Axes, benchmark: str) -> None:
    found = error_summary.summarise(error_rates.results(benchmark, "report")).set_index(
        ["method", "figure"]
    )
    errors = {
        "step not at\nits true sites": ("steps placed", True),
        "decoy\ncredited": ("cases with a decoy credited", False),
        "wrongly\n'implements'": ("wrong programs called implements", False),
        "true program not\n'implements'": ("true programs called implements", True),
    }
    for k, method in enumerate(error_summary.METHODS):
        counts = [
            (*found.to_dict("index")[method, name].values(), flip) for name, flip in errors.values()
        ]
        counts = [(of - count if flip else count, of) for count, of, flip in counts]
        rates = np.array([count / of for count, of in counts])
        spans = np.abs(np.array([wilson(*x) for x in counts]).T - rates)
        ax.bar(
            np.arange(4) + (k - 2) * 0.17, rates, 0.16, yerr=spans, color=COLOURS[k], label=method
        )
    tidy(ax)
    ax.set_xticks(
        range(4), [f"{name}\nn = {of}" for name, (_, of) in zip(errors, counts, strict=True)]
    )
    ax.set(ylim=(0, 1), ylabel="Error rate (95%)")
    ax.set_title(f"The {benchmark} benchmark", loc="left")
    ax.legend(ncols=3, loc="upper right")


def guided() -> Figure:
    table, figure = pd.read_csv(guidance.TABLE), Figure((7.5, 7.6), layout="constrained")
    tasks = table.groupby("task", sort=False)
    axes = figure.subplots(-(-len(tasks) // 3), 3, sharex=True, sharey=True).ravel()
    for ax, (task, runs) in zip(axes, tasks, strict=True):
        for k, (arm, own) in enumerate(runs.groupby("arm", sort=False)):
            values = own[[f"accuracy_{x}" for x in guidance.TIMES]].to_numpy().T
            places = np.arange(len(values)) + (k - 1) * 0.07
            style: Any = {"color": COLOURS[2 - k], "marker": MARKERS[2 - k], "ms": 4}
            ax.plot(places, values.mean(1), label=arm, markevery=[], **style)
            ax.plot(places, values, ls="", alpha=0.6, **style)
        tidy(ax)
        ax.set_xticks(range(len(guidance.TIMES)), [f"{x}×" for x in guidance.TIMES])
        ax.set_title(str(task), loc="left")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supylabel("Whole sequences right", size=9)
    figure.supxlabel(
        f"Length, as a multiple of the training length (50). Each marker is one of "
        f"{guidance.SEEDS} seeds, on {guidance.SEQUENCES:,} sequences.\n"
        "All arms have the same shape, steps and labelled inputs, of lengths up to 50. In guided "
        "training alone, heads also\nsee unlabelled filler at all positions, and later layers see "
        "the program's counts and answers for inputs of about 600.",
        size=9,
    )
    return figure


def demo() -> Figure:
    result, figure = (
        cm.Alignment.load(RESULTS / "report_unique_copy.json"),
        Figure((9, 3.3), layout="constrained"),
    )
    result.plot_alignment(figure.subplots())
    return figure


DRAWINGS: dict[str, Callable[[], Figure]] = {
    "1_accuracy": accuracy,
    "2_copying": copying,
    "3_mechanisms": mechanisms,
    "4_forming": forming,
    "5_prediction": prediction,
    "6_inference_and_errors": convergence_and_errors,
    "7_guidance": guided,
    "demo": demo,
}

if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        for name, draw in DRAWINGS.items():
            drawn = draw()
            drawn.savefig(FIGURES / f"{name}.png", dpi=120)
            drawn.set_layout_engine("none")
            drawn.savefig(FIGURES / f"{name}.pdf", metadata={"CreationDate": None})
            print(f"figures/{name}.png, .pdf")
