"""From the products of queries and keys to a pattern: the mask, the bias and the scale."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.models.importers.module.graph import Graph, Node, Unmapped, close
from circuitmatch.models.transformer.positions import Bias

Scores = Float[Tensor, "head query key"]

_EXPONENTIALS = ("exp", "_softmax", "_safe_softmax")
_HIDDEN = -9e3
"""A key this far below the best is masked. People add -1e4 or less."""
_NUDGE, _HUGE = 1e-4, 1e9
_STRIDE = 61


@dataclass(frozen=True, eq=False)
class HeadGroup:
    """Heads that are computed together: all of a layer's, or one where the module loops.

    `scores` and `z` are the two products, and `side` says which factor of `z` is the pattern.
    """

    graph: Graph
    scores: Node
    z: Node
    side: int
    hidden: Bool[Tensor, "token"]
    """The tokens that get no attention."""
    is_flipped: bool = False
    """Whether the keys are the first factor of the scores."""
    logits: tuple[Node, bool] | None = None
    """What the softmax is taken of, and whether that has the keys first."""

    @property
    def q(self) -> Node:
        return self.scores.factors[self.is_flipped]

    @property
    def k(self) -> Node:
        return self.scores.factors[not self.is_flipped]

    @property
    def v(self) -> Node:
        return self.z.factors[1 - self.side]

    @property
    def size(self) -> int:
        return self.scores.shape.numel() // self.graph.length**2

    def within(self, other: Graph) -> "HeadGroup":
        """Return these heads in a pass of another length."""
        scores, z = other.like(self.graph, [self.scores, self.z])
        logits = self.logits and (other.like(self.graph, [self.logits[0]])[0], self.logits[1])
        found = replace(self, graph=other, scores=scores, z=z, logits=logits)
        other.copy_axes(self.graph, {found.q: self.q, found.k: self.k})
        return found

    def zeros(self) -> Scores:
        length = self.graph.length
        return torch.zeros((), dtype=torch.float64).expand(self.size, length, length)

    def pattern(self, products: Scores, ids: Tensor | None = None) -> Scores:
        return self._run(products, self.z.factors[self.side], bool(self.side), ids)

    def log_odds(self, products: Scores) -> Scores:
        """Return the log of the pattern, plus some number for each query.

        It is read before the softmax where that can be, since a steep bias underflows in it.
        """
        if self.logits is None:
            return self.pattern(products).log()
        return self._run(products, *self.logits, None)

    def _run(self, products: Scores, node: Node, is_flipped: bool, ids: Tensor | None) -> Scores:
        if ids is None:
            ids = torch.full([self.graph.length], int(self.hidden.int().argmin()))
        own = (products.mT if self.is_flipped else products).reshape(self.scores.shape)
        (found,) = self.graph.run({self.scores: own, self.graph.input: ids}, [node])
        return found.reshape(products.shape).mT if is_flipped else found.reshape(products.shape)


@dataclass(frozen=True)
class ScoreRule:
    """The score of a key is `cap(scale * by_place * q · k) + bias`."""

    scale: Float[Tensor, "head"]
    by_place: Float[Tensor, "place head"] | None
    bias: Bias | None
    cap: float | None
    is_bias_scaled: bool = False
    """Whether a scale that follows the input's length multiplies the bias too."""


def head_groups(graph: Graph, n_tokens: int) -> list[HeadGroup]:
    """Find attention: two products of tensors that both depend on the ids, and a softmax."""
    found, after_scores = [], dict[Node, Node]()
    for node in graph.between((), [graph.output]):
        scores = next((after_scores[x] for x in node.parents if x in after_scores), None)
        is_bilinear = bool(node.factors) and all(isinstance(x, Node) for x in node.factors)
        if is_bilinear and scores:
            side = int(node.factors[0] not in after_scores)
            nothing = torch.zeros(n_tokens, dtype=torch.bool)
            found.append(_checked(HeadGroup(graph, scores, node, side, nothing)))
        elif is_bilinear or scores:
            after_scores[node] = scores or node
    if not found:
        raise Unmapped(graph.input, "has no attention: no softmax of queries times keys")
    return found


