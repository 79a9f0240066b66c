"""Running a grid's cells here, on local processes or on a Dask cluster, and gathering the table."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from threading import Lock

import pandas as pd
import torch

from circuitmatch.data.files import check_format, check_writable, write_atomically
from circuitmatch.data.outputs import back_up
from circuitmatch.errors import InputError, brief
from circuitmatch.models.devices import pick_device
from circuitmatch.progress import Progress, silent
from circuitmatch.report.tables import to_csv
from circuitmatch.sweep.cell import is_done, record, run_cell, stored
from circuitmatch.sweep.grid import FORMAT, Cell, read_grid
from circuitmatch.tasks.registry import FILES
from circuitmatch.versions import versions

_CONNECT_SECONDS = 20
_DIED = "the process that ran it died, perhaps for lack of memory"

Work = dict[Cell, Path]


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
    check_writable(out)
    on_cpu = scheduler is None and pick_device(device).type == "cpu"
    chosen = cells if cell is None else [cells[cell]]
    work = {x: out / "cells" / x.name for x in chosen if not is_done(x, out / "cells" / x.name)}
    listing = {"format": FORMAT, "cells": [x.name for x in cells], "versions": versions()}
    if (out / "results.csv").is_file() and not (out / "sweep.json").exists():
        back_up(out / "results.csv")
    write_atomically({out / "sweep.json": json.dumps(listing, indent=1).encode()})
    jobs = min(jobs or (_cores() if on_cpu else len(_devices(device))), len(work))
    running = _on_cluster(work, device, scheduler) if scheduler else _locally(work, device, jobs)
    try:
        progress("Cells", len(chosen) - len(work), len(chosen))
        for done, _ in enumerate(running, len(chosen) - len(work) + 1):
            progress("Cells", done, len(chosen))
    finally:
        table = read_results(out)
        write_atomically({out / "results.csv": to_csv(table)})
    return table


def read_results(folder: str | Path) -> pd.DataFrame:
    """Gather the table of a sweep's folder.

    Parameters
    ----------
    folder
        The `out` of a sweep.

    Returns
    -------
    pandas.DataFrame
        One row a model or snapshot. A cell that has not been run has the status `pending`.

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
        own = result["rows"] if result else [{"cell": name, "status": "pending"}]
        rows += [{"number": number} | row for row in own]
    return pd.DataFrame(rows)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _locally(work: Work, device: str, jobs: int) -> Iterator[Cell]:
    if jobs <= 1:
        for cell, folder in work.items():
            run_cell(cell, folder, device)
            yield cell
        return
    left = dict(work)
    while left:
        yield from _in_pool(left, device, jobs)
        # A dead process takes its pool down. Any of the cells that had started may be the cause.
        for cell in list(left)[:jobs]:
            alone = {cell: left.pop(cell)}
            yield from _in_pool(alone, device, 1)
            if alone:
                record(cell, alone[cell], [], _DIED)
                yield cell


def _in_pool(work: Work, device: str, jobs: int) -> Iterator[Cell]:
    """Run the cells in a pool, and take each out of `work` as it ends."""
    threads = max(_cores() // jobs, 1)
    context, devices = get_context("spawn"), _devices(device)
    free = context.SimpleQueue()
    for k in range(jobs):
        free.put(devices[k % len(devices)])
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (threads, free))
    try:
        futures = {pool.submit(_run_in_worker, x, folder): x for x, folder in work.items()}
        for future in as_completed(futures):
            if not isinstance(future.exception(), BrokenProcessPool):
                future.result()
                del work[futures[future]]
                yield futures[future]
    finally:
        pool.shutdown(wait=not work, cancel_futures=True)


def _devices(device: str) -> list[str]:
    """Return every GPU, unless one was named."""
    chosen = pick_device(device)
    is_any = chosen.type == "cuda" and chosen.index is None
    return [f"cuda:{k}" for k in range(torch.cuda.device_count())] if is_any else [str(chosen)]


_WORKER: dict[str, str] = {}


def _start_worker(threads: int, free: "SimpleQueue[str]") -> None:
    torch.set_num_threads(threads)
    _WORKER["device"] = free.get()


def _run_in_worker(cell: Cell, folder: Path) -> None:
    run_cell(cell, folder, _WORKER["device"])


def _on_cluster(work: Work, device: str, address: str) -> Iterator[Cell]:
    """Dask gives a dead worker's cell to another, which resumes it from the cell's folder."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'circuitmatch[cluster]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler at {address}: {brief(error)}") from None
    with client:
        futures = {
            client.submit(_run_alone, x, folder, device, os.environ.get(FILES), pure=False): x
            for x, folder in work.items()
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            cell = futures[future]
            if future.status != "finished":
                fault = future.exception() if future.status == "error" else None
                died = fault is None or isinstance(fault, distributed.KilledWorker)
                record(cell, work[cell], [], _DIED if died else str(fault))
            elif stored(work[cell]) is None:
                raise InputError(f"the workers do not share the folder {work[cell].parents[1]}")
            yield cell


_ONE_AT_A_TIME = Lock()


def _run_alone(cell: Cell, folder: Path, device: str, task_files: str | None) -> None:
    """Run a cell with no other beside it.

    Threads of one worker would share PyTorch's random numbers, and so not repeat a seed.
    """
    with _ONE_AT_A_TIME:
        if task_files:
            os.environ[FILES] = task_files
        run_cell(cell, folder, device)
