"""Formal languages, as `<bos> w <eos>`, trained to mark every token that may come next."""

from collections.abc import Callable
from functools import partial

import numpy as np

from circuitmatch.tasks.task import Defaults, Targets, Task
from circuitmatch.vocab import BOS, EOS

Follows = Callable[[str], tuple[str, bool]]
"""For a prefix: the letters that may come next, and whether it may end here."""


def _language(
    name: str,
    alphabet: str,
    word: Callable[[np.random.Generator, int], str],
    follows: Follows,
    defaults: Defaults,
    length_step: int = 1,
) -> Task:
    def draw(rng: np.random.Generator, n: int) -> list[str]:
        return [BOS, *word(rng, n), EOS]

    def targets(tokens: list[str]) -> Targets:
        text = "".join(tokens[1:-1])
        steps = (follows(text[:end]) for end in range(len(text) + 1))
        return [*([*letters, *[EOS] * may_end] for letters, may_end in steps), None]

    return Task(name, tuple(alphabet), "set", draw, targets, lambda n: n + 2, defaults, length_step)


def _brackets(limit: int, rng: np.random.Generator, n: int) -> str:
    word, depth = "", 0
    while word.count("a") < n // 2:
        opened = int(rng.integers(1, min(limit - depth, n // 2 - word.count("a")) + 1))
        closed = int(rng.integers(1, depth + opened + 1))
        word += "a" * opened + "b" * closed
        depth += opened - closed
    return word + "b" * depth


def _after_brackets(limit: int, prefix: str) -> tuple[str, bool]:
    depth = prefix.count("a") - prefix.count("b")
    return "a" * (depth < limit) + "b" * (depth > 0), depth == 0


def _dyck(limit: int, defaults: Defaults) -> Task:
    word, follows = partial(_brackets, limit), partial(_after_brackets, limit)
    return _language(f"d{limit}", "ab", word, follows, defaults, length_step=2)


def _no_three_zeros(rng: np.random.Generator, n: int) -> str:
    word = ""
    for coin in rng.integers(2, size=n):
        word += "1" if word.endswith("00") else str(coin)
    return word


TASKS = [
    _dyck(2, Defaults(1, 1, 16)),
    _dyck(4, Defaults(1, 2, 256)),
    _language(
        "aastar",
        "a",
        lambda rng, n: "a" * n,
        lambda prefix: ("a", len(prefix) % 2 == 0),
        defaults=Defaults(1, 2, 16, lr=1e-2),
        length_step=2,
    ),
    _language(
        "tomita2",
        "01",
        lambda rng, n: "10" * (n // 2),
        lambda prefix: ("0", False) if prefix.endswith("1") else ("1", True),
        defaults=Defaults(1, 1, 16),
        length_step=2,
    ),
    _language(
        "tomita4",
        "01",
        _no_three_zeros,
        lambda prefix: ("1" if prefix.endswith("00") else "01", True),
        defaults=Defaults(2, 2, 16),
    ),
]
