"""Running a grid's cells, and gathering the table."""

import json
from contextlib import closing
from pathlib import Path

import pandas as pd

from circuitmatch.arguments import check_range, checked
from circuitmatch.data.files import check_format, check_writable, write_atomically
from circuitmatch.errors import InputError
from circuitmatch.models.devices import pick_device
from circuitmatch.progress import Progress, silent
from circuitmatch.sweep.cell import is_done, stored
from circuitmatch.sweep.grid import FORMAT, read_grid
from circuitmatch.sweep.table import write_table
from circuitmatch.sweep.workers import locally, on_cluster
from circuitmatch.versions import versions

_MOST_JOBS = 1_024


@checked
def sweep(
    grid: str | Path,
    out: str | Path,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    cell: int | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> pd.DataFrame:
    """Train and analyse the cells of a grid that are not done, and write `results.csv`.

    Parameters
    ----------
    grid
        A TOML file.
    out
        The folder for the table, and for each cell's model and report.
    jobs
        Local processes. By default, one for each core or GPU.
    scheduler
        The address of a Dask scheduler. Its workers need circuitmatch, and `out` and any tasks'
        file at our paths.
    cell
        Run only the cell of this number, from 0.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    progress
        Called with the name of a stage, the work done, and the work in all.

    Returns
    -------
    pandas.DataFrame
        As from `read_results`.

    Examples
    --------
    >>> sweep("examples/grid.toml", "out/sweep")  # doctest: +SKIP
    """
    cells, out = read_grid(grid), Path(out).absolute()
    if cell is not None and not 0 <= cell < len(cells):
        raise InputError(f"there is no cell {cell}: {grid} has cells 0 to {len(cells) - 1}")
    check_range("jobs", jobs or 1, 1, _MOST_JOBS)
    check_writable(out)
    if scheduler is None:
        pick_device(device)
    chosen = cells if cell is None else [cells[cell]]
    work = {x: out / "cells" / x.name for x in chosen if not is_done(x, out / "cells" / x.name)}
    listing = {"format": FORMAT, "cells": [x.name for x in cells], "versions": versions()}
    results = {x: result for x in cells if (result := stored(out / "cells" / x.name))}
    # These were made with other settings or files, and count as pending until they are replaced.
    listing["outdated"] = {x.name: y["key"] for x, y in results.items() if y["key"] != x.key}
    failed = [row for x in results.values() if x["status"] == "failed" for row in x["rows"]]
    write_atomically({out / "sweep.json": json.dumps(listing, indent=1).encode()})
    running = on_cluster(work, device, scheduler) if scheduler else locally(work, device, jobs)
    try:
        with closing(running):
            progress("Cells", len(chosen) - len(work), len(chosen))
            for done, _ in enumerate(running, len(chosen) - len(work) + 1):
                progress("Cells", done, len(chosen))
    finally:
        table = write_table(out / "results.csv", lambda: read_results(out), failed)
    return table


@checked
def read_results(folder: str | Path) -> pd.DataFrame:
    """Gather the table of a sweep's folder.

    Parameters
    ----------
    folder
        The `out` of a sweep.

    Returns
    -------
    pandas.DataFrame
        One row a model or snapshot. A cell has the status `pending` if it has not been run with
        the settings and files of the last sweep.

    Examples
    --------
    >>> read_results("out/sweep").status  # doctest: +SKIP
    """
    path = Path(folder, "sweep.json")
    try:
        listing = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        raise InputError(
            f"{folder} is not a sweep's folder: {path} is missing or damaged"
        ) from None
    check_format(path, listing["format"], FORMAT)
    rows = []
    for number, name in enumerate(listing["cells"]):
        result = stored(Path(folder, "cells", name))
        own = [{"cell": name, "status": "pending"}]
        if result and result["key"] != listing.get("outdated", {}).get(name):
            own = result["rows"]
        rows += [{"number": number} | row for row in own]
    return pd.DataFrame(rows)
