"""How large a program's integers can get, so that none wraps around."""

from collections.abc import Iterable, Sequence

from circuitmatch.crasp import syntax as s

LARGEST = 2**63 - 1


def overflowing(
    steps: Sequence[s.Step], others: Iterable[s.Expr], length: int, tokens: int
) -> s.Step | s.Expr | None:
    """Return the first step or expression that may pass `LARGEST` on inputs of this length."""
    known: dict[str, int] = {}

    def bound(expr: s.Expr) -> int:
        parts = [bound(x) for x in expr.children]
        if max(parts, default=0) > LARGEST:
            return max(parts)
        match expr:
            case s.Number(value):
                return abs(value)
            case s.Ref(name):
                return known[name]
            case s.Count(_, near, far):
                return length if far is None else min(length, far - near + 1)
            case s.Scale(_, factor):
                return abs(factor) * parts[0]
            case s.Quantifier(_, "sum"):
                return tokens * parts[0]
            case s.Arithmetic("+" | "-"):
                return sum(parts)
            case s.Arithmetic() | s.Conditional():
                return max(parts)
        return 1

    for step in steps:
        known[step.name] = bound(step.expr)
        if known[step.name] > LARGEST:
            return step
    return next((x for x in others if bound(x) > LARGEST), None)
