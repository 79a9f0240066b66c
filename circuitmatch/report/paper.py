"""A report's tables as a paper prints them: in words, with intervals, and with a caption."""

from collections.abc import Sequence
from pathlib import PurePath

from circuitmatch.experiment.criteria import PASSES
from circuitmatch.records.heads import NOT_DESCRIBED
from circuitmatch.records.report import Report
from circuitmatch.report import text
from circuitmatch.report.latex import PaperTable
from circuitmatch.report.lengths import REPAIRS, span
from circuitmatch.report.text import number, with_interval
from circuitmatch.sites import counted

IIA = (
    "IIA is the interchange intervention accuracy: how often model and program agree when a step "
    "and its sites take their values from another input."
)
_BRACKETS = "Brackets are 95% intervals."
_CONTROLS = "Chance takes the step from an unrelated input, and the control has shuffled weights."
_SCORE = ["IIA [95%]", "Chance", "Control", "Pairs"]


def paper_tables(report: Report) -> dict[str, PaperTable]:
    """Return the tables that have rows, by file name."""
    makers = {"steps": _steps, "shares": _shares, "scores": _scores, "contests": _contests}
    makers |= {"probes": _probes, "wiring": _wiring, "heads": _heads}
    if report.diagnosis:
        makers |= {"diagnosis": _repairs, "causes": _causes}
    tables = {name: make(report) for name, make in makers.items()}
    return {name: x for name, x in tables.items() if x.rows}


def _steps(report: Report) -> PaperTable:
    rows = []
    for steps in report.variables:
        x = steps[0]
        figures = [with_interval(x.score, x.interval), number(x.chance), number(x.control)]
        verdict = x.verdict.replace("-", " ")
        rows.append([text.names(steps), verdict, text.where(x), *figures, _count(x.pairs)])
    program = PurePath(report.program.name).name or "the program"
    despite = (x for x in report.variables if (x[0].score or 0) >= PASSES.level)
    reasons = [f" {text.names(x)}: {x[0].reason}" for x in despite if x[0].verdict != "implemented"]
    return PaperTable(
        f"Where the model computes each step of {program} (verdict: {report.verdict}). {IIA} A "
        f"step passes from {PASSES.level}. {_CONTROLS} Steps in one row are tested as one."
        + "".join(reasons),
        ["Step", "Verdict", "Where", *_SCORE],
        rows,
        text_columns=(0, 1, 2),
    )


def _shares(report: Report) -> PaperTable:
    rows = []
    for steps in report.variables:
        shares, margins = steps[0].shapley, steps[0].shapley_margin
        for k, site in enumerate(sorted(shares, key=lambda x: -shares[x])):
            share, margin = shares[site], margins.get(site)
            interval = (share - margin, share + margin) if margin else None
            rows.append(["" if k else text.names(steps), site, with_interval(share, interval)])
    return PaperTable(
        "Each site's share of each step: its Shapley value for moving the logits when the step is "
        f"set. A step's shares sum to 1, and other sites have none. {_BRACKETS}",
        ["Step", "Site", "Share [95%]"],
        rows,
        text_columns=(0, 1),
    )


def _scores(report: Report) -> PaperTable:
    rows = []
    for x in report.scores:
        figures = [with_interval(x.score, x.interval), number(x.chance), number(x.control)]
        rows.append([_listed(x.steps), counted(x.sites, 3), *figures, _count(x.pairs)])
    caption = f"Each step at each site. {IIA} {_CONTROLS}"
    return PaperTable(caption, ["Step", "Sites", *_SCORE], rows, text_columns=(0, 1))


def _contests(report: Report) -> PaperTable:
    return PaperTable(
        "Other accounts of the model, each judged on the cases where it predicts otherwise than "
        "the program. Support is the share of those that follow each, or the variance that a probe "
        "reads.",
        ["Step", "Rival", "Outcome", "Support: program", "Support: rival", "Cases"],
        [
            [
                _listed(x.steps) or "the answer",
                x.rival,
                x.outcome,
                *map(number, x.support),
                _count(x.cases),
            ]
            for x in report.contests
        ],
        text_columns=(0, 1, 2),
    )


