"""Looking for an invariant with z3's solver of Horn clauses, Spacer.

There is one relation for each state of the automaton and each phase of the position. It holds of
the memory that strings can have there.
"""

from itertools import compress
from typing import Any

import z3

from circuitmatch.verification.equalities import Equalities
from circuitmatch.verification.formulas import START, Control, Formulas
from circuitmatch.verification.question import BARRED, Question

_MOST_WORK = 2_000_000
"""Rules times the nodes of each."""
_CHECK = 10_000
"""About the effort of one check of the equalities."""


def prove(question: Question, effort: int) -> bool:
    """`effort` is z3's count of its own steps, so the result does not depend on the machine."""
    if int((question.moves != BARRED).sum()) * question.period * len(question.live) > _MOST_WORK:
        return False
    formulas = Formulas(question)
    equalities = Equalities(formulas, effort // _CHECK, 10 * _CHECK)
    signs = [x >= 0 for x in compress(formulas.memory, question.is_growing)]
    known = {x: z3.And(equalities.at(x, formulas.memory), *signs) for x in formulas.transitions}
    return bool(_query(formulas, known, effort) == z3.unsat)


def _query(formulas: Formulas, known: dict[Control, Any], effort: int) -> Any:
    """Ask whether the answers can differ, given what is known to hold at each control."""
    context, memory = formulas.context, formulas.memory
    solver, checker = z3.Fixedpoint(ctx=context), z3.SimpleSolver(ctx=context)
    solver.set(engine="spacer", rlimit=effort)
    checker.set(rlimit=10 * _CHECK)
    sorts = [*(x.sort() for x in memory), z3.BoolSort(context)]
    relations = {x: z3.Function(f"at_{x[0]}_{x[1]}", *sorts) for x in formulas.transitions}
    differ = z3.Function("differ", sorts[-1])
    solver.register_relation(differ, *relations.values())
    solver.declare_var(*memory)
    solver.rule(relations[START](*formulas.start))
    for control, moves in formulas.transitions.items():
        here = [relations[control](*memory), known[control]]
        for move in moves:
            solver.rule(relations[move.target](*move.memory), here)
            if checker.check(known[control], move.differs) != z3.unsat:
                solver.rule(differ(), [*here, move.differs])
    try:
        return solver.query(differ())
    except z3.Z3Exception as error:
        if "resource limit" not in str(error) and "canceled" not in str(error):
            raise
        return z3.unknown
