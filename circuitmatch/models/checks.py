"""Checks that a loaded model is the model that was meant."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from circuitmatch.errors import ModelError

PARITY = 1e-4
"""The largest logit difference accepted, as a share of the largest logit if that is above 1."""
_ROUNDINGS = 10
MAX_LAYERS = 256
_UNSTORED_BYTES = 500_000_000
"""Masks and tables of positions that a file need not hold."""


def difference(
    logits: torch.Tensor, wanted: torch.Tensor, rounding: float = 0.0
) -> tuple[float, bool]:
    """Return the largest difference, and whether it is small or within the model's rounding."""
    gap = float((logits - wanted).abs().max())
    return gap, gap <= max(PARITY * max(1.0, float(wanted.abs().max())), _ROUNDINGS * rounding)


def rounding_of(
    run: Callable[[], torch.Tensor], model: torch.nn.Module, logits: torch.Tensor
) -> float:
    """Measure how far the logits move when each layer's output changes in its last bit.

    Sharp attention makes this large, and then no two ways of running the model agree more closely.
    """
    generator = torch.Generator().manual_seed(0)

    def rounded(_: torch.nn.Module, __: object, x: object) -> object:
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        # Normalization would undo a change of all entries in one direction.
        return x.nextafter(x * 2 * torch.randint(2, x.shape, generator=generator))

    with ExitStack() as hooks:
        for layer in (x for x in model.modules() if list(x.parameters(recurse=False))):
            hooks.enter_context(layer.register_forward_hook(rounded))
        return float((run() - logits).abs().max())


def check_finite(module: torch.nn.Module, name: str) -> None:
    for key, weight in module.named_parameters():
        if not weight.isfinite().all():
            key = key.replace("._original_component", "")
            raise ModelError(
                f"{name} has NaN or infinite weights, in {key}; its training diverged, so use an "
                "earlier checkpoint"
            )


def check_layers(layers: Any, name: str) -> None:
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise ModelError(f"{name} claims {layers:,} layers, and the limit is {MAX_LAYERS}")


def check_claims(build: Callable[[], torch.nn.Module], stored: int | None, name: str) -> None:
    """Refuse a config that asks for far more than the `stored` bytes, before any is allocated."""
    with torch.device("meta"):
        empty = build()
    needed = sum(x.numel() * x.element_size() for x in (*empty.parameters(), *empty.buffers()))
    if stored is not None and needed > 8 * stored + _UNSTORED_BYTES:
        raise ModelError(
            f"the config of {name} claims a model of {needed / 1e9:,.1f} GB, but its weights have "
            f"{stored / 1e6:,.2f} MB; check its context, width and vocabulary"
        )


def stored_bytes(*weights: Mapping[str, torch.Tensor]) -> int:
    """Return the size of the memory behind the tensors, since a tensor can claim any shape over one
    number."""
    storages = (x.untyped_storage() for own in weights for x in own.values())
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())
