"""Tasks made of a regular language: the built-in ones, users' own, and `language` lines."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, Vocab, is_special, quote
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.languages.drawing import Walker
from circuitmatch.languages.language import Language, read_language
from circuitmatch.tasks.task import Defaults, Targets, Task

Moves = list[dict[str, int]]
"""For each state, the state that each letter leads to. The start is 0, and there is no dead end."""
Rng = np.random.Generator

SMALL = Defaults(1, 1, 16)
_LINE = re.compile(r'language (".*"|\{.*\}) over (.+)')
"""The name of a `language` line's task. It says all that is needed to make the task again."""


def language_task(
    name: str,
    summary: str,
    moves: Moves,
    accepting: set[int],
    word: Callable[[Rng, int], str],
    defaults: Defaults = SMALL,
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
    table = {"transitions": dict(enumerate(moves)), "initial_state": 0, "final_states": accepting}
    language = read_language(table, list(alphabet) or None)
    return task_of(name, summary, language, word, defaults, **rest)


def task_of(
    name: str,
    summary: str,
    language: Language,
    word: Callable[[Rng, int], Sequence[str]] | None,
    defaults: Defaults,
    frame: tuple[Sequence[str], Sequence[str]] = ((BOS,), (EOS,)),
    **rest: Any,
) -> Task:
    """Make the task of marking every token that may come next.

    `word` draws members. Without it, the strings are members and near misses. `frame` has the
    tokens before and after them.
    """
    before, after = frame

    @cache
    def walker() -> Walker:
        return Walker(language.automaton)

    @cache
    def follows(state: int) -> tuple[str, ...]:
        automaton = language.automaton
        return (*automaton.continuations(state), *[EOS] * (state in automaton.accepting))

    def draw(rng: Rng, n: int) -> list[str]:
        return [*before, *(word or walker().draw)(rng, n), *after]

    def targets(tokens: list[str]) -> Targets:
        states = language.automaton.states(tokens[len(before) : len(tokens) - len(after)])
        return [*map(follows, states[1 - len(before) :]), *[None] * len(after)]

    def prefixes(n: int) -> Iterator[list[str]]:
        automaton, stack = language.automaton, [([*before], 0)]
        while stack:
            tokens, state = stack.pop()
            if len(tokens) >= n + len(before):
                yield tokens
                continue
            moves = zip(automaton.alphabet, automaton.moves[state], strict=True)
            stack += [([*tokens, x], y) for x, y in moves if y != automaton.dead][::-1]

    def every_string(n: int) -> Iterator[list[str]]:
        return ([*before, *x, *after] for x in product(language.alphabet, repeat=n))

    rest.update(any_length="max_length" not in rest, summary=summary, language=language)
    rest.update(strings=prefixes if word else every_string, near_misses=not word)
    extra = len(before) + len(after)
    return Task(
        name, language.alphabet, "set", draw, targets, lambda n: n + extra, defaults, **rest
    )


def language_of(program: Program) -> Language | None:
    """Return the language of its `language` line, over the ordinary tokens of its vocabulary."""
    if not program.language:
        return None
    letters = [x for x in program.vocab.tokens if not is_special(x)] if program.vocab else None
    try:
        return Language.of_line(program.language, letters)
    except InputError as error:
        raise ProgramError(f"in the language line, {error}", name=program.name) from None


def check_drawable(task: Task) -> None:
    """Refuse to draw a token such as `[BOS]` as a letter of a language that does not name it."""
    if not (task.near_misses and task.language):
        return
    letters = Vocab.of(task.alphabet)
    for role in (BOS, SEP, EOS, PAD):
        token = letters.named_like(role)
        if token != role and token.strip("[]") not in task.language.text:
            raise InputError(
                f"the language line would draw {token} as a letter; write it as {role} in the "
                "vocab line, which need only have the model's order, or give --inputs"
            )


def line_name(program: Program) -> str | None:
    """Return the name of the task that its `language` line stands for.

    A string comes after `<bos>` unless the vocabulary has none, and before `<sep>` or `<eos>` if
    the program says where to score by that token.
    """
    if not (language := language_of(program)):
        return None
    where = program.scoring.where if program.scoring else None
    read = [*(x.expr for y in where.steps for x in program.lineage(y)), where] if where else []
    tested = {x.symbol.name for expr in read for x in expr.walk() if isinstance(x, s.IsToken)}
    before = [BOS] if not program.vocab or BOS in program.vocab else []
    tokens = [*before, *language.alphabet, *(x for x in (SEP, EOS) if x in tested)]
    return f"language {language.text} over {' '.join(map(quote, tokens))}"


@lru_cache(maxsize=32)
def line_task(name: str) -> Task | None:
    """Return the task that a name from `line_name` stands for, and None for any other name."""
    if not (found := _LINE.fullmatch(name)):
        return None
    tokens = Vocab.parse(found[2]).tokens
    language = Language.of_line(found[1], [x for x in tokens if not is_special(x)])
    frame = [x for x in tokens if x == BOS], [x for x in tokens if x in (SEP, EOS)]
    summary = f"members and near misses of {language}"
    return task_of(name, summary, language, None, Defaults(), frame)
