"""Any activation, as the tensor operations that a module was seen to apply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.importers.module.graph import Graph, Node, close
from circuitmatch.models.transformer.activations import ELEMENTWISE, Activation, Hidden

_REARRANGING = (
    *("view", "_unsafe_view", "reshape", "expand", "squeeze", "unsqueeze", "t", "transpose"),
    *("permute", "clone", "alias", "detach"),
)
SIZES = (0.03, 1, 30, 1_000)
"""Of the inputs on which an activation is tried. Two may differ only far from zero."""


@dataclass(frozen=True)
class _Value:
    """Stands among an operation's arguments for the result of an earlier one, or a constant."""

    key: int | str


class Replayed(nn.Module):
    """Applies the operations from `source` to `target` to any number of rows.

    The nodes in `ones` are taken to be 1, which leaves the activation of a gated layer.
    """

    def __init__(self, graph: Graph, source: Node, target: Node, ones: list[Node]) -> None:
        super().__init__()
        self._steps: list[tuple[Node, list[Any]]] = []
        self._source, self._target = source.number, target.number
        self._ones = [x.number for x in ones]
        for node in graph.between([source, *ones], [target]):
            arguments = [self._argument(graph, node, x) for x in node.arguments]
            self._steps.append((node.detached(), arguments))

    def forward(self, x: Hidden) -> Hidden:
        rows = x.reshape(-1, x.shape[-1])
        values: dict[int | str, Any] = {self._source: rows}
        values.update(self.named_buffers())
        values |= {number: torch.ones_like(rows) for number in self._ones}
        for node, arguments in self._steps:
            given = [values[y.key] if isinstance(y, _Value) else y for y in arguments]
            values[node.number] = _applied(node, given, x.dtype)
        return values[self._target].view(x.shape)

    def _argument(self, graph: Graph, node: Node, x: Any) -> Any:
        if isinstance(x, Node):
            return _Value(x.number)
        if not isinstance(x, Tensor):
            return x
        # A constant may differ between units, as the slopes of a PReLU do.
        row = x.reshape(()) if x.numel() == 1 else graph.rows(node, x.expand(node.shape))[0]
        self.register_buffer(name := f"constant{len(self._buffers)}", row.clone())
        return _Value(name)


def _applied(node: Node, given: list[Any], dtype: torch.dtype) -> Tensor:
    if node.name in _REARRANGING:
        return given[0]
    if node.name == "_to_copy":
        return given[0].to(dtype if node.dtype.is_floating_point else node.dtype)
    return node.applied(given)


def activation(
    graph: Graph, source: Node, target: Node, up: Node | None = None
) -> Activation | None:
    """Return the function by which `target` follows from `source`, unit by unit, if it does.

    With `up`, the target must be that function times this node.
    """
    given = [source] if up is None else [source, up]
    inside = graph.between(given, [target])
    is_mixed = any(x.is_product or x.shape.numel() != target.shape.numel() for x in inside)
    if is_mixed or any(graph.input in x.parents for x in inside):
        return None
    samples = [{x: size * _rows(graph, target) for x in given} for size in SIZES]
    try:
        function = Replayed(graph, source, target, given[1:]).double()
        if not all(_gives(graph, function, rows, target) for rows in samples):
            return None
    except (RuntimeError, IndexError):  # An operation along an axis is no activation.
        return None
    for name, known in ELEMENTWISE.items():
        if all(close(known(rows[source]), function(rows[source])) for rows in samples):
            return Activation(name, known)
    return Activation(target.name, function)


def _rows(graph: Graph, node: Node) -> Float[Tensor, "cell unit"]:
    return graph.random(graph.length, graph.width(node))


def _gives(graph: Graph, function: Replayed, rows: Mapping[Node, Tensor], target: Node) -> bool:
    """Whether the function gives the target's last row, from that row alone."""
    source, *others = (x[-1:] for x in rows.values())
    found = function(source) * others[0] if others else function(source)
    return close(found, graph.at_positions(rows, [target])[-1:])
