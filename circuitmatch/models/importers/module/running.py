"""A private copy of a user's module, run on rows of ids whatever its own conventions are."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_finite, check_logits, check_sizes, rounding_of
from circuitmatch.models.importers.module.graph import Graph
from circuitmatch.models.importers.module.hosting import plainly, private_copy

MAX_CONTEXT = 2_048
"""A module that takes inputs of any length is mapped up to this one."""
_MAX_TOKENS = 1_000_000
_SHORT = (13, 11, 7, 5, 3, 2)


class Subject:
    """Finds what the module takes by trying it: the layout, the lengths and the number of ids."""

    def __init__(self, module: nn.Module, name: str, longest: int) -> None:
        self.name, self._original = name, module
        self.module = private_copy(module, name)
        check_finite(self.module, name)
        self._is_position_first, self._error = False, ""
        self._axis: int | None = None
        sizes = {n for x in (*module.parameters(), *module.buffers()) for n in x.shape}
        # A length that is no size of a weight is not mistaken for one. Some modules take only one.
        lengths = [*sorted(_SHORT, key=sizes.__contains__), *sorted(sizes - {1})]
        found = next((n for n in lengths if n <= longest and self.takes(n)), None)
        if not found:
            raise ModelError(
                f"{name} must map a tensor of token ids, and nothing else, to logits, but that "
                f"gave {self._error}. If it needs a mask or more, wrap it in a module that makes it"
            )
        self.length = found
        self.n_tokens = 1 + _largest(0, _MAX_TOKENS, lambda x: self.takes(found, x))
        check_sizes(None, self.n_tokens, name)
        self._check_outputs()
        self._is_position_first = not self._mixes(found)
        self._axis = None
        if self._is_position_first and not (self.takes(found) and self._mixes(found)):
            self._is_position_first = False
        self._find_axis(found)
        self.n_ctx = _largest(found, longest, self.takes)

    def logits(self, ids: Int[Tensor, "pos"]) -> Float[Tensor, "at logit"]:
        """Return the logits at every position, or at the last if the module gives no more."""
        with plainly():
            return self._logits(ids, self.module)

    def rounding(self, ids: Int[Tensor, "pos"]) -> float:
        return rounding_of(lambda: self.logits(ids), self.module, self.logits(ids))

    def _logits(self, ids: Int[Tensor, "pos"], module: Any) -> Float[Tensor, "at logit"]:
        found = self._output(ids, module)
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
        with plainly():
            self._logits(ids, module)
        with plainly(shows_heads=True):
            return Graph(module, lambda x: self._logits(x, module), ids)

    def takes(self, length: int, token: int = 0) -> bool:
        try:
            self.logits(torch.full([length], token))
        except Exception as error:  # The user's code may raise anything.
            self._error = self._error or f"{type(error).__name__}: {brief(error)}"
            return False
        return True

    def _check_outputs(self) -> None:
        # An input that starts with padding may give NaN in a sound model, but not every input.
        rows = [torch.full([self.length], token) for token in (0, self.n_tokens - 1)]
        ids = next((x for x in rows if not self.logits(x).isnan().any()), rows[0])
        check_logits(self.logits(ids), self.name)
        if not self.logits(ids).equal(self.logits(ids)):
            raise ModelError(
                f"{self.name} gives other logits on each run, even after eval(); give F.dropout "
                "training=self.training, and scaled_dot_product_attention no dropout_p there"
            )

    def _find_axis(self, length: int) -> None:
        with plainly():
            shape = self._output(torch.zeros(length, dtype=torch.long), self.module).shape
        self._axis = shape.index(length) if length in shape else None

    def _mixes(self, length: int) -> bool:
        """Whether a token reaches later positions. It does not if they were read as a batch."""
        self._find_axis(length)
        ids = torch.arange(length).remainder(2)
        old, new = (self.logits(x)[1 - length :] for x in (ids, torch.cat([ids[1:2], ids[1:]])))
        return not torch.allclose(old, new, atol=1e-6)


def _largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    if holds(high):
        return high
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda x: not holds(x))
