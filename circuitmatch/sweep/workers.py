"""Running cells here, on local processes or on a Dask cluster."""

import os
import signal
from collections.abc import Generator, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from threading import Lock, Thread

import torch

from circuitmatch.errors import InputError, brief
from circuitmatch.models.devices import pick_device
from circuitmatch.sweep.cell import record, run_cell, stored
from circuitmatch.sweep.grid import Cell
from circuitmatch.tasks.registry import FILES

_CONNECT_SECONDS = 20
_DIED = "the process that ran it died, perhaps for lack of memory"

Work = dict[Cell, Path]
Running = Generator[Cell, None, None]
"""Yields each cell as it ends. Closing it stops the rest."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def locally(work: Work, device: str, jobs: int | None) -> Running:
    """Run the cells in `jobs` processes: by default, one for each core or GPU."""
    on_cpu = pick_device(device).type == "cpu"
    jobs = min(jobs or (_cores() if on_cpu else len(_devices(device))), len(work))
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
    # Workers exit when our end of this pipe closes, as it does however we die.
    theirs, ours = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (threads, free, theirs))
    try:
        futures = {pool.submit(_run_in_worker, x, folder): x for x, folder in work.items()}
        for future in as_completed(futures):
            if not isinstance(future.exception(), BrokenProcessPool):
                future.result()
                del work[futures[future]]
                yield futures[future]
    finally:
        if work:
            ours.close()
        pool.shutdown(cancel_futures=True)
        ours.close()
        theirs.close()


def _devices(device: str) -> list[str]:
    """Return every GPU, unless one was named."""
    chosen = pick_device(device)
    is_any = chosen.type == "cuda" and chosen.index is None
    return [f"cuda:{k}" for k in range(torch.cuda.device_count())] if is_any else [str(chosen)]


_WORKER: dict[str, str] = {}


def _start_worker(threads: int, free: "SimpleQueue[str]", parent: Connection) -> None:
    # Ctrl-C would end only the cell at hand, and the pool would then start the next.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _exit_if_closed(parent, 0)
    Thread(target=_exit_if_closed, args=(parent, None), daemon=True).start()
    torch.set_num_threads(threads)
    _WORKER["device"] = free.get()


def _exit_if_closed(parent: Connection, seconds: float | None) -> None:
    if wait([parent], seconds):
        os._exit(1)


def _run_in_worker(cell: Cell, folder: Path) -> None:
    run_cell(cell, folder, _WORKER["device"])


def on_cluster(work: Work, device: str, address: str) -> Running:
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
