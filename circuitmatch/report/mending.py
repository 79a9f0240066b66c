"""The sentences and the table of a repair."""

import pandas as pd
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from circuitmatch.experiment.criteria import MENDED
from circuitmatch.records.diagnosis import Accuracy
from circuitmatch.records.mending import BASELINE, Mending, RemedyRecord
from circuitmatch.report import text
from circuitmatch.report.latex import PaperTable
from circuitmatch.report.lengths import span

_COLOURS = {"mended": "green", "not needed": "green", "improved": "yellow"}


def summary(record: Mending) -> str:
    as_it_is, taken = record.remedies[0], record.taken
    before = as_it_is.by_length[-1]
    where = f"at {span(record.unit, before.lengths)}"
    if record.outcome == "disagrees":
        return (
            "The model does not give the program's answers at the training lengths, so training on "
            "them would teach it another task. Nothing was tried; check the program and the inputs."
        )
    if record.outcome == "not needed":
        return f"The model already gets {_figure(before)} of whole sequences right {where}."
    if taken is None:
        return (
            f"No remedy helps. The model gets {_figure(before)} of whole sequences right {where}, "
            "and is left as it was. A greater --max-length may do more."
        )
    said = [
        f'With the remedy "{taken.name}", whole sequences {where} go from {before.exact_match:.2f} '
        f"to {_figure(taken.by_length[-1])}, and those at the training lengths from "
        f"{as_it_is.by_length[0].exact_match:.3f} to {taken.by_length[0].exact_match:.3f}.",
        taken.description,
        _cost(record, taken),
    ]
    for plain in (x for x in record.remedies if x.name == BASELINE and x is not taken):
        said.append(f"Plain training gives {plain.by_length[-1].exact_match:.2f}.")
    if record.outcome != "mended":
        said.append(_shortfall(taken))
    others = [x for x in record.remedies if x.change and x is not taken and x.mends]
    said += [f"With no training, this mends it too: {x.change}." for x in others[:1]]
    return " ".join([*said, _verdicts(record)])


def _figure(x: Accuracy) -> str:
    return f"{x.exact_match:.2f} {text.span(x.interval)} ({x.sequences} inputs)"


def _cost(record: Mending, remedy: RemedyRecord) -> str:
    if remedy.change:
        return "The weights are as they were, so you must make that change yourself."
    if not remedy.steps:
        return "It took no training."
    longest = record.longest_seen(remedy)
    size = f"up to {longest} tokens" if record.unit == "tokens" else f"length up to {longest}"
    return (
        f"It took {remedy.steps:,} steps, and saw inputs of {size} "
        f"and position ids up to {remedy.highest_position}."
    )


def _shortfall(remedy: RemedyRecord) -> str:
    if not remedy.keeps_short:
        return "It costs too many of the short inputs for a mended model."
    if all(x.exact_match >= MENDED.level for x in remedy.by_length[1:]):
        return "The longer inputs are too few to show that it is mended; give more with --longer."
    return "That falls short of a mended model; a greater --max-length may do more."


def _verdicts(record: Mending) -> str:
    if record.verdict_after == record.verdict_before:
        return f'Analysed again, its verdict is still "{record.verdict_after}".'
    return (
        f'Analysed again, its verdict is "{record.verdict_after}", where it was '
        f'"{record.verdict_before}".'
    )


def label(x: Accuracy) -> str:
    return "-".join(map(str, dict.fromkeys(x.lengths)))


def table(record: Mending) -> pd.DataFrame:
    """Return a row for each remedy. `exact_match` and its interval are of the longest range."""
    rows = []
    for x in record.remedies:
        last = x.by_length[-1]
        row = {"remedy": x.name, "chosen": x.name == record.chosen, "steps": x.steps}
        row |= {"longest_input": x.longest_input, "highest_position": x.highest_position}
        row |= {f"accuracy_{label(y)}": y.exact_match for y in x.by_length}
        row |= {"exact_match": last.exact_match, "low": last.interval[0], "high": last.interval[1]}
        rows.append(
            row | {"sequences": last.sequences, "change": x.change, "description": x.description}
        )
    return pd.DataFrame(rows).astype({"highest_position": "Int64"})


def paper_table(record: Mending) -> PaperTable:
    ranges, rows = record.remedies[0].by_length, []
    for x in record.remedies:
        name = x.name + (" (a change of code)" if x.change else "")
        name += " (taken)" if x.name == record.chosen else ""
        seen = [f"{x.steps:,}", str(record.longest_seen(x))] if x.steps else ["–", "–"]
        *shorter, last = x.by_length
        figures = [text.number(y.exact_match) for y in shorter]
        rows.append([name, *seen, *figures, text.with_interval(last.exact_match, last.interval)])
    sizes = ", ".join(f"{x.sequences:,}" for x in ranges)
    return PaperTable(
        f"The share of whole sequences that are right under each remedy, by {record.unit}, on "
        f"{sizes} held-out inputs. The first range is that of training. "
        "Brackets are 95% intervals.",
        ["Remedy", "Training steps", "Longest input seen", *map(label, ranges)],
        rows,
    )


def terminal(record: Mending, fault: str) -> Group:
    """Return the repair for a terminal. `fault` is what the first analysis said of the failure."""
    ranges = record.remedies[0].by_length
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    grid.add_column("Remedy", overflow="fold")
    for title in ("Steps", "Longest\ninput", "Highest\nposition"):
        grid.add_column(title, justify="right", no_wrap=True)
    for x in ranges:
        grid.add_column(f"{label(x)}\nn={x.sequences}", justify="right", no_wrap=True)
    for remedy in record.remedies:
        seen = remedy.steps, record.longest_seen(remedy), remedy.highest_position
        grid.add_row(
            Text(remedy.name + (" (code)" if remedy.change else "")),
            *(str(x) if remedy.steps else "" for x in seen),
            *(f"{x.exact_match:.2f}" for x in remedy.by_length),
            style="bold" if remedy.name == record.chosen else None,
        )
    return Group(
        Text(f"Outcome: {record.outcome}", f"bold {_COLOURS.get(record.outcome, 'red')}"),
        Text(record.summary),
        *(Text(f"Note: {note}", "yellow") for note in record.notes),
        grid,
        Text(f"The figures are shares of whole sequences on the test split, by {record.unit}."),
        *([Text.assemble(("What failed? ", "bold"), fault)] if fault else []),
    )
