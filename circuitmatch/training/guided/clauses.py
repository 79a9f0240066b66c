"""Splitting a test that one MLP cannot learn into clauses that it can.

With one hidden layer, "the token is b, and DEPTH is not 0" takes units whose slopes cancel exactly,
over hundreds of values of DEPTH. A conjunction of inequalities takes one unit for each, and none
cancel. So where it only matters whether such a test has ever held, each clause gets a head.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from circuitmatch.crasp import Program, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.data.vocab import BOS
from circuitmatch.training.guided.lifting import is_tested_for_any

Clause = tuple[s.Expr, ...]
"""Tests that must all hold."""

_MOST_CLAUSES = 8
_MOST_TRIED = 256


class _TooManyError(Exception):
    pass


def with_clauses(program: Program) -> Program:
    """Return the same answers, with a count for each clause of such a test.

    Every count of the program must be a step of its own.
    """
    for name in [x.name for x in program.steps]:
        step = program.step(name)
        count = step.expr
        if not isinstance(count, s.Count) or (count.near, count.far) != (0, None) or step.indices:
            continue
        if is_tested_for_any(name, program.expressions):
            body = _normal(program, count.body, is_negated=False)
            if _is_hard(body) and (clauses := _clauses(program, body)):
                program = _split(program, name, clauses)
    return program


def _normal(program: Program, expr: s.Expr, is_negated: bool) -> s.Expr:
    """Write out the Boolean steps that count nothing, and move each `not` in to a single test."""
    match expr:
        case s.Not(body):
            return _normal(program, body, not is_negated)
        case s.Logic(op, operands):
            op = {"and": "or", "or": "and"}[op] if is_negated else op
            return s.Logic(op, tuple(_normal(program, x, is_negated) for x in operands))
        case s.Ref(name, ()) if not structure.gathers(program.step(name)):
            return _normal(program, program.step(name).expr, is_negated)
        case s.Compare(op) if is_negated:
            return replace(expr, op=s.OPPOSITE[op])
    return s.Not(expr) if is_negated else expr


def _is_hard(body: s.Expr) -> bool:
    """Return whether a `!=` lies inside an `and`."""
    inner = (y for x in body.walk() if isinstance(x, s.Logic) and x.op == "and" for y in x.walk())
    return any(isinstance(x, s.Compare) and x.op == "!=" for x in inner)


def _clauses(program: Program, body: s.Expr) -> list[s.Expr]:
    """Return conjunctions of which one holds wherever the body does; or none, if there are many."""
    assert program.vocab
    tokens = [x for x in program.vocab.tokens if x != BOS]
    if len(tokens) > _MOST_TRIED:
        return []
    holding: dict[Clause, list[str]] = {}
    try:
        for token in tokens:
            for clause in _expanded(body, token):
                holding.setdefault(clause, []).append(token)
    except _TooManyError:
        return []
    if len(holding) > _MOST_CLAUSES:
        return []
    found = []
    for clause, own in holding.items():
        is_own = _joined("or", [s.IsToken(s.Symbol(x)) for x in own])
        found.append(_joined("and", [*clause] if clause and own == tokens else [is_own, *clause]))
    return found


def _expanded(expr: s.Expr, token: str) -> list[Clause]:
    """Return the clauses of an expression at this token, without those that another implies."""
    match expr:
        case s.IsToken(symbol):
            return [()] if symbol.name == token else []
        case s.Not(s.IsToken(symbol)):
            return [] if symbol.name == token else [()]
        case s.Compare("!="):
            return [(replace(expr, op="<"),), (replace(expr, op=">"),)]
        case s.Logic("or", operands):
            options = [clause for x in operands for clause in _expanded(x, token)]
        case s.Logic("and", operands):
            each = [_expanded(x, token) for x in operands]
            if math.prod(map(len, each)) > _MOST_TRIED:
                raise _TooManyError
            options = [tuple(dict.fromkeys(sum(x, ()))) for x in product(*each)]
        case _:
            return [(expr,)]
    possible = [x for x in dict.fromkeys(options) if _can_hold(x)]
    return [x for x in possible if not any({*y} < {*x} for y in possible)]


def _can_hold(clause: Clause) -> bool:
    """Return whether its comparisons with numbers leave each count some value."""
    ranges: dict[s.Expr, tuple[float, float]] = {}
    for test in clause:
        if isinstance(test, s.Compare) and isinstance(test.right, s.Number):
            k, (low, high) = test.right.value, ranges.get(test.left, (-math.inf, math.inf))
            low = max(low, {">": k + 1, ">=": k, "==": k}.get(test.op, low))
            high = min(high, {"<": k - 1, "<=": k, "==": k}.get(test.op, high))
            ranges[test.left] = low, high
    return all(low <= high for low, high in ranges.values())


def _split(program: Program, name: str, clauses: list[s.Expr]) -> Program:
    """Count each clause, and ask of them all what was asked of the one count."""
    body = program.step(name).expr.children[0]
    owner = body.name if isinstance(body, s.Ref) else name
    tests = [s.Step(f"{owner}.of{name}{k}", (), x, True) for k, x in enumerate(clauses)]
    counts = [
        s.Step(f"{name}.clause{k}", (), s.Count(s.Ref(x.name)), False) for k, x in enumerate(tests)
    ]

    def asked(expr: s.Expr) -> s.Expr:
        if isinstance(expr, s.Compare) and expr.left == s.Ref(name):
            each = [replace(expr, left=s.Ref(x.name)) for x in counts]
            return _joined("and" if expr.op in ("==", "<", "<=") else "or", each)
        return with_children(expr, [*map(asked, expr.children)])

    def steps() -> Iterator[s.Step]:
        for step in program.steps:
            if step.name == name:
                yield from (*tests, *counts)
            yield replace(step, expr=asked(step.expr))

    outputs = tuple(replace(x, expr=asked(x.expr)) for x in program.outputs)
    return replace(program, steps=tuple(steps()), outputs=outputs)


def _joined(op: str, operands: Sequence[s.Expr]) -> s.Expr:
    return operands[0] if len(operands) == 1 else s.Logic(op, tuple(operands))
