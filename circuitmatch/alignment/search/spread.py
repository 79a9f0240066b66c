"""Locations for a step that no few whole sites hold: some directions of many heads and MLPs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from circuitmatch.alignment import rivals
from circuitmatch.alignment.shares import shares
from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import body_of
from circuitmatch.experiment.counterfactuals import Counterfactuals
from circuitmatch.experiment.criteria import (
    CLEAR_PASS,
    LEAST_SHARE,
    MARGIN,
    PASSES,
    TRIMMING_COSTS,
    WORTH_TURNING,
)
from circuitmatch.experiment.hypothesis import (
    SPLICED,
    Bases,
    Context,
    Directions,
    Location,
    Steps,
    Variable,
)
from circuitmatch.experiment.iia import iia
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.learning import Learner
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, Sites, site_set

_MOST_RIVALS = 2
"""Each rival that is fitted costs as much as the step did."""


@dataclass(frozen=True)
class _Fitting:
    """What a location's fitting had, and so what its control and its rivals get."""

    sites: Sites
    is_turned: bool
    start: Directions | None = None
    """What it began with, if that was learned in a neighbouring checkpoint."""


class Spread:
    """Directions are learned on more bases than `experiment` has, and judged on its own."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._program = experiment, experiment.program
        self._counted = structure.counted(self._program, experiment.sample.readout)
        self._rough: dict[Variable, Variable] = {}
        self._fittings: dict[Directions | None, _Fitting] = {}
        self._carried: dict[Location, Location] = {}
        self.rounds = 0
        """The rounds of fitting so far, by which a caller can count its work."""

    def options(
        self, steps: Steps, inputs: Sequence[Variable], among: Sites, kept: Collection[Site]
    ) -> Iterator[Variable]:
        """Yield the learned locations of the steps' inputs, and then new ones.

        They lie `among` these sites, if any are given. Those to be `kept` stay in, however small
        their shares.
        """
        is_count = self._program.step(steps[0]).expr.has(s.Count)
        for known in reversed(inputs):
            is_allowed = not among or {*known.location.sites} <= {*among}
            if known.location.directions and is_allowed and not is_count:
                yield from filter(self._can_test, [Variable(steps, known.location)])
        for sites in filter(None, [among] if among else self._sites(steps)):
            every = (Variable(steps, Location(sites, x)) for x in self._contexts(steps, sites))
            if not (start := next(filter(self._can_test, every), None)):
                continue
            found = self._learned(start, kept)
            if found and (found.heads or not is_count):
                yield found
            # MLPs may make up a little that heads lack, and no more.
            if not sites[0].is_read and (not found or self._iia(found) < PASSES.floor):
                return

    def carried(self, earlier: Variable) -> Variable:
        """Return directions that were learned in a neighbouring checkpoint, turned if need be.

        Steps that shared them there go on sharing them.
        """
        old = earlier.location
        if old not in self._carried:
            found = earlier.along(old.bases)
            is_turned = self._can_test(found) and WORTH_TURNING[0] <= self._iia(found) < CLEAR_PASS
            if is_turned:
                found = found.along(self._turned_on(found, self._experiment.larger.data(found)))
            fitting = _Fitting(old.sites, is_turned, old.directions)
            self._fittings[found.location.directions] = fitting
            self._carried[old] = found.location
        return Variable(earlier.steps, self._carried[old])

    def together(self, variables: Sequence[Variable]) -> dict[Variable, Variable]:
        """Return the learned ones with their directions turned, so that each can be set without
        disturbing the others. Steps that share a location go on sharing it."""
        owners = {x.location: x for x in variables if x.location.directions}
        if len(owners) < 2:
            return {}
        larger, self.rounds = self._experiment.larger, self.rounds + 1
        data = larger.joint(list(owners.values()))
        parts = site_set(part for x in owners for part in x.parts)
        learner, new = Learner(larger.model, data, parts, larger.rng("together")), {}
        for old, bases in zip(owners, learner.turned([x.bases for x in owners]), strict=True):
            new[old] = old.along(bases)
            fitting = replace(self._fittings[old.directions], is_turned=True)
            self._fittings[new[old].directions] = fitting
        return {x: replace(x, location=new[x.location]) for x in variables if x.location in new}

    def with_controls(self, variables: Sequence[Variable], progress: Progress) -> list[Variable]:
        """Return them with what the same fitting gives the control and the rivals."""
        sharing: dict[Directions, list[Variable]] = {}
        for variable in variables:
            if (own := variable.location.directions) and self._can_test(variable):
                sharing.setdefault(own, []).append(variable)
        new: dict[Variable, Variable] = {}
        for own, group in track(list(sharing.items()), "Fitting controls and rivals", progress):
            control = self._control(group[0])
            others = dict(x for variable in group for x in self._rivals(variable))
            fitted = Directions(own.bases, control, others)
            new |= {x: replace(x, location=replace(x.location, subspace=fitted)) for x in group}
        return [new.get(x, x) for x in variables]

    def _sites(self, steps: Steps) -> Iterator[Sites]:
        """Yield the keys and values for a table of earlier steps, and then the outputs."""
        model, active = self._experiment.model, self._experiment.split.active
        step = self._program.step(steps[0])
        # Keys and values that hold a table of mere tokens only edit the input.
        inputs = (self._program.step(x) for x in structure.before(self._program, steps))
        if body_of(step) and any(x.expr.has(s.Count) for x in inputs):
            yield tuple(x for x in model.sites_of("kv") if x.owner in active and x.layer)
        # What is counted must be there before the last attention reads it.
        end = model.cfg.n_layers - any(x in self._counted for x in steps)
        # Only attention can count, though MLPs may then tell the count from other things.
        if step.expr.has(s.Count):
            yield tuple(x for x in active if x.layer < end and x.kind == "head")
        yield tuple(x for x in active if x.layer < end)

    def _contexts(self, steps: Steps, sites: Sites) -> list[Context]:
        """Return the sources to try. The course of a step matters if it remembers the prefix, or
        if a count remembers it, and then it needs splices."""
        if sites[0].is_read:
            return [()]
        if structure.remembers(self._program, steps[-1]):
            return [SPLICED, ("token",)]
        # A new prefix, or a source with the same token, seldom leaves a look-up with an answer.
        if self._is_wide(steps):
            return [(), ("token",)]
        if steps[-1] in self._counted:
            return [SPLICED, ("token",)]
        return [("token",), ()]

    def _learned(self, start: Variable, kept: Collection[Site]) -> Variable | None:
        learner = self._learner(start, self._experiment.larger.data(start))
        if start not in self._rough:
            self._rough[start] = start.along(learner.sparse(self._is_wide(start.steps)))
        found = self._rough[start]
        if not found.location.sites or self._iia(found) < WORTH_TURNING[0]:
            return None
        found = self._trimmed(found, kept)
        if is_turned := self._iia(found) < WORTH_TURNING[1]:
            found = found.along(learner.turned([found.location.bases])[0])
        self._fittings[found.location.directions] = _Fitting(start.location.sites, is_turned)
        return found

    def _trimmed(self, variable: Variable, kept: Collection[Site]) -> Variable:
        """Return it without the sites that have no share, or next to none in all."""
        own = {x: y.value for x, y in shares(self._sized(variable), variable).items()}
        *others, _ = sorted(own, key=own.__getitem__)
        sums = accumulate(max(own[x], 0) for x in others)
        idle = [x for x, total in zip(others, sums, strict=True) if total <= LEAST_SHARE]
        while idle:
            fewer = variable.only(x for x in own if x not in idle or x in kept)
            if self._iia(fewer) >= self._iia(variable) - TRIMMING_COSTS:
                return fewer
            # The shares of many sites are noisy, so only the weaker half may really be idle.
            idle = idle[: len(idle) // 2]
        return variable

    def _rivals(self, variable: Variable) -> Iterator[tuple[str, Bases]]:
        """Fit the variants against which the step falls furthest short of a pass.

        Where it passes on the cases that tell the two apart, no fit of the other could beat it.
        """
        if self._iia(variable) < PASSES.floor:
            return
        experiment = self._sized(variable)
        data, (outcome,) = experiment.data(variable), experiment.outcomes([variable])
        followed = {}
        for rival in rivals.variants(data):
            if (cases := data.valid & (rival.data.answers != data.answers)).any():
                followed[rival.words] = (outcome.answers == data.answers)[cases].mean()
        short = [x for x in followed if followed[x] < PASSES.level]
        closest = sorted(short, key=followed.__getitem__)[:_MOST_RIVALS]
        earlier = self._fitting(variable).start
        for rival in rivals.variants(self._experiment.larger.data(variable)) if closest else ():
            if rival.words in closest:
                start = earlier.rivals.get(rival.words) if earlier else None
                yield rival.words, self._refitted(variable, rival.data, start)

    def _control(self, variable: Variable) -> Bases:
        earlier, data = self._fitting(variable).start, self._experiment.larger.data(variable)
        return self._refitted(variable, data, earlier.control if earlier else None, control=True)

    def _fitting(self, variable: Variable) -> _Fitting:
        location = variable.location
        return self._fittings.get(location.directions, _Fitting(location.sites, True))

    def _refitted(
        self, variable: Variable, data: Counterfactuals, start: Bases | None, control: bool = False
    ) -> Bases:
        """Return what the variable's own fitting gives for a rival's data, or for the control.

        If its directions were carried from a neighbouring checkpoint, theirs `start` there too.
        """
        fitting = self._fitting(variable)

        def is_to_turn(bases: Bases) -> bool:
            fitted = variable.along(bases)
            if not fitting.is_turned or not fitted.location.sites:
                return False
            return not (control and self._is_lost(fitted))

        if start is not None:
            if not is_to_turn(start):
                return start
            return self._turned_on(variable.along(start), data, control)
        learner = self._learner(variable.at(fitting.sites), data, control)
        bases = learner.sparse(self._is_wide(variable.steps))
        return learner.turned([bases])[0] if is_to_turn(bases) else bases

    def _turned_on(self, carried: Variable, data: Counterfactuals, control: bool = False) -> Bases:
        """Go on turning the directions that a neighbouring checkpoint's fitting ended with."""
        learner = self._learner(carried, data, control, is_carried=True)
        return learner.turned([carried.location.bases])[0]

    def _is_lost(self, in_control: Variable) -> bool:
        """Return whether the control is so far from a pass that no step there would be refined."""
        experiment = self._sized(in_control)
        (outcome,) = experiment.outcomes([in_control], control=True)
        return iia(experiment.data(in_control), outcome.answers) < MARGIN

    def _learner(
        self,
        start: Variable,
        data: Counterfactuals,
        control: bool = False,
        is_carried: bool = False,
    ) -> Learner:
        larger, self.rounds = self._experiment.larger, self.rounds + 2
        model = larger.scorer(control).model
        return Learner(model, data, start.location.parts, larger.rng("learning"), is_carried)

    def _sized(self, variable: Variable) -> Experiment:
        return self._experiment if self._experiment.can_test(variable) else self._experiment.larger

    def _can_test(self, variable: Variable) -> bool:
        return self._sized(variable).can_test(variable)

    def _iia(self, variable: Variable) -> float:
        return self._sized(variable).iias([variable])[variable]

    def _is_wide(self, steps: Steps) -> bool:
        """Return whether the steps may need as many directions as a family has members."""
        families = (x for x in steps if self._program.step(x).indices)
        return not all(map(self._experiment.sample.is_looked_up, families))
