"""Coordinates of a site in which a direction is as long as its effect on the output.

A site carries things that nothing after it reads. A projection that reads such a thing, and writes
it where it is read, makes the model follow a step that it does not use (Makelov et al., arXiv
2311.17030). In these coordinates it is a faint trace, which a projection cannot amplify.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.experiment.criteria import LEAST_EFFECT
from circuitmatch.experiment.hypothesis import Axes
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models.devices import solved
from circuitmatch.models.edits import Edit
from circuitmatch.sites import Site, Sites

Matrix = Float[Tensor, "d d"]


@dataclass(frozen=True)
class EffectScale:
    """An activation `x` has the coordinates `x @ stretch`. Both matrices are symmetric."""

    stretch: Matrix
    shrink: Matrix
    """The inverse of `stretch`."""

    @classmethod
    def of(cls, gram: Matrix) -> "EffectScale":
        """Return the scale for the sum of the outer products of a site's gradients."""
        squares, axes = solved(torch.linalg.eigh, gram)
        effects = (squares.clamp(min=0) / squares.max().clamp(min=1e-30) + LEAST_EFFECT**2).sqrt()
        return cls((axes * effects) @ axes.T, (axes / effects) @ axes.T)

    def on_activations(self, projection: Matrix) -> Matrix:
        return self.stretch @ projection @ self.shrink

    def to_coordinates(self, axes: Axes) -> Axes:
        return _upright(self.shrink @ axes.read, self.stretch @ axes.write)

    def to_activations(self, axes: Axes) -> Axes:
        return _upright(self.stretch @ axes.read, self.shrink @ axes.write)


@torch.enable_grad()
def scales(
    scorers: Iterable[Scorer], parts: Sites, rng: np.random.Generator
) -> Mapping[Site, EffectScale]:
    """Return each part's scale, from the gradients of random contrasts of the scored logits."""
    grams: dict[Site, Matrix] = {}
    for scorer in scorers:
        model, cells = scorer.model, scorer.tensor(np.arange(len(scorer.sample.answers)))
        nudges = {}
        for layer in dict.fromkeys(part.whole_layer for part in parts):
            width = sum(map(model.width, model.side_by_side(layer)))
            nudges[layer] = torch.zeros(len(cells), width, device=model.device, requires_grad=True)
        edits = {x: Edit(nudge, cells, add=True) for x, nudge in nudges.items()}
        logits = scorer.passes.run(edits=edits).logits
        contrast = rng.standard_normal(logits.shape, np.float32)
        # Adding one number to all the logits of a softmax changes nothing.
        if logits.shape[1] > 1:
            contrast -= contrast.mean(1, keepdims=True)
        total = (logits * scorer.tensor(contrast)).sum()
        gradients = torch.autograd.grad(total, [*nudges.values()], materialize_grads=True)
        for layer, gradient in zip(nudges, gradients, strict=True):
            beside = model.side_by_side(layer)
            for part, own in zip(beside, gradient.nan_to_num().chunk(len(beside), 1), strict=True):
                grams[part] = own.T @ own + grams.get(part, 0)
    return {part: EffectScale.of(gram) for part, gram in grams.items() if part in parts}


def _upright(read: Float[Tensor, "d rank"], write: Float[Tensor, "d rank"]) -> Axes:
    """Return the same projection, with orthonormal directions to write along."""
    if write.shape[1] == len(write):
        return Axes(*2 * [torch.eye(len(write), device=write.device)])
    unit, mixing = solved(torch.linalg.qr, write)
    return Axes(read @ mixing.T, unit)