def scoring(group: HeadGroup, whole: Graph) -> ScoreRule:
    """Measure the group's scoring over the whole context."""
    log_odds = group.log_odds(group.zeros())
    scales, cap = _slopes(group, log_odds, _NUDGE), _cap(group, log_odds)
    first = int((scales != 0).all(1).int().argmax())
    scale, longer = scales[first], group.within(whole)
    # Scores over the whole context take a while, and most modules treat all of them alike.
    if (short := _bias(log_odds)) is None and _is_constant(scales) and _is_even(longer):
        return ScoreRule(scale, None, None, cap)
    log_odds, by_place = longer.log_odds(longer.zeros()), None
    some = _slopes(longer, log_odds, _NUDGE, _some_queries(whole.length))
    if not _is_constant(some):
        scales = _slopes(longer, log_odds, _NUDGE)
        by_place = (scales / scales[first]).nan_to_num(1)
    bias, growth = _bias(log_odds), (some[first] / scale).nan_to_num(1)[:, None, None]
    if bias is None or short is None or close(growth, growth**0):
        return ScoreRule(scale, by_place, bias, cap)
    start = bias[:, : short.shape[1], : short.shape[2]]
    is_scaled = not close(*torch.broadcast_tensors(start[:, -1], short[:, -1]))
    return ScoreRule(scale, by_place, bias / growth if is_scaled else bias, cap, is_scaled)


def slope_at(group: HeadGroup, place: int) -> Float[Tensor, "head"]:
    """Return by how much a product moves its score, for the query at one place."""
    return _slopes(group, group.log_odds(group.zeros()), _NUDGE, torch.tensor([place]))[0]


def _is_constant(slopes: Float[Tensor, "query head"]) -> bool:
    return close(slopes, slopes[:1].expand_as(slopes))


def _some_queries(length: int) -> Int[Tensor, "query"]:
    """Return the places at which a long pass is looked at first. The logits check the rest."""
    places = torch.arange(length)
    return places[(places < _STRIDE) | ((length - 1 - places) % _STRIDE == 0)]


def _checked(group: HeadGroup) -> HeadGroup:
    """Find how the group lays out its scores, and refuse it unless they go through a softmax."""
    graph, length, pattern = group.graph, group.graph.length, group.z.factors[group.side]
    shape = group.scores.shape
    if shape[-2:] != (length, length) or pattern.shape.numel() != shape.numel():
        raise Unmapped(group.scores, "does not score each position against each other, once a head")
    inside = graph.between([group.scores], [pattern])
    if any(x.is_product for x in inside):
        raise Unmapped(
            group.z,
            "changes its scores by a further product with the input, as with relative position "
            "embeddings or talking heads",
        )
    if any(graph.input in x.parents for x in inside):
        group = replace(group, hidden=_hidden_tokens(group))
    if (group.pattern(group.zeros()).triu(1) > 1e-6).any():
        raise Unmapped(
            group.z,
            "lets a position attend to later ones. It is bidirectional, and C-RASP only looks "
            "back, so no program can be what it computes",
        )
    taken = [x.parents[0] for x in inside if x.name in _EXPONENTIALS][:1]
    places = [(x, y) for x in taken if x.shape.numel() == shape.numel() for y in (False, True)]
    for logits in (*places, None):
        for is_flipped in (False, True):
            if _is_softmax(own := replace(group, is_flipped=is_flipped, logits=logits)):
                return own
    raise Unmapped(
        group.z, "weighs positions by something other than a softmax of queries times keys"
    )


