"""What a module computes from its token ids, as a graph of tensor operations that can be rerun.

Any node can be given a value and any later one read, so a part is known by its behaviour, however
its tensors are named and laid out.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from typing import Any

import networkx as nx
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.fx.node import map_aggregate

# PyTorch documents this class here alone, so `pyproject.toml` bounds its version.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

Rows = Float[Tensor, "cell width"]

_HELD = 1e8
_VIEWS = ("view", "_unsafe_view")
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}


class Unmapped(Exception):
    """A part of a module that has no place in a transformer as we know it."""

    def __init__(self, node: "Node", fault: str) -> None:
        super().__init__(f"{node.part} {fault}")


@dataclass(eq=False)
class Node:
    """A tensor that depends on the ids. All other tensors are constants among its `arguments`."""

    number: int
    shape: torch.Size
    dtype: torch.dtype
    part: str
    """The submodule that computed it, for messages."""
    operation: Any = None
    arguments: list[Any] = field(default_factory=list)
    layout: Any = None
    output: int = 0

    @property
    def name(self) -> str:
        return self.operation.overloadpacket.__name__ if self.operation else "ids"

    @property
    def parents(self) -> list["Node"]:
        return [x for x in self.arguments if isinstance(x, Node)]

    @property
    def factors(self) -> list[Any]:
        """The two sides of a matrix product, or nothing."""
        return [self.arguments[k] for k in _PRODUCTS.get(self.name, ())]

    @property
    def is_product(self) -> bool:
        return self.name in _PRODUCTS or self.name == "convolution"

    def detached(self) -> "Node":
        """Return the operation alone, which keeps no part of the graph alive."""
        return replace(self, arguments=[])

    @cached_property
    def _precise(self) -> list[Any]:
        return [*map(_widened, self.arguments)]

    def compute(self, values: Mapping["Node", Tensor]) -> Tensor:
        """Run the node in double precision, so that a part's form can be told from a near one."""
        return self.applied([values[x] if isinstance(x, Node) else x for x in self._precise])

    def applied(self, given: list[Any]) -> Tensor:
        """Run the node's operation on these arguments."""
        rest = iter(given)
        args, kwargs = map_aggregate(self.layout, lambda _: next(rest))
        if self.name.endswith("_"):
            # Some of PyTorch's own functions, such as one_hot, still work in place.
            args = (args[0].clone(), *args[1:])
        # A value that is given need not have the strides of the one that was recorded.
        is_view = self.name in _VIEWS and isinstance(args[1], list)
        result = (torch.reshape if is_view else self.operation)(*args, **kwargs)
        return result if isinstance(result, Tensor) else result[self.output]


