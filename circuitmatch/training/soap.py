"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each layer's gradients.

A count must be right to one part in hundreds, and plain Adam takes far too long to get there.
Unlike the paper's, this one clamps each entry of an update to ±1 in that basis, has no weight
decay, and finds the basis afresh by a full eigendecomposition.
"""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98
_WIDEST = 320
"""A longer side of a matrix keeps its own axes, since its eigenvectors cost too much."""
_REFRESH = 5


class Soap(torch.optim.Optimizer):
    """Each layer is a matrix, and perhaps a bias that is treated as one more row of it."""

    def __init__(self, layers: Iterable[Sequence[Tensor]]) -> None:
        super().__init__([{"params": [*x]} for x in layers], {"lr": 0.0})

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Soap":
        layers = ([x for x in y.parameters(False) if x.requires_grad] for y in model.modules())
        # Tied layers have one matrix.
        return cls({id(x[0]): x for x in layers if x}.values())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            first, gradient = group["params"][0], torch.vstack([x.grad for x in group["params"]])
            update = _update(self.state[first], gradient)
            for weight, part in zip(
                group["params"], update.split(len(torch.atleast_2d(first))), strict=True
            ):
                weight.sub_(part.view_as(weight), alpha=group["lr"])


def _update(state: dict[str, Tensor], gradient: Float[Tensor, "m n"]) -> Float[Tensor, "m n"]:
    if not state:
        state.update(step=torch.zeros(()), mean=0 * gradient, square=0 * gradient)
    step = int(state["step"].add_(1))
    state["mean"].lerp_(gradient, 1 - _MOMENTUM)
    for side, x in (("left", gradient), ("right", gradient.T)):
        if len(x) <= _WIDEST:
            state[side] = _MEMORY * state.get(side, 0) + x @ x.T
            if step % _REFRESH == 1:
                state[f"{side} axes"] = torch.linalg.eigh(state[side].cpu().double())[1].to(x)

    def turned(x: Tensor, back: bool = False) -> Tensor:
        for axes in map(state.get, ("left axes", "right axes")):
            x = x.T if axes is None else x.T @ (axes.T if back else axes)
        return x

    state["square"].lerp_(turned(gradient).square(), 1 - _MEMORY)
    spread = (state["square"] / (1 - _MEMORY**step)).sqrt() + 1e-8
    return turned((turned(state["mean"]) / (1 - _MOMENTUM**step) / spread).clamp(-1, 1), back=True)
