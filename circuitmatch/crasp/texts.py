"""The values of steps as short texts, for tables."""

from collections.abc import Sequence
from html import escape
from typing import Any

_SHOWN_MEMBERS = 6

Column = tuple[str, list[str]]
"""A title, and a text for each token."""


def texts_of(values: Sequence[Any]) -> list[str]:
    """Return a text for each of one step's values along a sequence."""
    return list(map(_text, values, [{}, *values[:-1]]))


def to_html(columns: Sequence[Column]) -> str:
    """Return a table with one row for each title."""
    rows = []
    for title, texts in columns:
        cells = "".join(f"<td>{escape(x)}</td>" for x in texts)
        rows.append(f"<tr><th>{escape(title)}</th>{cells}</tr>")
    return f"<table>{''.join(rows)}</table>"


def _text(value: Any, before: Any) -> str:
    if isinstance(value, bool):
        return "T" if value else "."
    if isinstance(value, int):
        return str(value)
    # A large family shows what is new first, so that the cut hides only what was seen above.
    members = list(value)
    if len(members) > _SHOWN_MEMBERS:
        members.sort(key=lambda member: before.get(member) == value[member])
    words = [m if value[m] is True else f"{m}={value[m]}" for m in members[:_SHOWN_MEMBERS]]
    more = len(members) - len(words)
    return " ".join(words) + (f" +{more}" if more else "") or "."
