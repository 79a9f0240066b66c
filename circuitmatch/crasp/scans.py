"""Quantifiers that one scan of the symbols decides, as `any b: P[b] and b < a` is for every `a`."""

from dataclasses import dataclass
from functools import lru_cache

from circuitmatch.crasp import syntax as s

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Scan:
    """It holds where `outer` does, and some symbol with `inner` has `key op limit`.

    Only the least or the greatest key matters, and that does not depend on the other indices.
    """

    inner: s.Expr
    outer: s.Expr
    key: s.Expr | s.Symbol
    op: str
    limit: s.Expr | s.Symbol


@lru_cache(maxsize=1_024)
def as_scan(expr: s.Quantifier) -> Scan | None:
    """Return an `any` as a scan, if its index meets the others in just one inequality."""
    name, parts = expr.index.name, _conjuncts(expr.body)
    inner = [x for x in parts if x.free == {name}]
    outer = [x for x in parts if name not in x.free]
    match [x for x in parts if x not in inner + outer]:
        case [s.Order(op, left, right) | s.Compare(op, left, right)] if op in _MIRRORED:
            for key, sign, limit in ((left, op, right), (right, _MIRRORED[op], left)):
                if expr.op == "any" and _free(key) == {name} and name not in _free(limit):
                    return Scan(_all_of(inner), _all_of(outer), key, sign, limit)
    return None


def _conjuncts(expr: s.Expr) -> list[s.Expr]:
    if isinstance(expr, s.Logic) and expr.op == "and":
        return [y for x in expr.operands for y in _conjuncts(x)]
    return [expr]


def _all_of(parts: list[s.Expr]) -> s.Expr:
    return s.Logic("and", tuple(parts)) if parts else s.Truth(True)


def _free(side: s.Expr | s.Symbol) -> frozenset[str]:
    if isinstance(side, s.Expr):
        return side.free
    return frozenset([side.name] if side.is_index else [])
