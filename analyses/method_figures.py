"""The figures of single analyses, of the benchmarks, and of the two other experiments."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import circuitmatch as cm
from analyses import error_rates, error_summary, guidance, mending
from analyses.drawing import headed
from analyses.length_cases import FRESH
from analyses.running import RESULTS
from circuitmatch.experiment.criteria import MENDED
from circuitmatch.experiment.estimate import share_of
from circuitmatch.plots.style import COLOURS, MARKERS, tidy
from circuitmatch.sites import Site

_POSITIONS = {"alibi": "ALiBi", "learned": "Learned positions", "none": "None", "rotary": "Rotary"}


def _report(name: str) -> cm.Alignment:
    return cm.Alignment.load(RESULTS / f"report_{name}.json")


def mechanisms() -> Figure:
    figure = headed(
        "Each step of the program is found at a few sites of a trained model",
        5.0,
        "A cell has the interchange intervention accuracy of a step at a site; the control has "
        "shuffled weights. Outlined sites are credited; a dotted outline is a subspace. L1H0.kv is "
        "the keys and values of head 0 in layer 1.",
    )
    names = "unique_copy", "majority", "aastar"
    for ax, name in zip(figure.subplots(3, height_ratios=[5, 3, 3]), names, strict=True):
        result = _report(name)
        credited = [x.tested_at for x in result.report.steps]
        shown = [
            x
            for x in result.report.scores
            if x.sites in credited or (x.sites != ["embed"] and not Site.parse(x.sites[0]).is_read)
        ]
        shown.sort(key=lambda x: (Site.parse(x.sites[-1]).depth, len(x.sites), x.sites))
        result.plot_alignment(ax, [*dict.fromkeys("+".join(x.sites) for x in shown)])
        bases, control = [x.pairs for x in shown], max(x.control for x in shown)
        sizes = f"{min(bases)} to {max(bases)} pairs; control at most {control:.2f}"
        ax.set_title(f"{name}: {result.verdict} ({sizes})", loc="left")
        ax.set_xlabel("")
    return figure


def mended() -> Figure:
    models = mending.by_model(pd.read_csv(RESULTS / "mending_report.csv"))
    figure = headed(
        f"Remedies mend {models.mended.sum()} of {len(models)} failing models at four times the "
        f"training length, and plain training mends {models.by_plain.sum()}",
        3.1,
        "A column is one model, trained on up to 24 letters. The remedies see at most 48. A "
        f"model as it was and as mended is measured on {FRESH} fresh inputs of 96 letters, and "
        "after plain training on 100 of 89 to 96. The line is at 0.95.",
    )
    kinds = {name: x.sort_values("before") for name, x in models.groupby("positions")}
    axes = figure.subplots(
        1, len(kinds), sharey=True, width_ratios=[len(x) for x in kinds.values()]
    )
    for ax, (name, own) in zip(axes, kinds.items(), strict=True):
        places = np.arange(len(own))
        ax.vlines(places, own.before, own.after, color="#cccccc", lw=0.8)
        ax.plot(places, own.before, "o", color="black", label="as it was")
        ax.plot(places, own.plain, "x", color=COLOURS[1], label="plain training")
        ax.plot(places, own.after, "s", color=COLOURS[0], label="mended")
        ax.axhline(MENDED.level, color="#777777", lw=0.6, zorder=0)
        tidy(ax)
        ax.set(title=_POSITIONS[str(name)], xticks=[], xlim=(-0.8, len(own) - 0.2))
    axes[0].set_ylabel("Whole sequences right")
    axes[-1].legend(loc="lower right")
    return figure


def inference() -> Figure:
    table = pd.read_csv(RESULTS / "inference.csv")
    never = ", ".join(sorted(set(table.task) - set(table[table.chosen].task)))
    unfitted = f" None fitted {never}." if never else ""
    figure = headed(
        "The fitting model of least R is right on more unseen lengths as n grows",
        2.6,
        "Two small models are fitted to lengths up to n/2. Lines are the mean, and bands the "
        f"range, of the seeds (of 3) on which one fitted.{unfitted}",
    )
    ax = figure.subplots()
    for k, (task, own) in enumerate(table[table.chosen].groupby("task")):
        spread = own.groupby("n").unseen.agg(["mean", "min", "max"])
        ax.plot(spread.index, spread["mean"], color=COLOURS[k], marker=MARKERS[k], label=task)
        ax.fill_between(
            spread.index, spread["min"], spread["max"], color=COLOURS[k], alpha=0.2, lw=0
        )
    tidy(ax)
    ax.set(xscale="log", xlabel="Context n", ylabel="Right at lengths n/2 to n")
    ax.set_xticks(table.n.unique(), table.n.unique())
    ax.minorticks_off()
    ax.legend(loc="lower right")
    return figure


def errors() -> Figure:
    figure = headed(
        "circuitmatch gives fewer wrong verdicts than four simpler methods",
        6.4,
        "Lines are 95% Jeffreys intervals. Nobody knows the circuits of the models that were "
        "trained on labels alone, so their true program is the one that made the labels. On "
        "the other models, two baselines credit fewer decoy heads than we do.",
    )
    ordinary, planted, trained = figure.subplots(3)
    _error_bars(ordinary, "ordinary", "Models trained on labels alone")
    _error_bars(planted, "planted", "Compiled models")
    _error_bars(trained, "trained", "Models trained towards a program")
    planted.legend(ncols=3, loc="upper left")
    return figure


def _error_bars(ax: Axes, benchmark: str, title: str) -> None:
    found = error_summary.summarise(error_rates.results(benchmark, "report"))
    rows = found.set_index(["method", "figure"]).to_dict("index")
    kinds = {
        "wrong program\ncalled implements": ("wrong programs called implements", False),
        "true program not\ncalled implements": ("true programs called implements", True),
        "step that only a wrong\nprogram has is credited": (error_summary.WRONG_STEPS, False),
        "step not at\nits true sites": ("steps placed", True),
        "decoy head\ncredited": ("cases with a decoy credited", False),
    }
    kinds = {x: y for x, y in kinds.items() if (error_summary.ENGINE, y[0]) in rows}
    places = np.arange(len(kinds))
    for k, method in enumerate(found.method.unique()):
        counts = [(*rows[method, name].values(), flip) for name, flip in kinds.values()]
        counts = [(of - count if flip else count, of) for count, of, flip in counts]
        rates = np.array([count / of for count, of in counts])
        spans = np.abs(np.array([share_of(*x).interval for x in counts]).T - rates)
        style: Any = {"color": COLOURS[k], "label": method, "error_kw": {"lw": 0.7}}
        ax.bar(places + (k - 2) * 0.17, rates, 0.16, yerr=spans, **style)
    tidy(ax)
    ax.set_xticks(places, [f"{x}\n(of {of})" for x, (_, of) in zip(kinds, counts, strict=True)])
    ax.set(ylim=(0, 1.02 if benchmark == "ordinary" else 0.7), ylabel="Error rate", title=title)


def guided() -> Figure:
    tasks = pd.read_csv(guidance.TABLE).groupby("task", sort=False)
    figure = headed(
        "Training towards a program carries most tasks to ten times the length",
        5.0,
        f"Length is a multiple of the training length (50). A marker is one of {guidance.SEEDS} "
        f"seeds, on {guidance.SEQUENCES:,} sequences. All arms have the same shape, steps and "
        "labelled inputs. In guided training alone, heads also see unlabelled filler at all "
        "positions, and later layers see the program's counts and answers for longer inputs.",
    )
    axes = figure.subplots(-(-len(tasks) // 3), 3, sharex=True, sharey=True).ravel()
    for ax, (task, runs) in zip(axes, tasks, strict=True):
        for k, (arm, own) in enumerate(runs.groupby("arm", sort=False)):
            values = own[[f"accuracy_{x}" for x in guidance.TIMES]].to_numpy().T
            places = np.arange(len(values)) + (k - 1) * 0.07
            style: Any = {"color": COLOURS[2 - k], "marker": MARKERS[2 - k]}
            ax.plot(places, values.mean(1), label=arm, markevery=[], **style)
            ax.plot(places, values, ls="", alpha=0.6, **style)
        tidy(ax)
        ax.set_xticks(range(len(guidance.TIMES)), [f"{x}×" for x in guidance.TIMES])
        ax.set_title(str(task))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.supylabel("Whole sequences right")
    return figure
