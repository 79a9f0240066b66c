"""Reading and writing users' files, with errors that name the cause."""

import json
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from circuitmatch.errors import InputError

MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")

_WRITING_SECONDS = 1.0
_PLAIN = str.maketrans("\r\xa0\u202f\u2007", "\n   ", "\ufeff\u200b\x1a")


def check_size(path: Path, what: str, limit: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if size > limit:
        raise InputError(
            f"the {what} {path} has {size / 1e6:,.1f} MB, and the limit is {limit / 1e6:,.0f} MB; "
            "is it the right file? If so, give a part of it"
        )


def read_text(path: Path, what: str) -> str:
    """Return the file's text with plain newlines and spaces, however an editor saved it."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"the {what} {path} is not UTF-8 or UTF-16 text; is it the right file?")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the {what}; run git lfs pull")
    return text.replace("\r\n", "\n").translate(_PLAIN)


def check_writable(folder: Path) -> None:
    """Fail now, not after the work, if files cannot be made in `folder`. Leaves nothing behind."""
    try:
        nearest = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def write_atomically(
    contents: Mapping[Path, bytes], before: Callable[[Path], None] = lambda path: None
) -> None:
    """Write every file aside first, so that a failure leaves the earlier ones whole.

    `before` is called on each path just before it is replaced. What a killed process left aside
    in the same folders is removed.
    """
    _remove_abandoned(contents)
    # Process ids repeat across the machines that may share a folder.
    aside = {x: x.parent / f".{x.name[:40]}.circuitmatch-{uuid.uuid4().hex}.tmp" for x in contents}
    try:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            aside[path].write_bytes(data)
        for path, temporary in aside.items():
            before(path)
            if not temporary.exists():
                # We were so slow that another process took it for abandoned.
                temporary.write_bytes(contents[path])
            temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for temporary in aside.values():
            with suppress(OSError):
                temporary.unlink()


def _remove_abandoned(paths: Collection[Path]) -> None:
    """Remove the files that were written aside in these paths' folders, and never moved."""
    # Earlier releases named them after the file and the process.
    names = "|".join(re.escape(x.name) for x in paths)
    ours = re.compile(rf"\.(.*\.circuitmatch-[0-9a-f]{{32}}|({names})\.\d+)\.tmp")
    found = (x for folder in {x.parent for x in paths} for x in folder.glob(".*.tmp"))
    if abandoned := [x for x in found if ours.fullmatch(x.name)]:
        # A process that is alive, perhaps on another machine, moves its own in this time.
        time.sleep(_WRITING_SECONDS)
    for path in abandoned:
        with suppress(OSError):
            path.unlink()


def check_format(path: str | Path, found: object, known: int) -> None:
    if found != known:
        raise InputError(
            f"{path} has format {found}, and this version reads format {known}; "
            "upgrade circuitmatch"
        )
