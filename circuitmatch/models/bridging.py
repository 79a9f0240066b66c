"""A `Transformer` as a TransformerLens model, with the hooks that users know."""

import copy
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn
from transformer_lens import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge import generalized_components as parts
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformer_lens.model_bridge.sources import build_bridge_from_module

from circuitmatch.models.transformer import Norm, Transformer


def bridged(transformer: Transformer) -> TransformerBridge:
    """Return a bridge that has the transformer's own weights, and leaves it as it is."""
    # Bridging rewires a module in place, so it gets a copy of all but the numbers.
    shared: dict[int, Any] = {id(x): nn.Parameter(x.detach()) for x in transformer.parameters()}
    own = copy.deepcopy(transformer, shared | {id(x): x for x in transformer.buffers()})
    own.made_from = [transformer]  # type: ignore[assignment]
    sizes = asdict(transformer.sizes)
    d_value, mlps = sizes.pop("d_value"), [x.mlp for x in own.layers if x.mlp is not None]
    sizes["act_fn"] = sizes["act_fn"] or "relu"
    cfg = TransformerBridgeConfig(
        **sizes,
        attn_only=not mlps,
        gated_mlp=any(x.gate is not None for x in mlps),
        normalization_type=_kind_of_norm(own),
        positional_embedding_type="rotary" if own.pos is None else "standard",
    )
    bridge = build_bridge_from_module(
        own.eval(), "TransformerLensNative", tl_config=cfg, post_adapter_hook=partial(_adapt, own)
    )
    for block in bridge.blocks:
        # TransformerLens takes values to be as wide as queries.
        values, heads = block.attn.v.hook_out.hook_conversion, block.attn.o.hook_in.hook_conversion
        values.n_heads, values.d_head = cfg.n_key_value_heads, d_value
        heads.n_heads, heads.d_head = cfg.n_heads, d_value
        block.attn.original_component.on_scores = partial(block.attn.hook_attn_scores)
    return bridge.eval()


def _kind_of_norm(transformer: Transformer) -> str | None:
    """Name the norms if TransformerLens can compute them all itself, and so hook their insides."""
    norms = [x for block in transformer.layers for x in (block.ln1, block.ln2) if x is not None]
    kinds: set[str | None] = set()
    for norm in (*norms, transformer.ln_out):
        if not isinstance(norm, Norm) or norm.is_eps_outside:
            return None
        if not norm.centres and norm.bias is not None:
            return None
        kinds.add(("LN" if norm.centres else "RMS") + ("Pre" if norm.weight is None else ""))
    return kinds.pop() if len(kinds) == 1 else None


def _adapt(transformer: Transformer, adapter: Any) -> None:
    """Tell the adapter of TransformerLens' own model where ours differs."""
    blocks, mapped = transformer.layers, adapter.component_mapping["blocks"]
    aliases = mapped.hook_aliases = dict(mapped.hook_aliases)
    if "mlp" in mapped.submodules:
        maps: dict[str, GeneralizedComponent] = {
            "in": parts.LinearBridge(name="up"),
            "out": parts.LinearBridge(name="down"),
        }
        mlp: GeneralizedComponent
        if adapter.cfg.gated_mlp:
            maps["gate"] = parts.LinearBridge(name="gate", optional=True)
            mlp = parts.GatedMLPBridge(name="mlp", config=adapter.cfg, submodules=maps)
        else:
            mlp = parts.MLPBridge(name="mlp", submodules=maps)
        mapped.submodules["mlp"] = mlp
        mlp.optional = mapped.submodules["ln2"].optional = True
    for name, alias in {"ln1_post": "hook_attn_out", "ln2_post": "hook_mlp_out"}.items():
        if any(getattr(x, name) is not None for x in blocks):
            for block in (x for x in blocks if getattr(x, name) is None):
                setattr(block, name, nn.Identity())
            mapped.submodules[name] = GeneralizedComponent(name=name)
            aliases[alias] = f"{name}.hook_out"
    if any(x.is_parallel for x in blocks):
        del aliases["hook_resid_mid"]
    is_plain = not any(x.attn.query_steps or x.after_attention or x.ln1_post for x in blocks)
    if transformer.is_shortformer or transformer.before_head or not is_plain:
        adapter.supports_fold_ln = adapter.supports_center_writing_weights = False
