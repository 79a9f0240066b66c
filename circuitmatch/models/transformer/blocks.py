"""A causal transformer: embeddings, blocks and an output layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuitmatch.models.transformer.attention import Attention
from circuitmatch.models.transformer.flow import Arrangement, Flow
from circuitmatch.models.transformer.layers import MLP, Cap, Columns, Embedding, Linear, Stream


@dataclass(frozen=True)
class Sizes:
    """A model's sizes, under the names of a TransformerLens config."""

    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_model: int
    d_head: int
    """Of queries and keys."""
    d_value: int
    d_mlp: int | None
    n_ctx: int
    d_vocab: int
    d_vocab_out: int
    act_fn: str | None

    @property
    def attn_only(self) -> bool:
        return self.d_mlp is None


class Block(nn.Module):
    """Attention, and perhaps an MLP. Each may have a norm in three places.

    `ln1` and `ln2` are on what they read, `ln1_post` and `ln2_post` on what they write, and
    `after_attention` and `after_mlp` on the residual stream. In a parallel block, the MLP reads the
    block's input.
    """

    def __init__(
        self,
        ln1: nn.Module | None,
        attention: Attention,
        ln2: nn.Module | None = None,
        mlp: MLP | None = None,
        is_parallel: bool = False,
    ) -> None:
        super().__init__()
        self.ln1 = nn.Identity() if ln1 is None else ln1
        self.attn, self.is_parallel = attention, is_parallel
        self.ln1_post: nn.Module | None = None
        self.after_attention = nn.Sequential()
        self.ln2 = nn.Identity() if ln2 is None and mlp is not None else ln2
        self.mlp = mlp
        self.ln2_post: nn.Module | None = None
        self.after_mlp = nn.Sequential()
        self.layer, self.is_memory = 0, False

    def forward(self, hidden_states: Stream, flow: Flow, **_: Any) -> tuple[Stream]:
        if self.is_memory:
            flow.keep_input(self.layer, hidden_states)
        (written,) = self.attn(self.ln1(hidden_states), flow=flow)
        return (self.finish(flow.narrowed(hidden_states, self.layer), written, flow),)

    def finish(self, before: Stream, written: Stream, flow: Flow) -> Stream:
        """Return the block's output, from its input and what its attention wrote."""
        written = written if self.ln1_post is None else self.ln1_post(written)
        x = flow.tap("mid", self.layer, self.after_attention(before + written))
        if self.mlp is not None:
            # A hook at the norm's input may edit `x` in place, before it is added to.
            written = self.mlp_output(before if self.is_parallel else x, flow)
            x = self.after_mlp(x + written)
        return flow.tap("post", self.layer, x)

    def mlp_output(self, x: Stream, flow: Flow) -> Stream:
        assert self.mlp is not None and self.ln2 is not None
        written = self.mlp(self.ln2(x), may_overwrite=flow.may_overwrite)
        written = written if self.ln2_post is None else self.ln2_post(written)
        return flow.tap("mlp", self.layer, written)


