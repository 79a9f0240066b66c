"""Errors that the user can fix. The command line prints them and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class CircuitMatchError(Exception):
    """Input that cannot be used. The message names the cause."""


class ProgramError(CircuitMatchError):
    """A fault at one place in a program. Lines and columns count from 1."""

    def __init__(
        self, cause: str, line: int = 0, column: int = 0, name: str = "", source: str = ""
    ) -> None:
        self.cause, self.line, self.column = cause, line, column
        place = [name] if name else []
        if line:
            place.append(f"line {line}, column {column}")
        message = f"{', '.join(place)}: {cause}" if place else cause
        lines = source.split("\n")
        if source and 0 < line <= len(lines) and len(lines[line - 1]) < 200:
            text = lines[line - 1].replace("\t", " ")
            message += f"\n    {text}\n    {' ' * (column - 1)}^"
        super().__init__(message)


class ModelError(CircuitMatchError):
    """A model that cannot be loaded faithfully, or does not fit the program."""


class InputError(CircuitMatchError):
    """Sequences, names or settings that cannot be used."""


class Notice(UserWarning):
    """Something was done that the user should know of. The command line prints it as a note."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a clause to append to a message about an unknown word, or nothing."""
    by_case = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_case, n=1)
    return f"; did you mean {by_case[close[0]]}?" if close else ""


def brief(error: BaseException) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split())[:240]
