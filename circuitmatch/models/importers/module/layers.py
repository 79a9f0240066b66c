"""Stretches of a graph that work on one position at a time: MLPs, and what follows the blocks."""

from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import TypeVar

from torch import nn

from circuitmatch.models.importers.module import parts
from circuitmatch.models.importers.module.elementwise import activation
from circuitmatch.models.importers.module.graph import Graph, Node, Unmapped
from circuitmatch.models.transformer import MLP, Gain, Linear, Norm, activations
from circuitmatch.models.transformer.activations import Activation

T = TypeVar("T")


@dataclass(frozen=True)
class _Gated:
    """A gated hidden layer, which waits for the matrix that follows it."""

    gate: Linear
    activation: Activation
    up: Linear


def stack(graph: Graph, start: Node, end: Node) -> list[nn.Module]:
    """Return the stretch as affine maps, norms and activations, one after another."""
    found: list[nn.Module] = []
    gated: _Gated | None = None
    for step in _steps(graph, start, end):
        if isinstance(step, Linear) and gated:
            found.append(MLP(gated.up, gated.activation, step, gated.gate))
        elif gated:
            found.append(_closed(gated))
        if isinstance(step, nn.Module) and not (gated and isinstance(step, Linear)):
            found.append(step)
        gated = step if isinstance(step, _Gated) else None
    return [*found, _closed(gated)] if gated else found


def mlp(graph: Graph, base: Node, hidden: Node, down: Linear) -> MLP:
    """Return the MLP that reads `base`, and whose last matrix reads `hidden`."""
    steps = _steps(graph, base, hidden)
    if steps and isinstance(first := steps[0], _Gated):
        gate, function, up, rest = first.gate, first.activation, first.up, steps[1:]
    else:
        # With no hidden layer it is linear, and with no first matrix it has the identity there.
        gate, rest = None, steps
        up = _take(rest, Linear) or parts.identity(graph.width(base))
        function = _take(rest, Activation) or activations.named("linear")
    inner = [_closed(x) if isinstance(x, _Gated) else x for x in rest]
    return MLP(up, function, down, gate, nn.Sequential(*inner) if inner else None)


def _take(steps: list, kind: type[T]) -> T | None:
    return steps.pop(0) if steps and isinstance(steps[0], kind) else None


def _closed(gated: _Gated) -> MLP:
    return MLP(gated.up, gated.activation, parts.identity(gated.up.out_features), gated.gate)


def _steps(graph: Graph, start: Node, end: Node) -> list[nn.Module | _Gated]:
    chain = [x for x in graph.chain(start, end) if x.dtype.is_floating_point]
    links = [(a, b) for a, b in pairwise(chain) if not graph.is_affine([a], b)]
    found: list[nn.Module | _Gated] = []
    at = start
    for k, (a, b) in enumerate(links):
        if b.number <= at.number:
            continue
        at = _absorb_gain(graph, found, at, a)
        if normed := _norm(graph, at, a, b):
            found += [*_affine(graph, at, normed[0]), normed[1]]
        elif own := _longest_activation(graph, a, [y for _, y in links[k:]]):
            found += [*_affine(graph, at, a), own[1]]
            b = own[0]
        else:
            found.append(_gated(graph, at, b))
        at = b
    at = _absorb_gain(graph, found, at, end)
    return [*found, *_affine(graph, at, end)]


def _norm(graph: Graph, at: Node, a: Node, b: Node) -> tuple[Node, Norm] | None:
    """Return the norm that a link ends, with its first node.

    A LayerNorm that is written out starts before the link, since taking off the mean is affine.
    """
    last_product = next((x for x in graph.chain(at, a)[::-1] if x.is_product), at)
    for start in dict.fromkeys([parts.scaled(graph, last_product, a)[0], a]):
        if norm := parts.norm(graph, start, b):
            return start, norm
    return None


def _absorb_gain(graph: Graph, found: list, at: Node, end: Node) -> Node:
    """Give a norm that was written out its gain and bias, and return the node after those."""
    if not found or not isinstance(found[-1], Norm):
        return at
    at, gain = parts.scaled(graph, at, end)
    found[-1] = parts.followed_by(found[-1], gain)
    return at


def _affine(graph: Graph, start: Node, end: Node) -> list[Gain | Linear]:
    has_matrix = any(x.is_product for x in graph.between([start], [end]))
    if not has_matrix and (gain := parts.scale(graph, start, end)):
        return [] if parts.is_identity(gain) else [gain]
    layer = parts.affine(graph, [[start]], [end])
    if not parts.fits(graph, [[start]], [end], layer):
        raise Unmapped(end, "mixes positions outside attention, or treats them differently")
    return [layer]


def _longest_activation(
    graph: Graph, source: Node, targets: list[Node]
) -> tuple[Node, Activation] | None:
    """Return the last of these nodes that is an activation of the source, and that activation."""
    found = None
    for target in targets:
        if found and parts.norm(graph, graph.chain(source, target)[-2], target):
            break
        if graph.width(source) != graph.width(target):
            break
        if not (function := activation(graph, source, target)):
            break
        found = target, function
    return found


def _gated(graph: Graph, base: Node, hidden: Node) -> _Gated:
    inputs = [x for x in graph.between([base], [hidden]) if x.shape.numel() == hidden.shape.numel()]
    inputs = [x for x in inputs if x.dtype.is_floating_point and graph.is_affine([base], x)]
    for gate, up in permutations(inputs[::-1], 2):
        if function := activation(graph, gate, hidden, up):
            gate_map, up_map = (parts.affine(graph, [[base]], [x]) for x in (gate, up))
            return _Gated(gate_map, function, up_map)
    raise Unmapped(
        hidden,
        f"computes {hidden.name}, which is neither a norm nor a hidden layer with an elementwise "
        "activation, perhaps gated",
    )
