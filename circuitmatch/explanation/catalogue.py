"""The operations that a head is tried as: the positions that it reads, and what it carries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.printer import format_expr
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.distances import Profile, Window
from circuitmatch.explanation.pairs import (
    SMALL_ALPHABET,
    Mask,
    Pairs,
    Weights,
    earlier,
    separator,
    values,
)
from circuitmatch.explanation.patterns import Factor, Selector

Labels = Callable[[Sample], Int[np.ndarray, "cell"]]

_OFFSETS = range(9)
_WINDOWS = (1, 2, 3, 4, 6, 8)
_PERIODS = (2, 3, 4, 5, 6)
PLACEBO = 7
"""Any remainder of the position fits some noise. A real period must fit better than this one."""
_BACK = (0, 1, 2)
_MOST_TOKENS = 3
_MOST_WINDOWS = 3
_A, _B, _S = (s.Symbol(x, is_index=True) for x in "abs")
_TRUE = s.Truth(True)


@dataclass(frozen=True, eq=False)
class Reading:
    """The positions that a head reads. `cost` orders readings from the simplest."""

    words: str
    selector: Selector
    cost: float
    written: Callable[[s.Expr], str]
    """The operation, given what it carries."""
    factors: tuple[Factor, ...] = ("token",)
    in_crasp: bool = True
    absolute: bool = False
    is_table: bool = False
    """It can imitate most others, and is tried only when they fail."""
    period: int = 0
    window: Window | None = None
    """Its range, if it is one count over that."""
    in_step: tuple[int, int] | None = None
    """The modulus and the remainder of `i - j`, if it reads by those."""
    match: int | None = None
    """How far behind a key the query's token stands, if it reads by that."""


@dataclass(frozen=True, eq=False)
class Cargo:
    """What a head takes from a position, or has at its own. Each label has a vector."""

    words: str
    expr: s.Expr
    labels: Labels
    cost: float
    absolute: bool = False
    remark: str = ""
    period: int = 0


_POSITION = Cargo(
    "the absolute position",
    _TRUE,
    lambda x: x.batch.position,
    11,
    absolute=True,
    remark=", and the absolute position j",
)


def readings(pairs: Pairs, attention: Weights) -> Iterator[Reading]:
    """The head's `attention` proposes tokens, and offsets, windows and periods of any size. The
    small ones are always tried, since attention that selects by token can hide them."""
    profile = Profile.of(pairs, attention)
    seen = [(x, y) for x, y in profile.windows()[:_MOST_WINDOWS] if y is not None]
    small = [(x, y) for x in (0, 1) for y in _WINDOWS if y > x]
    modulus, shifts = profile.period() or (_PERIODS[0], [])
    yield _range(0, None, "the whole prefix", 2)
    yield _range(1, None, "the whole prefix but the current position", 2.5)
    offsets = dict.fromkeys([*_OFFSETS, *(x for x, y in seen if x == y)])
    yield from (_range(k, k, f"j = i - {k}" if k else "j = i", 1) for k in offsets)
    for near, far in dict.fromkeys([*small, *((x, y) for x, y in seen if x < y)]):
        # Its weights let a window imitate any inside it, so the narrower must always come first.
        cost = 3 + 4 * (far - near) / (far - near + 4)
        window = _range(near, far, f"a window, {near} to {far} positions back", cost)
        yield replace(window, factors=("token", "distance"))
    yield from (_period(m, shift) for m in _PERIODS for shift in range(m))
    yield from (_period(modulus, shift) for shift in shifts if modulus not in _PERIODS)
    yield from map(_weighted_by_period, (*_PERIODS, PLACEBO))
    yield _match(0, 0)
    for back in _BACK:
        yield (match := _match(back, int(back == 0)))
        yield _latest(match, f"{_named(format_expr(_at(back, s.IsToken(_S)), 'j'))}, s = token i")
    for words, test in _tests(pairs, attention):
        selector = partial(_passing, test)
        own = Reading(words, selector, 2.5, partial(_counted, test, 0, None), window=(0, None))
        yield own
        yield _latest(own, _named(format_expr(test, "j")))
    if (separator(pairs.sample) >= 0).any():
        yield from (_from_separator(sign, by) for sign in (1, -1) for by in (-1, 0, 1))
    every = replace(_range(0, None, "", 8), in_crasp=False, is_table=True, window=None)
    yield replace(
        every,
        words="the whole prefix, with a weight for each distance",
        written=lambda x: f"{format_expr(x, 'j')}, weighted by i - j over all j <= i",
        factors=("token", "distance"),
    )
    yield replace(
        every,
        words="positions that a table over i and j gives",
        cost=12,
        written=lambda x: f"{format_expr(x, 'j')}, weighted by the absolute positions i and j",
        factors=("token", "position"),
        absolute=True,
    )


