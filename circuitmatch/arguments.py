"""Checking what callers pass to public functions, by the annotations that those have anyway."""

import inspect
import os
import reprlib
import sys
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, wraps
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from circuitmatch.errors import InputError, suggest

P = ParamSpec("P")
T = TypeVar("T")

MAX_SEED = 2**63 - 1

_WORDS = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    Path: "a path",
    NoneType: "None",
    abc.Callable: "a function",
    abc.Mapping: "a dict",
    abc.Iterable: "a list",
    abc.Sequence: "a list",
}
_hints = cache(get_type_hints)


class _WrongTypeError(Exception):
    pass


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Give a function each argument as the type that it declares, or raise an `InputError`.

    NumPy's numbers become Python's, a dict becomes the dataclass that is wanted, and None stands
    for the default. The function runs under `plain_defaults`.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            # Python's own message names the function.
            return function(*args, **kwargs)
        for name, value in call.arguments.items():
            parameter, hint = signature.parameters[name], _hints(function).get(name, Any)
            if value is None and parameter.default is not parameter.empty:
                call.arguments[name] = parameter.default
            else:
                call.arguments[name] = _argument(name, value, hint)
        with plain_defaults():
            return function(*call.args, **call.kwargs)

    return wrapper


@contextmanager
def plain_defaults() -> Iterator[None]:
    """Make new tensors float32 and on the CPU for a while, whatever the user has set for theirs."""
    with ExitStack() as stack:
        # If torch was never imported, nothing was set.
        if torch := sys.modules.get("torch"):
            if torch.get_default_dtype() != torch.float32:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield


def check_fields(instance: Any) -> None:
    """Do for the fields of a frozen dataclass what `checked` does for arguments."""
    kind: Any = type(instance)
    for field in fields(instance):
        value = getattr(instance, field.name)
        value = field.default if value is None else value
        object.__setattr__(
            instance, field.name, _argument(field.name, value, _hints(kind)[field.name])
        )


def check_range(name: str, value: float, least: float, most: float) -> None:
    """Refuse a number outside these limits, or NaN."""
    if not value >= least:
        raise InputError(f"{name} must be at least {least:,}, not {value:,}")
    if value > most:
        raise InputError(f"{name} must be at most {most:,}, not {value:,}")


def _argument(name: str, value: Any, hint: Any) -> Any:
    try:
        return _converted(value, hint)
    except _WrongTypeError:
        raise InputError(f"{name} must be {_wording(hint)}, not {reprlib.repr(value)}") from None


def _converted(value: Any, hint: Any) -> Any:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        for part in parts:
            try:
                return _converted(value, part)
            except _WrongTypeError:
                continue
    elif kind in (bool, int, float):
        return _number(value, kind)
    elif kind in (tuple, list, abc.Sequence):
        return _items(value, kind, parts)
    elif kind is Path and isinstance(value, os.PathLike):
        return Path(value)
    elif kind is str and isinstance(value, str):
        return str(value)
    elif is_dataclass(kind) and isinstance(value, Mapping):
        return _made(kind, value)
    elif kind is Any or _behaves_as(value, kind):
        return value
    raise _WrongTypeError


def _behaves_as(value: Any, kind: Any) -> bool:
    # Tables and series of other libraries need not be registered as Python's collections.
    if kind is abc.Iterable:
        return hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    return hasattr(value, "items") if kind is abc.Mapping else isinstance(value, kind)


def _number(value: Any, kind: type) -> Any:
    if isinstance(value, np.generic) or getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        if isinstance(value, Real) and (kind is float or kind(value) == value):
            return kind(value)
    except (ValueError, OverflowError):
        pass
    raise _WrongTypeError


def _items(value: Any, kind: Any, parts: tuple[Any, ...]) -> Any:
    # A set has no order, and a dict's keys need not be in that of its values.
    is_other = isinstance(value, str | bytes | set | frozenset | Mapping)
    if is_other or getattr(value, "ndim", None) == 0 or not isinstance(value, abc.Iterable):
        raise _WrongTypeError
    items = list(value)
    if kind is not tuple or parts[-1] is Ellipsis:
        parts = parts[:1] * len(items)
    if len(items) != len(parts):
        raise _WrongTypeError
    return (tuple if kind is tuple else list)(map(_converted, items, parts))


def _made(kind: Any, values: Mapping[Any, Any]) -> Any:
    """Return a dataclass of options with these values. One that has no defaults is no such."""
    parameters = inspect.signature(kind).parameters
    if any(x.default is x.empty for x in parameters.values()):
        raise _WrongTypeError
    for name in (x for x in values if x not in parameters):
        raise InputError(f"{kind.__name__} has no field {name}{suggest(str(name), parameters)}")
    return kind(**values)


def _wording(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_wording, parts)))
    if kind is tuple and parts[-1] is not Ellipsis:
        return f"a tuple ({', '.join(map(_wording, parts))})"
    if kind in (tuple, list, abc.Sequence):
        return f"a list (each {_wording(parts[0])})"
    return _WORDS.get(kind) or f"a {kind.__name__}"
