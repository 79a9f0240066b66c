"""Choosing a location for each variable, in the program's order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.search.candidates import Candidates, first_of_best
from circuitmatch.alignment.settings import MARGIN, TIE
from circuitmatch.alignment.validate.completeness import completeness
from circuitmatch.alignment.variables import given_context, idle, vacuous, variables
from circuitmatch.causal import Hypothesis, Variable
from circuitmatch.causal.hypothesis import CONTEXTS, Steps
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.progress import Progress, silent, track
from circuitmatch.sites import Site, Sites, site_set


def search(
    experiment: Experiment, given: Mapping[str, Sites] | None = None, progress: Progress = silent
) -> Hypothesis:
    """The simplest location of each variable that passes, or else the closest miss.

    With `given`, only those steps are placed, and only at those sites: what is left to choose is
    the context, and a subspace where steps share their sites.
    """
    every = variables(experiment.sample)
    used = [x for x in every if not vacuous(experiment.sample, x)]
    experiment = experiment.usual(lambda own: map(own.counterfactuals, used))
    groups = [x for x in every if not idle(experiment, x)]
    found: dict[Variable, bool] = {}
    candidates = Candidates(experiment, found)
    for steps in track(groups, "Placing steps", progress):
        done = {name for x in found for name in x.steps}
        if steps[0] in done:
            continue
        joined = given_context(experiment.sample, steps, [x for x in groups if x[0] not in done])
        # At one position, a count that another fixes would pass at the other's sites.
        tries = [(steps, CONTEXTS[:2]), (joined, CONTEXTS)][joined == steps :]
        if given is None:
            options = (x for own, contexts in tries for x in candidates.free(own, contexts))
        else:
            options = (
                x for y in tries for z in _claimed(y[0], given) for x in candidates.at(*y, *z)
            )
        if best := _best(experiment, candidates, options):
            found[best] = candidates.passes(best)
    if given is None and not experiment.model.is_large:
        found = _completed(experiment, found)
    passed = {name for x in found if found[x] for name in x.steps}
    missed = (name for x in groups for name in x if name not in passed and given is None)
    return Hypothesis(tuple(found), tuple(missed))


def _best(
    experiment: Experiment, candidates: Candidates, options: Iterator[Variable]
) -> Variable | None:
    """The first option that is about as good as any that passes; if none does, as any other."""
    scores: dict[Variable, float] = {}
    for option in options:
        scores |= experiment.refined([option])
        if scores[option] >= 1 - TIE and candidates.passes(option):
            break
    if passing := {x: scores[x] for x in scores if candidates.passes(x)}:
        return first_of_best(passing)
    scores = experiment.iias(x for x in scores if scores[x] >= max(scores.values()) - MARGIN)
    # Misses were measured on few bases, so any within the best one's interval is as good.
    for best in experiment.records(sorted(scores, key=scores.__getitem__)[-1:]):
        return next(x for x in scores if scores[x] >= min(best.interval[0], max(scores.values())))
    return None


def _claimed(steps: Steps, given: Mapping[str, Sites]) -> Iterator[tuple[Sites, bool]]:
    """The sites given for the steps, if those agree; and whether they are the steps' own, or
    those of the larger step that they are counts inside."""
    own = {given[x] for x in steps if x in given}
    outer = {given[whole_of(x)] for x in steps if whole_of(x) in given}
    if len(own or outer) == 1:
        yield min(own or outer), bool(own)


def _completed(experiment: Experiment, found: dict[Variable, bool]) -> dict[Variable, bool]:
    """A head that the model needs may do too small a share of a count to have been kept."""
    others = completeness(experiment, [x for x in found if found[x]])
    for head in map(Site.parse, sorted(others.alone, key=others.alone.__getitem__)):
        for old in [x for x in found if found[x] and not x.location.subspace]:
            counts = experiment.program.step(old.steps[0]).expr.has(s.Count)
            if counts and old.location.sites[0].kind == "head" and head.depth <= old.location.depth:
                sites = site_set([*old.location.sites, head])
                new = replace(old, location=replace(old.location, sites=sites))
                scores = experiment.iias([old, new])
                if scores[new] >= scores[old] and others.alone[str(head)] < 1 - TIE / 4:
                    found = {new if x == old else x: passes for x, passes in found.items()}
    return found
