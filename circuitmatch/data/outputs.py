"""Writing results where a user may have files of their own, and losing none of those."""

import hashlib
import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from pathlib import Path

from circuitmatch.data.files import check_writable, write_atomically
from circuitmatch.errors import InputError, Notice

MANIFEST = ".circuitmatch.json"
"""In a folder of results: the hash of each file as we wrote it."""
FORMAT = 1


def check_apart(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that is an input, or another output, under any of its names."""
    earlier = [(Path(x).expanduser(), "an input") for x in inputs if x]
    for path in filter(None, outputs):
        for other, role in earlier:
            are_linked = path.exists() and other.exists() and path.samefile(other)
            if are_linked or path.resolve() == other.resolve():
                raise InputError(
                    f"{path} is an output and also {role}; give the output another name"
                )
        earlier.append((path, "another output"))


def check_file(path: Path) -> None:
    """Refuse an output that cannot be written as a file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    check_writable(path.parent)


def write_keeping(contents: Mapping[Path, bytes], replaceable: Collection[Path] = ()) -> None:
    """Write files. One that would be lost first moves to a numbered name, as `model.1.pt`."""

    def keep(path: Path) -> None:
        if path.is_file() and path not in replaceable and path.read_bytes() != contents[path]:
            back_up(path)

    write_atomically(contents, keep)


def back_up(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.{k}{path.suffix}") for k in count(1))
    backup = path.rename(next(x for x in names if not x.exists() and not x.is_symlink()))
    warnings.warn(f"The earlier {path} was moved to {backup}.", Notice, stacklevel=2)


def write_results(
    folder: Path,
    files: Mapping[str, bytes],
    owned: Collection[str] = (),
    precious: Collection[str] = (),
) -> None:
    """Write a folder of results, and record the hash of each file.

    Files that are still as we wrote them are replaced, or removed if they lie in one of the `owned`
    subfolders and are not written again. A `precious` subfolder took long to make, so one that
    we wrote, and that would change, first moves to a numbered name.
    """
    try:
        known = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        known = {}
    for name in precious:
        old = {f"{name}/{x.name}" for x in (folder / name).glob("*")}
        is_same = all(
            x in files and known.get(x) == hashlib.sha256(files[x]).hexdigest() for x in old
        )
        if old <= known.keys() and not is_same:
            back_up(folder / name)
    present = [*files, *(f"{x}/{y.name}" for x in owned for y in (folder / x).glob("*"))]
    ours = {x for x in present if (folder / x).is_file() and known.get(x) == _hash(folder / x)}
    stale = ours - files.keys()
    hashes = {x: y for x, y in known.items() if x not in stale}
    hashes |= {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = json.dumps({"format": FORMAT, "sha256": hashes}, indent=1, sort_keys=True)
    contents = {folder / x: y for x, y in {**files, MANIFEST: manifest.encode()}.items()}
    write_keeping(contents, {folder / x for x in (*ours, MANIFEST)})
    for name in stale:
        (folder / name).unlink()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
