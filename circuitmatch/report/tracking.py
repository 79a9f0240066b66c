"""The sentences, the tables and the files of a track."""

import textwrap
from functools import partial
from html import escape
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from circuitmatch.data.outputs import write_results
from circuitmatch.plots import tracking
from circuitmatch.plots.style import figure_of
from circuitmatch.records.naming import spelled_out
from circuitmatch.records.report import StepRecord
from circuitmatch.records.tracking import Forming, Tracking
from circuitmatch.report import text
from circuitmatch.report.folder import pictures
from circuitmatch.report.latex import PaperTable, to_latex
from circuitmatch.report.lengths import span
from circuitmatch.report.tables import to_csv
from circuitmatch.report.terminal import COLOURS

_MARK = "*"
_STEPS_ACROSS = 3
"""With more steps than this, a paper's table has no room for their intervals."""


def for_readers(record: Tracking) -> Tracking:
    return spelled_out(record, record.checkpoints[-1].parts)


def summary(record: Tracking) -> str:
    """Say when each step forms, and which is last."""
    if not record.forming:
        return "No step could be tested in any checkpoint."
    alike: dict[str, list[str]] = {}
    for entry in record.forming:
        alike.setdefault(_when(record, entry), []).extend(entry.steps)
    said = [f"{', '.join(steps)}: {when}." for when, steps in alike.items()]
    formed = [x for x in record.forming if x.by is not None]
    if record.last:
        said.append(f"Last to form: {', '.join(record.last)}.")
    elif len(formed) == len(record.forming) > 1:
        said.append("These checkpoints do not show which step forms last.")
    return " ".join(said)


def _when(record: Tracking, entry: Forming) -> str:
    labels, series = [x.label for x in record.checkpoints], record.series(entry.steps[0])
    end = len(labels) if entry.by is None else labels.index(entry.by)
    if entry.by is None:
        said = f"{series[-1].verdict.replace('-', ' ')} in the last checkpoint"
    elif end == 0:
        said = f"already formed in {entry.by}, the first checkpoint"
    elif entry.after is None:
        said = f"formed by {entry.by}"
    else:
        said = f"formed after {entry.after} and by {entry.by}"
    if earlier := [labels[k] for k in range(end) if series[k].verdict == "implemented"]:
        said += f", though implemented earlier, in {', '.join(earlier)}"
    return said


def table(record: Tracking) -> pd.DataFrame:
    """Return a row for each checkpoint and each step that the program names."""
    rows = []
    for point in record.checkpoints:
        for x in point.steps:
            low, high = x.interval or (None, None)
            row = {"model": point.model, "step": x.name, "score": x.score, "verdict": x.verdict}
            row |= {"low": low, "high": high, "chance": x.chance, "control": x.control}
            row |= {"pairs": x.pairs, "sites": " + ".join(x.sites)}
            row |= {"accuracy": point.short.exact_match}
            rows.append(row | {"longer_accuracy": point.long.exact_match if point.long else None})
    figures = ["score", "low", "high", "chance", "control", "longer_accuracy"]
    return pd.DataFrame(rows).astype(dict.fromkeys(figures, float))


def paper_table(record: Tracking, has_intervals: bool) -> PaperTable:
    """Return a row for each checkpoint, with a column for each variable."""
    first, series = record.checkpoints[0], [record.series(x.steps[0]) for x in record.forming]
    headers = ["Checkpoint", f"Right at {span(record.inputs.unit, first.short.lengths)}"]
    sizes = f"{first.short.sequences:,} held-out inputs"
    if first.long and record.long_unit:
        headers.append(f"Right at {span(record.long_unit, first.long.lengths)}")
        sizes += f" and {first.long.sequences:,} longer ones"
    rows = []
    for k, point in enumerate(record.checkpoints):
        right = [text.number(x.exact_match) for x in (point.short, point.long) if x]
        rows.append([point.label, *right, *(_score(x[k], has_intervals) for x in series)])
    caption = f"The share of whole sequences that are right, on {sizes}"
    if scored := [x for own in series for x in own if x.score is not None]:
        caption += (
            "; and each step's interchange intervention accuracy (IIA)"
            f"{', with its 95% interval,' if has_intervals else ''} on at least "
            f"{min(x.pairs for x in scored)} pairs. {_MARK} The step is implemented. With shuffled "
            f"weights, the IIA is at most {max(x.control or 0 for x in scored):.2f}"
        )
    steps = [", ".join(x.steps) for x in record.forming]
    return PaperTable(f"{caption}.", [*headers, *steps], rows)


def _score(step: StepRecord, has_interval: bool) -> str:
    figure = text.with_interval(step.score, step.interval if has_interval else None)
    return f"{_MARK}{figure}" if step.verdict == "implemented" else figure


def terminal(record: Tracking, detail: bool) -> Group:
    record = for_readers(record)
    plain = paper_table(record, has_intervals=detail)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    grid.add_column(plain.headers[0], no_wrap=True)
    for header in plain.headers[1:]:
        grid.add_column(
            Text(textwrap.fill(header, 12, break_long_words=False)),
            justify="right",
            overflow="fold",
            min_width=5,
        )
    for row in plain.rows:
        grid.add_row(*(Text(x, "green" if x.startswith(_MARK) else "") for x in row))
    lines = [Text(plain.caption)]
    lines.append(Text.assemble("The last checkpoint: ", (record.verdict, COLOURS[record.verdict])))
    for entry in record.forming:
        where = text.where(record.series(entry.steps[0])[-1])
        lines.append(Text(f"  {', '.join(entry.steps)}: {where}"))
    notes = (Text(f"Note: {note}", "yellow") for note in record.notes)
    return Group(Text(record.summary, "bold"), *notes, grid, *lines)


def to_html(record: Tracking) -> str:
    plain = paper_table(for_readers(record), has_intervals=True)
    grid = pd.DataFrame(plain.rows, columns=[*plain.headers]).to_html(index=False)
    return f"<p>{escape(record.summary)}</p>{grid}<p>{escape(plain.caption)}</p>"


def write_folder(record: Tracking, folder: Path) -> None:
    shown = for_readers(record)
    figure = figure_of(partial(tracking.plot_tracking, shown), tracking.size(shown))
    printed = paper_table(shown, has_intervals=len(shown.forming) <= _STEPS_ACROSS)
    files = {
        "track.json": (record.model_dump_json(indent=1) + "\n").encode(),
        "track.csv": to_csv(table(record)),
        "track.tex": to_latex(printed, "track"),
    }
    write_results(folder, files | {f"track.{kind}": x for kind, x in pictures(figure).items()})
