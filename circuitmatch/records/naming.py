"""Showing a count that has no name as its expression.

Files and tables in Python key such a count as `M.1`, which its author never wrote.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.records.report import StepRecord

Stored = TypeVar("Stored", bound=BaseModel)

_KEY = re.compile(r"(?<![\w.])(\w+\.\d+)(?!\w)(\[[^\]]*\])?")
_USERS_TEXT = {"program", "model", "inputs", "hypothesis", "command", "label", "by", "after"}
_USERS_TEXT |= {"tokens", "base", "input", "mismatches", "counterexamples"}
"""Fields that hold what the user wrote, which may look like a key."""


def expressions(parts: Sequence[StepRecord]) -> dict[str, str]:
    """Return each count's expression, by its key. Equal ones also say which step they are in."""
    found: dict[str, str] = {}
    for part in parts:
        expression = re.sub(r" for [\w, ]+ in Sigma$", "", part.definition.partition(":= ")[2])
        found[part.name] = in_words(expression, found)
    times = Counter(found.values())
    return {key: x if times[x] == 1 else f"{x} in {whole_of(key)}" for key, x in found.items()}


def in_words(text: str, names: Mapping[str, str]) -> str:
    """Return a name or a sentence with expressions in place of keys."""
    if text in names:
        return names[text]
    return _KEY.sub(lambda x: f"({names[x[1]]})" if x[1] in names else x[0], text)


def spelled_out(record: Stored, parts: Sequence[StepRecord]) -> Stored:
    """Return a copy of a record for people to read, with no key of these `parts` in it."""
    names = expressions(parts)
    return _replaced(record, names) if names else record


def _replaced(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return in_words(value, names)
    if isinstance(value, BaseModel):
        fields = {x: _replaced(y, names) for x, y in value if x not in _USERS_TEXT}
        return value.model_copy(update=fields)
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_replaced(x, names) for x in value]
    if isinstance(value, dict):
        return {names.get(key, key): x for key, x in value.items()}
    return value
