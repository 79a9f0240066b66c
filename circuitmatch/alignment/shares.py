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
    bases, first = np.unique(data.sequence, return_index=True)
    units, which = np.unique(data.unit[first], return_inverse=True)
    by_unit = np.zeros((len(units), len(values)))
    np.add.at(by_unit, which, errors[bases])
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
    gains = np.diff(moves, axis=0, prepend=0)
    is_added = turns == np.arange(stages)[:, None, None]
    # Bases differ far more than sites do, so each is compared with its own even split.
    even = moves[-1] / len(sites)
    beyond = gains - is_added.sum(2) * even
    solver = np.linalg.pinv(is_added.reshape(-1, len(sites)) * 1.0)
    fitted = solver @ beyond.ravel()
    # These sum to nothing over the bases, and say how far each one pulls the fit.
    pulls = np.einsum("ksb,sb->bk", solver.reshape(-1, *beyond.shape), beyond - is_added @ fitted)
    return pulls + (fitted + even[:, None]) / len(batch)
