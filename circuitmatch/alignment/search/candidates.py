"""The locations to try for a variable, the simplest first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.settings import MARGIN, TIE
from circuitmatch.alignment.validate.completeness import active_sites
from circuitmatch.alignment.variables import unrelated
from circuitmatch.causal import Location, Variable
from circuitmatch.causal.hypothesis import Context, Steps
from circuitmatch.causal.metric import is_testable
from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import body_of
from circuitmatch.sites import Sites, site_set

Options = Iterator[Variable]

_LARGEST_SET = 8
_LEADERS = (1, 4, 8, 16)
_UNREAD = 0.2
"""A subspace is tried only where a probe misses less than this share of the steps."""


def first_of_best(scores: Mapping[Variable, float]) -> Variable:
    return next(x for x in scores if scores[x] >= max(scores.values()) - TIE)


class Candidates:
    """`placed` has the variables before, and whether each passed. It grows between calls."""

    def __init__(self, experiment: Experiment, placed: Mapping[Variable, bool]) -> None:
        self._experiment, self._placed, self._program = experiment, placed, experiment.program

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
        end = model.cfg.n_layers - (
            step.name in structure.counted(self._program, self._experiment.sample.readout)
        )
        usable = [x for x in among or self._active if first <= x.layer < end]
        heads = tuple(x for x in usable if x.kind == "head")
        tries = partial(self._in_contexts, steps)
        for layer in range(first, end):
            own = tuple(x for x in heads if x.layer == layer)
            stages = [tries(contexts, partial(self._sets, own))]
            if len(step.indices) > 1:
                stages = [
                    tries([()], partial(self._sets, own)),
                    self._looked_up(steps, own),
                    *stages,
                ]
            for mlp in (x for x in usable if x.kind == "mlp" and x.layer == layer):
                if not step.expr.has(s.Count):
                    stages.append(tries(contexts, partial(self._whole_or_part, (mlp,))))
            yield from (x for stage in stages for x in stage)
        if len({x.layer for x in heads}) > 1:
            yield from tries(contexts, partial(self._sets, heads, subspaces=False))
        for layer in range(first, end) if len(step.indices) == 1 else ():
            yield from self._looked_up(steps, tuple(x for x in heads if x.layer == layer))
        if step.expr.has(s.Periodic) and not inputs and model.sites_of("pos") and not among:
            yield from tries(contexts[:2], partial(self._whole_or_part, model.sites_of("pos")))

    def _local(self, steps: Steps, contexts: Sequence[Context], inputs: list[Variable]) -> Options:
        """An MLP that writes the step; the sites of its inputs; then other MLPs, and heads."""
        nearest = [
            x
            for x in inputs
            if not any(x.steps[0] in structure.before(self._program, y.steps) for y in inputs)
        ]
        near, every = (
            site_set(x.owner or x for y in z for x in y.location.sites) for z in (nearest, inputs)
        )
        mlps = [(x,) for x in self._active if x.kind == "mlp" and x.depth >= near[-1].depth]
        is_table = len(self._program.step(steps[0]).indices) > 1
        exact = [x for x in mlps if is_table or self._unread(Variable(steps, Location(x))) <= TIE]
        for sites in dict.fromkeys([*exact, near, every, *mlps]):
            yield from self._in_contexts(steps, contexts, partial(self._whole_or_part, sites))
        yield from self._gathered(steps, contexts, inputs)

    def _in_contexts(
        self, steps: Steps, contexts: Sequence[Context], find: Callable[[Steps, Context], Options]
    ) -> Options:
        """With no context; then what the largest finds, with the smaller ones before it."""
        data = partial(self._experiment.counterfactuals, steps)
        if is_testable(data(contexts[0])):
            yield from find(steps, contexts[0])
        *middle, most = [x for x in contexts[1:] if is_testable(data(x))] or [None]
        if most and (scores := self._experiment.refined(find(steps, most))):
            best = first_of_best(scores)
            for context in middle if scores[best] >= MARGIN else ():
                make = self._part if best.location.subspace else self._whole
                yield make(steps, context or (), best.location.sites)
            yield best

    def _sets(
        self, sites: Sites, steps: Steps, context: Context, subspaces: bool = True
    ) -> Options:
        """Single sites and sets of them, whole and then in a subspace."""
        singles = [self._whole(steps, context, (x,)) for x in sites]
        moved = dict(zip(sites, self._experiment.outcomes(singles), strict=True))
        yield from sorted(singles, key=self._experiment.iias(singles).__getitem__)[-1:]
        most = site_set(sorted(sites, key=lambda x: -abs(moved[x].recovered))[:_LARGEST_SET])
        if len(most) > 1:
            yield self._dropping(partial(self._whole, steps, context), most)
        if most and subspaces and self._is_shared(self._whole(steps, context, most)):
            yield self._dropping(partial(self._part, steps, context), most)

    def _dropping(self, make: Callable[[Sites], Variable], sites: Sites) -> Variable:
        """The smallest good set on the way of backward elimination: some heads only work together."""
        chain = [make(sites)]
        while len(sites) > 1:
            scores = self._experiment.refined(
                make(tuple(x for x in sites if x != y)) for y in sites
            )
            chain.append(max(scores, key=scores.__getitem__))
            sites = chain[-1].location.sites
        return first_of_best(self._experiment.refined(reversed(chain)))

    def _looked_up(self, steps: Steps, heads: Sites) -> Options:
        stored = tuple(x for x in self._experiment.model.sites_of("kv") if x.owner in heads)
        if (body := body_of(self._program.step(steps[0]))) and stored:
            if is_testable(self._experiment.counterfactuals((body,))):
                yield from self._sets(stored, steps, (), subspaces=False)

    def _leaders(self, steps: Steps, context: Context) -> Options:
        """For a large model: ever larger sets of the sites that attribution patching ranks first."""
        experiment = self._experiment
        for kind in ("kv", "head") if body_of(self._program.step(steps[0])) else ("head",):
            sites = experiment.model.sites_of(kind)
            if sites and is_testable(data := experiment.data(self._whole(steps, context, sites))):
                effects = experiment.runner.attributions(data, sites)
                ranked = sorted((x for x in sites if effects[x] > 0), key=lambda x: -effects[x])
                sets = dict.fromkeys(site_set(ranked[:size]) for size in _LEADERS if ranked)
                yield from (self._whole(steps, context, x) for x in sets)

    def _whole_or_part(self, sites: Sites, steps: Steps, context: Context) -> Options:
        yield (whole := self._whole(steps, context, sites))
        if self._is_shared(whole):
            yield self._part(steps, context, sites)

    def _whole(self, steps: Steps, context: Context, sites: Sites) -> Variable:
        return Variable(steps, Location(sites, context))

    def _part(self, steps: Steps, context: Context, sites: Sites) -> Variable:
        encoder = self._experiment.encoder(self._whole(steps, context, sites))
        subspace = encoder.subspace(unrelated(self._program, steps))
        return Variable(steps, Location(sites, context, subspace))

    def _is_shared(self, variable: Variable) -> bool:
        """Whether the sites may hold the steps beside other things."""
        is_table = any(len(self._program.step(x).indices) > 1 for x in variable.steps)
        is_read = variable.location.sites[0].is_read
        return not is_table and not is_read and self._unread(variable) < _UNREAD

    def _unread(self, variable: Variable) -> float:
        design = self._experiment.design(variable.steps)
        constant = design.known()[:, :1]
        return self._experiment.encoder(variable).unread(constant)

    def _inputs(self, steps: Steps) -> list[Variable]:
        earlier = structure.before(self._program, steps)
        return [x for x, passes in self._placed.items() if passes and earlier & {*x.steps}]

    @cached_property
    def _active(self) -> Sites:
        return active_sites(self._experiment)
