"""Linear maps between the values of steps and the activations of a set of sites.

A probe reads the steps from the sites. An encoder goes the other way, and gives the directions
along which the sites write them. The two together make a projection.
"""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.causal import Subspace
from circuitmatch.models.devices import exact
from circuitmatch.probes.design import Design
from circuitmatch.probes.linear import Rows, least_squares
from circuitmatch.probes.views import Matrix

# Inputs are not standardised: a direction that barely varies must not get a large weight.
_PENALTIES = (1e-3, 1e-4, 1e-5)
_FOLDS = 3
_MOST_TOKENS = 8
_LEAST_ROWS = 30
_FAINT = 0.02


class Encoder:
    """Fits on the design's rows of `activations`. Shares are cross-validated over sequences.

    If `context` has the token, each common token gets maps of its own. Probes see the activations
    only through `written`, the map to the residual stream: what a head does not write, no later
    layer can read.
    """

    def __init__(
        self,
        design: Design,
        activations: Float[Tensor, "n d"],
        written: Float[Tensor, "d model"],
        context: tuple[str, ...],
    ) -> None:
        self.design, self._raw, self._written = design, exact(activations), exact(written)
        # The same lengths and angles, in no more columns than the sites have.
        self._written = torch.linalg.qr(self._written.T).R.T
        self._X = self._raw @ self._written
        batch, cells = design.sample.batch, design.cells
        self._fold, self._symbols = batch.sequence[cells] % _FOLDS, batch.symbols[cells]
        symbols, times = np.unique(self._symbols, return_counts=True)
        apart = "token" in context and len(symbols) <= _MOST_TOKENS
        self._own = tuple(symbols[times >= _LEAST_ROWS].tolist()) if apart else ()
        if "position" in context:
            self._position = (batch.place[cells, None] == np.unique(batch.place[cells])) * 1.0
        else:
            self._position = np.ones((len(cells), 1))

    def unread(self, known: Matrix, values: Matrix | None = None) -> float:
        """The share of the steps' variance beyond `known` that a probe misses, in their best
        encoding. Of several plain steps, it is that of their best-read combination. Of a family,
        it is that of the better half, since the sites may be too narrow for all its members."""
        design = self.design
        values = design.features(design.steps) if values is None else values
        is_plain = len(design.steps) == values.shape[1]
        best = 1 if is_plain else -(-min(values.shape[1], self._X.shape[1]) // 2)
        shares = []
        for encoding in design.encodings:
            spread, missed = [], []
            for rows in self._groups():
                X, y = self._beyond(known, rows, self._X, design.encoded(values, encoding))
                spread.append(y)
                missed.append(_ridge(X, y, self._fold[rows])[1])
            shares.append(_share(torch.cat(missed), torch.cat(spread), best))
        return min(shares)

    def explained(self, known: Matrix, encoding: str) -> float:
        """The share of the sites' variance beyond `known` that the steps explain."""
        values = self.design.encoded(self.design.features(self.design.steps), encoding)
        X, y = self._beyond(known, np.arange(len(known)), self._X, values)
        return 1 - _share(_ridge(y, X, self._fold)[1], X)

    def write(
        self, change: Matrix, symbols: Int[np.ndarray, "n"], others: Iterable[str], encoding: str
    ) -> Rows:
        """What this change of the encoded steps adds to the sites, while the `others` stay."""
        total = self._X.new_zeros(len(change), self._raw.shape[1])
        served = [*(symbols == x for x in self._own), ~np.isin(symbols, self._own)]
        for rows, own in zip(self._every_map(), served, strict=True):
            some = torch.from_numpy(change * own[:, None]).to(total)
            total += some @ self._writer(rows, others, encoding)[0]
        return total

    def subspace(self, others: Iterable[str]) -> Subspace:
        """The projection that moves the steps and leaves the `others` where they are."""
        fits = [
            [self._maps(rows, others, encoding) for rows in self._every_map()]
            for encoding in self.design.encodings
        ]
        best = min(fits, key=lambda maps: sum(x[2] for x in maps))
        # A probe shrinks what it reads. Undoing that makes the map a projection.
        read = [x @ torch.linalg.pinv(y @ x, atol=_FAINT) for x, y, _ in best]
        write = [y for _, y, _ in best]
        return Subspace(torch.stack(read).float(), torch.stack(write).float(), self._own)

    def _maps(
        self, rows: Int[np.ndarray, "n"], others: Iterable[str], encoding: str
    ) -> tuple[Float[Tensor, "d column"], Float[Tensor, "column d"], float]:
        """The probe, the encoder, and the share that the probe misses."""
        write, X, y = self._writer(rows, others, encoding)
        read, missed = _ridge(X @ self._written, y, self._fold[rows])
        return self._written @ read, write, _share(missed, y)

    def _writer(
        self, rows: Int[np.ndarray, "n"], others: Iterable[str], encoding: str
    ) -> tuple[Float[Tensor, "column d"], Rows, Rows]:
        """The encoder, with the activations and the values that it was fitted to."""
        design, known = self.design, self._position
        own, rest = (design.encoded(design.features(x), encoding) for x in (design.steps, others))
        X, y, Z = self._beyond(known, rows, self._raw, own, np.hstack([rest, design.tokens]))
        return least_squares(torch.cat([y, Z], 1), X, penalty=1e-6)[: y.shape[1]], X, y

    def _groups(self) -> list[Int[np.ndarray, "n"]]:
        rest = np.flatnonzero(~np.isin(self._symbols, self._own))
        return [*self._every_map()[:-1], *[rest] * bool(len(rest))]

    def _every_map(self) -> list[Int[np.ndarray, "n"]]:
        own = [np.flatnonzero(self._symbols == x) for x in self._own]
        return [*own, np.arange(len(self._symbols))]

    def _beyond(self, known: Matrix, rows: np.ndarray, *tables: Matrix | Rows) -> list[Rows]:
        """What a regression on `known` leaves of each table, in these rows."""
        X, chosen = self._X, torch.from_numpy(rows).to(self._X.device)
        K, *found = (
            x[chosen] if isinstance(x, Tensor) else torch.from_numpy(x[rows]).to(X)
            for x in (known, *tables)
        )
        joined = torch.cat(found, 1)
        left = joined.addmm_(K, least_squares(K, joined), alpha=-1)
        return list(left.split([x.shape[1] for x in found], 1))


def _ridge(X: Rows, y: Rows, fold: Int[np.ndarray, "n"]) -> tuple[Float[Tensor, "d column"], Rows]:
    """The weights and held-out errors, with the largest penalty that does about as well as any.

    A small one turns a probe towards faint directions that cancel noise.
    """
    penalties = torch.tensor(_PENALTIES).to(X)[:, None, None] * X.square().sum() + 1e-12

    def weights(gram: Tensor, cross: Tensor) -> Float[Tensor, "penalty d column"]:
        spreads, axes = torch.linalg.eigh(gram)
        return axes @ (axes.T @ cross / (spreads[:, None] + penalties))

    rows = (torch.from_numpy(np.flatnonzero(fold == k)).to(X.device) for k in range(_FOLDS))
    folds = [(X[x], y[x]) for x in rows]
    sums = [(x.T @ x, x.T @ wanted) for x, wanted in folds]
    gram, cross = (torch.stack(x).sum(0) for x in zip(*sums, strict=True))
    fits = [weights(gram - own, cross - shared) for own, shared in sums]
    # A fold's squared errors follow from its sums, so only the chosen penalty's are formed.
    gains = [(w * (2 * c - g @ w)).sum((1, 2)) for w, (g, c) in zip(fits, sums, strict=True)]
    spread = y.square().sum()
    totals = ((spread - torch.stack(gains).sum(0)).clamp(0) / spread.clamp(1e-12)).tolist()
    best = next(k for k, total in enumerate(totals) if total <= 1.2 * min(totals) + 0.002)
    missed = [wanted - x @ w[best] for w, (x, wanted) in zip(fits, folds, strict=True)]
    return weights(gram, cross)[best], torch.cat(missed)


def _share(missed: Rows, spread: Rows, best: int | None = None) -> float:
    """The share of the variance that is missed: in all, or in the `best` best-read directions."""
    if best is None:
        return float((missed.square().sum() + 1e-9) / (spread.square().sum() + 1e-9))
    sizes, turns = torch.linalg.eigh(spread.T @ spread)
    varying = sizes > _FAINT * sizes[-1] + 1e-9
    whitened = missed @ turns[:, varying] / sizes[varying].sqrt()
    return float(np.mean(torch.linalg.eigvalsh(whitened.T @ whitened)[:best].tolist() or 1.0))