def cargoes(sample: Sample, layer: int) -> Iterator[Cargo]:
    """A first-layer head sees only tokens and positions. The program's steps are hints."""
    token = Cargo("the token", s.IsToken(_A), partial(earlier, back=0), 0)
    yield token
    if is_small := sample.batch.vocab.sigma.sum() <= SMALL_ALPHABET:
        yield from (_both(token, _remainder(m), 2) for m in (*_PERIODS, PLACEBO))
        yield _both(token, _POSITION, 10)
    if not layer:
        return
    for back in _BACK[1:]:
        words = "the previous token" if back == 1 else f"the token {back} back"
        own = Cargo(words, _at(back, s.IsToken(_A)), partial(earlier, back=back), 0.5)
        yield own
        if is_small:
            yield _both(token, replace(own, expr=_at(back, s.IsToken(_B))), 1.5)
    for body in _bodies(sample):
        own = Cargo(_named(format_expr(body, "j")), body, partial(values, expr=body), 1)
        yield from (own, _both(token, own, 1.75))[: 1 + is_small]


def positional() -> Iterator[Cargo]:
    """What a head's output may be, beside the current token, without reading other tokens."""
    yield from map(_remainder, (*_PERIODS, PLACEBO))
    yield _POSITION


def _bodies(sample: Sample) -> list[s.Expr]:
    """What the program counts, and its Boolean steps, where they are not families."""
    program = sample.program
    found = [x.body for y in program.expressions for x in y.walk() if isinstance(x, s.Count)]
    found += [s.Ref(x.name) for x in program.steps if x.is_boolean and not x.indices]
    return [_unnamed(x, sample) for x in dict.fromkeys(found) if x.steps and not x.free]


def _unnamed(expr: s.Expr, sample: Sample) -> s.Expr:
    """Counts that were lifted out of a line have names that no program can use."""
    if isinstance(expr, s.Ref) and "." in expr.name and not expr.member:
        expr = sample.program.step(expr.name).expr
    return with_children(expr, [_unnamed(x, sample) for x in expr.children])


def _tests(pairs: Pairs, attention: Weights) -> Iterator[tuple[str, s.Expr]]:
    """Conditions on a key: the tokens and remainders that draw the most attention, and steps."""
    vocab, read = pairs.sample.batch.vocab, attention * ~pairs.is_sink
    for back in _BACK[:2]:
        keys = earlier(pairs.sample, back)[pairs.key]
        drawn, seen = (np.bincount(keys, x, len(vocab) + 1)[:-1] for x in (read, None))
        orders = (np.argsort(-x)[:_MOST_TOKENS] for x in (drawn, drawn / seen.clip(1)))
        sets = (x[:size] for x in orders for size in range(1, len(x) + 1) if drawn[x[size - 1]])
        for symbols in dict.fromkeys(tuple(sorted(x)) for x in sets):
            tokens = [vocab.tokens[k] for k in symbols]
            tests = tuple(s.IsToken(s.Symbol(x)) for x in tokens)
            test = s.Logic("or", tests) if len(tests) > 1 else tests[0]
            words = f"positions {'just after' if back else 'of'} {' or '.join(tokens)}"
            yield words, _at(back, test)
    yield "the first position", s.Compare("==", s.Count(_TRUE), s.Number(1))
    period = Profile.of(pairs, attention, from_start=True).period() or ()
    for m in dict.fromkeys([*_PERIODS, *period[:1]]):
        r = int(np.bincount(pairs.sample.batch.position[pairs.key] % m, read).argmax())
        yield f"positions with j % {m} == {r}", s.Periodic(m, r)
    for body in _bodies(pairs.sample):
        yield f"positions where {_named(format_expr(body, 'j'))}", body


def _at(back: int, test: s.Expr) -> s.Expr:
    return s.Compare(">=", s.Count(test, back, back), s.Number(1)) if back else test


def _named(text: str) -> str:
    return f"({text})" if " " in text else text


def _and(*parts: s.Expr) -> s.Expr:
    lists = (x.operands if isinstance(x, s.Logic) and x.op == "and" else [x] for x in parts)
    flat = (x for each in lists for x in each)
    kept = tuple(dict.fromkeys(x for x in flat if x != _TRUE))
    return s.Logic("and", kept) if len(kept) > 1 else kept[0] if kept else _TRUE


