"""Interchange experiments for one way of pairing inputs: pairs, sweeps, and their controls."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from circuitmatch.alignment import hypotheses
from circuitmatch.alignment.behaviour import offset_agreement
from circuitmatch.alignment.counterfactuals import Pairs
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.inputs import Inputs
from circuitmatch.alignment.outcomes import Outcome
from circuitmatch.alignment.pairs import CANDIDATES_PER_PAIR, Pairing, candidates, choose
from circuitmatch.alignment.records import ScoreRecord
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.settings import AGREES, Settings
from circuitmatch.models import Model
from circuitmatch.patching.interchange import Bases
from circuitmatch.probes.sample import Sample
from circuitmatch.progress import Progress, track
from circuitmatch.sites import READS, Site, Sites, names, site_set

_HEADS_READ = 8
_HEADS_SHOWN = 4
_IDLE = 1e-3
"""A head with less than this share of the largest effect has no inputs worth patching."""


class Trial:
    """The model and its shuffled control on the same pairs."""

    def __init__(
        self,
        models: tuple[Model, Model],
        pairs: Pairs,
        steps: Sequence[Steps],
        pairing: Pairing,
        seed: int,
    ) -> None:
        self.pairs, self._pairing = pairs, pairing
        self.real, self.control = (Bench(model, pairs, steps, seed) for model in models)

    def narrowed(self, real: Bases, control: Bases) -> "Trial":
        other = copy.copy(self)
        other.real, other.control = self.real.narrowed(real), self.control.narrowed(control)
        return other

    def record(self, steps: Steps, sites: Sites) -> ScoreRecord:
        return ScoreRecord(
            **self.fields(steps, sites, self.real.outcome(sites), self.control.outcome(sites))
        )

    def fields(self, steps: Steps, sites: Sites, real: Outcome, control: Outcome) -> dict[str, Any]:
        return dict(self.real.score(steps, real)) | {
            "steps": list(steps),
            "sites": names(sites),
            "control": self.control.plain(steps, control),
            "pairing": "shifted" if self._pairing.shifted else "aligned",
        }


class Experiment:
    """`steps` are those that these pairs are to test. `testable` adds their groups, and keeps
    what changes the output often enough in both splits."""

    def __init__(
        self,
        models: tuple[Model, Model],
        inputs: Inputs,
        pairing: Pairing,
        steps: Sequence[str],
        settings: Settings,
    ) -> None:
        self.models, self.pairing, self.settings = models, pairing, settings
        rng = settings.rng(f"pairs {pairing.shifted}")
        singles: list[Steps] = [(name,) for name in steps]
        sizes = {inputs.select: settings.pairs // 2, inputs.report: settings.pairs}
        self.drawn = [
            candidates(pool, pairing, CANDIDATES_PER_PAIR * size, singles, rng)
            for pool, size in sizes.items()
        ]
        self.steps = [name for name in steps if self._varies(name)]
        program, readout = inputs.select.program, inputs.select.readout
        every = [(name,) for name in self.steps] + hypotheses.groups(program, readout, self.steps)
        self.chosen = [
            choose(pairs, every, size, rng)
            for pairs, size in zip(self.drawn, sizes.values(), strict=True)
        ]
        self.testable = [
            x for x in every if all(p.enough(p.counterfactual(x).changed) for p in self.chosen)
        ]
        self.swept: Sites = ()
        self.ranked: dict[Steps, list[Site]] = {}
        """In a large model: heads, and their keys and values, by the effect a gradient predicts."""
        self.samples = inputs.select, inputs.report
        """What encoders and ablations are fitted and scored on. They get offsets if pairs do."""
        if pairing.n_ctx:
            self.samples = self.drawn[0].base, self.drawn[1].base

    @cached_property
    def select(self) -> Bench:
        return Bench(self.models[0], self.chosen[0], self.testable, self.settings.seed)

    @cached_property
    def report(self) -> Trial:
        return Trial(self.models, self.chosen[1], self.testable, self.pairing, self.settings.seed)

    def sweep(self, progress: Progress) -> None:
        """Patch every head and MLP, and then what the heads with the largest effect read."""
        if not self.testable:
            return
        model, label = self.models[0], " (shifted)" if self.pairing.shifted else ""
        # Aligned pairs have the same position embeddings, as do shifted ones under offsets.
        moves_positions = self.pairing.shifted and not self.pairing.n_ctx
        written = model.sites_of("embed", "head", "mlp", *["pos"] * moves_positions)
        benches = [self.select, self.report.real, self.report.control]

        def run(sites: Sites, stage: str) -> None:
            ticks = track(range(len(sites) * len(benches)), stage + label, progress)
            next(ticks, None)
            for bench in benches:
                bench.prepare([(site,) for site in sites], lambda: next(ticks, None))

        if model.is_large:
            progress("Ranking heads by gradient" + label, 0, 1)
            self.ranked = self.select.ranked(self.testable, model.sites_of("head", "kv"))
            progress("Ranking heads by gradient" + label, 1, 1)
            leading = ([x for x in order if x.kind == "head"] for order in self.ranked.values())
            self.swept = site_set(x for heads in leading for x in heads[:_HEADS_SHOWN])
            benches = benches[1:]
            run(self.swept, "Patching the leading heads")
            return
        run(written, "Patching heads and MLPs")
        effect = {head: self.select.outcome((head,)).effect for head in model.sites_of("head")}
        heads = sorted(effect, key=lambda head: -effect[head])[:_HEADS_READ]
        heads = [x for x in heads if effect[x] >= _IDLE * effect[heads[0]]]
        read = tuple(site for site in model.sites_of(*READS) if site.owner in heads)
        run(read, "Patching queries, keys, values")
        self.swept = site_set((*written, *read))

    def table(self, also: Sequence[Sites]) -> list[ScoreRecord]:
        """All that is testable, at every swept site, each layer's heads together, and `also`."""
        heads = [site for site in self.swept if site.kind == "head" and not self.ranked]
        layers = [site_set(h for h in heads if h.layer == n) for n in {h.layer for h in heads}]
        sets = dict.fromkeys([*((site,) for site in self.swept), *sorted(layers), *also])
        for bench in (self.report.real, self.report.control) if self.testable else ():
            bench.prepare(sets)
        return [self.report.record(steps, sites) for steps in self.testable for sites in sets]

    def on(self, pool: Sample, steps: Sequence[Steps], size: int) -> Trial | None:
        """A trial of some steps on other inputs, unless they give no pairs."""
        rng = self.settings.rng("other pairs")
        drawn = candidates(pool, self.pairing, CANDIDATES_PER_PAIR * size, steps, rng)
        pairs = choose(drawn, steps, size, rng)
        return Trial(self.models, pairs, steps, self.pairing, self.settings.seed) if pairs else None

    def decides_answer(self, steps: Steps) -> bool:
        """Whether swapping the steps just gives the source's answer, as far as these pairs show."""
        return not all(p.enough(p.counterfactual(steps).distinct) for p in self.chosen)

    def affects_output(self, steps: Steps) -> bool:
        return any(
            (p.counterfactual(steps).answers != p.base.answers[p.cells]).any() for p in self.drawn
        )

    def same_effect(self, one: Steps, other: Steps) -> bool:
        """Whether the two counterfactuals are equal on every pair drawn, where both are defined."""
        for pairs in self.drawn:
            a, b = pairs.counterfactual(one), pairs.counterfactual(other)
            both = (a.changed | a.unchanged) & (b.changed | b.unchanged)
            if not (both & a.changed).any() or (a.answers != b.answers)[both].any():
                return False
        return True

    def _varies(self, name: str) -> bool:
        return self.affects_output((name,)) or any(p.differ_in(name) for p in self.drawn)


def plan(
    models: tuple[Model, Model], inputs: Inputs, settings: Settings
) -> tuple[list[Experiment], float | None]:
    """Aligned pairs for all that they can test, and shifted ones for the rest.

    Also returns the model's tolerance of position offsets, if it had to be measured.
    """
    sample = inputs.select
    live = hypotheses.reaching_output(sample.program, sample.readout)
    aligned = Experiment(models, inputs, Pairing(), live, settings)
    # Few inputs of equal length can leave aligned pairs with nothing to score.
    tested = aligned.steps if aligned.testable else []
    rest = [name for name in live if name not in tested and not is_constant(sample, name)]
    if not rest:
        return [aligned], None
    tolerance = offset_agreement(models[0], sample, settings.rng("offsets"))
    pairing = Pairing(shifted=True, n_ctx=models[0].cfg.n_ctx if tolerance >= AGREES else None)
    return [aligned, Experiment(models, inputs, pairing, rest, settings)], tolerance


def is_constant(sample: Sample, name: str) -> bool:
    """Whether a plain step has one value wherever it is needed."""
    step = sample.program.step(name)
    return not step.indices and len(np.unique(sample.trace.at(name, sample.points(name).cells))) < 2
