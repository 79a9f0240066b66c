"""`verify`: whether a program equals a language, or another program, at every length."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from circuitmatch import tasks
from circuitmatch.arguments import MAX_SEED, check_range, checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.vocab import Vocab, is_special
from circuitmatch.errors import InputError
from circuitmatch.languages.language import Language, line_of, named_letters, read_alphabet
from circuitmatch.tasks.registry import task_name
from circuitmatch.verification.question import LONGEST
from circuitmatch.verification.sides import Matchup, against_language, against_program
from circuitmatch.verification.walking import BreadthFirst, long_counterexample

_FIRST_WALK = 30_000_000
_WHOLE_WALK = 1_500_000_000
_RANDOM_WALKS = 1_000_000_000
"""These count operations on numbers, of which a core does about 5e8 a second."""
_PROOF = 30_000_000
_NO_TOKEN = 'no token is named; give the alphabet, as in --alphabet "a b"'


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. `str` gives it in words."""

    outcome: str
    """`equal`, which is proved for every length; `differ`; or `unknown`."""
    counterexample: list[str] | None
    """Its tokens, without `<bos>`."""
    answers: tuple[str, str] | None
    """Of the two sides, at the counterexample's last token."""
    length: int
    """Up to this length, every string was run or led to a state that was, and the two agree."""
    scope: str
    """What was compared, and on which strings."""
    proof: str | None = None
    """`states` if every state that can be reached was run, or `invariant` if z3 found one."""

    @property
    def is_shortest(self) -> bool:
        """Whether there is a counterexample, and it is known that none is shorter."""
        return self.counterexample is not None and len(self.counterexample) <= self.length + 1

    def to_json(self) -> dict[str, Any]:
        """Return what `verify --json` prints."""
        return {**asdict(self), "is_shortest": self.is_shortest}

    def __repr__(self) -> str:
        if self.outcome == "equal":
            how = "z3 found an invariant" if self.proof == "invariant" else "every state was run"
            lines = [f"equal: proved for every length, as {how}."]
        elif self.counterexample is None or self.answers is None:
            lines = [
                f"unknown: they agree on every string of up to {self.length:,} tokens and on long "
                "random ones, but no proof was found."
            ]
        else:
            size = f"{len(self.counterexample):,}"
            lines = [
                f"differ: a shortest counterexample has length {size}."
                if self.is_shortest
                else f"differ: a counterexample has length {size}, and none has {self.length:,} "
                "or less.",
                f"  {' '.join(self.counterexample) or 'the empty string'}",
                f"After it, the program gives {self.answers[0]} and the other side "
                f"{self.answers[1]}.",
            ]
        return "\n".join([*lines, f"Compared: {self.scope}."])


@checked
def verify(
    program: Program | str | Path,
    other: Program | str | Path | None = None,
    *,
    regex: Any = None,
    alphabet: str | Iterable[str] | None = None,
    seed: int = 0,
) -> Verification:
    """Prove a program equal to another or to a regular language, or find where they differ.

    Parameters
    ----------
    program, other
        Programs, or their files. With neither `other` nor `regex`, the program is compared with
        the language of its own `language` or `task` line.
    regex
        A regular expression or an automaton, as for `decide`. A program with `score set` is
        compared with the tokens that may come next, one whose classes are the automaton's states
        with the state, and one with no `predict` lines, by its last step, with membership.
    alphabet
        The letters, for a program with no `vocab` line. By default, those that either side names.
    seed
        Of the long random strings, which are tried when the search of short ones is spent.

    Returns
    -------
    Verification
        Its `outcome` is `equal`, `differ` or `unknown`, with a `counterexample` if they differ.

    Examples
    --------
    >>> cm.verify("examples/d2.crasp", regex="(a(ab)*b)*").outcome
    'equal'
    >>> cm.verify("examples/d2.crasp", regex="(a(a(ab)*b)*b)*").counterexample
    ['a', 'a']
    """
    check_range("seed", seed, 0, MAX_SEED)
    if other is not None and regex is not None:
        raise InputError("give another program or a regular expression, not both")
    given = [
        x if isinstance(x, Program) else load_program(x) for x in (program, other) if x is not None
    ]
    letters = None if alphabet is None else read_alphabet(alphabet)
    if other is not None:
        first, second = _over_one_alphabet(given, letters)
        return _settled(against_program(first, second), seed)
    line = _own_line(given[0]) if regex is None else line_of(regex)
    if letters is None and not _declared(given[0]):
        named = {x.name for x in given[0].literals() if not is_special(x.name)}
        words = tuple(sorted(x for x in named if len(x) > 1))
        letters = tuple(sorted({*named_letters(line, words), *named}))
    (bound,) = _over_one_alphabet(given, letters)
    language = Language.of_line(line, _ordinary(bound.vocab))
    # A language line draws near misses, so its program answers for those too.
    return _settled(against_language(bound, language.automaton, not bound.language), seed)


