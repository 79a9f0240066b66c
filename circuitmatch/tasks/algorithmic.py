"""Tasks of the form `<bos> x <sep> y`, trained to predict the tokens after `<sep>`."""

from collections import Counter
from collections.abc import Callable
from string import ascii_lowercase

import numpy as np

from circuitmatch.tasks.task import Defaults, Targets, Task
from circuitmatch.vocab import BOS, EOS, SEP

_BITS = ("0", "1")
_LETTERS = tuple(ascii_lowercase)
_NUMBERS = tuple(map(str, range(150)))


def _after_separator(tokens: list[str]) -> Targets:
    start = tokens.index(SEP)
    return [(tokens[t + 1],) if start <= t < len(tokens) - 1 else None for t in range(len(tokens))]


def _commonest(word: list[str]) -> str | None:
    (first, most), *rest = Counter(word).most_common(2)
    return None if rest and rest[0][1] == most else first


def _untied_bits(rng: np.random.Generator, n: int) -> list[str]:
    zeros = rng.choice([k for k in range(n + 1) if 2 * k != n])
    return [_BITS[int(k >= zeros)] for k in rng.permutation(n)]


def _bin_majority(rng: np.random.Generator, n: int) -> list[str]:
    word = _untied_bits(rng, n)
    return [BOS, *word, SEP, str(_commonest(word))]


def _interleaved(rng: np.random.Generator, n: int) -> list[str]:
    words = [_untied_bits(rng, n // 3) for _ in range(3)]
    dealt = [bit for turn in zip(*words, strict=True) for bit in turn]
    return [BOS, *dealt, SEP, *(str(_commonest(word)) for word in words), EOS]


def _majority(rng: np.random.Generator, n: int) -> list[str]:
    while True:
        word = [_LETTERS[k] for k in rng.integers(len(_LETTERS), size=n)]
        if answer := _commonest(word):
            return [BOS, *word, SEP, answer]


def _distinct(rng: np.random.Generator, n: int) -> list[str]:
    return [_NUMBERS[k] for k in rng.permutation(len(_NUMBERS))[:n]]


def _unique_copy(rng: np.random.Generator, n: int) -> list[str]:
    word = _distinct(rng, n)
    return [BOS, *word, SEP, *word, EOS]


def _sort(rng: np.random.Generator, n: int) -> list[str]:
    word = _distinct(rng, n)
    return [BOS, *word, SEP, *sorted(word, key=int), EOS]


def _task(
    name: str,
    alphabet: tuple[str, ...],
    draw: Callable[[np.random.Generator, int], list[str]],
    tokens_at: Callable[[int], int],
    defaults: Defaults,
    length_step: int = 1,
) -> Task:
    return Task(name, alphabet, "token", draw, _after_separator, tokens_at, defaults, length_step)


TASKS = [
    _task("bin_majority", _BITS, _bin_majority, lambda n: n + 3, Defaults(1, 1, 16)),
    _task(
        "bin_majority_interleave",
        _BITS,
        _interleaved,
        lambda n: n + 6,
        Defaults(2, 4, 256, lr=1e-4),
        3,
    ),
    _task("majority", _LETTERS, _majority, lambda n: n + 3, Defaults(1, 2, 256)),
    _task("sort", _NUMBERS, _sort, lambda n: 2 * n + 3, Defaults(1, 2, 256, lr=1e-4)),
    # Without dropout, the induction head takes several times as many steps to form.
    _task(
        "unique_copy", _NUMBERS, _unique_copy, lambda n: 2 * n + 3, Defaults(2, 1, 64, dropout=0.1)
    ),
]
