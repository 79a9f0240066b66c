"""A bridge's layers as plain functions, so that a pass can start, stop and skip where it likes.

No weight is copied: each function reads the bridge's own parameters when it is called.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from circuitmatch.models.kernels import linear

Map = Callable[[Tensor], Tensor]
Positions = Int[Tensor, "seq pos"]
Heads = Float[Tensor, "seq pos head d_head"]

_FAMILIES = ("GPT2", "GPTNeoX", "Llama", "TransformerLensNative")
_GELUS = {"gelu": "none"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "tanh")


@dataclass(frozen=True)
class Linear:
    module: Any

    @property
    def weight(self) -> Float[Tensor, "out in"]:
        weight = self.module.weight.detach()
        return weight.T if isinstance(self.module, Conv1D) else weight

    @property
    def bias(self) -> Float[Tensor, "out"] | None:
        return None if self.module.bias is None else self.module.bias.detach()

    def __call__(self, x: Tensor, gelu: str | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, gelu)


@dataclass(frozen=True)
class Block:
    before_attention: Map
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    scale: float
    rotate: Callable[[Heads, Positions], Heads] | None
    mlp: Map | None
    """With its norm."""
    parallel: bool
    """Whether the MLP reads the block's input, not what attention made of it."""
    after_attention: Map
    after_mlp: Map
    """Norms on the residual stream, in a model that has them there."""


@dataclass(frozen=True)
class Network:
    tokens: Map
    positions: Map | None
    after_embedding: Map
    blocks: tuple[Block, ...]
    before_output: Map
    output: Linear
    after_output: Map
    d_head: int


def network_of(bridge: Any, columns: Int[Tensor, "logit"] | None = None) -> Network | None:
    """Gather the bridge's parts for our own pass, or None if only TransformerLens can run them."""
    cfg = bridge.cfg
    capped = max(cfg.attn_scores_soft_cap or 0, cfg.output_logits_soft_cap or 0) > 0
    family = str(cfg.architecture).partition("For")[0].removesuffix("LMHeadModel")
    if family not in _FAMILIES or capped or cfg.positional_embedding_type == "shortformer":
        return None
    # A user's module may attend to an earlier block's input.
    blocks = [x.original_component for x in bridge.blocks]
    if any(getattr(x, "memory", None) is not None for x in blocks):
        return None
    return Network(
        tokens=_own(bridge, "embed"),
        positions=_own(bridge, "pos_embed"),
        after_embedding=_extra(bridge.original_model, "after_embedding"),
        blocks=tuple(_block(block, cfg, _rotation(bridge)) for block in bridge.blocks),
        before_output=_own(bridge, "ln_final"),
        output=_output(_own(bridge, "unembed"), columns),
        after_output=_extra(bridge.original_model, "after_output"),
        d_head=cfg.d_head,
    )


def _own(parent: Any, name: str) -> Any:
    """Return the module that a part of the bridge wraps, which has no hooks to pay for."""
    return getattr(getattr(parent, name, None), "original_component", None)


def _extra(module: Any, name: str) -> Map:
    """Return a part that only the copy of a user's module can have."""
    return getattr(module, name, None) or (lambda x: x)


def _output(module: Any, columns: Int[Tensor, "logit"] | None) -> Linear:
    if columns is None:
        return Linear(module)
    bias = None if module.bias is None else module.bias[columns]
    return Linear(SimpleNamespace(weight=module.weight[columns], bias=bias))


def _block(block: Any, cfg: Any, rotate: Any) -> Block:
    attention = _own(block, "attn")
    scale = getattr(attention, "scaling", None) or 1 / attention.scale
    q, k, v, o = (Linear(_own(block.attn, name)) for name in "qkvo")
    own = block.original_component
    return Block(
        *(_own(block, "ln1"), q, k, v, o, scale),
        rotate=getattr(attention, "rotation", rotate),
        mlp=_mlp(block, cfg) if _own(block, "mlp") else None,
        parallel=bool(getattr(own, "is_parallel", cfg.parallel_attn_mlp)),
        after_attention=_extra(own, "after_attention"),
        after_mlp=_extra(own, "after_mlp"),
    )


def _mlp(block: Any, cfg: Any) -> Map:
    own, norm, gate = _own(block, "mlp"), _own(block, "ln2"), _own(block.mlp, "gate")
    up, down = (Linear(_own(block.mlp, name)) for name in ("in", "out"))
    # Hugging Face spells some of these out in six passes over memory.
    gelu = _GELUS.get(cfg.act_fn)
    activation: Any = getattr(own, "act", None) or own.act_fn
    inner_norm = getattr(own, "ln", None)

    def mlp(x: Tensor) -> Tensor:
        x = norm(x)
        first = Linear(gate) if gate else up
        hidden = first(x, gelu) if gelu else activation(first(x))
        hidden = hidden * up(x) if gate else hidden
        return down(inner_norm(hidden) if inner_norm else hidden)

    return mlp


def _rotation(bridge: Any) -> Callable[[Heads, Positions], Heads] | None:
    """Return the function that applies rotary positions, if the model has them.

    Hugging Face pairs the two halves of a head; TransformerLens' own model, neighbours.
    """
    theirs, native = _own(bridge, "rotary_emb"), getattr(bridge.original_model, "rotary", None)

    def rotate(x: Heads, positions: Positions) -> Heads:
        if native:
            cos, sin = native.cos_cached[positions], native.sin_cached[positions]
        else:
            cos, sin = theirs(x, positions)
        turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if native:
            quarter = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
        else:
            first, second = turned.chunk(2, -1)
            quarter = torch.cat([-second, first], -1)
        return torch.cat([turned * cos[:, :, None] + quarter * sin[:, :, None], rest], -1)

    return rotate if theirs or native else None
