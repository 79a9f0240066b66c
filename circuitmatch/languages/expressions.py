"""From a regular expression to its automaton. Python's own parser reads the expression."""

import re
import string
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from re import _parser as parser
from typing import Any, NamedTuple

from circuitmatch.errors import InputError
from circuitmatch.languages.automaton import Automaton, minimal

MAX_CHARACTERS = 5_000
MAX_NODES = 10_000
"""Of the expression with its counted repeats written out."""
_MAX_WORK = 1_000_000

_PRIVATE = 0xF0000
"""Tokens of several characters are given to the parser as characters from here on."""
_PIECE = r"\\.|\{[\d\s,]*\}|\(\?(?:P<\w+>|P=\w+|[a-zA-Z-]*[:)]|<?[=!])"
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_REFUSED = {
    "GROUPREF": "a back-reference, which can define a language that is not regular",
    "GROUPREF_EXISTS": "a conditional on a group; write the two cases with |",
    "ATOMIC_GROUP": "an atomic group, whose meaning depends on the order of matching",
    "POSSESSIVE_REPEAT": "a possessive repeat, whose meaning depends on the order of matching; "
    "for a repeat of a repeat, write (a*)+",
}
_TEXTBOOK = {
    "ε": "write () for the empty string",
    "ϵ": "write () for the empty string",
    "λ": "write () for the empty string",
    "Σ": "write . for any letter, and give the alphabet",
    "∪": "write | for a union",
    "∗": "write * for a repeat",
    "·": "write the parts side by side",
    "¬": "write [^a] for another letter, or (?!...$).* for a complement",
    ",": "write a set as [ab] or a|b",
    "{": "write a set as [ab], and a repeat with a number, as a{3}",
    "'": "leave out the quotes",
    "∅": "leave out the empty language",
}
_EMPTY = frozenset[Any]()

Item = tuple[Any, Any]
"""An operation of the parser, and its argument."""


