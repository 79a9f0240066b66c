"""Measuring time and memory."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ENOUGH_SECONDS = 4


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The best of up to seven runs; fewer if they are slow, but then warming up matters little."""
    times: list[float] = []
    while len(times) < 7 and sum(times) < ENOUGH_SECONDS:
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_memory() -> float:
    """On Linux, `ru_maxrss` would start from the parent's."""
    if (status := Path("/proc/self/status")).exists():
        return float(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
