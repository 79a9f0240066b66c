"""What the baselines measure on one half of the inputs: probes, and patched forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import circuitmatch as cm
from analyses.step_values import live_cells, values
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.relevance import needed
from circuitmatch.crasp.trace import Borrowed
from circuitmatch.data.batch import Cells
from circuitmatch.models.edits import Edit
from circuitmatch.models.runner import Runner
from circuitmatch.sites import Sites

Logits = Float[Tensor, "scored logit"]

RIDGE = 1e-5
"""Enough that a probe does not read the traces which noisy weights leave in idle heads."""


@dataclass(frozen=True)
class Counterfactual:
    """The program's output at the scored cells, with one step taken from the source."""

    predictions: Float[Tensor, "scored logit"]
    answers: Int[np.ndarray, "scored"]
    changed: Bool[np.ndarray, "scored"]
    unchanged: Bool[np.ndarray, "scored"]


@dataclass(frozen=True)
class Probe:
    weights: Float[Tensor, "d member"]
    bias: Float[Tensor, "member"]
    per_token: bool
    """Whether it reads the step divided by the number of tokens, as even attention leaves it."""
    fit: float

    @property
    def basis(self) -> Float[Tensor, "d rank"]:
        directions, sizes, _ = torch.linalg.svd(self.weights, full_matrices=False)
        return directions[:, sizes >= 1e-3 * sizes[0]].float()


class Pairs:
    """Each sequence is a base, and its source is the next sequence of the same length."""

    def __init__(self, model: cm.Model, program: cm.Program, batch: cm.Batch) -> None:
        self._program, self._batch, self._trace = program, batch, program.run(batch)
        self.readout = Readout.of(program, model.n_logits)
        at = self.readout.scored(self._trace)
        self._scored, self._runner = np.flatnonzero(at), Runner(model, batch, at, resume=True)
        self._needed = needed(self._trace, self.readout, self._scored)
        sources = np.arange(len(batch))
        for length in np.unique(batch.lengths):
            sources[batch.lengths == length] = np.roll(sources[batch.lengths == length], -1)
        self._source = batch.cells(sources)
        run = model.run(batch, read=model.sites_of("head", "mlp"))
        self._activations, self._clean = run.activations, run.logits[self._scored]
        self._before = self.readout.predictions(self._trace, self._scored)
        self.counterfactual, self.probe = cache(self._counterfactual), cache(self._probe)
        self._target = cache(self._values)

    def patched(self, sets: Sequence[Sites]) -> dict[Sites, Logits]:
        rows = torch.from_numpy(self._source)
        patches = [{x: Edit(self._activations[x], rows) for x in sites} for sites in sets]
        return {sets[k]: logits for k, logits in self._runner.each(patches)}

    def in_subspace(self, sites: Sites, basis: Float[Tensor, "d rank"]) -> Logits:
        """The sites are of one layer, and the basis spans their activations laid side by side."""
        base = self._joined(sites)
        new = base + (base[self._source] - base) @ basis @ basis.T
        parts, rows = zip(sites, new.chunk(len(sites), 1), strict=True), torch.arange(len(base))
        return self._runner.run(edits={site: Edit(x, rows) for site, x in parts}).logits

    def moves(self, logits: Logits) -> bool:
        """Whether a patch moves some logit by more than noisy weights would."""
        return bool((logits - self._clean).abs().max() > 1)

    def iia(self, step: str, logits: Logits) -> float:
        """The lower of the accuracies where the program's output changes and where it does not."""
        new, found = self.counterfactual(step), logits.numpy()
        if self.readout.mode == "set":
            right = ((found > 0) == new.predictions.numpy()).all(1)
        else:
            right = found.argmax(1) == new.answers
        return float(min(right[x].mean() for x in (new.changed, new.unchanged) if x.any()))

    def recovered(self, step: str, logits: Logits) -> float:
        """Where the output should change: 0 if the logit difference stays, and 1 if it reverses."""
        new = self.counterfactual(step)
        towards = (new.predictions.numpy() - self._before.toarray()) * new.changed[:, None]
        clean, patched = ((x.numpy() * towards).sum() for x in (self._clean, logits))
        return float(np.clip((patched - clean) / max(2 * abs(clean), 1e-9), 0, 1))

    def r_squared(self, step: str, sites: Sites, probe: Probe) -> float:
        cells, y = self._target(step, probe.per_token)
        return _r_squared(self._joined(sites)[cells].double() @ probe.weights + probe.bias, y)

    def _counterfactual(self, step: str) -> Counterfactual:
        trace = self._trace.override({step: Borrowed(self._trace, self._source)})
        predictions = self.readout.predictions(trace, self._scored)
        new, old = map(self.readout.answers, (predictions, self._before))
        defined, dense = np.minimum(new, old) >= 0, torch.from_numpy(predictions.toarray()).float()
        return Counterfactual(dense, new, defined & (new != old), defined & (new == old))

    def _probe(self, step: str, sites: Sites) -> Probe:
        """A ridge regression. For a count it is the better of those with and without division."""
        x = self._joined(sites)[self._target(step, False)[0]].double()
        mean = x.mean(0)
        x, probes = x - mean, []
        covariance = x.T @ x / len(x) + RIDGE * torch.eye(len(mean))
        for per_token in [False] if self._program.step(step).is_boolean else [False, True]:
            y = self._target(step, per_token)[1]
            weights = torch.linalg.solve(covariance, x.T @ y / len(x))
            fit = _r_squared(x @ weights + y.mean(0), y)
            probes.append(Probe(weights, y.mean(0) - mean @ weights, per_token, fit))
        return max(probes, key=lambda probe: probe.fit)

    def _values(self, step: str, per_token: bool) -> tuple[Cells, Float[Tensor, "cell member"]]:
        """Where the output needs the step, or if it is constant there, at the same tokens."""
        own, cells = self._program.step(step), np.unique(self._needed[step].cells)
        table = values(self._trace, own, cells)
        if (table == table[:1]).all():
            live, tokens = live_cells(self._program, self._trace), self._batch.symbols
            cells = live[np.isin(tokens[live], tokens[cells])] if len(cells) else live
            table = values(self._trace, own, cells)
        so_far = self._batch.place[cells, None] + 1
        return cells, torch.from_numpy(table / so_far if per_token else table)

    def _joined(self, sites: Sites) -> Float[Tensor, "cell d"]:
        return torch.cat([self._activations[x] for x in sites], 1)


def _r_squared(found: Float[Tensor, "cell member"], y: Float[Tensor, "cell member"]) -> float:
    spread = (y - y.mean(0)).square().sum().clamp(min=1e-12)
    return max(float(1 - (found - y).square().sum() / spread), 0.0)
