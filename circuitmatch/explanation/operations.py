"""A head's output as a function of one operation's values and the current token."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.crasp.printer import format_expr
from circuitmatch.data.batch import Cells
from circuitmatch.explanation.catalogue import Cargo, Reading
from circuitmatch.explanation.pairs import Pairs, Weights
from circuitmatch.explanation.patterns import Pattern
from circuitmatch.models import Edit

Outputs = Float[np.ndarray, "n d"]

_MOST_COLUMNS = 1_024
_RIDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Operation:
    """With no reading, the output is a table over the cargo at the current position. With no
    cargo, the head keeps its own values."""

    reading: Reading | None = None
    pattern: Pattern | None = None
    cargo: Cargo | None = None

    @property
    def cost(self) -> float:
        return sum(x.cost for x in (self.reading, self.cargo) if x)

    @property
    def is_absolute(self) -> bool:
        return any(x.absolute for x in (self.reading, self.cargo) if x)

    @property
    def is_table(self) -> bool:
        return bool(
            (self.reading and self.reading.is_table) or (self.cargo and self.cargo.absolute)
        )

    @property
    def in_crasp(self) -> bool:
        return not self.is_absolute and (self.reading is None or self.reading.in_crasp)

    def __str__(self) -> str:
        assert self.cargo
        if self.reading:
            text = self.reading.written(self.cargo.expr)
            return text.removesuffix(self.cargo.remark) + self.cargo.remark
        if self.cargo.absolute:
            return "a table over the token and the absolute position i"
        return format_expr(self.cargo.expr) + self.cargo.remark

    def features(self, pairs: Pairs, weights: Weights | None = None) -> csr_array:
        """A row for each query. `weights` are the pattern's, if they are at hand."""
        batch, n = pairs.sample.batch, len(pairs.cells)
        size, symbols = len(batch.vocab), batch.symbols[pairs.cells]
        assert self.cargo
        labels = self.cargo.labels(pairs.sample)
        if self.pattern is None:
            return _rows(np.arange(n), (labels[pairs.cells] * size + symbols), np.ones(n), n)
        weights = self.pattern.weights(pairs) if weights is None else weights
        is_counted = self.pattern.selector(pairs) & (batch.position[pairs.key] > 0)
        some = np.flatnonzero((weights > 0) & is_counted)
        # A first token that is counted may also be where the head rests.
        labels = 2 * labels + (batch.place == 0)
        return _rows(
            np.concatenate([np.arange(n), pairs.row[some]]),
            np.concatenate([symbols, size + labels[pairs.key[some]]]),
            np.concatenate([np.ones(n), weights[some]]),
            n,
        )


@dataclass(frozen=True, eq=False)
class Regression:
    """A linear map from the commonest columns of sparse features, by least squares. A row with
    none of them gets the mean."""

    columns: Int[np.ndarray, "column"]
    vectors: Float[np.ndarray, "column d"]
    mean: Float[np.ndarray, "d"]

    @classmethod
    def fit(cls, features: csr_array, outputs: Outputs) -> "Regression":
        used = np.flatnonzero(times := np.bincount(features.indices))
        times = times[used]
        columns = np.sort(used[np.argsort(-times, kind="stable")[:_MOST_COLUMNS]])
        X, mean = _taken(features, columns), outputs.sum(0) / max(len(outputs), 1)
        some = X.toarray() if X.nnz > 8 * X.shape[0] else X
        gram = csr_array(some.T @ some).toarray()
        gram[np.diag_indices_from(gram)] = gram.diagonal() * (1 + _RIDGE) + 1e-12
        return cls(columns, np.linalg.solve(gram, some.T @ (outputs - mean)), mean)

    def __call__(self, features: csr_array) -> Outputs:
        return np.asarray(_taken(features, self.columns) @ self.vectors + self.mean)


def mixed(pairs: Pairs, weights: Weights, values: Float[Tensor, "cell d"]) -> Outputs:
    """What a head with these values gives under this pattern."""
    some, shape = np.flatnonzero(weights), (len(pairs.cells), len(values))
    pattern = csr_array((weights[some], (pairs.row[some], pairs.key[some])), shape)
    return np.asarray(pattern @ values.cpu().numpy())


def edit(size: int, cells: Cells, outputs: Outputs, device: torch.device) -> Edit:
    """Sets a site at some of `size` cells."""
    rows = np.full(size, -1)
    rows[cells] = np.arange(len(cells))
    padded = np.vstack([outputs, np.zeros((1, outputs.shape[1]))]).astype(np.float32)
    return Edit(torch.from_numpy(padded).to(device), torch.from_numpy(rows).to(device))


def one_hot(columns: Int[np.ndarray, "n"], width: int) -> csr_array:
    n = len(columns)
    return csr_array((np.ones(n), (np.arange(n), columns)), (n, width))


def _rows(rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, n: int) -> csr_array:
    return csr_array((entries, (rows, columns)), (n, int(columns.max(initial=0)) + 1))


def _taken(features: csr_array, columns: Int[np.ndarray, "column"]) -> csr_array:
    shape = features.shape[0], max(features.shape[1], int(columns.max(initial=0)) + 1)
    return csr_array((features.data, features.indices, features.indptr), shape)[:, columns]
