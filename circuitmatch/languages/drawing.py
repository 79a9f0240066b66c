"""Drawing members of a language, and strings that nearly are."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from circuitmatch.languages.automaton import Automaton

States = int
"""A set of states, as the bits of an int."""

_KINDS = {"member": 0.25, "edge": 0.4, "edited": 0.2, "unfinished": 0.1, "random": 0.05}


class Walker:
    """Draws strings of an exact length, as walks that can always still end where they should."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton, self._moves = automaton, automaton.moves
        self._successors = [_bits(set(row)) for row in self._moves]
        self._alive = _bits(x for x in range(len(automaton)) if x != automaton.dead)
        self._accepting = _bits(automaton.accepting)
        self._tables: dict[States, list[States]] = {}
        later = [self._leading_to(1 << x) for x in range(len(automaton))]
        self._is_onward = np.array(
            [[not later[x] >> y & 1 for y in row] for x, row in enumerate(self._moves)]
        )
        """Whether an edge leaves its state for good."""

    def draw(self, rng: np.random.Generator, n: int) -> list[str]:
        """Return a member or a near miss, of `n` letters."""
        kind = list(_KINDS)[bisect_right(list(accumulate(_KINDS.values())), rng.random() * 0.9999)]
        size = len(self._automaton.alphabet)
        if kind == "random":
            return self._spelled(rng.integers(size, size=n).tolist())
        if kind == "edge" and n:
            return self._spelled(self._through_an_edge(n, rng))
        goal = self._alive & ~self._accepting if kind == "unfinished" else self._accepting
        word = self._ending(0, n, goal, rng)
        if kind == "edited" and n:
            # A letter is changed, moved, or taken out while another is put in.
            at, letter = int(rng.integers(n)), int(rng.integers(size))
            taken, edit = word.pop(at), rng.integers(3)
            place = [at, min(at + 1, n - 1), int(rng.integers(n))][edit]
            word.insert(place, taken if edit == 1 else letter)
        return self._spelled(word)

    def _through_an_edge(self, n: int, rng: np.random.Generator) -> list[int]:
        """Take any edge, at any position. After a fatal one, go on as if nothing had happened."""
        dead = self._automaton.dead
        for state in rng.permutation(len(self._moves)).tolist():
            table = self._table(1 << state, n)
            times = [t for t in range(n) if table[t] & 1]
            if times and state != dead:
                break
        else:
            return self._ending(0, n, self._accepting, rng)
        letter = int(rng.integers(len(self._automaton.alphabet)))
        target = self._moves[state][letter]
        if target == dead:
            as_if = [x for x in (state, *self._moves[state]) if x != dead]
            target = as_if[rng.integers(len(as_if))]
        table = self._table(self._accepting, n)
        times = [t for t in times if table[n - 1 - t] >> target & 1] or times
        time = times[rng.integers(len(times))]
        start = self._walk(0, time, self._table(1 << state, n), rng)
        return [*start, letter, *self._ending(target, n - 1 - time, self._accepting, rng)]

    def _ending(self, state: int, n: int, goal: States, rng: np.random.Generator) -> list[int]:
        """Walk to the goal, or else stay alive, or else end a member early and go on at random."""
        for states in (goal, self._alive):
            if (table := self._table(states, n))[n] >> state & 1:
                return self._walk(state, n, table, rng)
        table = self._table(self._accepting, n)
        ends = [t for t in range(n) if table[t] >> state & 1]
        word = self._walk(state, ends[rng.integers(len(ends))], table, rng) if ends else []
        return word + rng.integers(len(self._automaton.alphabet), size=n - len(word)).tolist()

    def _walk(self, state: int, n: int, table: list[States], rng: np.random.Generator) -> list[int]:
        """Each walk has its own weights, so that strings differ in their frequencies and runs.

        With even weights, a walk would leave each early loop within a few letters.
        """
        weights = np.exp(rng.normal(0, rng.choice([0.3, 1.0, 2.0]), self._is_onward.shape))
        weights[self._is_onward] /= (n + 1) ** rng.uniform(0, 1.3)
        choices: dict[tuple[int, States], list[float]] = {}
        word = []
        for left, chance in zip(range(n - 1, -1, -1), rng.random(n).tolist(), strict=True):
            key = state, table[left] & self._successors[state]
            if key not in choices:
                is_open = [key[1] >> x & 1 for x in self._moves[state]]
                choices[key] = np.cumsum(weights[state] * is_open).tolist()
            word.append(bisect_right(choices[key], chance * choices[key][-1]))
            state = self._moves[state][word[-1]]
        return word

    def _table(self, goal: States, n: int) -> list[States]:
        """Return, for each number of letters up to `n`, the states that reach the goal in those."""
        table = self._tables.setdefault(goal, [goal])
        while len(table) <= n:
            table.append(self._before(table[-1]))
        return table

    def _before(self, states: States) -> States:
        return _bits(x for x, targets in enumerate(self._successors) if targets & states)

    def _leading_to(self, states: States) -> States:
        while (more := states | self._before(states)) != states:
            states = more
        return states

    def _spelled(self, word: list[int]) -> list[str]:
        return [self._automaton.alphabet[x] for x in word]


def _bits(states: Iterable[int]) -> States:
    return sum(1 << x for x in states)
