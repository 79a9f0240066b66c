"""Affine maps and norms, fitted to stretches of a graph and then checked."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.importers.module.graph import Graph, Node, Rows, close
from circuitmatch.models.transformer import Gain, Linear, Norm

Sources = Sequence[Sequence[Node]]
"""Groups of nodes. Those of a group take the same values, and the groups stand side by side."""

_LARGE, _SMALL = 1e8, 1e-3
_LEAST_EPS = 1e-30
_ZERO = 1e-12


def linear(weight: Float[Tensor, "out in"], bias: Float[Tensor, "out"] | None) -> Linear:
    return Linear(weight.contiguous().clone(), unless_zero(bias))


def identity(width: int) -> Linear:
    return Linear(torch.eye(width, dtype=torch.float64), None)


def unless_zero(bias: Tensor | None) -> Tensor | None:
    return None if bias is None or bias.abs().max() < _ZERO else bias.clone()


def bias_of(layer: Linear | Gain) -> Float[Tensor, "out"]:
    assert layer.weight is not None
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def given(graph: Graph, sources: Sources, rows: Rows) -> Mapping[Node, Rows]:
    parts = rows.split([graph.width(group[0]) for group in sources], 1)
    return {node: x for group, x in zip(sources, parts, strict=True) for node in group}


def affine(
    graph: Graph, sources: Sources, targets: Sequence[Node], at: int | None = None
) -> Linear:
    """Return the map that a stretch is if it is affine, read off its values at zero and at unit
    vectors.

    With `at`, it may depend on the position, and this is the map at that one.
    """
    width = sum(graph.width(group[0]) for group in sources)
    if any(graph.axis(x) is None for x in targets):
        at = 0
    size = graph.length if at is None else 1
    units = torch.eye(width + size + 1, width, dtype=torch.float64)
    chunks = (units[k : k + size] for k in range(0, width + 1, size))
    own = slice(None) if at is None else slice(at, at + 1)
    found = torch.cat([graph.at_positions(given(graph, sources, x), targets)[own] for x in chunks])
    # An output that is held at -inf depends on nothing.
    return linear((found[:width] - found[width]).nan_to_num(0).T, found[width])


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
    found = Gain((one - bias).nan_to_num(0), unless_zero(bias))
    return found if fits(graph, [[source]], [target], found) else None


def scaled(graph: Graph, start: Node, end: Node) -> tuple[Node, Gain]:
    """Return the last node on the way to `end` that is only `start` with a gain and a bias, and
    those two. A matrix product ends the search, even if its matrix is diagonal."""
    chain = graph.chain(start, end)
    before = (x for x in chain[::-1] if not any(y.is_product for y in graph.between([start], [x])))
    return next((x, gain) for x in before if (gain := scale(graph, start, x)))


def is_identity(found: Gain | None) -> bool:
    if found is None or found.weight is None or found.bias is not None:
        return False
    return close(found.weight, torch.ones_like(found.weight))


def followed_by(first: Norm, gain: Gain) -> Norm:
    """Return one norm that does what the two do."""
    assert first.weight is not None and gain.weight is not None
    weight, bias = first.weight * gain.weight, unless_zero(gain(bias_of(first)))
    return Norm(weight, bias, first.centres, first.eps, first.is_eps_outside)


def norm(graph: Graph, source: Node, target: Node, size: int | None = None) -> Norm | None:
    """Return the stretch as a LayerNorm or RMSNorm, if it is one.

    With `size`, each run of that many dimensions is normalized alone, and has a row of the gain.
    """
    if (width := graph.width(source)) != graph.width(target):
        return None
    shape = (width,) if size is None else (width // size, size)

    def at(x: Tensor) -> Tensor:
        return graph.at_positions({source: x.reshape(1, -1)}, [target])[0].view(shape)

    # No entry is near zero or near the mean, so each gain can be read.
    x = (torch.arange(shape[-1]).remainder(2).double() * 3 - 1).expand(shape)
    bias = (at(x) + at(-x)) / 2
    for centres, is_outside in product((True, False), (False, True)):
        unit = x - x.mean() * centres
        length = float(unit.square().mean().sqrt())
        full = at(_LARGE * x) - bias
        shrunk = float(full.norm() / (at(_SMALL * x / length) - bias).norm())
        eps = _SMALL * (shrunk - 1) if is_outside else _SMALL**2 * (shrunk**2 - 1)
        eps = max(float(f"{eps:.7g}"), _LEAST_EPS)
        found = Norm(full * length / unit, unless_zero(bias), centres, eps, is_outside)
        if fits(graph, [[source]], [target], _on_rows(found, shape), (1, 0.03, 30)):
            return found
    return None


def _on_rows(layer: Norm, shape: tuple[int, ...]) -> Callable[[Rows], Rows]:
    return lambda rows: layer(rows.unflatten(1, shape)).flatten(1)
