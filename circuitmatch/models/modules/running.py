"""A private copy of a user's module, run on rows of ids whatever its own conventions are."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.modules.graph import Graph

MAX_CONTEXT = 2_048
"""A module that takes inputs of any length is mapped up to this one."""
_MAX_TOKENS = 1_000_000
_SHORT = (13, 11, 7, 5, 3, 2)


class Subject:
    """Finds what the module takes by trying it: the layout, the lengths and the number of ids."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name, self._original = name, module
        self.module = private_copy(module, name)
        self._is_position_first, self._error = False, ""
        self._axis: int | None = None
        sizes = {n for x in (*module.parameters(), *module.buffers()) for n in x.shape}
        # A length that is no size of a weight is not mistaken for one. Some modules take only one.
        lengths = [*sorted(_SHORT, key=sizes.__contains__), *sorted(sizes - {1})]
        found = next((n for n in lengths if n <= MAX_CONTEXT and self._takes(n)), None)
        if not found:
            raise ModelError(
                f"{name} must map a tensor of token ids, and nothing else, to logits, but that "
                f"gave {self._error}. If it needs a mask or more, wrap it in a module that makes it"
            )
        self.length, self._is_position_first = found, not self._mixes(found)
        self._axis = None
        if self._is_position_first and not (self._takes(found) and self._mixes(found)):
            self._is_position_first = False
        self._find_axis(found)
        self.n_ctx = _largest(found, MAX_CONTEXT, self._takes)
        self.n_tokens = 1 + _largest(0, _MAX_TOKENS, lambda x: self._takes(found, x))

    def logits(self, ids: Int[Tensor, "pos"], module: Any = None) -> Float[Tensor, "at logit"]:
        """Return the logits at every position, or at the last if the module gives no more."""
        found = self._output(ids, self.module if module is None else module)
        if self._axis is None:
            return found.reshape(1, -1)
        # A module may crop a long input, and say nothing.
        return found.movedim(self._axis, 0).unflatten(0, (len(ids), 1)).reshape(len(ids), -1)

    def _output(self, ids: Int[Tensor, "pos"], module: Any) -> Tensor:
        found = module(ids[:, None] if self._is_position_first else ids[None])
        if isinstance(found, Mapping):
            found = found["logits"] if "logits" in found else next(iter(found.values()))
        found = getattr(found, "logits", found)
        if isinstance(found, tuple | list):
            found = next(x for x in found if isinstance(x, Tensor) and x.ndim)
        if not found.is_floating_point():
            raise TypeError(f"an output of type {found.dtype}")
        return found

    def random(self, length: int, seed: int = 0) -> Int[Tensor, "pos"]:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.n_tokens, (length,), generator=generator)

    def graph(self, length: int) -> Graph:
        # Recording leaves its own kind of tensor in whatever the module caches.
        module, ids = private_copy(self._original, self.name), self.random(length)
        self.logits(ids, module)
        return Graph(module, lambda x: self.logits(x, module), ids)

    def _takes(self, length: int, token: int = 0) -> bool:
        try:
            self.logits(torch.full([length], token))
        except Exception as error:  # The user's code may raise anything.
            self._error = self._error or f"{type(error).__name__}: {brief(error)}"
            return False
        return True

    def _find_axis(self, length: int) -> None:
        shape = self._output(torch.zeros(length, dtype=torch.long), self.module).shape
        self._axis = shape.index(length) if length in shape else None

    def _mixes(self, length: int) -> bool:
        """Whether a token reaches later positions. It does not if they were read as a batch."""
        self._find_axis(length)
        ids = torch.arange(length).remainder(2)
        old, new = (self.logits(x)[1 - length :] for x in (ids, torch.cat([ids[1:2], ids[1:]])))
        return not torch.allclose(old, new, atol=1e-6)


def private_copy(module: nn.Module, name: str) -> Any:
    """Copy the module to the CPU, in single precision and without dropout."""
    try:
        with _Detaching():
            return copy.deepcopy(module).cpu().float().eval()
    except Exception as error:  # The user's attributes may raise anything.
        raise ModelError(f"{name} cannot be copied, to leave it as it is: {brief(error)}") from None


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Turn off fused and compiled kernels, which would hide the heads."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    if holds(high):
        return high
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda x: not holds(x))


class _Detaching(TorchFunctionMode):
    """A module may keep an activation of its last pass, which PyTorch refuses to copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
