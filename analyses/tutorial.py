"""The results that the tutorial shows, and its figures.

python -m analyses.tutorial
"""

from contextlib import chdir
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import circuitmatch as cm
from analyses.drawing import headed
from analyses.running import RESULTS
from circuitmatch.plots.remedies import plot_remedies
from circuitmatch.records.mending import Mending

FOLDER = Path(__file__).parent.parent / "examples" / "brackets"
REPORT, REPAIR, TRACK = (RESULTS / f"{x}_brackets.json" for x in ("report", "repair", "track"))


def shares() -> Figure:
    figure = headed("The first layer counts the depth, and both layers test it", 1.7)
    result = cm.Alignment.load(REPORT)
    for ax, step in zip(figure.subplots(1, 2), ("DEPTH", "CLOSED"), strict=True):
        result.plot_shares(step, ax)
    return figure


def mended() -> Figure:
    figure = headed("Each remedy for the bracket model, by length", 2.8)
    record = Mending.model_validate_json(REPAIR.read_text())
    plot_remedies(record, figure.subplots()).set_title("", loc="left")
    return figure


def tracked() -> Figure:
    figure = headed("The bracket model's steps form early, and long inputs stay wrong", 2.4)
    cm.Tracked.load(TRACK).plot(figure.subplots()).set_title("", loc="left")
    return figure


if __name__ == "__main__":
    given: dict[str, Any] = {"inputs": "inputs.txt", "longer": "longer.txt"}
    with chdir(FOLDER):
        model, run = cm.load_model("step1600.pt", module="net.py:Net"), Path().glob("step*.pt")
        records = {
            REPORT: cm.analyze(model, "depth.crasp", **given).report,
            REPAIR: cm.repair(model, "depth.crasp", **given).record,
            TRACK: cm.track(run, "depth.crasp", module="net.py:Net", **given).record,
        }
    for path, record in records.items():
        path.write_text(record.model_dump_json() + "\n")
