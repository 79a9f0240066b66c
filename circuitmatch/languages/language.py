"""A language as a user gives it: an expression or an automaton, over an alphabet."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from circuitmatch.data.files import check_size, read_text
from circuitmatch.data.vocab import Vocab, is_special
from circuitmatch.errors import InputError, brief
from circuitmatch.languages.automaton import DEAD, MAX_EXPLORED, Automaton, minimal
from circuitmatch.languages.expressions import automaton_of, letters_of

MAX_LETTERS = 128
_MAX_BYTES = 1_000_000
_KEYS = ("transitions", "initial_state", "final_states")


@dataclass(frozen=True)
class Language:
    text: str
    """As a `language` line has it: an expression in double quotes, or an automaton in JSON."""
    alphabet: tuple[str, ...]

    @cached_property
    def automaton(self) -> Automaton:
        if self.text.startswith('"'):
            return automaton_of(self.text[1:-1], self.alphabet)
        return _determinized(_table(self.text), self.alphabet)

    @classmethod
    def of_line(cls, text: str, alphabet: Iterable[str] | None = None) -> "Language":
        """Read the text of a `language` line. The alphabet is by default the letters in it."""
        language = cls(text, _checked(tuple(named_letters(text) if alphabet is None else alphabet)))
        _ = language.automaton
        return language

    def __str__(self) -> str:
        if self.text.startswith('"'):
            return self.text[1:-1]
        return f"the language of an automaton with {len(self.automaton)} states"


def read_language(source: Any, alphabet: str | Iterable[str] | None = None) -> Language:
    """Read an expression, a JSON file, its dictionary, or a DFA or an NFA of automata-lib."""
    letters = None if alphabet is None else read_alphabet(alphabet)
    return Language.of_line(line_of(source), letters)


def named_letters(text: str, words: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return the letters in the text of a `language` line, in which these words are tokens."""
    if text.startswith('"'):
        return letters_of(text[1:-1], words)
    table = _table(text)
    used = {letter for row in table["transitions"].values() for letter in row if letter}
    return tuple(table.get("input_symbols", sorted(used)))


def line_of(source: Any) -> str:
    """Return the text of the `language` line for any of the forms that `read_language` takes."""
    if isinstance(source, re.Pattern):
        source = (
            "(?i)" * bool(source.flags & re.I)
            + "(?x)" * bool(source.flags & re.X)
            + str(source.pattern)
        )
    if isinstance(source, Path) or (isinstance(source, str) and source.lower().endswith(".json")):
        check_size(Path(source), "automaton", _MAX_BYTES)
        source = _table(read_text(Path(source), "automaton"))
    if isinstance(source, str) and re.match(r"""\s*\{\s*["']\w+["']\s*:""", source):
        source = _table(source)
    if isinstance(source, str):
        if re.match(r"\s*\(\?[a-z]*x", source) and "#" in source:
            raise InputError("take the comments out of the expression, and leave out (?x)")
        text = re.sub(r'(\\.)|"', lambda x: x[1] or '\\"', " ".join(source.split()))
        return f'"{text}"'
    if all(hasattr(source, key) for key in (*_KEYS, "input_symbols", "states")):
        source = {key: getattr(source, key) for key in (*_KEYS, "input_symbols", "states")}
    if not isinstance(source, Mapping):
        raise InputError(
            f"a language is a regular expression or an automaton, not {type(source).__name__}"
        )
    return json.dumps(_named(source), ensure_ascii=False, separators=(",", ":"))


def read_alphabet(alphabet: str | Iterable[str]) -> tuple[str, ...]:
    """Read `a b c`, `a,b,c`, `abc`, `a..z` or a list."""
    if isinstance(alphabet, set | frozenset):
        return tuple(sorted(map(str, alphabet)))
    if not isinstance(alphabet, str):
        return tuple(map(str, alphabet))
    text = alphabet.strip()
    if re.fullmatch(r"[{\[].*\w.*[}\]]", text) and not re.search(r"^.\s|\s.$", text):
        text = text[1:-1]
    if re.fullmatch(r"[^\s,]+(\s*,\s*[^\s,]+)+", text):
        text = text.replace(",", " ")
    elif len(text.split()) == 1 and ".." not in text:
        if re.search(r"\w-\w", text):
            raise InputError(f"write the alphabet {text} with spaces, or a range as a..z")
        return tuple(text)
    return Vocab.parse(text).tokens if text else ()


