"""The tests of completeness and minimality: is anything missing from a hypothesis, or spare?"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.settings import AGREES, TIE
from circuitmatch.alignment.validate.behaviour import summarise
from circuitmatch.causal import Interchange, Location, Variable
from circuitmatch.causal.hypothesis import Context
from circuitmatch.causal.metric import Mask, Outcome
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.report.records import OtherHeads
from circuitmatch.sites import Site, Sites, names, site_set


def completeness(experiment: Experiment, variables: Sequence[Variable]) -> OtherHeads:
    """Resample every head outside the variables' locations. An MLP sees one position, so it can
    re-encode what it is given and add no mechanism: MLPs are left alone.

    A source shares the token, and the values of the variables located before the head, so that a
    head which only hands those on is unharmed.
    """
    model, program, base = experiment.model, experiment.program, experiment.sampler.base
    inside = site_set(head for x in variables for head in x.heads)
    outside = tuple(x for x in model.sites_of("head") if x not in inside)
    periodic = any(x.has(s.Periodic) for x in program.expressions)
    by_position = periodic or any("position" in x.location.context for x in variables)
    context = ("token", *["position"] * by_position)

    def agreements(*sets: Sites, given: Sequence[Variable] = variables) -> list[Mask]:
        outcomes = resampled(experiment, sets, context, given)
        return [x.answers == base.answers[base.answered] for x in outcomes]

    intact, rest = agreements((), outside)
    needed = bool(rest.mean() < AGREES * intact.mean())
    alone = agreements(*((x,) for x in outside)) if needed and not model.is_large else []
    return OtherHeads(
        heads=names(outside),
        needed=needed,
        ablated=summarise(rest, base, experiment.settings.seed),
        control=agreements(inside, given=())[0].mean(),
        alone={str(head): right.mean() for head, right in zip(outside, alone, strict=False)},
    )


def spare_sites(experiment: Experiment, variable: Variable) -> Sites:
    """The test of minimality: the sites that play no part in the variable's interventions, and
    the upstream ones that the model does not need."""
    location = variable.location
    is_set = len(location.sites) > 1 and not location.subspace and not experiment.model.is_large
    spare = [x for x in location.sites if is_set and not contributes(experiment, variable, x)]
    if variable.upstream:
        intact, *rest = resampled(experiment, [(), *((x,) for x in variable.upstream)], ())
        pairs = zip(variable.upstream, rest, strict=True)
        spare += [site for site, x in pairs if np.array_equal(x.answers, intact.answers)]
    return site_set(spare)


def contributes(experiment: Experiment, variable: Variable, site: Site) -> bool:
    """Whether dropping it lowers the IIA. A site whose share the others can cover, or the context
    supplies, still counts if it moves the logits beside a few of them."""
    location = variable.location
    rest = tuple(x for x in location.sites if x != site)
    fewer = replace(variable, location=replace(location, sites=rest))
    scores = experiment.iias([variable, fewer])
    if scores[variable] - scores[fewer] > TIE / 4:
        return True
    for context, some in product(
        dict.fromkeys([location.context, ()]), [rest, (), *((x,) for x in rest)]
    ):
        sets = filter(None, [site_set([*some, site]), some])
        both = experiment.outcomes(Variable(variable.steps, Location(x, context)) for x in sets)
        if abs(both[0].recovered - (both[1].recovered if some else 0)) > TIE:
            return True
    return False


def resampled(
    experiment: Experiment, sets: Sequence[Sites], context: Context, given: Sequence[Variable] = ()
) -> list[Outcome]:
    """For each set of sites, the pass in which they come from other cells with this context."""
    sampler, sample = experiment.sampler, experiment.sample
    live, answered = sample.batch.mask(sample.live), sample.answers != UNDEFINED
    sources = {}
    for depth in sorted({site.depth for sites in sets for site in sites}):
        earlier = [x.steps[-1] for x in given if x.location.depth < depth]
        values = [sample.trace[x] for x in earlier if not experiment.program.step(x).indices]
        labels = np.unique(np.stack([answered, *values], 1), axis=0, return_inverse=True)[1]
        cells, rng = np.full(len(sampler.own), -1), experiment.rng(f"resampling {depth}")
        # Where no cell has all of that in common, one with less will do.
        for shared, label in ((context, labels), (context, answered), (context[:1], answered)):
            cells = np.where(cells < 0, sampler.match(sample, live, shared, rng, label), cells)
        sources[depth] = Interchange((), sample, cells)
    data = sampler.data(Interchange((), sample, np.full(len(sampler.own), -1)))
    swaps = ([(sources[x.depth], Location((x,))) for x in y] for y in sets)
    return experiment.swapped([(data, x) for x in swaps])
