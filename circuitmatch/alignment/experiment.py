"""Interventions on one split of the inputs. An experiment has no way to reach another split."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch

from circuitmatch.alignment.settings import AGREES, TIE, Settings, usual_pairs
from circuitmatch.alignment.validate.behaviour import model_answers
from circuitmatch.causal import Counterfactuals, InterventionRunner, Sampler, Variable, metric
from circuitmatch.causal.hypothesis import Context, Steps
from circuitmatch.causal.metric import Outcome
from circuitmatch.causal.runner import Activations, Trial
from circuitmatch.causal.sources import REACH
from circuitmatch.crasp.readout import Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model
from circuitmatch.probes.design import Design
from circuitmatch.probes.encoder import Encoder
from circuitmatch.report.records import ScoreRecord
from circuitmatch.sites import Sites, names

_IDLE = 1e-6
_ROWS = 2_000
_CLOSE = metric.PASSES - 4 * TIE
_MORE, _MORE_IF_LARGE = 4, 2
_FEWER, _FEWEST = 4, 12
_SURE = 1.5 * TIE
"""An IIA whose interval is this narrow needs no more bases."""


class Experiment:
    """Each data set is drawn once, and each patched pass is made once.

    `models` are the model and its control. `name` selects the random streams.
    """

    def __init__(
        self,
        models: tuple[Model, Model],
        sample: Sample,
        settings: Settings,
        name: str,
        is_whole: bool = False,
        pairs: int = 0,
    ) -> None:
        self.models, self.model = models, models[0]
        self.sample, self.program = sample, sample.program
        self.settings, self._name, self._is_whole = settings, name, is_whole
        self.pairs, self._usual = pairs or settings.pairs, usual_pairs(self.model.is_large)
        # With no cycle, its activations are freed as soon as it is done with.
        self._first = weak = proxy(self)
        rng = self.rng("bases")
        self.sampler = Sampler(sample, self.pairs, rng, lambda: weak._first._shifted, is_whole)
        self.offset_agreement: float | None = None
        """The share of answers that stay at later position ids, once that has been measured."""
        self._data: dict[tuple[Steps, Context], Counterfactuals] = {}
        self._outcomes: dict[tuple[Variable, bool], Outcome] = {}
        self._read: tuple[Activations, Activations] = WeakKeyDictionary(), WeakKeyDictionary()
        self._designs: dict[Steps, Design] = {}

    def resized(self, pairs: int, part: Sample | None = None) -> "Experiment":
        """A new experiment with this many bases, from the same inputs or from `part`."""
        sample, name = part or self.sample, f"{self._name} {pairs}"
        other = Experiment(self.models, sample, self.settings, name, self._is_whole, pairs)
        other._read = self._read
        if part is None:
            other._first, other._designs = self._first, self._designs
            other.sampler.ranges = self.sampler.ranges
        return other

    def usual(self, needs: Callable[["Experiment"], Iterable[Counterfactuals]]) -> "Experiment":
        """With at most the default number of bases, unless the data that it needs are too rare."""
        if self.pairs <= self._usual:
            return self
        other = self.resized(self._usual)
        return other if all(map(metric.is_testable, needs(other))) else self

    def rng(self, purpose: str) -> np.random.Generator:
        return self.settings.rng(f"{self._name} {purpose}")

    @cached_property
    def runner(self) -> InterventionRunner:
        return InterventionRunner(self.model, self.sampler.base, self._read[0])

    @cached_property
    def control(self) -> InterventionRunner:
        return InterventionRunner(self.models[1], self.sampler.base, self._read[1])

    @cached_property
    def answers(self) -> Answers:
        """The model's own, wherever the program has one in the sample."""
        return model_answers(self.model, self.sample)

    @cached_property
    def active(self) -> Sites:
        """The heads and MLPs whose output varies at all, beside the one that varies most."""
        sites, rows = self.model.sites_of("head", "mlp"), self.runner.tensor(self.sample.answered)
        read = zip(sites, self.runner.activations(self.sample, sites), strict=True)
        spreads = torch.stack(
            [self.model.to_residual(x, y[rows[:_ROWS]]).var(0).sum() for x, y in read]
        )
        return tuple(compress(sites, (spreads > _IDLE * spreads.max()).tolist()))

    def counterfactuals(self, steps: Steps, context: Context = ()) -> Counterfactuals:
        if (steps, context) not in self._data:
            # Seeded by number, so that renaming a step changes nothing.
            numbers = [k for k, name in enumerate(self.sample.trace.steps) if name in steps]
            rng = self.rng(f"{numbers} {context}")
            self._data[steps, context] = self.sampler.single(steps, context, rng)
        return self._data[steps, context]

    def data(self, variable: Variable) -> Counterfactuals:
        return self.counterfactuals(variable.overridden(self.program), variable.location.context)

    def outcomes(self, variables: Iterable[Variable], control: bool = False) -> list[Outcome]:
        variables = list(variables)
        new = [x for x in dict.fromkeys(variables) if (x, control) not in self._outcomes]
        trials = [(data := self.data(x), [(data.interchanges[0], x.location)]) for x in new]
        found = zip(new, self.swapped(trials, control), strict=True)
        self._outcomes |= {(x, control): y for x, y in found}
        return [self._outcomes[x, control] for x in variables]

    def swapped(self, trials: Sequence[Trial], control: bool = False) -> list[Outcome]:
        runner, is_held = self.control if control else self.runner, self.pairs <= self._most
        return runner.swapped(trials) if is_held else runner.streamed(trials, self._usual)

    def iias(self, variables: Iterable[Variable]) -> dict[Variable, float]:
        variables = list(variables)
        pairs = zip(variables, self.outcomes(variables), strict=True)
        return {x: metric.iia(self.data(x), outcome.answers) for x, outcome in pairs}

    def raced(self, variables: Iterable[Variable]) -> dict[Variable, float]:
        """Like `iias`, with those that clearly fail on a few bases left at that. For choosing."""
        first = {x: self.screen(x) for x in variables}
        few = [x for x in first if first[x] is not self]
        scores = self._smaller.iias(few) if few else {}
        scores = {x: y for x, y in scores.items() if self._smaller.interval(x)[1] < _CLOSE}
        scores |= self.iias(x for x in first if x not in scores)
        return {x: scores[x] for x in first}

    def screen(self, variable: Variable) -> "Experiment":
        """The fewest bases that can test it."""
        is_worth = self.pairs >= _FEWER * _FEWEST
        return (
            self._smaller if is_worth and metric.is_testable(self._smaller.data(variable)) else self
        )

    def refined(self, variables: Iterable[Variable]) -> dict[Variable, float]:
        """Like `raced`, with the close calls measured again on more bases of the same split."""
        scores = self.raced(variables)
        close = [x for x in scores if scores[x] >= _CLOSE and self.is_unsure(x)]
        return scores | (self.larger.iias(close) if close else {})

    def is_unsure(self, variable: Variable) -> bool:
        """Whether more bases could tell it from others that about pass."""
        is_exact = self.iias([variable])[variable] == 1
        if self.model.is_large or (is_exact and self.data(variable).changed.sum() >= 1 / TIE):
            return False
        low, high = self.interval(variable)
        return high - low > _SURE

    def interval(self, variable: Variable) -> metric.Interval:
        (outcome,) = self.outcomes([variable])
        return metric.iia_interval(self.data(variable), outcome.answers, self.settings.seed)

    def records(self, variables: Iterable[Variable]) -> list[ScoreRecord]:
        variables = list(variables)
        real, control = (self.outcomes(variables, x) for x in (False, True))
        return [
            ScoreRecord(
                **self.fields(self.data(x), x.steps, x.location.sites, *outcomes),
                context=list(x.location.context),
                in_subspace=x.location.subspace is not None,
            )
            for x, *outcomes in zip(variables, real, control, strict=True)
        ]

    def fields(
        self, data: Counterfactuals, steps: Steps, sites: Sites, real: Outcome, control: Outcome
    ) -> dict[str, Any]:
        """Those of a `ScoreRecord`."""
        is_shifted = any(x.source.batch.offsets.any() for x in data.interchanges)
        return dict(metric.score(data, real, self.settings.seed)) | {
            "steps": list(steps),
            "sites": names(sites),
            "control": metric.iia(data, control.answers),
            "pairing": "shifted" if is_shifted else "aligned",
        }

    def design(self, steps: Steps) -> Design:
        if steps not in self._designs:
            self._designs[steps] = Design(self.sample, steps, self.settings.seed)
        return self._designs[steps]

    def encoder(self, variable: Variable, control: bool = False) -> Encoder:
        """For the whole of the variable's sites, whatever its subspace."""
        runner, design = self.control if control else self.runner, self.design(variable.steps)
        rows = runner.tensor(design.cells)
        parts = [x[rows] for x in runner.activations(self.sample, variable.location.parts)]
        each = [torch.eye(x.shape[1], device=x.device) for x in parts]
        if any(x.is_read for x in variable.location.sites):
            written = torch.block_diag(*each)
        else:
            written = torch.cat([*map(runner.model.to_residual, variable.location.parts, each)])
        return Encoder(design, torch.cat(parts, 1), written, variable.location.context)

    @cached_property
    def larger(self) -> "Experiment":
        """For close calls."""
        more = (_MORE_IF_LARGE if self.model.is_large else _MORE) * self.pairs
        return self.resized(min(more, self._most)) if self.pairs < self._most else self

    @cached_property
    def _smaller(self) -> "Experiment":
        return self.resized(self.pairs // _FEWER)

    @property
    def _most(self) -> int:
        """The most bases whose activations are held at once."""
        return _MORE * self._usual

    @cached_property
    def _shifted(self) -> Sample | None:
        batch = self.sample.batch
        offsets = self.rng("offsets").integers(1, REACH + 1, len(batch))
        room = self.model.cfg.n_ctx - batch.lengths
        shifted = self.sample.of(batch.with_offsets(np.minimum(offsets, room)))
        self.offset_agreement = float(np.mean(model_answers(self.model, shifted) == self.answers))
        return shifted if self.offset_agreement >= AGREES else None
