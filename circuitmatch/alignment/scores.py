"""Comparing a patched model with the program's counterfactual."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from circuitmatch.alignment.counterfactuals import Counterfactual, Pairs
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.outcomes import Gauge, Outcome
from circuitmatch.alignment.records import Score
from circuitmatch.alignment.settings import PASSES
from circuitmatch.alignment.statistics import Mask, interval
from circuitmatch.crasp import Borrowed
from circuitmatch.models import Model
from circuitmatch.patching.interchange import Bases, Logits, Patcher
from circuitmatch.sites import Site, Sites


class Bench:
    """One model on one set of pairs. Each patched pass is made once and serves every step."""

    def __init__(self, model: Model, pairs: Pairs, steps: Sequence[Steps], seed: int) -> None:
        self.pairs, self._seed = pairs, seed
        self.patcher = Patcher(
            model, pairs.base.batch, pairs.source.batch, pairs.paired, pairs.cells
        )
        self.gauge = Gauge(pairs, self.patcher.interchange(()))
        for x in steps:
            self.gauge.watch(x)
        self.bases: Bases | None = None
        self._outcomes: dict[tuple[Bases | None, Sites], Outcome] = {}

    def narrowed(self, bases: Bases) -> "Bench":
        """The same bench, swapping only these directions of each site."""
        other = copy.copy(self)
        other.bases = bases
        return other

    def prepare(self, sets: Iterable[Sites], tick: Callable[[], object] = lambda: None) -> None:
        """Make these passes together, and wait for the device only after the last."""
        new = [x for x in dict.fromkeys(sets) if (self.bases, x) not in self._outcomes]
        done = []

        def passes() -> Iterator[Logits]:
            for k, logits in self.patcher.interchanges(new, self.bases):
                done.append((self.bases, new[k]))
                yield logits
                tick()

        if new:
            outcomes = self.gauge.outcomes(passes())
            self._outcomes.update(zip(done, outcomes, strict=True))

    def outcome(self, sites: Sites) -> Outcome:
        self.prepare([sites])
        return self._outcomes[self.bases, sites]

    def strictly(self, steps: Steps, options: Iterable[Sites]) -> dict[Sites, float]:
        """`strict` for each option."""
        self.prepare(options := list(options))
        return {sites: self.strict(steps, sites) for sites in options}

    def best(self, steps: Steps, options: Iterable[Sites]) -> Sites:
        scores = self.strictly(steps, options)
        return max(scores, key=scores.__getitem__)

    def ranked(self, steps: Sequence[Steps], sites: Sites) -> dict[Steps, list[Site]]:
        """The sites by how far a gradient says that swapping each moves the logits the steps' way.

        That way leads off the source's own answer too, or heads that give the answer would lead.
        Sites with no gradient are left out, since their order would mean nothing.
        """
        pairs = self.pairs
        theirs = pairs.source.readout.predictions(pairs.source.trace, pairs.paired[pairs.cells])
        directions = {}
        for x in steps:
            new = pairs.counterfactual(x)
            change = 2 * new.predictions - pairs.predictions - theirs
            directions[x] = change.multiply(new.changed[:, None]).toarray()
        unlike = {x.tobytes(): x for x in directions.values()}
        slopes = dict(zip(unlike, self.patcher.slopes(sites, list(unlike.values())), strict=True))
        found = {}
        for x, way in directions.items():
            own = slopes[way.tobytes()]
            found[x] = [sites[k] for k in np.argsort(-own, kind="stable") if own[k]]
        return found

    def moves_answers(self, site: Site) -> bool:
        return bool((self.outcome((site,)).answers != self.outcome(()).answers).any())

    def passes(self, steps: Steps, sites: Sites) -> bool:
        return self.strict(steps, sites) >= PASSES

    def strict(self, steps: Steps, sites: Sites) -> float:
        """`Score.strict` alone, for searching."""
        new = self.pairs.counterfactual(steps)
        right = self.outcome(sites).answers == new.answers
        return self._least(right, new.changed, new.unchanged, new.distinct)

    def piecemeal(self, steps: Steps, sites: Sites) -> float | None:
        """The score when a random half of the positions is swapped, if enough outputs change.

        A site that holds the steps for other positions than its own fails this.
        """
        pairs, key = self.pairs, (*steps, "in part")
        chosen = np.random.default_rng(self._seed).random(len(pairs.paired)) < 0.5
        borrowed = Borrowed(pairs.source.trace, np.where(chosen, pairs.paired, -1))
        pairs.define(key, pairs.base.trace.override(dict.fromkeys(steps, borrowed)), steps)
        if not pairs.enough(pairs.counterfactual(key).changed):
            return None
        logits = self.patcher.interchange_at(np.flatnonzero(chosen), sites, self.bases)
        return self.plain(key, *self.gauge.outcomes([logits]))

    def fewest_cases(self, steps: Steps) -> int:
        """In any of the kinds of position that `strict` covers."""
        new = self.pairs.counterfactual(steps)
        kinds = new.changed, *filter(self.pairs.enough, (new.unchanged, new.distinct))
        return max(min(int(x.sum()) for x in kinds), 1)

    def plain(self, steps: Steps, outcome: Outcome) -> float:
        """`Score.score` alone, for controls."""
        return self._against(self.pairs.counterfactual(steps), outcome)

    def score(self, steps: Steps, outcome: Outcome) -> Score:
        """The steps must change the program's output somewhere in the pairs."""
        pairs, new = self.pairs, self.pairs.counterfactual(steps)
        right, valid = outcome.answers == new.answers, new.changed | new.unchanged
        sides = [new.changed, *filter(pairs.enough, [new.unchanged])]
        alike = [cases & pairs.same_token for cases in (new.changed, new.unchanged, new.distinct)]

        def share(cases: Mask) -> float | None:
            return float(right[cases].mean()) if pairs.enough(cases) else None

        return Score(
            score=self.plain(steps, outcome),
            interval=interval(right, sides, pairs.sequence, pairs.pair, self._seed),
            changed=right[new.changed].mean(),
            unchanged=share(new.unchanged),
            distinct=share(new.distinct),
            same_token=self._least(right, *alike) if pairs.enough(alike[0]) else None,
            chance=self._against(pairs.chance(steps), outcome),
            specific=share(valid & (pairs.chance(steps).answers != new.answers)),
            recovered=outcome.recovered[steps],
            pairs=len(np.unique(pairs.pair[valid])),
            n_changed=new.changed.sum(),
            n_unchanged=new.unchanged.sum(),
            n_distinct=new.distinct.sum(),
            n_undefined=new.undefined.sum(),
            n_out_of_range=new.out_of_range.sum(),
        )

    def _against(self, new: Counterfactual, outcome: Outcome) -> float:
        return self._least(outcome.answers == new.answers, new.changed, new.unchanged)

    def _least(self, right: Mask, changed: Mask, *others: Mask) -> float:
        if not changed.any():
            return 0.0
        return float(min(right[x].mean() for x in (changed, *filter(self.pairs.enough, others))))
