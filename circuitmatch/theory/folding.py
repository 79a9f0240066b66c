"""A transformer's matrices as the paper has them, with its norms and scales folded in.

They then do not depend on which layer a gain is stored in.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuitmatch.models.transformer import MLP, Attention, Block, Gain, Linear, Norm, Transformer
from circuitmatch.models.transformer.attention import HeadNorm

PerHead = Float[Tensor, "head d_model d_head"]


@dataclass(frozen=True)
class FoldedHeads:
    q: PerHead
    k: PerHead
    v: PerHead
    o: PerHead
    bias: Float[Tensor, "#head place"] | None
    """Of the first key, from each place."""


@dataclass
class Folded:
    tokens: Float[Tensor, "token d_model"]
    positions: Float[Tensor, "#pos d_model"]
    attention: list[FoldedHeads] = field(default_factory=list)
    mlp_matrices: list[Tensor] = field(default_factory=list)
    mlp_biases: list[Tensor] = field(default_factory=list)
    """Those of hidden units."""
    output: Float[Tensor, "logit d"] = field(init=False)


@dataclass(frozen=True)
class _Pending:
    """The gain and bias of the last norm, which the next matrix takes on."""

    gain: Tensor | float = 1.0
    bias: Tensor | float = 0.0

    def after(self, parts: Iterable[nn.Module | None]) -> "_Pending":
        found = self
        for part in (x for x in parts if isinstance(x, Gain)):
            gain, bias = _or(part.weight, 1.0), _or(part.bias, 0.0)
            if isinstance(part, Norm):
                found = _Pending(gain, bias)
            else:
                found = _Pending(found.gain * gain, found.bias * gain + bias)
        return found

    def read(self, layer: Linear) -> tuple[Float[Tensor, "out in"], Float[Tensor, "out"]]:
        weight = _host(layer.weight)
        return weight * self.gain, (weight * self.bias).sum(1) + _or(layer.bias, 0.0)


def folded(transformer: Transformer) -> Folded:
    tokens, first = _host(transformer.tok_embed.weight), [*transformer.after_embedding]
    positions = 0 * tokens[:1] if transformer.pos is None else _host(transformer.pos.weight)
    if first and type(first[0]) is Gain:
        scale = _or(first.pop(0).weight, 1.0)
        tokens, positions = tokens * scale, positions * scale
    found, stream = Folded(tokens, positions), _Pending().after(first)
    for block in transformer.layers:
        found.attention.append(_heads(block, stream.after([block.ln1]), transformer.n_ctx))
        before, stream = stream, stream.after(block.after_attention)
        if block.mlp is not None:
            read = (before if block.is_parallel else stream).after([block.ln2])
            _add_mlp(found, block.mlp, read, _Pending().after([block.ln2_post]))
            stream = stream.after(block.after_mlp)
    last = _add_layers(found, transformer.before_head, stream.after([transformer.ln_out]))
    found.output = last.read(transformer.head)[0]
    return found


def _heads(block: Block, read: _Pending, n_ctx: int) -> FoldedHeads:
    attention: Attention = block.attn
    heads = attention.n_heads

    def per_head(layer: Linear, width: int, steps: Iterable[nn.Module] = ()) -> PerHead:
        weight = read.read(layer)[0].unflatten(0, (-1, width)).mT
        weight = weight.repeat_interleave(heads // len(weight), 0)
        for norm in (x for x in steps if isinstance(x, HeadNorm)):
            weight = weight * _host(norm.gains(heads)[0])[:, None]
        return weight

    q = per_head(attention.q, attention.d_head, attention.query_steps) * attention.scale
    if tables := [_host(x[-1]) for x in (attention.by_place, attention.by_length) if x is not None]:
        q = q * (torch.stack(tables).prod(0) / math.log(n_ctx))[:, None, None]
    written = _host(attention.o.weight).T * _Pending().after([block.ln1_post]).gain
    bias = attention.bias
    if bias is not None:
        bias = _host(bias[:, 0] if bias.shape[1] == 1 else bias.diagonal(0, 1, 2))
    return FoldedHeads(
        q=q,
        k=per_head(attention.k, attention.d_head, attention.key_steps),
        v=per_head(attention.v, attention.d_value),
        o=written.unflatten(0, (heads, -1)).mT,
        bias=bias,
    )


def _add_mlp(found: Folded, mlp: MLP, read: _Pending, written: _Pending) -> None:
    for layer in (x for x in (mlp.gate, mlp.up) if x is not None):
        _add_layers(found, [layer], read)
    inner = [*mlp.inner] if isinstance(mlp.inner, nn.Sequential) else [mlp.inner]
    down = _add_layers(found, inner, _Pending()).read(mlp.down)[0]
    found.mlp_matrices.append(down.T * written.gain)


def _add_layers(found: Folded, layers: Iterable[nn.Module | None], read: _Pending) -> _Pending:
    """Add hidden layers, and return what the matrix after them takes on."""
    for layer in layers:
        if isinstance(layer, Linear):
            weight, bias = read.read(layer)
            found.mlp_matrices.append(weight)
            found.mlp_biases.append(bias)
        if isinstance(layer, MLP):
            _add_mlp(found, layer, read, _Pending())
        read = _Pending() if isinstance(layer, Linear | MLP) else read.after([layer])
    return read


def _host(weight: Tensor) -> Tensor:
    return weight.detach().float().cpu()


def _or(weight: Tensor | None, default: float) -> Tensor | float:
    return default if weight is None else _host(weight)