class Transformer(nn.Module):
    """`before_head` has the hidden layers of an output that is an MLP.

    In a shortformer, position embeddings go to each layer's queries and keys, and not to the
    residual stream. Parts have the names that TransformerLens' own model gives them.
    """

    def __init__(
        self,
        tokens: Embedding,
        positions: Embedding | None,
        blocks: Sequence[Block],
        last_norm: nn.Module | None,
        head: Linear,
        n_ctx: int,
        *,
        after_embedding: Sequence[nn.Module] = (),
        before_head: Sequence[nn.Module] = (),
        after_head: Sequence[nn.Module] = (),
        is_shortformer: bool = False,
    ) -> None:
        super().__init__()
        self.tok_embed, self.pos = tokens, positions
        self.after_embedding = nn.Sequential(*after_embedding)
        self.layers: Any = nn.ModuleList(blocks)
        self.ln_out = nn.Identity() if last_norm is None else last_norm
        self.before_head, self.head = nn.Sequential(*before_head), head
        self.after_head = nn.Sequential(*after_head)
        self.n_ctx, self.is_shortformer = n_ctx, is_shortformer
        for layer, block in enumerate(blocks):
            block.layer = block.attn.layer = layer
            block.is_memory = any(x.attn.memory == layer for x in blocks)

    @property
    def sizes(self) -> Sizes:
        first = self.layers[0].attn
        mlp = next((x.mlp for x in self.layers if x.mlp is not None), None)
        return Sizes(
            n_layers=len(self.layers),
            n_heads=first.n_heads,
            n_key_value_heads=first.n_key_heads,
            d_model=self.tok_embed.embedding_dim,
            d_head=first.d_head,
            d_value=first.d_value,
            d_mlp=None if mlp is None else mlp.up.out_features,
            n_ctx=self.n_ctx,
            d_vocab=self.tok_embed.num_embeddings,
            d_vocab_out=self.head.out_features,
            act_fn=None if mlp is None else mlp.activation.name,
        )

    def forward(
        self,
        input_ids: Int[Tensor, "seq pos"] | None = None,
        attention_mask: Int[Tensor, "seq pos"] | None = None,
        position_ids: Int[Tensor, "seq pos"] | None = None,
        inputs_embeds: Float[Tensor, "seq pos d_model"] | None = None,
        lengths: Int[Tensor, "seq"] | None = None,
        **_: Any,
    ) -> Float[Tensor, "seq pos logit"]:
        """Run on a rectangle of ids, as TransformerLens calls a model.

        `lengths` are those of the sequences that the rows were cut from, or padded from.
        """
        x = self.tok_embed(input_ids) if inputs_embeds is None else inputs_embeds
        if x.shape[1] > self.n_ctx:
            raise ValueError(f"an input has {x.shape[1]} tokens, and the context is {self.n_ctx}")
        places = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        is_real = None if attention_mask is None else attention_mask.bool()
        if is_real is not None:
            places = (is_real.cumsum(1) - 1).clamp(min=0)
        every = Arrangement.of(places, position_ids)
        flow = Flow(input_ids, every, places[:, -1] + 1 if lengths is None else lengths, is_real)
        return self.run(flow, x)

    def run(self, flow: Flow, tokens: Stream | None = None) -> Float[Tensor, "*cell logit"]:
        """Return the logits at the last layer's queries."""
        x = self.embedded(flow, tokens)
        for block in self.layers:
            (x,) = block(x, flow=flow)
        return self.logits(x)

    def embedded(self, flow: Flow, tokens: Stream | None = None) -> Stream:
        """Return the first layer's input. `tokens` stand in for the embeddings of the ids."""
        x = self.tok_embed(flow.ids) if tokens is None else tokens
        if self.pos is not None:
            positions = flow.tap("pos", 0, self.pos(flow.every.positions))
            if self.is_shortformer:
                flow.position_embeddings = positions
            else:
                x = x + positions
        return flow.tap("embed", 0, self.after_embedding(x))

    def logits(self, x: Stream) -> Float[Tensor, "*cell logit"]:
        return self.after_head(self.head(self.before_head(self.ln_out(x))))

    def with_logits(self, columns: Int[Tensor, "logit"]) -> "Transformer":
        """Return a transformer that shares all else with this one, and has only these logits."""
        head, after = self.head, [*self.after_head]
        if all(isinstance(x, Cap) for x in after):
            head = Linear(head.weight[columns], None if head.bias is None else head.bias[columns])
        else:
            after.append(Columns(columns))
        return Transformer(
            *(self.tok_embed, self.pos, [*self.layers], self.ln_out, head, self.n_ctx),
            after_embedding=[*self.after_embedding],
            before_head=[*self.before_head],
            after_head=after,
            is_shortformer=self.is_shortformer,
        )
