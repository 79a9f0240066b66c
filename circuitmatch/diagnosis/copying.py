"""Finding the training position that has the same values and token as a longer one."""

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.views import Matrix

Keys = tuple[Float[np.ndarray, "n"], Int[np.ndarray, "n"]]


def keys(batch: Batch, cells: Cells, values: Matrix) -> Keys:
    """Return for each cell a number that is equal where values and token are, and its place."""
    # These only hash the rows, so no result depends on their seed.
    codes = np.random.default_rng(0).integers(1, 2**30, values.shape[1] + 1).astype(float)
    return values @ codes[1:] + codes[0] * batch.symbols[cells], batch.place[cells]


def nearest(wanted: Keys, known: Keys) -> Int[np.ndarray, "n"]:
    """Return for each wanted key the known row that has it at the nearest place, or -1."""
    kinds = np.unique(np.concatenate([known[0], wanted[0]]), return_inverse=True)[1]
    span = 4 * max(wanted[1].max(initial=0), known[1].max(initial=0)) + 4
    ours, asked = np.split(kinds * span + np.concatenate([known[1], wanted[1]]), [len(known[0])])
    order = np.argsort(ours, kind="stable")
    around = order[
        (np.searchsorted(ours[order], asked) - np.arange(2)[:, None]).clip(0, len(ours) - 1)
    ]
    gaps = np.abs(ours[around] - asked)
    return np.where(gaps.min(0) < span // 2, around[gaps.argmin(0), np.arange(len(asked))], -1)