def _hidden_tokens(group: HeadGroup) -> Bool[Tensor, "token"]:
    """Return the padding tokens, which no query attends to."""
    hidden, length, zeros = group.hidden.clone(), group.graph.length, group.zeros()
    for some in torch.arange(len(hidden)).split(length - 1):
        # A query that sees only padding attends to anything, so several first tokens are tried.
        marks = []
        for first in (0, len(hidden) - 1, len(hidden) // 2):
            ids = torch.full([length], first)
            ids[1 : 1 + len(some)] = some
            attention = group.pattern(zeros, ids).nan_to_num(0).tril().amax((0, 1))
            marks.append(attention[1 : 1 + len(some)] == 0)
        hidden[some] = torch.stack(marks).any(0)
    return hidden


def _is_softmax(group: HeadGroup) -> bool:
    log_odds = group.log_odds(group.zeros())
    scales, cap = _slopes(group, log_odds, _NUDGE).T[..., None], _cap(group, log_odds)
    for size in (1, 10):
        products = size * group.graph.random(*log_odds.shape)
        scores = scales * products
        scores = scores if cap is None else cap * torch.tanh(scores / cap)
        wanted = (
            (scores + _relative(log_odds, torch.arange(group.graph.length)))
            .softmax(-1)
            .nan_to_num(0)
        )
        if not close(group.pattern(products), wanted):
            return False
    return True


def _relative(log_odds: Scores, queries: Int[Tensor, "query"]) -> Scores:
    """Return these queries' scores less their highest, with -inf at keys that they cannot see."""
    is_ahead = torch.arange(log_odds.shape[-1]) > queries[:, None]
    own = log_odds[:, queries].masked_fill_(is_ahead, -torch.inf)
    own -= own.amax(-1, keepdim=True)
    return own.masked_fill_(~(own > _HIDDEN), -torch.inf)


def _slopes(
    group: HeadGroup, log_odds: Scores, product: float, queries: Int[Tensor, "query"] | None = None
) -> Float[Tensor, "query head"]:
    """Give each query's best key this product, and return how far it gains for each unit."""
    queries = torch.arange(group.graph.length) if queries is None else queries
    best, products = _relative(log_odds, queries).topk(2), group.zeros().contiguous()
    products[torch.arange(group.size)[:, None], queries, best.indices[..., 0]] = product
    new, old = (x[:, queries].gather(2, best.indices) for x in (group.log_odds(products), log_odds))
    slopes = -((new - old).diff()[..., 0] / product).T
    # The scale does not matter to a query that sees one key, so it takes the first that does.
    is_known = best.values[..., 1].isfinite().T
    first = slopes.gather(0, is_known.int().argmax(0, keepdim=True))
    return torch.where(is_known, slopes, torch.where(is_known.any(0), first, 1))


def _cap(group: HeadGroup, log_odds: Scores) -> float | None:
    """Return the limit that the scores tend to, if they have one."""
    near, far = (x * _slopes(group, log_odds, x).abs().max() for x in (_HUGE, 2 * _HUGE))
    is_capped = near.isfinite() and near > 0 and close(far, near)
    return float(near) if is_capped else None


def _bias(log_odds: Scores) -> Bias | None:
    """Return the bias by query and distance, with no axis that it does not vary along."""
    length = log_odds.shape[-1]
    # The first query that has a distance has it with the least rounding.
    table = (log_odds[..., 0] - log_odds.diagonal(0, 1, 2))[:, None]
    table = table.masked_fill(table <= _HIDDEN, -torch.inf)
    some, is_there = _by_distance(log_odds, _some_queries(length))
    rounding = 1e-6 * (1 + float(some.nan_to_num(neginf=0).abs().max()))
    if not (torch.isclose(some - some[..., :1], table, rtol=0, atol=rounding) | ~is_there).all():
        table = _by_distance(log_odds, torch.arange(length))[0]
    if not table.any():
        return None
    return table[:1] if table.equal(table[:1].expand_as(table)) else table


def _by_distance(
    log_odds: Scores, queries: Int[Tensor, "query"]
) -> tuple[Bias, Bool[Tensor, "query distance"]]:
    """Return these queries' scores by distance, and at which distances they have a key."""
    keys = queries[:, None] - torch.arange(log_odds.shape[-1])
    own = _relative(log_odds, queries)
    return own.gather(2, keys.clamp(min=0).expand_as(own)), keys >= 0


def _is_even(group: HeadGroup) -> bool:
    """Whether each constant between the products and the pattern is the same for all visible
    keys."""
    length = group.graph.length
    nodes = group.graph.between([group.scores], [group.z.factors[group.side]])
    for x in (y for node in nodes for y in node.arguments if isinstance(y, Tensor)):
        own = torch.atleast_2d(x)
        if not {*own.shape[-2:]} <= {1, length}:
            return False
        if (own != own[..., -1:, -1:]).expand(*own.shape[:-2], length, length).tril().any():
            return False
    return True
