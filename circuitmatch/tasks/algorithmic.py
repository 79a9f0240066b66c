"""Tasks of the form `<bos> x <sep> y`, trained to predict the tokens after `<sep>`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from string import ascii_lowercase
from typing import Any

import numpy as np

from circuitmatch.data.vocab import BOS, EOS, SEP
from circuitmatch.tasks.task import Defaults, Targets, Task

Word = list[str]

_BITS = ("0", "1")
_LETTERS = tuple(ascii_lowercase)
_NUMBERS = tuple(map(str, range(150)))
_DIGITS = _NUMBERS[:16]


def question_task(
    name: str,
    alphabet: tuple[str, ...],
    question: Callable[[np.random.Generator, int], Word],
    answer: Callable[[Word], Word],
    tokens_at: Callable[[int], int],
    defaults: Defaults = Task.defaults,
    allows: Callable[[Word], bool] | None = None,
    **rest: Any,
) -> Task:
    """Make a task of questions and answers, trained on the tokens of the answer.

    Parameters
    ----------
    name
        What the task is called.
    alphabet
        Its tokens in id order. `<bos>`, `<sep>`, `<eos>` and `<pad>` follow them.
    question
        `question(rng, n)` draws a question `x` of length `n`.
    answer
        `answer(x)` gives its answer `y`.
    tokens_at
        The most tokens that a sequence of length `n` has.
    defaults
        The model that `train` uses.
    allows
        `allows(x)` says whether `x` is a question. With it, every short string can be checked,
        and lengths beyond `max_length` are drawn.
    **rest
        Other fields of `Task`.

    Returns
    -------
    Task
        Its sequences are `<bos> x <sep> y`.

    Examples
    --------
    >>> task = question_task("echo", ("a",), lambda rng, n: ["a"] * n, list, lambda n: 2 * n + 2)
    >>> task.sample(1, (1, 1)).tokens(0)
    ['<bos>', 'a', '<sep>', 'a']
    """

    def strings(n: int) -> Iterator[Word]:
        words = map(list, product(alphabet, repeat=n)) if n in task.lengths_in((n, n)) else ()
        return ([BOS, *x, SEP, *answer(x)] for x in words if allows and allows(x))

    def draw(rng: np.random.Generator, n: int) -> Word:
        word = question(rng, n)
        return [BOS, *word, SEP, *answer(word)]

    def targets(tokens: Word) -> Targets:
        start = tokens.index(SEP)
        return [*[None] * start, *((token,) for token in answer(tokens[1:start])), None]

    if allows:
        rest.update(any_length="max_length" not in rest, strings=strings)
    task = Task(name, alphabet, "token", draw, targets, tokens_at, defaults, **rest)
    return task


def _uniform(alphabet: tuple[str, ...], rng: np.random.Generator, n: int) -> Word:
    return [alphabet[k] for k in rng.integers(len(alphabet), size=n).tolist()]


def _bits(rng: np.random.Generator, n: int) -> Word:
    zeros = rng.integers(n + 1)
    return [_BITS[k] for k in (rng.permutation(n) >= zeros).tolist()]


def _untied(draw: Callable[[], Word]) -> Word:
    while True:
        if _is_untied(word := draw()):
            return word


def _is_untied(word: Word) -> bool:
    (_, most), *rest = Counter(word).most_common(2)
    return not rest or rest[0][1] < most


def _is_sum(word: Word) -> bool:
    return re.fullmatch(r"(0|1[01]*)\+(0|1[01]*)", "".join(word)) is not None


def _untied_bits(rng: np.random.Generator, n: int) -> Word:
    return _untied(lambda: _bits(rng, n))


def _interleaved(rng: np.random.Generator, n: int) -> Word:
    words = [_untied_bits(rng, n // 3) for _ in range(3)]
    return [bit for turn in zip(*words, strict=True) for bit in turn]


def _commonest(word: Word) -> Word:
    return [Counter(word).most_common(1)[0][0]]


def _distinct(rng: np.random.Generator, n: int) -> Word:
    return [_NUMBERS[k] for k in rng.permutation(len(_NUMBERS))[:n].tolist()]


def _ends(rng: np.random.Generator, n: int) -> Word:
    start = int(rng.integers(len(_NUMBERS) - n + 1))
    return [_NUMBERS[start], _NUMBERS[start + n - 1]]


def _distinct_bigrams(rng: np.random.Generator, n: int) -> Word:
    """Draw a word in which no bigram repeats.

    After a uniform start, each symbol is one with the most unused pairs left to begin.
    """
    size = len(_DIGITS)
    while True:
        word, unused = rng.integers(size, size=min(n, size)).tolist(), np.ones((size, size), bool)
        unused[word[:-1], word[1:]] = False
        if (~unused).sum() < len(word) - 1:
            continue
        while len(word) < n and unused[word[-1]].any():
            word.append(int(np.argmax(unused[word[-1]] * (1 + unused.sum(1) + rng.random(size)))))
            unused[word[-2], word[-1]] = False
        if len(word) == n:
            return [_DIGITS[k] for k in word]


def _summands(rng: np.random.Generator, n: int) -> Word:
    def number(digits: int) -> Word:
        if digits > 1:
            return ["1", *_uniform(_BITS, rng, digits - 1)]
        return _uniform(_BITS, rng, 1)

    first = int(rng.integers(1, n - 1))
    return [*number(first), "+", *number(n - 1 - first)]


def _sum(word: Word) -> Word:
    return [*f"{sum(int(x, 2) for x in ''.join(word).split('+')):b}", EOS]


def _twice(n: int) -> int:
    return 2 * n + 3


def _induction(alphabet: tuple[str, ...]) -> Task:
    """Return copying with no `<sep>`, so that a language model can do it."""

    def draw(rng: np.random.Generator, n: int) -> Word:
        return [BOS, *[alphabet[k] for k in rng.permutation(len(alphabet))[:n].tolist()] * 2]

    def targets(tokens: Word) -> Targets:
        half = len(tokens) // 2
        return [*[None] * (half + 1), *((token,) for token in tokens[half + 2 :]), (tokens[1],)]

    return Task(
        "induction",
        alphabet,
        "token",
        draw,
        targets,
        lambda n: 2 * n + 1,
        Defaults(2, 1, 64, dropout=0.1),
        min_length=min(4, len(alphabet)),
        train_lengths=(8, 12),
        max_length=min(36, len(alphabet)),
        summary="distinct symbols, and the same again; it takes any vocabulary",
        redraw=_induction,
    )


TASKS = [
    question_task(
        "bin_majority",
        _BITS,
        _untied_bits,
        _commonest,
        lambda n: n + 3,
        Defaults(1, 1, 16),
        _is_untied,
        summary="the commoner bit",
    ),
    question_task(
        "bin_majority_interleave",
        _BITS,
        _interleaved,
        lambda word: [*(bit for k in range(3) for bit in _commonest(word[k::3])), EOS],
        lambda n: n + 6,
        Defaults(2, 4, 256, lr=1e-4),
        lambda word: all(_is_untied(word[k::3]) for k in range(3)),
        length_step=3,
        min_length=3,
        summary="the commoner bit of each of three interleaved strings",
    ),
    question_task(
        "majority",
        _LETTERS,
        lambda rng, n: _untied(lambda: _uniform(_LETTERS, rng, n)),
        _commonest,
        lambda n: n + 3,
        Defaults(1, 2, 256),
        _is_untied,
        summary="the commonest letter",
    ),
    question_task(
        "sort",
        _NUMBERS,
        _distinct,
        lambda word: [*sorted(word, key=int), EOS],
        _twice,
        Defaults(1, 2, 256, lr=1e-4),
        summary="distinct symbols in ascending order",
    ),
    question_task(
        "unique_copy",
        _NUMBERS,
        _distinct,
        lambda word: [*word, EOS],
        _twice,
        # Without dropout, the induction head takes several times as many steps to form.
        Defaults(2, 1, 64, dropout=0.1),
        summary="a copy of distinct symbols",
    ),
    question_task(
        "unique_reverse",
        _NUMBERS,
        _distinct,
        lambda word: [*reversed(word), EOS],
        _twice,
        Defaults(2, 1, 64, dropout=0.1),
        summary="distinct symbols backwards",
    ),
    question_task(
        "unique_bigram_copy",
        _DIGITS,
        _distinct_bigrams,
        lambda word: [*word, EOS],
        _twice,
        Defaults(2, 4, 256, lr=1e-4, dropout=0.1),
        summary="a copy of symbols in which no adjacent pair occurs twice",
    ),
    question_task(
        "count",
        _NUMBERS,
        _ends,
        lambda word: [*_NUMBERS[int(word[0]) : int(word[1]) + 1], EOS],
        lambda n: n + 5,
        Defaults(1, 4, 256),
        min_length=2,
        summary="the numbers from a start to an end",
    ),
    question_task(
        "repeat_copy",
        ("a", "b"),
        lambda rng, n: _uniform(("a", "b"), rng, n),
        lambda word: [*word, EOS],
        _twice,
        Defaults(4, 4, 256),
        bool,
        summary="a copy of symbols that repeat",
        no_program="n bits must cross <sep>, and a program's counts carry only O(log n)",
    ),
    question_task(
        "parity",
        _BITS,
        _bits,
        lambda word: [_BITS[word.count("1") % 2]],
        lambda n: n + 3,
        Defaults(4, 2, 256, lr=1e-4),
        bool,
        summary="1 if the number of 1s is odd, else 0",
        no_program="it needs the remainder of a count, and only a position's can be tested",
    ),
    question_task(
        "addition",
        (*_BITS, "+"),
        _summands,
        _sum,
        lambda n: 2 * n + 2,
        Defaults(12, 12, 768, lr=1e-4),
        _is_sum,
        min_length=4,
        summary="the sum of two binary numbers",
        no_program="adding 0 is copying, which needs n bits to cross <sep>",
    ),
    _induction(_NUMBERS),
]
