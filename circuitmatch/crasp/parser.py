"""From text to a checked `Program`, a line at a time."""

import re
from functools import cache
from pathlib import Path

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from circuitmatch.crasp.program import Program
from circuitmatch.crasp.resolve import Resolver
from circuitmatch.crasp.syntax import Output, Scoring
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.files import read_text
from circuitmatch.vocab import QUOTED, Vocab

MAX_NESTING = 100

_KEYWORD = re.compile(r"\s*(vocab|task|predict|score)(?!\S)(?!\s*:=)")
_COMMENT = re.compile(rf"({QUOTED})|//.*")


def load_program(path: str | Path) -> Program:
    """Read a `.crasp` file."""
    return parse_program(read_text(Path(path), "program"), name=str(path))


def parse_program(source: str, name: str = "") -> Program:
    """Parse and type-check. `name` appears in errors and reports."""
    try:
        return _parse(source, name)
    except ProgramError as error:
        raise ProgramError(error.cause, error.line, error.column, name, source) from None


def _parse(source: str, name: str) -> Program:
    resolver = Resolver()
    ties: dict[str, list[tuple[int, str]]] = {"vocab": [], "task": [], "predict": [], "score": []}
    for number, line in enumerate(source.split("\n"), 1):
        text = _COMMENT.sub(lambda found: found[1] or "", line).rstrip()
        if keyword := _KEYWORD.match(text):
            kind = keyword[1]
            if ties[kind] and kind != "predict":
                raise ProgramError(f"there is a {kind} line on line {ties[kind][0][0]}", number, 1)
            ties[kind].append((number, text))
        elif text:
            resolver.add_step(_tree(text, "step", number), number)
    # These lines may name any step, wherever they stand.
    outputs: list[Output] = [
        resolver.output(_tree(text, "predict", n), n) for n, text in ties["predict"]
    ]
    scoring: list[Scoring] = [
        resolver.scoring(_tree(text, "score", n), n) for n, text in ties["score"]
    ]
    if not resolver.steps:
        raise ProgramError("the program has no steps; write one as NAME := EXPR")
    return Program(
        steps=tuple(resolver.steps.values()),
        outputs=tuple(outputs),
        scoring=scoring[0] if scoring else None,
        vocab=_vocab(*ties["vocab"][0]) if ties["vocab"] else None,
        task=_task(*ties["task"][0]) if ties["task"] else None,
        name=name,
        source=source,
    )


def _vocab(number: int, text: str) -> Vocab:
    try:
        return Vocab.parse(text.partition("vocab")[2])
    except InputError as error:
        raise ProgramError(str(error), number, 1) from None


def _task(number: int, text: str) -> str:
    words = text.split()
    if len(words) != 2:
        raise ProgramError("a task line gives one name: task NAME", number, 1)
    return words[1]


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    starts = ["step", "predict", "score"]
    return Lark(grammar, parser="lalr", start=starts, propagate_positions=True)


def _tree(text: str, start: str, number: int) -> Tree[Token]:
    try:
        tree = _lark().parse(text, start=start)
    except UnexpectedInput as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        column = len(text) + 1 if ended else error.column
        raise ProgramError(_explain(error, text, start, column), number, column) from None
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise ProgramError(f"this nests over {MAX_NESTING} deep; split it into steps", number, 1)
    return tree


def _explain(error: UnexpectedInput, text: str, start: str, column: int) -> str:
    rest = text[column - 1 :].split()
    found = f"unexpected {rest[0][:20]!r}" if rest else "the line ends too soon"
    assert isinstance(error, UnexpectedToken | UnexpectedCharacters)
    expected = error.expected if isinstance(error, UnexpectedToken) else error.allowed
    before = re.sub(QUOTED, "", text[: column - 1])
    if start == "step" and ":=" not in before:
        return f"{found}: a step is NAME := EXPR, and a comment starts with //"
    if start == "predict" and "when" not in before.split():
        return f"{found}: write predict TOKEN when EXPR"
    if start == "score" and "where" not in before.split():
        return f"{found}: write score token|set|label where EXPR"
    if before.rstrip().endswith("#"):
        return f"{found}: a count needs its range, as in #[j <= i] P"
    if "NUMBER" in expected:
        return f"{found}: expected a value"
    for opening, closing in ("[]", "()"):
        if before.count(opening) > before.count(closing):
            return f"{found}: a {opening} is not closed"
    if re.search(r"\?|\b(any|all|sum)\b", before.rpartition(":")[2]):
        return f"{found}: expected a colon"
    return f"{found}: expected an operator or the end of the line"
