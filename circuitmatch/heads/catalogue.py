"""The operations that a head is tried as. Its own attention and outputs propose most of them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.crasp.sample import Sample
from circuitmatch.heads.cargoes import AbsolutePosition, Cargo, Holding, Remainder, Token, WithToken
from circuitmatch.heads.distances import Profile
from circuitmatch.heads.operation import Operation
from circuitmatch.heads.pairs import SMALL_ALPHABET, Pairs, Weights, earlier, separator
from circuitmatch.heads.readings import (
    PREFIX,
    TRUE,
    FromSeparator,
    InStep,
    Latest,
    Matching,
    Passing,
    Window,
    at_key,
    held_at,
)
from circuitmatch.heads.weighings import (
    ByDistance,
    ByPeriod,
    ByPosition,
    Tokens,
    Weighing,
)

# Attention that selects by token can hide these small ones, so they are always tried.
_OFFSETS = range(9)
_WINDOWS = (1, 2, 3, 4, 6, 8)
_PERIODS = (2, 3, 4, 5, 6)
_BACK = (0, 1, 2)
_MOST_TOKENS = 3
_MOST_WINDOWS = 3


def attention_patterns(
    pairs: Pairs, attention: Weights, bodies: Iterable[s.Expr], reach: int | None
) -> Iterator[Operation]:
    """Yield what a head may read and how it may weigh that. None has a cargo yet.

    `reach` is the farthest that the head's own mask lets it see.
    """
    profile = Profile.of(pairs, attention)
    seen = [x for x in profile.windows()[:_MOST_WINDOWS] if x.far is not None]
    offsets = [Window(k, k) for k in _OFFSETS] + [x for x in seen if x.is_offset]
    windows = [Window(near, far) for near in (0, 1) for far in _WINDOWS if far > near]
    windows += [x for x in seen if not x.is_offset]
    is_windowed = reach is not None and reach < int(pairs.distance.max())
    if is_windowed:
        windows.append(Window(0, reach))
    steps = [InStep(m, shift) for m in _PERIODS for shift in range(m)] + profile.steps()
    yield from map(Operation, dict.fromkeys([PREFIX, Window(1), *offsets]))
    yield from (Operation(x, ByDistance(first_too=is_windowed)) for x in dict.fromkeys(windows))
    yield from map(Operation, dict.fromkeys(steps))
    for modulus, is_placebo in _with_placebo(x.modulus for x in steps):
        yield Operation(PREFIX, ByPeriod(modulus, is_placebo))
    yield Operation(Matching(0))
    matches: list[Matching | Passing] = [Matching(0, near=1), *map(Matching, _BACK[1:])]
    for reading in [*matches, *_tests(pairs, attention, bodies)]:
        yield Operation(reading)
        yield Operation(Latest(reading))
    if (separator(pairs.sample) >= 0).any():
        yield from (Operation(FromSeparator(x, by)) for x in (True, False) for by in (-1, 0, 1))
    if not is_windowed:
        yield Operation(PREFIX, ByDistance(first_too=True))
    yield Operation(PREFIX, ByPosition())


def plainer(operation: Operation) -> Iterator[Operation]:
    """Yield an operation with fewer kinds of weight than it was fitted with, the fewest first."""
    reading, weighing = operation.reading, operation.weighing
    if reading is None:
        return
    if isinstance(weighing, ByDistance) and not operation.is_table:
        yield from plainer(even := replace(operation, weighing=Weighing()))
        yield even
    kinds: list[Tokens] = ["none", "key"]
    if isinstance(reading, Window) and not reading.is_offset:
        kinds.append("match")
    for tokens in kinds:
        yield replace(operation, weighing=replace(weighing, tokens=tokens))


def cargoes(
    sample: Sample, layer: int, periods: Iterable[int], bodies: Iterable[s.Expr]
) -> Iterator[Cargo]:
    """Yield what a head may carry. One in the first layer sees only tokens and positions, and for
    a later one the `bodies` are leads."""
    is_small = sample.batch.vocab.sigma.sum() <= SMALL_ALPHABET
    yield Token()
    if is_small:
        yield from map(WithToken, positional(periods))
    if not layer:
        return
    for back in _BACK[1:]:
        yield Token(back)
        if is_small:
            yield WithToken(Token(back, index="b"))
    for body in bodies:
        yield Holding(body)
        if is_small:
            yield WithToken(Holding(body))


def positional(periods: Iterable[int]) -> Iterator[Remainder | AbsolutePosition]:
    """Yield what a head may give of a position. `periods` are those that it was seen to have."""
    yield from (Remainder(*x) for x in _with_placebo(periods))
    yield AbsolutePosition()


def _with_placebo(periods: Iterable[int]) -> list[tuple[int, bool]]:
    """Return the moduli to try, and a placebo with more classes than any. Any classes of positions
    fit some noise, so a real period must fit better than the placebo does."""
    moduli = sorted({*_PERIODS, *periods})
    return [*((x, False) for x in moduli), (moduli[-1] + 1, True)]


def bodies(sample: Sample, known: Collection[str]) -> list[s.Expr]:
    """Return what the program counts, and its Boolean steps, where they are not families and need
    only the token and the `known` steps."""
    program = sample.program
    found = [x.body for y in program.expressions for x in y.walk() if isinstance(x, s.Count)]
    found += [s.Ref(x.name) for x in program.steps if x.is_boolean and not x.indices]
    given = {*known, *(x.name for x in program.steps if structure.restates_token(program, x.name))}
    usable = (x for x in dict.fromkeys(found) if x.steps and x.steps <= given and not x.free)
    return [_unnamed(x, sample) for x in usable]


def _unnamed(expr: s.Expr, sample: Sample) -> s.Expr:
    """Write out the counts that were lifted from a line, whose names no program can use."""
    if isinstance(expr, s.Ref) and "." in expr.name and not expr.member:
        expr = sample.program.step(expr.name).expr
    return with_children(expr, [_unnamed(x, sample) for x in expr.children])


def _tests(pairs: Pairs, attention: Weights, bodies: Iterable[s.Expr]) -> Iterator[Passing]:
    """Yield tests of a key: the tokens and remainders that draw the most attention, and steps."""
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
            yield Passing(held_at(back, test), words)
    yield Passing(s.Compare("==", s.Count(TRUE), s.Number(1)), "the first position")
    seen_periods = (x.modulus for x in Profile.of(pairs, attention, from_start=True).steps())
    positions = pairs.sample.batch.position[pairs.key]
    for modulus in dict.fromkeys([*_PERIODS, *seen_periods]):
        remainder = int(np.bincount(positions % modulus, read).argmax())
        yield Passing(
            s.Periodic(modulus, remainder), f"positions with j % {modulus} == {remainder}"
        )
    for body in bodies:
        yield Passing(body, f"positions where {at_key(body)}")
