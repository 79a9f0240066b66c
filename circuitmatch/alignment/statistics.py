"""Intervals for shares of positions, where positions of one sequence are not independent."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.alignment.records import Interval
from circuitmatch.alignment.settings import MIN_CASES, MIN_SEQUENCES

Mask = Bool[np.ndarray, "n"]

_RESAMPLES = 500
_Z = 1.96


def enough(cases: Mask, sequence: Int[np.ndarray, "n"]) -> bool:
    return cases.sum() >= MIN_CASES and np.count_nonzero(np.bincount(sequence[cases])) >= MIN_SEQUENCES


def wilson(right: int, total: int) -> Interval:
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * np.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return max(float(centre - half), 0.0), 1.0 if right == total else float(centre + half)


def interval(
    right: Mask, strata: Sequence[Mask], sequence: Int[np.ndarray, "n"], seed: int
) -> Interval:
    """A 95% interval for the smallest share of `right` among the strata, none of them empty.

    It is a Bayesian bootstrap over sequences, widened to Wilson's interval, because resampling
    a sample with no errors would claim certainty.
    """
    size = int(sequence.max()) + 1
    weights = np.random.default_rng(seed).exponential(size=(_RESAMPLES, size))
    shares = [
        (weights @ np.bincount(sequence[cases & right], minlength=size))
        / (weights @ np.bincount(sequence[cases], minlength=size))
        for cases in strata
    ]
    low, high = np.quantile(np.min(shares, axis=0), [0.025, 0.975])
    bounds = np.min([wilson(int(right[cases].sum()), int(cases.sum())) for cases in strata], axis=0)
    return float(min(low, bounds[0])), float(min(max(high, bounds[1]), 1))
