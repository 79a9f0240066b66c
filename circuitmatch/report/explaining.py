"""The three answers, and the sentences on what heads do and on counterexamples."""

from circuitmatch.experiment.criteria import ALIKE, KEEPS
from circuitmatch.records.behaviour import Mismatch
from circuitmatch.records.heads import NOT_DESCRIBED, HeadRecord
from circuitmatch.records.report import Report
from circuitmatch.report.lengths import fault, reach
from circuitmatch.report.text import claim
from circuitmatch.sites import joined

INDICES = 'In an operation, Q[a], Q[b] and Q[s] range over the tokens; Q["a"] is the token a.'
_SHOWN = 5
_RUNS = {
    "implements": "Yes.",
    "partly": "In part.",
    "differs": "No.",
    "disagrees": "No.",
    "inconclusive": "We could not tell.",
}


def answers(report: Report) -> list[tuple[str, str]]:
    """Return the three questions that a report opens with, each with its answer."""
    runs = f"{_RUNS[report.verdict]} {claim(report)}"
    heads = sorted(report.heads, key=lambda x: (x.reads == NOT_DESCRIBED, x.control >= KEEPS.level))
    alike: dict[str, list[HeadRecord]] = {}
    for x in heads if report.verdict != "implements" else ():
        alike.setdefault(_doing(x), []).append(x)
    instead = [
        f"{', '.join(x.site for x in own)} {_doing(own[0], len(own) > 1)}" for own in alike.values()
    ]
    if instead and all(x.reads == NOT_DESCRIBED for x in heads):
        tried = joined([x.site for x in heads], 4, ", ")
        runs += f" No description passed for the heads that were tried: {tried}."
    elif instead:
        runs += f" What its heads do: {joined(instead, 4, '; ')}."
    return [
        ("Does it run the program?", runs),
        ("How far does it generalize?", reach(report)),
        ("If it fails, at which step and why?", fault(report)),
    ]


def brief(head: HeadRecord) -> str:
    return f"{head.site} {_doing(head)}"


def _doing(head: HeadRecord, are_several: bool = False) -> str:
    if head.reads == NOT_DESCRIBED:
        return f"{'are' if are_several else 'is'} not described"
    ending = "" if are_several else "s"
    if head.carries == NOT_DESCRIBED:
        return f"read{ending} {head.reads}"
    return f"compute{ending} {head.operation}"


def head(x: HeadRecord) -> str:
    means = "them at their means" if x.together_with else "the head at its mean"
    figures = (
        f"{round(x.kept * x.sequences)} of {x.sequences} sequences keep their answers "
        f"({round(x.control * x.sequences)} with {means})."
    )
    if x.reads == NOT_DESCRIBED:
        said = f"{x.site} is not described."
        if not x.closest:
            return f"{said} No simple set of positions has most of its attention."
        if x.control >= KEEPS.level:
            return f"{said} The answers hardly depend on it alone, so no operation could be tested."
        effect = f"It gives {max(x.restored, 0):.0%} of the head's effect"
        return f"{said} The closest operation is {x.closest}. {effect}, and {figures}"
    carries = "something that is not described" if x.carries == NOT_DESCRIBED else x.carries
    said = f"{x.site} reads {x.reads} and carries {carries}"
    said += f": {x.operation}." if x.operation != NOT_DESCRIBED else "."
    if x.weights and x.operation == NOT_DESCRIBED:
        said += f" Its weights: {x.weights}."
    if x.active:
        said += f" It matters only {x.active}."
    if x.together_with:
        others = joined(x.together_with, 4, ", ")
        said += f" With it and {others} all replaced by their operations, {figures}"
    else:
        said += f" With the head replaced by that, {figures}"
    if x.overlap is not None and x.overlap < ALIKE:
        said += f" Its own attention has only {x.overlap:.0%} in common with that pattern."
    if x.in_crasp is False:
        how = "depends on absolute position" if x.absolute else "lies outside C-RASP"
        said += f" This {how}, so the theorem promises no length generalization."
    return said


def counterexamples(report: Report) -> tuple[list[Mismatch], list[Mismatch]]:
    """Return inputs that the task allows, and made-up ones; each with the shortest first."""
    found, real, made_up = report.counterexamples, list(report.behaviour.mismatches), []
    if found:
        real, made_up = real + found.given, list(found.shortest)
        if found.exhaustive:
            (real if found.exhaustive.allowed else made_up).extend(found.exhaustive.shortest)
    one, other = (
        sorted({x.input: x for x in rows}.values(), key=lambda x: len(x.input.split()))[:_SHOWN]
        for rows in (real, made_up)
    )
    return one, other


def every_string(report: Report) -> str:
    if not report.counterexamples or not (x := report.counterexamples.exhaustive):
        return ""
    which = "that the task allows" if x.allowed else "over the alphabet, allowed or not,"
    if x.failing:
        return (
            f"Every string {which} was checked up to length {x.length} ({x.strings:,} strings). "
            f"Model and program first differ at that length, on {x.failing:,}."
        )
    return (
        f"Model and program agree on every string {which} up to length {x.length} "
        f"({x.strings:,} strings)."
    )
