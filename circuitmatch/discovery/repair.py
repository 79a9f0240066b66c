"""Mending a user's program by edits to one node at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import by_one, neighbours, shortened
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.features import Feature
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.tuning import EDIT_GAIN
from circuitmatch.discovery.writing import renamed

_BEAM = 4
_MOST_EDITS = 8
_MOST_TOKENS = 12


def repair(program: Program, seen: Observed, budget: Budget) -> Program:
    """Return the best program that a beam search over edits finds."""
    tokens = seen.batch.vocab.tokens
    edit = partial(_edits, tokens[:_MOST_TOKENS] + tokens[_MOST_TOKENS:][-4:])
    shares = {program: seen.fit(program, budget).share}
    best, beam = (shares[program], program), [program]
    for edits in range(1, _MOST_EDITS + 1):
        if shares[best[1]] == 1:
            break
        found = []
        for variant in (x.program for old in beam if budget.left for x in neighbours(old, edit)):
            if not budget.left:
                break
            if variant not in shares:
                shares[variant] = seen.fit(variant, budget).share
                found.append(variant)
        beam = sorted(found, key=lambda x: -shares[x])[:_BEAM]
        if beam and shares[beam[0]] - edits * EDIT_GAIN > best[0]:
            best = shares[beam[0]] - edits * EDIT_GAIN, beam[0]
        elif edits > 2:
            break
    return best[1]


def as_features(program: Program, seen: Observed) -> list[Feature]:
    """Return the program's plain steps, for a search to build on at no cost."""
    made: dict[str, Feature] = {}
    trace = program.run(seen.batch)
    for step in program.steps:
        expr = renamed(step.expr, {name: x.name for name, x in made.items()})
        inputs = tuple(made[name] for name in sorted(step.expr.steps))
        values = np.zeros(0, int) if step.indices else trace[step.name]
        values = values.astype(bool if step.is_boolean else np.int32)
        made[step.name] = Feature(expr, inputs, values, 0.1, step.name, indices=step.indices)
    return [x for x in made.values() if not x.indices]


def _edits(tokens: tuple[str, ...], expr: s.Expr) -> Iterator[s.Expr]:
    yield from by_one(expr)
    yield from shortened(expr)
    match expr:
        case s.IsToken(symbol) if not symbol.is_index:
            yield from (s.IsToken(s.Symbol(token)) for token in tokens if token != symbol.name)
        case s.Not(body):
            yield body
        case s.Logic(op, operands):
            yield replace(expr, op="or" if op == "and" else "and")
            for k in range(len(operands)):
                yield s.Logic(op, (*operands[:k], s.negate(operands[k]), *operands[k + 1 :]))
        case s.Compare(op) | s.Order(op):
            yield from (replace(expr, op=x) for x in ("<", "<=", ">", ">=", "==", "!=") if x != op)
        case s.Arithmetic(op):
            yield replace(expr, op={"+": "-", "-": "+", "min": "max", "max": "min"}[op])
        case s.Count(body, near, far):
            yield replace(expr, body=s.negate(body))
            yield s.Count(body, 1, 1) if far is None else s.Count(body, min(near, 1))
