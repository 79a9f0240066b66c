"""The output folder of an analysis."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from pydantic_core import to_json

from circuitmatch.data.outputs import write_results
from circuitmatch.plots.figures import draw_all
from circuitmatch.plots.style import IN_A_COLUMN
from circuitmatch.records.naming import spelled_out
from circuitmatch.records.report import Report
from circuitmatch.report.latex import to_latex
from circuitmatch.report.page import render_page
from circuitmatch.report.paper import paper_tables
from circuitmatch.report.tables import tables, to_csv

DPI = 220


def write_folder(report: Report, folder: Path, keep_json: bool = False) -> None:
    """Write `report.json`, `report.html`, `hypothesis.json`, `figures/` and `tables/`.

    Equal reports give equal bytes. A file that the user wrote or changed gets a numbered backup.
    """
    shown = spelled_out(report, report.parts)
    figures = {name: pictures(figure) for name, figure in draw_all(shown).items()}
    files = {
        "report.json": (report.model_dump_json(indent=1) + "\n").encode(),
        "report.html": render_page(shown, {name: x["png"] for name, x in figures.items()}).encode(),
    }
    files["hypothesis.json"] = to_json(report.hypothesis) + b"\n"
    for name, kinds in figures.items():
        files |= {f"figures/{name}.{kind}": data for kind, data in kinds.items()}
    files |= {f"tables/{name}.csv": to_csv(x) for name, x in tables(shown).items()}
    files |= {f"tables/{name}.tex": to_latex(x, name) for name, x in paper_tables(shown).items()}
    if keep_json:
        del files["report.json"]
    write_results(folder, files, owned=("figures", "tables"))


def pictures(figure: Figure) -> dict[str, bytes]:
    """Return a figure as `png` and as `pdf`."""
    found = {}
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context(IN_A_COLUMN | {"pdf.fonttype": 42}):
        # Left to `savefig`, each file would be laid out, and drawn twice.
        if engine := figure.get_layout_engine():
            figure.set_dpi(DPI)
            engine.execute(figure)
        figure.set_layout_engine(None)
        for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=DPI, metadata=metadata)
            found[kind] = buffer.getvalue()
    return found
