"""The verdict on the whole program, with the sentence that explains it."""

from circuitmatch.alignment.findings import Finding, Level
from circuitmatch.alignment.records import Behaviour, OtherHeads, StepRecord, StepVerdict, Verdict
from circuitmatch.alignment.settings import AGREES, MIN_CASES
from circuitmatch.alignment.statistics import wilson
from circuitmatch.sites import joined

_LISTED = 8
_LABELS = {
    "implemented": "Implemented",
    "partial": "Partial",
    "not-found": "Not found",
    "untestable": "Could not be tested",
}

STEP_VERDICTS: dict[Level, StepVerdict] = {
    Level.IDLE: "untestable",
    Level.UNTESTED: "untestable",
    Level.CONFOUNDED: "untestable",
    Level.NOT_FOUND: "not-found",
    Level.PARTIAL: "partial",
    Level.IMPLEMENTED: "implemented",
}


def decide(
    behaviour: Behaviour,
    findings: dict[str, Finding],
    others: OtherHeads | None,
    steps: list[StepRecord],
) -> tuple[Verdict, str]:
    agreement = f"{behaviour.agreement:.1%} of {behaviour.positions:,} scored positions"
    miss, hint = behaviour.near_miss, ""
    if miss and 2 * miss.followed > miss.sequences:
        hint = (
            f" It is closer to the program with {miss.line}, which it follows on {miss.followed:,} "
            f"of the {miss.sequences:,} inputs where the two differ."
        )
    if behaviour.interval[1] < AGREES:
        if not miss or 2 * (1 - miss.agreement) > 1 - behaviour.agreement:
            hint = ""
        if behaviour.interval[1] < behaviour.constant / 2:
            hint += (
                " That is far less than a constant answer would get: if the model is trained, "
                "check the order of the vocab line, and the predict lines."
            )
        return "disagrees", f"The model gives the program's answer at only {agreement}.{hint}"
    if behaviour.rare_failure:
        return "disagrees", f"The model agrees at {agreement}, but {behaviour.rare_failure}.{hint}"
    if miss and hint:
        is_clear = wilson(miss.followed, miss.sequences)[0] > 0.5
        return (
            "disagrees" if is_clear else "inconclusive",
            f"The model agrees at {agreement}.{hint}",
        )
    if behaviour.agreement < AGREES or behaviour.positions < MIN_CASES:
        return "inconclusive", (
            f"The model agrees at {agreement}, which does not settle whether it gives the "
            "program's answers."
        )

    def at(*levels: Level) -> str:
        return joined([name for name, x in findings.items() if x.level in levels], _LISTED, ", ")

    agrees = f"The model gives the program's answers ({agreement})"
    evidence = any(x.is_evidence for x in findings.values())
    short, open_ = at(Level.NOT_FOUND, Level.PARTIAL), at(Level.UNTESTED, Level.CONFOUNDED)
    if evidence and short:
        names = {x: [y.name for y in steps if y.verdict == x] for x in _LABELS}
        listed = " ".join(
            f"{_LABELS[x]}: {joined(y, _LISTED, ', ')}." for x, y in names.items() if y
        )
        return "partly", f"{agrees}, and some of the mechanism matches. {listed}"
    if open_:
        return "inconclusive", f"{agrees}, but {open_} could not be tested."
    if evidence and others and others.needed:
        if unseen := [name for name, x in findings.items() if x.counts_places]:
            return "inconclusive", (
                f"{agrees}, and needs heads that no step was found in. They may compute "
                f"{joined(unseen, _LISTED, ', ')}, which these inputs cannot test."
            )
        return "partly", (
            f"{agrees} and every testable step is implemented, but it also needs other heads: "
            f"without them agreement is {others.ablated.agreement:.1%}."
        )
    if evidence:
        return "implements", (
            f"{agrees}, every testable step is implemented, and no other head is needed."
        )
    if missing := at(Level.NOT_FOUND):
        return "differs", f"{agrees}, but no intermediate step is found in it ({missing})."
    return "inconclusive", f"{agrees}, but no step could be tested apart from the answer."


def alignment(findings: dict[str, Finding]) -> float | None:
    scores = [x.score.strict for x in findings.values() if x.is_evidence and x.score]
    scores += [0.0 for x in findings.values() if x.level == Level.NOT_FOUND]
    return sum(scores) / len(scores) if scores else None
