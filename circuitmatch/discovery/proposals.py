"""Plain steps worth trying, grown a layer of counting at a time from what the model holds."""

from collections.abc import Iterable, Iterator
from itertools import combinations, permutations, product

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import OPS
from circuitmatch.discovery import families
from circuitmatch.discovery.features import Feature
from circuitmatch.discovery.observed import Observed
from circuitmatch.vocab import is_special

Window = tuple[int, int | None]

_MOST_TOKENS = 12
_FEW_LETTERS = 4
_PERIODIC_GATES = 8
"""The tests of the position modulo 2, 3 and 4."""
_MODULI = range(2, 9)
_NEAREST = (1, 2, 3)
_WIDTHS = (1, 2, 3, 4)
_MOST_THRESHOLDS = 40
_HELD = 0.9
_NOT_HELD_COST = 0.7


class Proposals:
    """`tests` and `numbers` are the steps so far. `keep` of each kind go on to the next stage."""

    def __init__(self, seen: Observed, keep: int, given: Iterable[Feature] = ()) -> None:
        self._seen, self._keep, self._batch = seen, keep, seen.batch
        batch, given = seen.batch, list(given)
        times = np.bincount(batch.symbols, minlength=len(batch.vocab))
        letters = [
            k for k in np.argsort(-times, kind="stable") if times[k] and batch.vocab.sigma[k]
        ]
        special = [k for k in np.flatnonzero(times) if is_special(batch.vocab.tokens[k])]
        self._tokens = [
            Feature(
                s.IsToken(s.Symbol(batch.vocab.tokens[k])), own_cost=0.2, values=batch.symbols == k
            )
            for k in sorted(letters[:_MOST_TOKENS]) + special
        ]
        periodic = [self._periodic(m, r) for m in _MODULI for r in range(m if m > 2 else 1)]
        self._gates = [_negated(periodic[0]), *periodic[:_PERIODIC_GATES]]
        self.tests = [*self._tokens, *periodic, *(x for x in given if x.is_boolean)]
        self.numbers = [x for x in given if not x.is_boolean]
        self._bodies = [
            x for x in (*self._best(periodic, ("head", "mlp"), 2), *given) if x.is_boolean
        ]
        self._counted: set[Feature] = set()
        self._compared: set[tuple[Feature, ...]] = set()
        self._known: set[bytes] = set()
        self._depth = 0
        offsets = seen.offsets
        self._windows: list[Window] = [
            (0, None),
            (1, None),
            *((k, k) for k in (*_NEAREST, *offsets)),
        ]
        self._windows += [(0, k) for k in (*_WIDTHS, *offsets)]

    def deepen(self) -> None:
        """Count what the model seems to hold, then compare the counts that it seems to hold."""
        self._depth += 1
        is_first = self._depth == 1
        bodies = [x for x in (*self._tokens, *self._bodies) if x not in self._counted]
        self._counted.update(bodies)
        plain = [x for x in bodies if x not in self._tokens]
        bodies += [_both(a, b) for a in self._tokens for b in (*plain, *map(_negated, plain))]
        bodies += [_negated(x) for x in plain] + [
            _both(a, b) for a, b in combinations(plain[:6], 2)
        ]
        letters = [x for x in self._tokens if not is_special(x.expr.symbols[0].name)]
        if is_first and 3 <= len(letters) <= _MOST_TOKENS // 2:
            bodies += [_either(a, b) for a, b in combinations(letters, 2)]
        counts = self._new(self._count(x, window) for x in bodies for window in self._windows)
        counts += self._new(families.contractions(self._seen, self._tokens) if is_first else [])
        shifts, numbers = ([x for x in counts if x.is_boolean == kind] for kind in (True, False))
        previous = f"{families.back_name(1)}_"
        self._gates += [x for x in shifts if x.inputs[0] in letters and x.hint.startswith(previous)]
        held = self._best(numbers, ("head",), self._keep)
        held_shifts = self._best(shifts, ("head", "mlp"), self._keep)
        # Probes can miss what a trained model holds in another form, so the simplest are kept too.
        simplest = [x for x in numbers if _is_total(x) and x.inputs[0] in self._tokens]
        self.numbers = list(dict.fromkeys([*self.numbers, *simplest, *held]))
        mixed = self._best(self._new(self._mixtures(self.numbers)), ("mlp",), self._keep, _HELD)
        self.numbers += mixed
        compared = list(self._comparisons(self.numbers))
        cheap = [x for x in shifts if x.inputs and x.cost < 3]
        self.tests += dict.fromkeys([*held_shifts, *cheap, *compared])
        if self._depth == 2 and len(letters) <= _FEW_LETTERS:
            self.tests += self._unprobed(letters)
        self._bodies += [
            *held_shifts,
            *self._best(self._new(compared), ("head", "mlp"), self._keep),
        ]

    def _unprobed(self, letters: list[Feature]) -> Iterator[Feature]:
        """Letters counted after a given letter, or at given places, whatever the probes say."""
        for gate, window in product(self._gates, ((0, None), (1, None))):
            counts = [self._count(_both(x, gate), window) for x in letters]
            for count in counts:
                count.own_cost += _NOT_HELD_COST
                yield from _thresholds(count, 2)
            for (a, b), op in product(combinations(counts, 2), (">", ">=")):
                yield _compared(a, op, 1, b, 0.3)

    def _best(
        self, features: list[Feature], kinds: tuple[str, ...], keep: int, least: float = 0.3
    ) -> list[Feature]:
        """Those that probes read best. The others become dearer."""
        fits = self._seen.held([x.data for x in features], kinds)
        for feature, fit in zip(features, fits, strict=True):
            feature.own_cost += _NOT_HELD_COST * min(np.sqrt(max(1 - fit, 0) / (1 - _HELD)), 1)
        # Below this error, probes of an exact model differ only by rounding.
        rank = [
            (round(np.log10(max(1 - fit, 3e-4)), 1), x.cost)
            for x, fit in zip(features, fits, strict=True)
        ]
        order = sorted(range(len(features)), key=rank.__getitem__)
        return [features[k] for k in order[:keep] if fits[k] >= least]

    def _new(self, features: Iterable[Feature]) -> list[Feature]:
        """The cheapest with each set of values, unless it is constant or has been seen."""
        found = []
        for feature in sorted(features, key=lambda x: x.cost):
            key = feature.data.tobytes()
            if key not in self._known and (feature.data != feature.data[0]).any():
                self._known.add(key)
                found.append(feature)
        return found

    def _periodic(self, modulus: int, remainder: int) -> Feature:
        hint = "EVEN" if modulus == 2 else f"MOD{modulus}_{remainder}"
        values = self._batch.position % modulus == remainder
        return Feature(s.Periodic(modulus, remainder), (), hint, 0.5 + modulus / 20, values=values)

    def _count(self, body: Feature, window: Window) -> Feature:
        batch, (near, far) = self._batch, window
        so_far = np.concatenate([[0], np.cumsum(body.data & (batch.position > 0), dtype=np.int32)])
        cells, start = np.arange(len(batch.place)), batch.starts[batch.sequence]
        low = start if far is None else np.maximum(cells - far, start)
        values = (so_far[np.maximum(cells - near + 1, low)] - so_far[low]).astype(np.int16)
        count = s.Count(body.ref(), near, far)
        if near == far:
            hint = f"{families.back_name(near)}_{body.label}"
            test = s.Compare(">=", count, s.Number(1))
            return Feature(test, (body,), hint, 1 + near / 20, values=values > 0)
        hint = f"{'C' if far is None else f'LAST{far + 1}'}_{body.label}"
        cost = 1 + near / 2 + (0 if far is None else 0.3)
        return Feature(count, (body,), hint, cost, is_boolean=False, values=values)

    def _mixtures(self, numbers: list[Feature]) -> Iterator[Feature]:
        def made(
            hint: str, expr: s.Expr, values: np.ndarray, cost: float, *inputs: Feature
        ) -> Feature:
            return Feature(expr, inputs, hint, cost, is_boolean=False, values=values)

        for a, b in combinations(numbers, 2):
            for op, hint, function in (
                ("+", "SUM", np.add),
                ("max", "MOST", np.maximum),
                ("min", "LEAST", np.minimum),
            ):
                yield made(
                    hint, s.Arithmetic(op, a.ref(), b.ref()), function(a.data, b.data), 0.5, a, b
                )
            yield _difference(a, b)
        for a, b in permutations(numbers, 2):
            for k in (2, 3):
                expr: s.Expr = s.Arithmetic("-", s.Scale(a.ref(), k), b.ref())
                yield made("LEAD", expr, k * a.data - b.data, 0.5 + k / 10, a, b)
            for test in self._tokens[:6] + self._bodies[:3]:
                expr, values = (
                    s.Conditional(test.ref(), a.ref(), b.ref()),
                    np.where(test.data, a.data, b.data),
                )
                yield made("CHOSEN", expr, values, 0.8, test, a, b)

    def _comparisons(self, numbers: list[Feature]) -> Iterator[Feature]:
        def fresh(*features: Feature) -> bool:
            known = features in self._compared
            self._compared.add(features)
            return not known

        for number in filter(fresh, numbers):
            yield from _thresholds(number, _MOST_THRESHOLDS)
        for a, b in (x for x in combinations(numbers, 2) if fresh(*x)):
            for op in (">", ">=", "=="):
                yield _compared(a, op, 1, b, 0.3)
            if _is_total(a) and _is_total(b):
                yield from _thresholds(_difference(a, b), _MOST_THRESHOLDS // 3)
                for (x, y), op in product(((a, b), (b, a)), (">", ">=")):
                    yield _compared(x, op, 2, y, 0.8)


def _compared(a: Feature, op: str, factor: int, b: Feature, cost: float) -> Feature:
    expr = s.Compare(op, a.ref(), b.ref() if factor == 1 else s.Scale(b.ref(), factor))
    return Feature(
        expr, (a, b), own_cost=cost, values=OPS[op](a.data, factor * b.data), note="AHEAD"
    )


def _is_total(feature: Feature) -> bool:
    return isinstance(feature.expr, s.Count) and (feature.expr.near, feature.expr.far) == (0, None)


def _difference(a: Feature, b: Feature) -> Feature:
    expr = s.Arithmetic("-", a.ref(), b.ref())
    return Feature(expr, (a, b), "LEAD", 0.4, is_boolean=False, values=a.data - b.data)


def _thresholds(number: Feature, most: int) -> Iterator[Feature]:
    """At the values nearest 0."""
    low, high = int(number.data.min()), int(number.data.max())
    for k in sorted(range(low + 1, high + 1), key=abs)[:most]:
        for op in (">=", "==") if k < high and abs(k) <= 4 else (">=",):
            cost = 0.3 + abs(k) / 100 + 0.2 * (op == "==") + 0.05 * (k < 0)
            test, values = s.Compare(op, number.ref(), s.Number(k)), OPS[op](number.data, k)
            yield Feature(
                test, (number,), own_cost=cost, values=values, note=f"after_{number.label}"
            )


def _negated(x: Feature) -> Feature:
    return Feature(s.negate(x.ref()), (x,), own_cost=0.1, values=~x.data, note=f"not_{x.label}")


def _both(a: Feature, b: Feature) -> Feature:
    expr = s.Logic("and", (a.ref(), b.ref()))
    return Feature(expr, (a, b), own_cost=0.3, values=a.data & b.data, note=f"{a.label}_{b.label}")


def _either(a: Feature, b: Feature) -> Feature:
    return Feature(s.Logic("or", (a.ref(), b.ref())), (a, b), own_cost=0.5, values=a.data | b.data)
