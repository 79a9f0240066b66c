"""Trained models that may fail at length, each with what an analysis of it needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import circuitmatch as cm
from analyses import study
from analyses.error_rates import BENCHMARKS, PAIRS
from analyses.ordinary_cases import inputs
from analyses.ordinary_models import Shape, module
from analyses.ordinary_tasks import LONGEST, TASKS
from circuitmatch.models.loading import Source
from circuitmatch.sweep.cell import models_of
from circuitmatch.sweep.grid import read_grid

TIMES = 4
FRESH = 500
_AT_EACH_LENGTH = 25
_FAILED_IN_STUDY = 0.8


@dataclass(frozen=True)
class LengthCase:
    name: str
    task: str
    positions: str
    model: Source
    program: cm.Program
    given: dict[str, Any]
    """The keyword arguments of `analyze` and of `repair`."""
    fresh: cm.Batch
    """Inputs of the greatest length, which neither is given."""


def numbers(models: str) -> list[int]:
    """Return the seeds of a half of the ordinary benchmark, or the study's failing runs."""
    if models != "study":
        return list(getattr(BENCHMARKS["ordinary"], models))
    runs = study.runs()
    return runs.number[runs.fits & runs.in_crasp & (runs.accuracy_3 < _FAILED_IN_STUDY)].tolist()


def length_case(models: str, number: int) -> LengthCase:
    return _of_study(number) if models == "study" else _ordinary(number)


def _ordinary(seed: int) -> LengthCase:
    shape, rng = Shape.of(seed), np.random.default_rng([seed, 5])
    task, last = TASKS[shape.task], TIMES * LONGEST
    each = [task.sample(_AT_EACH_LENGTH, rng, n) for n in range(last - LONGEST + 1, last + 1)]
    given: dict[str, Any] = {"inputs": inputs(seed), "longer": sum(each[1:], each[0])}
    given["settings"] = cm.Settings(seed=seed, pairs=PAIRS, brief=True)
    fresh = task.sample(FRESH, np.random.default_rng([seed, 6]), last)
    return LengthCase(
        str(seed), shape.task, shape.positions, module(seed), task.program, given, fresh
    )


def _of_study(number: int) -> LengthCase:
    """Train the run if its model is not there."""
    (run,) = study.runs().query("number == @number").to_dict("records")
    (cell,) = (x for x in read_grid(study.GRID) if x.name == run["cell"])
    (folder := study.FOLDER / "cells" / cell.name).mkdir(parents=True, exist_ok=True)
    *_, path = models_of(cell, folder, "cpu")
    task, length = cm.tasks.get(run["task"]), int(run["max_length"])
    assert task.program
    fresh = task.sample(FRESH, (2 * length + 1, 3 * length), seed=6)
    given = {"settings": cell.settings}
    return LengthCase(cell.name, task.name, run["positions"], path, task.program, given, fresh)
