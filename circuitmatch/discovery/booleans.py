"""The Booleans that a site holds linearly, found with no program to suggest them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from circuitmatch.discovery.tuning import HELD
from circuitmatch.experiment.linear import Span

_SEEDS = 48
_TURNS = 10
_RAREST = 5


def booleans_in(
    span: Span, seeds: Sequence[np.ndarray], rng: np.random.Generator
) -> list[Bool[np.ndarray, "cell"]]:
    """Return the Booleans that a site holds, the clearest first, whether or not we can write them.

    A guess is replaced by its rounded probe until it settles. The guesses are the seeds, and
    the likeness to single cells, among which the unusual are drawn more often.
    """
    basis = span.basis
    if not basis.shape[1]:
        return []
    leverage = np.square(basis).sum(1).astype(float)
    drawn = basis[rng.choice(len(basis), _SEEDS, p=leverage / leverage.sum())]
    probes = np.vstack([drawn, span.loadings(seeds), np.eye(basis.shape[1])[-_SEEDS:]])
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
        values = span.everywhere @ probes[k] > limits[k]
        values ^= values[span.cells].mean() > 0.5
        found.setdefault(values[span.cells].tobytes(), values)
    return list(found.values())
