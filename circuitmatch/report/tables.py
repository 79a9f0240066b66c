"""Tables as CSV and LaTeX, in which names and tokens stay text."""

import re
from typing import Any

import pandas as pd

_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
}


def to_csv(table: pd.DataFrame) -> bytes:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value

    return table.map(inert).to_csv(index=False, lineterminator="\n").encode()


def to_latex(table: pd.DataFrame) -> bytes:
    """A `tabular` for the booktabs package."""

    def cell(value: Any) -> str:
        if pd.isna(value):
            return "--"
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        return "".join(_LATEX.get(c, c) for c in text)

    kinds = "".join("r" if pd.api.types.is_numeric_dtype(x) else "l" for x in table.dtypes)
    cells = [list(table.columns), *table.to_numpy(dtype=object).tolist()]
    head, *rows = (" & ".join(map(cell, x)) + r" \\" for x in cells)
    lines = [rf"\begin{{tabular}}{{{kinds}}}", r"\toprule", head, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode()
