"""The directions along which a site holds a step, for sites that hold other things too."""

from dataclasses import dataclass
from itertools import compress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.models import Model
from circuitmatch.models.devices import exact
from circuitmatch.probes.design import Design
from circuitmatch.probes.linear import Rows
from circuitmatch.probes.sample import Activations
from circuitmatch.sites import Site, Sites

Basis = Float[Tensor, "d rank"]
"""Orthonormal columns."""

# Inputs are not standardised: a direction that barely varies must not get a large weight.
_PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_NEGLIGIBLE = 1e-3
_LEAST_SHARE = 1e-4


@dataclass(frozen=True)
class Reading:
    basis: Basis
    """The span of the shortest probe, with its most useful directions first."""
    fit: float
    """Its R² on sequences of the fitting set that it was not fitted to."""


class Directions:
    """Ridge probes of a design's steps. They see only the sample that sites are chosen on."""

    def __init__(self, model: Model, design: Design, sites: Sites) -> None:
        self._model, self._design, self._sites = model, design, sites
        self._read: Activations | None = None
        self._readings: dict[Sites, Reading] = {}

    def basis(self, site: Site) -> Basis:
        """For a head, what it writes along the directions that its whole layer does.

        Heads can make a step between them, so that none alone has a form that a probe reads.
        """
        if site.kind != "head":
            return self.at((site,)).basis
        return torch.linalg.qr(self._written(site)).Q

    def holds(self, site: Site, least_fit: float) -> bool:
        """Whether a probe reads the steps there, or from a layer that this head does its bit in."""
        if site.kind != "head":
            return self.at((site,)).fit >= least_fit
        layer = self._layer(site)
        if self.at(layer).fit < least_fit:
            return False
        spread = {x: (self._activations(x) @ self._written(x)).var(0).sum() for x in layer}
        return bool(spread[site] >= _LEAST_SHARE * max(spread.values()))

    def at(self, sites: Sites) -> Reading:
        """Of what the sites add to the residual stream, together."""
        if sites not in self._readings:
            design, batch = self._design, self._design.fit.batch
            cells, values = design.cells[design.fit], design.values[design.fit]
            written = [self._model.to_residual(x, self._activations(x)) for x in sites]
            X = torch.stack(written).sum(0)
            targets = (design.features(values, x, batch, cells) for x in design.encodings[:2])
            readings = (
                _ridge(X, torch.from_numpy(y).float().to(X.device), *design.folds(X.device))
                for y in targets
            )
            self._readings[sites] = max(readings, key=lambda reading: reading.fit)
        return self._readings[sites]

    def _layer(self, head: Site) -> Sites:
        return tuple(x for x in self._sites if x.depth == head.depth)

    def _written(self, head: Site) -> Float[Tensor, "d_head rank"]:
        each = torch.eye(self._model.width(head), device=self._model.device)
        return self._model.to_residual(head, each) @ self.at(self._layer(head)).basis

    def _activations(self, site: Site) -> Float[Tensor, "n d"]:
        fit, cells = self._design.fit, self._design.cells[self._design.fit]
        self._read = self._read or Activations(self._model, fit.batch, self._sites, cells)
        return self._read(site, cells)


def _ridge(X: Rows, y: Rows, seen: Int[Tensor, "n"], unseen: Int[Tensor, "m"]) -> Reading:
    """With the largest penalty that reads about as well as any: a small one turns the probe
    towards faint directions that cancel noise, and away from the one that holds the step."""
    if not len(seen) or not len(unseen) or (y[unseen] == y[unseen[:1]]).all():
        return Reading(X.new_zeros(X.shape[1], 0), 0.0)
    X, y = X - X[seen].mean(0), y - y[seen].mean(0)
    X, y, X_unseen, y_unseen = X[seen], y[seen], X[unseen], y[unseen]
    gram, cross = exact(X.T @ X), exact(X.T @ y)
    spreads, axes = torch.linalg.eigh(gram)
    bases, missed = [], []
    for penalty in _PENALTIES:
        weights = axes @ (axes.T @ cross / (spreads[:, None] + penalty * spreads.sum() + 1e-12))
        # The main axes of what the probe predicts, carried back to the activation.
        sizes, turns = torch.linalg.eigh(weights.T @ gram @ weights)
        basis = torch.linalg.qr(weights @ turns[:, sizes > _NEGLIGIBLE * sizes[-1]].flip(1)).Q
        unshrunk = torch.linalg.pinv(basis.T @ gram @ basis, hermitian=True) @ basis.T @ cross
        bases.append(basis.to(X))
        missed.append((y_unseen - X_unseen @ (basis @ unshrunk).to(X)).square().sum())
    errors = (torch.stack(missed) / y_unseen.square().sum()).tolist()
    good = (error <= 1.2 * min(errors) + 2 * _NEGLIGIBLE for error in errors)
    return Reading(next(compress(bases, good)), 1 - min(errors))
