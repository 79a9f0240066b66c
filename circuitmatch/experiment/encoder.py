"""Linear maps between the values of steps and the activations of a set of sites.

A probe reads the steps from the sites. An encoder goes the other way, and gives the directions
along which the sites write them. The two together make a projection.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.estimate import Estimate, Units, ratio
from circuitmatch.experiment.hypothesis import Location, Subspace
from circuitmatch.experiment.linear import CrossValidated, Rows, least_squares, residuals
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.views import Matrix, per_position
from circuitmatch.models.devices import exact

RowNumbers = Int[np.ndarray, "n"]

_MOST_TOKENS = 8
_LEAST_ROWS = 30
_FAINT = 1 / 50
"""Directions of the steps with under this share of the greatest variance are rounding noise."""


@dataclass(frozen=True)
class Misses:
    """For each row, a probe's squared error and the squared deviation that it was to explain."""

    errors: Float[np.ndarray, "n"]
    spreads: Float[np.ndarray, "n"]
    sequence: Units

    @property
    def share(self) -> Estimate:
        return ratio(self.errors, self.sequence, self.spreads)


class Encoder:
    """It is fitted on the design's rows, at the whole of a location's sites.

    If the location's context has the token, each common token gets maps of its own. Probes see
    the activations only as they are written to the residual stream: what a head does not write, no
    later layer can read.
    """

    def __init__(self, scorer: Scorer, design: Design, location: Location) -> None:
        self.design, self._model, self._location = design, scorer.model, location
        self._raw = self._activations(scorer, design.cells)
        batch, cells = design.sample.batch, design.cells
        self._symbols = batch.symbols[cells]
        symbols, times = np.unique(self._symbols, return_counts=True)
        are_apart = "token" in location.context and len(symbols) <= _MOST_TOKENS
        self._own = tuple(symbols[times >= _LEAST_ROWS].tolist()) if are_apart else ()
        if "position" in location.context:
            self._position = (batch.place[cells, None] == np.unique(batch.place[cells])) * 1.0
        else:
            self._position = np.ones((len(cells), 1))

    def unread(self, known: Matrix, values: Matrix | None = None) -> Misses:
        """Return what a probe misses of the steps beyond `known`, in their best encoding.

        Of several plain steps, it is their best-read combination. Of a family, it is the better
        half, since the sites may be too narrow for all its members.
        """
        design = self.design
        values = design.features(design.steps) if values is None else values
        is_plain = len(design.steps) == values.shape[1]
        directions = 1 if is_plain else -(-min(values.shape[1], self._seen.shape[1]) // 2)
        encoded = [design.encoded(values, x) for x in design.encodings]
        errors, spreads, groups = [], [], self._groups()
        for rows in groups:
            X, *targets = self._beyond(known, rows, self._seen, *encoded)
            probes = CrossValidated(X, design.sequence[rows])
            errors.append(torch.stack([probes.fit(y)[1] for y in targets]))
            spreads.append(torch.stack(targets))
        sequence = design.sequence[np.concatenate(groups)]
        each = zip(torch.cat(errors, 1), torch.cat(spreads, 1), strict=True)
        found = (_in_best(x, y, sequence, directions) for x, y in each)
        return min(found, key=lambda x: x.share.value)

    def explained(self, known: Matrix, encoding: str) -> float:
        """Return the share of the sites' variance beyond `known` that the steps explain."""
        values = self.design.encoded(self.design.features(self.design.steps), encoding)
        X, y = self._beyond(known, np.arange(len(known)), self._seen, values)
        return 1 - _missed(CrossValidated(y, self.design.sequence).fit(X)[1], X)

    def transfer(self, other: Sample, encoding: str) -> Estimate:
        """Return the R² of a probe from our rows at the answered cells of other inputs."""
        design, cells = self.design, other.answered
        values = design.values_in(other.trace, design.steps, cells)
        if encoding != "raw":
            values = per_position(values, other.batch, cells)
        seen = self._tensor(design.encoded(design.features(design.steps), encoding))
        X = self._activations(Scorer(self._model, other), cells)
        ours, theirs = _with_ones(self._raw), _with_ones(X)
        errors = theirs @ least_squares(ours, seen, 1e-5) - self._tensor(values)
        spreads = np.square(values - values.mean(0)).sum(1)
        return ratio(errors.square().sum(1).cpu().numpy(), other.sequence, spreads).complement()

    def read(self, other: Sample, cells: Cells) -> dict[str, tuple[Matrix, str]]:
        """Return what a probe from our rows reads of each step at some cells of other inputs, in
        the step's own units, with the encoding that it was fitted to."""
        X = _with_ones(self._activations(Scorer(self._model, other), cells) @ self._written)
        return {
            step: (self._in_units(X, other.batch, cells, maps, encoding), encoding)
            for step, (maps, encoding) in self._probes.items()
        }

    def encode(self, values: Matrix, batch: Batch, cells: Cells) -> Rows:
        """Return what the sites would hold at these cells, if the steps had these values."""
        encoding, maps, _ = self._whole_fit
        X = self._regressors(values, batch, cells, encoding)
        return self._by_token(X, batch.symbols[cells], maps)

    @property
    def fit(self) -> float:
        """The share of the sites' variance beyond the current token that `encode` gives."""
        left = float(residuals(self._tensor(self.design.tokens), self._raw).square().sum())
        return 1 - self._whole_fit[2] / left if left > 1e-9 * len(self._raw) else 0.0

    def write(
        self, change: Matrix, symbols: Int[np.ndarray, "n"], others: Iterable[str], encoding: str
    ) -> Rows:
        """Return what this change of the encoded steps adds to the sites, while `others` stay."""
        maps = [self._writer(rows, others, encoding)[0] for rows in self._every_map()]
        return self._by_token(self._tensor(change), symbols, maps)

    def subspace(self, others: Iterable[str]) -> Subspace:
        """Return the projection that moves the steps and leaves the `others` where they are."""
        encodings = self.design.encodings
        maps: dict[str, list[tuple[Tensor, Tensor]]] = {x: [] for x in encodings}
        missed = dict.fromkeys(encodings, 0.0)
        for rows in self._every_map():
            (X,) = self._beyond(self._position, rows, self._seen)
            probes = CrossValidated(X, self.design.sequence[rows])
            for encoding in encodings:
                write, y = self._writer(rows, others, encoding)
                read, errors = probes.fit(y)
                maps[encoding].append((self._written @ read, write))
                missed[encoding] += _missed(errors, y)
        best = maps[min(missed, key=missed.__getitem__)]
        # A probe shrinks what it reads. Undoing that makes the map a projection.
        reads = [read @ torch.linalg.pinv(write @ read, atol=_FAINT) for read, write in best]
        writes = [write for _, write in best]
        return Subspace(torch.stack(reads).float(), torch.stack(writes).float(), self._own)

    @cached_property
    def _written(self) -> Float[Tensor, "d seen"]:
        """The sites' map to the residual stream, in no more columns than they have; or to their
        learned directions."""
        model, parts = self._model, self._location.parts
        if own := self._location.directions:
            return exact(torch.block_diag(*(own.bases[x].read for x in parts)))
        each = [torch.eye(model.width(x), device=model.device) for x in parts]
        if any(x.is_read for x in parts):
            return exact(torch.block_diag(*each))
        written = exact(torch.cat([*map(model.to_residual, parts, each)]))
        return torch.linalg.qr(written.T, mode="r").R.T

    @cached_property
    def _seen(self) -> Rows:
        return self._raw @ self._written

    @cached_property
    def _whole_fit(self) -> tuple[str, list[Tensor], float]:
        """The best encoding for `encode`, its maps, and their squared error."""
        design, fits = self.design, []
        for encoding in design.encodings:
            values = design.features(design.steps)
            X = self._regressors(values, design.sample.batch, design.cells, encoding)
            chosen = map(self._index, self._every_map())
            maps = [least_squares(X[rows], self._raw[rows]) for rows in chosen]
            errors = self._by_token(X, self._symbols, maps) - self._raw
            fits.append((encoding, maps, float(errors.square().sum())))
        return min(fits, key=lambda x: x[2])

    @cached_property
    def _probes(self) -> dict[str, tuple[list[Tensor], str]]:
        """Each step's maps for `read`, in its best encoding."""
        design, X, found = self.design, _with_ones(self._seen), {}
        for step in design.steps:
            values, fits = design.values(step), []
            for encoding in design.encodings:
                y, chosen = self._tensor(design.encoded(values, encoding)), self._every_map()
                maps = [least_squares(X[rows], y[rows], 1e-6) for rows in map(self._index, chosen)]
                read = self._in_units(X, design.sample.batch, design.cells, maps, encoding)
                fits.append((np.square(read - values).sum(), maps, encoding))
            _, maps, encoding = min(fits, key=lambda x: x[0])
            found[step] = maps, encoding
        return found

    def _in_units(
        self, X: Rows, batch: Batch, cells: Cells, maps: list[Tensor], encoding: str
    ) -> Matrix:
        read = self._by_token(X, batch.symbols[cells], maps).cpu().numpy()
        return read if encoding == "raw" else read * (batch.place[cells, None] + 1)

    def _regressors(self, values: Matrix, batch: Batch, cells: Cells, encoding: str) -> Rows:
        ones = np.ones((len(cells), 1))
        if encoding != "raw":
            # What the first token adds is divided by the position too.
            values = per_position(np.hstack([values, ones]), batch, cells)
        return self._tensor(np.hstack([values, self.design.indicators(batch.symbols[cells]), ones]))

    def _by_token(self, X: Rows, symbols: Int[np.ndarray, "n"], maps: list[Tensor]) -> Rows:
        """Apply to each row the map of its token, or else the last."""
        result = X @ maps[-1]
        for symbol, own in zip(self._own, maps, strict=False):
            rows = self._index(np.flatnonzero(symbols == symbol))
            result.index_copy_(0, rows, X[rows] @ own)
        return result

    def _writer(
        self, rows: RowNumbers, others: Iterable[str], encoding: str
    ) -> tuple[Float[Tensor, "column d"], Rows]:
        """Return the encoder of a change, and the values that it was fitted to."""
        design = self.design
        own, rest = (design.encoded(design.features(x), encoding) for x in (design.steps, others))
        y, Z = self._beyond(self._position, rows, own, np.hstack([rest, design.tokens]))
        weights = least_squares(torch.cat([y, Z], 1), self._raw[self._index(rows)], penalty=1e-6)
        return weights[: y.shape[1]], y

    def _every_map(self) -> list[RowNumbers]:
        """Return the rows of each token that has a map of its own, and then all the rows."""
        own = [np.flatnonzero(self._symbols == x) for x in self._own]
        return [*own, np.arange(len(self._symbols))]

    def _groups(self) -> list[RowNumbers]:
        """Return the rows of each token that has a map of its own, and then any others."""
        rest = np.flatnonzero(~np.isin(self._symbols, self._own))
        return [rows for rows in (*self._every_map()[:-1], rest) if len(rows)]

    def _beyond(self, known: Matrix, rows: RowNumbers, *tables: Matrix | Rows) -> list[Rows]:
        """Return what a regression on `known` leaves of each table, in these rows."""
        K, *found = (
            x[self._index(rows)] if isinstance(x, Tensor) else self._tensor(x[rows])
            for x in (known, *tables)
        )
        return list(residuals(K, torch.cat(found, 1)).split([x.shape[1] for x in found], 1))

    def _activations(self, scorer: Scorer, cells: Cells) -> Rows:
        return exact(scorer.side_by_side(self._location.parts, cells))

    def _tensor(self, matrix: Matrix) -> Rows:
        return torch.from_numpy(matrix).to(self._raw)

    def _index(self, rows: RowNumbers) -> Int[Tensor, "n"]:
        return torch.from_numpy(rows).to(self._raw.device)


def _with_ones(X: Rows) -> Rows:
    return torch.cat([X, X.new_ones(len(X), 1)], 1)


def _missed(errors: Rows, spread: Rows) -> float:
    return float((errors.square().sum() + 1e-9) / (spread.square().sum() + 1e-9))


def _in_best(errors: Rows, spread: Rows, sequence: Units, directions: int) -> Misses:
    """Return the misses in the whitened directions of the steps that are read best."""
    sizes, turns = torch.linalg.eigh(spread.T @ spread)
    varying = sizes > _FAINT * sizes[-1] + 1e-9
    whitening = turns[:, varying] / sizes[varying].sqrt()
    if not whitening.shape[1]:
        return Misses(np.ones(len(errors)), np.ones(len(errors)), sequence)
    whitened = errors @ whitening
    best = whitening @ torch.linalg.eigh(whitened.T @ whitened)[1][:, :directions]
    missed, whole = ((x @ best).square().sum(1).cpu().numpy() for x in (errors, spread))
    return Misses(missed, whole, sequence)
