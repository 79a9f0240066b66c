"""The sentences on what heads do, on length, and on counterexamples."""

from collections.abc import Mapping
from itertools import takewhile

from circuitmatch.causal.metric import PASSES
from circuitmatch.report.accounts import (
    NOT_DESCRIBED,
    Accuracy,
    CauseKind,
    HeadRecord,
    RepairKind,
)
from circuitmatch.report.records import Mismatch, Report
from circuitmatch.sites import joined

REPAIRS: dict[RepairKind, str] = {
    "attention": "its attention made ideal",
    "written": "its true value written in",
    "copied": "its activation copied from a training length",
}
_SHOWN = 5
_ALIKE = 0.75
_RUNS = {
    "implements": "Yes, on inputs of {}.",
    "partly": "In part.",
    "differs": "No: it gives the same answers in another way.",
    "disagrees": "No: it gives other answers.",
    "inconclusive": "We could not tell.",
}


def answers(report: Report) -> list[tuple[str, str]]:
    """The three questions that a report opens with."""
    used = report.inputs
    runs = _RUNS[report.verdict].format(_span(used.unit, used.lengths))
    heads = sorted(report.heads, key=lambda x: (x.reads == NOT_DESCRIBED, x.control >= PASSES))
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
    return f"{head.site} computes {head.operation.partition(' //')[0]}"


def head(x: HeadRecord) -> str:
    figures = (
        f"{round(x.kept * x.sequences)} of {x.sequences} sequences keep their answers "
        f"({round(x.control * x.sequences)} with the head at its mean)."
    )
    if x.reads == NOT_DESCRIBED:
        said = f"{x.site} is not described."
        if not x.closest:
            return f"{said} No simple set of positions has most of its attention."
        effect = f"It gives {max(x.restored, 0):.0%} of the head's effect"
        return f"{said} The closest operation is {x.closest}. {effect}, and {figures}"
    carries = "something that is not described" if x.carries == NOT_DESCRIBED else x.carries
    said = f"{x.site} reads {x.reads} and carries {carries}"
    said += f": {x.operation}." if x.operation != NOT_DESCRIBED else "."
    said += f" It matters only {x.active}." * bool(x.active)
    said += f" With the head replaced by that, {figures}"
    if x.overlap is not None and x.overlap < _ALIKE:
        said += f" Its own attention has only {x.overlap:.0%} in common with that pattern."
    if x.control >= PASSES:
        said += f" Other parts cover for it; the operation gives {x.restored:.0%} of its effect."
    if x.in_crasp is False:
        how = "depends on absolute position" if x.absolute else "lies outside C-RASP"
        said += f" This {how}, so the theorem promises no length generalization."
    return said


def _span(unit: str, lengths: tuple[int, int]) -> str:
    numbers = " to ".join(map(str, dict.fromkeys(lengths)))
    return f"{numbers} tokens" if unit == "tokens" else f"lengths {numbers}"


def reach(report: Report) -> str:
    if (found := report.diagnosis) is None:
        if report.inputs.source != "task":
            return "This was not tested: give longer inputs with --longer."
        return (
            "This was not tested"
            + " in a brief analysis" * bool(report.settings.get("brief"))
            + "."
        )

    def figure(x: Accuracy) -> str:
        return f"{x.exact_match:.2f} at {_span(found.unit, x.lengths)} ({x.sequences} inputs)"

    trained, last = found.by_length[0].lengths[1], found.by_length[-1].lengths[1]
    unit = "{} tokens" if found.unit == "tokens" else "length {}"
    loss = "" if found.holds_to == last else ", with some loss"
    opening = {
        "generalizes": f"It generalizes as far as was tested, to {unit.format(last)}{loss}.",
        "fails": f"It generalizes to {unit.format(found.holds_to)}, and then fails."
        if found.holds_to
        else f"It does not generalize beyond {unit.format(trained)}.",
        "unsure": "We could not tell: the longer inputs do not settle whether it gets worse.",
        "disagrees": "This program cannot show it, since they differ at the training lengths too.",
    }
    listed = ", ".join(map(figure, found.by_length))
    said = f"{opening[found.outcome]} Whole sequences that agree with the program: {listed}."
    if x := found.longest:
        longest = f"the {x.sequences} longest, from {x.lengths[0]} tokens"
        said += f" On {longest}, that falls to {x.exact_match:.2f}."
    return said


