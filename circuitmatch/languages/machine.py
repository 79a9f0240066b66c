"""An automaton as a program sees it: with the current token, a period and a window."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from circuitmatch.languages.automaton import Automaton, components

MAX_EDGES = 8_000
SMALL = 300
"""The most edges of a machine that is larger than it must be, for a simpler program's sake."""
NO_LETTER = -1
"""What a window holds before the string's start."""


class TooLarge(Exception):
    """A machine, or the work on one, is past its limit."""


class Situation(NamedTuple):
    """A state of the machine. Nothing is left to find out in a sink, which forgets the rest."""

    state: int
    """The first of the automaton's states that move alike. The current token tells those apart."""
    phase: int | None
    """The position, modulo the period."""
    recent: tuple[int, ...] | None
    """The last letters, the latest first. A machine that forgets may have fewer than its window."""


class Edge(NamedTuple):
    source: int
    letter: int
    target: int
    reached: int
    """The automaton's state after it."""


@dataclass(frozen=True)
class Machine:
    automaton: Automaton
    letters: tuple[tuple[str, ...], ...]
    """Letters that move every state alike are one letter here."""
    period: int
    window: int
    situations: tuple[Situation, ...]
    edges: tuple[Edge, ...]
    """In order of source and letter. The sources are in the order of their shortest strings."""

    @classmethod
    def of(
        cls,
        automaton: Automaton,
        period: int = 1,
        window: int = 0,
        most_edges: int = MAX_EDGES,
        forgets: bool = False,
    ) -> "Machine":
        """With `forgets`, it keeps only as many of the last letters as the state depends on."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for letter, column in enumerate(zip(*automaton.moves, strict=True)):
            groups.setdefault(column, []).append(letter)
        first = {row: state for state, row in reversed(list(enumerate(automaton.moves)))}

        kept = _forgetting(automaton, list(groups)) if forgets else tuple

        def situation(state: int, phase: int, recent: tuple[int, ...]) -> Situation:
            row = automaton.moves[state]
            if all(automaton.moves[x] == row for x in row) and len(set(row)) == 1:
                return Situation(first[row], None, None)
            return Situation(first[row], phase % period, kept(recent[:window]))

        def moves(now: Situation) -> Iterator[tuple[Situation, int]]:
            for letter, column in enumerate(groups):
                recent = (letter, *(now.recent or ()))
                yield situation(column[now.state], (now.phase or 0) + 1, recent), column[now.state]

        situations, edges = _explore(situation(0, 0, (NO_LETTER,) * window), moves, most_edges)
        letters = tuple(tuple(automaton.alphabet[k] for k in x) for x in groups.values())
        return cls(automaton, letters, period, window, tuple(situations), edges)

    def unfolded(self, most_edges: int, sinks: bool) -> "Machine":
        """Return the machine with a copy of each component for every way of getting there.

        A count then has one value in a state more often, which can save a level of counts.
        """

        def moves(key: tuple[int, tuple[Edge, ...]]) -> Iterator[tuple[Any, int]]:
            for edge in self.leaving(key[0]):
                route = key[1]
                if self.is_sink(edge.target) and not sinks:
                    route = ()
                elif self.component_of[edge.source] != self.component_of[edge.target]:
                    route = (*route, edge)
                yield (edge.target, route), edge.reached

        keys, edges = _explore((0, ()), moves, most_edges)
        return replace(self, situations=tuple(self.situations[x] for x, _ in keys), edges=edges)

    def leaving(self, source: int) -> tuple[Edge, ...]:
        return self.edges[source * len(self.letters) : (source + 1) * len(self.letters)]

    def is_sink(self, source: int) -> bool:
        return all(edge.target == source for edge in self.leaving(source))

    @cached_property
    def components(self) -> list[list[int]]:
        return components(len(self.situations), ((x.source, x.target) for x in self.edges))

    @cached_property
    def component_of(self) -> dict[int, int]:
        return {state: k for k, states in enumerate(self.components) for state in states}

    @cached_property
    def inside(self) -> list[list[int]]:
        """For each component, the numbers of the edges that stay in it."""
        found: list[list[int]] = [[] for _ in self.components]
        for k, edge in enumerate(self.edges):
            if self.component_of[edge.source] == self.component_of[edge.target]:
                found[self.component_of[edge.source]].append(k)
        return found

    @cached_property
    def shortest(self) -> list[tuple[str, ...]]:
        """For each edge, a shortest string that ends with it."""
        words: dict[int, tuple[str, ...]] = {0: ()}
        found = []
        for edge in self.edges:
            found.append((*words[edge.source], self.letters[edge.letter][0]))
            words.setdefault(edge.target, found[-1])
        return found


def _forgetting(
    automaton: Automaton, columns: list[tuple[int, ...]]
) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """Return a function that cuts the last letters short where they settle the state.

    They do so if all walks with them inside one component end in states that move alike.
    """
    edges = ((x, y) for x, row in enumerate(automaton.moves) for y in row)
    parts = [set(x) for x in components(len(automaton), edges) if len(x) > 1]

    @cache
    def ends(recent: tuple[int, ...]) -> list[set[int]]:
        if not recent:
            return parts
        if recent[-1] == NO_LETTER:
            return []
        pairs = zip(ends(recent[1:]), parts, strict=True)
        return [{columns[recent[0]][x] for x in states} & part for states, part in pairs]

    @cache
    def kept(recent: tuple[int, ...]) -> tuple[int, ...]:
        for size in range(len(recent)):
            if all(len({automaton.moves[x] for x in y}) < 2 for y in ends(recent[:size])):
                return recent[:size]
        return recent

    return kept


def _explore(
    start: Hashable, moves: Callable[[Any], Iterator[tuple[Any, int]]], most_edges: int
) -> tuple[list[Any], tuple[Edge, ...]]:
    numbers, keys, edges = {start: 0}, [start], []
    for source, key in enumerate(keys):
        for letter, (target, reached) in enumerate(moves(key)):
            if target not in numbers:
                numbers[target] = len(keys)
                keys.append(target)
            edges.append(Edge(source, letter, numbers[target], reached))
        if len(edges) > most_edges:
            raise TooLarge
    return keys, tuple(edges)
