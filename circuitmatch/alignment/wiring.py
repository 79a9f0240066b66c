"""Path patching: does a step's site really read the sites of its inputs, and through what?"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from circuitmatch.alignment.findings import Finding, Level, Placement, grade
from circuitmatch.alignment.judge import later_carriers
from circuitmatch.alignment.records import EdgeRecord, ScoreRecord
from circuitmatch.crasp import Borrowed, Program
from circuitmatch.sites import Site, Sites, names, site_set


def edges(program: Program, findings: Mapping[str, Finding]) -> list[tuple[str, str]]:
    """Pairs of placed steps, of which the second reads the first, perhaps through unplaced ones."""
    nearest: dict[str, set[str]] = {}
    for step in program.steps:
        inputs = ({x} if findings[x].credited else nearest[x] for x in step.expr.steps)
        nearest[step.name] = set().union(*inputs)
    placed = [step.name for step in program.steps if findings[step.name].credited]
    return [(a, b) for b in placed for a in placed if a in nearest[b]]


def trace_edge(source: str, target: str, findings: Mapping[str, Finding]) -> EdgeRecord:
    """The sender's change reaches the receiver alone: other heads and steps keep their values."""
    places = {name: x.credited for name, x in findings.items() if x.credited}
    sender, receiver = places[source], places[target]
    record = EdgeRecord(
        source=source,
        target=target,
        source_sites=names(sender.sites),
        target_sites=names(receiver.sites),
        verdict="internal",
    )
    receivers = _components(receiver) - _components(sender)
    receivers = {x for x in receivers if x.depth > min(_components(sender)).depth}
    if not receivers or (sender.sites[0].is_read and _components(sender) & _components(receiver)):
        return record
    experiment, pairs = sender.experiment, sender.experiment.report.pairs
    between = [
        name
        for name, place in places.items()
        if name not in sender.steps
        and _components(place).isdisjoint(receivers | _components(sender))
    ]
    reading = [name for name, place in places.items() if _components(place) & receivers]
    key = (*sender.steps, "->", *reading)
    base, own = pairs.base.trace, pairs.every_cell
    swapped = dict.fromkeys(sender.steps, Borrowed(pairs.source.trace, pairs.paired))
    reached = base.override(swapped | dict.fromkeys(between, Borrowed(base, own)))
    pairs.define(key, base.override(dict.fromkeys(reading, Borrowed(reached, own))), sender.steps)
    if not pairs.enough(pairs.counterfactual(key).changed):
        return record.model_copy(update={"verdict": "untestable"})
    relays = {x for x in later_carriers(findings[source]) if x.kind == "head"}
    others = {
        *experiment.models[0].sites_of("head"),
        *(x for n in between for x in places[n].sites),
    }
    frozen = site_set(
        x
        for x in others - relays - receivers - _components(sender)
        if x.kind in ("head", "mlp") and sender.sites[0].depth < x.depth < max(receivers).depth
    )
    trial, inputs = sender.trial, dict(_inputs(site_set(receivers), experiment.models[0].sites))
    found = []
    for bench in (trial.real, trial.control):
        bench.gauge.watch(key)
        paths = bench.patcher.paths(sender.sites, frozen, list(inputs.values()), bench.bases)
        found.append(bench.gauge.outcomes(paths))
    scores: dict[str, ScoreRecord] = {}
    for (through, sites), real, control in zip(inputs.items(), *found, strict=True):
        scores[through] = ScoreRecord(**trial.fields(key, sites, real, control))
        scores[through].steps = [source]
    passing = [x for x in scores if grade(scores[x]) == Level.IMPLEMENTED]
    best = passing[0] if passing else max(scores, key=lambda x: scores[x].strict)
    verdict = {Level.IMPLEMENTED: "confirmed", Level.PARTIAL: "partial", Level.NOT_FOUND: "absent"}
    return record.model_copy(
        update={
            "verdict": verdict.get(grade(scores[best]), "untestable"),
            "through": best,
            "score": scores[best].strict,
            "inputs": scores,
        }
    )


def _components(place: Placement) -> set[Site]:
    return {site.owner or site for site in place.sites}


def _inputs(receivers: Sites, available: Sites) -> Iterator[tuple[str, Sites]]:
    """Each way in, the narrowest first. Swapping what an MLP writes is swapping what it reads."""
    if all(site.kind == "head" for site in receivers):
        for kind in ("q", "k", "v"):
            reads = tuple(replace(site, kind=kind) for site in receivers)
            if set(reads) <= set(available):
                yield kind, reads
    yield "all", receivers
