"""The figures that go with every report."""

from collections.abc import Callable
from functools import partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.plots import alignment, circuit, diagnosis, heads, lengths, probes, shares
from circuitmatch.plots.style import COLUMN, IN_A_COLUMN, Size, figure_of, say
from circuitmatch.records.report import Report
from circuitmatch.sites import Site

Plot = Callable[[Report, Axes], Axes]

_MOST_PANELS = 8


def draw_all(report: Report) -> dict[str, Figure]:
    """Draw every figure, by file name."""
    plots: dict[str, tuple[Plot, Size]] = {
        "circuit": (circuit.plot_circuit, circuit.size(report)),
        "alignment": (alignment.plot_alignment, alignment.size(report)),
        "lengths": (lengths.plot_lengths, lengths.SIZE),
    }
    if report.heads:
        plots["heads"] = heads.plot_heads, heads.size(report)
    if report.diagnosis:
        plots["diagnosis"] = diagnosis.plot_diagnosis, diagnosis.SIZE
    if report.diagnosis and report.diagnosis.repairs:
        plots["repairs"] = diagnosis.plot_repairs, diagnosis.bars_size(report)
    if report.diagnosis and diagnosis.has_shares(report.diagnosis):
        plots["causes"] = diagnosis.plot_causes, diagnosis.bars_size(report)
    figures = {name: figure_of(partial(plot, report), size) for name, (plot, size) in plots.items()}
    with matplotlib.rc_context(IN_A_COLUMN):
        figures["probes"] = _probe_panels(report)
        if any(x.shapley for x in (*report.steps, *report.parts)):
            figures["shares"] = shares.panels(report)
        for site in (x.site for x in report.attention_pictures):
            figures[f"attention_{Site.parse(site)}"] = heads.with_pattern(report, site)
    return figures


def _probe_panels(report: Report) -> Figure:
    panels = list(dict.fromkeys((x.step, x.encoding) for x in report.probes))
    if len(panels) > _MOST_PANELS:
        # With many steps, each keeps the encoding that is read best.
        best = {x.step: x.encoding for x in sorted(report.probes, key=lambda x: x.score)}
        panels = [x for x in panels if best[x[0]] == x[1]]
    left_out, panels = len(panels) - _MOST_PANELS, panels[:_MOST_PANELS]
    rows = max(-(-len(panels) // 2), 1)
    figure = Figure((COLUMN, 0.4 + 1.6 * rows), layout="constrained")
    if not panels:
        say(figure.subplots(), "No step was probed")
        return figure
    axes = figure.subplots(rows, 2, squeeze=False).ravel()
    for ax, (step, encoding) in zip(axes, panels, strict=False):
        probes.plot_probes(report, step, encoding, ax)
    for ax in axes[len(panels) :]:
        ax.set_axis_off()
    if left_out > 0:
        figure.supxlabel(f"{left_out} more steps are in the table of probes.", size="small")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper left", ncols=2, frameon=False, fontsize="small")
    return figure
