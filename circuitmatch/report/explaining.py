"""The sentences on what heads do, on length, and on counterexamples."""

from itertools import pairwise, takewhile

from circuitmatch.experiment.criteria import ALIKE, HOLDS, KEEPS
from circuitmatch.records.base import Lengths
from circuitmatch.records.behaviour import Mismatch
from circuitmatch.records.diagnosis import Accuracy, Cause, Diagnosis, RepairKind
from circuitmatch.records.heads import NOT_DESCRIBED, HeadRecord
from circuitmatch.records.report import Report
from circuitmatch.sites import joined

REPAIRS: dict[RepairKind, str] = {
    "attention": "its attention made ideal",
    "written": "its true value written in",
    "copied": "its activation copied from a training length",
}
INDICES = 'In an operation, Q[a], Q[b] and Q[s] range over the tokens; Q["a"] is the token a.'
_SHOWN = 5
_RUNS = {
    "implements": "Yes, on inputs of {}.",
    "partly": "In part.",
    "differs": "No: it gives the same answers in another way.",
    "disagrees": "No: it gives other answers.",
    "inconclusive": "We could not tell.",
}


def answers(report: Report) -> list[tuple[str, str]]:
    """Return the three questions that a report opens with, each with its answer."""
    used = report.inputs
    runs = _RUNS[report.verdict].format(_span(used.unit, used.lengths))
    heads = sorted(report.heads, key=lambda x: (x.reads == NOT_DESCRIBED, x.control >= KEEPS.level))
    if instead := [brief(x) for x in heads if report.verdict != "implements"]:
        runs += f" What its heads do: {joined(instead, 4, '; ')}."
    return [
        ("Does it run the program?", runs),
        ("How far does it generalize?", reach(report)),
        ("If it fails, at which step and why?", fault(report)),
    ]


def brief(head: HeadRecord) -> str:
    if head.reads == NOT_DESCRIBED:
        return f"{head.site} is not described"
    if head.carries == NOT_DESCRIBED:
        return f"{head.site} reads {head.reads}"
    return f"{head.site} computes {head.operation}"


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


def _span(unit: str, lengths: Lengths) -> str:
    numbers = " to ".join(map(str, dict.fromkeys(lengths)))
    return f"{numbers} tokens" if unit == "tokens" else f"lengths {numbers}"


def reach(report: Report) -> str:
    """Say how far the model generalizes. That covers only the lengths that were run."""
    if (found := report.diagnosis) is None:
        if report.inputs.source != "task":
            return "This was not tested: give longer inputs with --longer."
        if report.settings.get("brief"):
            return "This was not tested in a brief analysis."
        return "This was not tested."

    def figure(x: Accuracy) -> str:
        return f"{x.exact_match:.2f} at {_span(found.unit, x.lengths)} ({x.sequences} inputs)"

    listed = ", ".join(map(figure, found.by_length))
    said = f"{_outcome(found)} Whole sequences that agree with the program: {listed}."
    if x := found.longest:
        longest = f"the {x.sequences} longest, from {x.lengths[0]} tokens"
        said += f" On {longest}, that falls to {x.exact_match:.2f}."
    return said


def _outcome(found: Diagnosis) -> str:
    unit = "{} tokens" if found.unit == "tokens" else "length {}"
    last = found.by_length[-1].lengths[1]
    if found.outcome == "disagrees":
        return "This program cannot show it, since they differ at the training lengths too."
    if found.outcome == "generalizes":
        said = f"It generalizes as far as was tested, to {unit.format(last)}"
        if any(x.exact_match < HOLDS.level for x in found.by_length[1:]):
            said += ", with some loss"
    elif found.fails_at is None:
        return "We could not tell: the longer inputs do not settle whether it gets worse."
    else:
        said, last = f"It fails at {_span(found.unit, found.fails_at)}", found.fails_at[1]
        if found.holds_to:
            said = f"It generalizes to {unit.format(found.holds_to)}, and{said[2:]}"
    ranges = [x.lengths for x in found.by_length if x.lengths[1] <= last]
    gaps = [(a[1] + 1, b[0] - 1) for a, b in pairwise(ranges) if a[1] + 1 < b[0]]
    if gaps:
        said += f"; {' and '.join(_span(found.unit, x) for x in gaps)} were not tested"
    return f"{said}."


def fault(report: Report) -> str:
    """Say which step fails at length, and why."""
    if (found := report.diagnosis) is None:
        return "No longer inputs were tested."
    if found.longest:
        return "No range fails as a whole. To diagnose the longest inputs, give them as --longer."
    if found.outcome != "fails":
        return "No step is blamed, since no failure that is due to length was shown."
    said = _blame(report, found) if found.blamed else _no_blame(report, found)
    if found.split == "none":
        said.append(
            "The inputs were so few that all this was chosen and measured on the same ones."
        )
    return " ".join(said)


def _no_blame(report: Report, found: Diagnosis) -> list[str]:
    why = "no step has a site that could be repaired"
    if best := max(found.repairs, key=lambda x: x.exact_match, default=None):
        why = f"no repair is enough; that of {best.steps[-1]} gives {best.exact_match:.2f}"
        if found.unplaced:
            why += f", and {joined(found.unplaced, 4, ', ')} could not be repaired"
    said = [f"We could not tell which step: {why}.", *map(_cause, found.causes)]
    if outside := [x.site for x in report.heads if x.in_crasp is False]:
        said.append(f"No C-RASP operation describes {joined(outside, 4, ', ')}.")
    return said


def _blame(report: Report, found: Diagnosis) -> list[str]:
    first, blamed = found.blamed[0], [x.step for x in found.blamed]
    steps = " and ".join(f"{x.step} at {joined(x.sites)}" for x in found.blamed)
    if not first.confirmed:
        steps = f"Half of the inputs suggest {steps}, and the rest do not confirm it"
    repair = first.repair
    how = REPAIRS[repair.kinds[0]] if len(found.blamed) == 1 else "these repaired together"
    said = [
        f"{steps}. With {how}, whole sequences at {_span(found.unit, repair.lengths)} go from "
        f"{repair.before:.2f} to {repair.exact_match:.2f} ({repair.sequences} inputs; "
        f"{repair.control:.2f} with a scrambled repair).",
        *map(_cause, found.causes),
    ]
    if not found.confirmed_causes:
        said.append("We could not tell why.")
    earlier = takewhile(lambda x: {*x.steps}.isdisjoint(blamed), found.repairs)
    if best := max(earlier, key=lambda x: x.exact_match, default=None):
        said.append(f"Repairing an earlier step gives at most {best.exact_match:.2f}.")
    if twins := [y for x in report.steps if x.name in blamed for y in x.tested_with]:
        said.append(
            f"The repair also sets {joined(twins, 4, ', ')}, which may be the step at fault."
        )
    if found.unplaced:
        said.append(
            f"{joined(found.unplaced, 4, ', ')} had no site to repair, and may be at fault."
        )
    return said


def _cause(cause: Cause) -> str:
    if cause.confirmed:
        return cause.evidence
    return f'Half of the inputs suggest the cause "{cause.kind}", and the rest do not confirm it.'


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
