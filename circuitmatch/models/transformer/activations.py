"""The activations that have names."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.errors import ModelError, suggest

Hidden = Float[Tensor, "*cell unit"]

ELEMENTWISE: dict[str, Callable[[Hidden], Hidden]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "linear": lambda x: x,
}
_FUNCTIONS = ELEMENTWISE | {"solu": lambda x: x * x.softmax(-1)}
_SYNONYMS = {
    "gelu_fast": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "swish": "silu",
    "solu_ln": "solu",
}
_SLOPE = -math.sqrt(8 / math.pi) / math.log(2)


class Activation(nn.Module):
    """`name` is how a config would say it."""

    def __init__(self, name: str, function: Callable[[Hidden], Hidden]) -> None:
        super().__init__()
        self.name, self.function = name, function

    def forward(self, x: Hidden, may_overwrite: bool = False) -> Hidden:
        is_plain = x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
        if may_overwrite and is_plain and self.function is ELEMENTWISE["gelu_new"]:
            return _gelu_in_place(x)
        return self.function(x)


def named(name: str) -> Activation:
    """Return the activation that HookedTransformer or Hugging Face calls so."""
    own = _SYNONYMS.get(name, name)
    if own in _FUNCTIONS:
        return Activation(name, _FUNCTIONS[own])
    # The library takes seconds to import, and few models need it.
    from transformers.activations import ACT2FN

    if name not in ACT2FN:
        raise ModelError(f"there is no activation {name}{suggest(name, [*_FUNCTIONS, *ACT2FN])}")
    return Activation(name, ACT2FN[name])


def _gelu_in_place(x: Hidden) -> Hidden:
    """Apply the tanh GELU as x / (1 + 2^u), which a CPU computes twice as fast."""
    exponent = torch.addcmul(x.new_tensor(_SLOPE), x, x, value=0.044715 * _SLOPE).mul_(x)
    return x.div_(exponent.exp2_().add_(1))
