"""Parts that work on one position at a time, fitted to stretches of a graph and then checked."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.modules.decoder import ACTIVATIONS, MLP, Gain, Norm
from circuitmatch.models.modules.graph import Graph, Node, Rows, Unmapped, close

Sources = Sequence[Sequence[Node]]
"""Groups of nodes. Those of a group take the same values, and the groups stand side by side."""

_LARGE, _SMALL = 1e8, 1e-3
_LEAST_EPS = 1e-30


def linear(weight: Float[Tensor, "out in"], bias: Float[Tensor, "out"]) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias.clone())
    return layer


def given(graph: Graph, sources: Sources, rows: Rows) -> Mapping[Node, Rows]:
    parts = rows.split([graph.width(group[0]) for group in sources], 1)
    return {node: x for group, x in zip(sources, parts, strict=True) for node in group}


def affine(
    graph: Graph, sources: Sources, targets: Sequence[Node], at_first: bool = False
) -> nn.Linear:
    """Return the map that a stretch is if it is affine, read off its values at zero and at unit
    vectors.

    With `at_first`, it may depend on the position, and this is the map at the first.
    """
    width = sum(graph.width(group[0]) for group in sources)
    at_first |= any(graph.axis(x) is None for x in targets)
    size = 1 if at_first else graph.length
    units = torch.eye(width + size + 1, width, dtype=torch.float64)
    chunks = (units[k : k + size] for k in range(0, width + 1, size))
    found = torch.cat(
        [graph.at_positions(given(graph, sources, x), targets)[:size] for x in chunks]
    )
    return linear((found[:width] - found[width]).T, found[width])


def fits(
    graph: Graph,
    sources: Sources,
    targets: Sequence[Node],
    function: Callable[[Rows], Rows],
    sizes: Sequence[float] = (1,),
) -> bool:
    """Whether the stretch computes the function, on random inputs of these sizes."""
    width = sum(graph.width(group[0]) for group in sources)
    for size in sizes:
        rows = size * graph.random(graph.length, width)
        found = graph.at_positions(given(graph, sources, rows), targets)
        if not close(function(rows)[-len(found) :], found):
            return False
    return True


def scale(graph: Graph, source: Node, target: Node) -> Gain | None:
    """Return the stretch as a gain and a bias for each dimension, if it is that."""
    if (width := graph.width(source)) != graph.width(target):
        return None
    zero = torch.zeros(1, width, dtype=torch.float64)
    bias, one = (graph.at_positions({source: x}, [target])[0] for x in (zero, zero + 1))
    found = Gain(one - bias, bias.clone())
    return found if fits(graph, [[source]], [target], found) else None


def is_identity(found: Gain | None) -> bool:
    return found is not None and close(found(one := torch.eye(len(found.bias)).double()), one)


def norm(graph: Graph, source: Node, target: Node) -> Norm | None:
    """Return the stretch as a LayerNorm or RMSNorm, if it is one."""
    if (width := graph.width(source)) != graph.width(target):
        return None

    def at(x: Float[Tensor, "d"]) -> Float[Tensor, "d"]:
        return graph.at_positions({source: x[None]}, [target])[0]

    # No entry is near zero or near the mean, so each gain can be read.
    x = torch.arange(width).remainder(2).double() * 3 - 1
    bias = (at(x) + at(-x)) / 2
    for centres, is_outside in product((True, False), (False, True)):
        unit = x - x.mean() * centres
        size = float(unit.square().mean().sqrt())
        full = at(_LARGE * x) - bias
        shrunk = float(full.norm() / (at(_SMALL * x / size) - bias).norm())
        eps = _SMALL * (shrunk - 1) if is_outside else _SMALL**2 * (shrunk**2 - 1)
        found = Norm(full * size / unit, bias, centres, max(eps, _LEAST_EPS), is_outside)
        if fits(graph, [[source]], [target], found, (1, 0.03)):
            return found
    return None


def hidden_layer(graph: Graph, base: Node, hidden: Node) -> tuple[list[nn.Linear], str, float]:
    """Return an MLP's input maps and activation, and by what constant `hidden` exceeds that."""
    nodes = [base, *graph.between([base], [hidden])]
    inputs = [x for x in nodes if x.shape.numel() == hidden.shape.numel()]
    inputs = [x for x in inputs if x.dtype.is_floating_point and graph.is_affine([base], x)]
    rows = graph.random(graph.length, graph.width(base))
    # Small weights would hide the difference between two activations.
    rows /= graph.at_positions({base: rows}, inputs[-1:] or [base]).std().clamp(min=1e-6)
    wanted, *values = (graph.at_positions({base: rows}, [x]) for x in (hidden, *inputs))
    numbers = range(len(inputs))
    for chosen in (*product(numbers), *product(numbers, numbers)):
        for name, activation in ACTIVATIONS.items():
            found = activation(values[chosen[0]]) * (values[chosen[1]] if chosen[1:] else 1)
            gain = float((found * wanted).sum() / found.square().sum())
            if close(gain * found, wanted):
                return [affine(graph, [[base]], [inputs[k]]) for k in chosen], name, gain
    raise Unmapped(
        hidden,
        f"computes {hidden.name} where an MLP has one hidden layer, perhaps gated, with one of "
        f"the activations {', '.join(ACTIVATIONS)}",
    )


def mlp(graph: Graph, base: Node, hidden: Node, output: nn.Linear) -> MLP:
    maps, activation, gain = hidden_layer(graph, base, hidden)
    return MLP([*maps, linear(output.weight * gain, output.bias)], activation)
