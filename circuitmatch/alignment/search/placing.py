"""Choosing a location for each variable, in order, and how many bases to test it on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from circuitmatch.alignment.completeness import completeness
from circuitmatch.alignment.search.candidates import Candidates
from circuitmatch.alignment.search.picking import best_of, better_of, or_learned, will_pass
from circuitmatch.alignment.search.racing import Race
from circuitmatch.alignment.search.spread import Spread
from circuitmatch.alignment.variables import given_context, idle, separated, vacuous, variables
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.experiment.criteria import (
    AGREES,
    CLEAR_PASS,
    CLEARLY_COMPLETE,
    CLOSE_CALL,
    NO_LOSS,
    PASSES,
    TIE,
)
from circuitmatch.experiment.estimate import Estimate
from circuitmatch.experiment.hypothesis import CONTEXTS, Hypothesis, Location, Steps, Variable
from circuitmatch.experiment.iia import iia, is_testable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.split import Selection
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, Sites, site_set

Claimed = Hypothesis | Mapping[str, Sites]
"""A saved hypothesis, or the sites that a user gives for some steps."""
Placed = dict[Variable, bool]
"""Variables in the program's order, with whether each passes on the selection split."""


@dataclass(frozen=True)
class Plan:
    """All that the selection split decides. The test split is then looked at only once."""

    hypothesis: Hypothesis
    pilots: Mapping[Variable, Estimate]
    """The IIA of each variable that could be tested on the selection split."""
    rounds: int
    """About how many rounds of fitting directions it took."""

    def is_close_call(self, together: Sequence[Variable]) -> bool:
        """Return whether these variables, set together, may fall on either side of the mark.

        At worst their errors add up, and at best they are those of the weakest.
        """
        if any(x not in self.pilots for x in together):
            return True
        low = 1 - sum(1 - self.pilots[x].low for x in together)
        high = min(self.pilots[x].high for x in together)
        return low < PASSES.level + CLOSE_CALL and high > PASSES.level - CLOSE_CALL


def plan(
    selection: Selection,
    claimed: Claimed | None,
    progress: Progress,
    start: Hypothesis | None,
    as_a_whole: bool,
) -> Plan:
    """Search for a hypothesis, or complete the one that is claimed, and size its tests.

    A search may `start` from the hypothesis of a neighbouring checkpoint. Unless the hypothesis is
    to be tested `as_a_whole`, nothing is spent on making its steps pass together.
    """
    used = [x for x in variables(selection.sample) if not vacuous(selection.sample, x)]
    experiment = Experiment.of_usual_size(selection, lambda x: map(x.counterfactuals, used))
    spread = Spread(experiment)
    if isinstance(claimed, Hypothesis):
        hypothesis = separated(claimed, selection.sample)
    else:
        start = start if claimed is None else None
        hypothesis = _Placer(experiment, spread, claimed, progress, start, as_a_whole).hypothesis()
    fitted = spread.with_controls(hypothesis.variables, progress)
    hypothesis = replace(hypothesis, variables=tuple(fitted))
    testable = filter(experiment.can_test, hypothesis.variables)
    return Plan(hypothesis, {x: experiment.estimate(x) for x in testable}, spread.rounds)


