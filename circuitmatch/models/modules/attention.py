"""Attention in a graph: two products of tensors that both depend on the ids, and a softmax."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from circuitmatch.models.modules import parts
from circuitmatch.models.modules.decoder import Attention, Rotation
from circuitmatch.models.modules.graph import Graph, Node, Unmapped, close

_SAMPLES = 8


@dataclass(frozen=True, eq=False)
class HeadGroup:
    """Heads that are computed together: all of a layer's, or one where the module loops."""

    q: Node
    k: Node
    v: Node
    z: Node
    scales: Float[Tensor, "head"]
    masked: Bool[Tensor, "token"]


def head_groups(graph: Graph, n_tokens: int) -> list[HeadGroup]:
    found, after_scores = [], dict[Node, Node]()
    for node in graph.between((), [graph.output]):
        scores = next((after_scores[x] for x in node.parents if x in after_scores), None)
        is_bilinear = bool(node.factors) and all(isinstance(x, Node) for x in node.factors)
        if is_bilinear and scores:
            side = int(node.factors[0] not in after_scores)
            found.append(_group(graph, scores, node, side, n_tokens))
        elif is_bilinear or scores:
            after_scores[node] = scores or node
    if not found:
        raise Unmapped(graph.input, "has no attention: no softmax of queries times keys")
    return found


def _group(graph: Graph, scores: Node, z: Node, side: int, n_tokens: int) -> HeadGroup:
    """Read a group of heads off the graph. `side` says which factor of `z` is the pattern."""
    length, node = graph.length, z.factors[side]
    if scores.shape[-2:] != (length, length) or node.shape.numel() != scores.shape.numel():
        raise Unmapped(scores, "does not score each position against each other, once a head")
    zero = torch.zeros(scores.shape.numel() // length**2, length, length, dtype=torch.float64)

    def pattern(values: Tensor, ids: Tensor) -> Float[Tensor, "head query key"]:
        found = graph.run({scores: values.view(scores.shape), graph.input: ids}, [node])[0]
        found = found.reshape(zero.shape)
        return found.mT if side else found

    masked = torch.zeros(n_tokens, dtype=torch.bool)
    if any(graph.input in x.parents for x in graph.between([scores], [node])):
        # The mask depends on the ids, so some are padding. The last token attends to the rest.
        tokens = torch.arange(n_tokens).split(length - 1)
        for some, last in ((x, y) for x in tokens for y in (0, n_tokens - 1)):
            ids = torch.cat([some, torch.full([length - len(some)], last)])
            masked[some] |= pattern(zero, ids)[0, -1, : len(some)] == 0
    ids = torch.full([length], int(masked.int().argmin()))
    ahead = torch.ones(length, length).triu(1).bool()
    random, even = graph.random(*zero.shape), pattern(zero, ids)
    for is_flipped in (False, True):
        own = random.mT if is_flipped else random
        logs = pattern(random / 100, ids)[:, -1].log()
        scales = 100 * (logs[:, 0] - logs[:, 1]) / (own[:, -1, 0] - own[:, -1, 1])
        wanted = (scales[:, None, None] * own).masked_fill(ahead, -torch.inf)
        if all(close(pattern(x * random, ids), (x * wanted).softmax(-1)) for x in (1, 10)):
            q, k = scores.factors[:: -1 if is_flipped else 1]
            return HeadGroup(q, k, z.factors[1 - side], z, scales, masked)
    faults = {
        "lets a position attend to later ones, and C-RASP only looks back; give it a causal mask": (
            even[:, ahead] > 1e-6
        ).any(),
        "hides some earlier positions from attention": (even[:, ~ahead] == 0).any(),
        "adds a bias to its attention scores, as ALiBi does": even[:, -1].std() > 1e-6,
        "weighs positions by something other than a softmax of queries times keys": True,
    }
    raise Unmapped(z, next(fault for fault, holds in faults.items() if holds))


def attention(
    graphs: tuple[Graph, Graph],
    groups: Sequence[HeadGroup],
    bases: tuple[list[Node], list[Node]],
    output: nn.Linear,
) -> Attention:
    """Build a layer's attention from its groups of heads.

    `graphs` are a short pass and one of the whole context. Queries are affine in the first of
    `bases` at each position, and keys and values in the second.
    """
    graph, scales = graphs[0], torch.cat([x.scales for x in groups])
    nodes = [[getattr(x, name) for x in groups] for name in "qkv"]
    sources = [bases[0]], [bases[1]], [bases[1]]
    for source, node in ((x, node) for x, own in zip(sources, nodes, strict=True) for node in own):
        if not graph.is_affine(source[0], node):
            raise Unmapped(node, "makes queries, keys or values that are not linear in its input")
    q, k, v = (
        parts.affine(graph, x, y, at_first=True) for x, y in zip(sources, nodes, strict=True)
    )
    if q.out_features != v.out_features:
        raise Unmapped(groups[0].z, "has values of another width than its queries")
    rotation = None
    if not parts.fits(graph, sources[0], nodes[0], q):
        rotation = _rotation(graphs, bases[0], nodes[0], len(scales))
    gain = scales.repeat_interleave(size := q.out_features // len(scales)) * size**0.5
    maps = [parts.linear(q.weight * gain[:, None], q.bias * gain), k, v, output]
    return Attention(
        maps, len(scales), rotation, groups[0].masked if groups[0].masked.any() else None
    )


def _rotation(
    graphs: tuple[Graph, Graph], bases: list[Node], queries: list[Node], heads: int
) -> Rotation:
    """Measure how queries turn with position.

    Each dimension of a query is a mix of itself and one partner, as they are at position 0.
    """
    short, whole = graphs
    rows = short.random(_SAMPLES, 1, short.width(bases[0]))
    bases, queries = whole.like(short, bases), whole.like(short, queries)
    found = torch.stack([whole.at_positions(dict.fromkeys(bases, x), queries) for x in rows], 1)
    values = found.unflatten(2, (heads, -1)).flatten(1, 2).permute(2, 1, 0)
    first, last = values[..., 0], values[..., -1:]
    pairs = torch.stack(torch.broadcast_tensors(first[:, None], first[None]), -1)
    inverse = torch.linalg.pinv(pairs)
    partner = (pairs @ inverse @ last[:, None] - last[:, None]).flatten(2).norm(dim=2).argmin(1)
    cos, sin = (inverse[torch.arange(len(partner)), partner] @ values).permute(1, 2, 0)
    return Rotation(partner, cos.contiguous(), sin.contiguous())
