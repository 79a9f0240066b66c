"""Weights in the layout of Hugging Face's GPT-2, which is also that of the models that we train."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from circuitmatch.errors import ModelError
from circuitmatch.models.checks import bidirectional, check_sizes
from circuitmatch.models.importers.bridge import transformer_of
from circuitmatch.models.importers.options import Config
from circuitmatch.models.importers.stored import BUFFERS
from circuitmatch.models.importers.weights import Reader
from circuitmatch.models.network import Network
from circuitmatch.models.transformer import (
    MLP,
    Attention,
    Block,
    Embedding,
    Linear,
    Norm,
    Transformer,
    activations,
    positions,
)

MODEL_TYPES = {"ape": "gpt2", "nope": "gpt2", "rope": "gpt2_rope", "alibi": "gpt2_alibi"}
"""By the kind of positions. Hugging Face has only the first, so it cannot misread the others."""

_DEFAULTS: Config = {
    "vocab_size": 50_257,
    "n_positions": 1_024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "is_causal": True,
}
"""A stored config may leave out what is as in Hugging Face's `GPT2Config`."""


def network(config: Config, weights: Mapping[str, Tensor], name: str) -> Network:
    found = transformer(config, {key: x.detach() for key, x in weights.items()}, name)
    own = _DEFAULTS | config
    is_stock = own["scale_attn_weights"] and not own["scale_attn_by_inverse_layer_idx"]
    if is_stock and config["model_type"] == "gpt2":
        return Network(found, make_bridge=_stock_bridge, read_bridge=transformer_of)
    return Network(found)


def transformer(config: Config, weights: Mapping[str, Tensor], name: str) -> Transformer:
    """Return the transformer on these very tensors. Its gradients reach those that have any."""
    own, reader = _DEFAULTS | config, Reader(weights, name)
    width, heads, n_ctx, kind = own["n_embd"], own["n_head"], own["n_positions"], own["model_type"]
    check_sizes(own["n_layer"], own["vocab_size"], name)
    if not own["is_causal"]:
        raise bidirectional(name)
    if heads < 1 or width % heads:
        raise ModelError(f"the width {width} of {name} does not divide into {heads} heads")
    reader.check_room(n_ctx * width)
    tokens = reader.take("transformer.wte.weight", own["vocab_size"], width)
    table = reader.take("transformer.wpe.weight", n_ctx, width) if kind == "gpt2" else None
    layers = _Gpt2Layers(reader, own, [], None)
    if kind == MODEL_TYPES["rope"]:
        rotation = positions.rotary(n_ctx, width // heads, width // heads)
        layers.steps.append(rotation.to(tokens.device))
    if kind == MODEL_TYPES["alibi"]:
        layers.bias = positions.alibi(positions.alibi_slopes(heads), n_ctx).to(tokens.device)
    blocks = [layers.block(layer) for layer in range(own["n_layer"])]
    last_norm, output = (
        layers.norm("transformer.ln_f"),
        reader.optional("lm_head.weight", -1, width),
    )
    if output is None and not own["tie_word_embeddings"]:
        raise ModelError(f"{name} lacks the weight lm_head.weight, which its config needs")
    output = tokens if output is None else output
    head = Linear(output, reader.optional("lm_head.bias", len(output)))
    reader.finish(BUFFERS)
    places = None if table is None else Embedding(table)
    return Transformer(Embedding(tokens), places, blocks, last_norm, head, n_ctx)


@dataclass
class _Gpt2Layers:
    reader: Reader
    config: Config
    steps: list[nn.Module]
    bias: positions.Bias | None

    def block(self, layer: int) -> Block:
        config, path = self.config, f"transformer.h.{layer}"
        width, heads = config["n_embd"], config["n_head"]
        joined = self.reader.take(f"{path}.attn.c_attn.weight", width, 3 * width)
        biases = self.reader.take(f"{path}.attn.c_attn.bias", 3 * width)
        thirds = (slice(k * width, (k + 1) * width) for k in range(3))
        maps = [Linear(joined[:, own].T, biases[own]) for own in thirds]
        scale = (width // heads) ** -0.5 if config["scale_attn_weights"] else 1.0
        attention = Attention(
            [*maps, self.linear(f"{path}.attn.c_proj", width, width)],
            heads,
            scale=scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale,
            query_steps=self.steps,
            key_steps=self.steps,
            bias=self.bias,
        )
        up = self.linear(f"{path}.mlp.c_fc", width, config.get("n_inner") or 4 * width)
        down = self.linear(f"{path}.mlp.c_proj", up.out_features, width)
        mlp = MLP(up, activations.named(config["activation_function"]), down)
        return Block(self.norm(f"{path}.ln_1"), attention, self.norm(f"{path}.ln_2"), mlp)

    def linear(self, path: str, inputs: int, outputs: int) -> Linear:
        weight = self.reader.take(f"{path}.weight", inputs, outputs)
        return Linear(weight.T, self.reader.take(f"{path}.bias", outputs))

    def norm(self, path: str) -> Norm:
        gain, bias = (
            self.reader.take(f"{path}.{x}", self.config["n_embd"]) for x in ("weight", "bias")
        )
        return Norm(gain, bias, centres=True, eps=self.config["layer_norm_epsilon"])


@torch.no_grad()
def _stock_bridge(source: Transformer) -> Any:
    """Return the bridge of a Hugging Face GPT-2 with these weights, which has all the hooks."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes, like = source.sizes, source.head.weight
    assert source.pos is not None and isinstance(source.ln_out, Norm)
    options: Config = {
        "vocab_size": sizes.d_vocab,
        "n_positions": sizes.n_ctx,
        "n_embd": sizes.d_model,
        "n_layer": sizes.n_layers,
        "n_head": sizes.n_heads,
        "n_inner": sizes.d_mlp,
        "activation_function": sizes.act_fn,
        "layer_norm_epsilon": source.ln_out.eps,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "attn_implementation": "eager",
    }
    with torch.random.fork_rng(devices=[]):
        hf: Any = GPT2LMHeadModel(GPT2Config(**options))
    hf, body = hf.to(like.device, like.dtype).eval(), hf.transformer
    hf.lm_head = copy.deepcopy(source.head).requires_grad_()
    same = {body.wte: source.tok_embed, body.wpe: source.pos, body.ln_f: source.ln_out}
    for theirs, ours in zip(body.h, source.layers, strict=True):
        same |= {theirs.ln_1: ours.ln1, theirs.ln_2: ours.ln2}
        joined = {
            theirs.attn.c_attn: (ours.attn.q, ours.attn.k, ours.attn.v),
            theirs.attn.c_proj: (ours.attn.o,),
            theirs.mlp.c_fc: (ours.mlp.up,),
            theirs.mlp.c_proj: (ours.mlp.down,),
        }
        for layer, maps in joined.items():
            layer.weight.copy_(torch.cat([x.weight for x in maps]).T)
            layer.bias.copy_(torch.cat([x.bias for x in maps]))
    for theirs, ours in same.items():
        theirs.load_state_dict(ours.state_dict())
    return build_bridge_from_module(hf, "GPT2LMHeadModel", hf_config=hf.config).eval()
