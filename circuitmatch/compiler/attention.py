"""Counting with softmax attention.

Attention averages, and a count is a sum. So each head gives the first place just the weight that
makes its denominator the same everywhere, and the value there is zero.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from circuitmatch.compiler.circuit import EPSILON, Dim, Form, PlacePattern

_GAP = 26.0
"""Scores this far below the best get less weight than single precision can show."""


@dataclass(frozen=True)
class Counter:
    """`gain` times the average of a value is its sum over the window, but for the first place."""

    pattern: PlacePattern
    gain: float
    error: float
    peak: float = 0.0
    """About the highest score of a place in the window. The last key marks the first place."""

    def resting(self, where: Form) -> "Counter":
        """Return the same, but attending to the first place alone where this Boolean holds."""
        *others, to_first = self.pattern.queries
        queries = (*others, to_first + where * (self.peak + _GAP))
        return replace(self, pattern=PlacePattern(queries, self.pattern.keys))


class Places:
    """The position embedding, which grows as features of the place are asked for."""

    def __init__(self, context: int) -> None:
        self.place = np.arange(context)
        self._features: dict[bytes, Form] = {}
        self._counters: dict[tuple[int, int | None], Counter] = {}
        self._to_first: dict[bytes, PlacePattern] = {}
        self.first = self.feature("first place", self.place == 0)

    def feature(self, label: str, values: Float[np.ndarray, "place"]) -> Form:
        values = values.astype(float)
        if values.tobytes() not in self._features:
            low, high = values.min(), values.max()
            dim = Dim(label, max(-low, high), by_place=values)
            form = Form({dim: 1.0}, 0, low, high, values[0])
            self._features[values.tobytes()] = form.within(low, high)
        return self._features[values.tobytes()]

    def counter(self, near: int, far: int | None) -> Counter:
        """Return the counter of the whole prefix, or of distances from `near` to `far`."""
        if (near, far) not in self._counters:
            self._counters[near, far] = self._prefix() if far is None else self._window(near, far)
        return self._counters[near, far]

    def to_first(self, where: np.ndarray) -> PlacePattern:
        """Return a pattern that attends to the first place from these places only."""
        query = self.feature("query: first place", np.where(where, 1, -1)) * _GAP
        return self._to_first.setdefault(where.tobytes(), PlacePattern((query,), (self.first,)))

    def _prefix(self) -> Counter:
        size = len(self.place)
        query = self.feature("query: prefix", np.log(size - self.place))
        return Counter(PlacePattern((query,), (self.first,)), size, 8 * EPSILON * size)

    def _window(self, near: int, far: int) -> Counter:
        """Build the counter of a window.

        A window holds one place of each remainder modulo its width. A key gives the remainder, and
        the quotient as angles on two circles whose periods share no factor.
        """
        width, place = far - near + 1, self.place
        period = math.isqrt(len(place) // width) + 2
        sharpness = _GAP / (1 - math.cos(2 * math.pi / (period + 1)))
        queries, keys, found = [], [], np.zeros(len(place))
        for remainder in range(width):
            wanted = place - near - (place - near - remainder) % width
            found += wanted >= 1
            for circle in (period, period + 1):
                for wave in (np.cos, np.sin):
                    query, key = (wave(2 * np.pi * (j // width) / circle) for j in (wanted, place))
                    key = key * (place % width == remainder) * (place >= 1)
                    queries.append(
                        self.feature(f"query: {near}..{far} back", query * (wanted >= 1))
                    )
                    keys.append(self.feature(f"key: windows of {width}", key))
        missing = width - found
        sink = np.where(missing > 0, 2 + np.log(missing.clip(1)) / sharpness, 0)
        queries.append(self.feature(f"query: {near}..{far} back, first place", sink))
        pattern = PlacePattern(tuple(q * sharpness for q in queries), (*keys, self.first))
        error = EPSILON * (4 * sharpness * width if width > 1 else 1)
        return Counter(pattern, width, error, peak=2 * sharpness)
