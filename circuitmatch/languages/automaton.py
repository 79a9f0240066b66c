"""The minimal automaton of a language."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from circuitmatch.errors import InputError

MAX_STATES = 256
MAX_EXPLORED = 5_000
"""States before minimization."""

DEAD = "dead"

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Automaton:
    """A complete, minimal, deterministic automaton.

    States are numbered in the order of their shortest strings, with the dead one last. So the
    start is 0, and two automata over one alphabet are equal if their languages are.
    """

    alphabet: tuple[str, ...]
    moves: tuple[tuple[int, ...], ...]
    """For each state, the state that each letter leads to."""
    accepting: frozenset[int]
    own_names: tuple[str, ...] = field(default=(), compare=False)
    """The names that the states came with."""

    def __len__(self) -> int:
        return len(self.moves)

    @cached_property
    def dead(self) -> int | None:
        """The state from which no member can be reached, if there is one."""
        last = len(self) - 1
        return last if last not in self.accepting and set(self.moves[last]) == {last} else None

    @cached_property
    def names(self) -> list[str]:
        numbered = (DEAD if state == self.dead else f"q{state}" for state in range(len(self)))
        return list(self.own_names or numbered)

    @cached_property
    def shortest(self) -> dict[int, tuple[str, ...]]:
        """A shortest string that leads to each state."""
        words: dict[int, tuple[str, ...]] = {0: ()}
        queue = [0]
        for state in queue:
            for letter, target in zip(self.alphabet, self.moves[state], strict=True):
                if target not in words:
                    words[target] = (*words[state], letter)
                    queue.append(target)
        return words

    def states(self, word: Iterable[str]) -> list[int]:
        """Return the state after each prefix, from the empty one on."""
        found = [0]
        for letter in word:
            found.append(self.moves[found[-1]][self._places[letter]])
        return found

    def accepts(self, word: Iterable[str]) -> bool:
        return self.states(word)[-1] in self.accepting

    def continuations(self, state: int) -> list[str]:
        """Return the letters after which the string can still become a member."""
        pairs = zip(self.alphabet, self.moves[state], strict=True)
        return [letter for letter, target in pairs if target != self.dead]

    def over(self, alphabet: tuple[str, ...]) -> "Automaton":
        """Return the same language over these letters. One that is new is in no member."""

        def successors(state: int | None) -> list[int | None]:
            row = {} if state is None else dict(zip(self.alphabet, self.moves[state], strict=True))
            return [row.get(letter) for letter in alphabet]

        start: int | None = 0
        return minimal(alphabet, start, successors, lambda x: x in self.accepting)

    def spell(self, word: Sequence[str]) -> str:
        """Return a string as a message shows it."""
        if not word:
            return "the empty string"
        return ("" if all(len(x) == 1 for x in self.alphabet) else " ").join(word)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {letter: k for k, letter in enumerate(self.alphabet)}


def minimal(
    alphabet: tuple[str, ...],
    start: Key,
    successors: Callable[[Key], Sequence[Key]],
    accepts: Callable[[Key], bool],
) -> Automaton:
    """Explore a deterministic automaton, up to a limit, and minimize it."""
    from automata.fa.dfa import DFA

    numbers, keys, table = {start: 0}, [start], {}
    for key in keys:
        targets = successors(key)
        for target in targets:
            if target not in numbers:
                numbers[target] = len(keys)
                keys.append(target)
        if len(keys) > MAX_EXPLORED:
            raise InputError(
                f"the language's automaton passes {MAX_EXPLORED:,} states before it is minimized, "
                "which is the limit"
            )
        table[numbers[key]] = {x: numbers[y] for x, y in zip(alphabet, targets, strict=True)}
    smallest = DFA(
        states=set(table),
        input_symbols=set(alphabet),
        transitions=table,
        initial_state=0,
        final_states={numbers[key] for key in keys if accepts(key)},
    ).minify()
    if len(smallest.states) > MAX_STATES:
        raise InputError(
            f"the language's minimal automaton has {len(smallest.states):,} states, and the "
            f"limit is {MAX_STATES}"
        )
    rows = {state: [row[x] for x in alphabet] for state, row in smallest.transitions.items()}
    order = [smallest.initial_state]
    for state in order:
        order += [x for x in dict.fromkeys(rows[state]) if x not in order]
    order.sort(key=lambda x: x not in smallest.final_states and set(rows[x]) == {x})
    number = {state: k for k, state in enumerate(order)}
    moves = tuple(tuple(number[target] for target in rows[state]) for state in order)
    return Automaton(alphabet, moves, frozenset(number[x] for x in smallest.final_states))


def components(size: int, edges: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the strongly connected components, each before all that it leads to."""
    import networkx as nx

    graph = nx.DiGraph()
    graph.add_nodes_from(range(size))
    graph.add_edges_from(edges)
    merged = nx.condensation(graph)
    members = {x: sorted(merged.nodes[x]["members"]) for x in merged}
    return [
        members[x] for x in nx.lexicographical_topological_sort(merged, lambda x: members[x][0])
    ]
