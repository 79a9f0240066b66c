"""Queries and keys: an affine map, perhaps a norm, and whatever depends on the position."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.importers.module import parts
from circuitmatch.models.importers.module.graph import Graph, Node, Unmapped, close
from circuitmatch.models.transformer import Gain
from circuitmatch.models.transformer.attention import HeadNorm
from circuitmatch.models.transformer.positions import Rotation

_SAMPLES = 4
_SCALINGS = {"mul": 1, "div": -1}

Samples = Float[Tensor, "sample pos head d_head"]


@dataclass(frozen=True)
class Projection:
    weight: Float[Tensor, "head d_head in"]
    bias: Float[Tensor, "head d_head"]
    rotation: Rotation | None = None
    by_place: Float[Tensor, "place head"] | None = None
    """The size of a query at each place, beside its size at the first where it has one."""
    norm: HeadNorm | None = None
    is_norm_first: bool = True

    def times(self, factor: Float[Tensor, "#head"]) -> "Projection":
        """Return the projection with each head's result scaled."""
        own = factor[:, None]
        if self.norm is None:
            return replace(self, weight=self.weight * own[..., None], bias=self.bias * own)
        gain, bias = self.norm.gains(len(self.weight))
        return replace(self, norm=self.norm.with_gains(gain * own, parts.unless_zero(bias * own)))


@dataclass(frozen=True)
class Stretch:
    """From a node to a later one, in a short pass and in one that fills the context."""

    graphs: tuple[Graph, Graph]
    source: Node
    targets: tuple[Node, Node]

    def until(self, node: Node) -> "Stretch":
        return replace(self, targets=(node, self.graphs[1].like(self.graphs[0], [node])[0]))


def projection(stretch: Stretch, heads: int, keys: Projection | None = None) -> Projection:
    """Return the map to a group's keys or, given those, to its queries."""
    graph, source, target = stretch.graphs[0], stretch.source, stretch.targets[0]
    d_head = graph.width(target) // heads
    if graph.is_affine([source], target):
        return _positional(stretch, d_head, keys)
    chain = graph.chain(source, target)
    end = next(k for k, x in enumerate(chain) if not graph.is_affine([source], x))
    before, after = chain[end - 1 : end + 1]
    each = graph.width(before) % d_head == 0 and parts.norm(graph, before, after, d_head)
    norm = each or parts.norm(graph, before, after)
    if not norm or not graph.is_affine([after], target):
        raise Unmapped(
            after, "makes queries or keys that are not linear in its input, nor normalized"
        )
    first = _positional(stretch.until(before), d_head, None)
    last = _positional(replace(stretch, source=after), d_head, keys)
    # After the norm, each dimension only gets a gain, and goes to the heads that share it.
    index = last.weight.abs().argmax(-1)
    gain = last.weight.gather(-1, index[..., None])[..., 0]
    assert norm.weight is not None
    own = norm.weight.flatten()[index] * gain
    bias = (0 if norm.bias is None else norm.bias.flatten()[index]) * gain + last.bias
    return Projection(
        weight=first.weight.flatten(0, 1)[index],
        bias=first.bias.flatten()[index],
        rotation=first.rotation or last.rotation,
        by_place=last.by_place,
        norm=HeadNorm(norm, Gain(own, parts.unless_zero(bias)), is_joint=not each),
        is_norm_first=first.rotation is None,
    )


def written_factor(node: Node) -> float:
    """Return the number that a node was last multiplied by, as keys are inside PyTorch's own
    attention. Without it they are the keys that the user knows."""
    factor = 1.0
    while len(node.parents) == 1 and not node.is_product:
        if node.name in _SCALINGS:
            if not isinstance(node.arguments[1], int | float) or not node.arguments[1]:
                break
            factor *= node.arguments[1] ** _SCALINGS[node.name]
        elif any(isinstance(x, Tensor) for x in node.arguments):
            break
        node = node.parents[0]
    return factor


def _positional(stretch: Stretch, d_head: int, keys: Projection | None) -> Projection:
    """Fit a stretch that is affine at each position."""
    short, whole = stretch.graphs
    (source,) = whole.like(short, [stretch.source])

    def samples(count: int) -> Samples:
        rows = short.random(count, 1, short.width(stretch.source))
        found = [whole.at_positions({source: x}, [stretch.targets[1]]) for x in rows]
        return torch.stack(found).unflatten(2, (-1, d_head))

    def at(place: int) -> Projection:
        layer = parts.affine(short, [[stretch.source]], [stretch.targets[0]], at=place)
        return Projection(
            *(x.unflatten(0, (-1, d_head)) for x in (layer.weight, parts.bias_of(layer)))
        )

    if close(values := samples(1), values[:, :1].expand_as(values)):
        return at(0)
    values = torch.cat([values, samples(_SAMPLES - 1)])
    # Scaled by log n, the first query is zero. A later one stands in, turned back as keys turn.
    place = min(int(values.any(-1).any(-1).any(0).int().argmax()), short.length - 1)
    found, first = at(place), values[:, place]
    if place and keys and keys.rotation:
        back = _turned_back(keys.rotation, place)
        found, first = Projection(back.T @ found.weight, found.bias @ back), first @ back
    sizes = (values.norm(dim=-1) / first.norm(dim=-1)[:, None]).nan_to_num(1)
    is_scaled = close(sizes, sizes[:1].expand_as(sizes)) and not close(sizes, sizes**0)
    if keys and is_scaled:
        values = torch.where(sizes[..., None] > 0, values / sizes[..., None], first[:, None])
        found = replace(found, by_place=sizes[0])
    if close(values, first[:, None].expand_as(values)):
        return found
    if keys and keys.rotation:
        positions = torch.arange(place, whole.length).expand(_SAMPLES, -1)
        turned = keys.rotation(first[:, None].expand_as(values[:, place:]), positions)
        if close(turned, values[:, place:]):
            return replace(found, rotation=keys.rotation)
    return replace(found, rotation=_rotation(first, values))


def _turned_back(rotation: Rotation, position: int) -> Float[Tensor, "d_head d_head"]:
    """Return the matrix that undoes the rotation of a row at this position."""
    units = torch.eye(len(rotation.swap), dtype=torch.float64)
    return torch.linalg.inv(rotation(units, torch.tensor(position)))


def _rotation(first: Float[Tensor, "sample head d_head"], values: Samples) -> Rotation:
    """Measure how vectors turn with position. Each dimension is a mix of itself and one partner,
    as they are in `first`."""
    start, later = first.flatten(0, 1).T, values.transpose(1, 2).flatten(0, 1).permute(2, 0, 1)
    pairs = torch.stack(torch.broadcast_tensors(start[:, None], start[None]), -1)
    inverse, some = torch.linalg.pinv(pairs), later[:, None, :, [1, -2, -1]]
    partner = (pairs @ (inverse @ some) - some).flatten(2).norm(dim=2).argmin(1)
    cos, sin = (inverse[torch.arange(len(partner)), partner] @ later).permute(1, 2, 0)
    return Rotation(partner, cos.contiguous(), sin.contiguous())
