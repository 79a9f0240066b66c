"""Other ways of storing HookedTransformer's kind of model, put into its names and shapes."""

import re

import torch

from circuitmatch.errors import ModelError
from circuitmatch.models.importers.options import ACTIVATION, Options
from circuitmatch.models.importers.stored import Weights

_TABLES = {"embed": "W_E", "pos_embed": "W_pos"}


def as_hooked(weights: Weights, options: Options) -> Weights:
    """Convert a bridge's or the grokking code's weights. Any others come back as they are."""
    if {"embed.weight", "blocks.0.attn.q.weight"} <= weights.keys():
        return _from_bridge(weights, options)
    if "embed.W_E" in weights and weights.get("blocks.0.attn.W_O", torch.zeros(0)).ndim == 2:
        return _from_grokking(weights)
    return weights


def _from_grokking(weights: Weights) -> Weights:
    """Convert weights from the code of Nanda et al. (arXiv 2301.05217), which stores most matrices
    the other way round."""
    found = dict(weights)
    for key, x in weights.items():
        if key.endswith(("W_E", "W_Q", "W_K", "W_V", "W_in", "W_out")):
            found[key] = x.mT
        if key.endswith("W_O"):
            heads, d_head, width = weights[key.replace("W_O", "W_Q")].shape
            found[key] = x.T.reshape(heads, d_head, width)
            found |= {key.replace("W_O", f"b_{y}"): torch.zeros(heads, d_head) for y in "QKV"}
            found[key.replace("W_O", "b_O")] = torch.zeros(width)
    return {"unembed.b_U": torch.zeros(weights["unembed.W_U"].shape[1])} | found


def _from_bridge(weights: Weights, options: Options) -> Weights:
    """Convert the weights of a bridge.

    A TransformerLens 4 bridge gives every family the same names. What else tells them apart is the
    order of the weights, and GPT-2's way of storing its MLP.
    """
    first = next(key for key in weights if key.startswith("blocks."))
    rows, columns = weights.get("blocks.0.mlp.in.weight", torch.zeros(0, 1)).shape
    is_gpt2 = ".ln1" not in first if rows == columns else rows == weights["embed.weight"].shape[1]
    is_rotary, is_sorted = "pos_embed.weight" not in weights, [*weights] == sorted(weights)
    if (is_rotary and ".ln1" not in first) or (rows == columns and is_sorted):
        raise ModelError(
            f"{options.name} is a bridge's state dict, which does not say what family of model it "
            "wraps; save the Hugging Face model itself, or give load_model the live bridge"
        )
    if is_gpt2:
        default = options.assume(ACTIVATION, "the activation", "gelu_new", "--activation")
        options.sources["GPT-2"] = {ACTIVATION[0]: default}
    queries = len(weights["blocks.0.attn.q.weight"])
    d_head, found = queries // options.heads(queries), {}
    for key, x in weights.items():
        path, _, kind = key.rpartition(".")
        parent, _, name = path.rpartition(".")
        letter = "W" if kind == "weight" else "b"
        if name in _TABLES:
            found[f"{path}.{_TABLES[name]}"] = x
        elif name == "unembed":
            found[f"{path}.{letter}_U"] = x.t()
        elif re.fullmatch("[qkvo]", name):
            shared = "_" if name in "kv" and len(x) < queries else ""
            if name != "o":
                x = x.unflatten(0, (-1, d_head))
                x = x.mT if kind == "weight" else x
            elif kind == "weight":
                x = (x if is_gpt2 else x.T).unflatten(0, (-1, d_head))
            found[f"{parent}.{shared}{letter}_{name.upper()}"] = x
        elif name.startswith("ln"):
            found[f"{path}.{kind[0]}"] = x
        else:
            found[f"{parent}.{letter}_{name}"] = x if is_gpt2 else x.t()
    if is_rotary:
        rotary = {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True}
        options.sources["a bridge"] = rotary
    return found
