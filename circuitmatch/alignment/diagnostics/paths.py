"""Path patching: does a variable's location really read those of its inputs, and through what?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circuitmatch.alignment.verdict import grade
from circuitmatch.crasp import Program
from circuitmatch.crasp.trace import Borrowed
from circuitmatch.experiment.hypothesis import Location, Variable
from circuitmatch.experiment.iia import is_testable, score_record
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.interventions import frozen, patch, patched
from circuitmatch.records.diagnostics import EdgeRecord
from circuitmatch.sites import Site, Sites, names, site_set

_VERDICTS = {
    "passes": "confirmed",
    "borderline": "partial",
    "unreliable": "partial",
    "fails": "absent",
}


def edges(program: Program, placed: list[Variable]) -> list[tuple[Variable, Variable]]:
    """Return pairs of which the second reads the first, perhaps through steps with no location."""
    nearest: dict[str, set[Variable]] = {}
    for step in program.steps:
        inputs = ({x for x in placed if y in x.steps} or nearest[y] for y in step.expr.steps)
        nearest[step.name] = set().union(*inputs)
    return [
        (a, b) for b in placed for a in placed if a != b and any(a in nearest[x] for x in b.steps)
    ]


def trace_edge(
    test: Experiment, sender: Variable, receiver: Variable, placed: list[Variable]
) -> EdgeRecord:
    """Let the sender's change reach the receiver alone: other heads and steps keep their values."""
    record = EdgeRecord(
        source=sender.steps[-1],
        target=receiver.steps[-1],
        source_sites=names(sender.location.sites),
        target_sites=names(receiver.location.sites),
        verdict="internal",
    )
    senders, program = _components(sender), test.program
    receivers = {x for x in _components(receiver) - senders if x.depth > min(senders).depth}
    if not receivers or senders & _components(receiver):
        return record
    between = [x for x in placed if _components(x).isdisjoint(receivers | senders)]
    reading = [y for x in placed if _components(x) & receivers for y in x.overridden(program)]
    data = test.data(sender)
    (swap,), base, own = data.interchanges, data.base.trace, np.arange(len(data.base.answers))
    held = {y: Borrowed(base, own) for x in between for y in x.overridden(program)}
    reached = base.override(
        dict.fromkeys(swap.steps, Borrowed(swap.source.trace, swap.cells)) | held
    )
    data = replace(data, run=base.override(dict.fromkeys(reading, Borrowed(reached, own))))
    if not is_testable(data):
        return record.model_copy(update={"verdict": "untestable"})
    others = {*test.model.sites_of("head"), *(y for x in between for y in _components(x))}
    still = [
        x
        for x in others - receivers - senders
        if min(senders).depth < x.depth < max(receivers).depth
    ]
    inputs, found = dict(_inputs(site_set(receivers), test.model.sites)), []
    for scorer in (test.scorer(), test.scorer(control=True)):
        edits = patch(scorer, (swap, sender.location))
        if still:
            edits = frozen(scorer, sorted(still)) | edits
        arrived = frozen(scorer, [site for sites in inputs.values() for site in sites], edits)
        patches = [{site: arrived[site] for site in sites} for sites in inputs.values()]
        found.append(patched(scorer, [data for _ in patches], patches))
    scores = {
        through: score_record(data, sender.steps, Location(sites), *outcomes)
        for (through, sites), *outcomes in zip(inputs.items(), *found, strict=True)
    }
    passing = (x for x in scores if grade(scores[x]) == "passes")
    best = next(passing, max(scores, key=lambda x: scores[x].score))
    verdict = _VERDICTS.get(grade(scores[best]), "untestable")
    update = {"verdict": verdict, "through": best, "score": scores[best].score, "inputs": scores}
    return record.model_copy(update=update)


def _components(variable: Variable) -> set[Site]:
    return {site.owner or site for site in variable.location.sites}


def _inputs(receivers: Sites, available: Sites) -> Iterator[tuple[str, Sites]]:
    """Yield each way in, the narrowest first. To swap an MLP's output is to swap its input."""
    if all(site.kind == "head" for site in receivers):
        for kind in ("q", "k", "v"):
            reads = tuple(replace(site, kind=kind) for site in receivers)
            if set(reads) <= set(available):
                yield kind, reads
    yield "all", receivers
