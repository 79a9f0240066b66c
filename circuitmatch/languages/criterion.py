"""Whether counts can follow an automaton: the criterion of arXiv 2608.13433, Appendix J.

In each strongly connected component, look for weighted counts that return to their value on
every loop. Their values split the states, the weights may then depend on those classes, and so
on. Counts can follow the automaton if, and only if, every component ends in single states.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array

from circuitmatch.languages.automaton import MAX_STATES, Automaton, components
from circuitmatch.languages.machine import SMALL, Machine, TooLarge

PERIODS = range(2, 7)
"""These are always tried, beside those that the automaton's loops suggest."""
MAX_WINDOW = 12
_WINDOW_WITH_PERIOD = 3

Move = tuple[int, int, int]
"""A source, a letter and a target."""


@dataclass(frozen=True)
class Separation:
    """The smallest machine that counts can follow, or what stopped the search for one."""

    machine: Machine | None
    tried: dict[int, int]
    """For each period that failed, the widest window that it failed with."""
    confused: list[tuple[int, int]]
    """Pairs of the automaton's states that the last machine to fail cannot tell apart."""


def is_counting(automaton: Automaton) -> bool:
    """Return whether counts alone define the language, with no look at the last token."""
    moves = [(x, a, y) for x, row in enumerate(automaton.moves) for a, y in enumerate(row)]
    for states in components(len(automaton), ((x, y) for x, _, y in moves)):
        classes = dict.fromkeys(states, 0)
        if _unsplit(classes, [x for x in moves if x[0] in classes and x[2] in classes]):
            return False
    return True


def smallest_machine(automaton: Automaton) -> Separation:
    """Try no positions, then a window or a period, and then both."""
    tried: dict[int, int] = {}
    pairs: list[tuple[int, int]] = []
    periods = _periods(automaton)
    alone = [(1, k) for k in range(MAX_WINDOW + 1)] + [(m, 0) for m in periods]
    both = [(m, k) for m in periods for k in range(1, _WINDOW_WITH_PERIOD + 1)]
    for period, window in (*sorted(alone, key=sum), *sorted(both, key=sum)):
        if window and tried.get(period) != window - 1:
            continue
        try:
            machine = _machine(automaton, period, window)
            confused = confused_states(machine)
        except TooLarge:
            continue
        if not confused:
            return Separation(machine, tried, pairs)
        tried[period] = window
        # A pair that one machine tells apart is a poor witness, so those that all confuse lead.
        pairs = [x for x in pairs if x in confused] or sorted(confused)
    return Separation(None, tried, pairs)


def _machine(automaton: Automaton, period: int, window: int) -> Machine:
    """A whole window grows as a power of the alphabet, so only a small machine keeps it."""
    try:
        return Machine.of(automaton, period, window, SMALL)
    except TooLarge:
        return Machine.of(automaton, period, window, forgets=True)


def confused_states(machine: Machine) -> set[tuple[int, int]]:
    """Return the pairs of the automaton's states that end in one class."""
    pairs: set[tuple[int, int]] = set()
    for states, inside in zip(machine.components, machine.inside, strict=True):
        classes = {x: machine.situations[x][1:] for x in states}
        for group in _unsplit(classes, [machine.edges[k][:3] for k in inside]):
            own = sorted({machine.situations[x].state for x in group})
            pairs.update((x, y) for k, x in enumerate(own) for y in own[k + 1 :])
    return pairs


def null_space(gram: Int[np.ndarray, "n n"]) -> list[list[int]]:
    """Return an exact basis, of integer vectors with no common factor and few entries."""
    from flint import fmpz_mat

    vectors, size = fmpz_mat(gram.tolist()).nullspace()
    basis = [[int(x) for x in row] for row in vectors.transpose().tolist()[:size]]
    return [[x // common for x in row] for row in basis if (common := math.gcd(*row))]


def _unsplit(classes: Mapping[int, Hashable], moves: Sequence[Move]) -> list[list[int]]:
    """Split one component's classes for as long as they split, and return those with a pair."""
    place = {state: k for k, state in enumerate(classes)}
    groups = _groups(classes.items())
    while len(groups) < len(classes):
        if len(classes) > MAX_STATES:
            raise TooLarge
        # Moves of one class and letter have one weight, so they change the value alike.
        first: dict[tuple[Hashable, int], tuple[int, int]] = {}
        columns = []
        for source, letter, target in moves:
            other = first.setdefault((classes[source], letter), (source, target))
            columns += [place[x] for x in (target, source, *other)]
        rows = np.repeat(np.arange(len(moves)), 4)
        signs = np.tile([1, -1, 1, -1], len(moves))
        equations = coo_array((signs, (rows, columns)), (len(moves), len(classes))).tocsr()
        values = list(zip(*null_space((equations.T @ equations).toarray()), strict=True))
        finer = _groups((x, (classes[x], values[place[x]])) for x in classes)
        if len(finer) == len(groups):
            break
        groups, classes = finer, {x: k for k, group in enumerate(finer) for x in group}
    return [group for group in groups if len(group) > 1]


def _groups(labelled: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for state, label in labelled:
        groups.setdefault(label, []).append(state)
    return list(groups.values())


def _periods(automaton: Automaton) -> list[int]:
    """Return the usual periods, and the divisors of a length that all components' loops share."""
    moves = [(x, y) for x, row in enumerate(automaton.moves) for y in row]
    common = 1
    for states in components(len(automaton), moves):
        depth, queue, period = {states[0]: 0}, [states[0]], 0
        for state in queue:
            for target in set(automaton.moves[state]).intersection(states):
                if target not in depth:
                    depth[target] = depth[state] + 1
                    queue.append(target)
                period = math.gcd(period, depth[state] + 1 - depth[target])
        common = math.lcm(common, period or 1)
    return sorted({*PERIODS, *(x for x in range(2, 4 * MAX_STATES) if common % x == 0)})
