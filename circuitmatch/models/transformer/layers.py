"""The parts of a transformer that work on one position at a time.

Each is made from tensors that it does not copy, so it follows the model that they belong to.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuitmatch.models.transformer.activations import Activation

Stream = Float[Tensor, "*cell d"]


def _hold(module: nn.Module, **weights: Tensor | None) -> None:
    for name, weight in weights.items():
        if weight is None or isinstance(weight, nn.Parameter):
            module.register_parameter(name, weight)
        elif weight.requires_grad:
            # A view of a parameter that is being trained. As a parameter it would lose that link.
            module.register_buffer(name, weight)
        else:
            module.register_parameter(name, nn.Parameter(weight, requires_grad=False))


class Linear(nn.Linear):
    def __init__(self, weight: Float[Tensor, "out in"], bias: Float[Tensor, "out"] | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        _hold(self, weight=weight, bias=bias)


class Embedding(nn.Embedding):
    def __init__(self, table: Float[Tensor, "row d"]) -> None:
        super().__init__(len(table), table.shape[1], _weight=table.detach())
        del self.weight
        _hold(self, weight=table)


class Gain(nn.Module):
    """A gain and a bias for each dimension. Either may be missing."""

    weight: Float[Tensor, "*head d"] | None
    bias: Float[Tensor, "*head d"] | None

    def __init__(self, weight: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        _hold(self, weight=weight, bias=bias)

    def forward(self, x: Stream) -> Stream:
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class Norm(Gain):
    """LayerNorm if it centres, and else RMSNorm. People add `eps` inside the root or outside."""

    def __init__(
        self,
        weight: Tensor | None,
        bias: Tensor | None,
        centres: bool,
        eps: float,
        is_eps_outside: bool = False,
    ) -> None:
        super().__init__(weight, bias)
        self.centres, self.eps, self.is_eps_outside = centres, eps, is_eps_outside

    def forward(self, x: Stream) -> Stream:
        width = x.shape[-1:]
        if self.is_eps_outside:
            x = x - x.mean(-1, keepdim=True) if self.centres else x
            return super().forward(x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps))
        if not self.centres:
            return super().forward(F.rms_norm(x, width, None, self.eps))
        if all(y is None or y.ndim == 1 for y in (self.weight, self.bias)):
            return F.layer_norm(x, width, self.weight, self.bias, self.eps)
        return super().forward(F.layer_norm(x, width, None, None, self.eps))


class Cap(nn.Module):
    """Keeps values within `limit` of zero, smoothly."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        return self.limit * torch.tanh(x / self.limit)


class Columns(nn.Module):
    """Keeps some of the logits."""

    kept: Int[Tensor, "logit"]

    def __init__(self, kept: Tensor) -> None:
        super().__init__()
        self.register_buffer("kept", kept)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.kept)


class MLP(nn.Module):
    """With a `gate`, the activation is applied to that, and multiplies `up`.

    `inner` is whatever stands between the hidden layer and `down`: a norm, or more layers.
    """

    def __init__(
        self,
        up: Linear,
        activation: Activation,
        down: Linear,
        gate: Linear | None = None,
        inner: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.gate, self.up, self.activation = gate, up, activation
        self.inner, self.down = inner, down

    def forward(self, hidden_states: Stream, may_overwrite: bool = False) -> Stream:
        if self.gate is None:
            hidden = self.activation(self.up(hidden_states), may_overwrite)
        else:
            gate = self.activation(self.gate(hidden_states), may_overwrite)
            hidden = gate * self.up(hidden_states)
        return self.down(hidden if self.inner is None else self.inner(hidden))
