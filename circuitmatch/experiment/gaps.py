"""Short inputs at the position ids, or at the distances, of long ones."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.crasp import structure
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch


def seams(sample: Sample) -> Bool[np.ndarray, "cell"]:
    """Mark the cells before which a gap parts no window from a token that it counts.

    A model reads a window by distance, so it could not be right across any other gap.
    """
    batch = sample.batch
    crossings = np.zeros(len(batch.symbols) + 1, np.int64)
    for step in sample.program.steps:
        if (count := own_count(step)) and count.far is not None:
            queries, keys = sample.counted(step.name)
            np.add.at(crossings, keys + 1, 1)
            np.add.at(crossings, queries + 1, -1)
    return (crossings.cumsum()[:-1] == 0) & (batch.place > 0) & batch.mask(sample.live)


def drawn_seams(sample: Sample, rng: np.random.Generator) -> Bool[np.ndarray, "cell"]:
    """Mark one seam of each sequence that has any."""
    batch = sample.batch
    marks = np.where(seams(sample), rng.random(len(batch.symbols)), -1.0)
    return (marks >= 0) & (marks == np.maximum.reduceat(marks, batch.starts)[batch.sequence])


def room(sample: Sample, ends: int | Int[np.ndarray, "seq"]) -> Int[np.ndarray, "seq"]:
    """Return how far each sequence can move and have its position ids under `ends`.

    It is a multiple of the program's period, so every test of the position stays as it is.
    """
    batch, period = sample.batch, structure.period(sample.program)
    return np.maximum(ends - 1 - batch.position_ids[batch.is_last], 0) // period * period


def with_gaps(batch: Batch, at: Bool[np.ndarray, "cell"], sizes: Int[np.ndarray, "seq"]) -> Batch:
    """Return the batch with so many more ids left out before each marked cell."""
    added = np.cumsum(at * sizes[batch.sequence])
    added -= added[batch.starts][batch.sequence]
    return replace(batch, skipped=added if batch.skipped is None else batch.skipped + added)
