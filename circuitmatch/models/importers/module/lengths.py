"""Scores that are scaled by the length of the whole input, as by `math.log(ids.shape[1])`.

Such a factor is a constant of each recorded pass, so passes of several lengths are recorded.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.importers.module.attention import Located
from circuitmatch.models.importers.module.graph import Graph, Unmapped, close
from circuitmatch.models.importers.module.scores import slope_at

Factors = Float[Tensor, "layer head"]

_POINTS, _DEGREE = 7, 3
_MOST_PASSES = 300


def scales_by_length(
    layers: Sequence[Sequence[Located]], record: Callable[[int], Graph], n_ctx: int
) -> Float[Tensor, "place layer head"] | None:
    """Return each head's scale for an input that ends at each place, as a share of its scale in the
    short pass; or None if the length makes no difference."""
    short = layers[0][0].heads.graph
    rows = short.random(1, short.width(layers[0][0].bases[0]))

    @cache
    def at(length: int) -> Factors:
        if at.cache_info().currsize > _MOST_PASSES:
            raise Unmapped(
                layers[0][0].heads.z, "scales its scores by no smooth function of length"
            )
        graph = record(length)
        return torch.stack([torch.cat([_sharpness(x, graph, rows) for x in own]) for own in layers])

    if close(at(n_ctx), at(short.length)):
        return None
    table = (_filled(at, 2, n_ctx) / at(short.length)).nan_to_num(1)
    # One token attends to itself, whatever the scale.
    return torch.cat([table[:1], table])


def _sharpness(group: Located, graph: Graph, rows: Tensor) -> Float[Tensor, "head"]:
    """Return the size of the second query's scores, for these inputs to the layer."""
    heads = group.heads.within(graph)
    found = slope_at(heads, 1)
    for base, node in zip(
        graph.like(group.heads.graph, group.bases[:2]), (heads.q, heads.k), strict=True
    ):
        found = found * graph.at_positions({base: rows}, [node])[1].view(heads.size, -1).norm(dim=1)
    return found


def _filled(
    at: Callable[[int], Factors], low: int, high: int
) -> Float[Tensor, "length layer head"]:
    """Return the values from `low` to `high`, from a cubic in log n wherever one fits."""
    if high - low < 2 * _POINTS:
        return torch.stack([at(n) for n in range(low, high + 1)])
    lengths = np.geomspace(low, high, _POINTS).round().astype(int)
    known = torch.stack([at(int(n)) for n in lengths])
    powers = torch.from_numpy(np.vander(np.log(np.arange(low, high + 1) / low), _DEGREE + 1))
    own = torch.from_numpy(lengths - low)
    fitted = powers @ torch.linalg.pinv(powers[own]) @ known.flatten(1)
    if close((fitted[own] / known.flatten(1)).nan_to_num(1), torch.ones_like(fitted[own])):
        return fitted.unflatten(1, known.shape[1:])
    middle = int(lengths[_POINTS // 2])
    return torch.cat([_filled(at, low, middle)[:-1], _filled(at, middle, high)])
