"""The figures that go with every report."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.plots import alignment, circuit, diagnosis, heads, lengths, probes, shares
from circuitmatch.plots.style import say
from circuitmatch.records.report import Report
from circuitmatch.sites import Site

Plot = Callable[[Report, Axes], Axes]

_COLUMNS = 3
_MOST_PANELS = 12


def draw_all(report: Report) -> dict[str, Figure]:
    """Draw every figure, by file name. Pyplot does not hold them, so nothing needs closing."""
    plots: dict[str, tuple[Plot, tuple[float, float]]] = {
        "circuit": (circuit.plot_circuit, circuit.size(report)),
        "alignment": (alignment.plot_alignment, alignment.size(report)),
        "lengths": (lengths.plot_lengths, lengths.SIZE),
    }
    if report.heads:
        plots["heads"] = heads.plot_heads, heads.size(report)
    if report.diagnosis:
        plots["diagnosis"] = diagnosis.plot_diagnosis, diagnosis.SIZE
    if report.diagnosis and report.diagnosis.repairs:
        plots["repairs"] = diagnosis.plot_repairs, diagnosis.SIZE
    if report.diagnosis and diagnosis.has_shares(report.diagnosis):
        plots["causes"] = diagnosis.plot_causes, diagnosis.SIZE
    figures = {"probes": _probe_panels(report)}
    if any(len(x.shapley) > 1 for x in shares.shared_steps(report)):
        figures["shares"] = shares.panels(report)
    for name, (plot, size) in plots.items():
        figures[name] = Figure(size, layout="constrained")
        plot(report, figures[name].subplots())
    sites = (x.site for x in report.attention_pictures)
    return figures | {f"attention_{Site.parse(x)}": heads.side_by_side(report, x) for x in sites}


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
