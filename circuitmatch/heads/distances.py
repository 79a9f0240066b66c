"""The offsets, windows and periods of a head, read from how its attention varies with distance."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.experiment.criteria import (
    FLAT,
    HIGH,
    LEAST_TURNS,
    PERIOD_TIE,
    PERIODIC,
    SEEN_DISTANCE,
)
from circuitmatch.heads.pairs import Pairs, Weights
from circuitmatch.heads.readings import InStep, Window

_MOST_OFFSETS = 4


@dataclass(frozen=True)
class Profile:
    height: Float[np.ndarray, "distance"]
    """The attention to a key at each distance, as a share of that to its query's favourite key."""
    mass: Float[np.ndarray, "distance"]
    """The share of all attention at each distance. Neither counts the first token."""

    @classmethod
    def of(cls, pairs: Pairs, attention: Weights, from_start: bool = False) -> "Profile":
        """Measure it. With `from_start`, distances are from position 1, and not the query."""
        position = pairs.sample.batch.position[pairs.key]
        distance = (position - 1).clip(0) if from_start else pairs.distance
        read, peak = attention * ~pairs.is_sink, np.zeros(len(pairs.cells))
        np.maximum.at(peak, pairs.row, read)
        mass, most = (np.bincount(distance, x, 1) for x in (read, peak[pairs.row] * ~pairs.is_sink))
        seen = most >= SEEN_DISTANCE * most[0]
        return cls(mass[seen] / most[seen].clip(1e-30), mass / max(mass.sum(), 1e-30))

    def share(self, window: Window) -> float:
        return float(self.mass[window.near : None if window.far is None else window.far + 1].sum())

    def windows(self, level: float = HIGH) -> list[Window]:
        """Return each run of distances that reach this share of the greatest height, the heaviest
        first. Where a run is uneven, its highest distances are also offsets of their own."""
        is_high = self.height >= level * self.height.max()
        edges = np.flatnonzero(np.diff(is_high, prepend=False, append=False)).tolist()
        found: list[Window] = []
        for near, end in zip(edges[::2], edges[1::2], strict=True):
            found.append(Window(near, None if end == len(is_high) else end - 1))
            heights = self.height[near:end]
            if heights.min() < FLAT * heights.max() and end < len(is_high):
                highest = near + np.argsort(-heights)[:_MOST_OFFSETS]
                found += [Window(k, k) for k in highest.tolist()]
        return sorted(dict.fromkeys(found), key=lambda x: -self.share(x))

    def steps(self) -> list[InStep]:
        """Return the remainders of the distance at which it is high, if it has a clear period."""
        found = _period(np.arange(len(self.height)), self.height[:, None])
        if found is None or np.ptp(found) < PERIODIC * self.height.mean():
            return []
        return [InStep(len(found), k) for k in np.flatnonzero(found > HIGH * found.max()).tolist()]


def period_of(vectors: Float[np.ndarray, "n d"], positions: Int[np.ndarray, "n"]) -> int | None:
    """Return the period with which vectors vary along the positions, if they have a clear one."""
    seen, row, times = np.unique(positions, return_inverse=True, return_counts=True)
    means = np.zeros((len(seen), vectors.shape[1]))
    np.add.at(means, row, vectors / times[row, None])
    is_common = (times >= SEEN_DISTANCE * times.max(initial=0)) & (seen > 0)
    found = _period(seen[is_common], means[is_common])
    return None if found is None else len(found)


def _period(
    places: Int[np.ndarray, "n"], heights: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "remainder d"] | None:
    """Return the mean height about the trend at each remainder, for the least period that explains
    most of it."""
    if len(places) < 2 * LEAST_TURNS:
        return None
    trend = np.vander(places / places.max(), 3)
    rest = heights - trend @ np.linalg.lstsq(trend, heights)[0]
    means, explained = {}, {}
    for modulus in range(2, len(places) // LEAST_TURNS + 1):
        classes = places % modulus == np.arange(modulus)[:, None]
        means[modulus] = classes @ rest / classes.sum(1, keepdims=True).clip(1)
        left = np.square(rest - means[modulus][places % modulus]).sum() / (len(places) - modulus)
        explained[modulus] = 1 - left / max(rest.var(0).sum(), 1e-30)
    enough = min(max(explained.values()), 1) - PERIOD_TIE
    least = next(x for x in explained if explained[x] >= enough)
    return means[least] if explained[least] >= PERIODIC else None
