"""Intervals for shares of positions, where positions of one sequence are not independent."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.alignment.records import Interval
from circuitmatch.alignment.settings import MIN_CASES, MIN_SEQUENCES

Mask = Bool[np.ndarray, "n"]
Numbers = Int[np.ndarray, "n"]

_RESAMPLES = 1_000
_Z = 1.96


def enough(cases: Mask, sequence: Numbers) -> bool:
    return bool(
        cases.sum() >= MIN_CASES and np.count_nonzero(np.bincount(sequence[cases])) >= MIN_SEQUENCES
    )


def wilson(right: int, total: int) -> Interval:
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * np.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return max(float(centre - half), 0.0), 1.0 if right == total else float(centre + half)


@lru_cache(maxsize=4)
def _draws(size: int, strata: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.exponential(size=(_RESAMPLES, size)), rng.gamma(0.5, size=(strata, 2, _RESAMPLES))


def interval(
    right: Mask, strata: Sequence[Mask], sequence: Numbers, trial: Numbers, seed: int
) -> Interval:
    """A 95% interval for the smallest share of `right` among the strata, none of them empty.

    It is a Bayesian bootstrap over sequences. Resampling a sample with no errors would claim
    certainty, so half a wrong trial and half a right one are added, as in Jeffreys' interval.
    """
    size = int(sequence.max()) + 1
    weights, halves = _draws(size, len(strata), seed)
    shares = []
    for cases, half in zip(strata, halves, strict=True):
        prior = half * cases.sum() / np.count_nonzero(np.bincount(trial[cases]))
        hits, total = (
            weights @ np.bincount(sequence[x], minlength=size) for x in (cases & right, cases)
        )
        shares.append((hits + prior[0]) / (total + prior.sum(0)))
    low, high = np.quantile(np.min(shares, axis=0), [0.025, 0.975])
    point = min(right[cases].mean() for cases in strata)
    return float(min(low, point)), float(max(high, point))
