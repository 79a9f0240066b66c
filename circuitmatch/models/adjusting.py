"""A transformer that treats positions or scores in another way, and shares all its weights."""

import copy
import math
from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.transformer import Attention, Transformer, positions
from circuitmatch.models.transformer.attention import FarKeys
from circuitmatch.models.transformer.positions import Rotation


@dataclass(frozen=True)
class Nearer:
    """A distance d over `near` becomes `near + ratio * (d - near)`, for rotations and biases.

    With `near` 0 this is position interpolation (Chen et al., arXiv 2306.15595).
    """

    near: int
    ratio: float

    def change(self, attention: Attention, n_ctx: int) -> None:
        places = torch.arange(n_ctx, dtype=torch.float64)
        far = self.near + self.ratio * (places - self.near)
        if attention.bias is not None:
            attention.bias = _at(attention.bias, torch.minimum(places, far))
        if not _rotates(attention):
            return
        queries = _turned(attention.query_steps, far)
        keys = _turned(attention.key_steps, self.ratio * places)
        if self.near:
            attention.far = FarKeys(self.near, queries, keys)
        else:
            attention.query_steps, attention.key_steps = nn.ModuleList(queries), nn.ModuleList(keys)

    def __str__(self) -> str:
        if not self.near:
            return f"multiply the positions in every rotation and bias by {self.ratio:.3g}"
        new = f"{self.near} + {self.ratio:.3g} * (d - {self.near})" if self.ratio else self.near
        return f"take each distance d over {self.near} to be {new} in every rotation and bias"


@dataclass(frozen=True)
class Sharper:
    """Past `trained` tokens, a query's scores grow with the logarithm of its number of keys
    (Chiang and Cholak, arXiv 2202.12172)."""

    trained: int
    power: int = 1

    def change(self, attention: Attention, n_ctx: int) -> None:
        keys = torch.arange(1, n_ctx + 1).to(attention.q.weight)
        factor = (keys.log() / math.log(max(self.trained, 2))).clamp(min=1)[:, None] ** self.power
        own = attention.by_place
        attention.by_place = factor if own is None else own * factor

    def __str__(self) -> str:
        power = f" ** {self.power}" if self.power > 1 else ""
        return (
            f"multiply each query that sees n tokens by max(1, log(n) / log({self.trained})){power}"
        )


@dataclass(frozen=True)
class SlidingWindow:
    size: int

    def change(self, attention: Attention, n_ctx: int) -> None:
        window = positions.window(self.size, n_ctx).to(attention.q.weight)
        attention.bias = window if attention.bias is None else attention.bias + window

    def __str__(self) -> str:
        return f"let each query see only the last {self.size} tokens"


Adjustment = Nearer | Sharper | SlidingWindow
"""Its `str` is the change to the user's code."""


def adjusted(
    transformer: Transformer, adjustment: Adjustment, layer: int | None = None
) -> Transformer:
    """Return it with the adjustment made in one layer, or else in all."""
    found = twin(transformer)
    for block in found.layers if layer is None else [found.layers[layer]]:
        adjustment.change(block.attn, found.n_ctx)
    return found


def twin(transformer: Transformer) -> Transformer:
    """Return a copy whose parts can be replaced. It shares every tensor."""
    tensors = chain(transformer.parameters(), transformer.buffers())
    return copy.deepcopy(transformer, {id(x): x for x in tensors})


def reads_distances(transformer: Transformer) -> bool:
    """Return whether attention itself knows how far a key is. A mere window does not count."""
    each = [x.attn for x in transformer.layers]
    biases = (x.bias[x.bias.isfinite()] for x in each if x.bias is not None)
    return any(map(_rotates, each)) or any(x.any() for x in biases)


def has_table(transformer: Transformer) -> bool:
    """Return whether it has position embeddings. A table of zeros stands for none."""
    return transformer.pos is not None and bool(transformer.pos.weight.any())


def _rotates(attention: Attention) -> bool:
    return any(isinstance(x, Rotation) for x in attention.key_steps)


def _turned(steps: nn.ModuleList, places: Float[Tensor, "pos"]) -> list[nn.Module]:
    return [x.at(places) if isinstance(x, Rotation) else x for x in steps]


def _at(bias: positions.Bias, distances: Float[Tensor, "distance"]) -> positions.Bias:
    """Return the bias at these distances, between its entries. A hidden key stays hidden."""
    low, high = (x.long().to(bias.device) for x in (distances.floor(), distances.ceil()))
    moved = bias[..., low].lerp(bias[..., high], distances.frac().to(bias))
    return torch.where(bias.isfinite() & moved.isfinite(), moved, bias)
