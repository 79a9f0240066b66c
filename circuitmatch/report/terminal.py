"""The summary in a terminal. All is `Text`, so that no name is read as markup."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from circuitmatch.records.behaviour import Mismatch
from circuitmatch.records.comparison import Comparison
from circuitmatch.records.diagnostics import EdgeRecord
from circuitmatch.records.naming import spelled_out
from circuitmatch.records.report import Report, StepRecord
from circuitmatch.report import explaining, text

_LONG_INPUT = 400
_WHERE = 26
"""The most letters in a line of that column."""
COLOURS = {
    **dict.fromkeys(("implements", "implemented"), "green"),
    **dict.fromkeys(("partly", "partial"), "yellow"),
    **dict.fromkeys(("differs", "disagrees", "not-found"), "red"),
    **dict.fromkeys(("inconclusive", "untestable"), "blue"),
}


def summary(report: Report, detail: bool = False) -> Group:
    """Return the verdict, the three answers and the program; with `detail`, the evidence too."""
    report = spelled_out(report, report.parts)
    parts: list[RenderableType] = [
        Text(f"Verdict: {report.verdict}", f"bold {COLOURS[report.verdict]}"),
        *(Text.assemble((f"{x} ", "bold"), y) for x, y in explaining.answers(report)),
        *(Text(f"Note: {note}", "yellow") for note in report.notes),
    ]
    if report.verdict == "disagrees" or detail:
        real, _ = explaining.counterexamples(report)
        parts += [Text(f"Differs on: {_clipped(x)}") for x in real[:1]]
    parts += [Text(), _program(report), *map(Text, _key(report)), Text()]
    if detail:
        parts += _evidence(report)
    elif report.verdict != "disagrees":
        parts += _shortfalls(report)
    return Group(*parts)


def _program(report: Report) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    table.add_column("Step", overflow="fold")
    for title in ("Verdict", "IIA"):
        table.add_column(title, no_wrap=True)
    table.add_column("Where", overflow="fold", max_width=_WHERE)
    above = None
    for step in (x for own in report.steps for x in (own, *report.parts_of(own))):
        line = f"  its count {step.name}" if step.within else step.definition
        where, verdict = text.where(step), Text(step.verdict, COLOURS[step.verdict])
        if above and above.shares_test_with(step) and len(where) > _WHERE:
            where = "as above"
        table.add_row(Text(line), verdict, Text(text.number(step.score)), Text(where))
        above = step
    return table


def _key(report: Report) -> Iterator[str]:
    """Yield what the scores are, with their sample size and their controls."""
    scored = [x for x in (*report.steps, *report.parts) if x.score is not None]
    if scored:
        low, high = min(x.pairs for x in scored), max(x.pairs for x in scored)
        yield (
            "IIA: how often model and program agree when the step comes from another input "
            f"({low if low == high else f'{low} to {high}'} pairs; at most "
            f"{max(x.chance or 0 for x in scored):.2f} by chance, and "
            f"{max(x.control or 0 for x in scored):.2f} with shuffled weights)."
        )
    for steps in (x for x in report.variables if len(x) > 1 and x[0].tested_with):
        yield f"No intervention separates {text.names(steps)}, so they were tested as one."


def _shortfalls(report: Report) -> Iterator[Text]:
    """Yield each reason why a step is not implemented, once."""
    reasons: dict[str, list[StepRecord]] = {}
    for step in (x for own in report.variables for x in own if x.verdict != "implemented"):
        instead = f" In its place, {step.instead}." if step.instead else ""
        reasons.setdefault(step.reason + instead, []).append(step)
    for reason, steps in reasons.items():
        yield Text.assemble((f"{text.names(steps)}: ", "bold"), reason)


def _evidence(report: Report) -> Iterator[Text]:
    yield from (Text(report.summary), Text())
    for steps in report.variables:
        step, said = steps[0], text.remarks(steps[0])
        if step.score is not None:
            said = (
                f"IIA {text.with_interval(step.score, step.interval)} at "
                f"{' + '.join(step.tested_at)}; chance {text.number(step.chance)}, shuffled "
                f"weights {text.number(step.control)}; {step.pairs:,} pairs. {said}"
            )
        yield Text.assemble((f"{text.names(steps)}: ", "bold"), said)
    if report.heads:
        yield from map(Text, ["", *map(explaining.head, report.heads), explaining.INDICES])
    facts = ["", text.answers(report), text.faithfulness(report), text.completeness(report)]
    facts += [_edge(x) for x in report.wiring if x.verdict != "internal"]
    _, made_up = explaining.counterexamples(report)
    facts += [f"Differs on a made-up input: {_clipped(x)}" for x in made_up[:1]]
    facts += filter(None, [explaining.every_string(report)])
    yield from map(Text, [*facts, text.inputs(report)])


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
        verdict = Text(x.verdict, COLOURS[x.verdict])
        table.add_row(str(x.rank), Text(x.program), verdict, f"{x.score:.2f}", f"{x.agreement:.3f}")
        examples += [f"{x.program} differs on {text.mismatch(y)}" for y in x.counterexamples[:1]]
    if examples:
        examples.append("Some of these inputs may be made up, and outside what the task allows.")
    lines = [*(x.summary for x in comparison.duels), *examples]
    return Group(*(Text(f"Note: {note}", "yellow") for note in notes), table, *map(Text, lines))
