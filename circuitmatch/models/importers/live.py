"""A model that is in memory. It is copied, and left as it was."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_finite, check_sizes, is_close
from circuitmatch.models.importers.module.hosting import private_copy
from circuitmatch.models.importers.module.mapping import from_module
from circuitmatch.models.importers.module.running import MAX_CONTEXT
from circuitmatch.models.importers.tokens import token_id
from circuitmatch.models.importers.verifying import Trial, represented, through_hooks
from circuitmatch.models.model import Model
from circuitmatch.models.network import Network


def from_live(source: nn.Module, name: str, longest: int = MAX_CONTEXT) -> Model:
    """A plain module is read for inputs of up to `longest` tokens."""
    hooks = _hooks(source)
    if is_bridge(source):
        model = _from_bridge(source, name, bool(hooks))
    elif _derives_from(source, "transformers", "PreTrainedModel"):
        # It imports TransformerLens, which takes seconds.
        from circuitmatch.models.importers import huggingface

        model = huggingface.from_live(private_copy(source, name), name)
    else:
        model = from_module(source, name, longest)
    if not hooks:
        return model
    note = (
        f"{name} has hooks left on it, at {', '.join(hooks[:5])}. They are a part of the model "
        "that was analysed; remove them before loading if that is not meant."
    )
    return replace(model, notes=(*model.notes, note))


def is_bridge(source: object) -> bool:
    return _derives_from(source, "transformer_lens", "TransformerBridge")


def _derives_from(source: object, package: str, name: str) -> bool:
    """Do what `isinstance` would, without the seconds that it takes to import the package."""
    classes = type(source).__mro__
    return any(x.__name__ == name and x.__module__.partition(".")[0] == package for x in classes)


def _hooks(source: Any) -> list[str]:
    """Name the places that have a forward hook, other than one that their library put there."""
    if is_bridge(source):
        names = {id(x): key for key, x in source.hook_dict.items() if x.fwd_hooks}
        return [*names.values()]
    found = []
    for name, part in source.named_modules():
        hooks = [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        packages = {str(getattr(x, "__module__", "")).partition(".")[0] for x in hooks}
        if packages - {"torch", "transformers", "accelerate"}:
            found.append(name or type(source).__name__)
    return found


@torch.no_grad()
def _from_bridge(source: Any, name: str, has_hooks: bool) -> Model:
    check_finite(source, "the bridge")
    check_sizes(source.cfg.n_layers, source.cfg.d_vocab, name)
    bridge = copy.deepcopy(source).float().eval()
    bridge.to("cpu", print_details=False)
    try:
        trial = Trial.of(bridge, bridge.cfg.d_vocab, bridge.cfg.n_ctx, name)
    except ModelError:
        raise
    except Exception as error:  # An adapter may reject position ids or a mask in any way.
        raise ModelError(f"TransformerLens cannot run {name}: {brief(error)}") from None
    model = None
    if not has_hooks:
        # The bridge of a loaded model keeps the transformer that it was made from.
        for transformer in getattr(bridge.original_model, "made_from", ()):
            if is_close(gap := trial.gap(transformer), trial.rounding):
                model = Model(Network(transformer), name, parity=gap, rounding=trial.rounding)
        model = model or represented(bridge, trial, name)
    model = model or through_hooks(bridge, 0.0, trial, name)
    return replace(
        model, token_id=partial(token_id, source.tokenizer) if source.tokenizer else None
    )
