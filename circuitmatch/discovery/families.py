"""Candidate steps with a member for each token: recent tokens, counts, and look-ups over them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Bool

from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.discovery.features import Feature, steps_of, word
from circuitmatch.discovery.observed import Clock, Observed
from circuitmatch.vocab import is_special

A, B, S, T = (s.Symbol(name, is_index=True) for name in "xyst")
ANSWER = s.Index(A.name, in_sigma=True)

_ONE = s.Number(1)
_SMALL_ALPHABET = 8


def back_name(distance: int) -> str:
    return "PRED" if distance == 1 else f"BACK{distance}"


def values_of(feature: Feature, seen: Observed) -> np.ndarray:
    """Of a feature with no free index, at every cell."""
    trace = Trace([x.step() for x in steps_of([feature])], seen.batch)
    return trace.value(feature.ref(), Points.at(np.arange(len(seen.batch.symbols))))


def table(feature: Feature, seen: Observed) -> Bool[np.ndarray, "n symbol"]:
    """Of a Boolean in the index `x`, at the scored cells."""
    trace = Trace([x.step() for x in steps_of([feature])], seen.batch)
    found = trace.solve(feature.ref(A), Points.at(seen.cells), {A.name: trace.domain(ANSWER)})
    marks = np.zeros((len(seen.cells), len(seen.batch.vocab)), bool)
    marks[found.origin, found.bound[A.name]] = True
    return marks


class _Tokens:
    """The token at each of a few distances, as a family."""

    def __init__(self, distances: list[int]) -> None:
        self.at = {k: self._family(k) for k in distances if k}

    def is_(self, distance: int, symbol: s.Symbol) -> s.Expr:
        return self.at[distance].ref(symbol) if distance else s.IsToken(symbol)

    def inputs(self, *distances: int) -> tuple[Feature, ...]:
        return tuple(self.at[k] for k in dict.fromkeys(distances) if k)

    @staticmethod
    def _family(distance: int) -> Feature:
        expr = s.Compare(">=", s.Count(s.IsToken(A), distance, distance), _ONE)
        return Feature(expr, (), back_name(distance), 1 + distance / 20, (s.Index(A.name),))


def contractions(seen: Observed, tokens: list[Feature]) -> Iterator[Feature]:
    """Plain steps that read a family at the current token."""
    recent = _Tokens([1, 2, 3, *seen.offsets])

    def current(family: Feature, hint: str) -> Feature:
        index = s.Index(S.name, in_sigma=True)
        expr = s.Quantifier(s.Logic("and", (s.IsToken(S), family.ref(S))), "any", index)
        if not family.is_boolean:
            expr = s.Quantifier(
                s.Conditional(s.IsToken(S), family.ref(S), s.Number(0)), "sum", index
            )
        made = Feature(expr, (family,), hint, 0.5, is_boolean=family.is_boolean)
        values = values_of(made, seen)
        made.values = values if family.is_boolean else values.astype(np.int16)
        return made

    for distance, family in recent.at.items():
        yield current(family, f"SAME_AS_{family.hint}")
        for token in tokens if len(tokens) <= _SMALL_ALPHABET else []:
            body = s.Logic("and", (token.ref(), recent.is_(distance, A)))
            pairs = _counted(f"THEN_{token.label}", s.Count(body), (family, token))
            number = current(pairs, f"OWN_{pairs.hint}")
            test = s.Compare(">=", pairs.ref(S), _ONE)
            expr = s.Quantifier(s.Logic("and", (s.IsToken(S), test)), "any", s.Index(S.name, True))
            yield Feature(expr, (pairs,), f"WAS_{pairs.hint}", 0.6, values=number.data > 0)
    yield current(_counted("C", s.Count(s.IsToken(A)), ()), "OWN_COUNT")


def answer_tests(seen: Observed, clock: Clock) -> Iterator[Feature]:
    """Booleans in `x`, of which a formula may say whether `x` is the answer. Simplest first."""
    distances = [0, 1, 2, 3, *seen.offsets]
    recent = _Tokens(distances)
    yield Feature(s.IsToken(A), own_cost=0.2)
    yield from recent.at.values()
    present = []
    for near in (0, 1):
        total = _counted("C", s.Count(s.IsToken(A), near), (), 1 + near / 5)
        tests = [
            _test(f"SEEN{k}".rstrip("1"), s.Compare(">=", total.ref(A), s.Number(k)), total)
            for k in (1, 2)
        ]
        present.append(tests[0])
        yield from tests
        for op, hint in ((">=", "TOP"), ("<=", "BOTTOM")):
            beats = s.Compare(op, total.ref(A), total.ref(B))
            yield _test(hint, s.Quantifier(beats, "all", s.Index(B.name, True)), total)
    for near, mine, theirs, answer in product((0, 1), *[distances[:3]] * 3):
        if theirs != answer and 0 in (theirs, answer) and clock.left:
            yield _look_up(recent, near, [(mine, theirs)], answer)
    yield _look_up(recent, 0, [(0, 1), (1, 2)], 0)
    start = s.Compare("==", s.Count(s.Truth(True), 1, 1), s.Number(0))
    first = _counted("FIRST", s.Count(s.Logic("and", (s.IsToken(A), start))), (), 2)
    yield _test("IS_FIRST", s.Compare(">=", first.ref(A), _ONE), first)
    yield from _ordered(seen, present[0], clock)


def uses_of(answer: Feature, seen: Observed) -> Iterator[Feature]:
    """Plain tests of a family that gives the answer, from which to say when there is none."""
    tests = [Feature(s.Quantifier(answer.ref(A), "any", ANSWER), (answer,))]
    if not answer.indices[0].in_sigma:
        special = filter(is_special, seen.batch.vocab.tokens)
        tests += [
            Feature(answer.ref(s.Symbol(token)), (answer,), note=word(token)) for token in special
        ]
    for test in tests:
        yield replace(test, own_cost=0.2 + 0.1 * (test is tests[0]), values=values_of(test, seen))


def _counted(hint: str, count: s.Count, inputs: tuple[Feature, ...], cost: float = 1) -> Feature:
    return Feature(count, inputs, hint, cost, (s.Index(A.name),), is_boolean=False)


def _test(hint: str, expr: s.Expr, *inputs: Feature) -> Feature:
    return Feature(expr, inputs, hint, 0.4, (s.Index(A.name),))


def _look_up(recent: _Tokens, near: int, keys: list[tuple[int, int]], answer: int) -> Feature:
    """Find earlier positions whose token `theirs` back is ours `mine` back; read `answer` back."""
    names = [S, T][: len(keys)]
    matched = [recent.is_(theirs, x) for (_, theirs), x in zip(keys, names, strict=True)]
    count = s.Count(s.Logic("and", (recent.is_(answer, A), *matched)), near)
    indices = tuple(s.Index(x.name) for x in (*names, A))
    inputs = recent.inputs(answer, *(theirs for _, theirs in keys))
    pairs = Feature(count, inputs, "PAIRS", len(keys) + near / 5, indices, is_boolean=False)
    own = [recent.is_(mine, x) for (mine, _), x in zip(keys, names, strict=True)]
    expr: s.Expr = s.Logic("and", (*own, s.Compare(">=", pairs.ref(*names, A), _ONE)))
    for x in reversed(names):
        expr = s.Quantifier(expr, "any", s.Index(x.name))
    return _test("MATCH", expr, pairs, *recent.inputs(*(mine for mine, _ in keys)))


def _ordered(seen: Observed, present: Feature, clock: Clock) -> Iterator[Feature]:
    """Tokens above or below the current one, and the nearest of them that has occurred."""
    letter = s.Index(S.name, in_sigma=True)
    for op, back, hint in ((">", "<", "ABOVE"), ("<", ">", "BELOW")):
        # At a token outside Sigma, every symbol is on both sides.
        beyond = s.Quantifier(
            s.Logic("or", (s.Not(s.IsToken(S)), s.Order(op, A, S))), "all", letter
        )
        side = _test(hint, s.Logic("and", (present.ref(A), beyond)), present)
        for family in (side, present) if clock.left else ():
            nearer = s.Logic("and", (family.ref(B), s.Order(back, B, A)))
            alone = s.Not(s.Quantifier(nearer, "any", s.Index(B.name, in_sigma=True)))
            name = "NEAREST" if family is side else "LEAST" if op == ">" else "GREATEST"
            yield _test(name, s.Logic("and", (family.ref(A), alone)), family)
