"""The locations to try for a variable, the simplest first.

Options are made only when they are asked for, so a search that stops early pays for no others.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, tee

import numpy as np
import torch

from circuitmatch.alignment.completeness import effects_of, spare_sites
from circuitmatch.alignment.search.racing import Race, first_of_best
from circuitmatch.alignment.specificity import contests
from circuitmatch.alignment.variables import first_layer, unrelated
from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import body_of
from circuitmatch.experiment.criteria import (
    CLEAR_PASS,
    HOPELESS,
    MARGIN,
    NO_LOSS,
    PASSES,
    READABLE,
    TIE,
    WORTH_SEARCHING,
    WRITES_EXACTLY,
)
from circuitmatch.experiment.hypothesis import Context, Location, Steps, Subspace, Variable
from circuitmatch.experiment.iia import is_testable
from circuitmatch.experiment.sizes import MORE, SWEEPING, passes_allowed
from circuitmatch.sites import Site, Sites, site_set

Options = Iterator[Variable]
Finder = Callable[[Steps, Context], Options]

_LARGEST_SET = 8


class Candidates:
    """`placed` has the variables before, and whether each passed; it grows between calls.

    `varying` are the steps that play a part on these inputs.
    """

    def __init__(
        self, race: Race, placed: Mapping[Variable, bool], varying: Collection[str]
    ) -> None:
        self.race, self._placed, self._varying = race, placed, varying
        self._experiment, self._program = race.usual, race.usual.program
        self._passes: dict[Variable, bool] = {}
        # A subspace that is fitted once is one location, and so is patched once.
        self._subspaces: dict[Variable, Variable] = {}
        self._probes: dict[Variable, tuple[float, float]] = {}

    def passes(self, option: Variable) -> bool:
        """Return whether it is faithful and specific on the selection split."""
        if option not in self._passes:
            is_faithful = self.race.fine([option])[option] >= PASSES.level
            self._passes[option] = is_faithful and self.is_specific(option)
        return self._passes[option]

    def anywhere(self, steps: Steps, contexts: Sequence[Context]) -> Options:
        """Yield options at any site. Earlier layers come first, since later sites carry what
        earlier ones computed."""
        step, inputs = self._program.step(steps[0]), self.inputs(steps)
        if not self._can_sweep:
            return
        if any(x.location.directions for x in inputs) and not step.expr.has(s.Count):
            yield from self._in_late_mlps(steps, contexts[0], inputs)
        elif inputs and not step.expr.has(s.Count):
            yield from self._after_inputs(steps, contexts, inputs)
        else:
            yield from self._at_heads(steps, contexts, inputs)

    def at(self, steps: Steps, contexts: Sequence[Context], sites: Sites, is_own: bool) -> Options:
        """Yield options at the sites that a user gave.

        Sites that compute a step may end in those that hold it. If the sites are not the steps'
        own, the steps are counts inside a larger one, and may be at any of its heads.
        """
        if not is_own:
            yield from self._at_heads(steps, contexts, self.inputs(steps), sites)
            return
        for depth in sorted({x.depth for x in sites}):
            held = tuple(x for x in sites if x.depth >= depth)
            upstream = tuple(x for x in sites if x.depth < depth)
            options = self._in_contexts(steps, contexts, partial(self._whole_or_part, held))
            yield from (replace(x, upstream=upstream) for x in options)

    def like(self, earlier: Variable) -> Options:
        """Yield a neighbouring checkpoint's sites, with any probe's subspace fitted again."""
        location = earlier.location
        if not self._experiment.can_test(earlier):
            yield earlier.in_whole_sites()
        elif location.subspace:
            yield from self._parts(location.sites, earlier.steps, location.context)
        else:
            yield self._trimmed(earlier) if self.passes(earlier) else earlier

    @property
    def _can_sweep(self) -> bool:
        experiment = self._experiment
        allowed = MORE * passes_allowed(SWEEPING, experiment.model, experiment.sampler.base)
        return len(experiment.model.sites_of("head")) <= allowed

    def _in_late_mlps(self, steps: Steps, context: Context, inputs: list[Variable]) -> Options:
        """Yield the MLPs that have all of the inputs to read. No set of whole heads held those."""
        ready = max(x.location.depth for x in inputs)
        mlps = (x for x in self._experiment.split.active if x.kind == "mlp" and x.depth >= ready)
        options = (Variable(steps, Location((x,), context)) for x in mlps)
        yield from filter(self._experiment.can_test, options)

    def whole_of(self, learned: Variable) -> Options:
        """Yield the whole of a learned location's heads, if no sweep has tried sets of them."""
        heads = tuple(x for x in learned.location.sites if x.owner)
        whole = Variable(learned.steps, Location(heads))
        if heads and not self._can_sweep and self._experiment.can_test(whole):
            yield self._trimmed(whole)

    def is_specific(self, option: Variable) -> bool:
        # A rival may show only in a few errors, so those are looked at on more bases.
        own = self._experiment.larger if self.race.is_unsettled(option) else self._experiment
        results = ((x.outcome, x.must_win) for x in contests(own, option))
        return not any(x == "lost" or (must_win and x != "won") for x, must_win in results)

    def _at_heads(
        self, steps: Steps, contexts: Sequence[Context], inputs: list[Variable], among: Sites = ()
    ) -> Options:
        """Yield heads, since only attention can count. An MLP can also test the position."""
        step, model = self._program.step(steps[0]), self._experiment.model
        layers = self._layers(step, inputs)
        usable = [x for x in among or self._experiment.split.active if x.layer in layers]
        heads = [tuple(x for x in usable if x.depth == Site("head", n).depth) for n in layers]
        tries, passed = partial(self._in_contexts, steps), list[Variable]()
        for layer, layer_heads in zip(layers, heads, strict=True):
            stages = [tries(contexts, partial(self._sets, layer_heads))]
            if Site("mlp", layer) in usable and not step.expr.has(s.Count):
                stages.append(tries(contexts, partial(self._sets, (Site("mlp", layer),))))
            if len(step.indices) > 1:
                whole = tries([()], partial(self._sets, layer_heads))
                stages = [whole, self._looked_up(steps, layer_heads), *stages]
            options, tried = tee(chain(*stages))
            yield from options
            if passed := [*filter(self.passes, tried)]:
                break
        # With enough layers swapped, anything passes: they only replace a narrow pass.
        if sum(map(bool, heads)) > 1 and not self._is_clear(passed):
            yield from tries(contexts, partial(self._sets, sum(heads, ()), subspaces=False))
        if len(step.indices) == 1 and not passed:
            for layer_heads in heads:
                yield from self._looked_up(steps, layer_heads)
        if step.expr.has(s.Periodic) and not (inputs or among or passed):
            yield from tries(contexts[:2], partial(self._sets, model.sites_of("pos")))

    def _layers(self, step: s.Step, inputs: list[Variable]) -> range:
        """Return the layers whose heads could hold a step."""
        counts = [x for x in inputs if self._program.step(x.steps[0]).expr.has(s.Count)]
        first = max((x.location.ready_layer for x in counts), default=0)
        if step.expr.has(s.Count):
            after_inputs = first + 1 if counts else 0
            first = max(
                after_inputs, first_layer(self._experiment.sample, step.name, self._varying)
            )
        end = self._experiment.model.cfg.n_layers
        # What is counted must be there before the last attention reads it.
        if step.name in structure.counted(self._program, self._experiment.sample.readout):
            end -= 1
        return range(first, end)

    def _after_inputs(
        self, steps: Steps, contexts: Sequence[Context], inputs: list[Variable]
    ) -> Options:
        """Yield an MLP that writes the step, then its inputs' sites, other MLPs, and heads."""
        earlier = {name for x in inputs for name in self._program.ancestors[x.steps[0]]}
        held = [(x.steps[0], site.owner or site) for x in inputs for site in x.location.sites]
        every = site_set(site for _, site in held)
        near = site_set(site for name, site in held if name not in earlier)
        active, tries = self._experiment.split.active, partial(self._in_contexts, steps, contexts)
        mlps = [(x,) for x in active if x.kind == "mlp" and x.depth >= near[-1].depth]
        missed, explained = {}, {}
        for sites in (near, *mlps):
            missed[sites], explained[sites] = self._probed(Variable(steps, Location(sites)))
        exact = [x for x in mlps if missed[x] <= max(WRITES_EXACTLY, min(missed.values()))]
        # A sum is as readable from its terms, so an MLP must be seen to hand it on as a number.
        if not self._program.step(steps[-1]).is_boolean:
            parts = {x: tries(partial(self._parts, x)) for x in exact}
            exact = [x for x in exact if explained[x] == 1 or any(map(self.passes, parts[x]))]
            exact.sort(key=lambda x: -explained[x])
        # Swapping its ingredients moves a step too, so an MLP that holds none says more.
        exact.sort(key=lambda x: x[0] in every)
        for sites in dict.fromkeys([*exact, near, every, *mlps]):
            options, tried = tee(tries(partial(self._whole_or_part, sites)))
            yield from options
            # The ingredients' sites nearly always pass, so they only replace a narrow pass.
            if sites in exact and self._is_clear(filter(self.passes, tried)):
                return
        yield from self._at_heads(steps, contexts, inputs)

    def _is_clear(self, passed: Iterable[Variable]) -> bool:
        return any(x >= CLEAR_PASS for x in self.race.fine(passed).values())

    def _in_contexts(self, steps: Steps, contexts: Sequence[Context], find: Finder) -> Options:
        """Seek sites in the smallest context and in the largest, and try the best in the others."""
        race, bests = self.race, []
        testable = (x for x in contexts if is_testable(self._experiment.counterfactuals(steps, x)))
        usable: list[Context] = []
        # The larger contexts are drawn only once the options in the smallest have all failed.
        for more in (islice(testable, 1), testable):
            added = list(more)
            usable += added
            options = []
            for option in find(steps, added[-1]) if added else ():
                options.append(option)
                if not added[-1]:
                    yield option
            if options:
                bests.append(first_of_best(race.fine(options)))
        for best in reversed(bests):
            others = usable if race.rough([best])[best] >= MARGIN else [best.location.context]
            for context in filter(None, others):
                moved = best.given(context).in_whole_sites()
                if context == best.location.context:
                    yield best
                else:
                    yield self._in_subspace(moved) if best.location.subspace else moved
        # Given the token, a head that corrects for the current one adds no IIA, yet is a part.
        for best in bests[-1:]:
            if not best.location.subspace and race.rough([best])[best] >= PASSES.level:
                yield self._widened(best)

    def _widened(self, variable: Variable) -> Variable:
        """Return it with each head of its layer that adds to it and does no harm."""
        sites, active = variable.location.sites, self._experiment.split.active
        beside = (x for x in active if x.depth == sites[-1].depth and x not in sites)
        wider = {x: variable.at(site_set([*sites, x])) for x in beside}
        scores, added = self.race.rough([variable, *wider.values()]), []
        for site, option in wider.items():
            effects = effects_of(self._experiment, option, site)
            is_harmless = scores[option] >= scores[variable] - NO_LOSS
            if is_harmless and any(abs(x.value) > limit for x, limit in effects):
                added.append(site)
        return variable.at(site_set([*sites, *added]))

    def _sets(
        self, sites: Sites, steps: Steps, context: Context, subspaces: bool = True
    ) -> Options:
        """Yield the best single site and the best set of them, whole and then in a subspace."""
        if not sites:
            return
        race, every = self.race, Variable(steps, Location(sites, context))
        singles = [every.at((x,)) for x in sites]
        few = race.smallest_for(singles[0])
        outcomes = dict(zip(sites, few.outcomes(singles), strict=True))
        yield sorted(singles, key=race.rough(singles).__getitem__)[-1]
        strongest = sorted(sites, key=lambda x: -abs(outcomes[x].effects.sum()))
        most = site_set(strongest[:_LARGEST_SET])
        data, tried = few.data(every), [*outcomes.values(), *few.outcomes([every.at(most)])]
        moved = max(np.mean((x.answers == data.answers)[data.changed]) for x in tried)
        # One site's subspace is cheap to try, and may work where the rest of the site masks it.
        if len(sites) > 1 and moved < WORTH_SEARCHING:
            return
        yield (best := self._smallest(every.at, most))
        # If whole sites nearly do, the other heads are not needed for a subspace either.
        if race.rough([best])[best] >= PASSES.level:
            most = best.location.sites
        # A subspace could read a head that nothing uses, and write what it read into another.
        changed = {x: np.mean(outcomes[x].answers != few.scorer().answers) for x in most}
        most = tuple(x for x in most if changed[x] >= TIE * max(changed.values()))
        if subspaces and self._is_shared(every.at(most)):
            yield self._smallest(lambda some: self._in_subspace(every.at(some)), most)

    def _smallest(self, make: Callable[[Sites], Variable], sites: Sites) -> Variable:
        """Return the smallest good set, by dropping sites, since some heads only work together."""
        path = [make(sites)]
        while len(sites) > 1:
            scores = self.race.rough(make(tuple(x for x in sites if x != y)) for y in sites)
            fewer = max(scores, key=scores.__getitem__)
            # No site is in the way of the rest, so no smaller set will pass either.
            if scores[fewer] < min(HOPELESS, self.race.rough(path[-1:])[path[-1]] - TIE):
                break
            path.append(fewer)
            sites = fewer.location.sites
        scores = self.race.fine(reversed(path))
        best = first_of_best(scores)
        if best.location.subspace or scores[best] < PASSES.level:
            return best
        # A few sites can move the steps, and yet hold only what follows from them.
        faithful = dict.fromkeys([best, *(x for x in scores if scores[x] >= PASSES.level)])
        return next(filter(self.passes, map(self._trimmed, faithful)), best)

    def _trimmed(self, variable: Variable) -> Variable:
        """Return it without the sites that the test of minimality would call spare."""
        spare = spare_sites(self._experiment, variable)
        rest = tuple(x for x in variable.location.sites if x not in spare)
        return variable.at(rest) if rest else variable

    def _looked_up(self, steps: Steps, heads: Sites) -> Options:
        """Yield the keys and values of these heads, for a table."""
        stored = tuple(x for x in self._experiment.model.sites_of("kv") if x.owner in heads)
        body = body_of(self._program.step(steps[0]))
        if body and stored and is_testable(self._experiment.counterfactuals((body,))):
            yield from self._sets(stored, steps, (), subspaces=False)

    def _whole_or_part(self, sites: Sites, steps: Steps, context: Context) -> Options:
        yield (whole := Variable(steps, Location(sites, context)))
        if self._is_shared(whole):
            yield from self._parts(sites, steps, context)

    def _parts(self, sites: Sites, steps: Steps, context: Context) -> Options:
        yield (part := self._in_subspace(Variable(steps, Location(sites, context))))
        # The sites may hold things that the program does not name, which bias the encoder.
        if isinstance(fitted := part.location.subspace, Subspace):
            upright = replace(fitted, write=torch.linalg.pinv(fitted.read))
            yield Variable(steps, Location(sites, context, upright))

    def _in_subspace(self, whole: Variable) -> Variable:
        if whole not in self._subspaces:
            others = unrelated(self._program, whole.steps)
            subspace = self._experiment.encoder(whole).subspace(others)
            self._subspaces[whole] = replace(
                whole, location=replace(whole.location, subspace=subspace)
            )
        return self._subspaces[whole]

    def _is_shared(self, variable: Variable) -> bool:
        """Return whether the sites may hold the steps beside other things."""
        return not variable.location.sites[0].is_read and self._probed(variable)[0] < READABLE

    def _probed(self, variable: Variable) -> tuple[float, float]:
        """Return what a probe misses of the steps, and roughly what they explain of the sites."""
        if any(len(self._program.step(x).indices) > 1 for x in variable.steps):
            return 1, 0
        if variable not in self._probes:
            encoder = self._experiment.encoder(variable)
            constant = np.ones((len(encoder.design.cells), 1))
            missed = encoder.unread(constant).share.value
            self._probes[variable] = missed, round(encoder.explained(constant, "raw"), 1)
        return self._probes[variable]

    def inputs(self, steps: Steps) -> list[Variable]:
        earlier = structure.before(self._program, steps)
        return [x for x, passes in self._placed.items() if passes and earlier & {*x.steps}]
