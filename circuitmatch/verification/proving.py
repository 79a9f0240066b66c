"""Looking for an invariant with z3's solver of Horn clauses, Spacer.

There is one relation for each state of the automaton and each phase of the position. It holds of
the memory that strings can have there.
"""

from typing import Any, NamedTuple

import z3

from circuitmatch.verification.circuit import Node
from circuitmatch.verification.question import BARRED, Question

_MOST_WORK = 2_000_000
"""Rules times the nodes of each."""

Control = tuple[int, int]
"""A state of the automaton, and the position modulo the period."""


class Attempt(NamedTuple):
    is_proved: bool = False
    counterexample: list[str] | None = None


def prove(question: Question, effort: int) -> Attempt:
    """`effort` is z3's count of its own steps, so the result does not depend on the machine."""
    if int((question.moves != BARRED).sum()) * question.period * len(question.live) > _MOST_WORK:
        return Attempt()
    clauses = _Clauses(question)
    solver = clauses.solver
    solver.set(engine="spacer", rlimit=effort)
    # The names of the rules spell the counterexample, so none may be merged into another.
    solver.set("xform.inline_linear", False, "xform.inline_eager", False, "xform.slice", False)
    try:
        outcome = solver.query(clauses.differ())
    except z3.Z3Exception as error:
        if "resource limit" not in str(error) and "canceled" not in str(error):
            raise
        return Attempt()
    if outcome != z3.sat:
        return Attempt(outcome == z3.unsat)
    names = [x for x in reversed(solver.get_rule_names_along_trace()) if x.startswith("token")]
    return Attempt(False, [question.tokens[int(x.split("_")[1])] for x in names])


class _Clauses:
    def __init__(self, question: Question) -> None:
        self._question, self._context = question, z3.Context()
        self.solver = z3.Fixedpoint(ctx=self._context)
        nodes = question.circuit.nodes
        self._given = {
            x: (z3.Int if nodes[x].is_integer else z3.Bool)(f"x{x}", self._context)
            for x in question.live
            if nodes[x].is_memory or nodes[x].kind in ("token", "phase", "state")
        }
        self._memory = [self._given[x] for x in question.memory]
        self._relations: dict[Control, Any] = {}
        self._waiting: list[Control] = []
        self.differ = z3.Function("differ", z3.BoolSort(self._context))
        self.solver.register_relation(self.differ)
        self.solver.declare_var(*self._memory)
        start = [0 if nodes[x].is_integer else False for x in question.memory]
        self.solver.rule(self._relation((0, 0))(*start), name="start")
        terms = self._terms()
        updates = [
            terms[x] + terms[nodes[x].inputs[0]]
            if nodes[x].is_integer
            else terms[nodes[x].inputs[0]]
            for x in question.memory
        ]
        for control in self._waiting:
            self._add_rules(control, updates, terms[question.differs])

    def _add_rules(self, control: Control, updates: list[Any], differs: Any) -> None:
        question, here = self._question, self._relation(control)(*self._memory)
        for token, state in enumerate(question.moves[control[0]].tolist()):
            if state == BARRED:
                continue
            target = state, (control[1] + 1) % question.period
            known = [
                (term, z3.BoolVal(_holds(node, question.tokens[token], target), self._context))
                for number, term in self._given.items()
                if not (node := question.circuit.nodes[number]).is_memory
            ]
            name = f"token_{token}_{control[0]}_{control[1]}"
            there = z3.simplify(z3.substitute(self._relation(target)(*updates), *known))
            self.solver.rule(there, [here], name)
            if not z3.is_false(wrong := z3.simplify(z3.substitute(differs, *known))):
                self.solver.rule(self.differ(), [here, wrong], f"{name}_last")

    def _relation(self, control: Control) -> Any:
        if control not in self._relations:
            sorts = [*(x.sort() for x in self._memory), z3.BoolSort(self._context)]
            self._relations[control] = z3.Function(f"at_{control[0]}_{control[1]}", *sorts)
            self.solver.register_relation(self._relations[control])
            self._waiting.append(control)
        return self._relations[control]

    def _terms(self) -> dict[int, Any]:
        """Return each node's value, given the memory, the token, the phase and the state."""
        terms = dict(self._given)
        for number in (x for x in self._question.live if x not in self._given):
            node = self._question.circuit.nodes[number]
            terms[number] = self._term(node, [terms[x] for x in node.inputs])
        return terms

    def _term(self, node: Node, inputs: list[Any]) -> Any:
        match node.kind:
            case "constant":
                return z3.BoolVal(node.value, self._context)
            case "not":
                return z3.Not(inputs[0])
            case "and":
                return z3.And(*inputs)
            case "sum":
                weights, constant = node.value
                parts = (
                    z3.If(x, w, 0) if z3.is_bool(x) else w * x
                    for w, x in zip(weights, inputs, strict=True)
                )
                return z3.Sum(z3.IntVal(constant, self._context), *parts)
            case "nonnegative":
                return inputs[0] >= 0
        return z3.If(*inputs)


def _holds(node: Node, token: str, control: Control) -> bool:
    if node.kind == "phase":
        return bool(control[1] % node.value[0] == node.value[1])
    return bool(token == node.value if node.kind == "token" else control[0] in node.value)
