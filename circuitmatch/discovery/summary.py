"""What a search tells the user: `discovery.json`, and the comments of the program."""

from collections.abc import Mapping

from pydantic import BaseModel

from circuitmatch.alignment.settings import AGREES
from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.printer import format_step
from circuitmatch.discovery.ranking import Candidate
from circuitmatch.discovery.rounds import COVERS
from circuitmatch.report.records import Mismatch, Report
from circuitmatch.report.text import where

FORMAT = 1
_SURE = 0.9
_WIDEST = 60


class Summary(BaseModel):
    format: int = FORMAT
    fits: bool
    summary: str
    out_of_time: bool
    candidates: list[Candidate]
    """Best first."""
    wrong_on: list[Mismatch]
    outside_crasp: dict[str, str] = {}
    """The operation of each needed head that C-RASP cannot express, by its site."""


def summarise(
    report: Report,
    candidates: list[Candidate],
    out_of_time: bool,
    sought: float,
    confidence: float,
    program: Program,
) -> Summary:
    """`sought` is the share of the scored positions that a program was sought for, and
    `confidence` the median probability that the model gives its own answers."""
    answers = report.behaviour
    scored = answers.positions + answers.left_out
    agrees = report.verdict != "disagrees" and answers.agreement >= AGREES
    fits = agrees and answers.positions >= COVERS * sought * scored
    # Random weights also give outputs that follow the token, and a table of those is no algorithm.
    is_computed = any(x.has(s.Count) or x.has(s.Periodic) for x in program.expressions)
    is_chance = confidence < _SURE and not (is_computed and report.verdict == "implements")
    text = f"agrees with the model at {answers.agreement:.1%} of {answers.positions:,} positions"
    gap = f"no answer at {answers.left_out:,} of the {scored:,} scored positions"
    if is_chance:
        text = (
            "No program was found: the model is as unsure as an untrained one, with a median "
            f"probability of {confidence:.2f} for its own answers. The nearest miss {text}."
        )
    elif not fits:
        cause, rest = " before the budget ran out" * out_of_time, f", and has {gap}"
        text = f"No program was found that fits{cause}. The nearest miss {text}"
        text += rest * bool(answers.left_out) + "."
    elif answers.left_out:
        text = (
            f"The program leaves out {_percent(answers.left_out / scored)}: it has {gap}. "
            f"Elsewhere it {text}. Verdict: {report.verdict}."
        )
    else:
        text = f"Found a program that {text}. Verdict: {report.verdict}."
    outside = {x.site: x.operation for x in report.heads if x.in_crasp is False and not is_chance}
    for site, operation in outside.items():
        text += f" The operation of {site} lies outside C-RASP: {operation}."
    text += " So the model need not generalize to longer inputs." * bool(outside)
    return Summary(
        fits=fits and not is_chance,
        summary=text,
        out_of_time=out_of_time,
        candidates=candidates,
        wrong_on=answers.mismatches,
        outside_crasp=outside,
    )


def annotated(
    program: Program, comments: Mapping[str, str], report: Report, summary: Summary
) -> str:
    """The program, with what each step is above it and where it lives beside it."""
    steps = {format_step(x): y for x, y in zip(program.steps, report.steps, strict=True)}
    width, lines = min(max(map(len, steps)), _WIDEST), [f"// {summary.summary}"]
    for line in str(program).split("\n"):
        if step := steps.get(line):
            says = comments.get(step.name)
            lines += [f"// {says[0].upper()}{says[1:]}."] if says else []
            place = f" at {where(step)}, score {step.score:.2f}" if step.sites else ""
            line = f"{line:{width}}  // {step.verdict}{place}"
        lines.append(line)
    return "\n".join(lines)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
