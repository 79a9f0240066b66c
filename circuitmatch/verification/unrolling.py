"""Asking z3 for a counterexample of each length in turn.

A long window has too many states to walk through, and is easy for a solver.
"""

from functools import partial
from typing import Any

import numpy as np
import z3

from circuitmatch.verification.circuit import Gate
from circuitmatch.verification.formulas import Formulas
from circuitmatch.verification.question import BARRED, Question

_MOST_WORK = 100_000
"""Positions times the nodes and moves of each."""


def unrolled(
    question: Question, covered: int, longest: int, effort: int
) -> tuple[int, list[str] | None]:
    """Go on from the length that is `covered`. Return how far none was found, and a shortest."""
    formulas = Formulas(question)
    solver, context = z3.SimpleSolver(ctx=formulas.context), formulas.context
    memory, state, tokens = formulas.start, z3.IntVal(0, context), []
    longest = min(longest, _MOST_WORK // (len(question.live) + question.moves.size))
    for position in range(1, longest + 1 if longest > covered else 0):
        token, after = z3.Ints(f"token{position} state{position}", context)
        solver.add(token >= 0, token < len(question.tokens), after != BARRED)
        for (source, letter), target in np.ndenumerate(question.moves):
            solver.add(z3.Implies(z3.And(state == source, token == letter), after == int(target)))
        values, differs = formulas.step(partial(_test, question, position, token, after), memory)
        memory, state = [z3.FreshConst(x.sort()) for x in values], after
        solver.add(*(x == y for x, y in zip(memory, values, strict=True)))
        tokens.append(token)
        if position > covered:
            spent = solver.statistics().get_key_value("rlimit count")
            solver.set(rlimit=max(effort - spent, 1))
            if (outcome := solver.check(differs)) == z3.sat:
                model = solver.model()
                return covered, [question.tokens[model.eval(x, True).as_long()] for x in tokens]
            if outcome != z3.unsat:
                break
            covered = position
    return covered, None


def _test(question: Question, position: int, token: Any, state: Any, node: Gate) -> Any:
    if node.kind == "phase":
        return z3.BoolVal(position % node.value[0] == node.value[1], token.ctx)
    if node.kind == "token":
        cases = [token == k for k, x in enumerate(question.tokens) if x == node.value]
    else:
        cases = [state == x for x in sorted(node.value)]
    return z3.Or(z3.BoolVal(False, token.ctx), *cases)
