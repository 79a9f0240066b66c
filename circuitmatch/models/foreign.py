"""Checkpoints that other code saved: finding the weights and config in them, and the layout."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuitmatch.errors import ModelError
from circuitmatch.models import huggingface
from circuitmatch.models.files import Inert
from circuitmatch.models.model import Model
from circuitmatch.models.native import Weights, native_model
from circuitmatch.models.options import ACTIVATION, HEADS, LAYERS, WIDTH, Config, Hints, Options

_WEIGHT_KEYS = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "net",
    "weights",
    "module",
)
_CONFIG_KEYS = (
    "model_args",
    "model_config",
    "cfg",
    "config",
    "hyper_parameters",
    "hparams",
    "args",
)
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_original_component)\.")
_BUFFERS = (".attn.bias", ".masked_bias", ".attention.bias", "inv_freq")
_EMBEDDINGS = {
    "hooked": "embed.W_E",
    "gpt2": "wte.weight",
    "llama": "embed_tokens.weight",
    "gpt_neox": "embed_in.weight",
}
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|score|classifier|head)\.(weight|bias)")
_DEPTH = 3


def from_foreign(stored: Any, path: Path, hints: Hints) -> Model:
    name = str(path)
    options = Options(name, hints.sources() | {"the file": _config(stored)})
    weights = {_WRAPPERS.sub("", key): x for key, x in _weights(stored, options).items()}
    found = [
        (kind, key)
        for kind, end in _EMBEDDINGS.items()
        for key in weights
        if f".{key}".endswith(f".{end}")
    ]
    if len(found) != 1:
        cause = "several models" if found else "an architecture that circuitmatch does not know"
        raise ModelError(
            f"{name} holds {cause} (its weights start with {', '.join(list(weights)[:3])}); "
            "it reads HookedTransformer, GPT-2, nanoGPT, Llama and GPT-NeoX, one to a file"
        )
    ((kind, key),) = found
    prefix = key.removesuffix(_EMBEDDINGS[kind])
    body = {
        k.removeprefix(prefix): x
        for k, x in weights.items()
        if k.startswith(prefix) and not _HEAD.fullmatch(k)
    }
    head = {k: x for k, x in weights.items() if _HEAD.fullmatch(k)}
    if rest := [k for k in weights if not k.startswith(prefix) and k not in head]:
        raise ModelError(
            f"{name} has weights outside the transformer, which would be lost: {rest[:4]}"
        )
    layers = len({x[1] for k in body if (x := re.match(r"(?:blocks|h|layers)\.(\d+)\.", k))})
    try:
        width = weights[key].shape[1]
        options.add_neighbour(path, width, layers)
        options.get(WIDTH, "the width", width)
        options.get(LAYERS, "the number of layers", layers)
        if kind == "hooked":
            model = native_model(_hooked(body, layers, options), body | head, name)
        else:
            huggingface.check_architecture(options.merged.get("model_type", kind), name)
            body = {k: x for k, x in body.items() if not k.endswith(_BUFFERS)}
            config = _gpt2(body, options) if kind == "gpt2" else _rotary(kind, body, options)
            config |= {"model_type": kind, "num_hidden_layers": layers, "hidden_size": width}
            config["vocab_size"] = len(weights[key])
            model = huggingface.from_parts(config, body, _head(head, options), name)
    except (KeyError, IndexError) as error:
        raise ModelError(f"{name} lacks the weight {error}, or has it in another shape") from None
    return replace(model, notes=tuple(options.notes))


def _entries(value: Any) -> dict[Any, Any]:
    return vars(value) if isinstance(value, Inert) else value if isinstance(value, dict) else {}


def _weights(stored: Any, options: Options, depth: int = _DEPTH) -> Weights:
    """A state dict, a whole pickled module, or either under a usual key of a training state."""
    entries = _entries(stored)
    if "_modules" in entries:
        return _module_state(stored, "", 20)
    tensors = {str(key): x for key, x in entries.items() if isinstance(x, Tensor)}
    if any("." in key for key in tensors):
        return tensors
    inner = {}
    for key, value in entries.items() if depth else ():
        if found := _weights(value, options, depth - 1):
            inner[key] = found
    usual = [key for key in _WEIGHT_KEYS if key in inner]
    if len(inner) > 1 and not usual:
        raise ModelError(f"{options.name} holds several models ({list(inner)[:4]}); save one alone")
    if not inner and depth == _DEPTH:
        raise ModelError(f"{options.name} holds no model's weights; is it the right file?")
    chosen = next(iter(usual or inner), None)
    if len(inner) > 1:
        options.notes.append(
            f"The file has weights under {list(inner)}; those of {chosen!r} were used."
        )
    return inner.get(chosen, {})


def _module_state(module: Any, prefix: str, depth: int) -> Weights:
    entries = _entries(module)
    own = _entries(entries.get("_parameters")) | _entries(entries.get("_buffers"))
    state = {prefix + key: x.detach() for key, x in own.items() if isinstance(x, Tensor)}
    for key, child in _entries(entries.get("_modules")).items() if depth else ():
        state |= _module_state(child, f"{prefix}{key}.", depth - 1)
    return state


def _config(stored: Any, depth: int = _DEPTH) -> Config:
    """The plain values of every config in the file. Where they overlap, the model's own wins."""
    entries = _entries(stored)
    config = {k: x for k, x in entries.items() if isinstance(k, str) and _is_plain(x)}
    if depth == _DEPTH or "_modules" in entries:
        config = {k: x for k, x in config.items() if k in (*HEADS, *ACTIVATION)}
    inner = [*_entries(entries.get("_modules")).values(), entries.get("model")]
    for value in [*inner, *(entries.get(key) for key in reversed(_CONFIG_KEYS))] if depth else []:
        config |= _config(value, depth - 1)
    return config


