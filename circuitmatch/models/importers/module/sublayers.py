"""The sublayers on a module's residual stream, gathered into blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.importers.module import layers, parts
from circuitmatch.models.importers.module.attention import Located, attention
from circuitmatch.models.importers.module.graph import Graph, Node, Unmapped, close
from circuitmatch.models.importers.module.scores import HeadGroup
from circuitmatch.models.transformer import Block, Flow, Gain, Linear, Norm
from circuitmatch.models.transformer.flow import Arrangement

_TOLERANCE = 1e-4
"""Of a whole sublayer, where sharp attention magnifies the rounding of the module's constants."""


@dataclass(frozen=True)
class _Branch:
    """What a sublayer writes: a map of its heads and of `hidden`, perhaps normalized."""

    hidden: Node | None
    weights: list[Float[Tensor, "d_model in"]]
    bias: Float[Tensor, "d_model"]
    norm: Norm | None
    skip: Float[Tensor, "d_model"]
    """The gain of the skip connection. The rest is divided by it."""


class Sublayers:
    def __init__(self, graph: Graph, whole: Graph, groups: list[HeadGroup]) -> None:
        self._graph, self._whole, self._groups = graph, whole, groups
        self._stream = set(graph.chain(graph.input, graph.output))
        self._inputs: list[Node] = []
        self.blocks: list[Block] = []
        self.heads: list[list[Located]] = []
        """Those of each block."""
        self.ends_unnormed = False
        """Whether the last sublayer has no norm, so that the next on the stream is its own."""

    def is_sublayer(self, a: Node, b: Node) -> bool:
        """Whether a link of the stream has attention, or else a skip connection around a branch."""
        graph = self._graph
        if self._heads_between(a, b):
            return True
        hidden = self._hidden([a], b)
        if hidden is None or hidden is b or graph.width(a) != graph.width(b):
            return False
        is_branch = any(x.is_product for x in graph.between([a], [b]))
        return is_branch or parts.norm(graph, graph.chain(a, hidden)[-2], hidden) is not None

    def add(self, a: Node, b: Node) -> nn.Sequential:
        """Add a sublayer to the blocks, and return the list of what follows it on the stream."""
        groups = self._heads_between(a, b)
        branch, memory = self._branch(a, [x.z for x in groups], b), a
        if groups:
            output = parts.linear(torch.cat(branch.weights[: len(groups)], 1), branch.bias)
            memory = self._add_block(a, groups, output)
            self.blocks[-1].ln1_post = branch.norm
        if branch.hidden:
            if not self.blocks or self.blocks[-1].mlp is not None:
                raise Unmapped(branch.hidden, "is an MLP that does not follow attention")
            block, down = (
                self.blocks[-1],
                parts.linear(branch.weights[-1], None if groups else branch.bias),
            )
            (base,), block.ln2 = self._normed(a, [branch.hidden])
            block.mlp = layers.mlp(self._graph, base, branch.hidden, down)
            block.ln2_post, block.is_parallel = branch.norm, bool(groups)
        block = self.blocks[-1]
        after = block.after_mlp if branch.hidden else block.after_attention
        if not parts.is_identity(skip := Gain(branch.skip, None)):
            after.append(skip)
        own = block.ln2 if branch.hidden else block.ln1
        self.ends_unnormed = isinstance(own, nn.Identity) and branch.norm is None
        self._check(a, b, memory, groups, branch.hidden)
        return after

    def _heads_between(self, a: Node, b: Node) -> list[HeadGroup]:
        inside = self._graph.between([a], [b])
        return [x for x in self._groups if x.z in inside and x.z.number > a.number]

    def _hidden(self, given: list[Node], end: Node) -> Node | None:
        """Return the last node before `end` that is not affine in its parents."""
        nodes = reversed(self._graph.between(given, [end]))
        return next((x for x in nodes if not self._graph.is_affine(x.parents, x)), None)

    def _last_hidden(self, a: Node, heads: list[Node], end: Node) -> Node | None:
        """Return the hidden units that the branch's last matrix reads, if it has an MLP.

        An activation may end in a sum, as `x + sin(x)` does, so that is the first node that leaves
        no other way from `a` through a matrix.
        """
        if (last := self._hidden([a, *heads], end)) is None:
            return None
        later = [x for x in self._graph.between([a, *heads], [end])[:-1] if x.number >= last.number]
        for node in later:
            reads_stream = {a}
            for x in self._graph.between([a, *heads, node], [end]):
                if not reads_stream.isdisjoint(x.parents):
                    reads_stream.add(x)
            if not any(x.is_product for x in reads_stream - {a}):
                return node
        return last

    def _branch(self, a: Node, heads: list[Node], b: Node) -> _Branch:
        graph, hidden = self._graph, self._last_hidden(a, heads, b)
        sources = [*heads, *filter(None, [hidden])]
        (skip, *weights), bias = self._affine([a, *sources], b)
        gain = skip.diagonal().clone()
        if not close(skip, gain.diag()) or not gain.all():
            raise Unmapped(sources[-1], "has no plain skip connection around it")
        weights, bias = [x / gain[:, None] for x in weights], bias / gain
        if hidden is None or (norm := self._norm_of_output(a, hidden, weights, bias)) is None:
            return _Branch(hidden, weights, bias, None, gain)
        end = graph.chain(a, hidden)[-2]
        hidden = self._last_hidden(a, heads, end)
        weights, bias = self._affine([*heads, *filter(None, [hidden])], end)
        return _Branch(hidden, weights, bias, norm, gain)

    def _affine(self, sources: list[Node], end: Node) -> tuple[list[Tensor], Tensor]:
        """Return the matrix that each source goes through on the way to `end`, and the bias."""
        layer = parts.affine(self._graph, [[x] for x in sources], [end])
        return [*layer.weight.split([*map(self._graph.width, sources)], 1)], parts.bias_of(layer)

    def _norm_of_output(
        self, a: Node, last: Node, weights: list[Tensor], bias: Tensor
    ) -> Norm | None:
        """Return the norm on what a sublayer writes, if `last` ends one and only a gain follows."""
        graph, gain = self._graph, weights[-1].diagonal()
        if not close(weights[-1], gain.diag()) or any(x.any() for x in weights[:-1]):
            return None
        end = graph.chain(a, last)[-2]
        if not any(x.is_product for x in graph.between([a], [end])):
            return None
        norm = parts.norm(graph, end, last)
        return norm and parts.followed_by(norm, Gain(gain, bias))

    def _add_block(self, a: Node, groups: list[HeadGroup], output: Linear) -> Node:
        """Add a block of attention alone, and return the point of the stream that its keys read."""
        graph = self._graph
        self._inputs.append(a)
        source = next(x for x in graph.chain(graph.input, groups[0].k)[::-1] if x in self._stream)
        if source is a:
            bases, norm = self._normed(a, [y for x in groups for y in (x.q, x.k, x.v)])
            memory = None
        else:
            queries, norm = self._normed(a, [x.q for x in groups])
            bases = [y for x in queries for y in (x, source, source)]
            memory = next(k for k, x in enumerate(self._inputs) if x.number >= source.number)
            if not parts.is_identity(parts.scale(graph, source, self._inputs[memory])):
                raise Unmapped(groups[0].z, "attends to something other than a block's input")
        located = [
            Located(x, (bases[3 * k], bases[3 * k + 1], bases[3 * k + 2]))
            for k, x in enumerate(groups)
        ]
        self.heads.append(located)
        self.blocks.append(Block(norm, attention(located, self._whole, output, memory)))
        first, own = (
            (x.attn.n_heads, x.attn.d_head, x.attn.d_value)
            for x in (self.blocks[0], self.blocks[-1])
        )
        if first != own:
            raise Unmapped(groups[0].z, "has other heads than the first layer, in number or width")
        return source

    def _normed(self, start: Node, ends: Sequence[Node]) -> tuple[list[Node], nn.Module]:
        """Return the norm with which the branches to these nodes begin, and its last node in each;
        or no norm."""
        graph, nodes = self._graph, []
        for end in ends:
            bent = (x for x in graph.chain(start, end) if not graph.is_affine([start], x))
            nodes.append(next(bent, start))
        if start in nodes or not (norm := parts.norm(graph, start, nodes[0])):
            return [start] * len(ends), nn.Identity()
        # A norm that is written out is followed by its gain, unless each branch has its own.
        later, gains = zip(*map(parts.scaled, [graph] * len(ends), nodes, ends), strict=True)
        probe = graph.random(2, graph.width(start))
        if all(close(x(probe), gains[0](probe)) for x in gains):
            return [*later], parts.followed_by(norm, gains[0])
        return nodes, norm

    def _check(
        self, a: Node, b: Node, memory: Node, groups: list[HeadGroup], hidden: Node | None
    ) -> None:
        """Run the new sublayer beside the module's, so that a misfit is named by its part."""
        graph, block, length = self._graph, self.blocks[-1], self._graph.length
        rows = {x: graph.random(length, graph.width(a)) for x in (a, memory)}
        places = torch.arange(length)[None]
        flow, x = Flow(None, Arrangement.of(places), torch.tensor([length])), rows[a][None]
        if groups:
            flow.keep_input(block.attn.memory or 0, rows[memory][None])
            (found,) = block(x, flow)
        else:
            found = block.after_mlp(x + block.mlp_output(x, flow))
        unmasked = torch.full([length, 1], int(self._groups[0].hidden.int().argmin()))
        wanted = graph.at_positions(rows | {graph.input: unmasked}, [b])
        if not close(found[0, -len(wanted) :], wanted, _TOLERANCE):
            kind = "attention as we know it" if groups else "an MLP"
            part = hidden or groups[0].z
            raise Unmapped(part, f"computes something other than {kind}, after at most one norm")
