"""What a site holds linearly: how well given values are read from it, and its own Booleans."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from circuitmatch.data.batch import Cells

HELD = 0.95
"""A site holds a value if a probe's R² is at least this."""

_ROWS = 4_000
_DIRECTIONS = 64
_ROWS_A_DIRECTION = 20
_FAINT = 1e-8
_SEEDS = 48
_TURNS = 10
_RAREST = 5


class Span:
    """The activations, whitened on some of the cells. A probe is then one product."""

    def __init__(self, activations: Float[np.ndarray, "cell d"], cells: Cells) -> None:
        self.every, self.cells = cells, cells[:: 1 + len(cells) // _ROWS]
        centred = activations.astype(float) - activations[self.cells].mean(0)
        sizes, axes = np.linalg.eigh(centred[self.cells].T @ centred[self.cells])
        most = min(_DIRECTIONS, len(self.cells) // _ROWS_A_DIRECTION + 1)
        kept = np.flatnonzero(sizes > _FAINT * max(sizes[-1], len(self.cells)))[-most:]
        self.sizes = sizes[kept]
        self.everywhere = (centred @ (axes[:, kept] / np.sqrt(self.sizes))).astype(np.float32)
        self._basis = self.everywhere[self.cells]

    def read(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value"]:
        """The R² of each, from its values at every cell."""
        return np.square(self._loadings(values)).sum(1)

    def missed(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value value"]:
        """The covariance of what probes miss of them."""
        Y = np.array([x[self.cells] for x in values], float).T
        Y -= Y.mean(0)
        rest = Y - self._basis @ np.linalg.lstsq(self._basis.astype(float), Y)[0]
        return rest.T @ rest / len(Y)

    def explained(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value"]:
        """The share of the site's variance that each explains."""
        return np.square(self._loadings(values)) @ self.sizes / max(self.sizes.sum(), 1e-30)

    def booleans(
        self, seeds: Sequence[np.ndarray], rng: np.random.Generator
    ) -> list[Bool[np.ndarray, "cell"]]:
        """The Booleans that it holds, the clearest first, whether or not we can write them.

        A guess is replaced by its rounded probe until it settles. The guesses are the seeds, and
        the likeness to single cells, among which the unusual are drawn more often.
        """
        basis = self._basis
        if not basis.shape[1]:
            return []
        leverage = np.square(basis).sum(1).astype(float)
        drawn = basis[rng.choice(len(basis), _SEEDS, p=leverage / leverage.sum())]
        probes = np.vstack([drawn, self._loadings(seeds), np.eye(basis.shape[1])[-_SEEDS:]])
        probes, limits = probes.astype(np.float32), np.zeros((len(probes), 1), np.float32)
        for turn in range(_TURNS):
            scores = probes @ basis.T
            if not turn:
                limits = (scores.max(1, keepdims=True) + scores.min(1, keepdims=True)) / 2
            guesses = (scores > limits).astype(np.float32)
            sizes, probes = guesses.sum(1, keepdims=True), guesses @ basis
            others, power = len(basis) - sizes, np.square(probes).sum(1, keepdims=True)
            # Halfway between the mean scores of the two classes.
            limits = power * (1 / sizes.clip(1) - 1 / others.clip(1)) / 2
        fits = (power * len(basis) / (sizes * others).clip(1))[:, 0]
        fits[np.minimum(sizes, others)[:, 0] < _RAREST] = 0
        found: dict[bytes, np.ndarray] = {}
        for k in (x for x in np.argsort(-fits, kind="stable") if fits[x] >= HELD):
            values = self.everywhere @ probes[k] > limits[k]
            values ^= values[self.cells].mean() > 0.5
            found.setdefault(values[self.cells].tobytes(), values)
        return list(found.values())

    def _loadings(self, values: Sequence[np.ndarray]) -> Float[np.ndarray, "value direction"]:
        Y = np.array([x[self.cells] for x in values], np.float32).reshape(-1, len(self.cells))
        Y -= Y.mean(1, keepdims=True)
        return Y @ self._basis / np.linalg.norm(Y, axis=1, keepdims=True).clip(1e-6)
