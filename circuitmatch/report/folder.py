"""The output folder of an analysis."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from pydantic_core import to_json

from circuitmatch.data.outputs import write_results
from circuitmatch.plots.figures import draw_all
from circuitmatch.records.report import Report
from circuitmatch.report.page import render_page
from circuitmatch.report.tables import tables, to_csv, to_latex

_DPI = 110


def write_folder(report: Report, folder: Path, keep_json: bool = False) -> None:
    """Write `report.json`, `report.html`, `hypothesis.json`, `figures/` and `tables/`.

    Equal reports give equal bytes. A file that the user wrote or changed gets a numbered backup.
    """
    figures = draw_all(report)
    for figure in figures.values():
        # Left to `savefig`, each file would be laid out, and drawn twice.
        if engine := figure.get_layout_engine():
            figure.set_dpi(_DPI)
            engine.execute(figure)
        figure.set_layout_engine(None)
    pictures = {name: picture(figure, "png") for name, figure in figures.items()}
    files = {
        "report.json": (report.model_dump_json(indent=1) + "\n").encode(),
        "report.html": render_page(report, pictures).encode(),
    }
    files["hypothesis.json"] = to_json(report.hypothesis) + b"\n"
    for name, figure in figures.items():
        files[f"figures/{name}.png"] = pictures[name]
        files[f"figures/{name}.pdf"] = picture(figure, "pdf")
    for name, table in tables(report).items():
        files[f"tables/{name}.csv"] = to_csv(table)
        files[f"tables/{name}.tex"] = to_latex(table)
    if keep_json:
        del files["report.json"]
    write_results(folder, files, owned=("figures", "tables"))


def picture(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=_DPI, metadata=undated)
    return buffer.getvalue()
