"""Counts of a family, kept as the sorted list of places where the counted body is true."""

from collections.abc import Sequence

import numpy as np

from circuitmatch.crasp.points import Column, Points, check_size, pack
from circuitmatch.crasp.syntax import Count
from circuitmatch.data.batch import Batch, spans
from circuitmatch.errors import InputError


class Events:
    """Sorted by sequence, then by the indices in the order of `names`, then by place.

    A count is then the distance between two binary searches, and the members that share
    their first indices lie together. A table of bigrams costs one entry a token.
    """

    def __init__(self, batch: Batch, count: Count, true_at: Points, names: Sequence[str]) -> None:
        self._batch, self._count, self._names = batch, count, list(names)
        self._base, self._width = len(batch.vocab), int(batch.lengths.max(initial=1))
        if len(batch) * self._base ** len(names) * self._width >= 2**63:
            raise InputError(f"a count over {len(names)} indices is too large for this vocabulary")
        keys = self._prefix(true_at, self._names) * self._width + batch.place[true_at.cells]
        order = np.argsort(keys)
        self._keys, self.points = keys[order], true_at.take(order)

    def ranges(self, points: Points) -> tuple[Column, Column]:
        """Return for each point the rows `[first, last)` of `self.points` that it counts."""
        start = self._prefix(points, self._names) * self._width
        place, far = self._batch.place[points.cells], self._count.far
        low = 0 if far is None else np.maximum(place - far, 0)
        high = np.maximum(place - self._count.near + 1, 0)
        return np.searchsorted(self._keys, start + low), np.searchsorted(self._keys, start + high)

    def members(self, points: Points) -> Points:
        """Bind the remaining indices to each member that has occurred by then.

        The indices that the points bind already must come first in `names`.
        """
        known = [name for name in self._names if name in points.bound]
        member = self._keys // self._width
        firsts = np.flatnonzero(np.diff(member, prepend=-1))
        group = member[firsts] // self._base ** (len(self._names) - len(known))
        wanted = self._prefix(points, known)
        start = np.searchsorted(group, wanted)
        sizes = np.searchsorted(group, wanted, side="right") - start
        check_size(int(sizes.sum()))
        rows, found = spans(start, sizes)
        events = self.points.take(firsts[found])
        joined = points.take(rows).bind({n: events.bound[n] for n in self._names[len(known) :]})
        return joined.take(events.cells <= joined.cells)

    def _prefix(self, points: Points, names: Sequence[str]) -> Column:
        sequence = self._batch.sequence[points.cells]
        return pack(sequence, [points.bound[name] for name in names], self._base)
