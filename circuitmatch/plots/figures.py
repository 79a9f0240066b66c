"""The figures that go with every report."""

from matplotlib.figure import Figure

from circuitmatch.alignment.records import Report
from circuitmatch.plots import alignment, lengths, probes
from circuitmatch.plots.style import say

_COLUMNS = 3


def draw_all(report: Report) -> dict[str, Figure]:
    """By file name. They are not registered with pyplot, so nothing needs closing."""
    grid = Figure(alignment.size(report), layout="constrained")
    alignment.plot_alignment(report, grid.subplots())
    by_length = Figure(lengths.SIZE, layout="constrained")
    lengths.plot_lengths(report, by_length.subplots())
    return {"alignment": grid, "probes": _probe_panels(report), "lengths": by_length}


def _probe_panels(report: Report) -> Figure:
    panels = list(dict.fromkeys((x.step, x.encoding) for x in report.probes))
    rows = max(-(-len(panels) // _COLUMNS), 1)
    figure = Figure((3.6 * _COLUMNS, 0.4 + 2.4 * rows), layout="constrained")
    if not panels:
        say(figure.subplots(), "No step varies enough on these inputs to be probed")
        return figure
    axes = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for ax, (step, encoding) in zip(axes, panels, strict=False):
        probes.plot_probes(report, step, encoding, ax)
    for ax in axes[len(panels) :]:
        ax.set_axis_off()
    figure.legend(handles=probes.legend(), loc="outside upper left", ncols=4, frameon=False)
    return figure
