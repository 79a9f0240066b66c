"""Families with one index as whole tables, where many members are true at once.

A join pays for each true member several times over. A table pays once for each cell and symbol.
"""

from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np
from jaxtyping import Shaped

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import OPS, Evaluator, is_narrow
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.scans import as_scan

Table = Shaped[np.ndarray, "#cell #symbol"]


@lru_cache(maxsize=4_096)
def is_tabular(expr: s.Expr | s.Symbol) -> bool:
    """Return whether no part of it needs two axes of symbols."""
    if isinstance(expr, s.Symbol) or not expr.free:
        return True
    if isinstance(expr, s.Quantifier):
        scan = as_scan(s.negate(expr) if expr.op == "all" else expr)
        parts = (scan.inner, scan.outer, scan.key, scan.limit) if scan else ()
        return len(expr.free) == 1 and bool(parts) and all(map(is_tabular, parts))
    is_pair = isinstance(expr, s.Ref) and len(expr.member) > 1
    return len(expr.free) == 1 and not is_pair and all(map(is_tabular, expr.children))


def is_crowded(expr: s.Expr) -> bool:
    """Return whether it makes many members true from few, as an order or a long count does."""
    return any(
        x.free and (isinstance(x, s.Order) or (isinstance(x, s.Count) and not is_narrow(x)))
        for x in expr.walk()
    )


class Tabulator:
    """Evaluates tabular expressions. `family` gives the table of a step with one index."""

    def __init__(self, run: Evaluator, family: Callable[[s.Step], Table]) -> None:
        self._run, self._batch, self._family = run, run.batch, family
        self.shape = len(run.batch.symbols), len(run.batch.vocab)

    def of(self, expr: s.Expr | s.Symbol) -> Table:
        batch = self._batch
        match expr:
            case s.Symbol(name, is_index):
                every = np.arange(self.shape[1], dtype=np.int32)
                return (every if is_index else every[[batch.vocab.symbols[name]]])[None]
            case s.Truth(constant) | s.Number(constant):
                return np.full((1, 1), constant)
            case _ if not expr.free:
                return self._run.value(expr, Points.at(np.arange(self.shape[0])))[:, None]
            case s.IsToken(symbol):
                return np.asarray(batch.symbols.astype(np.int32)[:, None] == self.of(symbol))
            case s.Ref(name):
                return self._family(self._run.steps[name])
            case s.Order(op, a, b):
                return OPS[op](self.of(a), self.of(b))
            case s.Not(body):
                return ~self.of(body)
            case s.Logic(op, operands):
                return reduce(
                    np.logical_and if op == "and" else np.logical_or, map(self.of, operands)
                )
            case s.Compare(op, left, right):
                return OPS[op](self.of(left), self.of(right))
            case s.Arithmetic(op, left, right):
                return OPS[op](self.of(left).astype(np.int64), self.of(right))
            case s.Scale(body, factor):
                return factor * self.of(body).astype(np.int64)
            case s.Conditional(test, then, otherwise):
                return np.where(*map(self.of, (test, then, otherwise)))
            case s.Count(body, near, far):
                return batch.counts(np.broadcast_to(self.of(body), self.shape), near, far)
            case s.Quantifier(_, "all"):
                return ~self.of(s.negate(expr))
            case s.Quantifier():
                return self._scan(expr)
        raise TypeError(f"not an expression: {expr!r}")

    def total(self, expr: s.Quantifier) -> Shaped[np.ndarray, "cell"]:
        """Evaluate an `any` or a `sum` that leaves no index."""
        inside = np.broadcast_to(self.of(expr.body) * self._run.domain(expr.index), self.shape)
        return np.asarray(inside.any(1) if expr.op == "any" else inside.sum(1, np.int64))

    def _scan(self, expr: s.Quantifier) -> Table:
        scan = as_scan(expr)
        assert scan
        inner = np.broadcast_to(self.of(scan.inner) & self._run.domain(expr.index), self.shape)
        keys, is_below = self.of(scan.key), "<" in scan.op
        ends = np.iinfo(keys.dtype)
        keys = np.where(inner, keys, ends.max if is_below else ends.min)
        extreme = (np.min if is_below else np.max)(keys, axis=1, keepdims=True)
        holds = OPS[scan.op](extreme, self.of(scan.limit))
        return holds & (inner.any(1, keepdims=True) & self.of(scan.outer))
