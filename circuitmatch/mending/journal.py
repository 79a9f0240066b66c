"""The file from which a killed repair goes on."""

import io
import time
from pathlib import Path
from typing import Any

import torch

from circuitmatch.data.files import check_format, write_atomically
from circuitmatch.errors import InputError
from circuitmatch.training.loop import SAVE_SECONDS

FORMAT = 1


class Journal:
    """Keeps each finished piece of work under its name. With no path, it keeps them in memory."""

    def __init__(self, path: Path | None, identity: dict[str, Any]) -> None:
        self._path, self._identity, self._saved = path, identity, time.monotonic()
        self.entries: dict[str, Any] = {}
        if path is None or not path.exists():
            return
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            found, theirs, self.entries = stored["format"], stored["repair"], stored["entries"]
        except Exception:  # A damaged archive surfaces as almost any exception.
            raise InputError(f"{path} is not the state of a repair; delete it") from None
        check_format(path, found, FORMAT)
        if other := [name for name, value in identity.items() if theirs.get(name) != value]:
            raise InputError(
                f"{path} is from an unfinished repair with another {other[0]}; repeat that one to "
                "finish it, or delete the file to start afresh"
            )

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved >= SAVE_SECONDS

    def keep(self, name: str, value: Any) -> None:
        self.entries[name] = value
        if self._path:
            buffer = io.BytesIO()
            torch.save(
                {"format": FORMAT, "repair": self._identity, "entries": self.entries}, buffer
            )
            write_atomically({self._path: buffer.getvalue()})
        self._saved = time.monotonic()
