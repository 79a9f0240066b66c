"""The sentences on how far a model generalizes, and on which step fails and why."""

from itertools import pairwise

from circuitmatch.experiment.criteria import HOLDS
from circuitmatch.records.base import Lengths
from circuitmatch.records.diagnosis import Accuracy, Blame, Cause, Diagnosis, RepairKind
from circuitmatch.records.report import Report
from circuitmatch.report import text
from circuitmatch.sites import counted, joined

REPAIRS: dict[RepairKind, str] = {
    "nearer": "its heads alone given shorter distances",
    "attention": "its attention made ideal",
    "written": "its true value written in",
    "copied": "its activation copied from a training length",
}


def span(unit: str, lengths: Lengths) -> str:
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
        return f"{x.exact_match:.2f} at {span(found.unit, x.lengths)} ({x.sequences} inputs)"

    listed = ", ".join(map(figure, found.by_length))
    said = f"{_outcome(found)} Whole sequences that agree with the program: {listed}."
    if found.onset:
        said += f" Within the longest inputs, the loss sets in at about {found.onset} tokens."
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
        said, last = f"It fails at {span(found.unit, found.fails_at)}", found.fails_at[1]
        if found.holds_to:
            said = f"It generalizes to {unit.format(found.holds_to)}, and{said[2:]}"
    ranges = [x.lengths for x in found.by_length if x.lengths[1] <= last]
    gaps = [(a[1] + 1, b[0] - 1) for a, b in pairwise(ranges) if a[1] + 1 < b[0]]
    if gaps:
        said += f"; {' and '.join(span(found.unit, x) for x in gaps)} were not tested"
    return f"{said}."


def fault(report: Report) -> str:
    """Say which step fails at length, and why."""
    if (found := report.diagnosis) is None:
        return "No longer inputs were tested."
    if found.outcome != "fails":
        return "No step is blamed, since no failure that is due to length was shown."
    said = [_blame(report, found, x) for x in found.blamed] or [_no_blame(found)]
    said += map(_cause, found.causes)
    if not found.confirmed_causes:
        said.append("We could not tell why.")
    outside = [x.site for x in report.heads if x.in_crasp is False]
    if outside and not found.blamed:
        said.append(f"No C-RASP operation describes {joined(outside, 4, ', ')}.")
    if found.split == "none":
        said.append(
            "The inputs were so few that all this was chosen and measured on the same ones."
        )
    return " ".join(said)


def _no_blame(found: Diagnosis) -> str:
    why = "no step has a site that could be repaired"
    if best := max(found.repairs, key=lambda x: x.exact_match, default=None):
        step = best.step or best.steps[-1]
        why = f"no repair wins back enough; that of {step} gives {best.exact_match:.2f}"
        if found.unplaced:
            why += f", and {joined(found.unplaced, 4, ', ')} could not be repaired"
    return f"We could not tell which step: {why}."


def _blame(report: Report, found: Diagnosis, blame: Blame) -> str:
    said, repair = f"{blame.step} at {counted(blame.sites, 3)}", blame.repair
    if blame.unrepaired:
        earlier = joined(blame.unrepaired, 4, ", ")
        said = (
            f"Not confirmed, since {earlier} could not be repaired and may be at fault instead: "
            f"{said}"
        )
    elif not blame.confirmed:
        said = f"Half of the inputs suggest {said}, and the rest do not confirm it"
    if blame.share is not None:
        joint = ", with" if blame.unrepaired else ":"
        said += f"{joint} {blame.share:.2f} of the loss {text.span(blame.share_interval)}"
    how = REPAIRS[repair.kinds[-1]]
    if blame.together_with:
        how += f", and {joined(blame.together_with, 4, ', ')} repaired too"
    said += (
        f". With {how}, whole sequences at {span(found.unit, repair.lengths)} go from "
        f"{repair.before:.2f} to {repair.exact_match:.2f} ({repair.sequences} inputs; "
        f"{repair.control:.2f} with a scrambled repair)."
    )
    if twins := [x.name for x in report.steps if x.name in blame.tested_with]:
        said += f" The same sites hold {joined(twins, 4, ', ')}, which may be at fault instead."
    return said


def _cause(cause: Cause) -> str:
    if cause.confirmed:
        return f"Cause ({cause.kind}): {cause.evidence}"
    return f'Half of the inputs suggest the cause "{cause.kind}", and the rest do not confirm it.'
