"""Weights in the layout of HookedTransformer, which is also that of the models that we compile."""

from collections.abc import Mapping

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from circuitmatch.errors import ModelError
from circuitmatch.models.checks import bidirectional, check_sizes
from circuitmatch.models.importers.options import Config
from circuitmatch.models.importers.weights import Reader
from circuitmatch.models.transformer import (
    MLP,
    Attention,
    Block,
    Cap,
    Embedding,
    Gain,
    Linear,
    Norm,
    Transformer,
    activations,
    positions,
)
from circuitmatch.models.transformer.attention import HeadNorm

MODEL_TYPE = "hooked_transformer"

_DEFAULTS: Config = {
    "eps": 1e-5,
    "positional_embedding_type": "standard",
    "use_attn_scale": True,
    "attn_scale": -1,
    "rotary_base": 10_000,
    "attention_dir": "causal",
    "attn_scores_soft_cap": -1,
    "output_logits_soft_cap": -1,
}
_REFUSED = ("num_experts", "use_NTK_by_parts_rope")
_POSITIONS = ("standard", "shortformer", "rotary", "alibi")
_NORMS = ("LN", "LNPre", "RMS", "RMSPre", None)
TABLES = ("attn.IGNORE", "attn.rotary_sin", "attn.rotary_cos")


def transformer(config: Config, weights: Mapping[str, Tensor], name: str) -> Transformer:
    config = (
        _DEFAULTS
        | {key: x for key, x in config.items() if x is not None}
        | {"normalization_type": config.get("normalization_type", "LN")}
    )
    _check(config, name)
    layers = _HookedLayers(config, Reader({key: x.detach() for key, x in weights.items()}, name))
    reader, width, kind = layers.reader, config["d_model"], config["positional_embedding_type"]
    tokens, table = reader.take("embed.W_E", config["d_vocab"], width), None
    if kind in ("standard", "shortformer"):
        table = Embedding(reader.take("pos_embed.W_pos", config["n_ctx"], width))
    else:
        # With ALiBi, HookedTransformer has this table and never uses it.
        reader.optional("pos_embed.W_pos", -1, width)
    first = [layers.norm("embed.ln", "LN", width)] if "embed.ln.w" in reader else []
    blocks = [layers.block(layer) for layer in range(config["n_layers"])]
    norm = config["normalization_type"]
    if norm and config.get("final_rms"):
        norm = norm.replace("LN", "RMS")
    last = layers.norm("ln_final", norm, width)
    head = layers.linear("unembed.W_U", "unembed.b_U", width, -1)
    reader.finish(TABLES)
    cap = config["output_logits_soft_cap"]
    return Transformer(
        *(Embedding(tokens), table, blocks, last, head, config["n_ctx"]),
        after_embedding=first,
        after_head=[Cap(cap)] if cap > 0 else [],
        is_shortformer=kind == "shortformer",
    )


def _check(config: Config, name: str) -> None:
    check_sizes(config["n_layers"], config["d_vocab"], name)
    if config["attention_dir"] != "causal":
        raise bidirectional(name)
    found = [option for option in _REFUSED if config.get(option)]
    for option, known in {
        "positional_embedding_type": _POSITIONS,
        "normalization_type": _NORMS,
    }.items():
        if config[option] not in known:
            found.append(f"the {option} {config[option]}")
    if found:
        raise ModelError(
            f"{name} uses {', '.join(found)}, which circuitmatch cannot run faithfully"
        )


