"""From the graph of a module to the `Decoder` that computes the same.

The residual stream is the chain of nodes that every path from the ids to the logits goes through.
Each link of the chain is affine, a norm, or a sublayer with its skip connection.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import networkx as nx
import torch
from torch import nn

from circuitmatch.models.modules import parts
from circuitmatch.models.modules.attention import HeadGroup, attention, head_groups
from circuitmatch.models.modules.decoder import MLP, Decoder, DecoderBlock, Gain
from circuitmatch.models.modules.graph import Graph, Node, Rows, Unmapped, close


class Structure:
    """`graph` is a short pass, and `whole` one that fills the context."""

    def __init__(self, graph: Graph, whole: Graph, n_tokens: int) -> None:
        self._graph, self._whole, self._n_tokens = graph, whole, n_tokens
        self._groups = head_groups(graph, n_tokens)
        # Keys, values and masks may come from earlier in the stream, and do not break the chain.
        queries = {x.z: [x.q] for x in self._groups}
        edges = [(y, x) for x in graph.nodes for y in queries.get(x, x.parents)]
        self._dominators = nx.immediate_dominators(nx.DiGraph(edges), graph.input)
        self._stream = self._chain(graph.input, graph.output)
        self._inputs: list[Node] = []
        self.dropped = ""
        """A last softmax or sigmoid, which is left out so that the model gives logits."""

    def decoder(self) -> Decoder:
        graph, stream = self._graph, [x for x in self._stream if x.dtype.is_floating_point]
        links = [(a, b) for a, b in pairwise(stream) if not graph.is_affine([a], b)]
        last, end = links[-1][1].name if links else "", stream[-1]
        if last in ("_log_softmax", "_softmax", "sigmoid"):
            end = links.pop()[0]
            self.dropped = "" if last == "_log_softmax" else last.strip("_")
        if not links:
            raise Unmapped(self._groups[0].z, "has no effect on the output; is the model trained?")
        decoder: Any = self._embeddings(at := links[0][0])
        after, norms = decoder.after_embedding, []
        for a, b in links:
            inside = graph.between([a], [b])
            if not any(x.factors or x.name == "convolution" for x in inside):
                norms.append(b)
                continue
            after.extend(self._along(at, norms, a))
            after, at, norms = self._add_sublayer(decoder.layers, a, b), b, []
        at = self._add_last_norms(decoder, after, at, norms, end)
        decoder.head = parts.affine(graph, [[at]], [end])
        if not parts.fits(graph, [[at]], [end], decoder.head):
            raise Unmapped(end, "gives an output that is not a linear map of one position")
        decoder.after_output = nn.LogSoftmax(-1) if last == "_log_softmax" else nn.Identity()
        return decoder

    def _chain(self, start: Node, end: Node) -> list[Node]:
        """Return the nodes from `start` to `end` that every path to `end` goes through."""
        found = [end]
        while found[-1].number > start.number:
            found.append(self._dominators[found[-1]])
        return found[::-1]

    def _embeddings(self, node: Node) -> Decoder:
        def embedded(graph: Graph, own: Node, ids: torch.Tensor) -> Rows:
            return graph.at_positions({graph.input: ids[:, None]}, [own])

        graph, whole, size = self._graph, self._whole, self._graph.length
        (there,) = whole.like(graph, [node])
        positions = embedded(whole, there, torch.zeros(whole.length, dtype=torch.long))
        positions = positions - positions[0]
        chunks = torch.arange(self._n_tokens + size).remainder(self._n_tokens).unfold(0, size, size)
        tokens = torch.cat([embedded(graph, node, x) - positions[:size] for x in chunks])
        if not close(tokens[whole.ids] + positions, embedded(whole, there, whole.ids)):
            raise Unmapped(node, "gives an embedding that is not a token's plus a position's")
        return Decoder(
            tokens[: self._n_tokens], positions if positions.any() else None, whole.length
        )

    def _along(self, at: Node, norms: Sequence[Node], end: Node) -> list[Gain]:
        """Return the stream from `at` to `end`, where it has no sublayer and these nodes end its
        norms."""
        found: list[Gain] = []
        for node in (*norms, None):
            start, scale = self._scaled(at, self._dominators[node] if node else end)
            if found:
                found[-1].bias.copy_(scale(found[-1].bias))
                found[-1].weight.mul_(scale.weight)
            elif not parts.is_identity(scale):
                found.append(scale)
            if node and (norm := parts.norm(self._graph, start, node)):
                at, found = node, [*found, norm]
            elif node or start is not end:
                raise Unmapped(
                    node or self._chain(start, end)[1],
                    "changes the residual stream, and is neither a norm nor a sublayer with a skip "
                    "connection around it",
                )
        return found

    def _scaled(self, start: Node, end: Node) -> tuple[Node, Gain]:
        """Return the last node that is only `start` with a gain and a bias, and those two."""
        tries = ((x, parts.scale(self._graph, start, x)) for x in self._chain(start, end)[::-1])
        return next((node, scale) for node, scale in tries if scale)

    def _add_last_norms(
        self, decoder: Any, after: nn.Sequential, at: Node, norms: list[Node], end: Node
    ) -> Node:
        """Add the norms after the last block, and return the node that the output layer reads."""
        if not norms:
            return at
        end = self._scaled(norms[-1], end)[0]
        found, block = self._along(at, norms, end), decoder.layers[-1]
        # A sublayer with no norm before it has its own after it.
        own = isinstance(block.ln2 or block.ln1, nn.Identity)
        after.extend(found[:own])
        decoder.ln_out = nn.Sequential(*found[own:])
        return end

    def _add_sublayer(self, blocks: Any, a: Node, b: Node) -> nn.Sequential:
        """Add a sublayer to the blocks, and return the list of what follows it on the stream."""
        graph = self._graph
        inside = graph.between([a], [b])
        groups = [x for x in self._groups if x.z in inside and x.z.number > a.number]
        heads = [x.z for x in groups]
        rest = graph.between([a, *heads], [b])
        hidden = next((x for x in reversed(rest) if not graph.is_affine(x.parents, x)), None)
        sources = [a, *heads, *filter(None, [hidden])]
        written = parts.affine(graph, [[x] for x in sources], [b])
        skip, *weights = written.weight.split([graph.width(x) for x in sources], 1)
        if not close(skip, torch.eye(len(skip), dtype=skip.dtype)):
            raise Unmapped(sources[-1], "has no plain skip connection around it")
        if groups:
            output = parts.linear(torch.cat(weights[: len(heads)], 1), written.bias)
            blocks.append(self._block(a, groups, output))
            if blocks[-1].attn.q.weight.shape != blocks[0].attn.q.weight.shape or (
                blocks[-1].attn.n_heads != blocks[0].attn.n_heads
            ):
                raise Unmapped(heads[0], "has other heads than the first layer, in number or width")
        if hidden:
            if not blocks or blocks[-1].mlp:
                raise Unmapped(hidden, "is an MLP that does not follow attention")
            bias = torch.zeros_like(written.bias) if groups else written.bias
            block, output = blocks[-1], parts.linear(weights[-1], bias)
            base, block.ln2 = self._normed(a, hidden)
            block.mlp, block.is_parallel = parts.mlp(graph, base, hidden, output), bool(groups)
        self._check(blocks[-1], a, b, sources[-1], bool(groups), blocks[-1].mlp if hidden else None)
        return blocks[-1].after_mlp if hidden else blocks[-1].after_attention

    def _block(self, a: Node, groups: list[HeadGroup], output: nn.Linear) -> DecoderBlock:
        self._inputs.append(a)
        queries = dict(self._normed(a, x.q) for x in groups)
        source, memory = self._memory(groups[0].k), None
        others = [self._normed(a, y)[0] for x in groups for y in (x.k, x.v) if source is a]
        if source is not a:
            memory = next(k for k, x in enumerate(self._inputs) if x.number >= source.number)
            if not parts.is_identity(parts.scale(self._graph, source, self._inputs[memory])):
                raise Unmapped(groups[0].z, "attends to something other than a block's input")
        bases = list(queries), list(dict.fromkeys(others or [source]))
        found = attention((self._graph, self._whole), groups, bases, output)
        self._keys = source, groups
        return DecoderBlock(next(iter(queries.values())), found, memory)

    def _memory(self, key: Node) -> Node:
        """Return the point of the stream that a key is made from."""
        return next(x for x in self._chain(self._graph.input, key)[::-1] if x in self._stream)

    def _normed(self, start: Node, end: Node) -> tuple[Node, nn.Module]:
        """Return the norm with which a sublayer's branch begins, and its last node; or no norm."""
        graph = self._graph
        node = next((x for x in self._chain(start, end) if not graph.is_affine([start], x)), None)
        norm = node and parts.norm(graph, start, node)
        return (node, norm) if node and norm else (start, nn.Identity())

    def _check(
        self, block: Any, a: Node, b: Node, part: Node, attends: bool, mlp: MLP | None
    ) -> None:
        graph, length = self._graph, self._graph.length
        rows = {x: graph.random(length, graph.width(a)) for x in (a, self._keys[0])}
        x = found = rows[a][None]
        if attends:
            places, normed = torch.arange(length), block.ln1(x)
            memory = normed if block.memory is None else rows[self._keys[0]][None]
            found = found + block.attn(normed, memory, places[None], places <= places[:, None])[0]
        if mlp:
            found = found + mlp(block.ln2(x))
        unmasked = torch.full([length, 1], int(self._keys[1][0].masked.int().argmin()))
        if not close(found[0], graph.at_positions(rows | {graph.input: unmasked}, [b])):
            kind = "attention, with or without rotary positions" if attends else "an MLP"
            raise Unmapped(part, f"computes something other than {kind}, after at most one norm")