def letters_of(expression: str, words: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return the letters that an expression names, where those are all that it can match.

    `words` are tokens of several characters that it may have.
    """
    found: set[str] = set()
    tree = _parse(expression, words)
    # A wildcard in a look-ahead can match only what the rest of the expression does.
    consumed = list(_leaves(tree, with_look_aheads=False))
    for op, value in _leaves(tree):
        if op == "LITERAL":
            found.add(words[value - _PRIVATE] if 0 <= value - _PRIVATE < len(words) else chr(value))
        elif op == "RANGE":
            found.update(map(chr, range(value[0], min(value[1], value[0] + 1_000) + 1)))
        elif op == "CATEGORY" and str(value) == "CATEGORY_DIGIT":
            found.update(string.digits)
        elif (op, value) in consumed:
            raise InputError(
                "the expression has a wildcard or a negated class, so its language depends on "
                'the alphabet; give that, as in --alphabet "a b c"'
            )
    for sign in re.sub(_PIECE, "", expression):
        is_odd = not sign.isascii() and unicodedata.category(sign) not in ("Ll", "Lu", "Lo")
        if sign in found and (sign in _TEXTBOOK or is_odd):
            hint = _TEXTBOOK.get(sign, "write an operator as Python does")
            raise InputError(
                f"Python's syntax reads {sign} as a letter; {hint}, or list it in the alphabet"
            )
    return tuple(sorted(found))


def automaton_of(expression: str, alphabet: tuple[str, ...]) -> Automaton:
    """Return the automaton of the strings that the expression matches from end to end."""
    tree = _parse(expression, alphabet)
    signs = [x if len(x) == 1 else chr(_PRIVATE + k) for k, x in enumerate(alphabet)]
    for op, value in _leaves(tree):
        if op in ("LITERAL", "NOT_LITERAL") and (letter := chr(value)) not in signs:
            hint = f"; {_TEXTBOOK[letter]}" if letter in _TEXTBOOK else ""
            raise InputError(
                f"the expression has the letter {letter!r}, which is not in the alphabet "
                f"({' '.join(alphabet)[:80]}){hint}"
            )
        if op == "RANGE" and value[1] >= _PRIVATE:
            raise InputError("a range in [...] is one of single characters; list longer tokens")
    graph = _Thompson(dict(zip(signs, alphabet, strict=True)))
    start = graph.closure([_Thread(graph.sequence(tree, graph.END), _EMPTY)], is_start=True)
    return minimal(alphabet, start, graph.successors, graph.accepts)


def _parse(expression: str, alphabet: tuple[str, ...]) -> Any:
    if len(expression) > MAX_CHARACTERS:
        raise InputError(f"an expression may have at most {MAX_CHARACTERS:,} characters")
    if re.search(r"[^\\]\s\+\s+[^\s|)]", expression):
        raise InputError(
            "a + between spaces may be a union or a repeat; write a|b for one, a+b for the other"
        )
    if re.search(r"[\w)\]}]\s*\^", expression):
        raise InputError("Python's syntax has no exponents; write a*, a+ or a{3}, without ^")
    signs = {x: chr(_PRIVATE + k) for k, x in enumerate(alphabet) if len(x) > 1}
    words = "".join(f"|{re.escape(x)}" for x in sorted(signs, key=len, reverse=True))
    # No token has a space in it, so spaces only set tokens apart.
    text = re.sub(rf"{_PIECE}{words}", lambda x: signs.get(x[0], x[0]), expression)
    text = re.sub(r"(\\.)|\s", lambda x: x[1] or "", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = parser.parse(text)
    except (re.error, OverflowError) as error:
        cause = error.msg if isinstance(error, re.error) else error
        raise InputError(f"{expression[:80]} is not a regular expression: {cause}") from None
    except RecursionError:
        raise InputError("the expression nests too deeply") from None
    _check_flags(tree.state.flags)
    return tree


def _check_flags(flags: int) -> None:
    if flags & re.IGNORECASE:
        raise InputError("tokens that differ in case are different; write [aA] in place of (?i)")


def _leaves(items: Iterable[Item], depth: int = 0, with_look_aheads: bool = True) -> Iterator[Item]:
    """Yield the tests of a letter, and refuse what has no automaton here."""
    if depth > 100:
        raise InputError("the expression nests too deeply")
    for code, value in items:
        op = str(code)
        if op in _REFUSED:
            raise InputError(f"the expression has {_REFUSED[op]}")
        if op == "AT" and "BOUNDARY" in str(value):
            raise InputError("the expression has \\b or \\B, and tokens have no word boundaries")
        if op in ("ASSERT", "ASSERT_NOT") and value[0] < 0:
            raise InputError("the expression has a look-behind; only look-aheads are read")
        if op == "SUBPATTERN":
            _check_flags(value[1])
        if op == "IN":
            yield from _leaves(value, depth)
        elif op == "BRANCH":
            for branch in value[1]:
                yield from _leaves(branch, depth + 1, with_look_aheads)
        elif op in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT"):
            yield from _leaves(value[-1], depth + 1, with_look_aheads)
        elif op in ("ASSERT", "ASSERT_NOT"):
            yield from _leaves(value[-1], depth + 1) if with_look_aheads else ()
        elif op not in ("AT", "FAILURE"):
            yield op, value


def _matches(op: str, value: Any, sign: str, token: str) -> bool:
    if op == "IN":
        tests = [(str(x), y) for x, y in value]
        is_listed = any(_matches(x, y, sign, token) for x, y in tests if x != "NEGATE")
        return is_listed != (tests[0][0] == "NEGATE")
    if op == "RANGE":
        return bool(value[0] <= ord(sign) <= value[1])
    if op == "CATEGORY":
        name = str(value).split("_")
        return bool(re.fullmatch(f"{_CATEGORIES[name[-1]]}+", token)) != ("NOT" in name)
    return op == "ANY" or (op != "FAILURE" and (ord(sign) == value) == (op == "LITERAL"))


class _Thread(NamedTuple):
    """One way of matching: where it stands, and the look-aheads that are still open."""

    node: int
    promises: frozenset[tuple[bool, "frozenset[_Thread]"]]
    """Whether each must match or must not, and its own threads."""


class _Thompson:
    """A nondeterministic automaton, whose sets of threads are the states of a deterministic one."""

    END, REST = 0, 1
    """The end of the string; and the end of a look-ahead, after which anything may follow."""

    def __init__(self, signs: dict[str, str]) -> None:
        """`signs` has each token of the alphabet, under the character that stands for it."""
        self._signs, self._work = signs, 0
        self._every = frozenset(range(len(signs)))
        self._nodes: list[tuple[str, Any, list[int]]] = [
            ("letter", _EMPTY, []),
            ("letter", self._every, [self.REST]),
        ]

    def sequence(self, items: Any, then: int) -> int:
        """Return a node that matches the items, and goes on to the node `then`."""
        for code, value in reversed(list(items)):
            then = self._item(str(code), value, then)
        return then

    def closure(self, threads: list[_Thread], is_start: bool = False) -> frozenset[_Thread]:
        """Follow every move that reads no letter."""
        seen, waiting = set(), list(threads)
        while waiting:
            thread = waiting.pop()
            self._spend(1 + len(thread.promises))
            if thread in seen:
                continue
            seen.add(thread)
            kind, value, targets = self._nodes[thread.node]
            promises: Any = thread.promises
            if kind == "ahead":
                own = self.closure([_Thread(value[1], _EMPTY)], is_start)
                promises = self._open([*promises, (value[0], own)])
            if kind != "letter" and promises is not None and (kind != "start" or is_start):
                waiting += [_Thread(x, promises) for x in targets]
        return frozenset(x for x in seen if self._nodes[x.node][0] == "letter")

    def successors(self, threads: frozenset[_Thread]) -> list[frozenset[_Thread]]:
        return [self._after(threads, letter) for letter in range(len(self._signs))]

    def accepts(self, threads: frozenset[_Thread]) -> bool:
        ended = (x for x in threads if x.node in (self.END, self.REST))
        return any(all(self.accepts(own) == wanted for wanted, own in x.promises) for x in ended)

    def _after(self, threads: frozenset[_Thread], letter: int) -> frozenset[_Thread]:
        self._spend(1 + len(threads) // 8)
        moved = []
        for node, promises in threads:
            _, letters, targets = self._nodes[node]
            if letter in letters:
                still = self._open([(x, self._after(own, letter)) for x, own in promises])
                if still is not None:
                    moved.append(_Thread(targets[0], still))
        return self.closure(moved)

    def _open(self, promises: list[tuple[bool, frozenset[_Thread]]]) -> frozenset[Any] | None:
        """Return the promises that are not yet settled, or None if one is broken."""
        still = []
        for wanted, own in promises:
            has_matched = _Thread(self.REST, _EMPTY) in own
            if own and not has_matched:
                still.append((wanted, own))
            elif has_matched != wanted:
                return None
        return frozenset(still)

    def _item(self, op: str, value: Any, then: int) -> int:
        if op == "SUBPATTERN":
            return self.sequence(value[-1], then)
        if op == "BRANCH":
            return self._add("either", None, [self.sequence(x, then) for x in value[1]])
        if op in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = value
            return self._repeat(least, most, body, then)
        if op in ("ASSERT", "ASSERT_NOT"):
            return self._add("ahead", (op == "ASSERT", self.sequence(value[1], self.REST)), [then])
        if op == "AT" and "BEGINNING" in str(value):
            return self._add("start", None, [then])
        if op == "AT":
            more = self._add("letter", self._every, [self.REST])
            return self._add("ahead", (False, more), [then])
        self._spend(len(self._signs))
        tokens = enumerate(self._signs.items())
        letters = frozenset(k for k, x in tokens if _matches(op, value, *x))
        return self._add("letter", letters, [then])

    def _repeat(self, least: int, most: int, body: Any, then: int) -> int:
        node = then
        if most == parser.MAXREPEAT:
            node = self._add("either", None, [then])
            again = self.sequence(body, node)
            self._nodes[node][2].append(again)
            if least:
                node, least = again, least - 1
        else:
            for _ in range(most - least):
                node = self._add("either", None, [then, self.sequence(body, node)])
        for _ in range(least):
            self._spend(1)
            node = self.sequence(body, node)
        return node

    def _add(self, kind: str, value: Any, targets: list[int]) -> int:
        if len(self._nodes) >= MAX_NODES:
            raise InputError(
                f"with its repeats written out, the expression has over {MAX_NODES:,} parts, "
                "which is the limit"
            )
        self._nodes.append((kind, value, targets))
        return len(self._nodes) - 1

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise InputError(
                f"the expression's automaton is too large: building it passes {_MAX_WORK:,} "
                "moves, which is the limit"
            )
