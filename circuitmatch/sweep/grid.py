"""A grid file, as the list of its cells."""

import hashlib
import json
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from glob import glob
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from circuitmatch import tasks
from circuitmatch.arguments import checked
from circuitmatch.crasp import load_program
from circuitmatch.data.files import check_format, read_text
from circuitmatch.errors import InputError, suggest
from circuitmatch.experiment.settings import Settings
from circuitmatch.training import Recipe

FORMAT = 1
MAX_CELLS = 100_000

T = TypeVar("T")


class _Subject(BaseModel):
    """The keys of a table that are not the recipe's."""

    task: str | None = None
    model: str | None = None
    module: str | None = None
    program: str | None = None
    inputs: str | None = None
    longer: str | None = None
    snapshot_every: int = 0
    label: str = ""


@dataclass(frozen=True)
class Cell:
    """One model to train, or one checkpoint; and the analysis to make of it, if any."""

    name: str
    """Follows from the model's settings, so that editing a grid keeps what is trained."""
    label: str
    task: str | None
    recipe: Recipe | None
    snapshot_every: int
    model: str | None
    program: str | None
    inputs: str | None
    settings: Settings | None
    longer: str | None = None
    module: str | None = None
    """`FILE.py:NAME`, which builds the model that the checkpoint has the weights of."""

    @cached_property
    def key(self) -> str:
        """Changes with anything that the results depend on, the files' contents included."""
        code = (self.module or "").rpartition(":")[0]
        paths = [Path(x) for x in (self.model, self.program, self.inputs, self.longer, code) if x]
        files = [
            f for x in paths for f in (sorted(x.iterdir()) if x.is_dir() else [x]) if f.is_file()
        ]
        contents = [_hash(x, x.stat().st_size, x.stat().st_ctime_ns) for x in files]
        settings = self.settings and _as_stored(self.settings)
        return _digest([self.name, self.label, settings, contents])


@checked
def read_grid(path: str | Path) -> list[Cell]:
    """List the cells of a grid.

    Parameters
    ----------
    path
        A TOML file with `[[train]]` and `[[checkpoints]]` tables.

    Returns
    -------
    list of Cell
        One for every combination of each table's listed values.

    Examples
    --------
    >>> read_grid("examples/grid.toml")[0].recipe.seed
    0
    """
    path = Path(path)
    try:
        grid = tomllib.loads(read_text(path, "grid"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML: {error}") from None
    _check_keys(grid, ["format", "analyze", "train", "checkpoints"], str(path))
    check_format(path, grid.get("format", FORMAT), FORMAT)
    analysis = grid.get("analyze", {})
    settings = None if analysis is False else _typed(Settings, analysis, f"{path}, [analyze]")
    cells: dict[str, Cell] = {}
    for kind in ("train", "checkpoints"):
        tables = grid.get(kind, [])
        for n, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            where = f"{path}, {kind} table {n}"
            if not isinstance(table, dict):
                raise InputError(f"{where}: write it as [[{kind}]], with keys below")
            for values in _combinations(table, path.parent, where):
                cell = _cell(kind == "train", values, path.parent, settings, where)
                if cells.get(cell.name, cell) != cell:
                    # It differs from an earlier cell in what the name leaves out.
                    rest = _digest([cell.label, values.get("longer")])
                    cell = replace(cell, name=f"{cell.name}-{rest}")
                cells.setdefault(cell.name, cell)
            if len(cells) > MAX_CELLS:
                raise InputError(f"{path} has more cells than the limit, which is {MAX_CELLS:,}")
    if not cells:
        raise InputError(f"{path} has no cells; add a [[train]] or [[checkpoints]] table")
    return list(cells.values())


def _combinations(table: dict[str, Any], folder: Path, where: str) -> Iterator[dict[str, Any]]:
    options = {key: x if isinstance(x, list) else [x] for key, x in table.items()}
    for key in (key for key, values in options.items() if not values):
        raise InputError(f"{where}: {key} = [] leaves no cell; list a value, or remove the key")
    if "model" in options:
        # What matches no file may be a hub name; if not, its cell fails and says so.
        matches = (sorted(glob(str(x), root_dir=folder)) or [x] for x in options["model"])
        options["model"] = [x for found in matches for x in found]
    if (size := math.prod(map(len, options.values()))) > MAX_CELLS:
        raise InputError(f"{where} has {size:,} cells, and the limit is {MAX_CELLS:,}")
    return (dict(zip(options, values, strict=True)) for values in product(*options.values()))


def _cell(
    trains: bool, values: dict[str, Any], folder: Path, settings: Settings | None, where: str
) -> Cell:
    others = ("model", "module") if trains else ("snapshot_every",)
    own = [x for x in _Subject.model_fields if x not in others]
    _check_keys(values, own + [x.name for x in fields(Recipe) if trains], where)
    subject = _typed(_Subject, {k: x for k, x in values.items() if k in own}, where)
    if not (subject.task if trains else subject.model):
        raise InputError(f"{where} needs a {'task' if trains else 'model'}")
    task = tasks.get(subject.task) if subject.task else None
    paths = subject.program, subject.inputs, subject.longer, subject.module
    program, inputs, longer, module = (str((folder / x).absolute()) if x else None for x in paths)
    if program:
        load_program(program)
    recipe, model = None, subject.model
    identity: list[Any] = [subject.task, subject.program, subject.inputs]
    if task and trains:
        given = {key: x for key, x in values.items() if key not in own}
        recipe = _typed(Recipe, given, where).resolved(task)
        title = f"{task.name}-{recipe.positions}-{recipe.seed}"
        # Without the defaults, so that a setting added later renames no stored cell.
        chosen = dict(asdict(recipe).items() - asdict(Recipe()).items())
        identity += [chosen, subject.snapshot_every]
    else:
        assert model
        title = Path(model).stem
        identity += filter(None, [model, subject.module])
        is_local = (folder / Path(model).parts[0]).exists()
        model = str((folder / model).absolute()) if is_local else model
    name = re.sub(r"[^\w.-]", "_", title)[:60] + "-" + _digest(identity)
    return Cell(
        name,
        subject.label,
        subject.task,
        recipe,
        subject.snapshot_every,
        model,
        program,
        inputs,
        settings,
        longer,
        module,
    )


def _typed(kind: type[T], values: Any, where: str) -> T:
    adapter = TypeAdapter(kind)
    if isinstance(values, dict):
        _check_keys(values, list(kind.__annotations__), where)
    try:
        return adapter.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{where}: {' '.join(map(str, first['loc']))}: {first['msg']}") from None


def _check_keys(table: dict[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            hint = suggest(key, known) or f"; the keys are {', '.join(known)}"
            raise InputError(f"{where} has the unknown key {key}{hint}")


def _as_stored(settings: Settings) -> dict[str, Any]:
    """Return the settings in a form under which stored cells keep their keys."""
    unset = {"column": None, "keep_empty": False, "keep_padding": None}
    found = dict(asdict(settings).items() - unset.items())
    # The default was once True.
    return found | {"add_bos": {None: True, True: "always", False: False}[settings.add_bos]}


@lru_cache(maxsize=MAX_CELLS)
def _hash(path: Path, size: int, changed: int) -> str:
    """Return a file's hash. It is read once, for as long as its size and time of change stay."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
