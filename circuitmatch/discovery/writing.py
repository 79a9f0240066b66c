"""From features to a program that reads well: which become steps, their names and comments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.discovery.features import Feature, added

_LONGEST_NAME = 20


@dataclass(frozen=True)
class Draft:
    program: Program
    comments: Mapping[str, str] = field(default_factory=dict, compare=False)
    """By the name of the step."""
    gathered: tuple[Feature, ...] = field(default=(), compare=False)
    """Its steps that count or test the position: what another algorithm would do without."""
    terse: Program | None = field(default=None, compare=False)
    """The same algorithm with the fewest names."""

    @property
    def origin(self) -> Program:
        return self.terse or self.program

    @property
    def is_terse(self) -> bool:
        return self.program == self.origin


def assemble(
    frame: Program, outputs: Sequence[s.Output], used: Sequence[Feature], is_terse: bool = False
) -> Draft:
    """Write outputs and the features that they use as a program.

    For a label, the last feature is the output. If it `is_terse`, the tests on the way to the
    outputs get no names, which claims less about the model.
    """
    every = [*{y.name: y for x in used for y in x.lineage}.values()]
    named = {x.name: x for x in every if x.hint}
    roots = [x.expr for x in outputs]
    uses = Counter(
        node.name
        for expr in (*(x.expr for x in named.values()), *roots)
        for node in expr.walk()
        if isinstance(node, s.Ref)
    )
    assert frame.scoring
    is_label = frame.scoring.mode == "label"
    inner = {x.name for x in named.values() if x.is_boolean and is_terse} - {x.name for x in used}
    inlined = {x.name for x in named.values() if x.is_optional and uses[x.name] == 1}
    inlined |= {x for x in inner if named[x].is_optional}
    inlined -= {x.name for x in _counted_comparisons(named.values()) if not is_terse}
    inlined |= {y.name for x in named.values() for y in _weighted_count(x, uses)}
    inlined -= {every[-1].name} if is_label or (len(inlined) == len(named) and every) else set()
    names: dict[str, str] = {}
    for step in (x for x in named.values() if x.name not in inlined):
        base = step.hint if len(step.hint) <= _LONGEST_NAME else "_".join(step.hint.split("_")[:2])
        options = (base if k == 1 else f"{base}_{k}" for k in count(1))
        names[step.name] = next(x for x in options if x not in names.values())

    def line(expr: s.Expr, indices: Iterable[s.Index | None]) -> s.Expr:
        return _bound(written(expr), {x.name: s.Symbol(x.name, True) for x in indices if x})

    def written(expr: s.Expr) -> s.Expr:
        if isinstance(expr, s.Ref) and expr.name in inlined:
            step = named[expr.name]
            given = zip((x.name for x in step.indices), expr.member, strict=True)
            return written(_bound(step.expr, dict(given)))
        if isinstance(expr, s.Ref):
            return replace(expr, name=names[expr.name])
        return _tidy(with_children(expr, [written(x) for x in expr.children]))

    steps = (
        replace(named[x].step(), name=y, expr=line(named[x].expr, named[x].indices))
        for x, y in names.items()
    )
    lines = () if is_label else (replace(x, expr=line(x.expr, [x.index])) for x in outputs)
    program = replace(frame, steps=tuple(steps), outputs=tuple(lines), source="")
    comments = {y: named[x].says for x, y in names.items() if named[x].says}
    return Draft(program, comments, tuple(x for x in named.values() if x.gathers))


def renamed(expr: s.Expr, names: Mapping[str, str]) -> s.Expr:
    if isinstance(expr, s.Ref):
        return replace(expr, name=names[expr.name])
    return with_children(expr, [renamed(x, names) for x in expr.children])


def _counted_comparisons(steps: Iterable[Feature]) -> Iterator[Feature]:
    """Yield the comparisons in the bodies of counts, which are hard to read without a name."""
    named = {x.name: x for x in steps}
    bodies = (y for x in named.values() for y in x.expr.walk() if isinstance(y, s.Count))
    inside = (named[name] for body in bodies for name in body.steps)
    return (x for x in inside if isinstance(x.expr, s.Compare))


def _weighted_count(step: Feature, uses: Mapping[str, int]) -> list[Feature]:
    """Return the terms of a sum of counts over one range, which one head can compute at once."""
    terms = [x for x in step.inputs if isinstance(x.expr, s.Count) and uses[x.name] == 1]
    ranges = {(x.expr.near, x.expr.far, x.layer) for x in terms if isinstance(x.expr, s.Count)}
    is_sum = isinstance(step.expr, s.Arithmetic) and step.expr.op in "+-"
    return terms if is_sum and len(terms) == len(step.inputs) and len(ranges) == 1 else []


def _bound(expr: s.Expr, given: Mapping[str, s.Symbol]) -> s.Expr:
    """Return the expression with other symbols for its indices, and inner ones renamed."""

    def symbol(x: s.Symbol) -> s.Symbol:
        return given.get(x.name, x) if x.is_index else x

    match expr:
        case s.IsToken(own):
            return s.IsToken(symbol(own))
        case s.Ref(name, member):
            return s.Ref(name, tuple(map(symbol, member)))
        case s.Order(op, a, b):
            return s.Order(op, symbol(a), symbol(b))
        case s.Quantifier(body, op, index):
            taken = {symbol(s.Symbol(x, True)).name for x in (*expr.free, *given)}
            name = next(x for x in (index.name, *"yzstuvw") if x not in taken)
            inner = _bound(body, {**given, index.name: s.Symbol(name, True)})
            return s.Quantifier(inner, op, replace(index, name=name))
    return with_children(expr, [_bound(x, given) for x in expr.children])


def _tidy(expr: s.Expr) -> s.Expr:
    """Return the same value as people write it. Its parts are tidy already."""
    match expr:
        case s.Not(s.Not() | s.Compare() as body):
            return _tidy(s.negate(body))
        case s.Not(s.Logic(op, operands)) if any(map(_is_negative, operands)):
            other = "or" if op == "and" else "and"
            return _tidy(s.Logic(other, tuple(_tidy(s.Not(x)) for x in operands)))
        case s.Logic(op, operands):
            lists = (
                x.operands if isinstance(x, s.Logic) and x.op == op else (x,) for x in operands
            )
            kept = tuple(y for x in lists for y in x if y != s.Truth(op == "and"))
            return s.Logic(op, kept) if len(kept) > 1 else kept[0] if kept else operands[0]
        case s.Compare(op, left, s.Number(limit)):
            if (op, limit) == ("<", 1) and isinstance(left, s.Count):
                return s.Compare("==", left, s.Number(0))
            terms = list(_terms(left, 1))
            if min(k for _, k in terms) < 0 < max(k for _, k in terms):
                if op in (">=", "<") and limit == 1:
                    op, limit = ">" if op == ">=" else "<=", 0
                ours = added([(x, k) for x, k in terms if k > 0], max(-limit, 0))
                theirs = added([(x, -k) for x, k in terms if k < 0], max(limit, 0))
                return s.Compare(op, ours, theirs)
    return expr


def _is_negative(expr: s.Expr) -> bool:
    return isinstance(expr, s.Not | s.Compare)


def _terms(expr: s.Expr, factor: int) -> Iterator[tuple[s.Expr, int]]:
    match expr:
        case s.Arithmetic("+" | "-" as op, left, right):
            yield from _terms(left, factor)
            yield from _terms(right, factor if op == "+" else -factor)
        case s.Scale(body, times):
            yield from _terms(body, factor * times)
        case _:
            yield expr, factor
