"""Rewriting a program so that each step is the work of one head or one MLP.

A step that is added has a dot in its name, after that of the step which it is a part of.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from circuitmatch.crasp import Program, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import OUTPUT, own_count, with_children
from circuitmatch.data.vocab import BOS

MOST_MEMBERS = 64
"""A family up to this size has a dimension for each member."""


def lifted(program: Program) -> Program:
    """Return the same answers, with each count a step whose body a head can read linearly.

    Every count must be a step of its own already.
    """
    steps: list[s.Step] = []
    tables, has_bos = looked_up(program), BOS in (program.vocab or ())

    def add(owner: str, expr: s.Expr, scope: tuple[s.Index, ...], is_boolean: bool) -> s.Ref:
        name = f"{owner}.part{len(steps)}"
        indices = tuple(x for x in scope if x.name in expr.free)
        steps.append(s.Step(name, indices, expr, is_boolean))
        return s.Ref(name, tuple(s.Symbol(x.name, True) for x in indices))

    def lookups(owner: str, expr: s.Expr, scope: tuple[s.Index, ...]) -> s.Expr:
        """Return a head gives the smallest expression around a table that has at most one index."""
        if is_lookup(expr, tables):
            return add(owner, expr, scope, _is_boolean(program, expr))
        inner = (*scope, expr.index) if isinstance(expr, s.Quantifier) else scope
        return with_children(expr, [lookups(owner, x, inner) for x in expr.children])

    for step in program.steps:
        name, expr, count = step.name, step.expr, own_count(step)
        if name not in tables and not is_lookup(expr, tables):
            expr = lookups(name, expr, step.indices)
            count = own_count(replace(step, expr=expr))
        if count and name not in tables:
            if not is_readable(program, count.body):
                count = replace(count, body=add(name, count.body, step.indices, True))
                expr = with_children(expr, [count, expr.children[1]]) if step.is_boolean else count
            # No head of low rank leaves out the nearest positions and weighs all others evenly.
            if (count.near, count.far) == (1, None):
                # A head would need positions to find the current one, and the MLP has it at hand.
                start = s.IsToken(s.Symbol(BOS))
                is_counted = s.Logic("and", (count.body, s.Not(start))) if has_bos else count.body
                own = s.Conditional(is_counted, s.Number(1), s.Number(0))
                every = add(name, s.Count(count.body), step.indices, False)
                expr = s.Arithmetic("-", every, own)
            elif count.near and count.far is None:
                counts = [s.Count(count.body, 0, far) for far in (None, count.near - 1)]
                parts = (add(name, x, step.indices, False) for x in counts)
                expr = s.Arithmetic("-", *parts)
        steps.append(replace(step, expr=expr))
    outputs = tuple(
        replace(x, expr=lookups(OUTPUT, x.expr, (x.index,) if x.index else ()))
        for x in program.outputs
    )
    return replace(program, steps=tuple(steps), outputs=outputs)


def members(program: Program, step: s.Step) -> int:
    assert program.vocab
    sigma = int(program.vocab.sigma.sum())
    return math.prod(sigma if x.in_sigma else len(program.vocab) for x in step.indices)


def looked_up(program: Program) -> set[str]:
    """Return the tables: steps with several indices and too many members to be stored."""
    return {
        x.name
        for x in program.steps
        if len(x.indices) > 1 and members(program, x) > MOST_MEMBERS
        if not structure.restates_token(program, x.name)
    }


def is_lookup(expr: s.Expr, tables: set[str]) -> bool:
    inner = any(is_lookup(x, tables) for child in expr.children for x in child.walk())
    return len(expr.free) < 2 and not expr.steps.isdisjoint(tables) and not inner


def is_readable(program: Program, expr: s.Expr) -> bool:
    """Return whether a Boolean is a linear function of the embeddings and of the steps before."""
    if isinstance(expr, s.Not):
        return is_readable(program, expr.body)
    return isinstance(expr, s.Ref | s.Periodic) or (
        not expr.has(s.Periodic)
        and all(x in program.ancestors and structure.restates_token(program, x) for x in expr.steps)
    )


def is_linear(program: Program, expr: s.Expr) -> bool:
    """Return whether it is a sum of steps, their negation, or the test of a count of 0 or 1."""
    match expr:
        case s.Ref(name):
            return not structure.restates_token(program, name)
        case s.Compare(op, s.Ref(name), right):
            count = program.step(name).expr
            test = s.Step(name, (), s.Compare(op, count, right), True)
            return own_count(test) is not None
        case s.Not() | s.Scale() | s.Number() | s.Arithmetic("+" | "-"):
            return all(is_linear(program, x) for x in expr.children)
    return False


def limit(name: str, readers: Iterable[s.Expr]) -> int:
    """Return the greatest constant that a count is compared with, or 0 if it has other uses."""
    exprs = [y for x in readers for y in x.walk()]
    constants = [
        other.value
        for x in exprs
        if isinstance(x, s.Compare)
        for own, other in (x.children, x.children[::-1])
        if own == s.Ref(name) and isinstance(other, s.Number)
    ]
    uses = sum(isinstance(x, s.Ref) and x.name == name for x in exprs)
    return max([1, *constants]) if uses == len(constants) else 0


def is_tested_for_any(name: str, readers: Iterable[s.Expr]) -> bool:
    """Return whether a count is read only as being 0 or not."""
    exprs = [y for x in readers for y in x.walk()]
    tests = {(op, s.Number(0)) for op in ("==", "!=", ">", "<=")}
    tests |= {(op, s.Number(1)) for op in (">=", "<")}
    uses = (x for x in exprs if isinstance(x, s.Compare) and x.left == s.Ref(name))
    found = sum((x.op, x.right) in tests for x in uses)
    return found == sum(isinstance(x, s.Ref) and x.name == name for x in exprs)


def whole_prefix(step: s.Step) -> str | None:
    """If the step was a `#[j < i]`, return its part that counts the current position too."""
    match step.expr:
        case s.Arithmetic("-", s.Ref(name), s.Conditional()) if name.startswith(
            f"{step.name}.part"
        ):
            return name
    return None


def _is_boolean(program: Program, expr: s.Expr) -> bool:
    if isinstance(expr, s.Ref):
        return program.step(expr.name).is_boolean
    return not isinstance(expr, s.Quantifier) or expr.op != "sum"
