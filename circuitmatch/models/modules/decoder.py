"""The transformer into which a user's module is copied, and its TransformerLens bridge.

It has the attribute names of TransformerLens' own model, and what that one lacks: norms on the
residual stream, blocks that differ, and keys taken from an earlier block.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers.activations import ACT2FN

Stream = Float[Tensor, "seq pos d_model"]
Heads = Float[Tensor, "seq pos head d_head"]
Positions = Int[Tensor, "seq pos"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{x: getattr(F, x) for x in ("relu", "gelu", "silu", "mish", "elu", "selu", "softplus")},
    **{x: ACT2FN[x] for x in ("gelu_new", "quick_gelu", "relu2", "leaky_relu", "hardswish")},
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class Gain(nn.Module):
    """A gain and a bias for each dimension."""

    def __init__(self, weight: Float[Tensor, "d"], bias: Float[Tensor, "d"]) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, x: Stream) -> Stream:
        return x * self.weight + self.bias


class Norm(Gain):
    """LayerNorm if it centres, and else RMSNorm. People add `eps` inside the root or outside."""

    def __init__(
        self, weight: Tensor, bias: Tensor, centres: bool, eps: float, is_outside: bool
    ) -> None:
        super().__init__(weight, bias)
        self.centres, self.eps, self.is_outside = centres, eps, is_outside

    def forward(self, x: Stream) -> Stream:
        if self.centres and not self.is_outside:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        square = x.square().mean(-1, keepdim=True)
        size = square.sqrt() + self.eps if self.is_outside else (square + self.eps).sqrt()
        return super().forward(x / size)


class Rotation(nn.Module):
    """Rotary positions as tables, so that any pairing of dimensions and any frequencies fit."""

    partner: Int[Tensor, "d_head"]
    cos: Float[Tensor, "pos d_head"]
    sin: Float[Tensor, "pos d_head"]

    def __init__(self, partner: Tensor, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        for name, table in {"partner": partner, "cos": cos, "sin": sin}.items():
            self.register_buffer(name, table)

    def forward(self, x: Heads, positions: Positions) -> Heads:
        cos, sin = (F.embedding(positions, table)[:, :, None] for table in (self.cos, self.sin))
        # A product with a permutation is several times faster than indexing the last axis.
        partners = x @ F.one_hot(self.partner, len(self.partner)).T.to(x)
        return partners.mul_(sin).addcmul_(x, cos)


class Attention(nn.Module):
    accepts_pattern_fn = True
    masked: Bool[Tensor, "token"] | None
    """Padding tokens, to which it never attends."""

    def __init__(
        self, maps: list[nn.Linear], heads: int, rotation: Rotation | None, masked: Tensor | None
    ) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = maps
        self.n_heads, self.d_head, self.rotation = heads, self.q.out_features // heads, rotation
        self.scale = self.d_head**0.5
        self.register_buffer("masked", masked)

    def forward(
        self,
        hidden_states: Stream,
        memory: Stream,
        position_ids: Positions,
        visible: Bool[Tensor, "seq 1 query key"],
        pattern_fn: Callable[[Tensor], Tensor] = lambda x: x,
        **_: Any,
    ) -> tuple[Stream, Tensor]:
        maps = self.q(hidden_states), self.k(memory), self.v(memory)
        q, k, v = (x.unflatten(-1, (self.n_heads, -1)) for x in maps)
        if self.rotation:
            q, k = self.rotation(q, position_ids), self.rotation(k, position_ids)
        scores = torch.einsum("sqhd,skhd->shqk", q, k) / self.scale
        pattern = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)
        pattern = pattern_fn(pattern * visible)
        return self.o(torch.einsum("shqk,skhd->sqhd", pattern, v).flatten(2)), pattern


class MLP(nn.Module):
    def __init__(self, maps: list[nn.Linear], activation: str) -> None:
        """`maps` are the input, what a gated MLP multiplies its activation by, and the output."""
        super().__init__()
        self.names = ("gate", "in", "out") if len(maps) == 3 else ("fc_in", "fc_out")
        for name, linear in zip(self.names, maps, strict=True):
            self.add_module(name, linear)
        self.activation, self.act = activation, ACTIVATIONS[activation]

    def forward(self, hidden_states: Stream, **_: Any) -> Stream:
        first, *others, last = (getattr(self, name) for name in self.names)
        hidden = self.act(first(hidden_states))
        return last(hidden * others[0](hidden_states) if others else hidden)


class DecoderBlock(nn.Module):
    def __init__(self, norm: nn.Module, attention: Attention, memory: int | None) -> None:
        """With `memory`, keys and values are made from the input of that block."""
        super().__init__()
        self.ln1, self.attn, self.memory, self.is_parallel = norm, attention, memory, False
        self.ln2: nn.Module | None = None
        self.mlp: MLP | None = None
        self.after_attention, self.after_mlp = nn.Sequential(), nn.Sequential()

    def forward(
        self,
        hidden_states: Stream,
        position_ids: Positions,
        tokens: Int[Tensor, "seq pos"] | None,
        visible: Bool[Tensor, "seq 1 query key"],
        inputs: list[Stream],
        **_: Any,
    ) -> tuple[Stream]:
        inputs.append(hidden_states)
        if self.attn.masked is not None and tokens is not None:
            visible = visible & ~self.attn.masked[tokens][:, None, None]
        x = self.ln1(hidden_states)
        memory = x if self.memory is None else inputs[self.memory]
        written, _pattern = self.attn(x, memory=memory, position_ids=position_ids, visible=visible)
        x = self.after_attention(hidden_states + written)
        if self.mlp is not None and self.ln2 is not None:
            # A hook at the norm's input may edit the stream in place, before it is added to.
            written = self.mlp(self.ln2(hidden_states if self.is_parallel else x))
            x = self.after_mlp(x + written)
        return (x,)


class Decoder(nn.Module):
    def __init__(
        self,
        tokens: Float[Tensor, "token d_model"],
        positions: Float[Tensor, "pos d_model"] | None,
        n_ctx: int,
    ) -> None:
        super().__init__()
        table = nn.Embedding.from_pretrained
        self.tok_embed, self.n_ctx = table(tokens, freeze=False), n_ctx
        self.pos = None if positions is None else table(positions, freeze=False)
        self.after_embedding, self.layers = nn.Sequential(), nn.ModuleList()
        self.ln_out: nn.Module = nn.Identity()
        self.head: nn.Module = nn.Identity()
        self.after_output: nn.Module = nn.Identity()

    def forward(
        self,
        input_ids: Int[Tensor, "seq pos"] | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Positions | None = None,
        inputs_embeds: Stream | None = None,
        **_: Any,
    ) -> Float[Tensor, "seq pos logit"]:
        x = self.tok_embed(input_ids) if inputs_embeds is None else inputs_embeds
        if x.shape[1] > self.n_ctx:
            raise ValueError(f"an input has {x.shape[1]} tokens, and the context is {self.n_ctx}")
        places = torch.arange(x.shape[1], device=x.device)
        positions = places.expand(x.shape[:2]) if position_ids is None else position_ids
        visible = (places <= places[:, None])[None, None]
        if attention_mask is not None:
            visible = visible & attention_mask.bool()[:, None, None]
        x = self.after_embedding(x if self.pos is None else x + self.pos(positions))
        shared: dict[str, Any] = {
            "position_ids": positions,
            "tokens": input_ids,
            "visible": visible,
            "inputs": [],
        }
        for block in self.layers:
            (x,) = block(x, **shared)
        return self.after_output(self.head(self.ln_out(x)))


def bridged(decoder: Any) -> TransformerBridge:
    """Wrap the decoder in a bridge, which rewires it in place."""
    first, mlps = decoder.layers[0].attn, [x.mlp for x in decoder.layers if x.mlp]
    is_parallel = any(x.is_parallel for x in decoder.layers)
    cfg = TransformerBridgeConfig(
        d_model=decoder.tok_embed.embedding_dim,
        d_head=first.d_head,
        n_heads=first.n_heads,
        n_layers=len(decoder.layers),
        n_ctx=decoder.n_ctx,
        d_vocab=decoder.tok_embed.num_embeddings,
        d_vocab_out=decoder.head.out_features,
        d_mlp=getattr(mlps[0], mlps[0].names[0]).out_features if mlps else None,
        act_fn=mlps[0].activation if mlps else "relu",
        attn_only=not mlps,
        gated_mlp=any(len(x.names) == 3 for x in mlps),
        # The bridge then runs our norms as they are, and does not try to fold them.
        normalization_type=None,
        positional_embedding_type="rotary" if decoder.pos is None else "standard",
    )

    def adapt(adapter: Any) -> None:
        blocks = adapter.component_mapping["blocks"]
        for name in {"ln2", "mlp"} & blocks.submodules.keys():
            blocks.submodules[name].optional = True
        if is_parallel:
            blocks.hook_aliases = {k: x for k, x in blocks.hook_aliases.items() if "mid" not in k}

    return build_bridge_from_module(
        decoder.float().eval(), "TransformerLensNative", tl_config=cfg, post_adapter_hook=adapt
    ).eval()
