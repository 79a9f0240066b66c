"""What the page's viewer is given."""

from itertools import takewhile
from typing import Any

from circuitmatch.records.report import Report, StepRecord
from circuitmatch.report import text
from circuitmatch.sites import Site


def data(report: Report) -> dict[str, Any]:
    steps = [x for step in report.steps for x in (step, *report.parts_of(step))]
    shown = set(report.examples[0].attention)
    return {
        "examples": [x.model_dump() for x in report.examples],
        "steps": [{"name": x.name, "probe": _probe(report, x), **_heads(x, shown)} for x in steps],
    }


def _probe(report: Report, step: StepRecord) -> str:
    """Say how far what the model holds can be trusted, or why it cannot be read."""
    for x in (y for y in report.readings if y.step == step.name):
        held = ", held divided by the number of tokens" if x.encoding != "raw" else ""
        control = "below 0" if x.control < 0 else text.number(x.control)
        metric = x.metric.replace("R2", "R²")
        return f"{metric} {text.number(x.fit)} (control {control}; n = {x.positions:,}){held}"
    if step.shapley:
        return "no site stores it: attention looks it up"
    return "it has no location of its own to read"


def _heads(step: StepRecord, shown: set[str]) -> dict[str, Any]:
    """Return the step's main heads by their shares, and how many others it has."""
    ranked = sorted(step.shapley, key=lambda x: -abs(step.shapley[x]))
    owners = [(str(Site.parse(x).owner), step.shapley[x]) for x in ranked if Site.parse(x).owner]
    # A minor head may have been recorded for another step.
    main = sorted(takewhile(lambda x: x[0] in shown, owners), key=lambda x: -x[1])
    heads = [{"site": site, "share": share} for site, share in main]
    return {"heads": heads, "otherHeads": len(owners) - len(heads)}
