"""What is asked: whether a node of a circuit is true after any string that an automaton allows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int

from circuitmatch.verification.circuit import StepCircuit

BARRED = -1
LONGEST = 10_000
"""No longer string is tried."""


@dataclass(frozen=True)
class Question:
    circuit: StepCircuit
    differs: int
    """The node that is true where the two answers differ."""
    tokens: tuple[str, ...]
    moves: Int[np.ndarray, "state token"]
    """From the state 0. A string with a `BARRED` move is not an input."""

    @cached_property
    def live(self) -> list[int]:
        return self.circuit.feeding([self.differs])

    @cached_property
    def memory(self) -> list[int]:
        """The nodes whose values are carried from one position to the next."""
        return [x for x in self.live if self.circuit.nodes[x].is_memory]

    @cached_property
    def is_growing(self) -> list[bool]:
        """For each node of the memory, whether it is a total that never falls."""
        nodes = self.circuit.nodes
        return [
            nodes[x].kind == "total" and min(nodes[nodes[x].inputs[0]].value[0]) > 0
            for x in self.memory
        ]

    @cached_property
    def period(self) -> int:
        nodes = (self.circuit.nodes[x] for x in self.live)
        return math.lcm(*(x.value[0] for x in nodes if x.kind == "phase"))
