"""A TransformerLens bridge's weights as a `Transformer`, with no weight copied.

A bridge gives the parts of every family the same names. What it does not name, such as a window,
is read from the model that it wraps. The caller checks the result against that model's logits.
"""

import copy
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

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

FAMILIES = (
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "phi", "phi3", "stablelm"),
    *("starcoder2", "llama", "mistral", "qwen2", "qwen3", "olmo", "olmo2"),
    *("gemma", "gemma2", "gemma3_text", "native"),
)
"""Others may have an option that shows only on inputs longer than those that are checked."""
_WINDOWED = ("mistral", "phi3", "starcoder2", "qwen2", "qwen3", "gemma2", "gemma3_text")


class Unknown(Exception):
    """The bridge has a part that we do not represent."""


@torch.no_grad()
def transformer_of(bridge: Any) -> Transformer:
    source, cfg = bridge.original_model, bridge.cfg
    family = "native" if cfg.architecture == "TransformerLensNative" else source.config.model_type
    if family not in FAMILIES or getattr(getattr(source, "config", None), "clip_qkv", None):
        raise Unknown(family)
    layers = _BridgeLayers(bridge, family)
    tokens, first = _own(bridge, "embed"), list[nn.Module]()
    if (scale := getattr(tokens, "embed_scale", None)) is not None:
        first.append(Gain(tokens.weight.new_full([cfg.d_model], float(scale)), None))
    if norm := _norm(_own(bridge, "embed_ln"), cfg.d_model):
        first.append(norm)
    table = _own(bridge, "pos_embed")
    cap = cfg.output_logits_soft_cap or 0
    return Transformer(
        Embedding(tokens.weight.detach()),
        None if table is None else Embedding(table.weight.detach()[getattr(table, "offset", 0) :]),
        [layers.block(layer) for layer in range(cfg.n_layers)],
        _norm(_own(bridge, "ln_final"), cfg.d_model),
        _linear(_own(bridge, "unembed")),
        cfg.n_ctx,
        after_embedding=first,
        after_head=[Cap(cap)] if cap > 0 else [],
        is_shortformer=cfg.positional_embedding_type == "shortformer",
    )


