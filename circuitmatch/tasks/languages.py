"""Formal languages, as `<bos> w <eos>`, trained to mark every token that may come next.

Each is defined by a finite automaton, which shares nothing with its sampler or its program.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from circuitmatch.data.vocab import BOS, EOS
from circuitmatch.tasks.task import Defaults, Targets, Task

Moves = list[dict[str, int]]
"""For each state, the state that each letter leads to. The start is 0, and there is no dead end."""
Rng = np.random.Generator

_SMALL = Defaults(1, 1, 16)
_MODULAR = "it needs the remainder of a count, and only a position's can be tested"


def language_task(
    name: str,
    summary: str,
    moves: Moves,
    accepting: set[int],
    word: Callable[[Rng, int], str],
    defaults: Defaults = _SMALL,
    alphabet: str = "",
    **rest: Any,
) -> Task:
    """Make a task from a finite automaton: at each position, mark every token that may come next.

    Parameters
    ----------
    name, summary
        What `circuitmatch tasks` lists.
    moves
        For each state, the state that each letter leads to. The start is state 0.
    accepting
        The states in which the string may end.
    word
        `word(rng, n)` draws a member of length `n`.
    defaults
        The model that `train` uses.
    alphabet
        The letters in id order. By default, those of `moves`, sorted.
    **rest
        Other fields of `Task`.

    Returns
    -------
    Task
        Its sequences are `<bos> w <eos>`.

    Examples
    --------
    >>> task = language_task("ones", "1*", [{"1": 0}], {0}, lambda rng, n: "1" * n)
    >>> task.sample(1, (2, 2)).tokens(0)
    ['<bos>', '1', '1', '<eos>']
    """
    follows = [(*row, EOS) if state in accepting else (*row,) for state, row in enumerate(moves)]

    def draw(rng: Rng, n: int) -> list[str]:
        return [BOS, *word(rng, n), EOS]

    def targets(tokens: list[str]) -> Targets:
        states = [0]
        for letter in tokens[1:-1]:
            states.append(moves[states[-1]][letter])
        return [*(follows[state] for state in states), None]

    def strings(n: int) -> Iterator[list[str]]:
        stack = [([BOS], 0)]
        while stack:
            tokens, state = stack.pop()
            if len(tokens) > n:
                yield tokens
            else:
                stack += [([*tokens, x], to) for x, to in reversed(moves[state].items())]

    rest.update(any_length="max_length" not in rest, strings=strings)
    letters = tuple(alphabet or sorted(set().union(*moves)))
    return Task(
        name, letters, "set", draw, targets, lambda n: n + 2, defaults, summary=summary, **rest
    )


def _repeated(name: str, unit: str, defaults: Defaults = _SMALL, alphabet: str = "") -> Task:
    size = len(unit)
    moves = [{letter: (k + 1) % size} for k, letter in enumerate(unit)]
    return language_task(
        name,
        f"({unit})*",
        moves,
        {0},
        lambda rng, n: unit * (n // size),
        defaults,
        alphabet,
        length_step=size,
        min_length=size,
    )


def _brackets(limit: int, rng: Rng, n: int) -> str:
    word, depth, left = "", 0, n // 2
    for first, second in rng.random((left, 2)).tolist():
        if left:
            opened = 1 + int(first * min(limit - depth, left))
            closed = 1 + int(second * (depth + opened))
            word += "a" * opened + "b" * closed
            depth, left = depth + opened - closed, left - opened
    return word + "b" * depth


def _dyck(limit: int, defaults: Defaults) -> Task:
    moves = [
        {letter: to for letter, to in (("a", depth + 1), ("b", depth - 1)) if 0 <= to <= limit}
        for depth in range(limit + 1)
    ]
    summary, word = f"balanced brackets, at most {limit} deep", partial(_brackets, limit)
    return language_task(
        f"d{limit}", summary, moves, {0}, word, defaults, length_step=2, min_length=2
    )


def _shuffled(rng: Rng, letters: str, first: int, n: int) -> str:
    """Return `first` of the first letter and the rest of the second, in a random order."""
    return "".join(letters[k] for k in (rng.permutation(n) >= first).tolist())


def _blocks(rng: Rng, letters: str, n: int, least: int = 0) -> str:
    sizes, left = [], n - least * len(letters)
    for _ in letters[1:]:
        sizes.append(int(rng.integers(left + 1)))
        left -= sizes[-1]
    order = rng.permutation([*sizes, left]).tolist()
    return "".join(letter * (least + size) for letter, size in zip(letters, order, strict=True))


def _even_zeros_after_odd_ones(rng: Rng, n: int) -> str:
    word = ""
    while left := n - len(word):
        # The smaller of two uniform numbers has a density that falls linearly.
        coin, *spread = rng.random(3).tolist()
        size = 1 + int(min(spread) * left)
        must_be_even = (len(word) - len(word.rstrip("1"))) % 2 or (
            word.endswith("0") and (len(ones := word.rstrip("0")) - len(ones.rstrip("1"))) % 2
        )
        word += "1" * size if coin < 0.5 else "0" * (size - size % 2 if must_be_even else size)
    return word


def _no_three_zeros(rng: Rng, n: int) -> str:
    word = ""
    for coin in rng.integers(2, size=n).tolist():
        word += "1" if word.endswith("00") else str(coin)
    return word


def _around_d(rng: Rng, n: int) -> str:
    before = int(rng.integers(n))
    sides = (("ab", before), ("bc", n - 1 - before))
    return "d".join(_shuffled(rng, pair, int(rng.integers(size + 1)), size) for pair, size in sides)


def _last_zero(rng: Rng, n: int) -> str:
    before = "".join(map(str, rng.integers(3, size=rng.integers(n)).tolist()))
    return (before + "0").ljust(n, "2")


TASKS = [
    _repeated("tomita1", "1", alphabet="01"),
    _repeated("tomita2", "10"),
    language_task(
        "tomita3",
        "no odd run of 1s is followed by an odd run of 0s",
        [{"0": 0, "1": 1}, {"0": 2, "1": 0}, {"0": 3}, {"0": 2, "1": 1}],
        {0, 1, 3},
        _even_zeros_after_odd_ones,
        Defaults(2, 2, 64),
        no_program="it needs the parity of a run that starts arbitrarily far back",
    ),
    language_task(
        "tomita4",
        "000 never occurs",
        [{"0": 1, "1": 0}, {"0": 2, "1": 0}, {"1": 0}],
        {0, 1, 2},
        _no_three_zeros,
        Defaults(2, 2, 16),
    ),
    language_task(
        "tomita5",
        "an even number of 0s and of 1s",
        [{"0": state ^ 1, "1": state ^ 2} for state in range(4)],
        {0},
        lambda rng, n: _shuffled(rng, "01", 2 * int(rng.integers(n // 2 + 1)), n),
        Defaults(2, 2, 64),
        length_step=2,
        min_length=2,
        no_program=_MODULAR,
    ),
    language_task(
        "tomita6",
        "as many 0s as 1s, modulo 3",
        [{"0": (state + 1) % 3, "1": (state - 1) % 3} for state in range(3)],
        {0},
        lambda rng, n: _shuffled(rng, "01", int(rng.choice(range(2 * n % 3, n + 1, 3))), n),
        Defaults(2, 2, 64),
        length_step=2,
        min_length=3,
        no_program=_MODULAR,
    ),
    language_task(
        "tomita7",
        "0*1*0*1*",
        [{"0": 0, "1": 1}, {"0": 2, "1": 1}, {"0": 2, "1": 3}, {"1": 3}],
        {0, 1, 2, 3},
        lambda rng, n: _blocks(rng, "0101", n),
        Defaults(2, 2, 32),
    ),
    _dyck(2, _SMALL),
    _dyck(3, Defaults(1, 2, 64)),
    _dyck(4, Defaults(1, 2, 256)),
    _dyck(12, Defaults(1, 2, 256)),
    # Without dropout, the loss on these stalls before any head has learnt the period.
    _repeated("aastar", "aa", Defaults(1, 2, 16, lr=3e-3, dropout=0.1)),
    _repeated("aaaastar", "aaaa", Defaults(1, 2, 64, lr=3e-3, dropout=0.1)),
    _repeated("ababstar", "abab", Defaults(1, 2, 64, lr=3e-3, dropout=0.1)),
    language_task(
        "abcde",
        "a+b+c+d+e+",
        [{x: k + 1 for k, x in enumerate("abcde") if state in (k, k + 1)} for state in range(6)],
        {5},
        lambda rng, n: _blocks(rng, "abcde", n, least=1),
        min_length=5,
    ),
    language_task(
        "ab_d_bc", "[ab]*d[bc]*", [{"a": 0, "b": 0, "d": 1}, {"b": 1, "c": 1}], {1}, _around_d
    ),
    language_task(
        "012_0_2",
        "[012]*02*",
        [{"0": 1, "1": 0, "2": 0}, {"0": 1, "1": 0, "2": 1}],
        {1},
        _last_zero,
        Defaults(1, 1, 64),
        no_program="it needs the latest symbol other than 2, which may be arbitrarily far back",
    ),
]
