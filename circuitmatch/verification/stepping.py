"""Running a question's circuit on many states at once, one token further."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.verification.circuit import Gate
from circuitmatch.verification.question import LONGEST, Question

Rows = Int[np.ndarray, "n column"]
"""Each is a state: the automaton's, the position modulo the period, and then the memory."""

_NO_CAP = np.iinfo(np.int64).max


class Stepper:
    def __init__(self, question: Question) -> None:
        self._question, self._nodes = question, question.circuit.nodes
        self._columns = {node: k for k, node in enumerate(question.memory, 2)}
        self._period = min(question.period, LONGEST + 1)
        self._caps = np.array([_NO_CAP, _NO_CAP, *self._saturations()])
        self.start: Rows = np.zeros((1, len(self._caps)), np.int64)
        self.size = sum(1 + len(self._nodes[x].inputs) for x in question.live) + len(self._caps)
        """The work on one row."""

    def step(self, rows: Rows, tokens: Int[np.ndarray, "n"]) -> tuple[Rows, Bool[np.ndarray, "n"]]:
        """Return the states after these tokens, and whether the answers differ there."""
        question, after = self._question, rows.copy()
        after[:, 0] = question.moves[rows[:, 0], tokens]
        after[:, 1] = (rows[:, 1] + 1) % self._period
        values: dict[int, Any] = {}
        for number in question.live:
            node = self._nodes[number]
            if node.is_memory:
                own = rows[:, self._columns[number]]
                values[number] = own if node.is_integer else own > 0
                after[:, self._columns[number]] = values[node.inputs[0]] + own * node.is_integer
            else:
                values[number] = self._value(node, [values[x] for x in node.inputs], after, tokens)
        return np.minimum(after, self._caps), np.broadcast_to(values[question.differs], len(rows))

    def _value(
        self, node: Gate, inputs: list[Any], after: Rows, tokens: Int[np.ndarray, "n"]
    ) -> Any:
        match node.kind:
            case "constant":
                return np.full(len(tokens), node.value)
            case "token":
                return np.array([x == node.value for x in self._question.tokens])[tokens]
            case "phase":
                return after[:, 1] % node.value[0] == node.value[1]
            case "state":
                return np.array([x in node.value for x in range(len(self._question.moves))])[
                    after[:, 0]
                ]
            case "not":
                return ~inputs[0]
            case "and":
                return np.logical_and.reduce(inputs)
            case "sum":
                weights, constant = node.value
                return sum((w * x for w, x in zip(weights, inputs, strict=True)), constant)
            case "nonnegative":
                return inputs[0] >= 0
        return np.where(*inputs)

    def _saturations(self) -> list[int]:
        """Return, for each total that only grows, the value past which no test changes."""
        nodes, live = self._nodes, self._question.live
        is_growing = dict(zip(self._columns, self._question.is_growing, strict=True))
        caps = {x: 0 if is_growing[x] else _NO_CAP for x in self._columns}
        chosen = {y for x in live if nodes[x].kind == "choose" for y in nodes[x].inputs}
        for number in (x for x in live if nodes[x].kind == "sum"):
            weights = dict(zip(nodes[number].inputs, nodes[number].value[0], strict=True))
            integers = [x for x in weights if nodes[x].is_integer]
            for total in (x for x in integers if x in caps):
                if len(integers) > 1 or number in chosen or weights[total] < 0:
                    caps[total] = _NO_CAP
                    continue
                least = nodes[number].value[1] + sum(min(x, 0) for x in weights.values())
                caps[total] = max(caps[total], -(least // weights[total]))
        return list(caps.values())
