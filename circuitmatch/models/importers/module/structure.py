"""From the graph of a module to the `Transformer` that computes the same.

The residual stream is the chain of nodes that every path from the ids to the logits goes through.
Each link of the chain is affine, a norm, a sublayer with its skip connection, or a hidden layer of
the output.
"""

from itertools import pairwise

import torch
from torch import nn

from circuitmatch.models.importers.module import layers, parts
from circuitmatch.models.importers.module.graph import Graph, Node, Rows, Unmapped, close
from circuitmatch.models.importers.module.scores import head_groups
from circuitmatch.models.importers.module.sublayers import Sublayers
from circuitmatch.models.transformer import MLP, Embedding, Gain, Linear, Norm, Transformer

_SQUASHING = ("_log_softmax", "_softmax", "sigmoid")


class Structure:
    """`graph` is a short pass, and `whole` one that fills the context."""

    def __init__(self, graph: Graph, whole: Graph, n_tokens: int) -> None:
        self._graph, self._whole, self._n_tokens = graph, whole, n_tokens
        self._groups = head_groups(graph, n_tokens)
        # Keys, values and masks may come from earlier in the stream, and do not break the chain.
        graph.find_chains({x.z: [x.q] for x in self._groups})
        self.sublayers = Sublayers(graph, whole, self._groups)
        self.dropped = ""
        """A last softmax or sigmoid, which is left out so that the model gives logits."""

    def transformer(self) -> Transformer:
        graph = self._graph
        stream = [x for x in graph.chain(graph.input, graph.output) if x.dtype.is_floating_point]
        links = [(a, b) for a, b in pairwise(stream) if not graph.is_affine([a], b)]
        last, end = links[-1][1].name if links else "", stream[-1]
        if last in _SQUASHING:
            end = links.pop()[0]
            self.dropped = "" if last == "_log_softmax" else last.strip("_")
        if self._groups[0].z in graph.between((), stream[:1]):
            raise Unmapped(
                stream[0],
                "uses the ids again after attention, so its output does not follow from a residual "
                "stream; leave out any mask on the logits that depends on the tokens",
            )
        if not any(self.sublayers.is_sublayer(*x) for x in links):
            raise Unmapped(self._groups[0].z, "has no effect on the output; is the model trained?")
        tokens, positions = self._embeddings(at := links[0][0])
        first = after = nn.Sequential()
        for a, b in (x for x in links if self.sublayers.is_sublayer(*x)):
            after.extend(self._along(at, a))
            after, at = self.sublayers.add(a, b), b
        rest = layers.stack(graph, at, end)
        if self.sublayers.ends_unnormed and rest and isinstance(rest[0], Norm):
            after.append(rest.pop(0))
        last_norm = rest.pop(0) if rest and isinstance(rest[0], Norm) else None
        before_head, head, after_head = self._output(rest, end)
        return Transformer(
            *(tokens, positions, self.sublayers.blocks, last_norm, head, self._whole.length),
            after_embedding=[*first],
            before_head=before_head,
            after_head=[*after_head, nn.LogSoftmax(-1)] if last == "_log_softmax" else after_head,
        )

    def _embeddings(self, node: Node) -> tuple[Embedding, Embedding | None]:
        def embedded(graph: Graph, own: Node, ids: torch.Tensor) -> Rows:
            return graph.at_positions({graph.input: ids[:, None]}, [own])

        graph, whole, size = self._graph, self._whole, self._graph.length
        (there,) = whole.like(graph, [node])
        positions = embedded(whole, there, torch.zeros(whole.length, dtype=torch.long))
        positions = positions - positions[0]
        if is_positional := bool(positions.any()):
            positions += self._without_tokens(node)
        chunks = torch.arange(self._n_tokens + size).remainder(self._n_tokens).unfold(0, size, size)
        tokens = torch.cat([embedded(graph, node, x) - positions[:size] for x in chunks])
        if not close(tokens[whole.ids] + positions, embedded(whole, there, whole.ids)):
            raise Unmapped(node, "gives an embedding that is not a token's plus a position's")
        return Embedding(tokens[: self._n_tokens]), Embedding(positions) if is_positional else None

    def _without_tokens(self, node: Node) -> Rows:
        """Return the first position's embedding: what is left when the tokens' own are zero."""
        graph = self._graph
        floats = [x for x in graph.between((), [node]) if x.dtype.is_floating_point]
        lookups = [x for x in floats if not any(y.dtype.is_floating_point for y in x.parents)]
        zeros = {x: torch.zeros(x.shape, dtype=torch.float64) for x in lookups}
        return graph.rows(node, graph.run(zeros, [node])[0])[:1].nan_to_num(0)

    def _along(self, start: Node, end: Node) -> list[nn.Module]:
        """Return what is done to the stream between two sublayers."""
        graph = self._graph
        if graph.width(start) != graph.width(end):
            raise Unmapped(end, "changes the width of the residual stream")
        found = layers.stack(graph, start, end)
        if not all(isinstance(x, Gain | Linear) for x in found):
            part = next(x for x in graph.chain(start, end)[::-1] if not graph.is_affine([x], end))
            raise Unmapped(
                graph.chain(part, end)[1],
                "changes the residual stream, and is neither a norm nor a sublayer with a skip "
                "connection around it",
            )
        return found

    def _output(
        self, rest: list[nn.Module], end: Node
    ) -> tuple[list[nn.Module], Linear, list[nn.Module]]:
        """Divide what follows the last norm at its last matrix."""
        matrices = [k for k, x in enumerate(rest) if isinstance(x, Linear | MLP)]
        if not matrices:
            return rest, self._stream_as_logits(end), []
        before, (last, *after) = rest[: matrices[-1]], rest[matrices[-1] :]
        if isinstance(last, Linear):
            return before, last, after
        assert isinstance(last, MLP)
        return [*before, last], parts.identity(last.down.out_features), after

    def _stream_as_logits(self, end: Node) -> Linear:
        """Return the output layer of a model that has none, unless that looks like a slip."""
        width = self._graph.width(end)
        weights = self._graph.unused.items()
        unused = [
            key.removesuffix(".weight") for key, x in weights if x.ndim == 2 and width in x.shape
        ]
        if unused or width != self._n_tokens:
            never = f", and {', '.join(unused[:3])} is never run" if unused else ""
            raise Unmapped(
                self._graph.input,
                f"returns hidden states of width {width} and not logits{never}. Wrap it in a "
                "module whose forward method also applies the output layer",
            )
        return parts.identity(width)
