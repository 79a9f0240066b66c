"""The locations to try for a variable, the simplest first."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, tee

import numpy as np
import torch

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.settings import MARGIN, TIE
from circuitmatch.alignment.validate.completeness import contributes
from circuitmatch.alignment.validate.specificity import contests
from circuitmatch.alignment.variables import unrelated
from circuitmatch.causal import Location, Variable
from circuitmatch.causal.hypothesis import Context, Steps
from circuitmatch.causal.metric import PASSES, is_testable
from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import body_of
from circuitmatch.sites import Site, Sites, site_set

Options = Iterator[Variable]

_LARGEST_SET = 8
_LEADERS = (1, 4, 8, 16)
_MOST_LEADERS = 1 / 8
"""Larger sets are tried up to this share of a model's heads."""
_EXACT = 0.05
"""An MLP writes a step if a probe misses at most this share of it, or the least of any."""
_UNREAD = 0.2
"""A subspace is tried only where a probe misses less than this share of the steps."""


def first_of_best(scores: Mapping[Variable, float]) -> Variable:
    return next(x for x in scores if scores[x] >= max(scores.values()) - TIE)


class Candidates:
    """`placed` has the variables before, and whether each passed. It grows between calls."""

    def __init__(self, experiment: Experiment, placed: Mapping[Variable, bool]) -> None:
        self._experiment, self._placed, self._program = experiment, placed, experiment.program
        self._passes: dict[Variable, bool] = {}
        # A subspace that is fitted once is one location, and so is patched once.
        self._part, self._shares = cache(self._fitted), cache(self._probed)

    def passes(self, option: Variable) -> bool:
        """Whether it is faithful and specific on the selection split."""
        if option not in self._passes:
            own = self._experiment
            # A rival may show only in a few errors, so those are looked at on more bases.
            self._passes[option] = own.refined([option])[option] >= PASSES and not any(
                x.outcome == "lost" or (x.must_win and x.outcome != "won")
                for x in contests(own.larger if own.is_unsure(option) else own, option)
            )
        return self._passes[option]

    def free(self, steps: Steps, contexts: Sequence[Context]) -> Options:
        """Earlier layers come first, since later sites carry what earlier ones computed."""
        step, inputs = self._program.step(steps[0]), self._inputs(steps)
        if self._experiment.model.is_large:
            yield from self._leaders(steps, contexts[0])
        elif inputs and not step.expr.has(s.Count):
            yield from self._local(steps, contexts, inputs)
        else:
            yield from self._gathered(steps, contexts, inputs)

    def at(self, steps: Steps, contexts: Sequence[Context], sites: Sites, is_own: bool) -> Options:
        """At the sites that a user gave. Those that compute a step may end in those that hold it;
        a count inside a step may be at any of that step's heads."""
        if not is_own:
            yield from self._gathered(steps, contexts, self._inputs(steps), sites)
            return
        for depth in sorted({x.depth for x in sites}):
            held, upstream = (tuple(x for x in sites if (x.depth < depth) == y) for y in (0, 1))
            options = self._in_contexts(steps, contexts, partial(self._whole_or_part, held))
            yield from (replace(x, upstream=upstream) for x in options)

    def _gathered(
        self, steps: Steps, contexts: Sequence[Context], inputs: list[Variable], among: Sites = ()
    ) -> Options:
        """Only attention can count. A test of the position can also be made by an MLP."""
        step, model = self._program.step(steps[0]), self._experiment.model
        counts = [x for x in inputs if self._program.step(x.steps[0]).expr.has(s.Count)]
        first = max((x.location.depth[0] + step.expr.has(s.Count) for x in counts), default=0)
        # What is counted must be there before the last attention reads it.
        is_counted = step.name in structure.counted(self._program, self._experiment.sample.readout)
        layers = range(first, model.cfg.n_layers - is_counted)
        usable = [x for x in among or self._experiment.active if x.layer in layers]
        heads = [tuple(x for x in usable if x.depth == Site("head", n).depth) for n in layers]
        tries, passed = partial(self._in_contexts, steps), list[Variable]()
        for layer, own in zip(layers, heads, strict=True):
            mlp = tuple(x for x in usable if x == Site("mlp", layer) and not step.expr.has(s.Count))
            stages = [tries(contexts, partial(self._sets, x)) for x in (own, mlp)]
            if len(step.indices) > 1:
                stages[:0] = tries([()], partial(self._sets, own)), self._looked_up(steps, own)
            options, tried = tee(chain(*stages))
            yield from options
            if passed := [*filter(self.passes, tried)]:
                break
        # With enough layers swapped, anything passes: they only replace a narrow pass.
        if sum(map(bool, heads)) > 1 and not self._is_clear(passed):
            yield from tries(contexts, partial(self._sets, sum(heads, ()), subspaces=False))
        for own in heads if len(step.indices) == 1 and not passed else ():
            yield from self._looked_up(steps, own)
        if step.expr.has(s.Periodic) and not (inputs or among or passed):
            yield from tries(contexts[:2], partial(self._sets, model.sites_of("pos")))

    def _local(self, steps: Steps, contexts: Sequence[Context], inputs: list[Variable]) -> Options:
        """An MLP that writes the step; the sites of its inputs; then other MLPs, and heads."""
        earlier = {y for x in inputs for y in self._program.ancestors[x.steps[0]]}
        held = [(x.steps[0], y.owner or y) for x in inputs for y in x.location.sites]
        near, every = (site_set(y for x, y in held if x not in gone) for gone in (earlier, ()))
        active, tries = self._experiment.active, partial(self._in_contexts, steps, contexts)
        mlps = [(x,) for x in active if x.kind == "mlp" and x.depth >= near[-1].depth]
        shares = {x: self._shares(Variable(steps, Location(x))) for x in {near, *mlps}}
        least = min(x[0] for x in shares.values())
        exact = [x for x in mlps if shares[x][0] <= max(_EXACT, least)]
        # A sum is as readable from its terms, so an MLP must be seen to hand it on as a number.
        if is_number := not self._program.step(steps[-1]).is_boolean:
            parts = {x: tries(partial(self._parts, x)) for x in exact}
            exact = [x for x in exact if shares[x][1] == 1 or any(map(self.passes, parts[x]))]
        # Swapping its ingredients moves a step too, so an MLP that holds none says more.
        exact.sort(key=lambda x: (x[0] in every, -shares[x][1] * is_number))
        for sites in dict.fromkeys([*exact, near, every, *mlps]):
            options, tried = tee(tries(partial(self._whole_or_part, sites)))
            yield from options
            # The ingredients' sites nearly always pass, so they only replace a narrow pass.
            if sites in exact and self._is_clear(filter(self.passes, tried)):
                return
        yield from self._gathered(steps, contexts, inputs)

    def _is_clear(self, passed: Iterable[Variable]) -> bool:
        return any(x >= (1 + PASSES) / 2 for x in self._experiment.refined(passed).values())

    def _in_contexts(
        self, steps: Steps, contexts: Sequence[Context], find: Callable[[Steps, Context], Options]
    ) -> Options:
        """Sites are sought with no context and with the largest, and then tried in the others."""
        experiment = self._experiment
        usable = [x for x in contexts if is_testable(experiment.counterfactuals(steps, x))]
        found = []
        for context in dict.fromkeys(usable[:1] + usable[-1:]):
            options = []
            for option in find(steps, context):
                options.append(option)
                if not context:
                    yield option
            found += [first_of_best(experiment.refined(options))] if options else []
        for best in reversed(found):
            make = self._part if best.location.subspace else self._whole
            larger = usable if experiment.raced([best])[best] >= MARGIN else [best.location.context]
            for context in filter(None, larger):
                is_known = context == best.location.context
                yield best if is_known else make(steps, context, best.location.sites)
        # Given the token, a head that corrects for the current one adds no IIA, yet is a part.
        for best in (x for x in found[-1:] if experiment.raced([x])[x] >= PASSES):
            yield from [] if best.location.subspace else [self._widened(best)]

    def _widened(self, variable: Variable) -> Variable:
        """With each head of its layer that contributes to it and does no harm."""
        experiment, sites = self._experiment, variable.location.sites
        make = partial(self._whole, variable.steps, variable.location.context)
        beside = (x for x in experiment.active if x.depth == sites[-1].depth and x not in sites)
        wider = {x: make(site_set([*sites, x])) for x in beside}
        scores = experiment.raced([variable, *wider.values()])
        harmless = (x for x in wider if scores[wider[x]] >= scores[variable] - TIE / 4)
        return make(
            site_set([*sites, *(x for x in harmless if contributes(experiment, wider[x], x))])
        )

    def _sets(
        self, sites: Sites, steps: Steps, context: Context, subspaces: bool = True
    ) -> Options:
        """Single sites and sets of them, whole and then in a subspace."""
        singles = [self._whole(steps, context, (x,)) for x in sites]
        few = self._experiment.screen(singles[0]) if singles else self._experiment
        moved = dict(zip(sites, few.outcomes(singles), strict=True))
        yield from sorted(singles, key=self._experiment.raced(singles).__getitem__)[-1:]
        most = site_set(sorted(sites, key=lambda x: -abs(moved[x].recovered))[:_LARGEST_SET])
        best = self._dropping(partial(self._whole, steps, context), most) if most else None
        if best:
            yield best
            # If whole sites nearly do, the other heads are not needed for a subspace either.
            most = best.location.sites if self._experiment.raced([best])[best] >= PASSES else most
            # A subspace could read a head that nothing uses, and write what it read into another.
            least = TIE * max(moved[x].effect for x in most)
            most = tuple(x for x in most if moved[x].effect >= least)
            if subspaces and self._is_shared(self._whole(steps, context, most)):
                yield self._dropping(partial(self._part, steps, context), most)

    def _dropping(self, make: Callable[[Sites], Variable], sites: Sites) -> Variable:
        """Backward elimination, since some heads only work together: its smallest good set."""
        path = [make(sites)]
        while len(sites) > 1:
            scores = self._experiment.raced(make(tuple(x for x in sites if x != y)) for y in sites)
            path.append(max(scores, key=scores.__getitem__))
            sites = path[-1].location.sites
        return first_of_best(self._experiment.refined(reversed(path)))

    def _looked_up(self, steps: Steps, heads: Sites) -> Options:
        stored = tuple(x for x in self._experiment.model.sites_of("kv") if x.owner in heads)
        body = body_of(self._program.step(steps[0]))
        if body and stored and is_testable(self._experiment.counterfactuals((body,))):
            yield from self._sets(stored, steps, (), subspaces=False)

    def _leaders(self, steps: Steps, context: Context) -> Options:
        """For a large model: growing sets of the sites that attribution patching ranks first."""
        experiment = self._experiment
        for kind in ("kv", "head") if body_of(self._program.step(steps[0])) else ("head",):
            sites = experiment.model.sites_of(kind)
            if sites and is_testable(data := experiment.data(self._whole(steps, context, sites))):
                effects = experiment.runner.attributions(data, sites)
                # Through saturated attention, a gradient can have either sign.
                ranked = sorted((x for x in sites if effects[x]), key=lambda x: -effects[x])
                sizes = [*_LEADERS, *(x for x in (32, 64) if x <= _MOST_LEADERS * len(sites))]
                sets = dict.fromkeys(site_set(ranked[:size]) for size in sizes if ranked)
                yield from (self._whole(steps, context, x) for x in sets)

    def _whole_or_part(self, sites: Sites, steps: Steps, context: Context) -> Options:
        yield (whole := self._whole(steps, context, sites))
        yield from self._parts(sites, steps, context) if self._is_shared(whole) else ()

    def _parts(self, sites: Sites, steps: Steps, context: Context) -> Options:
        yield (part := self._part(steps, context, sites))
        # The sites may hold things that the program does not name, which bias the encoder.
        if fitted := part.location.subspace:
            upright = replace(fitted, write=torch.linalg.pinv(fitted.read))
            yield Variable(steps, Location(sites, context, upright))

    def _whole(self, steps: Steps, context: Context, sites: Sites) -> Variable:
        return Variable(steps, Location(sites, context))

    def _fitted(self, steps: Steps, context: Context, sites: Sites) -> Variable:
        encoder = self._experiment.encoder(self._whole(steps, context, sites))
        subspace = encoder.subspace(unrelated(self._program, steps))
        return Variable(steps, Location(sites, context, subspace))

    def _is_shared(self, variable: Variable) -> bool:
        """Whether the sites may hold the steps beside other things."""
        return not variable.location.sites[0].is_read and self._shares(variable)[0] < _UNREAD

    def _probed(self, variable: Variable) -> tuple[float, float]:
        """What a probe misses of the steps, and roughly what they explain of the sites."""
        if any(len(self._program.step(x).indices) > 1 for x in variable.steps):
            return 1, 0
        encoder = self._experiment.encoder(variable)
        constant = np.ones((len(encoder.design.cells), 1))
        return encoder.unread(constant), round(encoder.explained(constant, "raw"), 1)

    def _inputs(self, steps: Steps) -> list[Variable]:
        earlier = structure.before(self._program, steps)
        return [x for x, passes in self._placed.items() if passes and earlier & {*x.steps}]
