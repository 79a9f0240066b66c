"""Checkpoints that other code saved: their family, and the config that their weights imply."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_finite, check_logits
from circuitmatch.models.importers import gpt2, hooked
from circuitmatch.models.importers.classes import NO_POSITIONS, check_class, check_pickled
from circuitmatch.models.importers.hints import Hints
from circuitmatch.models.importers.layouts import as_hooked
from circuitmatch.models.importers.options import (
    ACTIVATION,
    CONTEXT,
    EPSILON,
    HEADS,
    LAYERS,
    WIDTH,
    Config,
    Options,
)
from circuitmatch.models.importers.stored import (
    BUFFERS,
    Weights,
    add_neighbours,
    config_in,
    weights_in,
)
from circuitmatch.models.model import Model
from circuitmatch.models.network import Network

_EMBEDDINGS = {
    "hooked": "embed.W_E",
    "gpt2": "wte.weight",
    "llama": "embed_tokens.weight",
    "gpt_neox": "embed_in.weight",
}
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|score|classifier|head)\.(weight|bias)")
_TRIED_TOKENS = 32
_MINGPT_HEADS = {"gpt-nano": 3, "gpt-micro": 4, "gpt-mini": 6, "gopher-44m": 16}
"""minGPT's config may give only the name of a size."""


def from_foreign(stored: Any, path: Path, hints: Hints) -> Model:
    options = Options(str(path), hints.sources() | {"the file": config_in(stored)})
    if "architectures" not in options.sources["--config"]:
        check_pickled(stored, str(path))
    try:
        model = _from_stored(weights_in(stored, options), path, options)
    except (KeyError, IndexError) as error:
        raise ModelError(f"{path} lacks the weight {error}, or has it in another shape") from None
    return replace(model, notes=(*options.notes, *model.notes), has_guesses=options.has_guesses)


@torch.no_grad()
def from_weights(build: Callable[[], Network], name: str) -> Model:
    """Return the model of bare weights, which have no logits of their own to compare with."""
    try:
        network = build()
        check_finite(network.module.eval(), name)
        sizes = network.sizes
        ids = torch.arange(min(sizes.n_ctx, _TRIED_TOKENS)).remainder(sizes.d_vocab)
        check_logits(network.module(ids[None]), name)
    except (KeyError, TypeError, IndexError, RuntimeError) as error:
        raise ModelError(f"the weights in {name} do not fit its config: {brief(error)}") from None
    return Model(network, name)


def _from_stored(weights: Weights, path: Path, options: Options) -> Model:
    name = options.name
    numbered = (re.search(r"(?:^|\.)(?:blocks|h|layers)\.(\d+)\.", key) for key in weights)
    layers = len({x[1] for x in numbered if x})
    add_neighbours(options, path, {n for x in weights.values() for n in x.shape}, layers)
    check_class(options)
    weights, family = as_hooked(weights, options), options.merged.get("model_type")
    found = [
        (kind, key)
        for kind, end in _EMBEDDINGS.items()
        for key in weights
        if f".{key}".endswith(f".{end}")
    ]
    if family not in (
        None,
        *_EMBEDDINGS,
        hooked.MODEL_TYPE,
        *_MINGPT_HEADS,
    ) and "hooked" not in dict(found):
        huggingface = _huggingface()
        huggingface.check_architecture(family, name)
        config = options.merged
        return huggingface.from_parts(
            config, *_split(weights, huggingface.prefix(config), options), name
        )
    if len(found) != 1:
        cause = "several models" if found else "an architecture that its weights do not show"
        raise ModelError(
            f"{name} holds {cause} (they start with {', '.join(list(weights)[:3])}). For your own "
            "nn.Module, give --module FILE.py:NAME; for a Hugging Face model, --config config.json"
        )
    ((kind, key),) = found
    prefix, width = key.removesuffix(_EMBEDDINGS[kind]), weights[key].shape[1]
    if not layers:
        raise ModelError(
            f"no layer was recognised in {name}, whose weights are {', '.join(list(weights)[:5])} "
            "and so on: layers are named blocks.N, h.N or layers.N. If it has layers, it is your "
            "own nn.Module, so give --module FILE.py:NAME"
        )
    options.get(WIDTH, "the width", width)
    options.get(LAYERS, "the number of layers", layers)
    if kind == "hooked":
        body = {k.removeprefix(prefix): x for k, x in weights.items()}
        own = _hooked(body, layers, options)
        return from_weights(lambda: Network(hooked.transformer(own, body, name)), name)
    body, head = _split(weights, prefix, options)
    config = {"model_type": kind, "vocab_size": len(weights[key])} | options.chosen(["is_causal"])
    if kind != "gpt2":
        config |= _rotary(kind, body, options) | {"num_hidden_layers": layers, "hidden_size": width}
        return _huggingface().from_parts(config, body, head, name)
    config |= _gpt2(body, options) | {"n_layer": layers, "n_embd": width}
    # With no encoder, GPT-2 skips its cross-attention.
    whole = {f"transformer.{k}": x for k, x in body.items() if "cross" not in k}
    whole |= {f"lm_head.{k}": x for k, x in (head or {}).items()}
    return from_weights(lambda: gpt2.network(config, whole, name), name)


