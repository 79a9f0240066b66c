"""What a sketch's sums can be in each case, on strings of any length.

The cases are the machine's edges, and last the empty prefix. A set of them is the bits of an int.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from circuitmatch.languages.machine import NO_LETTER, Machine
from circuitmatch.languages.synthesis.sketch import CURRENT, Check, Cover, Measure, WeightedSum

CaseSet = int


class ValueRange(NamedTuple):
    low: Float[np.ndarray, "case"]
    high: Float[np.ndarray, "case"]


class Known(NamedTuple):
    """Where a test is certainly true, and where it is certainly false."""

    true: CaseSet
    false: CaseSet


def packed(marks: Bool[np.ndarray, "case"]) -> CaseSet:
    return int.from_bytes(np.packbits(marks, bitorder="little").tobytes(), "little")


def members(cases: CaseSet) -> Iterator[int]:
    while cases:
        lowest = cases & -cases
        yield lowest.bit_length() - 1
        cases ^= lowest


class CountRanges:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.size = machine, len(machine.edges) + 1
        self.every: CaseSet = (1 << self.size) - 1
        self.sources = np.array([*(x.source for x in machine.edges), 0])
        self.spans: dict[Measure, ValueRange] = dict(self._given())
        self._known: dict[Measure, dict[Check, Known]] = {}
        self._limits: dict[bytes, Float[np.ndarray, "state"]] = {}

    def unpacked(self, cases: CaseSet) -> Bool[np.ndarray, "case"]:
        data = np.frombuffer(cases.to_bytes(self.size // 8 + 1, "little"), np.uint8)
        return np.unpackbits(data, count=self.size, bitorder="little").astype(bool)

    def define(self, number: int, total: WeightedSum) -> None:
        for kind, span in zip(("before", "now"), self.of_sum(total), strict=True):
            self.spans[Measure(kind, number)] = span
            self._known.pop(Measure(kind, number), None)

    def of_sum(self, total: WeightedSum) -> tuple[ValueRange, ValueRange]:
        """Return a sum's values before the position, and with it."""
        low, high = np.zeros((2, self.size))
        for weight, body in total:
            known = self.cover(body)
            sure, possible = self.unpacked(known.true), ~self.unpacked(known.false)
            low += weight * (sure if weight > 0 else possible)
            high += weight * (possible if weight > 0 else sure)
        return self.accumulated(ValueRange(low, high))

    def accumulated(self, steps: ValueRange) -> tuple[ValueRange, ValueRange]:
        """Return the same, given what each case adds."""
        low, high = (np.append(x[:-1], 0) for x in steps)
        before = ValueRange(-self._greatest(-low)[self.sources], self._greatest(high)[self.sources])
        return before, ValueRange(before.low + low, before.high + high)

    def check(self, check: Check) -> Known:
        known = self._known.setdefault(check.measure, {})
        if check not in known:
            (low, high), value = self.spans[check.measure], check.value
            if check.op in ("!=", "<="):
                known[check] = Known(*self.check(check.opposite())[::-1])
            elif check.op == ">=":
                known[check] = Known(packed(low >= value), packed(high < value))
            else:
                is_outside = (low > value) | (high < value)
                known[check] = Known(packed((low == value) & (high == value)), packed(is_outside))
        return known[check]

    def cover(self, cover: Cover) -> Known:
        true, false = 0, self.every
        for term in cover.terms:
            holds, fails = self.every, 0
            for known in map(self.check, term):
                holds, fails = holds & known.true, fails | known.false
            true, false = true | holds, false & fails
        return Known(false, true) if cover.is_negated else Known(true, false)

    def _greatest(self, steps: Float[np.ndarray, "case"]) -> Float[np.ndarray, "state"]:
        """Return the heaviest path to each state, by Bellman and Ford, a component at a time."""
        if (key := steps.tobytes()) in self._limits:
            return self._limits[key]
        machine, weights = self.machine, steps.tolist()
        best = [0.0] + [-math.inf] * (len(machine.situations) - 1)
        hops = [0] * len(best)
        for states, inside in zip(machine.components, machine.inside, strict=True):
            has_changed = True
            while has_changed:
                has_changed = False
                for k in inside:
                    source, _, target, _ = machine.edges[k]
                    if best[source] + weights[k] > best[target]:
                        best[target], hops[target] = best[source] + weights[k], hops[source] + 1
                        has_changed = True
                # A best path that repeats a state has a loop that gains, and can take it at will.
                if has_changed and max(hops[x] for x in states) >= len(states):
                    for state in states:
                        best[state] = math.inf
                    break
            for state in states:
                for k, edge in enumerate(machine.leaving(state), state * len(machine.letters)):
                    best[edge.target] = max(best[edge.target], best[state] + weights[k])
        self._limits[key] = np.array(best)
        return self._limits[key]

    def _given(self) -> Iterator[tuple[Measure, ValueRange]]:
        """Yield the letters and the phases. A sink has forgotten all but the current letter."""
        machine = self.machine
        before = [machine.situations[x.source] for x in machine.edges]

        def span(values: list[int | None], at_start: int) -> ValueRange:
            exact = np.array([*values, at_start], float)
            return ValueRange(*(np.where(np.isnan(exact), x, exact) for x in (-np.inf, np.inf)))

        yield CURRENT, span([x.letter for x in machine.edges], NO_LETTER)
        for back in range(machine.window):
            letters = [
                x.recent[back] if x.recent and back < len(x.recent) else None for x in before
            ]
            yield Measure("letter", back + 1), span(letters, NO_LETTER)
        for modulus in range(2, machine.period + 1):
            if machine.period % modulus == 0:
                phases = [None if x.phase is None else (x.phase + 1) % modulus for x in before]
                yield Measure("phase", modulus), span(phases, 0)