class _Placer:
    """It finds the simplest location of each variable that passes, or else the closest miss.

    With `given`, only those steps are placed, and only at those sites: what is left to choose is
    the context, and a subspace where the sites hold other things too.

    With a `start`, each variable is first tried where that has it. Other places are searched only
    if that does not pass, and the model gives the program's answers.
    """

    def __init__(
        self,
        experiment: Experiment,
        spread: Spread,
        given: Mapping[str, Sites] | None,
        progress: Progress,
        start: Hypothesis | None,
        as_a_whole: bool,
    ) -> None:
        self._experiment, self._spread, self._as_a_whole = experiment, spread, as_a_whole
        self._given, self._progress = given, progress
        self._groups = [x for x in variables(experiment.sample) if not idle(experiment, x)]
        self._all_testable = True
        self._start, split = start, experiment.split
        self._may_search = start is None or split.reaches(split.scorer.agreement, AGREES)

    def hypothesis(self) -> Hypothesis:
        found, groups = self._placed(None), self._groups
        if self._given is None:
            located = {name for x in found if found[x] for name in x.steps}
            is_complete = located == {name for x in groups for name in x}
            if self._as_a_whole and self._may_search and is_complete:
                found = self._sturdier(found)
        else:
            groups = [x for x in groups if _claimed(x, self._given)]
            located = {name for x in found for name in x.steps}
        missed = tuple(name for x in groups for name in x if name not in located)
        return Hypothesis(tuple(found), missed)

    def _sturdier(self, found: Placed) -> Placed:
        """Place the steps again, readier to learn, if each passes and the whole may not.

        That can help only where steps lie in several layers. Elsewhere a head that is needed and is
        in no location has work of its own.
        """
        if all(map(_is_in_one_layer, found)):
            return found
        room, needed = _room(self._experiment, list(found))
        if room >= 1:
            return found
        other = self._placed(needed)
        is_better = all(other.values()) and _room(self._experiment, list(other))[0] > room
        return other if is_better and len(other) >= len(found) else found

    def _placed(self, needed: Sites | None) -> Placed:
        """Place each variable in turn. A second try is told which heads the first left out."""
        experiment, found = self._experiment, Placed()
        varying = {name for x in self._groups for name in x}
        searches: dict[Experiment, Candidates] = {}
        for steps in track(self._groups, "Placing steps", self._progress):
            done = {name for x in found for name in x.steps}
            if steps[0] in done:
                continue
            left = [x for x in self._groups if x[0] not in done]
            joined = given_context(experiment.sample, steps, left)
            sizes = (experiment, experiment.larger)
            enough = next((x for x in sizes if _can_test(x, steps) or _can_test(x, joined)), None)
            self._all_testable &= enough is not None
            own = enough or experiment
            candidates = searches.setdefault(own, Candidates(Race(own), found, varying))
            claim = _claimed(steps, self._given) if self._given else None
            best = self._carried(candidates, steps, done) if enough else None
            if self._may_search and not (best and _will_do(candidates, needed, best)):
                can_learn = enough is not None and (self._given is None or claim is not None)
                among = claim[0] if claim else ()
                new = self._searched(candidates, steps, joined, needed, among, can_learn)
                # New directions would need a control and rivals that are fitted from nothing.
                best = better_of(candidates, best, new, lead=TIE)
            if best:
                found[best] = candidates.passes(best)
            elif claim and not enough:
                found[Variable(steps, Location(claim[0]))] = False
        if not self._as_a_whole:
            return found
        found = self._in_harmony(found)
        # A head that the model needs may be that of a step which cannot be tested.
        if self._given is None and self._all_testable and self._may_search:
            return _completed(experiment, found)
        return found

    def _carried(self, candidates: Candidates, steps: Steps, done: set[str]) -> Variable | None:
        """Return the variable where the neighbouring checkpoint has it, fitted to this one."""
        earlier = self._start.of(steps[0]) if self._start else None
        if earlier is None or not done.isdisjoint(earlier.steps):
            return None
        if earlier.location.directions:
            return self._spread.carried(earlier)
        return best_of(candidates, candidates.like(earlier))

    def _searched(
        self,
        candidates: Candidates,
        steps: Steps,
        joined: Steps,
        needed: Sites | None,
        among: Sites,
        can_learn: bool,
    ) -> Variable | None:
        """Return the best of whole sites, or learned directions if those will not do. They are
        learned `among` the sites that a user claims, if there are any."""
        best = best_of(candidates, self._options(candidates, steps, joined))
        will_do = partial(_will_do, candidates, needed)
        if not can_learn or (best and will_do(best)):
            return best
        learned = self._spread.options(joined, candidates.inputs(steps), among, needed or ())
        # Sites of one layer that pass narrowly may pass clearly in a part of themselves.
        if best and not among and _is_in_one_layer(best) and candidates.passes(best):
            within = self._spread.options(joined, (), best.location.sites, needed or ())
            learned = chain(within, learned)
        return or_learned(candidates, best, learned, will_do)

    def _options(self, candidates: Candidates, steps: Steps, joined: Steps) -> Iterator[Variable]:
        tries = [(joined, CONTEXTS)]
        # At one position, a count that another fixes would pass at the other's sites.
        if joined != steps:
            tries.insert(0, (steps, CONTEXTS[:2]))
        for own, contexts in tries:
            if self._given is None:
                yield from candidates.anywhere(own, contexts)
            elif claim := _claimed(own, self._given):
                yield from candidates.at(own, contexts, *claim)

    def _in_harmony(self, found: Placed) -> Placed:
        """Fit the learned locations again together, if they do not clearly pass together."""
        experiment, passed = self._experiment, [x for x in found if found[x]]
        if len({x.location for x in passed if x.location.directions}) < 2:
            return found
        if (before := _joint_iia(experiment, passed)) >= CLEAR_PASS:
            return found
        new = self._spread.together(passed)
        if min(experiment.iias(new.values()).values()) < PASSES.level:
            return found
        if _joint_iia(experiment, [new.get(x, x) for x in passed]) <= before:
            return found
        return {new.get(x, x): passes for x, passes in found.items()}