def _huggingface() -> Any:
    # Hugging Face and TransformerLens take seconds to import, and only their models need them.
    from circuitmatch.models.importers import huggingface

    return huggingface


def _split(weights: Weights, prefix: str, options: Options) -> tuple[Weights, Weights | None]:
    """Return the transformer's weights, which start with `prefix` if any do, and the output
    layer's."""
    head = {k: x for k, x in weights.items() if _HEAD.fullmatch(k)}
    prefix = next((k[: k.index(prefix)] + prefix for k in weights if prefix in k), "")
    if rest := [k for k in weights if not k.startswith(prefix) and k not in head]:
        raise ModelError(
            f"{options.name} has weights outside the transformer, which would be lost: {rest[:4]}"
        )
    own = (k for k in weights if k not in head and not k.endswith(BUFFERS))
    return {k.removeprefix(prefix): weights[k] for k in own}, _head(head, options)


def _head(head: Weights, options: Options) -> Weights | None:
    if len({key.rpartition(".")[0] for key in head}) > 1:
        raise ModelError(f"{options.name} has several output heads ({list(head)}); keep one")
    if not head and options.merged.get("tie_word_embeddings") is not True:
        options.notes.append("The file has no output matrix, so the token embedding serves as one.")
    return {key.rpartition(".")[2]: x for key, x in head.items()} or None


def _hooked(body: Weights, layers: int, options: Options) -> Config:
    heads, width, d_head = body["blocks.0.attn.W_Q"].shape
    config = options.merged | {"n_layers": layers, "d_model": width, "d_head": d_head}
    config["n_heads"] = options.get(HEADS, "the number of heads", heads)
    config["d_vocab"], config["d_vocab_out"] = len(body["embed.W_E"]), body["unembed.W_U"].shape[1]
    config["attn_only"] = "blocks.0.mlp.W_in" not in body
    if not config["attn_only"]:
        config["d_mlp"] = body["blocks.0.mlp.W_in"].shape[1]
        config["act_fn"] = options.assume(ACTIVATION, "the activation", "relu", "--activation")
    if "blocks.0.attn._W_K" in body:
        config["n_key_value_heads"] = len(body["blocks.0.attn._W_K"])
    if "blocks.0.ln1.w" in body:
        config["normalization_type"] = "LN" if "blocks.0.ln1.b" in body else "RMS"
        config["final_rms"] = "ln_final.b" not in body
    elif "normalization_type" not in config:
        config["normalization_type"] = None
        options.guessed(
            "The file has no LayerNorm weights, so the model was assumed to have no LayerNorm. If "
            'they were folded away, give --config with {"normalization_type": "LNPre"}.'
        )
    if "use_attn_scale" not in config:
        options.guessed(
            "The file has no full config, so HookedTransformer's defaults were assumed for what "
            "weights cannot show: causal attention, not bidirectional; scores scaled by "
            "1/sqrt(d_head); positions in the residual stream, not a shortformer's or ALiBi; an "
            "epsilon of 1e-5; and attention before the MLP, not in parallel. --config sets them."
        )
    if "pos_embed.W_pos" in body:
        return config | {"n_ctx": len(body["pos_embed.W_pos"])}
    if (
        "blocks.0.attn.rotary_sin" not in body
        and config.get("positional_embedding_type") == "rotary"
    ):
        return config | {
            "n_ctx": options.assume(CONTEXT, "the context", 1_024),
            "rotary_base": options.assume(("rotary_base",), "the rotary base", 10_000),
            "rotary_dim": options.assume(("rotary_dim",), "the rotary width", d_head),
        }
    if "blocks.0.attn.rotary_sin" not in body:
        raise ModelError(f"{options.name} has neither learned nor rotary positions")
    return _rotation(body["blocks.0.attn.rotary_sin"].double()) | config


