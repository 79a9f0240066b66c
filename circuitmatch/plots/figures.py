"""The figures that go with every report."""

from matplotlib.figure import Figure

from circuitmatch.plots import alignment, circuit, lengths, probes
from circuitmatch.plots.style import say
from circuitmatch.report.records import Report

_COLUMNS = 3
_MOST_PANELS = 12


def draw_all(report: Report) -> dict[str, Figure]:
    """By file name. They are not registered with pyplot, so nothing needs closing."""
    grid = Figure(alignment.size(report), layout="constrained")
    alignment.plot_alignment(report, grid.subplots())
    by_length = Figure(lengths.SIZE, layout="constrained")
    lengths.plot_lengths(report, by_length.subplots())
    drawn = Figure(circuit.size(report), layout="constrained")
    circuit.plot_circuit(report, drawn.subplots())
    return {
        "circuit": drawn,
        "alignment": grid,
        "probes": _probe_panels(report),
        "lengths": by_length,
    }


def _probe_panels(report: Report) -> Figure:
    panels = list(dict.fromkeys((x.step, x.encoding) for x in report.probes))
    if len(panels) > _MOST_PANELS:
        # With many steps, each keeps the encoding that is read best.
        best = {x.step: x.encoding for x in sorted(report.probes, key=lambda x: x.score)}
        panels = [x for x in panels if best[x[0]] == x[1]]
    left_out, panels = len(panels) - _MOST_PANELS, panels[:_MOST_PANELS]
    rows = max(-(-len(panels) // _COLUMNS), 1)
    figure = Figure((3.6 * _COLUMNS, 0.4 + 2.4 * rows), layout="constrained")
    if not panels:
        say(figure.subplots(), "No step was probed")
        return figure
    axes = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for ax, (step, encoding) in zip(axes, panels, strict=False):
        probes.plot_probes(report, step, encoding, ax)
    for ax in axes[len(panels) :]:
        ax.set_axis_off()
    if left_out > 0:
        figure.supxlabel(f"{left_out} more steps are in the table of probes.", size=9)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=4, frameon=False
    )
    return figure
