import numpy as np

from circuitmatch.causal.metric import interval


def test_intervals_cover_when_positions_of_a_sequence_fail_together():
    rng, sequence = np.random.default_rng(0), np.repeat(np.arange(60), 10)
    covered = []
    for seed in range(200):
        right = (rng.random(60) < 0.8)[sequence]
        low, high = interval(right, [np.ones_like(right)], sequence, sequence, seed)
        covered.append(low <= 0.8 <= high)
    assert 0.9 < np.mean(covered) < 0.995


def test_a_small_perfect_sample_is_not_certain():
    right, sequence = np.ones(10, bool), np.arange(10)
    low, high = interval(right, [right], sequence, sequence, 0)
    assert low < 0.85 and high == 1
