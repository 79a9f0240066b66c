"""Pairs of strings that pass through two states which counts cannot tell apart."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial

import numpy as np

from circuitmatch.errors import InputError
from circuitmatch.languages.automaton import Automaton
from circuitmatch.languages.machine import Machine

StatePair = tuple[int, int]
"""Of the machine with no period and no window."""
Letters = tuple[int | None, int | None]
"""What each of the two strings reads next. None is nothing."""
Moves = Iterator[tuple[Letters, StatePair]]


class Witness:
    """Two strings share a long start, part for a few letters, and then share a long stretch in
    which their states stay different. A last few letters make one a member and not the other."""

    def __init__(self, automaton: Automaton, confused: Sequence[tuple[int, int]]) -> None:
        self._automaton, self._machine = automaton, Machine.of(automaton)
        place = {x.state: k for k, x in enumerate(self._machine.situations)}
        pairs = [(place[x], place[y]) for x, y in confused]
        self._lasting = self._never_merging(pairs)
        self._pair = next((x for x in pairs if x in self._lasting), pairs[0])
        self._home = self._pair[0], self._pair[0]
        self._fork, self._ending = cache(self._shortest_fork), cache(self._shortest_ending)

    @property
    def states(self) -> tuple[int, int]:
        """The automaton's two states."""
        first, second = (self._machine.situations[x].state for x in self._pair)
        return first, second

    @property
    def suffix(self) -> list[str]:
        """A shortest string that makes a member after one of them only."""
        return [self._machine.letters[x or 0][0] for x, _ in self._ending(self._pair)]

    @property
    def least(self) -> int:
        """The length of the shortest pair."""
        return len(self._entry) + len(self._fork(self._home)) + len(self._ending(self._pair))

    def pair(self, length: int, rng: np.random.Generator) -> tuple[list[str], list[str]]:
        """Return a member and a non-member, as near to this length as they can be from below."""
        if length < self.least:
            raise InputError(f"a pair needs a length of at least {self.least}")
        share = rng.uniform(0.3, 0.7) if self._pair in self._lasting else 1.0
        room = int((length - self.least) * share) + len(self._fork(self._home))
        word = self._entry + self._wander(self._home, room, rng)
        word += self._wander(self._pair, length - len(word), rng)
        groups, picks = self._machine.letters, rng.random(len(word)).tolist()
        first, second = (
            [
                groups[x][int(p * len(groups[x]))]
                for x, p in zip(side, picks, strict=True)
                if x is not None
            ]
            for side in zip(*word, strict=True)
        )
        return (first, second) if self._automaton.accepts(first) else (second, first)

    def _wander(self, pair: StatePair, room: int, rng: np.random.Generator) -> list[Letters]:
        """Walk at random for as long as there is room to finish: with the fork, or the suffix."""
        is_start = pair[0] == pair[1]
        finish = self._fork if is_start else self._ending
        word: list[Letters] = []
        while True:
            options = [
                (letters, target)
                for letters, target in self._inside(pair)
                if (is_start or target in self._lasting) and len(word) + len(finish(target)) < room
            ]
            if not options:
                return word + finish(pair)
            letters, pair = options[rng.integers(len(options))]
            word.append(letters)

    @cached_property
    def _entry(self) -> list[Letters]:
        return _path((0, 0), self._together, self._home.__eq__) or []

    def _shortest_fork(self, start: StatePair) -> list[Letters]:
        """Return two ways to the two states, which are equally long if they can be."""
        even = _path(start, partial(self._apart, is_even=True), self._pair.__eq__)
        return even or _path(start, partial(self._apart, is_even=False), self._pair.__eq__) or []

    def _shortest_ending(self, start: StatePair) -> list[Letters]:
        def telling(pair: StatePair) -> list[Letters]:
            edges = zip(*map(self._machine.leaving, pair), strict=True)
            accepting = self._automaton.accepting
            return [
                (x.letter, y.letter)
                for x, y in edges
                if (x.reached in accepting) != (y.reached in accepting)
            ]

        word, pair = _path(start, self._together, lambda x: bool(telling(x))) or [], start
        for letters in word:
            pair = dict(self._together(pair))[letters]
        return [*word, telling(pair)[0]]

    def _never_merging(self, pairs: list[StatePair]) -> set[StatePair]:
        """Return the pairs from which one string can go on for ever, with the states apart."""
        targets: dict[StatePair, set[StatePair]] = {}
        waiting = list(pairs)
        while waiting:
            if (pair := waiting.pop()) not in targets:
                targets[pair] = {x for _, x in self._inside(pair) if x[0] != x[1]}
                waiting += targets[pair]
        lasting = set(targets)
        while ended := {x for x in lasting if lasting.isdisjoint(targets[x])}:
            lasting -= ended
        return lasting

    def _together(self, pair: StatePair) -> Moves:
        for first, second in zip(*map(self._machine.leaving, pair), strict=True):
            yield (first.letter, second.letter), (first.target, second.target)

    def _inside(self, pair: StatePair) -> Moves:
        part = self._machine.component_of
        for letters, target in self._together(pair):
            if part[target[0]] == part[target[1]] == part[pair[0]]:
                yield letters, target

    def _apart(self, pair: StatePair, is_even: bool) -> Moves:
        sides = []
        for state in pair:
            ways: dict[int, int | None] = {} if is_even else {state: None}
            sides.append({x.target: x.letter for x in self._machine.leaving(state)} | ways)
        yield from self._together(pair)
        for first, x in sides[0].items():
            yield from (((x, y), (first, second)) for second, y in sides[1].items())


def _path(
    start: StatePair, moves: Callable[[StatePair], Moves], is_goal: Callable[[StatePair], bool]
) -> list[Letters] | None:
    paths: dict[StatePair, list[Letters]] = {start: []}
    queue = [start]
    for pair in queue:
        if is_goal(pair):
            return paths[pair]
        for letters, target in moves(pair):
            if target not in paths:
                paths[target] = [*paths[pair], letters]
                queue.append(target)
    return None
