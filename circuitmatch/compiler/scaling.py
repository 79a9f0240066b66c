"""Counts over the whole prefix at the scales that trained heads give them.

Each scale has the pattern that produces it, and the neurons that turn it back into the count.
Below, `C` is the count, `n` the number of tokens so far, and `N` the context.
"""

from dataclasses import replace

import numpy as np

from circuitmatch.compiler.attention import Counter, Places
from circuitmatch.compiler.circuit import Form, PlacePattern, total

WEIGHTS = (1, 2, 3)


class Averaged:
    """Even attention, so the head gives `C / n`."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._counter = replace(
            places.counter(0, None), pattern=PlacePattern((Form.of(0),), (places.first,))
        )

    def counter(self, value: Form) -> Counter:
        return self._counter

    def undo(self, held: Form) -> Form:
        """Multiply by `n`, with one neuron for each of its binary digits."""
        n, parts = self._places.place + 1, []
        for k in range(len(n).bit_length()):
            is_zero = self._places.feature(f"digit {k} of the length is 0", (n >> k) % 2 == 0)
            parts.append((held - is_zero * (held.high + 1)).relu() * (2**k / len(n)))
        return total(parts)


class Weighted:
    """The current token gives each counted place a weight `w`, and the others have 1.

    The head gives `w C / (N + (w - 1) C)`, which does not depend on the position.
    """

    def __init__(self, places: Places, tokens: list[Form]) -> None:
        self._plain, self._size = places.counter(0, None), len(places.place)
        self._has_weight = {w: total(tokens[k :: len(WEIGHTS)]) for k, w in enumerate(WEIGHTS)}
        self._query = total(x * float(np.log(w)) for w, x in self._has_weight.items())

    def counter(self, value: Form) -> Counter:
        plain = self._plain.pattern
        pattern = PlacePattern((self._query, *plain.queries), (value, *plain.keys))
        return replace(self._plain, pattern=pattern, error=self._plain.error * max(WEIGHTS))

    def undo(self, held: Form) -> Form:
        """Invert each weight by a piecewise linear map with a knot at every count."""
        counts, parts = np.arange(self._size), []
        for w, has_weight in self._has_weight.items():
            gated = held + (has_weight - 1) * (held.high + 1)
            knots = self._size * w * counts / (self._size + (w - 1) * counts)
            bends = np.diff(1 / np.diff(knots), prepend=0)
            pairs = zip(knots.tolist(), bends.tolist(), strict=False)
            parts += [(gated - knot).relu() * bend for knot, bend in pairs if bend]
        return total(parts)
