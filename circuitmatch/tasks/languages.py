"""The formal languages of Huang et al., as `<bos> w <eos>`, to mark every token that may come next.

Where the paper draws members in a way of its own, so do we: its checkpoints and accuracies are
for those distributions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from circuitmatch.languages.language import Language
from circuitmatch.tasks.regular import SMALL, Rng, task_of
from circuitmatch.tasks.task import Defaults, Task

_MODULAR = "it needs the remainder of a count, and only a position's can be tested"


def _task(
    name: str,
    regex: str,
    alphabet: str,
    word: Callable[[Rng, int], str],
    defaults: Defaults = SMALL,
    summary: str = "",
    **rest: Any,
) -> Task:
    language = Language(f'"{regex}"', tuple(alphabet))
    return task_of(name, summary or regex, language, word, defaults, **rest)


def _repeated(name: str, unit: str, defaults: Defaults = SMALL, alphabet: str = "") -> Task:
    size, letters = len(unit), alphabet or "".join(sorted(set(unit)))

    def word(rng: Rng, n: int) -> str:
        return unit * (n // size)

    return _task(name, f"({unit})*", letters, word, defaults, length_step=size, min_length=size)


def _dyck(limit: int, defaults: Defaults) -> Task:
    regex, word = "(a" * limit + "b)*" * limit, partial(_brackets, limit)
    summary = f"balanced brackets, at most {limit} deep"
    return _task(f"d{limit}", regex, "ab", word, defaults, summary, length_step=2, min_length=2)


def _brackets(limit: int, rng: Rng, n: int) -> str:
    word, depth, left = "", 0, n // 2
    for first, second in rng.random((left, 2)).tolist():
        if left:
            opened = 1 + int(first * min(limit - depth, left))
            closed = 1 + int(second * (depth + opened))
            word += "a" * opened + "b" * closed
            depth, left = depth + opened - closed, left - opened
    return word + "b" * depth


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
    _task(
        "tomita3",
        "(0|1((00)+1)*1)*(1((00)+1)*(00)*)?",
        "01",
        _even_zeros_after_odd_ones,
        Defaults(2, 2, 64),
        "no odd run of 1s is followed by an odd run of 0s",
        no_program="it needs the parity of a run that starts arbitrarily far back",
    ),
    _task("tomita4", "(?!.*000).*", "01", _no_three_zeros, Defaults(2, 2, 16), "000 never occurs"),
    _task(
        "tomita5",
        "(00|11|(01|10)(00|11)*(01|10))*",
        "01",
        lambda rng, n: _shuffled(rng, "01", 2 * int(rng.integers(n // 2 + 1)), n),
        Defaults(2, 2, 64),
        "an even number of 0s and of 1s",
        length_step=2,
        min_length=2,
        no_program=_MODULAR,
    ),
    _task(
        "tomita6",
        "(0(01)*(1|00)|1(10)*(0|11))*",
        "01",
        lambda rng, n: _shuffled(rng, "01", int(rng.choice(range(2 * n % 3, n + 1, 3))), n),
        Defaults(2, 2, 64),
        "as many 0s as 1s, modulo 3",
        length_step=2,
        min_length=3,
        no_program=_MODULAR,
    ),
    _task("tomita7", "0*1*0*1*", "01", lambda rng, n: _blocks(rng, "0101", n), Defaults(2, 2, 32)),
    _dyck(2, SMALL),
    _dyck(3, Defaults(1, 2, 64)),
    _dyck(4, Defaults(1, 2, 256)),
    _dyck(12, Defaults(1, 2, 256)),
    # Without dropout, the loss on these stalls before any head has learnt the period.
    _repeated("aastar", "aa", Defaults(1, 2, 16, lr=3e-3, dropout=0.1)),
    _repeated("aaaastar", "aaaa", Defaults(1, 2, 64, lr=3e-3, dropout=0.1)),
    _repeated("ababstar", "abab", Defaults(1, 2, 64, lr=3e-3, dropout=0.1)),
    _task("abcde", "a+b+c+d+e+", "abcde", lambda rng, n: _blocks(rng, "abcde", n, 1), min_length=5),
    _task("ab_d_bc", "[ab]*d[bc]*", "abcd", _around_d),
    _task(
        "012_0_2",
        "[012]*02*",
        "012",
        _last_zero,
        Defaults(1, 1, 64),
        no_program="it needs the latest symbol other than 2, which may be arbitrarily far back",
    ),
]
