"""Choosing, on the selection split, how each step is repaired, and which steps are blamed.

The steps are repaired one after another, in the program's order. A step's share of the loss is what
its repair wins back once all those before it are repaired, so it has none for their faults.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from circuitmatch.crasp import structure
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.diagnosis.repair import Repair, Repairs
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.criteria import ACCOUNTS_FOR, IDLE_ROLE, KEEPS, REPAIR_TIE
from circuitmatch.experiment.hypothesis import Location, Steps, Variable
from circuitmatch.experiment.sizes import DIAGNOSTIC, RELYING, passes_allowed
from circuitmatch.models.adjusting import Nearer
from circuitmatch.sites import Site, Sites

_MOST_TRIALS = 6
"""How many times a repair is tried without some of its sites."""


@dataclass(frozen=True)
class Stage:
    """The steps at one location, which no repair can tell apart."""

    step: str
    """The one that stands for them."""
    steps: Steps
    repair: Repair
    earlier: Repairs
    """The repairs that are made before it."""
    is_made: bool
    """Whether it is made before later ones. It is not if it cannot be trusted."""
    is_blamed: bool = False
    sites: Sites = ()
    """If it is blamed: those of the repair that the model relies on."""

    @property
    def repairs(self) -> Repairs:
        return (*self.earlier, self.repair)


def accuse(selection: Half, nearer: Nearer | None) -> list[Stage]:
    """Return a stage for each location that can be repaired, in the program's order.

    `nearer` is the best way to shorten distances, if the model reads them.
    """
    stages, made = [], Repairs()
    for group in _by_location(selection.repairer.variables):
        options = [x for variable in group for x in selection.repairer.options(variable, nearer)]
        options = [x for x in options if _is_telling(selection, x, made)]
        if not options:
            continue
        repair, is_made = _best(selection, options, made)
        steps = tuple(name for x in group for name in x.steps)
        stage = Stage(_named(selection, group, repair), steps, repair, made, is_made)
        if is_made and selection.gain(stage.repairs, made).value >= ACCOUNTS_FOR.level:
            stage = _narrowed(selection, stage)
        stages.append(stage)
        made = stage.repairs if is_made else made
    return stages


def unrepaired_before(half: Half, stages: Sequence[Stage], step: str, unplaced: Steps) -> list[str]:
    """Return the steps that this one reads, and that were left as the model has them."""
    left = {*unplaced, *(name for x in stages if not x.is_made for name in x.steps)}
    program = half.short.sample.program
    # A count inside a step is a part of it, and so shares its blame.
    before = {x for x in structure.before(program, [step]) if whole_of(x) != whole_of(step)}
    return [x for x in program.ancestors if x in left & before]


def _by_location(variables: Sequence[Variable]) -> list[list[Variable]]:
    groups: list[list[Variable]] = []
    for variable in variables:
        alike = (x for x in groups if _is_same(x[0].location, variable.location))
        if (group := next(alike, None)) is None:
            groups.append([variable])
        else:
            group.append(variable)
    return groups


def _is_same(one: Location, other: Location) -> bool:
    if one.sites != other.sites:
        return False
    if one.directions and other.directions:
        return all(torch.equal(x.write, other.bases[site].write) for site, x in one.bases.items())
    return one.subspace is None and other.subspace is None


def _named(half: Half, group: Sequence[Variable], repair: Repair) -> str:
    """Return the step that stands for a location: the last that the user wrote, short of the
    answer, which any site that holds what decides it would pass for."""
    written = [x for x in group if any(whole_of(name) == name for name in x.steps)]
    inner = [x for x in written if half.short.sample.readout.steps.isdisjoint(x.steps)]
    named = [*inner[-1:], *written, repair.variable][0]
    return half.repairer.step(repair if named == repair.variable else half.repairer.writing(named))


def _is_telling(half: Half, repair: Repair, made: Repairs) -> bool:
    """Shorter distances undo only one fault. So they can show a step at fault, but never sound."""
    return repair.kind != "nearer" or half.gain((*made, repair), made).value >= ACCOUNTS_FOR.level


def _best(half: Half, options: Sequence[Repair], made: Repairs) -> tuple[Repair, bool]:
    """Return the mildest repair that wins back about as much as any, and whether to trust it.

    It must keep the answers at the training lengths, and add little to the loss at length. Nor may
    it miss a share of the loss that a rougher repair wins back, or later steps would get that.
    """
    least = KEEPS.level * half.trained.value
    gains, rough = dict[Repair, float](), list[Repair]()
    for repair in options:
        if half.short.exact((*made, repair)).mean() < least:
            rough.append(repair)
            continue
        gains[repair] = half.gain((*made, repair), made).value
        if half.contested.exact((*made, repair)).mean() >= 1 - REPAIR_TIE:
            break
    if not gains:
        return max(options, key=lambda x: half.short.exact((*made, x)).mean()), False
    best = next(x for x in gains if gains[x] >= max(gains.values()) - REPAIR_TIE)
    if gains[best] >= ACCOUNTS_FOR.level:
        return best, True
    missed = (half.gain((*made, x), made).value - max(gains[best], 0) for x in rough)
    return best, gains[best] > -ACCOUNTS_FOR.level and all(x < ACCOUNTS_FOR.level for x in missed)


def _narrowed(half: Half, stage: Stage) -> Stage:
    """Return the stage as blamed, without the sites that its repair does not need."""
    repair, location = stage.repair, stage.repair.variable.location
    effects = _effects(half, repair.sites)
    whole = half.gain(stage.repairs, stage.earlier).value
    sets_values = repair.kind in ("written", "copied")
    is_in_subspace = sets_values and location.subspace and not location.directions
    allowed = passes_allowed(DIAGNOSTIC, half.model, half.contested.sample)
    for dropped in _parts(sorted(repair.sites, key=effects.__getitem__), allowed):
        rest = tuple(x for x in repair.sites if x not in dropped)
        if rest and not (is_in_subspace and any(x in location.parts for x in dropped)):
            fewer = replace(repair, sites=rest)
            if half.gain((*stage.earlier, fewer), stage.earlier).value >= whole - REPAIR_TIE:
                repair = fewer
    least = IDLE_ROLE * max(effects.values())
    relied = tuple(x for x in repair.sites if effects[x] > least)
    if not relied:
        # It works only through sites that the model does without, which shows nothing of the step.
        return replace(stage, is_made=False)
    return replace(stage, repair=repair, is_blamed=True, sites=relied)


def _parts(sites: Sequence[Site], passes: int) -> Iterator[Sequence[Site]]:
    """Yield the sites one by one, or in as many runs as there are passes for."""
    size = -(-len(sites) // int(np.clip(passes, 1, _MOST_TRIALS)))
    return (sites[k : k + size] for k in range(0, len(sites), size))


def _effects(half: Half, sites: Sites) -> dict[Site, float]:
    """Return how far the log-odds of the model's answers move with each site at its mean."""
    scorer = Trials(half.repairer, RELYING.of(half.model, half.short.sample)).scorer
    scorer.read(sites)
    patches = []
    for site in sites:
        cells = scorer.reaching(site)
        mean = scorer.activations(site, cells).mean(0).expand(len(cells), -1)
        patches.append({site: scorer.edit(cells, mean)})
    outcomes = scorer.outcomes(patches, [scorer.disturbance] * len(patches))
    return {x: float(np.sqrt(y.effects.mean())) for x, y in zip(sites, outcomes, strict=True)}