def _is_in_one_layer(variable: Variable) -> bool:
    return variable.location.sites[0].layer == variable.location.sites[-1].layer


def _will_do(candidates: Candidates, needed: Sites | None, option: Variable) -> bool:
    """Return whether a location ends the search for its variable. A second try asks for more."""
    if needed is None:
        return will_pass(candidates, option)
    if needed and not option.location.directions and not _is_in_one_layer(option):
        return False
    return candidates.passes(option) and candidates.race.fine([option])[option] >= CLEAR_PASS


def _room(experiment: Experiment, placed: list[Variable]) -> tuple[float, Sites]:
    """Return how far the tests of the whole hypothesis are on the way from their marks to a clear
    pass, and the other heads if those are what it lacks."""
    others = completeness(experiment, placed)
    kept = others.ablated.agreement / experiment.scorer().right.mean()
    complete = (kept - AGREES.level) / (CLEARLY_COMPLETE - AGREES.level)
    faithful = (_joint_iia(experiment, placed) - PASSES.level) / CLOSE_CALL / 2
    return min(complete, faithful), tuple(map(Site.parse, others.heads if complete < 1 else ()))


def _joint_iia(experiment: Experiment, placed: list[Variable]) -> float:
    data = experiment.joint(placed)
    return iia(data, experiment.joint_outcome(data, placed).answers)


def _can_test(experiment: Experiment, steps: Steps) -> bool:
    return any(is_testable(experiment.counterfactuals(steps, x)) for x in CONTEXTS)


def _claimed(steps: Steps, given: Mapping[str, Sites]) -> tuple[Sites, bool] | None:
    """Return the sites given for the steps, if those agree; and whether they are the steps' own,
    or those of the larger step that they are counts inside."""
    own = {given[x] for x in steps if x in given}
    outer = {given[whole_of(x)] for x in steps if whole_of(x) in given}
    return (min(own or outer), bool(own)) if len(own or outer) == 1 else None


def _completed(experiment: Experiment, found: Placed) -> Placed:
    """Add to the counts each head that the model needs, and that does them no harm.

    Such a head may do too small a share of a count to have been kept.
    """
    passed = [x for x in found if found[x]]
    if {head for x in passed for head in x.heads} >= {*experiment.model.sites_of("head")}:
        return found
    alone = completeness(experiment, passed).alone
    needed = sorted((x for x in alone if alone[x] < 1 - NO_LOSS), key=alone.__getitem__)
    for head in map(Site.parse, needed):
        for old in [x for x in found if found[x] and not x.location.subspace]:
            counts = experiment.program.step(old.steps[0]).expr.has(s.Count)
            if counts and old.location.sites[0].kind == "head" and head.depth <= old.location.depth:
                new = old.at(site_set([*old.location.sites, head]))
                scores = experiment.iias([old, new])
                if scores[new] >= scores[old]:
                    found = {new if x == old else x: passes for x, passes in found.items()}
    return found
