"""Checks that a loaded model is the model that was meant."""

import torch

from circuitmatch.errors import ModelError

PARITY = 1e-4
"""The largest logit difference accepted, as a share of the largest logit if that is above 1."""


def difference(logits: torch.Tensor, wanted: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether it is small enough."""
    gap = float((logits - wanted).abs().max())
    return gap, gap <= PARITY * max(1.0, float(wanted.abs().max()))


def check_finite(module: torch.nn.Module, name: str) -> None:
    for key, weight in module.named_parameters():
        if not weight.isfinite().all():
            key = key.replace("._original_component", "")
            raise ModelError(
                f"{name} has NaN or infinite weights, in {key}; its training diverged, so use an "
                "earlier checkpoint"
            )