class Graph:
    """One pass over one sequence. `call` runs `module` on a row of ids."""

    def __init__(
        self, module: nn.Module, call: Callable[[Tensor], Tensor], ids: Int[Tensor, "pos"]
    ) -> None:
        recorder = _Recorder(module, ids)
        with recorder:
            # Operations in place, and through views, become pure ones.
            logits = torch.func.functionalize(call)(ids)
        self.nodes, self.ids, self.length = recorder.nodes, ids, len(ids)
        self.input, self.output = self.nodes[0], recorder.known.get(logits, self.nodes[0])
        self.unused = {
            name: x for name, x in module.named_parameters() if id(x) not in recorder.constants
        }
        """The weights that the pass never touched."""
        self._axes: dict[Node, int | None] = {}
        self._twins: dict[Node, Node] = {}
        self._dominators: dict[Node, Node] = {}
        self._generator = torch.Generator().manual_seed(0)

    def between(self, given: Collection[Node], wanted: Sequence[Node]) -> list[Node]:
        """Return the nodes that are computed on the way from `given` to `wanted`, in order."""
        found, rest = set(), list(wanted)
        while rest:
            if (node := rest.pop()) not in found and node not in given and node.operation:
                found.add(node)
                rest += node.parents
        return sorted(found, key=lambda x: x.number)

    def find_chains(self, parents: Mapping[Node, list[Node]]) -> None:
        """Work out what `chain` returns. These nodes are taken to have only these parents."""
        edges = [(y, x) for x in self.nodes for y in parents.get(x, x.parents)]
        self._dominators = nx.immediate_dominators(nx.DiGraph(edges), self.input)

    def chain(self, start: Node, end: Node) -> list[Node]:
        """Return the nodes from `start` to `end` that every path to `end` goes through."""
        found = [end]
        while found[-1].number > start.number:
            found.append(self._dominators[found[-1]])
        return found[::-1]

    def run(self, given: Mapping[Node, Tensor], wanted: Sequence[Node]) -> list[Tensor]:
        values = {self.input: self.ids, **given}
        for node in self.between(given, wanted):
            values[node] = node.compute(values)
        return [values[x] for x in wanted]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def is_affine(self, sources: Collection[Node], target: Node) -> bool:
        if not all(x.dtype.is_floating_point for x in sources):
            return False
        one, other = ({x: self.random(*x.shape) for x in sources} for _ in range(2))
        middle = {x: (one[x] + other[x]) / 2 for x in sources}
        a, b, between = (self.run(x, [target])[0] for x in (one, other, middle))
        return a.dtype != torch.bool and close(between, (a + b) / 2)

    def axis(self, node: Node) -> int | None:
        """Return the axis of the positions, or None if the node has the last position alone."""
        if node not in self._axes:
            axes = [k for k, size in enumerate(node.shape) if size == self.length]
            if len(axes) > 1:
                # A change of the last token changes the last position, and no other.
                ids = torch.cat([self.ids[:-1], self.ids[-1:].sub(1).abs()])
                old, new = (self.run({self.input: x}, [node])[0] for x in (self.ids, ids))
                axes.sort(key=lambda k: float((new - old).movedim(k, 0)[:-1].abs().sum()))
            self._axes[node] = axes[0] if axes else None
        return self._axes[node]

    def width(self, node: Node) -> int:
        return node.shape.numel() // (1 if self.axis(node) is None else self.length)

    def at_positions(self, given: Mapping[Node, Rows], wanted: Sequence[Node]) -> Rows:
        """Run as `run` does, with one row a position, and the wanted nodes side by side."""
        values = self.run({x: self._laid_out(x, rows) for x, rows in given.items()}, wanted)
        return torch.cat([*map(self.rows, wanted, values)], 1)

    def rows(self, node: Node, value: Tensor) -> Rows:
        """Return a value of the node with one row a position."""
        if (axis := self.axis(node)) is None:
            return value.reshape(1, -1)
        return value.movedim(axis, 0).reshape(self.length, -1)

    def like(self, other: "Graph", nodes: Sequence[Node]) -> list[Node]:
        """Return our nodes that stand where these do in a pass of the same module at another
        length."""
        if not self._twins:
            # A module may take a step, such as scaling its queries, on long inputs alone.
            theirs, ours = (x.between((), [x.output]) for x in (other, self))
            one, two = ([(x.part, x.name) for x in own] for own in (theirs, ours))
            for a, b, size in SequenceMatcher(None, one, two, autojunk=False).get_matching_blocks():
                self._twins |= zip(theirs[a : a + size], ours[b : b + size], strict=True)
        for node in (x for x in nodes if x not in self._twins):
            raise Unmapped(node, "computes in other ways at different lengths")
        self.copy_axes(other, {self._twins[x]: x for x in nodes})
        return [self._twins[x] for x in nodes]

    def copy_axes(self, other: "Graph", twins: Mapping[Node, Node]) -> None:
        """Take the axes of our nodes from the other graph's, where no size is mistaken for them."""
        self._axes |= {ours: other.axis(theirs) for ours, theirs in twins.items()}

    def _laid_out(self, node: Node, rows: Tensor) -> Tensor:
        if (axis := self.axis(node)) is None:
            return rows[-1].reshape(node.shape)
        rest = [size for k, size in enumerate(node.shape) if k != axis]
        return rows.expand(self.length, -1).reshape(self.length, *rest).movedim(0, axis)


