"""What all records share."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1

Interval = tuple[float, float]
"""The ends of a 95% interval."""
Lengths = tuple[int, int]
"""The least and the greatest of a range of lengths."""
Unit = Literal["task length", "tokens"]
Verdict = Literal["implements", "partly", "differs", "disagrees", "inconclusive"]
ORDER: tuple[Verdict, ...] = ("implements", "partly", "inconclusive", "differs", "disagrees")
"""From the best verdict for a program to the worst."""


class Record(BaseModel):
    """A stored record keeps the keys that this version does not use, so none is ever lost."""

    model_config = ConfigDict(extra="allow")