def _checked(alphabet: tuple[str, ...]) -> tuple[str, ...]:
    if not alphabet:
        raise InputError('the language has no letters; give some, as in --alphabet "a b"')
    if len(alphabet) > MAX_LETTERS:
        raise InputError(f"an alphabet may have at most {MAX_LETTERS} letters")
    for letter in alphabet:
        if letter.split() != [letter] or not letter.isprintable() or is_special(letter):
            raise InputError(
                f"{letter!r} cannot be a letter: a token is printable and has no spaces, and one "
                "written <...> is outside the alphabet"
            )
        if alphabet.count(letter) > 1:
            raise InputError(f"the alphabet has the letter {letter} twice")
    return alphabet


def _table(text: str) -> dict[str, Any]:
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the automaton is not JSON: {brief(error)}") from None
    return _named(table)


def _named(table: Any) -> dict[str, Any]:
    """Check an automaton's table, and return it with numbers for its states and lists of them."""
    if not isinstance(table, Mapping) or any(key not in table for key in _KEYS):
        raise InputError(f"an automaton needs the keys {', '.join(_KEYS)}")
    rows = table["transitions"]
    if not isinstance(rows, Mapping) or not all(isinstance(x, Mapping) for x in rows.values()):
        raise InputError('an automaton\'s transitions are written {"state": {"letter": "state"}}')
    if len(rows) > MAX_EXPLORED:
        raise InputError(f"an automaton may have at most {MAX_EXPLORED:,} states")
    known = {str(x) for x in rows}

    def listed(states: Any) -> list[str]:
        # A state of a DFA that was made from an NFA is itself a set.
        if str(states) in known or not isinstance(states, list | tuple | set | frozenset):
            return [str(states)]
        return sorted(map(str, states))

    moves = {str(x): {str(a): listed(y) for a, y in row.items()} for x, row in rows.items()}
    start, finals = listed(table["initial_state"]), listed(table["final_states"])
    entered = {y for row in moves.values() for targets in row.values() for y in targets}
    # A state with no row is more often a slip than a dead end, unless strings may end in it.
    states = set(listed(table.get("states") or [*known, *start, *entered.intersection(finals)]))
    for state in sorted({*start, *finals, *entered} - states):
        raise InputError(
            f"the automaton names the state {state}, which it does not have; if it is no slip, "
            "list it under states, or give it an empty row of transitions"
        )
    if not start:
        raise InputError("the automaton has no initial state")
    if known and known.isdisjoint(start):
        raise InputError(f"the automaton's initial state {start[0]} has no transitions")
    moves |= {x: {} for x in sorted(entered - known)}
    found: dict[str, Any] = dict(zip(_KEYS, (moves, start, finals), strict=True))
    if letters := table.get("input_symbols") or table.get("alphabet"):
        if not isinstance(letters, Iterable):
            raise InputError("the automaton's input_symbols are a list of letters")
        found["input_symbols"] = list(read_alphabet(letters))
    elif any("ε" in row for row in moves.values()):
        raise InputError('write "" for a move that reads nothing, or list ε under input_symbols')
    return found


def _determinized(table: dict[str, Any], alphabet: tuple[str, ...]) -> Automaton:
    """A missing move leads to the dead state, and the letter "" is a move that reads nothing."""
    moves = table["transitions"]
    for letter in sorted({x for row in moves.values() for x in row if x} - set(alphabet)):
        raise InputError(f"the automaton has the letter {letter}, which is not in the alphabet")

    def closure(states: Iterable[str]) -> frozenset[str]:
        found, waiting = set(), list(states)
        while waiting:
            if (state := waiting.pop()) not in found:
                found.add(state)
                waiting += moves.get(state, {}).get("", [])
        return frozenset(found)

    def successors(states: frozenset[str]) -> list[frozenset[str]]:
        rows = [moves[x] for x in states if x in moves]
        return [closure(y for row in rows for y in row.get(letter, [])) for letter in alphabet]

    finals = set(table["final_states"])
    start = closure(table["initial_state"])
    automaton = minimal(alphabet, start, successors, lambda states: not finals.isdisjoint(states))
    # The states keep their names if each is one of the minimal automaton's.
    own, queue = {0: start}, [0]
    for state in queue:
        for target, states in zip(automaton.moves[state], successors(own[state]), strict=True):
            queue += [target] * (target not in own)
            if own.setdefault(target, states) != states:
                return automaton
    names = tuple(" ".join(own[x]) or DEAD for x in sorted(own))
    is_plain = all(re.fullmatch(r"\w+", x) for x in names) and len(set(names)) == len(names)
    return replace(automaton, own_names=names) if is_plain else automaton
