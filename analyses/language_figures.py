"""The figure of the experiment on regular languages."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analyses import languages
from analyses.drawing import headed
from circuitmatch.plots.style import COLOURS, tidy
from circuitmatch.training.recipe import FITS


def by_language() -> pd.DataFrame:
    """Return a row for each language, with the plain model's figures beside the guided one's."""
    table = pd.read_csv(languages.MODELS).set_index("regex")
    return table[table.arm == "guided"].join(table[table.arm == "plain"], rsuffix="_plain")


def generalizing() -> Figure:
    table, mark = by_language(), languages.GENERALIZES
    guided, plain = ((table[x] >= mark).sum() for x in ("accuracy_10", "accuracy_10_plain"))
    figure = headed(
        f"Trained towards the written program, {guided} of {len(table)} models generalize to ten "
        f"times the length; trained plainly, {plain} do",
        3.5,
        f"A column is one language, with one seed. Models are trained on up to 50 letters, and "
        f"measured on {languages.STRINGS} strings of 451 to 500. A model generalizes if it has the "
        f"state right throughout {mark:.0%} of them. Only guided training sees the program's "
        "steps, the counts of long strings and all positions. The languages are those of "
        "arXiv 2608.13433.",
    )
    kinds = {"Counts alone": table[table.counting], "More than counts": table[~table.counting]}
    axes = figure.subplots(1, 2, sharey=True, width_ratios=[len(x) for x in kinds.values()])
    for ax, (name, rows) in zip(axes, kinds.items(), strict=True):
        rows = rows.sort_values(["accuracy_10_plain", "accuracy_10"])
        places, fits = np.arange(len(rows)), (rows.accuracy_1_plain >= FITS).to_numpy()
        own, other = rows.accuracy_10.to_numpy(), rows.accuracy_10_plain.to_numpy()
        ax.vlines(places, other, own, color="#dddddd", lw=0.6)
        ax.plot(places, own, "s", ms=2.2, color=COLOURS[0], label="guided")
        ax.plot(places[fits], other[fits], "o", ms=2.2, color=COLOURS[1], label="plain")
        unfitted = "plain, and under 99% at the training lengths"
        ax.plot(places[~fits], other[~fits], "x", ms=3, mew=0.7, color="black", label=unfitted)
        tidy(ax)
        title = f"{name}: {(own >= mark).sum()} and {(other >= mark).sum()} of {len(rows)}"
        ax.set(title=title, xticks=[], xlim=(-1, len(rows)))
    axes[0].set_ylabel("Whole strings right at 451 to 500")
    # Below the axes, where it can hide no point.
    axes[0].legend(ncols=3, loc="upper left", bbox_to_anchor=(0, 0)).set_in_layout(False)
    axes[0].set_xlabel(" ", labelpad=10)
    return figure