def _is_plain(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(x, str | int | float | None) for x in inner)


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
    config["gated_mlp"] = "blocks.0.mlp.W_gate" in body
    if "blocks.0.attn._W_K" in body:
        config["n_key_value_heads"] = len(body["blocks.0.attn._W_K"])
    if "blocks.0.ln1.w" in body:
        config["normalization_type"] = "LN" if "blocks.0.ln1.b" in body else "RMS"
        config["final_rms"] = "ln_final.b" not in body
    elif "normalization_type" not in config:
        config["normalization_type"] = None
        options.notes.append(
            "The file has no LayerNorm weights, so the model was assumed to have no LayerNorm. If "
            'they were folded away, give --config with {"normalization_type": "LNPre"}.'
        )
    if "use_attn_scale" not in config:
        options.notes.append(
            "The file has no full config, so HookedTransformer's defaults were assumed for what "
            "weights cannot show: causal attention, scaled by 1/sqrt(d_head). --config sets them."
        )
    if "pos_embed.W_pos" in body:
        return config | {"n_ctx": len(body["pos_embed.W_pos"])}
    if "blocks.0.attn.rotary_sin" not in body:
        raise ModelError(f"{options.name} has neither learned nor rotary positions (is it alibi?)")
    return _rotation(body["blocks.0.attn.rotary_sin"].double()) | config


def _rotation(sines: Tensor) -> Config:
    """The table of sines shows how dimensions are paired, and the base of their frequencies."""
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
    """Changes `body` to Hugging Face's layout, if it has nanoGPT's."""
    width = body["wte.weight"].shape[1]
    config = {key: x for key, x in options.merged.items() if key in _GPT2_OPTIONS}
    config["num_attention_heads"] = options.heads(width)
    is_nano = body["h.0.attn.c_attn.weight"].shape == (3 * width, width)
    for key in [key for key in body if key.endswith(".weight") and not key.startswith("w")]:
        body[key] = body[key].T if is_nano and body[key].ndim == 2 else body[key]
        if is_nano:
            body.setdefault(key.replace(".weight", ".bias"), torch.zeros(body[key].shape[-1]))
    default = "gelu" if is_nano else "gelu_new"
    config["activation_function"] = options.assume(
        ACTIVATION, "the activation", default, "--activation"
    )
    if "wpe.weight" not in body:
        size = options.get(("n_positions", "n_ctx", "block_size"), "the context") or 1_024
        body["wpe.weight"] = torch.zeros(size, width)
        options.notes.append(huggingface.NO_POSITIONS)
    config["n_inner"] = body["h.0.mlp.c_fc.weight"].shape[1]
    return config | {"max_position_embeddings": len(body["wpe.weight"])}


def _rotary(kind: str, body: Weights, options: Options) -> Config:
    """Llama and GPT-NeoX, most of whose options leave no trace in the weights."""
    config = {key: x for key, x in options.merged.items() if key in _ROTARY_OPTIONS}
    config["hidden_act"] = options.assume(
        ACTIVATION, "the activation", "silu" if kind == "llama" else "gelu", "--activation"
    )
    if "max_position_embeddings" not in config:
        options.notes.append(
            f"The file has no full config, so Hugging Face's defaults for {kind} were assumed for "
            "the rotary positions, the norms and the context. --config sets them."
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


_GPT2_OPTIONS = ("layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")
_ROTARY_OPTIONS = (
    *("max_position_embeddings", "rms_norm_eps", "layer_norm_eps", "use_parallel_residual"),
    *("rope_parameters", "rope_scaling", "rope_theta", "rotary_pct", "rotary_emb_base"),
)
