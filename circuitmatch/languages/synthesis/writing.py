"""From a sketch to the text of a program, with names and comments."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from circuitmatch.data.vocab import quote
from circuitmatch.languages.synthesis.ranges import CountRanges, members
from circuitmatch.languages.synthesis.search import Solution
from circuitmatch.languages.synthesis.sketch import (
    CURRENT,
    Check,
    Cover,
    Measure,
    Term,
    factored,
    written_checks,
)

_EXAMPLES = 3
_COMMENT_COLUMN = 52


class Script:
    """`steps` are the lines that define the counts. `test` writes what reads them."""

    def __init__(self, solution: Solution) -> None:
        self._machine, self._sketch = solution.machine, solution.sketch
        self._automaton, self._ranges = solution.machine.automaton, CountRanges(solution.machine)
        self.steps: list[tuple[str, str, str]] = []
        """A name, an expression and a comment."""
        self._named: dict[str, str] = {}
        self._sums: dict[Measure, str] = {}
        self._taken = Counter[str]()
        used = self._sketch.measures()
        self._readers = Counter(
            (x.kind, body) for x in used if x.is_sum for _, body in self._sketch.sums[x.number]
        )
        for number, total in self._sketch.sums.items():
            self._ranges.define(number, total)
            for measure in (Measure("now", number), Measure("before", number)):
                if measure in used:
                    self._sums[measure] = self._sum(measure)

    def test(self, cover: Cover, position: str = "i") -> str:
        return self._joined(cover.terms, cover.is_negated, position)[0]

    def lines(self, last: Sequence[tuple[str, str, str]] = ()) -> list[str]:
        """Return the steps, and these after them, with each comment beside its step or above it."""
        steps = [*self.steps, *last]
        width = max((len(name) for name, _, _ in steps), default=0)
        codes = [f"{name:{width}} := {expr}" for name, expr, _ in steps]
        column = max((len(x) for x in codes if len(x) <= _COMMENT_COLUMN), default=0)
        lines = []
        for code, (_, _, comment) in zip(codes, steps, strict=True):
            if not comment:
                lines.append(code)
            elif len(code) <= column and column + len(comment) <= 95:
                lines.append(f"{code:{column}}  // {comment}")
            else:
                lines += [f"// {comment}", code]
        return lines

    def _sum(self, measure: Measure) -> str:
        total = self._sketch.sums[measure.number]
        window, suffix = ("j <= i", "") if measure.kind == "now" else ("j < i", "_BEFORE")
        if len(total) == 1 and total[0][0] == 1:
            return self._step(*self._count(total[0][1], window, suffix, measure))
        # A sum with counts of its own can stay in their head. One that shares them needs an MLP.
        text, is_shared = "", any(self._readers[measure.kind, body] > 1 for _, body in total)
        for weight, body in total:
            count = self._count(body, window, suffix, None)
            name = f"({count[1]})" if is_shared else self._step(*count)
            part = name if abs(weight) == 1 else f"{abs(weight)} * {name}"
            text += f" {'+' if weight > 0 else '-'} {part}"
        values = self._values(measure)
        is_depth = sorted(x for x, _ in total) == [-1, 1] and len(values) > 2 and min(values) >= 0
        shown = [f"{value} {self._after(case)}" for value, case in values.items()]
        comment = f"It is {', '.join(shown[:_EXAMPLES])}{', and so on' * (len(shown) > _EXAMPLES)}."
        name = ("DEPTH" if is_depth else "BALANCE") + suffix
        return self._step(name, text.removeprefix(" + ").strip(), comment)

    def _count(
        self, body: Cover, window: str, suffix: str, alone: Measure | None
    ) -> tuple[str, str, str]:
        """Return the step for one count. `alone` is its measure, if it is a sum by itself."""
        checks, true = written_checks(body.terms), self._ranges.cover(body).true
        edges = [x for x in members(true) if x < len(self._machine.edges)]
        if body.measures <= {CURRENT}:
            groups = sorted({self._machine.edges[x].letter for x in edges})
            letters = [x for k in groups for x in self._machine.letters[k]]
            if len(letters) == len(self._automaton.alphabet):
                return "LENGTH", f"#[{window}] true", "The number of letters so far."
            name = self._lettered("COUNT", letters)
            return name, f"#[{window}] {_atom(self.test(body, 'j'))}", ""
        edges.sort(key=lambda x: self._machine.edges[x].reached == self._automaton.dead)
        example = self._automaton.spell(self._machine.shortest[edges[0]]) if edges else ""
        possible = ~self._ranges.unpacked(self._ranges.cover(body).false)[:-1]
        reached = {self._machine.edges[x].reached for x in np.flatnonzero(possible)}
        if alone and reached == {self._automaton.dead}:
            names, comment = ("WRONG", "ERRORS"), f"No member starts like this, such as {example}."
        else:
            names = "EVENT", "SEEN" if alone and self._is_flag(alone) else "EVENTS"
            comment = f"It holds at the end of {example}, for instance." if edges else ""
        text = self.test(body)
        if len(checks) == 1 and text in self._named.values():
            return names[1] + suffix, f"#[{window}] {text}", comment
        event = self._step(names[0], text, comment)
        name = names[1] + event.removeprefix(names[0]) if event.startswith(names[0]) else names[1]
        return name + suffix, f"#[{window}] {event}", ""

    def _is_flag(self, measure: Measure) -> bool:
        covers = [*self._sketch.outputs, *(y for x in self._sketch.sums.values() for _, y in x)]
        checks = (x for cover in covers for term in cover.terms for x in term)
        return all(self._bound(x)[1] == 0 for x in checks if x.measure == measure)

    def _values(self, measure: Measure) -> dict[int, int]:
        """Return the values that a sum has on prefixes of members, each with its first case."""
        low, high = self._ranges.spans[Measure("now", measure.number)]
        values = {0: len(self._machine.edges)}
        for case, edge in enumerate(self._machine.edges):
            if low[case] == high[case] and edge.reached != self._automaton.dead:
                values.setdefault(int(low[case]), case)
        return values

    def _after(self, case: int) -> str:
        if case == len(self._machine.edges):
            return "at the start"
        return f"after {self._automaton.spell(self._machine.shortest[case])}"

    def _step(self, name: str, expr: str, comment: str) -> str:
        """Add a step, unless one has this expression, and return its name."""
        if expr not in self._named:
            while self._taken[name]:
                stem = name.rstrip("0123456789").removesuffix("_")
                self._taken[stem] += 1
                name = f"{stem}_{self._taken[stem]}"
            self._taken[name] += 1
            self._named[expr] = name
            self.steps.append((name, expr, comment))
        return self._named[expr]

    def _lettered(self, stem: str, letters: Sequence[str]) -> str:
        others = [x for x in self._automaton.alphabet if x not in letters]
        words = ["not", *others] if len(letters) > max(len(others), 2) else letters
        name = "_".join([stem, *words])
        return name if name.isascii() and name.isidentifier() and len(name) < 24 else stem

    def _joined(self, terms: Sequence[Term], is_negated: bool, position: str) -> tuple[str, str]:
        """Return a disjunction or its negation, and the outermost operator of that text."""
        outer, inner = ("and", "or") if is_negated else ("or", "and")
        parts = []
        for common, rest in factored(terms):
            factors = [self._check(x.opposite() if is_negated else x, position) for x in common]
            factors += [self._joined(rest, is_negated, position)] if rest else []
            parts.append(_combined(inner, factors))
        return _combined(outer, parts)

    def _check(self, check: Check, position: str) -> tuple[str, str]:
        measure, op, value = check
        if measure.is_sum:
            op, value = self._bound(check)
            return f"{self._sums[measure]} {op} {value}", ""
        if measure.kind == "phase":
            if op == "!=" and measure.number == 2:
                op, value = "==", 1 - value
            return f"{position} % {measure.number} {op} {value}", ""
        letters = self._machine.letters[value]
        text, top = _combined("or", [(f"Q[{quote(x)}]", "") for x in letters])
        if back := measure.number:
            name = self._lettered("PRED" if back == 1 else f"PRED{back}", letters)
            text, top = self._step(name, f"#[j = i - {back}] {_atom(text)} >= 1", ""), ""
        return (text, top) if op == "==" else (f"not {_atom(text)}", "")

    def _bound(self, check: Check) -> tuple[str, int]:
        """Return a check of a sum as people write it: `== 0`, `> 0`, `< 0`, `> 4`."""
        never_negative = all(weight > 0 for weight, _ in self._sketch.sums[check.measure.number])
        if never_negative and check[1:] in (("<=", 0), ("!=", 0)):
            return ("==" if check.op == "<=" else ">"), 0
        if check.op in ("==", "!=") or (check.value == 0 and not never_negative):
            return check.op, check.value
        return (">", check.value - 1) if check.op == ">=" else ("<", check.value + 1)


def _combined(op: str, parts: list[tuple[str, str]]) -> tuple[str, str]:
    if not parts:
        return "true" if op == "and" else "false", ""
    if len(parts) == 1:
        return parts[0]
    return f" {op} ".join(x if top in ("", op) else f"({x})" for x, top in parts), op


def _atom(text: str) -> str:
    return f"({text})" if " " in text else text
