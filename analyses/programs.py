"""Random programs in which every step matters, and inputs for them."""

import random

import numpy as np

import circuitmatch as cm
from circuitmatch.crasp import syntax as s

LONGEST = 30
OUTPUT = "predict a when {0}\npredict b when not {0}\nscore token where not Q[<bos>]"


def strings(vocab: cm.Vocab, n: int, seed: int, longest: int = LONGEST) -> cm.Batch:
    """Each string has its own letter frequencies, so that counts spread widely."""
    rng, letters = np.random.default_rng(seed), np.flatnonzero(vocab.sigma)
    rows = (
        rng.choice(letters, rng.integers(6, longest + 1), p=rng.dirichlet([2] * len(letters)))
        for _ in range(n)
    )
    return cm.Batch.from_symbols(vocab, [[vocab.symbols["<bos>"], *row] for row in rows])


def random_program(seed: int, depth: int = 2) -> cm.Program:
    """Three to eight steps, with counts nested at most `depth` deep."""
    rng = random.Random(seed)
    while True:
        if program := Draft(rng, depth).program():
            return program


class Draft:
    """A program being written. Each method adds the steps that it needs and returns a name."""

    def __init__(self, rng: random.Random, depth: int) -> None:
        self.rng, self.letters, self.most = rng, "abcd"[: rng.randint(2, 4)], depth
        self.lines = [f"vocab {' '.join(self.letters)} <bos>"]
        self.names: dict[str, str] = {}
        self.batch = strings(cm.Vocab.parse(self.lines[0][6:]), 80, 0)
        self.cells = np.flatnonzero(self.batch.position > 0)

    def program(self) -> cm.Program | None:
        last = self.boolean(self.most, 2)
        return self.finished(self.lines, last) if 3 <= len(self.lines) - 1 <= 8 else None

    def finished(self, lines: list[str], last: str) -> cm.Program | None:
        """The program that answers with `last`, unless that is lopsided or a step is idle."""
        program = cm.parse_program("\n".join([*lines, OUTPUT.format(last)]))
        trace = program.run(self.batch)
        answer = trace[last][self.cells]
        has_count = any(step.expr.has(s.Count) for step in program.steps)
        if not has_count or not 0.15 < answer.mean() < 0.85:
            return None
        # Each plain step, given values from elsewhere, must move a few of the answers.
        for step in (x for x in program.steps if not x.indices):
            moved = trace.override({step.name: np.roll(trace[step.name], 101)})[last][self.cells]
            if np.mean(moved != answer) < 0.03:
                return None
        return program

    def add(self, letter: str, text: str, indices: str = "") -> str:
        """A step that is already there is used again."""
        name = self.names.setdefault(text, f"{letter}{len(self.lines)}")
        if name != f"{letter}{len(self.lines)}":
            return name
        ranges = f" for {indices} in Sigma" if indices else ""
        self.lines.append(f"{name}{f'[{indices}]' if indices else ''} := {text}{ranges}")
        return name

    def token(self) -> str:
        return f"Q_{self.rng.choice(self.letters)}"

    def body(self, depth: int) -> str:
        if depth <= 1 or self.rng.random() < 0.6:
            return self.token()
        inner = self.boolean(depth - 1, 0)
        return f"({self.token()} and {inner})" if self.rng.random() < 0.5 else inner

    def count(self, depth: int, nested: bool = True) -> str:
        rng, roll = self.rng, self.rng.random()
        if nested and roll < 0.2:
            a, b = self.count(depth, False), self.count(depth, False)
            forms = [f"{a} - {b}", f"{a} + {b}", f"2 * {a} - {b}", f"max({a}, {b})"]
            return self.add("N", rng.choice([*forms, f"{self.token()} ? {a} : {b}"]))
        window = rng.choice(["j <= i"] * 4 + ["j < i", f"j <= i, j >= i - {rng.randint(1, 4)}"])
        return self.add("C", f"#[{window}] {self.body(depth)}")

    def boolean(self, depth: int, room: int) -> str:
        rng, roll = self.rng, self.rng.random()
        if room and roll < 0.5:
            parts = [self.boolean(depth, room - 1), self.boolean(depth, 0)]
            parts[1] = rng.choice([parts[1], f"not {parts[1]}", f"({parts[1]} or {self.token()})"])
            return self.add("B", f" {rng.choice(['and', 'or'])} ".join(parts))
        kind = rng.choices(["back", "period", "threshold", "compare", "family"], [3, 1, 4, 2, 1])[0]
        if kind == "back":
            return self.add("P", f"#[j = i - {rng.randint(1, 3)}] {self.body(depth)} >= 1")
        if kind == "period":
            modulus = rng.randint(2, 4)
            return self.add("E", f"i % {modulus} == {rng.randrange(modulus)}")
        if kind == "family":
            family = self.add("F", f"#[j = i - {rng.randint(1, 2)}] Q[x] >= 1", "x")
            if depth > 1 and rng.random() < 0.5:
                family = self.add("G", f"#[j <= i] (Q_a and {family}[x])", "x")
                return self.add("B", f"any x in Sigma: Q[x] and {family}[x] >= 1")
            return self.add("B", f"any x in Sigma: Q[x] and {family}[x]")
        count, op = self.count(depth), rng.choice([">=", ">", "<", "<="])
        if kind == "compare":
            return self.add("B", f"{count} {op} {self.count(depth, False)}")
        values = cm.parse_program("\n".join(self.lines)).run(self.batch)[count][self.cells]
        return self.add("B", f"{count} {op} {int(np.quantile(values, rng.uniform(0.3, 0.7)))}")
