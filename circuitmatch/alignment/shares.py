"""Each site's share of a step: its Shapley value for moving the logits to the new output."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.scorer import Outcome
from circuitmatch.experiment.sizes import SHARING, passes_allowed
from circuitmatch.sites import Site

Gains = Float[np.ndarray, "base site"]
"""What each base adds to each site's gain."""

_EXACT = 4
"""Up to this many sites, every order of adding them is tried on every base."""
_STAGES = 4, 10
"""The fewest and the most passes in which more sites are added."""


class Share(NamedTuple):
    value: float
    margin: float
    """Half the width of its 95% interval."""


def shares(experiment: Experiment, variable: Variable) -> dict[Site, Share]:
    """Return each site's mean gain over orders of adding the sites, as a share of all the gains."""
    sites = variable.location.sites
    if len(sites) == 1:
        return {sites[0]: Share(1.0, 0.0)}
    allowed = passes_allowed(SHARING, experiment.model, experiment.sampler.base)
    if len(sites) <= _EXACT and allowed >= 2 ** len(sites):
        gains = _exact(experiment, variable)
    else:
        gains = _sampled(experiment, variable, min(int(np.clip(allowed, *_STAGES)), len(sites)))
    return dict(zip(sites, _as_shares(gains, experiment.data(variable)), strict=True))


def _as_shares(gains: Gains, data: Counterfactuals) -> list[Share]:
    """Each share is a ratio of two sums over independent units, which gives its standard error."""
    total = max(gains.sum(), 1e-9)
    values = gains.sum(0) / total
    errors = (gains - values * gains.sum(1, keepdims=True)) / total
    scored = np.unique(data.sequence)
    units, which = np.unique(data.units[scored], return_inverse=True)
    by_unit = np.zeros((len(units), len(values)))
    np.add.at(by_unit, which, errors[scored])
    margins = stdtrit(max(len(units) - 1, 1), 0.975) * np.linalg.norm(by_unit, axis=0)
    return [Share(*x) for x in zip(values.tolist(), margins.tolist(), strict=True)]


def _moves(data: Counterfactuals, outcomes: list[Outcome]) -> Float[np.ndarray, "pass base"]:
    size = len(data.base.batch)
    return np.array([np.bincount(data.sequence, x.effects, size) for x in outcomes])


def _exact(experiment: Experiment, variable: Variable) -> Gains:
    sites, data = variable.location.sites, experiment.data(variable)
    gains = np.zeros((len(data.base.batch), len(sites)))
    for order in permutations(range(len(sites))):
        growing = ([sites[k] for k in order[: n + 1]] for n in range(len(sites)))
        moves = _moves(data, experiment.outcomes(map(variable.only, growing)))
        gains[:, order] += np.diff(moves, axis=0, prepend=0).T
    return gains


def _sampled(experiment: Experiment, variable: Variable, stages: int) -> Gains:
    """Give each base an order of its own, so that one pass a stage tries as many orders as there
    are bases. Where a stage adds several sites, a regression tells their gains apart."""
    sites, data = variable.location.sites, experiment.data(variable)
    (swap,), batch = data.interchanges, data.base.batch
    turns = np.tile(np.arange(len(sites)) * stages // len(sites), (len(batch), 1))
    turns = experiment.rng("shares").permuted(turns, axis=1)

    def by_stage(own: Int[np.ndarray, "seq"], stage: int) -> Interchange:
        cells = np.where(own[batch.sequence] <= stage, swap.cells, -1)
        return Interchange(swap.steps, swap.source, cells)

    alone = [variable.only([x]).location for x in sites]
    trials = [
        (data, [(by_stage(own, stage), x) for own, x in zip(turns.T, alone, strict=True)])
        for stage in range(stages)
    ]
    moves = _moves(data, experiment.swapped(trials))
    is_added = turns[:, None] == np.arange(stages)[:, None]
    return regressed(is_added * 1.0, np.diff(moves, axis=0, prepend=0).T)


def regressed(
    is_added: Float[np.ndarray, "base stage site"], gains: Float[np.ndarray, "base stage"]
) -> Gains:
    """Share out each stage's gain among the sites that it added.

    A base's pull on the fit is measured by leaving it out. Residuals would understate it, since
    a large model has nearly as many sites as there are gains.
    """
    bases, _, sites = is_added.shape
    # Bases differ far more than sites do, so each is compared with its own even split.
    even = gains.sum(1, keepdims=True) / sites
    squares = is_added.swapaxes(1, 2) @ is_added
    products = is_added.swapaxes(1, 2) @ (gains - is_added.sum(2) * even)[..., None]
    fitted = _solved(squares.sum(0), products.sum(0))
    without = _solved(squares.sum(0) - squares, products.sum(0) - products)
    return without.mean(0) - without + (fitted + even) / bases


def _solved(
    squares: Float[np.ndarray, "*fit site site"], products: Float[np.ndarray, "*fit site 1"]
) -> Float[np.ndarray, "*fit site"]:
    return (np.linalg.pinv(squares, 1e-10, hermitian=True) @ products)[..., 0]
