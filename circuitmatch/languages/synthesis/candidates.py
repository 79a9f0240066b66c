"""The sums that may tell more cases apart, given the checks in stock.

A *flag* counts cases that cannot occur in some early part of the machine, so it is positive
once that part is left. A *balance* has one value in each state of a component and of all that
lead to it. These two suffice for every machine that meets the criterion.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float

from circuitmatch.languages.criterion import null_space
from circuitmatch.languages.synthesis.covers import Stock
from circuitmatch.languages.synthesis.ranges import CaseSet, members, packed
from circuitmatch.languages.synthesis.sketch import Cover

Weights = Float[np.ndarray, "case"]
"""What each case is to add, and NaN where that does not matter."""

_CONDITIONS = 8
"""How many of the cheapest checks are tried as the one condition on a balance's letters."""
_MAX_CLASSES = 600


class SumCandidates:
    def __init__(self, stock: Stock) -> None:
        self._stock, self._machine = stock, stock.machine
        self._targets = np.array([*(x.target for x in stock.machine.edges), -1])

    def __iter__(self) -> Iterator[Weights]:
        machine, letters = self._machine, [x.letter for x in self._machine.edges]
        if not self._stock.sums:
            for letter in range(len(machine.letters)):
                yield np.append(np.equal(letters, letter), np.nan)
            yield np.append(np.ones(len(letters)), np.nan)
        for part in self._early_parts:
            yield from self._flag(part)
        for part in self._pasts:
            cases = list(members(part))
            for classes in self._classes(part, cases):
                yield from self._balances(cases, classes)

    @cached_property
    def _ancestors(self) -> list[set[int]]:
        """For each component, itself and those that lead to it."""
        machine = self._machine
        found = [{k} for k in range(len(machine.components))]
        for k, states in enumerate(machine.components):
            targets = {machine.component_of[x.target] for y in states for x in machine.leaving(y)}
            for target in targets:
                found[target] |= found[k]
        return found

    @cached_property
    def _early_parts(self) -> list[CaseSet]:
        """For each component, the edges of its past with and without it, and all but its future."""
        every, parts = range(len(self._ancestors)), []
        self._stock.spend(len(every) ** 2)
        for k in reversed(every):
            not_after = {x for x in every if k not in self._ancestors[x]}
            parts += [not_after, self._ancestors[k], self._ancestors[k] - {k}]
        automaton = self._machine.automaton
        alive = [x.reached != automaton.dead for x in self._machine.edges]
        open_ = [not self._machine.is_sink(x.target) for x in self._machine.edges]
        whole = [packed(np.array(alive)), packed(np.array(open_))]
        return list(dict.fromkeys([*whole, *map(self._edges_into, parts)]))

    @cached_property
    def _pasts(self) -> list[CaseSet]:
        """The edges of each component's past, unless a later state only adds a step to it."""
        machine, parts = self._machine, []
        for k, states in enumerate(machine.components):
            later = [machine.component_of[x.target] for x in machine.leaving(states[0])]
            is_midway = not machine.inside[k] and any(not machine.inside[x] for x in later)
            if not is_midway and not machine.is_sink(states[0]):
                parts.append(self._ancestors[k])
        whole = set().union(*parts)
        return [x for x in dict.fromkeys(map(self._edges_into, [whole, *parts[::-1]])) if x]

    def _edges_into(self, part: set[int]) -> CaseSet:
        states = [x for k in part for x in self._machine.components[k]]
        return packed(np.isin(self._targets, states))

    def _flag(self, part: CaseSet) -> Iterator[Weights]:
        """Count the first case on each path that the checks tell from all of the part's."""
        machine, stock = self._machine, self._stock
        stock.spend(len(machine.edges))
        weights = np.where(stock.ranges.unpacked(part), 0, np.nan)
        seen, queue = {0}, [0]
        for state in queue:
            for case, edge in enumerate(machine.leaving(state), state * len(machine.letters)):
                if not stock.confused[case] & part:
                    weights[case] = 1
                elif edge.target not in seen:
                    seen.add(edge.target)
                    queue.append(edge.target)
        if part and (weights == 1).any():
            yield weights

    def _classes(self, part: CaseSet, cases: list[int]) -> Iterator[Sequence[Hashable]]:
        """Yield groupings of the cases, from those by letter to the finest that checks allow."""
        stock = self._stock
        letters = [self._machine.edges[x].letter for x in cases]
        yield letters
        conditions: dict[CaseSet, float] = {}
        stock.spend(len(stock.checks))
        for check in stock.checks:
            true, false = (x & part for x in stock.ranges.check(check))
            if true and false and true | false == part:
                price = stock.price([Cover(((check,),))])
                conditions[min(true, false)] = min(price, conditions.get(min(true, false), price))
        for side in sorted(conditions, key=lambda x: conditions[x])[:_CONDITIONS]:
            yield [(x, side >> case & 1) for x, case in zip(letters, cases, strict=True)]
        finest: dict[int, int] = {}
        for case in cases:
            waiting = 0 if case in finest else 1 << case
            group = 0
            while waiting:
                other = next(members(waiting))
                finest[other], group = case, group | 1 << other
                waiting = (waiting | stock.confused[other] & part) & ~group
        yield [finest[x] for x in cases]

    def _balances(self, cases: list[int], classes: Sequence[Hashable]) -> Iterator[Weights]:
        """Yield weights of the classes under which all paths to a state add up to the same."""
        column = {x: k for k, x in enumerate(dict.fromkeys(classes))}
        if len(column) > _MAX_CLASSES:
            return
        self._stock.spend(len(cases) + len(column) ** 2)
        paths, loops = {0: np.zeros(len(column), np.int64)}, [np.zeros(len(column), np.int64)]
        for case, label in zip(cases, classes, strict=True):
            edge = self._machine.edges[case]
            path = paths[edge.source].copy()
            path[column[label]] += 1
            loops.append(path - paths.setdefault(edge.target, path))
        equations = np.array(loops)
        basis = [x for x in null_space(equations.T @ equations) if max(map(abs, x)) < 10**6]
        states = np.array(list(paths.values()))
        vectors = [np.array(x) * (1 if (states @ x).sum() >= 0 else -1) for x in basis]
        if len(vectors) > 1:
            vectors.append(np.sum(vectors, 0))
        for vector in vectors:
            weights = np.full(len(self._targets), np.nan)
            weights[cases] = vector[[column[x] for x in classes]]
            yield weights