def _counted(test: s.Expr, near: int, far: int | None, carried: s.Expr) -> str:
    return format_expr(s.Count(_and(test, carried), near, far))


def _passing(test: s.Expr, pairs: Pairs) -> Mask:
    return values(pairs.sample, test).astype(bool)[pairs.key]


def _range(near: int, far: int | None, words: str, cost: float) -> Reading:
    selector = partial(Pairs.within, near=near, far=far)
    return Reading(words, selector, cost, partial(_counted, _TRUE, near, far), window=(near, far))


def _period(modulus: int, shift: int) -> Reading:
    def written(carried: s.Expr) -> str:
        counts = [
            s.Count(_and(s.Periodic(modulus, (r - shift) % modulus), carried))
            for r in range(modulus)
        ]
        expr: s.Expr = counts[-1]
        for r in reversed(range(modulus - 1)):
            expr = s.Conditional(s.Periodic(modulus, r), counts[r], expr)
        return format_expr(expr)

    words = f"positions with (i - j) % {modulus} == {shift}"
    return Reading(
        words, lambda x: x.distance % modulus == shift, 3.5, written, in_step=(modulus, shift)
    )


def _weighted_by_period(modulus: int) -> Reading:
    def written(carried: s.Expr) -> str:
        return _counted(s.Periodic(modulus, 0), 0, None, carried) + _remainder(modulus).remark

    words = f"the whole prefix, with a weight for each value of (i - j) % {modulus}"
    return Reading(
        words,
        lambda x: x.distance >= 0,
        4 + modulus / 10,
        written,
        ("token", modulus),
        period=modulus,
    )


def _match(back: int, near: int) -> Reading:
    def selector(pairs: Pairs) -> Mask:
        same = earlier(pairs.sample, back)[pairs.key] == pairs.sample.batch.symbols[pairs.query]
        return same & (pairs.distance >= near)

    def written(carried: s.Expr) -> str:
        count = s.Count(_and(_at(back, s.IsToken(_S)), carried), near)
        chosen = s.Conditional(s.IsToken(_S), count, s.Number(0))
        return format_expr(s.Quantifier(chosen, "sum", s.Index(_S.name)))

    after = ("earlier " * near + "positions of", "positions just after", f"positions {back} after")
    return Reading(f"{after[min(back, 2)]} the current token", selector, 3, written, match=back)


def _latest(reading: Reading, condition: str) -> Reading:
    def selector(pairs: Pairs) -> Mask:
        mask = reading.selector(pairs) & (pairs.sample.batch.position[pairs.key] > 0)
        last = np.full(len(pairs.cells), -1)
        last[pairs.row[mask]] = pairs.key[mask]
        return pairs.key == last[pairs.row]

    def written(carried: s.Expr) -> str:
        return f"{format_expr(carried, 'j')} at the latest j <= i with {condition}"

    words = f"the latest of the {reading.words}"
    return Reading(words, selector, reading.cost + 3.5, written, in_crasp=False)


def _from_separator(sign: int, by: int) -> Reading:
    """Copying by position, forwards or backwards."""

    def selector(pairs: Pairs) -> Mask:
        place, n = pairs.sample.batch.place, separator(pairs.sample)[pairs.query]
        wanted = place[pairs.query] - n if sign > 0 else 2 * n - place[pairs.query]
        return (n >= 0) & (place[pairs.key] == wanted + by)

    at = f"j = {'i - n' if sign > 0 else '2n - i'}{('', ' + 1', ' - 1')[by]}"
    words = f"{at}, where n is the position of <sep>"
    return Reading(
        words, selector, 7, lambda x: f"{format_expr(x, 'j')} at {words}", ("token",), False, True
    )


def _remainder(modulus: int) -> Cargo:
    return Cargo(
        f"the position modulo {modulus}",
        s.Periodic(modulus, 0),
        lambda x: x.batch.position % modulus,
        modulus / 10,
        remark=" // and each other remainder" * (modulus > 2),
        period=modulus,
    )


def _both(token: Cargo, other: Cargo, cost: float) -> Cargo:
    def labels(sample: Sample) -> Int[np.ndarray, "cell"]:
        return other.labels(sample) * (len(sample.batch.vocab) + 1) + token.labels(sample)

    words = f"{token.words} and {other.words}"
    expr = _and(token.expr, other.expr)
    return replace(other, words=words, expr=expr, labels=labels, cost=cost + other.cost / 10)
