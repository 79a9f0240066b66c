"""Figures of a report. Each draws on a given `ax` and changes no global setting."""

from circuitmatch.plots.alignment import plot_alignment
from circuitmatch.plots.circuit import plot_circuit
from circuitmatch.plots.diagnosis import plot_diagnosis, plot_repairs
from circuitmatch.plots.figures import draw_all
from circuitmatch.plots.heads import plot_attention, plot_heads
from circuitmatch.plots.lengths import plot_lengths
from circuitmatch.plots.probes import plot_probes

__all__ = [
    "draw_all",
    "plot_alignment",
    "plot_attention",
    "plot_circuit",
    "plot_diagnosis",
    "plot_heads",
    "plot_lengths",
    "plot_probes",
    "plot_repairs",
]
