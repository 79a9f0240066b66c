"""Programs drawn from the grammar of the language, with wide ranges for every constant.

Nothing here comes from the search, and no program is kept or dropped by what the search does.
"""

import random

import numpy as np

import circuitmatch as cm
from analyses.programs import Draft, strings

LONGEST = 40
MODULUS, WEIGHT, DISTANCE, DEPTH = 16, 9, 12, 3


def drawn_program(seed: int) -> cm.Program:
    """Its counts nest 1, 2 or 3 deep, by turns. It has up to twelve steps, and each matters."""
    rng, depth = random.Random(f"grammar {seed}"), 1 + seed % DEPTH
    while True:
        draft = _Grammar(rng, depth)
        last = draft.test(depth, joins=2)
        if 2 <= len(draft.lines) - 1 <= 12 and (program := draft.finished(draft.lines, last)):
            return program


class _Grammar(Draft):
    """A method's result has counts nested exactly `depth` deep."""

    def __init__(self, rng: random.Random, depth: int) -> None:
        super().__init__(rng, depth)
        self.batch = strings(self.batch.vocab, 80, 0, LONGEST)
        self.cells = np.flatnonzero(self.batch.position > 0)

    def test(self, depth: int, joins: int = 1) -> str:
        rng = self.rng
        if joins and rng.random() < 0.4:
            parts = self.test(depth, joins - 1), self.test(rng.randint(0, min(depth, 1)), 0)
            op, sign = rng.choice(["and", "or"]), rng.choice(["", "", "not "])
            return self.add("B", f"{parts[0]} {op} {sign}{parts[1]}")
        if not depth:
            modulus = rng.randint(2, MODULUS)
            periodic = f"i % {modulus} == {rng.randrange(modulus)}"
            return self.token() if rng.random() < 0.7 else self.add("E", periodic)
        if rng.random() < 0.3:
            offset = rng.randint(1, DISTANCE)
            return self.add("P", f"#[j = i - {offset}] {self.test(depth - 1)} >= 1")
        left, op = self.number(depth), rng.choice(["<", "<=", ">", ">=", "=="])
        if rng.random() < 0.5:
            return self.add("B", f"{self.scaled(left)} {op} {self.scaled(self.total(1))}")
        values = cm.parse_program("\n".join(self.lines)).run(self.batch)[left][self.cells]
        return self.add("B", f"{left} {op} {int(np.quantile(values, rng.uniform(0.2, 0.8)))}")

    def number(self, depth: int) -> str:
        if self.rng.random() < 0.7:
            return self.total(depth)
        a, b = self.total(depth), self.total(1)
        sums = [f"{self.scaled(a)} {op} {self.scaled(b)}" for op in "+--"]
        others = [f"max({a}, {b})", f"min({a}, {b})", f"{self.token()} ? {a} : {b}"]
        return self.add("N", self.rng.choice([*sums, *others]))

    def total(self, depth: int) -> str:
        window = f"j <= i, j >= i - {self.rng.randint(1, DISTANCE)}"
        over = self.rng.choice(["j <= i", "j <= i", "j < i", window, window])
        return self.add("C", f"#[{over}] {self.test(depth - 1)}")

    def scaled(self, number: str) -> str:
        return number if self.rng.random() < 0.5 else f"{self.rng.randint(2, WEIGHT)} * {number}"