def fault(report: Report) -> str:
    if (found := report.diagnosis) is None:
        return "No longer inputs were tested."
    if found.longest:
        return "No range fails as a whole. To diagnose the longest inputs, give them as --longer."
    if found.outcome != "fails":
        return "No step is blamed, since no failure that is due to length was shown."
    causes = " ".join(x.evidence for x in found.causes)
    unplaced = joined(found.unplaced, 4, ", ")
    if not found.blamed:
        best = max(found.repairs, key=lambda x: x.exact_match, default=None)
        why = "no step has a site that could be repaired"
        if best:
            why = f"no repair is enough; that of {best.steps[-1]} gives {best.exact_match:.2f}"
        why += f", and {unplaced} could not be repaired" * bool(best and unplaced)
        if outside := [x.site for x in report.heads if x.in_crasp is False]:
            causes += f" No C-RASP operation describes {joined(outside, 4, ', ')}."
        return f"We could not tell which step: {why}. {causes.strip()}".strip()
    repair = found.blamed[0].repair
    steps = " and ".join(f"{x.step} at {joined(x.sites)}" for x in found.blamed)
    how = REPAIRS[repair.kinds[0]] if len(found.blamed) == 1 else "these repaired together"
    said = (
        f"{steps}. With {how}, whole sequences at {_span(found.unit, repair.lengths)} go from "
        f"{repair.before:.2f} to {repair.exact_match:.2f} ({repair.sequences} inputs; "
        f"{repair.control:.2f} with a scrambled repair). {causes or 'We could not tell why.'}"
    )
    blamed = [x.step for x in found.blamed]
    earlier = [*takewhile(lambda x: {*x.steps}.isdisjoint(blamed), found.repairs)]
    if best := max(earlier, key=lambda x: x.exact_match, default=None):
        said += f" Repairing an earlier step gives at most {best.exact_match:.2f}."
    if twins := [y for x in report.steps if x.name in blamed for y in x.tested_with]:
        said += f" The repair also sets {joined(twins, 4, ', ')}, which may be the step at fault."
    return said + f" {unplaced} had no site to repair, and may be at fault." * bool(unplaced)


def evidence(kind: CauseKind, step: str | None, sites: list[str], x: Mapping[str, float]) -> str:
    if kind == "attention":
        return (
            f"The attention of {sites[0]} spreads as the input grows: {x['astray']:.1%} of it is "
            f"off the pattern of {step}, against {x['astray_in_training']:.1%} at the training "
            f"lengths. Merely sharpening it gives {x['sharpened']:.2f}."
        )
    if kind == "untrained positions":
        return (
            f"The position embeddings from id {x['first']:.0f} on look untrained: they are like "
            f"random noise, with norm {x['norm']:.2g} against {x['norm_in_training']:.2g} before. "
            f"Put into short inputs, they take whole sequences from {x['in_training']:.2f} to "
            f"{x['harmed']:.2f} (earlier ones, reversed: {x['control']:.2f}). With a trained mean "
            f"in their place, long inputs go from {x['before']:.2f} to {x['repaired']:.2f}."
        )
    if kind == "count out of range":
        return (
            f"{step} leaves the range that the model has seen, {x['low']:.0f} to {x['high']:.0f}. "
            f"With it cut to that range in model and program, {x['clipped']:.2f} of whole "
            f"sequences agree; with its true value set in the same way, {x['control']:.2f}."
        )
    fit = f"R² {x['fit']:.2f} at length"
    return (
        f"The heads hold {step} divided by the position ({fit}), so its distance from a threshold "
        f"shrinks. Where that is less than ever in training, the model is wrong at "
        f"{x['errors_outside']:.1%} of {x['outside']:,.0f} positions; elsewhere, at "
        f"{x['errors_inside']:.1%} of {x['inside']:,.0f}."
    )


def counterexamples(report: Report) -> tuple[list[Mismatch], list[Mismatch]]:
    """Inputs that the task allows, and made-up ones; each with the shortest first."""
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
