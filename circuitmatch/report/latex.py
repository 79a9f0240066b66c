"""A table for a paper, as LaTeX that pdflatex compiles. Names and tokens stay text."""

import re
import textwrap
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

_LETTERS = 92
"""About as many fit across the text of a page, in small type."""
_BETWEEN = 2
"""The letters that the space between two columns takes."""
_PAGE_ROWS = 40
_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    '"': r"\texttt{\char34}",
    "–": "--",
    "…": r"\ldots{}",
    "±": r"\ensuremath{\pm}",
    "²": r"\ensuremath{^2}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))
_GREEK = re.findall(
    r"\w+",
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
)


@dataclass(frozen=True)
class PaperTable:
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Collection[int] = (0,)
    """These are set flush left, and broken into lines if need be. The others hold figures."""


def to_latex(table: PaperTable, label: str) -> bytes:
    """Write a float for the booktabs package, or a `longtable` if it would not fit a page."""
    own = _column_kinds(table)
    kinds, starts = "".join(own), [r"\raggedright " if x[0] == "p" else "" for x in own]
    caption = rf"\caption{{{escaped(table.caption)}}}\label{{tab:{label}}}"
    head = [r"\toprule", " & ".join(_header(table, k) for k in range(len(table.headers))) + r" \\"]
    cells = ([x + escaped(y) for x, y in zip(starts, row, strict=True)] for row in table.rows)
    rows = [" & ".join(x) + r" \tabularnewline" for x in cells]
    setting = r"\footnotesize\setlength{\tabcolsep}{4pt}"
    if len(rows) > _PAGE_ROWS:
        start = ["{" + setting, rf"\begin{{longtable}}{{{kinds}}}", caption + r" \\", *head]
        start += [r"\midrule\endfirsthead", *head, r"\midrule\endhead"]
        lines = [r"% \usepackage{booktabs,longtable}", *start, *rows, r"\bottomrule"]
        lines.append(r"\end{longtable}}")
    else:
        start = [r"\begin{table*}[tp]", rf"\centering{setting}", caption, r"\smallskip"]
        start += [rf"\begin{{tabular}}{{{kinds}}}", *head, r"\midrule"]
        lines = [r"% \usepackage{booktabs}", *start, *rows, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table*}"]
    return "\n".join([*lines, ""]).encode()


def escaped(text: str) -> str:
    composed = unicodedata.normalize("NFC", text)
    return "".join(_LATEX.get(c) or _for_pdflatex(c) for c in composed)


def _header(table: PaperTable, column: int) -> str:
    """A long header over figures takes several lines."""
    lines = _header_lines(table, column)
    if len(lines) == 1:
        return escaped(lines[0])
    return r"\shortstack[r]{" + r"\\".join(rf"\strut {escaped(x)}" for x in lines) + "}"


def _header_lines(table: PaperTable, column: int) -> list[str]:
    if column in table.text_columns:
        return [table.headers[column]]
    width = max([8, *(len(row[column]) for row in table.rows)])
    return textwrap.wrap(table.headers[column], width, break_long_words=False)


def _column_kinds(table: PaperTable) -> list[str]:
    """If the table is too wide, its widest columns of text share the room that is left."""
    columns = range(len(table.headers))
    widths = np.array(
        [max(map(len, [*_header_lines(table, k), *(x[k] for x in table.rows)])) for k in columns]
    )
    is_text, most = np.isin(columns, [*table.text_columns]), int(widths.max())
    while (
        most > 12 and (np.where(is_text, widths.clip(max=most), widths) + _BETWEEN).sum() > _LETTERS
    ):
        most -= 1
    broken = rf"p{{{most / _LETTERS:.2f}\textwidth}}"
    return ["r" if not is_text[k] else broken if widths[k] > most else "l" for k in columns]


def _for_pdflatex(character: str) -> str:
    """Return ASCII that needs no package: an accent, a Greek letter, or else the code point."""
    letter, *marks = list(unicodedata.normalize("NFKD", character))
    if character.isascii():
        return character if character.isprintable() else " "
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(letter, "")):
        name = greek[2].lower().replace("lamda", "lambda")
        name = name.title() if greek[1] == "CAPITAL" else name
        if name in _GREEK and not marks:
            return rf"\ensuremath{{\{name}}}"
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return rf"{{[}}U+{ord(character):04X}{{]}}"
