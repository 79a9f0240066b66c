"""From text to a checked `Program`, a line at a time."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from circuitmatch.arguments import checked
from circuitmatch.crasp.notation import POS_EVEN, CrReader, Line, from_paper, is_cr
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.resolve import Resolver
from circuitmatch.crasp.syntax import Output, Periodic, Scoring
from circuitmatch.data.files import check_size, read_text
from circuitmatch.data.vocab import QUOTED, Vocab
from circuitmatch.errors import InputError, ProgramError

MAX_BYTES = 2_000_000
MAX_STEPS = 2_000
MAX_LINE = 10_000
MAX_CODE = 200_000
MAX_NESTING = 100

_TIES = ("vocab", "classes", "task", "language", "predict", "score")
_KEYWORD = re.compile(
    r"""\s*(vocab|task|predict|score|language(?=\s+["{])|(?:classes|language)(?!.*(:=|≔)))"""
    r"(?!\S)(?!\s*(:=|≔))"
)


@checked
def load_program(path: str | Path) -> Program:
    """Read a program from a file.

    Parameters
    ----------
    path
        A `.crasp` file, or a `.cr` file of coli-saar/c-rasp.

    Returns
    -------
    Program
        The program, type-checked.

    Examples
    --------
    >>> [x.name for x in cm.load_program("examples/d2.crasp").steps]
    ['OPEN', 'CLOSE', 'DEPTH']
    """
    check_size(Path(path), "program", MAX_BYTES)
    return parse_program(read_text(Path(path), "program"), name=str(path))


@checked
def parse_program(source: str, name: str = "") -> Program:
    """Read a program from its text.

    Parameters
    ----------
    source
        The lines of the program.
    name
        What errors and reports call it.

    Returns
    -------
    Program
        The program, type-checked.

    Examples
    --------
    >>> cm.parse_program("N := #[j <= i] Q_a").run("a b a")["N"].tolist()
    [1, 1, 2]
    """
    try:
        return _parse(source, name)
    except ProgramError as error:
        raise ProgramError(error.cause, error.line, error.column, name, source) from None


def _parse(source: str, name: str) -> Program:
    lines = _lines(source)
    cr = CrReader() if is_cr([x.text for x in lines.values()], name) else None
    resolver = Resolver()
    ties: dict[str, list[tuple[int, Line]]] = {x: [] for x in _TIES}
    for number, line in lines.items():
        if (keyword := _KEYWORD.match(line.text)) and not (cr and "=" in line.text.split()[1:2]):
            kind = keyword[1]
            if ties[kind] and kind != "predict":
                raise ProgramError(f"there is a {kind} line on line {ties[kind][0][0]}", number, 1)
            ties[kind].append((number, line))
            continue
        if cr:
            line = cr.read(line, number)
            # That interpreter counts positions from 0.
            resolver.predicates = {POS_EVEN: Periodic(2, 1)} if POS_EVEN in cr.imported else {}
        if line.text and not line.text.lstrip().startswith("#"):
            resolver.add_step(_tree(line, "step", number), number)
    # These lines may name any step, wherever they stand.
    outputs: list[Output] = [
        resolver.output(_tree(line, _kind(line, resolver), n), n) for n, line in ties["predict"]
    ]
    scoring: list[Scoring] = [
        resolver.scoring(_tree(line, "score", n), n) for n, line in ties["score"]
    ]
    if not resolver.steps:
        raise ProgramError("the program has no steps; write one as NAME := EXPR")
    if ties["task"] and ties["language"]:
        cause = "a task and a language both draw inputs; keep one of the two lines"
        raise ProgramError(cause, ties["language"][0][0], 1)
    program = Program(
        steps=tuple(resolver.steps.values()),
        outputs=tuple(outputs),
        scoring=scoring[0] if scoring else None,
        vocab=_vocab(*ties["vocab"][0]) if ties["vocab"] else None,
        task=_task(*ties["task"][0]) if ties["task"] else None,
        name=name,
        source=source,
        classes=_vocab(*ties["classes"][0]) if ties["classes"] else None,
        language=_language(*ties["language"][0]) if ties["language"] else None,
    )
    program.check_bounds(1, len(program.vocab or "1"))
    return program


def _lines(source: str) -> dict[int, Line]:
    """Return the lines with anything but a comment, by number, after checking the limits."""
    if len(source) > MAX_BYTES:
        raise ProgramError(f"a program may have at most {MAX_BYTES:,} characters")
    lines: dict[int, Line] = {}
    code = 0
    for number, text in enumerate(source.split("\n"), 1):
        start = text.lstrip()
        if not start or start.startswith("//") or re.match(r"#(?!\s*import\b)", start):
            continue
        if not start.startswith(("vocab", "classes ", "language ")):
            code += len(text)
            if len(text) > MAX_LINE:
                cause = f"a line may have at most {MAX_LINE:,} characters; split it into steps"
                raise ProgramError(cause, number, MAX_LINE)
        if len(lines) >= MAX_STEPS or code > MAX_CODE:
            raise ProgramError(
                f"a program may have at most {MAX_STEPS:,} lines of code, and {MAX_CODE:,} "
                "characters in them; use a family for steps that differ only in a token"
            )
        lines[number] = Line.of(text)
    return lines


def _vocab(number: int, line: Line) -> Vocab:
    try:
        return Vocab.parse("".join(line.text.split(None, 1)[1:]))
    except InputError as error:
        raise ProgramError(str(error), number, 1) from None


def _kind(line: Line, resolver: Resolver) -> str:
    """Return the grammar's rule for a line.

    A predict line with no `when` gives a count, if it names a step or counts.
    """
    words = set(re.findall(r"#|\w+", line.text))
    return "value" if "when" not in words and words & {"#", *resolver.steps} else "predict"


def _task(number: int, line: Line) -> str:
    words = line.text.split()
    if len(words) != 2:
        raise ProgramError("a task line gives one name: task NAME", number, 1)
    return words[1]


def _language(number: int, line: Line) -> str:
    text = "".join(line.text.split(None, 1)[1:])
    if not re.fullmatch(rf"{QUOTED}|\{{.*\}}", text):
        cause = 'a language line gives a regular expression in double quotes: language "(ab)*"'
        raise ProgramError(cause, number, 1)
    return text


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    starts = ["step", "predict", "value", "score"]
    return Lark(grammar, parser="lalr", start=starts, propagate_positions=True)


def _tree(line: Line, start: str, number: int) -> Tree[Token]:
    line = from_paper(line)
    text = line.text
    try:
        tree = _lark().parse(text, start=start)
    except UnexpectedInput as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        column = len(text) + 1 if ended else error.column
        raise ProgramError(
            _explain(error, text, start, column), number, line.column(column)
        ) from None
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise ProgramError(f"this nests over {MAX_NESTING} deep; split it into steps", number, 1)
    for node in tree.iter_subtrees():
        places: list[Any] = [node.meta, *(x for x in node.children if isinstance(x, Token))]
        for place in places:
            place.column = line.column(getattr(place, "column", 1) or 1)
    return tree


def _explain(error: UnexpectedInput, text: str, start: str, column: int) -> str:
    rest = text[column - 1 :].split()
    found = f"unexpected {rest[0][:20]!r}" if rest else "the line ends too soon"
    assert isinstance(error, UnexpectedToken | UnexpectedCharacters)
    expected = error.expected if isinstance(error, UnexpectedToken) else error.allowed
    before = re.sub(QUOTED, "", text[: column - 1])
    if start == "step" and ":=" not in before:
        return f"{found}: a step is NAME := EXPR, and a comment starts with // or #"
    if start == "predict" and "when" not in before.split():
        return f"{found}: write predict TOKEN when EXPR"
    if start == "value":
        return f"{found}: write predict TOKEN when EXPR, or predict COUNT"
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
