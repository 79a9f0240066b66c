"""Other ways of writing programs, put into ours a line at a time: the paper's, and `.cr` files."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from circuitmatch.data.vocab import QUOTED
from circuitmatch.errors import ProgramError, suggest

POS_EVEN = "pos_even"

Rule = tuple[str, Callable[[re.Match[str]], str]]

_QUOTES = str.maketrans("“”„", '"""')
_SIGNS = {
    **{"≤": "<=", "⩽": "<=", "≥": ">=", "⩾": ">=", "≠": "!=", "≔": ":=", "−": "-", "–": "-"},
    **{"×": "*", "·": "*", "⋅": "*", "¬": " not ", "∧": " and ", "&&": " and ", "∨": " or "},
    **{"||": " or ", "⊤": " true ", "⊥": " false ", "∈": " in ", "∃": " any ", "∀": " all "},
}
_BIG = {"⋁": "any", "∨": "any", "⋀": "all", "∧": "all", "∑": "sum", "Σ": "sum"}
_KEYWORDS = "i|j|any|all|sum|for|in|when|where|and|or|not|Sigma|vocab|task|predict|score"


@dataclass(frozen=True)
class Line:
    """`columns[k]` is where character `k` of the text stood in the source, counted from 1."""

    text: str
    columns: tuple[int, ...]

    @classmethod
    def of(cls, source: str) -> "Line":
        """Make a line without its comment, and with straight quotes."""
        text = source.translate(_QUOTES)
        text = re.sub(rf"({QUOTED})|//.*", lambda found: found[1] or "", text).rstrip()
        return cls(text, tuple(range(1, len(text) + 2)))

    def column(self, column: int) -> int:
        return self.columns[min(max(column, 1), len(self.columns)) - 1]

    def rewritten(self, rules: list[Rule]) -> "Line":
        """Rewrite the line. At each place, the first rule that matches applies."""
        patterns = [re.compile(pattern) for pattern, _ in rules]
        text, end = "", 0
        columns: list[int] = []
        for found in re.finditer("|".join(f"(?:{pattern})" for pattern, _ in rules), self.text):
            start = found.start()
            matches = (pattern.match(self.text, start) for pattern in patterns)
            new = next(rule(x) for x, (_, rule) in zip(matches, rules, strict=True) if x)
            text += self.text[end:start] + new
            kept = new == found[0]
            columns += self.columns[end : found.end() if kept else start]
            columns += [] if kept else [self.columns[start]] * len(new)
            end = found.end()
        return Line(text + self.text[end:], (*columns, *self.columns[end:]))


def _unchanged(found: re.Match[str]) -> str:
    return found[0]


def _congruence(found: re.Match[str]) -> str:
    position, sign, remainder, modulus = found.groups()
    return f"({position} % {modulus} {'!=' if sign == '≢' else '=='} {remainder})"


_PAPER: list[Rule] = [
    (
        r"([⋁∨⋀∧∑Σ])_\{\s*(\w+)\s*(?:∈|in\s)\s*(?:Σ|Sigma)\s*\}",
        lambda x: f" {_BIG[x[1]]} {x[2]} in Sigma:",
    ),
    # Tokens and subscripts may be any sign.
    (rf"{QUOTED}|(?<=\w)\[[^\]]*\]|(?<=_)\{{[^{{}}]*\}}|^\s*predict\s+\S+", _unchanged),
    (r"\b([ij])\s*([≡≢=])\s*(\d+)\s*\(\s*mod\s*(\d+)\s*\)", _congruence),
    (r"\b([ij])\s*([≡≢=])\s*(\d+)\s*mod\s*(\d+)", _congruence),
    (r"(?<=\w)[₀-₉ₐ-ₜ]+", lambda x: "_" + unicodedata.normalize("NFKC", x[0])),
    (r"(?<!\w)Σ(?!\w)", lambda _: "Sigma"),
    (r"!(?!=)", lambda _: " not "),
    ("|".join(map(re.escape, _SIGNS)), lambda x: _SIGNS[x[0]]),
]


def from_paper(line: Line) -> Line:
    return line.rewritten(_PAPER)


def is_cr(lines: list[str], name: str) -> bool:
    """Return whether this is a program for the interpreter of coli-saar/c-rasp."""
    code = "\n".join(lines)
    has_steps = ":=" not in code and "≔" not in code and re.search(r"^\s*\w+\s*=", code, re.M)
    return bool(has_steps and (name.endswith(".cr") or '"' in code or "#import" in code))


class CrReader:
    """Keeps a `.cr` file's imports. `pos_even` is left for the resolver, which knows i from j."""

    def __init__(self) -> None:
        self.imported: set[str] = set()

    def read(self, line: Line, number: int) -> Line:
        """Read one line. An import or a comment gives an empty one."""
        if found := re.fullmatch(r"\s*#\s*import\s+(.*)", line.text):
            if not re.fullmatch(rf"{POS_EVEN}|pred([1-9]\d{{0,5}})?", found[1]):
                hint = (
                    suggest(found[1], ["pred", POS_EVEN])
                    or f"; there are pred, predK and {POS_EVEN}"
                )
                raise ProgramError(
                    f"{found[1]} cannot be imported{hint}", number, found.start(1) + 1
                )
            self.imported.add(found[1])
        if line.text.lstrip().startswith("#"):
            return Line.of("")

        def window(found: re.Match[str]) -> str:
            if found[1] not in self.imported - {POS_EVEN}:
                cause = f"{found[1]} is not an imported relation; add #import pred, or predK"
                raise ProgramError(cause, number, line.column(found.start(1) + 1))
            return f"#[j = i - {found[1][4:] or 1}]"

        return line.rewritten(
            [
                (QUOTED, lambda x: f" Q[{x[0]}]"),
                (r"^\s*(\w+)\s*=", lambda x: re.sub(rf"^({_KEYWORDS})$", r"\1_", x[1]) + " :="),
                (r"#\s*\[\s*(\w+)\s*\]", window),
                ("#", lambda _: "#[j <= i] "),
                (rf"\b({_KEYWORDS})\b", lambda x: f"{x[0]}_"),
            ]
        )
