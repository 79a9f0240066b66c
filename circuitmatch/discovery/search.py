"""From the steps that a model computes to programs that give its outputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.data.vocab import is_special
from circuitmatch.discovery import families
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.families import LETTER, X
from circuitmatch.discovery.features import Feature, word
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.synthesis import Marks, Pool, Query, Tests
from circuitmatch.discovery.tuning import RARE_TOKEN
from circuitmatch.discovery.writing import Draft, assemble

_MOST_CLASSES = 8
_MOST_TESTS = 8
_FAMILY_ROWS, _FAMILY_CELLS = 200_000, 3_000
_MOST_PLAIN = 150
"""Plain tests that a formula over families may use."""


class Searcher:
    """Writes programs from one set of steps, with any of them left out. The `given` steps are
    families, and those of the `pool` are plain. `mends_all` is as in a `Query`."""

    def __init__(
        self, seen: Observed, pool: Pool, given: list[Feature], width: int, mends_all: bool = True
    ) -> None:
        self._seen, self._pool, self._families, self._width = seen, pool, given, width
        self._mends_all = mends_all
        tokens = ["true"] if seen.readout.mode == "label" else seen.readout.names.tokens
        said = seen.said(tokens)
        common = (x for x in said if said[x].sum() >= RARE_TOKEN * len(seen.cells) or x == "true")
        order = sorted(common, key=lambda x: (not is_special(x), -said[x].sum()))
        self._said, self._every = {x: said[x] for x in order}, said

    @property
    def styles(self) -> list[bool]:
        """Whether to say the same of every symbol, or something of each: the likelier first."""
        letters = sum(x in self._seen.batch.vocab and not is_special(x) for x in self._said)
        if self._seen.readout.mode == "label" or letters < 2:
            return [False]
        return [True] if letters > _MOST_CLASSES else [False, True]

    @property
    def has_symmetry(self) -> bool:
        """Whether a family could be shorter than a line for each letter."""
        return sum(map(self._is_letter, self._said)) > 2

    def drafts(
        self, as_family: bool, banned: frozenset[Feature], budget: Budget, most: int = _MOST_TESTS
    ) -> Iterator[Draft]:
        """Yield one program, with its intermediate steps named and then without.

        Each of its formulas joins at `most` this many tests.
        """
        seen, pool, mode = self._seen, self._pool, self._seen.readout.mode
        said = {x: y for x, y in self._said.items() if not self._is_letter(x) or not as_family}
        care, used = seen.batch.mask(seen.cells), list[Feature]()
        outputs, earlier = list[s.Output](), list[s.Expr]()
        if as_family:
            self._closure  # noqa: B018  It adds the plain tests of families to the pool.
        if mode == "token" and len(said) == 2 and not as_family:
            # The rarer of two answers usually has the test that reads best.
            said = dict(reversed(said.items()))
        for n, (token, target) in enumerate(said.items()):
            left = len(said) - n + as_family
            expr: s.Expr = s.Truth(True)
            if mode != "token" or left > 1:
                own = budget.share(1 / min(left, 2))
                query = Query(target, care, own, self._width, most, banned, used, self._mends_all)
                found, _ = pool.explain(query)
                used.append(self._named(found, token))
                expr = used[-1].ref()
            outputs.append(s.Output(s.Symbol(token), s.Logic("and", (*earlier, expr))))
            if mode == "token":
                earlier, care = [*earlier, s.Not(expr)], care & ~target
        if as_family:
            used.append(self._answer(care, banned, used, budget, most))
            letters = used[-1].values.reshape(len(self._closure[0]), -1)
            guards = earlier if letters[~care[self._closure[0]]].any() else []
            outputs.append(s.Output(X, s.Logic("and", (*guards, used[-1].ref(X))), LETTER))
        if not used:
            used = [self._named(Feature(s.Truth(True), (), care, 0), "")]
            token = next(iter(said), seen.readout.names.tokens[0])
            outputs = [s.Output(s.Symbol(token), used[0].ref() if said else s.Not(used[0].ref()))]
        named, terse = (assemble(seen.frame, outputs, used, x) for x in (False, True))
        yield from (replace(named, terse=terse.program), terse)

    def _is_letter(self, token: str) -> bool:
        return token in self._seen.batch.vocab and not is_special(token)

    def _named(self, found: Feature, token: str) -> Feature:
        """Give a test a name, so that it becomes a step if it is the label or is read twice."""
        is_label = self._seen.readout.mode == "label"
        if found.hint and not found.is_optional and not is_label:
            return found
        hint = "ACCEPT" if is_label else f"SAY_{word(token)}" if token else "ALWAYS"
        says = "the label" if is_label else f"whether to predict {token}" if token else ""
        return Feature(found.ref(), (found,), found.values, 0, hint, says, is_optional=True)

    @cached_property
    def _closure(self) -> tuple[np.ndarray, list[Feature]]:
        """Some scored cells, and the Boolean families there."""
        batch, pool, cells = self._seen.batch, self._pool, self._seen.cells
        cells = cells[: np.clip(_FAMILY_ROWS // len(batch.vocab), 1, _FAMILY_CELLS)]
        found = families.closure(self._families, self._seen.cells, batch.vocab.sigma)
        special = [k for k in np.unique(batch.symbols) if not batch.vocab.sigma[k]]
        for family in found:
            tests = [families.nonempty(family, batch.vocab.sigma)]
            if not family.indices[0].in_sigma:
                tests += [families.member(family, batch, k) for k in special]
            for test in tests:
                values = np.zeros(len(batch.symbols), bool)
                values[self._seen.cells], test.values = test.values, values
                pool.add(test)
        return cells, found

    @cached_property
    def _members(self) -> Tests:
        """Each row is a cell and a letter."""
        (cells, found), sigma, tests = self._closure, self._seen.batch.vocab.sigma, Tests((X,))
        for family in found:
            tests.add_test(family, family.values[: len(cells), sigma].ravel())
        for test in sorted(self._pool.tests, key=lambda x: x.cost - _is_general(x))[:_MOST_PLAIN]:
            tests.add_test(test, test.values[cells].repeat(sigma.sum()))
        return tests

    def _answer(
        self,
        care: Marks,
        banned: frozenset[Feature],
        paid: list[Feature],
        budget: Budget,
        most: int,
    ) -> Feature:
        cells, vocab = self._closure[0], self._seen.batch.vocab
        never = np.zeros(len(care), bool)
        letters = (x for x in vocab.tokens if not is_special(x))
        target = np.stack([self._every.get(x, never)[cells] for x in letters], 1).ravel()
        rows = care[cells].repeat(vocab.sigma.sum())
        query = Query(target, rows, budget, self._width, most, banned, paid)
        found, _ = self._members.explain(query)
        says = "the letter to predict"
        return replace(found, hint="NEXT", says=says, indices=(LETTER,), is_optional=True)


def _is_general(test: Feature) -> bool:
    """Return whether a test names no letter, as suits outputs that treat all letters alike."""
    symbols = (z for x in test.lineage for y in x.expr.walk() for z in y.symbols)
    return all(x.is_index or is_special(x.name) for x in symbols)
