"""The weights that are trained, as a `Transformer`, and a pass of it with dropout.

A Hugging Face GPT-2 makes the first weights and holds them in the layout of a checkpoint. It is
never run.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.frames import Frame, FrameFlow
from circuitmatch.models.importers import gpt2
from circuitmatch.models.transformer import Transformer

_DROPPED = ("embed", "pattern", "attention", "mlp")


def config_of(model: Any, positions: str) -> dict[str, Any]:
    return model.config.to_diff_dict() | {"model_type": gpt2.MODEL_TYPES[positions]}


@torch.enable_grad()
def transformer_of(model: Any, positions: str = "ape") -> Transformer:
    """Return a transformer that follows these weights, and sends its gradients to them."""
    weights = model.state_dict(keep_vars=True)
    return gpt2.transformer(config_of(model, positions), weights, "the model")


class Dropping(FrameFlow):
    """A pass with dropout where GPT-2 has it."""

    def __init__(self, frame: Frame, layers: int, chance: float) -> None:
        super().__init__(frame, layers)
        self._chance, self.shows_patterns = chance, chance > 0

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        if not self._chance or kind not in _DROPPED:
            return x
        # Comparing uniform numbers is several times faster on a CPU than drawing Bernoullis.
        return x * torch.rand_like(x).ge_(self._chance).div_(1 - self._chance)


def position_penalty(transformer: Transformer) -> Float[Tensor, ""]:
    """Return the paper's penalty: Σ over layers, heads and j ≤ i of (pᵢQ · pⱼK)², over N."""
    assert transformer.pos is not None
    table, total = transformer.pos.weight, []
    for attention in (block.attn for block in transformer.layers):
        q, k = (
            (table @ x.weight.T).unflatten(1, (attention.n_heads, -1)).transpose(0, 1)
            for x in (attention.q, attention.k)
        )
        total.append((q @ k.mT).tril().square().sum())
    return torch.stack(total).sum() / len(table)