class _BridgeLayers:
    def __init__(self, bridge: Any, family: str) -> None:
        self._bridge, self._family, self._cfg = bridge, family, bridge.cfg
        self._config = getattr(bridge.original_model, "config", None)
        self._rotations: dict[str | None, list[nn.Module]] = {}

    def block(self, layer: int) -> Block:
        theirs, width = self._bridge.blocks[layer], self._cfg.d_model
        norms = {x: _norm(_own(theirs, x), width) for x in ("ln1", "ln2", "ln1_post", "ln2_post")}
        is_parallel = bool(self._cfg.parallel_attn_mlp) and self._family != "native"
        if is_parallel and norms["ln2"] is None:
            norms["ln2"] = norms["ln1"]
        mlp = None if self._cfg.attn_only else self._mlp(theirs.mlp)
        block = Block(
            norms["ln1"], self._attention(theirs.attn, layer), norms["ln2"], mlp, is_parallel
        )
        block.ln1_post, block.ln2_post = norms["ln1_post"], norms["ln2_post"]
        return block

    def _attention(self, theirs: Any, layer: int) -> Attention:
        cfg, own = self._cfg, theirs.original_component
        maps = [_linear(_own(theirs, name)) for name in "qkvo"]
        kinds = getattr(self._config, "layer_types", None)
        steps = {name: [*self._rotation(kinds[layer] if kinds else None)] for name in "qk"}
        for name in (x for x in "qk" if _own(theirs, f"{x}_norm") is not None):
            size = len(_own(theirs, f"{name}_norm").weight)
            norm = _norm(_own(theirs, f"{name}_norm"), size)
            assert isinstance(norm, Norm)
            gain = Gain(
                *(None if x is None else x.view(-1, cfg.d_head) for x in (norm.weight, norm.bias))
            )
            steps[name].insert(0, HeadNorm(norm, gain, is_joint=size != cfg.d_head))
        scale = getattr(own, "scaling", None)
        if self._family in ("native", "gpt_neo"):
            scale = 1 / getattr(own, "scale", 1)
        return Attention(
            maps,
            cfg.n_heads,
            scale=scale,
            query_steps=steps["q"],
            key_steps=steps["k"],
            bias=self._bias(own, kinds[layer] if kinds else None),
            cap=max(cfg.attn_scores_soft_cap or 0, 0),
        )

    def _bias(self, attention: Any, kind: str | None) -> positions.Bias | None:
        cfg, size = self._cfg, None
        if self._family in _WINDOWED:
            size = getattr(self._config, "sliding_window", None)
        if cfg.positional_embedding_type == "alibi":
            return positions.alibi(positions.alibi_slopes(cfg.n_heads), cfg.n_ctx)
        if getattr(attention, "attention_type", None) == "local":
            size = getattr(self._config, "window_size", None)
        if not size or size >= cfg.n_ctx or kind == "full_attention":
            return None
        return positions.window(size, cfg.n_ctx)

    def _rotation(self, kind: str | None) -> list[nn.Module]:
        """Return the rotation of the layers of this kind, if the model has rotary positions."""
        if kind in self._rotations:
            return self._rotations[kind]
        cfg, theirs = self._cfg, _own(self._bridge, "rotary_emb")
        found: list[nn.Module] = []
        if theirs is not None:
            # Asked for many positions, some change their frequencies for good.
            theirs, places = copy.deepcopy(theirs).cpu(), torch.arange(cfg.n_ctx)[None]
            named = [kind] if self._family == "gemma3_text" else []
            cos, sin = (x[0].chunk(2, -1)[0] for x in theirs(torch.zeros(1), places, *named))
            found = [positions.Rotation.of(cos, sin, cfg.d_head, pairs_neighbours=False)]
        elif self._family == "gptj":
            turned = cfg.rotary_dim or cfg.d_head
            found = [positions.rotary(cfg.n_ctx, cfg.d_head, turned, pairs_neighbours=True)]
        elif cfg.positional_embedding_type == "rotary":
            theirs = self._bridge.original_model.rotary
            cos, sin = (x[:, ::2].cpu() for x in (theirs.cos_cached, theirs.sin_cached))
            found = [positions.Rotation.of(cos, sin, cfg.d_head, pairs_neighbours=True)]
        return self._rotations.setdefault(kind, found)

    def _mlp(self, theirs: Any) -> MLP:
        up, down, gate = (_own(theirs, name) for name in ("in", "out", "gate"))
        name = "gelu_new" if self._family == "bloom" else self._cfg.act_fn or "gelu"
        return MLP(
            _linear(up),
            activations.named(name),
            _linear(down),
            gate=None if gate is None else _linear(gate),
            inner=_norm(_own(theirs, "ln"), _linear(up).out_features),
        )


def _own(parent: Any, name: str) -> Any:
    """Return the module that a part of the bridge wraps, or None if there is no such part."""
    return getattr(getattr(parent, name, None), "original_component", None)


def _linear(module: Any) -> Linear:
    # Hugging Face's Conv1D is a linear layer stored the other way round. Importing it is slow.
    is_transposed = type(module).__name__ == "Conv1D"
    if not is_transposed and not isinstance(module, nn.Linear):
        raise Unknown(type(module).__name__)
    weight = module.weight.detach()
    return Linear(weight.T if is_transposed else weight, _weight(module, "bias"))


def _weight(module: Any, name: str) -> Tensor | None:
    weight = getattr(module, name, None)
    return None if weight is None else weight.detach()


def _norm(module: Any, width: int) -> nn.Module | None:
    """Return the norm that computes what the module does. Each family has a class of its own."""
    if module is None or isinstance(module, nn.Identity):
        return None
    gain, bias = _weight(module, "weight"), _weight(module, "bias")
    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5)
    x = torch.linspace(-1, 3, width)[None]
    wanted = copy.deepcopy(module).cpu().float()(x)
    for centres, offset in product((True, False), (0, 1)):
        # Gemma stores its gain less 1.
        own = [None if y is None else y.cpu().float() for y in (gain, bias)]
        own[0] = None if own[0] is None else own[0] + offset
        if torch.allclose(Norm(own[0], own[1], centres, eps)(x), wanted, rtol=1e-4, atol=1e-5):
            return Norm(gain + 1 if offset and gain is not None else gain, bias, centres, eps)
    raise Unknown(type(module).__name__)