def _rotation(sines: Tensor) -> Config:
    """Read from the table of sines how dimensions are paired, and their frequencies' base."""
    turned = sines.shape[1]
    adjacent = bool(torch.equal(sines[:, 0], sines[:, 1]))
    second = math.asin(sines[1, 2 if adjacent else 1]) if turned > 2 else 1
    return {
        "positional_embedding_type": "rotary",
        "n_ctx": len(sines),
        "rotary_dim": turned,
        "rotary_adjacent_pairs": adjacent,
        "rotary_base": round(second ** (-turned / 2)),
    }


def _gpt2(body: Weights, options: Options) -> Config:
    """Return GPT-2's config, and change `body` to Hugging Face's layout if it has nanoGPT's."""
    width = body["wte.weight"].shape[1]
    config, size = options.chosen(_GPT2_OPTIONS), options.merged.get("model_type")
    config["layer_norm_epsilon"] = options.get(EPSILON, "the epsilon") or 1e-5
    if size in _MINGPT_HEADS:
        options.sources[f"minGPT's {size}"] = {HEADS[0]: _MINGPT_HEADS[size]}
    config["n_head"] = options.heads(width)
    is_nano = body["h.0.attn.c_attn.weight"].shape == (3 * width, width)
    for key in [key for key in body if key.endswith(".weight") and not key.startswith("w")]:
        body[key] = body[key].T if is_nano and body[key].ndim == 2 else body[key]
        if is_nano:
            body.setdefault(key.replace(".weight", ".bias"), torch.zeros(body[key].shape[-1]))
    is_mingpt = size in _MINGPT_HEADS or "attn_pdrop" in options.merged
    default = "gelu" if is_nano and not is_mingpt else "gelu_new"
    if "scale_attn_weights" not in config:
        options.guessed(
            "The file has no full config, so GPT-2's defaults were assumed for what weights cannot "
            f"show: causal attention; a LayerNorm epsilon of {config['layer_norm_epsilon']}; and "
            "scores scaled by 1/sqrt(d_head), with no scaling by layer. --config sets them."
        )
    config["activation_function"] = options.assume(
        ACTIVATION, "the activation", default, "--activation"
    )
    if "wpe.weight" not in body:
        size = options.get(CONTEXT, "the context") or 1_024
        body["wpe.weight"] = torch.zeros(width).expand(size, width)
        options.notes.append(NO_POSITIONS)
    config["n_inner"] = body["h.0.mlp.c_fc.weight"].shape[1]
    return config | {"n_positions": len(body["wpe.weight"])}


def _rotary(kind: str, body: Weights, options: Options) -> Config:
    """Return the config of Llama or GPT-NeoX, whose options mostly leave no trace in weights."""
    config = options.chosen(_ROTARY_OPTIONS)
    config["hidden_act"] = options.assume(
        ACTIVATION, "the activation", "silu" if kind == "llama" else "gelu", "--activation"
    )
    if "max_position_embeddings" not in config:
        options.guessed(
            f"The file has no full config, so it was assumed to be a causal {kind} model with "
            "Hugging Face's defaults for the rotary base and width, the norms' epsilon and the "
            "context. " + _LOOK_ALIKES[kind] + " --config config.json sets them."
        )
    if kind == "gpt_neox":
        config["num_attention_heads"] = options.heads(body["embed_in.weight"].shape[1])
        config["attention_bias"] = "layers.0.attention.dense.bias" in body
        return config | {"intermediate_size": len(body["layers.0.mlp.dense_h_to_4h.weight"])}
    queries, keys = (len(body[f"layers.0.self_attn.{x}_proj.weight"]) for x in "qk")
    heads = options.heads(queries)
    return config | {
        "num_attention_heads": heads,
        "head_dim": queries // heads,
        "num_key_value_heads": keys * heads // queries,
        "intermediate_size": len(body["layers.0.mlp.up_proj.weight"]),
        "attention_bias": "layers.0.self_attn.q_proj.bias" in body,
        "mlp_bias": "layers.0.mlp.up_proj.bias" in body,
    }


_GPT2_OPTIONS = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx")
_LOOK_ALIKES = {
    "llama": "Gemma, which scales its embeddings and norms, and Mistral, with its sliding window, "
    "have the same weights.",
    "gpt_neox": "Attention and MLP were assumed to run in parallel.",
}
_ROTARY_OPTIONS = (
    *("max_position_embeddings", "rms_norm_eps", "layer_norm_eps", "use_parallel_residual"),
    *("rope_parameters", "rope_scaling", "rope_theta", "rotary_pct", "rotary_emb_base"),
)
