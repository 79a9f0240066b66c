"""The linear equalities that the memory keeps at each control: Karr's analysis, with z3.

Spacer seldom guesses one such as `#[not a] == #[b] + #[c]`, and most proofs rest on them.
"""

from typing import Any

import numpy as np
import z3

from circuitmatch.languages.criterion import null_space
from circuitmatch.verification.formulas import START, Control, Formulas

_MOST_COLUMNS = 48


class Equalities:
    """A control's equalities are those of some points. A point is added whenever a token can
    break one, and takes one away, so this ends with equalities that no token breaks."""

    def __init__(self, formulas: Formulas, most_checks: int, effort: int) -> None:
        self._formulas, self._checks = formulas, most_checks
        self._solver = z3.SimpleSolver(ctx=formulas.context)
        self._solver.set(rlimit=effort)
        # Where there are too many, counts come before the values in windows.
        columns = sorted(range(len(formulas.memory)), key=lambda k: z3.is_bool(formulas.memory[k]))
        self._columns = columns[:_MOST_COLUMNS]
        self._points: dict[Control, list[list[int]]] = {}
        self._weights: dict[Control, list[list[int]]] = {}
        self._add(START, [0] * len(self._columns))
        if not self._close():
            self._weights = {x: [] for x in formulas.transitions}

    def at(self, control: Control, memory: list[Any]) -> Any:
        """Return the formula that they hold of this memory."""
        context = self._formulas.context
        if control not in self._weights:
            return z3.BoolVal(False, context)
        values = [z3.IntVal(1, context), *self._values(memory)]
        sums = (
            z3.Sum([w * x for w, x in zip(weights, values, strict=True) if w])
            for weights in self._weights[control]
        )
        return z3.And(z3.BoolVal(True, context), *(x == 0 for x in sums))

    def _close(self) -> bool:
        """Return whether it ended within the limits."""
        waiting = {START: None}
        while waiting:
            control, _ = waiting.popitem()
            here = self.at(control, self._formulas.memory)
            for move in self._formulas.transitions[control]:
                while (outcome := self._check(here, self.at(move.target, move.memory))) == z3.sat:
                    model, values = self._solver.model(), self._values(move.memory)
                    self._add(move.target, [model.eval(x, True).as_long() for x in values])
                    waiting[move.target] = None
                if outcome != z3.unsat:
                    return False
        return True

    def _check(self, before: Any, after: Any) -> Any:
        self._checks -= 1
        return self._solver.check(before, z3.Not(after)) if self._checks > 0 else z3.unknown

    def _add(self, control: Control, point: list[int]) -> None:
        self._points.setdefault(control, []).append([1, *point])
        points = np.array(self._points[control], object)
        self._weights[control] = null_space(points.T @ points)

    def _values(self, memory: list[Any]) -> list[Any]:
        chosen = (memory[k] for k in self._columns)
        return [z3.If(x, 1, 0) if z3.is_bool(x) else x for x in chosen]
