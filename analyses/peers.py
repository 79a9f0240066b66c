"""A sweep over all heads in each other library, written as its documentation has it."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

Ids = Int[Tensor, "seq pos"]
Metric = Callable[[Float[Tensor, "seq pos logit"]], Tensor]
Sweep = Callable[[Ids, Ids, Metric], Float[Tensor, "layer head"]]


def installed(hf: Any) -> dict[str, Sweep]:
    """For a Hugging Face GPT-2. Wrapping the model is not part of the timed work."""
    makers = {"transformer_lens": _transformer_lens, "nnsight": _nnsight, "pyvene": _pyvene}
    return {name: make(copy.deepcopy(hf)) for name, make in makers.items() if find_spec(name)}


def _transformer_lens(hf: Any) -> Sweep:
    from transformer_lens import patching
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    bridge: Any = build_bridge_from_module(hf, "GPT2LMHeadModel", hf_config=hf.config).eval()

    def sweep(base: Ids, source: Ids, metric: Metric) -> Tensor:
        _, cache = bridge.run_with_cache(source, names_filter=lambda name: name.endswith("hook_z"))
        return patching.get_act_patch_attn_head_out_all_pos(bridge, base, cache, metric)

    return sweep


def _nnsight(hf: Any) -> Sweep:
    import nnsight

    model, heads = nnsight.NNsight(hf), hf.config.n_head
    width = hf.config.n_embd // heads

    def sweep(base: Ids, source: Ids, metric: Metric) -> Tensor:
        clean, found = [], []
        with model.trace(source):
            for block in model.transformer.h:
                clean.append(block.attn.c_proj.input.save())
        for block, z in zip(model.transformer.h, clean, strict=True):
            for head in range(heads):
                part = slice(head * width, (head + 1) * width)
                with model.trace(base):
                    block.attn.c_proj.input[..., part] = z[..., part]
                    logits = model.lm_head.output.save()
                found.append(metric(logits))
        return torch.stack(found).view(-1, heads)

    return sweep


def _pyvene(hf: Any) -> Sweep:
    import pyvene

    def sweep(base: Ids, source: Ids, metric: Metric) -> Tensor:
        found = []
        for layer in range(hf.config.n_layer):
            place = {"layer": layer, "component": "head_attention_value_output", "unit": "h.pos"}
            config = pyvene.IntervenableConfig([place], pyvene.VanillaIntervention)
            model = pyvene.IntervenableModel(config, hf)
            for head in range(hf.config.n_head):
                units = [[[[head]] * len(base), [list(range(base.shape[1]))] * len(base)]]
                inputs = {"input_ids": base}, [{"input_ids": source}]
                found.append(metric(model(*inputs, {"sources->base": (units, units)})[1].logits))
        return torch.stack(found).view(hf.config.n_layer, -1)

    return sweep
