"""A few inputs in full, for the page's viewer."""

from typing import Literal

from circuitmatch.records.base import Record


class ReadingRecord(Record):
    """How well a linear probe of a step's location reads the step, on the test split."""

    step: str
    encoding: str
    metric: Literal["R2", "accuracy"]
    """Accuracy is for a family of which one member holds at a time."""
    fit: float
    """At the positions that need the step."""
    control: float
    """The same, in the model with its weights shuffled."""
    positions: int


class Example(Record):
    """Each list has an entry for every token. One that is empty text has no value there."""

    title: str
    tokens: list[str]
    positions: list[int]
    program: list[str]
    model: list[str]
    """The answers, where they are scored."""
    values: dict[str, list[str]]
    """Each step's value in the program."""
    held: dict[str, list[str]]
    """What the probe reads of each step, where the step is needed."""
    attention: dict[str, list[str]]
    """Each head's attention to every token so far, as thousandths with spaces between."""