def _probes(report: Report) -> PaperTable:
    rows = []
    for x in report.probes:
        figures = map(number, (x.score, x.control, x.baseline, x.transfer))
        read = f"{x.encoding}, {x.metric.replace('R2', 'R²')}"
        rows.append([x.step, x.site, read, *figures, _count(x.rows)])
    headers = ["Step", "Site", "Encoding, metric", "Score", "Control", "Token and position"]
    return PaperTable(
        "Linear probes of each step, on held-out inputs; beside them, probes of a model with "
        "shuffled weights, and of the token and the position alone.",
        [*headers, "Longer inputs", "Positions"],
        rows,
        text_columns=(0, 1, 2),
    )


def _wiring(report: Report) -> PaperTable:
    inputs, rows = {"q": "queries", "k": "keys", "v": "values", "all": "all inputs"}, []
    for x in report.wiring:
        figures = ["–"] * 4
        if own := x.inputs.get(x.through or ""):
            figures = [
                inputs[str(x.through)],
                number(x.score),
                number(own.control),
                _count(own.pairs),
            ]
        rows.append([x.source, x.target, x.verdict, *figures])
    return PaperTable(
        "Whether the sites of each step read those of the step before, by path patching. The "
        "control has shuffled weights. An internal edge lies within the same heads.",
        ["From", "To", "Verdict", "Through", "IIA", "Control", "Pairs"],
        rows,
        text_columns=(0, 1, 2, 3),
    )


def _heads(report: Report) -> PaperTable:
    rows = []
    for x in report.heads:
        in_crasp = {True: "yes", False: "no", None: "–"}[x.in_crasp]
        figures = [with_interval(x.kept, x.interval), number(x.control), _count(x.sequences)]
        if x.reads == NOT_DESCRIBED:
            figures[0] = "–"
        rows.append([x.site, x.operation, in_crasp, *figures])
    return PaperTable(
        "What the heads do. The figures are the shares of whole sequences that keep their "
        "answers when the head, with any that cover for it, is replaced by its operation or by its "
        f"mean. {_BRACKETS}",
        ["Head", "Operation", "In C-RASP", "With its operation [95%]", "With its mean", "Inputs"],
        rows,
        text_columns=(0, 1),
    )


def _repairs(report: Report) -> PaperTable:
    found, rows = report.diagnosis, []
    assert found
    for x in found.repairs:
        name = x.step or _listed(x.steps)
        for blame in (y for y in found.blamed if y.step in x.steps):
            name += " (blamed)" if blame.confirmed else " (blame not confirmed)"
        figures = [number(x.before), with_interval(x.exact_match, x.interval), number(x.control)]
        rows.append(
            [name, REPAIRS[x.kinds[-1]], with_interval(x.share, x.share_interval), *figures]
        )
    where = "longer inputs"
    for x in found.repairs[:1]:
        where = f"{x.sequences:,} inputs of {span(found.unit, x.lengths)}"
    return PaperTable(
        f"Whole sequences that are right on {where}, before and after each step is made ideal. A "
        f"step's share is the part of the loss that it wins back after those before it. "
        f"{_BRACKETS}",
        ["Step", "Repair", "Share of the loss [95%]", "Before", "After [95%]", "Scrambled repair"],
        rows,
        text_columns=(0, 1),
    )


def _causes(report: Report) -> PaperTable:
    assert report.diagnosis
    return PaperTable(
        "Causes of the failure on longer inputs. Each was suggested by one half of the inputs, and "
        f"measured on the other by an intervention of its own. {_BRACKETS}",
        ["Cause", "Evidence", "Share of the loss [95%]", "Confirmed"],
        [
            [
                x.kind,
                x.evidence,
                with_interval(x.share, x.share_interval),
                "yes" if x.confirmed else "no",
            ]
            for x in report.diagnosis.causes
        ],
        text_columns=(0, 1),
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)


def _count(size: int) -> str:
    return f"{size:,}" if size else "–"
