"""Programs made from programs: one count a step, and the variants that are one edit away."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import is_narrow
from circuitmatch.crasp.printer import format_output, format_step
from circuitmatch.crasp.program import Program

OUTPUT = "predict"
"""What the parts of a predict line are named after."""
BODY = ".body"

Edit = Callable[[s.Expr], Iterator[s.Expr]]
"""The other things that one node could be."""

_STRICTNESS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}


def with_children(expr: s.Expr, children: Sequence[s.Expr]) -> s.Expr:
    match expr:
        case s.Unary():
            return replace(expr, body=children[0])
        case s.Logic():
            return replace(expr, operands=tuple(children))
        case s.Binary():
            return replace(expr, left=children[0], right=children[1])
        case s.Conditional():
            return s.Conditional(*children)
    return expr


def own_count(step: s.Step) -> s.Count | None:
    """Return the count that a step is: itself, or the test of a count that can only be 0 or 1."""
    match step.expr:
        case s.Count() as count:
            return count
        case s.Compare(op, s.Count() as count, s.Number(limit)) if count.near == count.far:
            return count if (op, limit) in ((">=", 1), (">", 0), ("==", 1)) else None
    return None


def whole_of(name: str) -> str:
    """Return the step that `separate_counts` took a part from."""
    return re.sub(r"\.\d+$", "", name)


def separate_counts(program: Program) -> Program:
    """Give every count a step of its own.

    Each count inside a larger expression becomes a step: `M.1`, `M.2`, ... for those of `M`.

    A count needs attention, so it has a site of its own whether or not it has a line.
    """
    steps: list[s.Step] = []
    parts: dict[tuple[str, s.Expr, tuple[s.Index, ...]], s.Ref] = {}

    def lift(owner: str, expr: s.Expr, scope: dict[str, s.Index], kept: s.Count | None) -> s.Expr:
        inner = scope | {expr.index.name: expr.index} if isinstance(expr, s.Quantifier) else scope
        lifted = with_children(expr, [lift(owner, x, inner, kept) for x in expr.children])
        if not isinstance(expr, s.Count) or expr is kept:
            return lifted
        indices = tuple(index for name, index in scope.items() if name in expr.free)
        if (owner, lifted, indices) not in parts:
            name = f"{owner}.{1 + sum(key[0] == owner for key in parts)}"
            steps.append(s.Step(name, indices, lifted, is_boolean=False))
            parts[owner, lifted, indices] = s.Ref(
                name, tuple(s.Symbol(x.name, True) for x in indices)
            )
        return parts[owner, lifted, indices]

    for step in program.steps:
        expr = lift(step.name, step.expr, {x.name: x for x in step.indices}, own_count(step))
        steps.append(replace(step, expr=expr))
    if program.scoring and program.scoring.mode == "label":
        return replace(program, steps=tuple(steps))
    outputs = tuple(
        replace(x, expr=lift(OUTPUT, x.expr, {x.index.name: x.index} if x.index else {}, None))
        for x in program.outputs
    )
    return replace(program, steps=tuple(steps), outputs=outputs)


def body_of(step: s.Step) -> str | None:
    """Return the name that `separate_bodies` gives to what a table counts.

    None for any other step.

    A *table* is a family of counts over a long range. A head can look one member up in its keys
    and values, which hold only the body, so the table itself need never be stored.
    """
    is_table = step.indices and isinstance(step.expr, s.Count) and not is_narrow(step.expr)
    return step.name + BODY if is_table else None


def separate_bodies(program: Program) -> Program:
    """Make the body of each table a step of its own, just before it."""
    steps: list[s.Step] = []
    for step in program.steps:
        if name := body_of(step):
            steps.append(s.Step(name, step.indices, step.expr.children[0], is_boolean=True))
            body = s.Ref(name, tuple(s.Symbol(x.name, True) for x in step.indices))
            step = replace(step, expr=with_children(step.expr, [body]))
        steps.append(step)
    return replace(program, steps=tuple(steps))


@dataclass(frozen=True)
class Variant:
    program: Program
    line: str
    """The line that was changed, as it is now."""
    step: str | None = None
    """The step of that line, unless it is a predict line."""


def neighbours(program: Program, edit: Edit | None = None) -> Iterator[Variant]:
    """Yield the program with one node edited: by default, a number or a strictness moved by one."""
    edit = edit or by_one
    for k, step in enumerate(program.steps):
        for expr in edits(step.expr, edit):
            steps = (*program.steps[:k], replace(step, expr=expr), *program.steps[k + 1 :])
            yield Variant(
                replace(program, steps=steps, source=""), format_step(steps[k]), step.name
            )
    for k, output in enumerate(program.outputs):
        for expr in edits(output.expr, edit):
            outputs = (*program.outputs[:k], replace(output, expr=expr), *program.outputs[k + 1 :])
            yield Variant(replace(program, outputs=outputs, source=""), format_output(outputs[k]))


def nearby_windows(count: s.Count) -> list[s.Count]:
    """Return the count with either end of its range, or both, moved by one."""
    near, far = count.near, count.far
    moves = [(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1) if (a or b) and a * b >= 0]
    windows = dict.fromkeys((near + a, None if far is None else far + b) for a, b in moves)
    valid = (x for x in windows if x[0] >= 0 and (x[1] is None or x[1] >= x[0]))
    return [replace(count, near=a, far=b) for a, b in valid if (a, b) != (near, far)]


def by_one(expr: s.Expr) -> Iterator[s.Expr]:
    match expr:
        case s.Number(value):
            yield from (s.Number(value + by) for by in (-1, 1))
        case s.Scale(_, factor):
            yield from (replace(expr, factor=factor + by) for by in (-1, 1))
        case s.Count():
            yield from nearby_windows(expr)
        case s.Periodic(modulus, remainder):
            options = [(modulus + by, remainder) for by in (-1, 1)]
            options += [(modulus, (remainder + by) % modulus) for by in (-1, 1)]
            yield from (s.Periodic(m, r) for m, r in dict.fromkeys(options) if max(r, 1) < m)
        case s.Compare(op) | s.Order(op) if op in _STRICTNESS:
            yield replace(expr, op=_STRICTNESS[op])


def shortened(expr: s.Expr) -> Iterator[s.Expr]:
    """Yield an `and` or an `or` without one of its clauses."""
    if isinstance(expr, s.Logic):
        for k in range(len(expr.operands)):
            rest = (*expr.operands[:k], *expr.operands[k + 1 :])
            yield s.Logic(expr.op, rest) if len(rest) > 1 else rest[0]


def edits(expr: s.Expr, edit: Edit) -> Iterator[s.Expr]:
    """Yield the expression with any one of its nodes edited."""
    yield from edit(expr)
    children = expr.children
    for k, child in enumerate(children):
        for edited in edits(child, edit):
            yield with_children(expr, (*children[:k], edited, *children[k + 1 :]))
