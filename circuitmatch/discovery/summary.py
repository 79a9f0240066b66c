"""What a search tells the user: `discovery.json`, and the comments of the program."""

from collections.abc import Mapping

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.printer import format_step
from circuitmatch.discovery.choosing import Chosen
from circuitmatch.discovery.verifying import checked_against_task, sentences
from circuitmatch.experiment.criteria import AGREES, CONFIDENT, COVERS
from circuitmatch.experiment.estimate import Estimate
from circuitmatch.experiment.splits import Splits
from circuitmatch.records.discovery import CandidateRecord, Summary
from circuitmatch.records.report import Report
from circuitmatch.report.text import where

_WIDEST = 60


def summarise(report: Report, chosen: Chosen, program: Program, splits: Splits) -> Summary:
    """Say whether the winner fits, from its report on the test split."""
    answers, is_whole = report.behaviour, report.inputs.split == "none"
    scored = answers.positions + answers.left_out
    agreement = Estimate(answers.agreement, *answers.interval, answers.sequences)
    agrees = (agreement.exact() if is_whole else agreement).reaches(AGREES)
    covers = answers.positions >= COVERS * chosen.sought * scored
    fits = agrees and covers and report.verdict != "disagrees"
    # Random weights also give outputs that follow the token, and a table of those is no algorithm.
    is_computed = any(x.has(s.Count) or x.has(s.Periodic) for x in program.expressions)
    is_chance = chosen.confidence < CONFIDENT and not (
        is_computed and report.verdict == "implements"
    )
    text = f"agrees with the model at {answers.agreement:.1%} of {answers.positions:,} positions"
    gap = f"no answer at {answers.left_out:,} of the {scored:,} scored positions"
    cause = " before the budget ran out" if chosen.out_of_time else ""
    if is_chance:
        text = (
            "No program was found: the model is as unsure as an untrained one, with a median "
            f"probability of {chosen.confidence:.2f} for its own answers. The nearest miss {text}."
        )
    elif agrees and not covers and report.verdict != "disagrees":
        text = (
            f"No program was found for all the positions{cause}. This one has {gap}. "
            f"Elsewhere it {text}. Verdict there: {report.verdict}."
        )
    elif not fits:
        rest = f", and has {gap}" if answers.left_out else ""
        text = f"No program was found that fits{cause}. The nearest miss {text}{rest}."
    elif answers.left_out:
        text = (
            f"The program leaves out {_percent(answers.left_out / scored)}: it has {gap}. "
            f"Elsewhere it {text}. Verdict: {report.verdict}."
        )
    else:
        text = f"Found a program that {text}. Verdict: {report.verdict}."
    if is_whole:
        text += (
            f" There are only {answers.sequences} different inputs, and the search saw them all."
        )
    outside = {x.site: x.operation for x in report.heads if x.in_crasp is False and not is_chance}
    for site, operation in outside.items():
        text += f" The operation of {site} lies outside C-RASP: {operation}."
    if outside:
        text += " So the model need not generalize to longer inputs."
    check = checked_against_task(program, splits) if fits and not is_chance else None
    if check:
        text += f" {sentences(check)}"
    return Summary(
        fits=fits and not is_chance,
        summary=text,
        out_of_time=chosen.out_of_time,
        candidates=list(chosen.programs.values()),
        wrong_on=answers.mismatches,
        outside_crasp=outside,
        against_task=check,
    )


def runner_up(candidate: CandidateRecord) -> str:
    """Return a program that was not the winner, under the figures that it was ranked by."""
    verdict = "Not analysed"
    if candidate.verdict:
        verdict = f"Verdict in a brief analysis: {candidate.verdict}"
    return (
        f"// Agrees with the model at {candidate.agreement:.1%} of the positions where it answers "
        f"({candidate.coverage:.0%} of all). {verdict}.\n{candidate.program}"
    )


def annotated(
    program: Program, comments: Mapping[str, str], report: Report, summary: Summary
) -> str:
    """Return the program, with what each step is above it and where it lives beside it."""
    steps = {format_step(x): y for x, y in zip(program.steps, report.steps, strict=True)}
    width, lines = min(max(map(len, steps)), _WIDEST), [f"// {summary.summary}"]
    for line in str(program).split("\n"):
        if step := steps.get(line):
            if says := comments.get(step.name):
                lines.append(f"// {says[0].upper()}{says[1:]}.")
            place = f" at {where(step)}, score {step.score:.2f}" if step.sites else ""
            line = f"{line:{width}}  // {step.verdict}{place}"
        lines.append(line)
    return "\n".join(lines)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
