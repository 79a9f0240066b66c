"""The summary in a terminal."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from circuitmatch.records.behaviour import Mismatch
from circuitmatch.records.comparison import Comparison
from circuitmatch.records.diagnostics import EdgeRecord
from circuitmatch.records.report import Report
from circuitmatch.report import explaining, text

_LONG_NAME = 14
_LONG_INPUT = 400
_MOST_HEADS = 6
_COLOURS = {
    **dict.fromkeys(("implements", "implemented"), "green"),
    **dict.fromkeys(("partly", "partial"), "yellow"),
    **dict.fromkeys(("differs", "disagrees", "not-found"), "red"),
    **dict.fromkeys(("inconclusive", "untestable"), "blue"),
}


def summary(report: Report) -> Group:
    """Return the report for a terminal. All is `Text`, so that no name is read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    is_long = any(len(step.name) > _LONG_NAME for step in report.steps)
    folded = ("Step", "Sites") if is_long else ("Sites",)
    for title in ("Step", "Verdict", "Sites", "IIA", "95%", "Chance", "Control", "Pairs"):
        table.add_column(title, overflow="fold", no_wrap=title not in folded)
    remarks = Table.grid(padding=(0, 2))
    for step in (*report.steps, *report.parts):
        table.add_row(
            Text(step.name, "bold"),
            Text(step.verdict, _COLOURS[step.verdict]),
            Text(text.where(step) + text.company(step)),
            Text(text.number(step.score)),
            Text(text.span(step.interval)),
            Text(text.number(step.chance)),
            Text(text.number(step.control)),
            Text(str(step.pairs or "–")),
        )
        remarks.add_row(Text(step.name, "bold"), Text(text.remarks(step)))
    facts = [text.answers(report), text.faithfulness(report), text.completeness(report)]
    facts += [_edge(x) for x in report.wiring if x.verdict != "internal"]
    real, made_up = explaining.counterexamples(report)
    facts += [f"Differs on: {_clipped(x)}" for x in real[:1]]
    facts += [f"Differs on a made-up input: {_clipped(x)}" for x in made_up[:1]]
    facts += filter(None, [explaining.every_string(report)])
    answers = [Text.assemble((f"{x} ", "bold"), y) for x, y in explaining.answers(report)[1:]]
    describe = explaining.head if len(report.heads) <= _MOST_HEADS else explaining.brief
    heads = [Text(describe(x)) for x in report.heads]
    if heads:
        heads += [Text(explaining.INDICES), Text()]
    verdict = Text(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}")
    return Group(
        verdict,
        Text(report.summary),
        *(Text(f"Note: {note}", "yellow") for note in report.notes),
        *answers[: 2 if report.diagnosis else 1],
        table,
        remarks,
        Text(),
        *heads,
        *map(Text, [*facts, text.inputs(report)]),
    )


def _edge(edge: EdgeRecord) -> str:
    said = f"{edge.source} -> {edge.target}: {edge.verdict}"
    if edge.score and edge.through != "all":
        said += f", through {edge.through}"
    return f"{said} ({edge.score:.2f})." if edge.score else f"{said}."


def _clipped(x: Mismatch) -> str:
    """Shorten a long input. `report.json` has the whole of it."""
    short = f"{x.input[: _LONG_INPUT // 2]} ... {x.input[-_LONG_INPUT // 2 :]}"
    return text.mismatch(x.model_copy(update={"input": min(x.input, short, key=len)}))


def ranking(comparison: Comparison, notes: list[str]) -> Group:
    table = Table("", "Program", "Verdict", "Score", "Answers", box=box.SIMPLE_HEAD, pad_edge=False)
    examples = []
    for x in comparison.ranking:
        verdict = Text(x.verdict, _COLOURS[x.verdict])
        table.add_row(str(x.rank), Text(x.program), verdict, f"{x.score:.2f}", f"{x.agreement:.3f}")
        examples += [f"{x.program} differs on {text.mismatch(y)}" for y in x.counterexamples[:1]]
    if examples:
        examples.append("Some of these inputs may be made up, and outside what the task allows.")
    lines = [*(x.summary for x in comparison.duels), *examples]
    return Group(*(Text(f"Note: {note}", "yellow") for note in notes), table, *map(Text, lines))
