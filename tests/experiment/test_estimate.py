"""Intervals must cover, whatever the structure of the errors."""

import numpy as np
import pytest
from scipy.stats import binom

from circuitmatch.experiment.contests import Tally
from circuitmatch.experiment.estimate import Mark, lowest_share, ratio, share, share_of

SEQUENCE = np.repeat(np.arange(60), 10)


def coverage(estimate, truth, trials=600):
    rng = np.random.default_rng(0)
    return np.mean([x.low <= truth <= x.high for x in (estimate(rng) for _ in range(trials))])


def test_intervals_cover_when_positions_of_a_sequence_fail_together():
    assert (
        0.93 < coverage(lambda rng: share((rng.random(60) < 0.8)[SEQUENCE], SEQUENCE), 0.8) < 0.995
    )


@pytest.mark.parametrize("n", [8, 16, 40, 500])
def test_intervals_cover_for_few_sequences_and_near_the_edge(n):
    """Counts are whole, so coverage swings with the true share; it is summed here exactly."""
    intervals, truths = (
        [share_of(k, n).interval for k in range(n + 1)],
        np.linspace(0.5, 0.995, 100),
    )
    low, high = np.array(intervals).T[..., None]
    covered = binom.pmf(np.arange(n + 1)[:, None], n, truths) * ((low <= truths) & (truths <= high))
    assert covered.sum(0).mean() > 0.945 and covered.sum(0).min() > 0.9


def test_the_interval_of_a_lowest_share_covers_when_the_strata_are_tied():
    strata = [np.arange(600) % 3 == k for k in range(3)]
    assert coverage(lambda rng: lowest_share(rng.random(600) < 0.7, strata, SEQUENCE), 0.7) > 0.93


def test_the_interval_of_a_ratio_covers():
    def estimate(rng):
        whole = rng.exponential(size=600)
        return ratio(whole * rng.normal(2, 1, 60)[SEQUENCE], SEQUENCE, whole)

    assert 0.92 < coverage(estimate, 2) < 0.98


def test_a_small_perfect_sample_is_not_certain():
    estimate = share_of(10, 10)
    assert estimate.low < 0.85 and estimate.high == 1
    assert not estimate.reaches(Mark(0.9, 0.8)) and not estimate.misses(Mark(0.9, 0.8))


def test_many_positions_of_one_sequence_are_one_observation():
    assert share(np.zeros(20), np.zeros(20, int)).interval == (0, 1)


def test_a_contest_needs_as_many_wins_as_an_exact_sign_test():
    assert [Tally(n, 0, n).winner for n in (1, 4, 5, 6)] == [None, None, None, 1]
    assert Tally(100, 10, 0).winner is None
