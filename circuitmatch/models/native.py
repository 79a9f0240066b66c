"""Weights in the layout of HookedTransformer, as a native TransformerLens model.

The native model ignores several options of a config without a word, so each of those is folded
into the weights here, or refused.
"""

import math
from typing import Any

import torch
from transformer_lens import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.native.model import NativeModel
from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_claims, check_finite, check_layers, stored_bytes
from circuitmatch.models.model import Model
from circuitmatch.models.stored import Weights

MODEL_TYPE = "hooked_transformer"
ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu", "solu", "solu_ln")

_MASK = 4_096
_PASSED_ON = (
    *("d_model", "d_head", "n_heads", "n_layers", "n_ctx", "d_vocab", "d_vocab_out", "d_mlp"),
    *("act_fn", "eps", "attn_only", "final_rms", "n_key_value_heads", "rotary_dim", "rotary_base"),
    *("positional_embedding_type", "attn_scores_soft_cap", "output_logits_soft_cap"),
)
_REFUSED = (
    *("parallel_attn_mlp", "use_local_attn", "gated_mlp", "post_embedding_ln", "num_experts"),
    *("use_qk_norm", "use_normalization_before_and_after", "use_NTK_by_parts_rope"),
)


def native_model(config: dict[str, Any], weights: Weights, name: str) -> Model:
    _check(config, weights, name)
    options = {key: config[key] for key in _PASSED_ON if config.get(key) is not None}
    try:
        options["normalization_type"] = config.get("normalization_type", "LN")
        cfg = TransformerBridgeConfig(**options)
        check_layers(cfg.n_layers, name)
        check_claims(lambda: NativeModel(cfg), stored_bytes(weights), name)
        with torch.random.fork_rng(devices=[]):
            bridge = TransformerBridge.boot_native(cfg).eval()
        converted = convert_tl_checkpoint(_folded(config, weights), cfg)
        bridge.load_state_dict(converted, strict=True)
    except ModelError:
        raise
    except Exception as error:  # A misfit surfaces in the converter, the model or the loader.
        raise ModelError(f"the weights in {name} do not fit its config: {brief(error)}") from None
    check_finite(bridge, name)
    return Model(bridge, name)


def _check(config: dict[str, Any], weights: Weights, name: str) -> None:
    found = [option for option in _REFUSED if config.get(option)]
    masks = [
        x[:_MASK, :_MASK] != 0
        for k, x in weights.items()
        if k.endswith("attn.mask") and x.ndim == 2
    ]
    if any(not x.equal(x | torch.ones_like(x).tril()) for x in masks):
        found.append("local attention (its attn.mask shows a window)")
    if config.get("attention_dir", "causal") != "causal" or any(x.triu(1).any() for x in masks):
        found.append("bidirectional attention")
    if config.get("positional_embedding_type") == "alibi":
        found.append("alibi positions")
    if not config.get("attn_only") and config.get("act_fn") not in ACTIVATIONS:
        found.append(f"the activation {config.get('act_fn')}")
    if found:
        raise ModelError(
            f"{name} uses {', '.join(found)}, which circuitmatch cannot run faithfully"
        )


def _folded(config: dict[str, Any], weights: Weights) -> Weights:
    """Fold the scale of the scores and the rotary pairing into the weights.

    The native model always divides scores by sqrt(d_head), and rotates neighbours together.
    """
    d_head = config["d_head"]
    scale = (config.get("attn_scale") or -1) if config.get("use_attn_scale", True) else 1
    gain = math.sqrt(d_head) / scale if scale > 0 else 1.0
    order = torch.arange(d_head)
    if config.get("positional_embedding_type") == "rotary" and not config.get(
        "rotary_adjacent_pairs"
    ):
        turned = config.get("rotary_dim") or d_head
        order[:turned] = torch.arange(turned).view(2, -1).T.flatten()
    folded = {}
    for key, weight in weights.items():
        if key.endswith(("W_Q", "b_Q")):
            by_layer = config.get("scale_attn_by_inverse_layer_idx")
            weight = weight.float() * gain / (int(key.split(".")[1]) + 1 if by_layer else 1)
        if key.endswith(("W_Q", "b_Q", "W_K", "b_K")):
            weight = weight[..., order]
        if "rotary_" not in key:
            folded[key] = weight.float()
    return folded
