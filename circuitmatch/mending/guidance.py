"""A loss that holds each step where the analysis found it, while the model is fine-tuned.

A linear probe of the step is fitted to its location in the model as it is, at the training
lengths. It is then frozen, and must go on reading the step, whatever the position ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.diagnosis.repair import held, read_outside
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.hypothesis import Location, Variable
from circuitmatch.experiment.linear import least_squares
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.views import Matrix, per_position
from circuitmatch.models import Model
from circuitmatch.models.devices import exact
from circuitmatch.models.frames import Frame, FrameFlow
from circuitmatch.sites import Site

_WEIGHT = 1.0
_READ = 0.5
"""A step guides training only if its probe explains this share of it."""
_WRITTEN = ("head", "mlp")


class Watching(FrameFlow):
    """A pass that keeps what the heads and the MLPs write."""

    def __init__(self, frame: Frame, layers: int) -> None:
        super().__init__(frame, layers)
        self._written: dict[tuple[str, int], Tensor] = {}

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        if kind in _WRITTEN:
            self._written[kind, layer] = x
        return x

    def at(self, site: Site) -> Float[Tensor, "cell d"]:
        x = self._written[site.kind, site.layer]
        return x[:, site.head] if site.owner else x


@dataclass(frozen=True)
class FrozenProbe:
    location: Location
    design: Design
    encoding: str
    weights: Float[Tensor, "d+1 column"]
    variance: float

    def values(self, sample: Sample, cells: Cells) -> Matrix:
        values = self.design.values_in(sample.trace, self.design.steps, cells)
        return values if self.encoding == "raw" else per_position(values, sample.batch, cells)


def probes(
    model: Model, sample: Sample, variables: Sequence[Variable], seed: int
) -> list[FrozenProbe]:
    found = []
    for variable in variables:
        steps, location = read_outside(sample, variable), variable.location
        is_table = any(len(sample.program.step(x).indices) > 1 for x in steps)
        if is_table or any(x.kind not in _WRITTEN for x in location.sites):
            continue
        design, scorer = Design(sample, steps, seed), Scorer(model, sample)
        X = exact(held(location, {x: scorer.activations(x, design.cells) for x in location.sites}))
        X, fits = torch.cat([X, X.new_ones(len(X), 1)], 1), []
        for encoding in design.encodings:
            y = torch.from_numpy(design.encoded(design.features(steps), encoding)).to(X)
            weights, variance = least_squares(X, y, 1e-4), float(y.var(0).sum())
            missed = float((X @ weights - y).square().sum(1).mean()) / max(variance, 1e-12)
            weights = weights.float().to(model.device)
            fits.append((missed, FrozenProbe(location, design, encoding, weights, variance)))
        missed, best = min(fits, key=lambda x: x[0])
        if best.variance > 0 and missed <= 1 - _READ:
            found.append(best)
    return found


class Guidance:
    """The probes' targets on the inputs of one lesson."""

    def __init__(self, probes: Sequence[FrozenProbe], sample: Sample) -> None:
        every = np.arange(len(sample.batch.symbols))
        self._probes = probes
        self._targets = [(x.values(sample, every), sample.needs(x.design.steps)) for x in probes]

    def loss(self, flow: Watching) -> Float[Tensor, ""] | float:
        """Return the mean share that the probes miss. The pass must want every cell that it has."""
        cells, total = flow.frame.every.flat, []
        for probe, (values, is_needed) in zip(self._probes, self._targets, strict=True):
            x = held(probe.location, {site: flow.at(site) for site in probe.location.sites})
            wanted, counts = (torch.from_numpy(y[cells]).to(x) for y in (values, is_needed))
            errors = (x @ probe.weights[:-1] + probe.weights[-1] - wanted).square().sum(1)
            total.append(errors @ counts / counts.sum().clamp(min=1) / probe.variance)
        return _WEIGHT * torch.stack(total).mean() if total else 0.0
