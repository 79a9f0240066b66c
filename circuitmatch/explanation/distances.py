"""The offsets, windows and periods of a head, read from how its attention varies with distance."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from circuitmatch.explanation.pairs import Pairs, Weights

Window = tuple[int, int | None]
"""The nearest distance and the farthest. With no farthest, it is the whole prefix from there."""

_OBSERVED = 0.05
"""A distance is judged only if this share of the queries can see that far."""
_FLAT = 0.9
_MOST_OFFSETS = 4
_FOLDS = 0.5


@dataclass(frozen=True)
class Profile:
    height: Float[np.ndarray, "distance"]
    """The attention to a key at each distance, as a share of that to its query's favourite key."""
    mass: Float[np.ndarray, "distance"]
    """The share of all attention at each distance. Neither counts the first token."""

    @classmethod
    def of(cls, pairs: Pairs, attention: Weights, from_start: bool = False) -> "Profile":
        """With `from_start`, a key's distance is from position 1, and not from its query."""
        position = pairs.sample.batch.position[pairs.key]
        distance = (position - 1).clip(0) if from_start else pairs.distance
        read, peak = attention * ~pairs.is_sink, np.zeros(len(pairs.cells))
        np.maximum.at(peak, pairs.row, read)
        mass, most = (np.bincount(distance, x, 1) for x in (read, peak[pairs.row] * ~pairs.is_sink))
        seen = most >= _OBSERVED * most[0]
        return cls(mass[seen] / most[seen].clip(1e-30), mass / max(mass.sum(), 1e-30))

    def share(self, window: Window) -> float:
        near, far = window
        return float(self.mass[near : None if far is None else far + 1].sum())

    def windows(self, level: float = 0.5) -> list[Window]:
        """Each run of distances that reach this share of the greatest height, the heaviest first.
        Where a run is uneven, its highest distances follow it as offsets of their own."""
        is_high = self.height >= level * self.height.max()
        edges = np.flatnonzero(np.diff(is_high, prepend=False, append=False)).tolist()
        found: list[Window] = []
        for near, end in zip(edges[::2], edges[1::2], strict=True):
            found.append((near, None if end == len(is_high) else end - 1))
            if (own := self.height[near:end]).min() < _FLAT * own.max() and end < len(is_high):
                found += [(k, k) for k in (near + np.argsort(-own)[:_MOST_OFFSETS]).tolist()]
        return sorted(dict.fromkeys(found), key=lambda x: -self.share(x))

    def period(self) -> tuple[int, list[int]] | None:
        """The least period that explains most of how the height varies about its trend, with the
        remainders of the distance at which it is high."""
        distance, explained = np.arange(len(self.height)), dict[int, float]()
        if len(distance) < 6:
            return None
        rest = self.height - np.polyval(np.polyfit(distance, self.height, 2), distance)
        means = {
            m: np.bincount(distance % m, rest) / np.bincount(distance % m)
            for m in range(2, len(distance) // 3 + 1)
        }
        for m, mean in means.items():
            left = np.square(rest - mean[distance % m]).sum() / (len(distance) - m)
            explained[m] = 1 - left / max(rest.var(), 1e-30)
        m = next(x for x in explained if explained[x] >= min(max(explained.values()) - 0.1, _FLAT))
        is_clear = explained[m] >= _FOLDS and np.ptp(means[m]) >= _FOLDS * self.height.mean()
        return (m, np.flatnonzero(means[m] > means[m].max() / 2).tolist()) if is_clear else None
