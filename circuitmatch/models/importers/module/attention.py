"""A layer's `Attention`, put together from its groups of heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.importers.module import parts
from circuitmatch.models.importers.module.graph import Graph, Node, Unmapped, close
from circuitmatch.models.importers.module.projections import (
    Projection,
    Stretch,
    projection,
    written_factor,
)
from circuitmatch.models.importers.module.scores import HeadGroup, ScoreRule, scoring
from circuitmatch.models.transformer import Attention, Linear
from circuitmatch.models.transformer.positions import Bias


@dataclass(frozen=True)
class Located:
    """A group of heads, with the nodes that its queries, keys and values are made from."""

    heads: HeadGroup
    bases: tuple[Node, Node, Node]


def attention(
    groups: Sequence[Located], whole: Graph, output: Linear, memory: int | None
) -> Attention:
    """Build a layer's attention. `whole` is a pass that fills the context."""
    scorings = [scoring(x.heads, whole) for x in groups]
    each = [_projections(x, y, whole) for x, y in zip(groups, scorings, strict=True)]
    q, k, v = (_joined(own) for own in zip(*each, strict=True))
    times = _copies(
        [k.weight, k.bias, v.weight, v.bias, *(k.norm.gains(len(k.weight)) if k.norm else ())]
    )
    q, k, v = _distinct(q, 1), _distinct(k, times), _distinct(v, times)
    hidden = groups[0].heads.hidden
    return Attention(
        [*(parts.linear(x.weight.flatten(0, 1), x.bias.flatten()) for x in (q, k, v)), output],
        len(q.weight),
        query_steps=_steps(q),
        key_steps=_steps(k),
        bias=_bias([x.bias for x in scorings], [x.heads.size for x in groups], whole.length),
        by_place=q.by_place,
        hidden=hidden if hidden.any() else None,
        cap=scorings[0].cap,
        is_bias_scaled=scorings[0].is_bias_scaled,
        memory=memory,
    )


def _projections(
    group: Located, scores: ScoreRule, whole: Graph
) -> tuple[Projection, Projection, Projection]:
    """Return the queries, keys and values. The queries take on all of the scale but 1/√d."""
    heads, graph = group.heads, group.heads.graph
    longer, (queries, keys, values) = heads.within(whole), group.bases
    k = projection(Stretch((graph, whole), keys, (heads.k, longer.k)), heads.size)
    q = projection(Stretch((graph, whole), queries, (heads.q, longer.q)), heads.size, k)
    layer = parts.affine(graph, [[values]], [heads.v])
    if not parts.fits(graph, [[values]], [heads.v], layer):
        raise Unmapped(heads.v, "makes values that are not the same linear map at each position")
    v = Projection(
        *(x.unflatten(0, (heads.size, -1)) for x in (layer.weight, parts.bias_of(layer)))
    )
    factor = written_factor(heads.k)
    q = q.times(scores.scale * factor * q.weight.shape[1] ** 0.5)
    if scores.by_place is not None:
        q = replace(q, by_place=scores.by_place * (1 if q.by_place is None else q.by_place))
    return q, k.times(torch.tensor([1 / factor], dtype=torch.float64)), v


def _joined(groups: Sequence[Projection]) -> Projection:
    """Put groups side by side. They must rotate alike, which is checked with the whole layer."""
    found = replace(
        groups[0],
        weight=torch.cat([x.weight for x in groups]),
        bias=torch.cat([x.bias for x in groups]),
    )
    if tables := [x.by_place for x in groups if x.by_place is not None]:
        ones = tables[0].new_ones(len(tables[0]), 1)
        each = [
            ones.expand(-1, len(x.weight)) if x.by_place is None else x.by_place for x in groups
        ]
        found = replace(found, by_place=torch.cat(each, 1))
    if found.norm:
        gains = [x.norm.gains(len(x.weight)) for x in groups if x.norm]
        gain, bias = (torch.cat(own) for own in zip(*gains, strict=True))
        found = replace(found, norm=found.norm.with_gains(gain, parts.unless_zero(bias)))
    return found


def _copies(tensors: list[Float[Tensor, "head ..."]]) -> int:
    """Return how many heads in a row are alike in all of these: those that share their keys."""
    heads = len(tensors[0])
    for times in (n for n in range(heads, 1, -1) if heads % n == 0):
        if all(close(x[::times].repeat_interleave(times, 0), x, 1e-12) for x in tensors):
            return times
    return 1


def _distinct(own: Projection, times: int) -> Projection:
    """Keep one of every `times` heads, and one gain if they all have the same."""
    found = replace(own, weight=own.weight[::times], bias=own.bias[::times])
    if own.norm is None:
        return found
    gain, bias = (x[::times] for x in own.norm.gains(len(own.weight)))
    if close(gain, gain[:1].expand_as(gain)) and close(bias, bias[:1].expand_as(bias)):
        gain, bias = gain[:1], bias[:1]
    return replace(found, norm=own.norm.with_gains(gain.clone(), parts.unless_zero(bias)))


def _steps(own: Projection) -> list[nn.Module]:
    steps = (own.norm, own.rotation) if own.is_norm_first else (own.rotation, own.norm)
    return [x for x in steps if x is not None]


def _bias(tables: list[Bias | None], sizes: list[int], n_ctx: int) -> Bias | None:
    if len(tables) == 1 or all(x is None for x in tables):
        return tables[0]
    each = [torch.zeros(1, 1, n_ctx, dtype=torch.float64) if x is None else x for x in tables]
    queries = max(x.shape[1] for x in each)
    return torch.cat([x.expand(size, queries, -1) for x, size in zip(each, sizes, strict=True)])