def _settled(matchup: Matchup, seed: int) -> Verification:
    """Refuse to call two sides equal for the reason that they are never compared."""
    found = settle(matchup, seed)
    if found.outcome == "equal" and not matchup.is_scored_at_start:
        scored = replace(matchup.question, differs=matchup.scored)
        anywhere = replace(matchup, question=scored, answers=lambda _: ("scored", "not"))
        if settle(anywhere, seed, 0.1).outcome == "equal":
            raise InputError(f"no position is scored, so nothing is compared: {matchup.scope}")
    return found


def settle(matchup: Matchup, seed: int, effort: float = 1.0) -> Verification:
    """Walk a little, try for a proof, and then walk as far as this share of the limits allows."""
    from circuitmatch.verification.proving import prove
    from circuitmatch.verification.unrolling import unrolled

    if matchup.is_scored_at_start and len(set(matchup.answers([]))) > 1:
        return Verification("differ", [], matchup.answers([]), 0, matchup.scope)
    question = matchup.question
    walk = BreadthFirst(question)
    walk.run(_FIRST_WALK)
    if walk.counterexample is None and not walk.is_closed:
        if prove(question, int(effort * _PROOF)):
            return Verification("equal", None, None, walk.length, matchup.scope, "invariant")
        walk.run(int(effort * _WHOLE_WALK))
    if walk.is_closed:
        return Verification("equal", None, None, walk.length, matchup.scope, "states")
    word, covered = walk.counterexample, walk.length
    if word is None:
        long = long_counterexample(question, int(effort * _RANDOM_WALKS), seed)
        longest = len(long) - 1 if long else LONGEST
        covered, shortest = unrolled(question, covered, longest, int(effort * _PROOF))
        word = shortest or long
    if word is None:
        return Verification("unknown", None, None, covered, matchup.scope)
    answers = matchup.answers(word)
    assert answers[0] != answers[1], "the interpreter does not confirm the counterexample"
    return Verification("differ", word, answers, covered, matchup.scope)


def _own_line(program: Program) -> str:
    name = task_name(program)
    if not name or not (language := tasks.get(name).language):
        raise InputError(
            f"{program.name or 'the program'} names no regular language of its own; give another "
            "program, or --regex"
        )
    return language.text


def _declared(program: Program) -> Vocab | None:
    return program.vocab or (tasks.get(name).vocab if (name := task_name(program)) else None)


def _ordinary(vocab: Vocab | None) -> list[str]:
    assert vocab is not None
    return [x for x in vocab.tokens if not is_special(x)]


def _over_one_alphabet(programs: list[Program], letters: tuple[str, ...] | None) -> list[Program]:
    """Give each a vocabulary: its own, the other's, or the tokens that are named."""
    own = [_declared(x) for x in programs]
    shared = next(filter(None, own), None)
    if shared is None:
        named = [x.name for program in programs for x in program.literals()]
        if not named and not letters:
            raise InputError(_NO_TOKEN)
        shared = programs[0].infer_vocab([named, letters or ()])
        if letters is not None:
            shared = Vocab.of([*letters, *filter(is_special, shared.tokens)])
    alphabets = [_ordinary(x or shared) for x in own] + ([list(letters)] if letters else [])
    if not alphabets[0]:
        raise InputError(_NO_TOKEN)
    for token in sorted(set().union(*alphabets).difference(set.intersection(*map(set, alphabets)))):
        raise InputError(
            f"the alphabets differ: only one has {token}; give both sides the same ordinary tokens"
        )
    return [x.with_vocab(vocab or shared) for x, vocab in zip(programs, own, strict=True)]