def close(a: Tensor, b: Tensor, tolerance: float = 2e-6) -> bool:
    """Whether two tensors agree, by default to about single precision, that of the module's
    constants. Entries that are infinite, or held at a huge value, do not set the scale."""
    if a.shape != b.shape:
        return False
    scale = float(b.abs().nan_to_num(0).where(b.abs() < _HELD, 0).max())
    return torch.allclose(a, b.to(a), tolerance, tolerance * scale + 1e-12, equal_nan=True)


def _widened(x: Any) -> Any:
    dtype = x.dtype if isinstance(x, Tensor) else x
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        return x
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return x.to(wide) if isinstance(x, Tensor) else wide


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True
    """They are then shown to us, and can be refused by name."""

    def __init__(self, module: nn.Module, ids: Tensor) -> None:
        super().__init__()
        self._parts = [f"the forward method of {type(module).__name__}"]
        self.nodes = [Node(0, ids.shape, ids.dtype, self._parts[0])]
        self.known = WeakTensorKeyDictionary({ids: self.nodes[0]})
        self.constants: set[int] = set()
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(self._enter, name))
                part.register_forward_hook(self._leave)

    def _enter(self, name: str, part: nn.Module, _: object) -> None:
        self._parts.append(f"{name} ({type(part).__name__})")

    def _leave(self, *_: object) -> None:
        self._parts.pop()

    def _spelled_out(self, func: Any, args: Any) -> Callable[..., Tensor] | None:
        """Return a function that does in plain steps what this operation does at once, if it hides
        a part of a transformer."""
        aten, length = torch.ops.aten, self.nodes[0].shape[0]
        if func is aten.bmm.default and all(x in self.known for x in args):
            heads, rest = divmod(args[0].shape[1], length)
            is_stacked = heads > 1 and not rest and length in args[1].shape[1:]
            return partial(_head_by_head, heads) if is_stacked else None
        if func is aten.baddbmm.default:
            return _product_plus_mask
        return _gated if func is aten.glu.default else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):
            raise Unmapped(
                replace(self.nodes[0], part=self._parts[-1]),
                f"calls {func}, whose steps cannot be recorded; for an analysis, write it with "
                "plain operations, such as scaled_dot_product_attention with an attn_mask",
            )
        if spelled_out := self._spelled_out(func, args):
            with self:
                return spelled_out(*args, **(kwargs or {}))
        leaves: list[Any] = []
        layout = map_aggregate((args, kwargs or {}), leaves.append)
        self.constants |= {id(x) for x in leaves if isinstance(x, nn.Parameter)}
        leaves = [self.known.get(x, x) if isinstance(x, Tensor) else x for x in leaves]
        if (name := func.overloadpacket.__name__).endswith("_") and isinstance(leaves[0], Tensor):
            leaves[0] = leaves[0].clone()
        result = func(*args, **(kwargs or {}))
        is_zeroed = name == "mul" and not isinstance(args[1], Tensor) and args[1] == 0
        takes_shape = name.endswith("_like") or name.startswith("new_") or is_zeroed
        if any(isinstance(x, Node) for x in leaves) and not takes_shape:
            for k, x in enumerate(result if isinstance(result, tuple | list) else [result]):
                if isinstance(x, Tensor):
                    about = len(self.nodes), x.shape, x.dtype, self._parts[-1]
                    self.nodes.append(Node(*about, func, leaves, layout, k))
                    self.known[x] = self.nodes[-1]
        return result


def _head_by_head(heads: int, stacked: Tensor, shared: Tensor) -> Tensor:
    """Multiply as `bmm` does, where einsum has stacked the rows of heads that share their keys."""
    each = stacked.reshape(len(stacked) * heads, -1, stacked.shape[2])
    copies = shared[:, None].expand(-1, heads, -1, -1).flatten(0, 1)
    return each.bmm(copies).view(*stacked.shape[:2], -1)


def _product_plus_mask(
    mask: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = alpha * left.bmm(right)
    return product + beta * mask if beta else product


def _gated(x: Tensor, dim: int = -1) -> Tensor:
    up, gate = x.chunk(2, dim)
    return up * gate.sigmoid()
