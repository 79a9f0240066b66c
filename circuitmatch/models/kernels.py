"""The two operations that a pass spends its time in, arranged to be fast on a CPU."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

_VECTOR = 16
_CACHED_FLOATS = 131_072
_SLOPE = torch.tensor((8 / torch.pi) ** 0.5)


def linear(
    x: Float[Tensor, "*rows in"],
    weight: Float[Tensor, "out in"],
    bias: Tensor | None = None,
    gelu: str | None = None,
) -> Float[Tensor, "*rows out"]:
    """Apply a linear layer, and then a GELU if its approximation is named: `tanh` or `none`."""
    y = F.linear(x, weight, bias)
    return _gelu(y, gelu) if gelu else y


def _gelu(x: Tensor, approximation: str) -> Tensor:
    """Apply a GELU, which overwrites `x` if no gradient is wanted."""
    if approximation != "tanh" or not x.is_cpu or x.requires_grad or x.dtype != torch.float32:
        return F.gelu(x, approximate=approximation)
    # The same function through a sigmoid, which a CPU computes several times faster than tanh.
    for part in x.view(-1).split(_CACHED_FLOATS):
        part *= (
            torch.addcmul(_SLOPE, part, part, value=0.044715 * float(_SLOPE)).mul_(part).sigmoid_()
        )
    return x


def attend(
    q: Float[Tensor, "seq query head d"],
    k: Float[Tensor, "seq key kv_head d"],
    v: Float[Tensor, "seq key kv_head d"],
    visible: Bool[Tensor, "seq 1 query key"] | None,
    scale: float | None = None,
) -> Float[Tensor, "seq query head d"]:
    """Attend causally, unless `visible` says which keys each query sees."""
    spare = -k.shape[1] % _VECTOR
    if q.is_cpu and visible is None and 0 < spare < _VECTOR // 2:
        # Keys past the last whole vector are handled one by one. The causal mask hides padding.
        k, v = (F.pad(x, (0, 0, 0, 0, 0, spare)) for x in (k, v))
    return F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=visible,
        is_causal=visible is None,
        scale=scale,
        enable_gqa=k.shape[2] != q.shape[2],
    ).transpose(1, 2)
