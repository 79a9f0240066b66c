"""Running one function over many seeds, in parallel and resumably, into one table."""

import json
import platform
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd

from circuitmatch.versions import versions

RESULTS = Path(__file__).parent / "results"
UNFINISHED = Path("out") / "unfinished"

Row = dict[str, Any]


def run_all(work: Callable[[int], list[Row]], seeds: Iterable[int], table: Path, jobs: int) -> None:
    """Each seed's rows are kept under `out/` until the table is whole."""
    folder, seeds = UNFINISHED / table.stem, list(seeds)
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        rows = [row for found in pool.map(partial(_once, work, folder), seeds) for row in found]
    save(pd.DataFrame(rows), table)
    shutil.rmtree(folder)


def save(table: pd.DataFrame, path: Path) -> None:
    """With the versions that made it, in `versions.json` beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False, float_format="%.6g")
    record = path.with_name("versions.json")
    known = json.loads(record.read_text()) if record.exists() else {}
    known[path.name] = {"python": platform.python_version()} | versions()
    record.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")


def _once(work: Callable[[int], list[Row]], folder: Path, seed: int) -> list[Row]:
    import torch

    torch.set_num_threads(1)
    # Sharp attention gives denormal numbers, which are slow on some processors.
    torch.set_flush_denormal(True)
    path = folder / f"{seed}.json"
    if not path.exists():
        aside = path.with_suffix(".tmp")
        aside.write_text(json.dumps(work(seed), default=lambda x: x.item()))
        aside.replace(path)
    return list(json.loads(path.read_text()))
