"""Choosing, on the selection split, the causes that the test split will be asked about."""

from collections.abc import Iterable, Iterator

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.diagnosis.blame import Accusation
from circuitmatch.diagnosis.repair import Repair
from circuitmatch.diagnosis.suspects import (
    CountOutOfRange,
    DilutedCount,
    StrayAttention,
    Suspect,
    UntrainedPositions,
    comparisons_of,
    is_noise,
)
from circuitmatch.diagnosis.trials import Half
from circuitmatch.experiment.criteria import FEWEST_EMBEDDINGS, STILL_HELD
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Location
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.sites import Site, Sites, site_set


def suspects(selection: Half, accusation: Accusation, heads: Sites, reach: int) -> list[Suspect]:
    """Return the causes that this split suggests.

    `heads` are those that may hold the program's counts, and training used `reach` positions.
    """

    def first_suggested(options: Iterable[Suspect]) -> list[Suspect]:
        found = next((x for x in options if x.measure(selection).is_suggestive), None)
        return [found] if found else []

    found = []
    for repair in accusation.blamed:
        found += first_suggested(_attention(selection, accusation, repair))
    # Where ideal attention mends a count, its size is not at fault.
    if len(found) < max(len(accusation.blamed), 1):
        found += first_suggested(_out_of_range(selection, accusation, heads))
        found += first_suggested(_diluted(selection, accusation, heads))
    return found + first_suggested(_positions(selection, accusation, reach))


def _attention(half: Half, accusation: Accusation, repair: Repair) -> Iterator[Suspect]:
    """Yield the repair's head whose attention strays most with length."""
    repairer, long = half.repairer, half.ranges[accusation.lengths]
    owners = (x.owner for x in repair.sites if x.owner in repairer.prescribed(repair.variable))
    heads = site_set(x for x in owners if x and repairer.model.values_of(x))
    each = [StrayAttention(accusation, repairer.step(repair), (x,), repair, heads) for x in heads]
    if len(each) > 1:
        each.sort(key=lambda x: x.astray(half.short).value - x.astray(long).value)
    yield from each[:1]


def _positions(half: Half, accusation: Accusation, reach: int) -> Iterator[Suspect]:
    model, site, long = half.repairer.model, Site("pos"), half.ranges[accusation.lengths].sample
    longest = long.batch.take(np.array([long.batch.lengths.argmax()]))
    if site not in model.sites or longest.lengths[0] < reach + FEWEST_EMBEDDINGS:
        return
    table = model.run(longest, read=[site], logits=False).activations[site].cpu().double().numpy()
    if is_noise(table[reach:]):
        yield UntrainedPositions(accusation, None, (site,), table[:reach], table[reach:])


def _out_of_range(half: Half, accusation: Accusation, heads: Sites) -> Iterator[Suspect]:
    """Yield each count that leaves its training range, the latest first, and then all together."""
    repairer, short = half.repairer, half.repairer.short
    long = half.ranges[accusation.lengths].sample
    # A head does not read its own output, so the terms of a sum that it holds cannot overload it.
    blamed = [x.variable for x in accusation.blamed]
    failing = {site for x in blamed for site in x.location.sites if site.kind == "head"}
    held_there = (x for x in repairer.variables if {*x.location.sites} <= failing)
    terms = {name for x in held_there if x not in blamed for name in x.steps}
    counts = [
        name
        for name in reversed(_growing(half, accusation))
        if not short.program.step(name).indices and name not in terms and short.needs([name]).any()
    ]
    groups = [[name] for name in counts]
    if len(counts) > 1:
        groups.append(counts)
    for names in groups:
        seen = {x: short.trace[x][short.needs([x])] for x in names}
        limits = {x: (int(values.min()), int(values.max())) for x, values in seen.items()}
        leaves = any(np.any(long.trace[x] != long.trace[x].clip(*limits[x])) for x in names)
        held = [x for x in repairer.variables if {*names} & {*x.steps} and repairer.can_write(x)]
        for kind in ("copied", "written") if leaves and held else ():
            repairs = tuple(repairer.writing(x, kind) for x in held)
            yield CountOutOfRange(accusation, names[0], heads, limits, repairs)


def _diluted(half: Half, accusation: Accusation, heads: Sites) -> Iterator[Suspect]:
    """Yield a compared count that the heads still hold at length, divided by the position."""
    short, long = half.repairer.short, half.ranges[accusation.lengths].sample
    scorer, seed = Scorer(half.repairer.model, short), half.split.settings.seed
    encoders, fits = {}, {}
    for name in _growing(half, accusation) if heads else ():
        encoder = Encoder(scorer, Design(short, (name,), seed, short.answered), Location(heads))
        raw, averaged = (encoder.transfer(long, x).value for x in ("raw", "per-position"))
        if averaged > max(raw, STILL_HELD.level) and np.ptp(encoder.design.values(name), 0).any():
            encoders[name], fits[name] = encoder, averaged
    blamed = {name for x in accusation.blamed for name in x.variable.steps}
    if compared := [x for x in fits if comparisons_of(short, [x])]:
        name = max(compared, key=lambda x: (x in blamed, fits[x]))
        yield DilutedCount(accusation, name, heads, encoders[name], list(fits))


def _growing(half: Half, accusation: Accusation) -> list[str]:
    """Return the counts that grow with length: all, or with blame those up to the blamed steps."""
    program = half.short.sample.program
    blamed = [name for x in accusation.blamed for name in x.variable.steps]
    near = {x.name for name in blamed for x in program.lineage(name)} or set(program.ancestors)
    return [
        step.name
        for step in program.steps
        if step.name in near and not step.is_boolean and len(step.indices) < 2
        if any(
            isinstance(x.expr, s.Count) and x.expr.far is None for x in program.lineage(step.name)
        )
    ]
