"""The least squares behind every encoder, and behind every operation that replaces a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.data.batch import Cells
from circuitmatch.experiment.criteria import FEWEST_CASES

Rows = Float[Tensor, "n d"]
Outputs = Float[np.ndarray, "n d"]

FOLDS = 3
# Inputs are not standardised: a direction that barely varies must not get a large weight.
_PENALTIES = (1e-3, 1e-4, 1e-5)
_MOST_COLUMNS = 1_024
_SPAN_ROWS, _SPAN_DIRECTIONS = 4_000, 64
_ROUNDING = 1e-8


def least_squares(X: Rows, Y: Rows, penalty: float = 1e-9) -> Float[Tensor, "d column"]:
    """Return weights with no intercept. The ridge is a share of the mean square of a column."""
    gram = X.T @ X
    gram.diagonal().add_(penalty * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, X.T @ Y)


def residuals(X: Rows, Y: Rows) -> Rows:
    """Return what a regression on `X` leaves of `Y`."""
    return torch.addmm(Y, X, least_squares(X, Y), alpha=-1)


class CrossValidated:
    """Ridge regressions on one table, cross-validated over sequences. They share its factors."""

    def __init__(self, X: Rows, sequence: Int[np.ndarray, "n"]) -> None:
        folds = (np.flatnonzero(sequence % FOLDS == k) for k in range(FOLDS))
        self._rows = [torch.from_numpy(x).to(X.device) for x in folds]
        self._folds = [X[rows] for rows in self._rows]
        self._grams = [x.T @ x for x in self._folds]
        self._gram = torch.stack(self._grams).sum(0)
        sizes = torch.tensor(_PENALTIES).to(X) * self._gram.diagonal().sum() + 1e-12
        self._ridges = sizes[:, None, None] * torch.eye(X.shape[1], device=X.device)
        self._factors = [torch.linalg.cholesky(self._gram - x + self._ridges) for x in self._grams]

    def fit(self, Y: Rows) -> tuple[Float[Tensor, "d column"], Rows]:
        """Return the weights, and each row's error when its sequence is held out.

        The penalty is the largest that does about as well as any, since a small one turns a probe
        towards faint directions that cancel noise.
        """
        crosses = [x.T @ Y[rows] for x, rows in zip(self._folds, self._rows, strict=True)]
        cross = torch.stack(crosses).sum(0)
        fits = [
            torch.cholesky_solve(cross - x, y) for x, y in zip(crosses, self._factors, strict=True)
        ]
        # A fold's squared errors follow from its sums, so only the chosen penalty's are formed.
        sums = zip(fits, crosses, self._grams, strict=True)
        gain = torch.stack([(w * (2 * c - g @ w)).sum((1, 2)) for w, c, g in sums]).sum(0)
        spread = Y.square().sum()
        missed = ((spread - gain).clamp(0) / spread.clamp(1e-12)).tolist()
        best = next(k for k, x in enumerate(missed) if x <= 1.2 * min(missed) + 0.002)
        errors = Y.clone()
        for rows, x, weights in zip(self._rows, self._folds, fits, strict=True):
            errors.index_add_(0, rows, x @ weights[best], alpha=-1)
        return torch.linalg.solve(self._gram + self._ridges[best], cross), errors


@dataclass(frozen=True, eq=False)
class SparseMap:
    """A linear map from the commonest columns of sparse features, on the host. A row with none of
    them gets the mean."""

    columns: Int[np.ndarray, "column"]
    vectors: Float[np.ndarray, "column d"]
    mean: Float[np.ndarray, "d"]

    @classmethod
    def fit(cls, features: csr_array, outputs: Outputs) -> "SparseMap":
        times = np.bincount(features.indices)
        used = np.flatnonzero(times)
        columns = np.sort(used[np.argsort(-times[used], kind="stable")[:_MOST_COLUMNS]])
        X, mean = _taken(features, columns), outputs.sum(0) / max(len(outputs), 1)
        some = X.toarray() if X.nnz > 8 * X.shape[0] else X
        gram = some.T @ some
        gram = gram if isinstance(gram, np.ndarray) else gram.toarray()
        gram[np.diag_indices_from(gram)] = gram.diagonal() * (1 + 1e-6) + 1e-12
        return cls(columns, np.linalg.solve(gram, some.T @ (outputs - mean)), mean)

    def __call__(self, features: csr_array) -> Outputs:
        return np.asarray(_taken(features, self.columns) @ self.vectors + self.mean)


class Span:
    """Activations, whitened on some of the cells, so that any number of probes is one product."""

    def __init__(self, activations: Float[np.ndarray, "cell d"], cells: Cells) -> None:
        self.every, self.cells = cells, cells[:: 1 + len(cells) // _SPAN_ROWS]
        centred = activations.astype(float) - activations[self.cells].mean(0)
        sizes, axes = np.linalg.eigh(centred[self.cells].T @ centred[self.cells])
        most = min(_SPAN_DIRECTIONS, len(self.cells) // FEWEST_CASES + 1)
        kept = np.flatnonzero(sizes > _ROUNDING * max(sizes[-1], len(self.cells)))[-most:]
        self.sizes = sizes[kept]
        self.everywhere = (centred @ (axes[:, kept] / np.sqrt(self.sizes))).astype(np.float32)
        self.basis = self.everywhere[self.cells]

    def read(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value"]:
        """Return the R² of each, from its values at every cell."""
        return np.square(self.loadings(values)).sum(1)

    def missed(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value value"]:
        """Return the covariance of what probes miss of them."""
        Y = np.array([x[self.cells] for x in values], float).T
        Y -= Y.mean(0)
        rest = Y - self.basis @ np.linalg.lstsq(self.basis.astype(float), Y)[0]
        return rest.T @ rest / len(Y)

    def explained(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value"]:
        """Return the share of the site's variance that each explains."""
        return np.square(self.loadings(values)) @ self.sizes / max(self.sizes.sum(), 1e-30)

    def loadings(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value direction"]:
        Y = np.array([x[self.cells] for x in values], np.float32).reshape(-1, len(self.cells))
        Y -= Y.mean(1, keepdims=True)
        return Y @ self.basis / np.linalg.norm(Y, axis=1, keepdims=True).clip(1e-6)


def _taken(features: csr_array, columns: Int[np.ndarray, "column"]) -> csr_array:
    shape = features.shape[0], max(features.shape[1], int(columns.max(initial=0)) + 1)
    return csr_array((features.data, features.indices, features.indptr), shape)[:, columns]
