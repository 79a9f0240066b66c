"""A sweep over all heads in each other library, with what its documentation offers for speed."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

Ids = Int[Tensor, "seq pos"]
Metric = Callable[[Float[Tensor, "seq pos logit"]], Tensor]
Sweep = Callable[[Ids, Ids, int, Metric], Float[Tensor, "layer head"]]
"""From the base, the source, and how many of the last positions the metric is given."""


def installed(hf: Any) -> dict[str, Sweep]:
    """For a Hugging Face GPT-2. Wrapping the model is not part of the timed work."""
    makers: dict[str, Callable[[Any], Sweep]] = {
        "transformer_lens": _transformer_lens,
        "nnsight": _nnsight,
        "nnsight batched": partial(_nnsight, is_batched=True),
        "pyvene": _pyvene,
    }
    return {x: make(copy.deepcopy(hf)) for x, make in makers.items() if find_spec(x.split()[0])}


def _transformer_lens(hf: Any) -> Sweep:
    """Its `start_at_layer` still runs the earlier blocks, so it would save nothing."""
    from transformer_lens import patching
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    bridge: Any = build_bridge_from_module(hf, "GPT2LMHeadModel", hf_config=hf.config).eval()

    def sweep(base: Ids, source: Ids, scored: int, metric: Metric) -> Tensor:
        _, cache = bridge.run_with_cache(source, names_filter=lambda name: name.endswith("hook_z"))
        return patching.get_act_patch_attn_head_out_all_pos(
            bridge, base, cache, lambda x: metric(x[:, -scored:])
        )

    return sweep


def _nnsight(hf: Any, is_batched: bool = False) -> Sweep:
    """It skips the blocks before a patch. Batched, a layer's heads share one pass."""
    import nnsight

    model, heads = nnsight.NNsight(hf), hf.config.n_head
    blocks, width = list(model.transformer.h), hf.config.n_embd // heads
    groups = [range(heads)] if is_batched else [range(k, k + 1) for k in range(heads)]

    def sweep(base: Ids, source: Ids, scored: int, metric: Metric) -> Tensor:
        sources, streams, found = [], [], list[Tensor]()
        with model.trace(source, use_cache=False) as tracer:
            for block in blocks:
                sources.append(block.attn.c_proj.input.save())
            tracer.stop()
        with model.trace(base, use_cache=False) as tracer:
            for block in blocks:
                streams.append(block.input.save())
            tracer.stop()
        for (layer, z), group in product(enumerate(sources), groups):
            stream, ids = streams[layer].repeat(len(group), 1, 1), base.repeat(len(group), 1)
            with model.trace(ids, use_cache=False, logits_to_keep=scored):
                for block in blocks[:layer]:
                    block.skip(stream)
                copies = blocks[layer].attn.c_proj.input.chunk(len(group))
                for head, own in zip(group, copies, strict=True):
                    part = slice(head * width, (head + 1) * width)
                    own[..., part] = z[..., part]
                logits = model.lm_head.output.save()
            found += map(metric, logits.chunk(len(group)))
        return torch.stack(found).view(-1, heads)

    return sweep


def _pyvene(hf: Any) -> Sweep:
    import pyvene

    def sweep(base: Ids, source: Ids, scored: int, metric: Metric) -> Tensor:
        found, options = [], {"use_cache": False, "logits_to_keep": scored}
        for layer in range(hf.config.n_layer):
            place = {"layer": layer, "component": "head_attention_value_output", "unit": "h.pos"}
            config = pyvene.IntervenableConfig([place], pyvene.VanillaIntervention)
            model = pyvene.IntervenableModel(config, hf)
            for head in range(hf.config.n_head):
                units = [[[[head]] * len(base), [list(range(base.shape[1]))] * len(base)]]
                inputs = {"input_ids": base, **options}, [{"input_ids": source, **options}]
                found.append(metric(model(*inputs, {"sources->base": (units, units)})[1].logits))
        return torch.stack(found).view(hf.config.n_layer, -1)

    return sweep
