"""Reading and writing users' files, with errors that name the cause."""

import codecs
import os
import tempfile
from pathlib import Path

from circuitmatch.errors import InputError


def read_text(path: Path, what: str) -> str:
    """The file's text with plain newlines and spaces, however an editor saved it."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"the {what} {path} is not UTF-8 or UTF-16 text; is it the right file?")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def check_writable(folder: Path) -> None:
    """Fail now, not after the work, if files cannot be made in `folder`. Leaves nothing behind."""
    try:
        nearest = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def write_atomically(contents: dict[Path, bytes]) -> None:
    """Write every file aside first, so that a failure leaves the earlier ones whole."""
    aside = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    try:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            aside[path].write_bytes(data)
        for path, temporary in aside.items():
            temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for temporary in aside.values():
            if temporary.exists():
                temporary.unlink()
