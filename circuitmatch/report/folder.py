"""The output folder of an analysis."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from circuitmatch.alignment.records import Report
from circuitmatch.files import write_atomically
from circuitmatch.plots import draw_all
from circuitmatch.report.page import render_page

_DPI = 130


def write_folder(report: Report, folder: Path) -> None:
    """Write `report.json`, `report.html` and `figures/`. The same report gives the same bytes."""
    figures = draw_all(report)
    pictures = {name: _bytes(figure, "png") for name, figure in figures.items()}
    files = {
        folder / "report.json": (report.model_dump_json(indent=1) + "\n").encode(),
        folder / "report.html": render_page(report, pictures).encode(),
    }
    for name, figure in figures.items():
        files[folder / "figures" / f"{name}.png"] = pictures[name]
        # The PNG has settled the layout, which is most of the cost of drawing.
        figure.set_layout_engine("none")
        files[folder / "figures" / f"{name}.pdf"] = _bytes(figure, "pdf")
    write_atomically(files)


def _bytes(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=_DPI, metadata=undated)
    return buffer.getvalue()
