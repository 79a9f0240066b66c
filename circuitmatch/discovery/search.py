"""From candidate steps to programs that give the model's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.discovery import families, formulas
from circuitmatch.discovery.features import Feature, assemble, steps_of, word
from circuitmatch.discovery.observed import Clock, Observed
from circuitmatch.discovery.proposals import Proposals
from circuitmatch.vocab import is_special

_MOST_CLASSES = 8
_FAMILY_ROWS = 1_000
_RARE = 0.002
"""A token that the model predicts less often than this is taken for a slip."""


@dataclass(frozen=True)
class Effort:
    depth: int
    keep: int
    width: int


EFFORTS = (Effort(1, 6, 2), Effort(2, 7, 3), Effort(2, 14, 6), Effort(3, 10, 8))


@dataclass(frozen=True)
class Draft:
    program: Program
    gathered: tuple[Feature, ...]
    """Its steps that count or test the position: what another algorithm would do without."""


class Searcher:
    """Proposes steps once, and then writes programs with any of them left out."""

    def __init__(self, seen: Observed, effort: Effort, given: list[Feature], clock: Clock) -> None:
        self._seen, self._effort = seen, effort
        proposals = Proposals(seen, effort.keep, given)
        for depth in range(effort.depth):
            if clock.left or not depth:
                proposals.deepen()
        self._tests = sorted(proposals.tests, key=lambda x: x.cost)
        self._bits = np.stack([formulas.pack(x.data[seen.cells]) for x in self._tests])
        self.numbers = proposals.numbers
        tokens = ["true"] if seen.readout.mode == "label" else seen.readout.names.tokens
        said = {token: seen.says(token) for token in tokens}
        common = (token for token in tokens if said[token].mean() >= _RARE or token == "true")
        self._said = {token: said[token] for token in sorted(common, key=lambda x: -said[x].sum())}
        self._family: tuple[Observed, list[Feature], formulas.Bits] | None = None

    @property
    def styles(self) -> list[bool]:
        """Whether to say the same of every symbol, or something of each: the likelier first."""
        letters = sum(not is_special(token) for token in self._said)
        if self._seen.readout.mode == "label" or self._seen.frame.classes or letters < 2:
            return [False]
        return [True] if letters > _MOST_CLASSES else [False, True]

    def draft(self, as_family: bool, banned: frozenset[Feature], clock: Clock) -> Draft:
        seen, said = self._seen, dict(self._said)
        tests, bits = self._tests, self._bits
        outputs: list[s.Output] = []
        used: list[Feature] = []
        exclusive, care = seen.readout.mode == "token", np.ones(len(seen.cells), bool)
        if as_family:
            used.append(self._answer_family(banned, clock))
            outputs.append(s.Output(families.A, used[0].ref(families.A), families.ANSWER))
            said = {token: x for token, x in said.items() if is_special(token)}
            extra = list(families.uses_of(used[0], seen))
            tests = [*tests, *extra]
            bits = np.concatenate([bits, [formulas.pack(x.data[seen.cells]) for x in extra]])
            exclusive = False
        earlier: list[s.Expr] = []
        for n, (token, target) in enumerate(said.items()):
            expr: s.Expr = s.Truth(True)
            if not exclusive or n < len(said) - 1:
                hint = "ACCEPT" if seen.readout.mode == "label" else f"SAY_{word(token)}"
                found = self._formula(
                    tests, bits, target, care, banned, used, clock.share(1 / min(len(said) - n, 2))
                )
                must_be_step = seen.readout.mode == "label" or (exclusive and not found.hint)
                used.append(_as_step(found, hint) if must_be_step else found)
                expr = used[-1].ref()
            parts = [*map(s.negate, earlier), *[expr] * (expr != s.Truth(True) or not earlier)]
            outputs.append(
                s.Output(
                    s.Symbol(token), parts[0] if len(parts) == 1 else s.Logic("and", tuple(parts))
                )
            )
            if exclusive:
                earlier, care = [*earlier, expr], care & ~target
        if not steps_of(used):
            outputs = outputs or [s.Output(s.Symbol(seen.readout.names.tokens[0]), s.Truth(False))]
            shared = max(outputs, key=lambda x: not isinstance(x.expr, s.Truth))
            used = [Feature(shared.expr, hint=f"SAY_{word(shared.token.name)}")]
            same = {s.negate(shared.expr): s.negate(used[0].ref()), shared.expr: used[0].ref()}
            outputs = [replace(x, expr=same.get(x.expr, x.expr)) for x in outputs]
        gathered = (x for x in steps_of(used) if x.expr.has(s.Count) or x.expr.has(s.Periodic))
        return Draft(assemble(seen.frame, outputs, used), tuple(gathered))

    def alternatives(self, as_family: bool, first: Draft, clock: Clock) -> Iterator[Draft]:
        """Other algorithms: with no count at all, or without some gathering steps of the first."""
        counts = frozenset(y for x in self._tests for y in x.lineage if y.expr.has(s.Count))
        bans = [*[counts] * (not as_family), frozenset(first.gathered)]
        for banned in dict.fromkeys([*bans, *(frozenset([x]) for x in first.gathered[:4])]):
            if not banned.isdisjoint(first.gathered) and clock.left:
                yield self.draft(as_family, banned, clock.share(0.5))

    def _formula(
        self,
        tests: list[Feature],
        bits: formulas.Bits,
        target: np.ndarray,
        care: np.ndarray,
        banned: frozenset[Feature],
        used: list[Feature],
        clock: Clock,
        member: tuple[s.Symbol, ...] = (),
    ) -> Feature:
        """A test is paid for in errors, and what the program already has comes free."""
        paid = {x for feature in used for x in feature.lineage}
        unit = max(1.0, min(target[care].sum(), (~target[care]).sum()) / 600)
        costs = np.array([0.3 + sum(y.own_cost for y in x.lineage if y not in paid) for x in tests])
        allowed = np.flatnonzero([banned.isdisjoint(x.lineage) for x in tests])
        order = allowed[np.argsort(costs[allowed], kind="stable")]
        rows = order[
            list({bits[k].tobytes(): n for n, k in reversed(list(enumerate(order)))}.values())
        ]
        formula = formulas.Search(bits[rows], unit * costs[rows], target, care).best(
            self._effort.width, clock
        )

        def written(part: formulas.Formula) -> s.Expr:
            if isinstance(part, formulas.Join):
                inner = map(written, part.parts)
                flat = (
                    x.operands if isinstance(x, s.Logic) and x.op == part.op else (x,)
                    for x in inner
                )
                return s.Logic(part.op, tuple(x for some in flat for x in some))
            if isinstance(part, bool):
                return s.Truth(part)
            test = tests[rows[part.number]]
            expr = test.ref(*member[: len(test.indices)])
            return expr if part.holds else s.negate(expr)

        inputs = tuple(tests[rows[k]] for k in formulas.tests_in(formula))
        if isinstance(formula, formulas.Test) and formula.holds:
            return inputs[0]
        return Feature(written(formula), inputs, own_cost=0)

    def _answer_family(self, banned: frozenset[Feature], clock: Clock) -> Feature:
        """Each row is a position and a symbol, so the same search serves."""
        if self._family is None:
            enough = np.searchsorted(self._seen.cells, self._seen.batch.starts) < _FAMILY_ROWS
            few = self._seen.take(np.flatnonzero(enough))
            tests = list(families.answer_tests(few, clock))
            tables = [families.table(x, few) for x in tests]
            for test in (x for x in self._tests if x.cost < 1.5):
                tests.append(test)
                tables.append(np.broadcast_to(test.data[few.cells, None], tables[0].shape))
            sigma = few.batch.vocab.sigma
            self._family = (
                few,
                tests,
                np.stack([formulas.pack(x[:, sigma].ravel()) for x in tables]),
            )
        few, tests, bits = self._family
        letters = np.array(few.batch.vocab.tokens)[few.batch.vocab.sigma]
        target = np.stack([few.says(token) for token in letters], 1).ravel()
        found = self._formula(
            tests, bits, target, np.ones_like(target), banned, [], clock, (families.A,)
        )
        if found.indices:
            return found
        return Feature(found.ref(), (found,), "NEXT", 0, (s.Index(families.A.name),))


def _as_step(feature: Feature, hint: str) -> Feature:
    return feature if feature.hint else Feature(feature.expr, (feature,), hint, 0)
