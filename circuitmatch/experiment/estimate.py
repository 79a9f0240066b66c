"""A measured figure with its 95% interval. The sequence is the unit of observation.

Positions of one sequence tend to fail together, so every interval here is over sequences.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.special import betaincinv, ndtri, stdtrit

from circuitmatch.records.base import Interval

Values = Shaped[np.ndarray, "case"]
Flags = Bool[np.ndarray, "case"]
Units = Int[np.ndarray, "case"]
"""The sequence that each case belongs to."""

_TAIL = 0.025
_TINY = 1e-12


@dataclass(frozen=True)
class Mark:
    """An estimate reaches a mark if its value is at least `level` and its interval starts at or
    above `floor`. It clearly misses if its interval ends below `level`. Else it is open."""

    level: float
    floor: float


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    sequences: int

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    def reaches(self, mark: Mark) -> bool:
        return self.value >= mark.level and self.low >= mark.floor

    def misses(self, mark: Mark) -> bool:
        return self.high < mark.level

    def is_within(self, distance: float) -> bool:
        """Return whether it is clearly no farther than this from zero."""
        return -distance <= self.low and self.high <= distance

    def complement(self) -> "Estimate":
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low, self.sequences)

    def exact(self) -> "Estimate":
        """Return it with no uncertainty, as for a share of all the inputs that there are."""
        return replace(self, low=self.value, high=self.value)


def share(
    part: Values, units: Units | None = None, whole: Values | None = None, among: int = 1
) -> Estimate:
    """Estimate the sum of `part` as a share of the sum of `whole`, which by default counts cases.

    Without `units`, each case is a sequence. If it is the lowest `among` several shares, its upper
    end is widened to match (Bonferroni).

    The interval is Jeffreys', at the number of independent trials that would vary as much as these
    sequences do, with Student's correction for few of them (after Korn and Graubard, 1998). Half a
    wrong sequence and half a right one are added, so a sample with no errors is never certain.
    """
    parts, wholes = _by_sequence(part, units, whole)
    n, total = len(wholes), wholes.sum()
    value = float(parts.sum() / total) if total > _TINY else 0.0
    if n < 2 or total <= _TINY:
        return Estimate(value, min(value, 0.0), max(value, 1.0), n)
    size = total / n
    centre = (np.clip(parts.sum(), 0, total) + size / 2) / (total + size)
    added = size**2 * (centre**2 + (1 - centre) ** 2) / 2
    squares = np.square(parts - centre * wholes).sum() + added
    variance = squares / (total + size) ** 2 * (n + 1) / (n + 2)
    trials = max(centre * (1 - centre) / variance - 1, _TINY)
    trials *= (ndtri(_TAIL) / stdtrit(n - 1, _TAIL)) ** 2
    low, high = betaincinv(trials * centre, trials * (1 - centre), [_TAIL, 1 - _TAIL / among])
    return Estimate(value, min(float(low), value), max(float(high), value), n)


def share_of(count: int, sequences: int) -> Estimate:
    """Estimate a share from the number of sequences in which something holds."""
    return share(np.arange(sequences) < count)


def lowest_share(flags: Flags, strata: Sequence[Values], units: Units) -> Estimate:
    """Estimate the lowest share of `flags` in any stratum. Each gives a weight to every case.

    The lowest of several measured shares tends to be too low, so the interval is built from the
    strata's own: it ends where the first of theirs does, each widened for their number.
    """
    each = [share(flags * x, units, x, among=len(strata)) for x in strata]
    return Estimate(
        min(x.value for x in each),
        min(x.low for x in each),
        min(x.high for x in each),
        min(x.sequences for x in each),
    )


def ratio(part: Values, units: Units, whole: Values) -> Estimate:
    """Estimate a ratio of two sums of continuous values, with Student's interval."""
    parts, wholes = _by_sequence(part, units, whole)
    n, total = len(wholes), max(float(wholes.sum()), _TINY)
    value = float(parts.sum()) / total
    if n < 2:
        return Estimate(value, -np.inf, np.inf, n)
    error = np.sqrt(np.square(parts - value * wholes).sum() * n / (n - 1)) / total
    half = float(stdtrit(n - 1, 1 - _TAIL) * error)
    return Estimate(value, value - half, value + half, n)


def count_sequences(cases: Flags, units: Units) -> int:
    return int(np.count_nonzero(np.bincount(units[cases])))


def _by_sequence(part: Values, units: Units | None, whole: Values | None) -> tuple[Values, Values]:
    """Return the two sums for each sequence that has a part in either."""
    units = np.arange(len(part)) if units is None else units
    parts, wholes = np.bincount(units, part), np.bincount(units, whole).astype(float)
    present = (parts != 0) | (wholes != 0)
    return parts[present], wholes[present]