class _HookedLayers:
    def __init__(self, config: Config, reader: Reader) -> None:
        self.config, self.reader = config, reader
        n_ctx, heads, d_head = config["n_ctx"], config["n_heads"], config["d_head"]
        reader.check_room(n_ctx * heads * d_head)
        self._rotation: list[nn.Module] = []
        self._alibi: positions.Bias | None = None
        if config["positional_embedding_type"] == "rotary":
            turned, is_adjacent = (
                config.get("rotary_dim") or d_head,
                config.get("rotary_adjacent_pairs"),
            )
            base = config["rotary_base"]
            self._rotation = [positions.rotary(n_ctx, d_head, turned, base, bool(is_adjacent))]
        if config["positional_embedding_type"] == "alibi":
            # HookedTransformer has this series for any number of heads.
            self._alibi = positions.alibi(2 ** (-8 * torch.arange(1, heads + 1) / heads), n_ctx)

    def block(self, layer: int) -> Block:
        config, path = self.config, f"blocks.{layer}"
        kind, width = config["normalization_type"], config["d_model"]
        norm, mlp = None, None
        if not config.get("attn_only"):
            norm, mlp = self.norm(f"{path}.ln2", kind, width), self._mlp(f"{path}.mlp")
        is_parallel = bool(config.get("parallel_attn_mlp")) and mlp is not None
        block = Block(
            self.norm(f"{path}.ln1", kind, width), self._attention(layer), norm, mlp, is_parallel
        )
        for name in (x for x in ("ln1_post", "ln2_post") if f"{path}.{x}.w" in self.reader):
            setattr(block, name, self.norm(f"{path}.{name}", "RMS", width))
        return block

    def norm(self, path: str, kind: str | None, width: int) -> nn.Module:
        if kind is None:
            return nn.Identity()
        gain = None if kind.endswith("Pre") else self.reader.take(f"{path}.w", width)
        bias = self.reader.take(f"{path}.b", width) if kind == "LN" else None
        return Norm(gain, bias, kind.startswith("LN"), self.config["eps"])

    def linear(self, weight: str, bias: str, inputs: int, outputs: int) -> Linear:
        matrix = self.reader.take(weight, inputs, outputs)
        return _linear(matrix.T, self.reader.optional(bias, matrix.shape[1]))

    def _attention(self, layer: int) -> Attention:
        config, reader, path = self.config, self.reader, f"blocks.{layer}.attn"
        width, heads, d_head = config["d_model"], config["n_heads"], config["d_head"]
        maps = []
        for name in "QKV":
            shared = "_" if f"{path}._W_{name}" in reader else ""
            count = (config.get("n_key_value_heads") or heads) if name != "Q" else heads
            weight = reader.take(f"{path}.{shared}W_{name}", count, width, d_head)
            bias = reader.optional(f"{path}.{shared}b_{name}", count, d_head)
            maps.append(_linear(weight.mT.flatten(0, 1), None if bias is None else bias.flatten()))
        output = reader.take(f"{path}.W_O", heads, d_head, width).flatten(0, 1)
        maps.append(_linear(output.T, reader.optional(f"{path}.b_O", width)))
        steps = {name: [*self._rotation] for name in "qk"}
        for name in (x for x in "qk" if f"{path}.{x}_norm.w" in reader):
            gain = Gain(reader.take(f"{path}.{name}_norm.w", d_head)[None], None)
            steps[name].insert(0, HeadNorm(Norm(None, None, False, config["eps"]), gain))
        divisor = config["attn_scale"] if config["attn_scale"] > 0 else d_head**0.5
        divisor = divisor if config["use_attn_scale"] else 1
        divisor *= layer + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        return Attention(
            maps,
            heads,
            scale=1 / divisor,
            query_steps=steps["q"],
            key_steps=steps["k"],
            bias=self._bias(layer, reader.optional(f"{path}.mask", -1, -1)),
            cap=max(config["attn_scores_soft_cap"], 0),
        )

    def _bias(self, layer: int, mask: Tensor | None) -> positions.Bias | None:
        """Return ALiBi with the layer's window, which is as its stored mask shows if it has one."""
        config, size = self.config, None
        if mask is not None and mask.numel():
            size = _window(mask != 0, self.reader.name)
        elif config.get("use_local_attn"):
            if not {"attn_types", "window_size"} <= config.keys():
                raise ModelError(
                    f"{self.reader.name} has use_local_attn, so its config needs attn_types and "
                    "window_size"
                )
            size = config["window_size"] if config["attn_types"][layer] == "local" else None
        if size is None:
            return self._alibi
        window = positions.window(size, config["n_ctx"])
        return window if self._alibi is None else window + self._alibi

    def _mlp(self, path: str) -> MLP:
        config, reader, width = self.config, self.reader, self.config["d_model"]
        up = self.linear(f"{path}.W_in", f"{path}.b_in", width, -1)
        down = self.linear(f"{path}.W_out", f"{path}.b_out", up.out_features, width)
        activation, is_normed = (
            activations.named(config["act_fn"]),
            config["act_fn"].endswith("_ln"),
        )
        if f"{path}.W_gate" not in reader:
            kind = "LN" if f"{path}.ln.w" in reader else "LNPre"
            inner = self.norm(f"{path}.ln", kind, up.out_features) if is_normed else None
            return MLP(up, activation, down, inner=inner)
        if is_normed:
            raise ModelError(
                f"{reader.name} has a gated MLP with {config['act_fn']}, which is not run"
            )
        gate = self.linear(f"{path}.W_gate", f"{path}.b_gate", width, up.out_features)
        if up.bias is not None:
            # HookedTransformer adds this bias after the product.
            added = down(up.bias)
            up, down = Linear(up.weight, None), Linear(down.weight, added)
        return MLP(up, activation, down, gate)


def _linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return Linear(weight.contiguous(), bias)


def _window(mask: Bool[Tensor, "query key"], name: str) -> int | None:
    """Return how many keys a query sees under this mask, or None if it sees all before it."""
    if mask.triu(1).any():
        raise bidirectional(name)
    size = int(mask[-1].sum())
    if not mask.equal(torch.ones_like(mask).tril().triu(1 - size)):
        raise ModelError(f"the attn.mask of {name} is neither causal nor a sliding window")
    return None if size == len(mask) else size
