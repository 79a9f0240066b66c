"""A question's circuit as formulas of z3."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import z3

from circuitmatch.verification.circuit import Gate
from circuitmatch.verification.question import BARRED, Question

Control = tuple[int, int]
"""A state of the automaton, and the position modulo the period."""

START: Control = 0, 0


class Transition(NamedTuple):
    """What one token does at one control, in terms of the memory before it."""

    target: Control
    memory: list[Any]
    differs: Any


class Formulas:
    def __init__(self, question: Question) -> None:
        self.question, self.context = question, z3.Context()
        nodes = question.circuit.nodes
        self._given = {
            x: (z3.Int if nodes[x].is_integer else z3.Bool)(f"x{x}", self.context)
            for x in question.live
            if nodes[x].is_memory or nodes[x].kind in ("token", "phase", "state")
        }
        self.memory = [self._given[x] for x in question.memory]
        zero, false = z3.IntVal(0, self.context), z3.BoolVal(False, self.context)
        self.start = [zero if nodes[x].is_integer else false for x in question.memory]
        terms = dict(self._given)
        for number in (x for x in question.live if x not in self._given):
            terms[number] = self._term(nodes[number], [terms[x] for x in nodes[number].inputs])
        updates = [
            terms[x] + terms[nodes[x].inputs[0]]
            if nodes[x].is_integer
            else terms[nodes[x].inputs[0]]
            for x in question.memory
        ]
        # As the arguments of one term, they are rewritten together and keep what they share.
        results = [*updates, terms[question.differs]]
        self._step = z3.Function("step", *(x.sort() for x in results), false.sort())(*results)

    def step(self, test: Callable[[Gate], Any], memory: list[Any]) -> tuple[list[Any], Any]:
        """Return the next memory, and whether the answers differ.

        `test` gives the value of each node that reads the token, the phase or the state.
        """
        nodes = self.question.circuit.nodes
        known = [(x, test(nodes[k])) for k, x in self._given.items() if not nodes[k].is_memory]
        known += zip(self.memory, memory, strict=True)
        *after, differs = z3.simplify(z3.substitute(self._step, *known)).children()
        return after, differs

    @cached_property
    def transitions(self) -> dict[Control, list[Transition]]:
        """Those from each control that can be reached."""
        found: dict[Control, list[Transition]] = {}
        waiting = [START]
        while waiting:
            if (control := waiting.pop()) not in found:
                row = self.question.moves[control[0]].tolist()
                phase = (control[1] + 1) % self.question.period
                targets = ((k, (x, phase)) for k, x in enumerate(row) if x != BARRED)
                found[control] = [self._transition(*x) for x in targets]
                waiting += [x.target for x in found[control]]
        return found

    def _transition(self, token: int, target: Control) -> Transition:
        def test(node: Gate) -> Any:
            if node.kind == "phase":
                holds = target[1] % node.value[0] == node.value[1]
            elif node.kind == "token":
                holds = self.question.tokens[token] == node.value
            else:
                holds = target[0] in node.value
            return z3.BoolVal(holds, self.context)

        return Transition(target, *self.step(test, self.memory))

    def _term(self, node: Gate, inputs: list[Any]) -> Any:
        match node.kind:
            case "constant":
                return z3.BoolVal(node.value, self.context)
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
                return z3.Sum(z3.IntVal(constant, self.context), *parts)
            case "nonnegative":
                return inputs[0] >= 0
        return z3.If(*inputs)
