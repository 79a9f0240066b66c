"""Linear probes in closed form, from sums over rows. The probes of a site share a Gram matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.experiment.linear import Rows
from circuitmatch.experiment.views import Labels
from circuitmatch.models.devices import exact

ALPHA = 1e-4
METRICS = {
    "number": "R2",
    "boolean": "balanced accuracy",
    "categorical": "accuracy",
    "members": "AUC",
}
_CHUNK = 4_096


def kind_of(y: Labels) -> str:
    if y.dtype.kind == "f":
        return "number"
    if y.dtype == bool:
        return "boolean" if y.ndim == 1 else "members"
    return "categorical" if y.ndim == 1 else "number"


class Target:
    """Labels on a device: columns of numbers, or the place of each among `classes` (-1 if new)."""

    def __init__(
        self, y: Labels, device: torch.device, kind: str = "", classes: np.ndarray | None = None
    ) -> None:
        """Labels to score against take the `kind` and `classes` of those that were fitted."""
        self.y, self.kind = y, kind or kind_of(y)
        self.classes: np.ndarray | None = None
        if self.kind in ("number", "members"):
            values = np.require(y.reshape(len(y), -1), np.float32, ["C", "W"])
        else:
            self.classes = classes = np.unique(y) if classes is None else classes
            place = np.searchsorted(classes, y).clip(max=len(classes) - 1)
            values = np.where(classes[place] == y, place, -1)
        self.values = torch.from_numpy(values).to(device)

    @cached_property
    def spread(self) -> Tensor:
        return (self.values - self.values.mean(0)).square().sum()

    @cached_property
    def true_rows(self) -> Int[Tensor, "member most"]:
        """Where each member that varies is true, padded with the number of rows."""
        true = (self.y & ~self.y.all(0)).reshape(len(self.y), -1).T
        rows = np.sort(np.where(true, np.arange(len(self.y)), len(self.y)))
        return torch.from_numpy(rows[:, : true.sum(1).max()].copy()).to(self.values.device)

    def columns(self, rows: slice) -> Float[Tensor, "n column"]:
        if self.classes is None:
            return self.values[rows]
        return torch.eye(len(self.classes), device=self.values.device)[self.values[rows]]


@dataclass(frozen=True)
class Probe:
    """`(X - centre) @ weights + bias` is the decision function."""

    centre: Float[Tensor, "d"]
    weights: Float[Tensor, "d column"]
    bias: Float[Tensor, "column"]

    def __call__(self, X: Rows) -> Float[Tensor, "n column"]:
        return torch.addmm(self.bias, X - self.centre, self.weights)


def fit(X: Rows, targets: list[Target], alpha: float = ALPHA) -> list[Probe]:
    """Ridge for numbers and members, and a linear discriminant for classes.

    `alpha` is the penalty on standardised inputs, per row.
    """
    centre, size = X.mean(0), len(X)
    # MPS has no doubles. Elsewhere, chunks are multiplied in single and summed in double.
    wide = torch.float32 if X.device.type == "mps" else torch.float64
    gram = torch.zeros(X.shape[1], X.shape[1], dtype=wide, device=X.device)
    cross: list[Tensor] = [gram.new_zeros(()) for _ in targets]
    totals, drift = list(cross), gram.new_zeros(X.shape[1])
    for start in range(0, size, _CHUNK):
        rows = slice(start, start + _CHUNK)
        x = X[rows] - centre
        gram += x.T @ x
        drift += x.sum(0)
        for k, target in enumerate(targets):
            y = target.columns(rows).to(x.dtype)
            cross[k], totals[k] = cross[k] + (x.T @ y).to(wide), totals[k] + y.sum(0).to(wide)
    scale = (gram.diagonal() / size).sqrt()
    # Scaling up a column that only varies by rounding would fit the rounding.
    scale = torch.where(scale <= 1e-6 * (centre.abs() + scale.max()), torch.inf, scale)[:, None]
    penalised = gram / size / scale / scale.T + alpha * torch.eye(len(gram), device=X.device)
    # MPS cannot solve with the factors, so there the small matrices go to the host.
    penalised, scale, drift = map(exact, (penalised, scale, drift))
    factors = torch.linalg.lu_factor(penalised)
    probes = []
    for target, product, total in zip(targets, cross, totals, strict=True):
        share = exact(total) / size
        covariance = (exact(product) - drift[:, None] * share) / size / scale
        if target.classes is None:
            weights, bias = torch.linalg.lu_solve(*factors, covariance), share
        else:
            means = covariance / share
            weights = torch.linalg.solve(penalised - covariance @ means.T, means)
            prior = share.log() if target.kind == "categorical" else 0
            bias = prior - (weights * means).sum(0) / 2
        probes.append(
            Probe(centre, (weights / scale).to(X.dtype).to(X.device), bias.to(X.dtype).to(X.device))
        )
    return probes


def score(decisions: Float[Tensor, "n column"], target: Target) -> Float[Tensor, ""]:
    """Return the metric of the target's kind. The target must vary."""
    if target.kind == "members":
        return _mean_auc(decisions.T, target.true_rows)
    if target.kind == "number":
        return 1 - (decisions - target.values).square_().sum() / target.spread
    right = decisions.max(1).indices == target.values
    if target.kind == "boolean":
        true = torch.from_numpy(target.y.copy()).to(right.device)
        return ((right & true).sum() / true.sum() + (right & ~true).sum() / (~true).sum()) / 2
    return right.float().mean()


def _mean_auc(values: Float[Tensor, "member n"], true_rows: Int[Tensor, "member most"]) -> Tensor:
    """Return the mean AUC of the members that vary."""
    padded, real = F.pad(values.contiguous(), (0, 1), value=torch.inf), true_rows < values.shape[1]
    true, others = padded.gather(1, true_rows), padded.scatter(1, true_rows, torch.inf)
    # On a CPU, NumPy sorts ten times faster.
    others = torch.from_numpy(np.sort(others.numpy())) if others.is_cpu else others.sort().values
    below = sum(torch.searchsorted(others, true, right=right) for right in (False, True))
    size = real.sum(1)
    return ((below * real).sum(1) / (2 * size * (values.shape[1] - size))).nanmean()
