"""The order of checkpoints in training, as their names give it."""

import re
from collections.abc import Sequence
from pathlib import PurePath

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kKM](?![a-zA-Z]))?")
_UNITS = {"k": 1e3, "K": 1e3, "M": 1e6}
_CLOCK = re.compile(r"((step|iter|epoch)[a-z]*|(?<![a-z])(it|ep))[\W_]*\d.*", re.IGNORECASE)
_FIRST = re.compile("init|start|untrained", re.IGNORECASE)


def natural_order(names: Sequence[str]) -> list[int]:
    """Return the names' indices by the numbers in them, so that `step20` comes before `step100`.

    A name with no number, such as `final`, comes last, unless it is like `init`. If fewer than two
    have a number, the order is kept.
    """
    own = _own_parts(names)
    times = [_numbers(x) for x in own]
    numbered = [k for k, x in enumerate(times) if x]
    if len(numbered) < 2:
        return list(range(len(names)))
    first = [k for k, x in enumerate(own) if k not in numbered and _FIRST.search(x)]
    last = [k for k in range(len(names)) if k not in numbered and k not in first]
    return [*first, *sorted(numbered, key=times.__getitem__), *last]


def short_names(names: Sequence[str]) -> list[str]:
    """Return the names without the folders, first words and extension that they all share."""
    labels = [x or PurePath(name).name for x, name in zip(_own_parts(names), names, strict=True)]
    return labels if len(set(labels)) == len(names) else list(names)


def _own_parts(names: Sequence[str]) -> list[str]:
    """Return what is left of each name without the words that all start with, such as `gpt2`, and
    without a file name or an extension that all end with."""
    paths = [PurePath(x) for x in names]
    if len(paths) > 1 and len({x.name for x in paths}) == 1:
        paths = [x.parent for x in paths]
    elif len({x.suffix for x in paths}) == 1 and paths[0].suffix[1:].isalpha():
        paths = [x.with_suffix("") for x in paths]
    words = [re.split("(?<=[/_-])", x.as_posix()) for x in paths]
    while len(words) > 1 and all(words) and len({x[0].rstrip("/_-") for x in words}) == 1:
        words = [x[1:] for x in words]
    return ["".join(x) for x in words]


def _numbers(name: str) -> list[float]:
    # A name may have a loss before its step.
    if clock := _CLOCK.search(name):
        name = clock[0]
    found = _NUMBER.findall(name)
    whole = [x for x in found if "." not in x[0] or x[1]]
    return [
        float(digits) * _UNITS.get(unit, 1) for digits, unit in (found if clock else whole or found)
    ]
