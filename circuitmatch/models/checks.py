"""Checks that a loaded model is the model that was meant."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.errors import ModelError

Logits = Float[Tensor, "*cell logit"]

PARITY = 1e-4
"""The largest `difference` that is accepted, unless rounding alone gives a tenth of it."""
_ROUNDINGS = 10
_MOST_ROUNDING = 0.01
MAX_LAYERS = 256
_UNSTORED_BYTES = 500_000_000
"""Masks and tables of positions that a file need not hold."""


def difference(logits: Logits, wanted: Logits) -> float:
    """Return the largest difference of a logit, as a share of that logit if it is above 1.

    Each has its own scale, so one that is held at -1e30 excuses no other.
    """
    gaps = (logits - wanted).abs() / wanted.abs().clamp(min=1)
    return float(gaps.nan_to_num(torch.inf).masked_fill(logits == wanted, 0).max())


def is_close(gap: float, rounding: float) -> bool:
    return gap <= max(PARITY, _ROUNDINGS * min(rounding, _MOST_ROUNDING))


def rounding_of(run: Callable[[], Logits], model: torch.nn.Module, logits: Logits) -> float:
    """Measure how far the logits move when each layer's output changes in its last bit.

    Sharp attention makes this large, and then no two ways of running the model agree more closely.
    """
    generator = torch.Generator().manual_seed(0)

    def rounded(_: torch.nn.Module, __: object, x: object) -> object:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        # Normalization would undo a change of all entries in one direction.
        is_up = torch.randint(2, x.shape, generator=generator).bool()
        return torch.where(x.isfinite(), x.nextafter(torch.where(is_up, 2 * x, 0)), x)

    with ExitStack() as hooks:
        for layer in (x for x in model.modules() if list(x.parameters(recurse=False))):
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(rounded))
        return difference(run(), logits)


def check_finite(module: torch.nn.Module, name: str) -> None:
    for key, weight in module.named_parameters():
        # -inf is a way to rule out a logit or a key.
        if not (weight.isfinite() | weight.isneginf()).all():
            key = key.replace("._original_component", "")
            raise ModelError(
                f"{name} has NaN or infinite weights, in {key}; its training diverged, so use an "
                "earlier checkpoint"
            )


def check_logits(logits: Logits, name: str) -> None:
    if logits.isnan().any() or logits.isposinf().any() or logits.isneginf().all(-1).any():
        raise ModelError(
            f"{name} gives NaN or infinite logits: its weights are so large that its activations "
            "overflow in float32. Its training diverged, so use an earlier checkpoint"
        )


def bidirectional(name: str, option: str = "") -> ModelError:
    """Return the refusal of a model that looks ahead, naming the option that says so if any."""
    said = f" ({option})" if option else ""
    return ModelError(f"{name} has bidirectional attention{said}, and C-RASP only looks back")


def check_sizes(layers: Any, tokens: Any, name: str) -> None:
    """Refuse sizes that nothing can be learnt from, or that are past our limit."""
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise ModelError(f"{name} claims {layers:,} layers, and the limit is {MAX_LAYERS}")
    if isinstance(layers, int) and layers < 1:
        raise ModelError(f"{name} has no layers, and so no attention head to match with a step")
    if isinstance(tokens, int) and tokens < 2:
        raise ModelError(
            f"{name} has a vocabulary of only one token, so all its inputs of one length are the "
            "same, and no intervention can change anything"
        )


def check_claims(build: Callable[[], torch.nn.Module], stored: int | None, name: str) -> None:
    """Refuse a config that asks for far more than the `stored` bytes, before any is allocated."""
    with torch.device("meta"):
        empty = build()
    check_floats(sum(x.numel() for x in (*empty.parameters(), *empty.buffers())), stored, name)


def check_floats(floats: int, stored: int | None, name: str) -> None:
    if stored is not None and 4 * floats > 8 * stored + _UNSTORED_BYTES:
        raise ModelError(
            f"the config of {name} claims a model of {4 * floats / 1e9:,.1f} GB, but its weights "
            f"have {stored / 1e6:,.2f} MB; check its context, width and vocabulary"
        )


def stored_bytes(*weights: Mapping[str, Tensor]) -> int:
    """Return the size of the memory behind the tensors, since a tensor can claim any shape over one
    number."""
    storages = (x.untyped_storage() for own in weights for x in own.values())
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())
