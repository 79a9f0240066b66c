"""Finding, for a position of a long input, the training position whose activations it is given.

The donor has the same token, and the same values of the step. Among those that do, it is the one
that agrees best in the steps repaired before, and then in what the sites hold now. So a repair
changes as little as it can, and tells the model nothing but the step's value.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.experiment.views import Matrix

_CANDIDATES = 48
_ROWS_AT_ONCE = 2_048


@dataclass(frozen=True)
class Positions:
    """What is known of some cells, with a row for each."""

    symbols: Int[np.ndarray, "n"]
    values: Matrix
    earlier: Matrix
    """The values of the steps that were repaired before."""
    held: Float[Tensor, "n d"]


def donors(wanted: Positions, known: Positions) -> Int[np.ndarray, "n"]:
    """Return the known row for each wanted one, or -1 if none has its token and its values."""
    size = len(known.symbols)
    kinds = _ranks(np.concatenate([_hashed(known), _hashed(wanted)])[:, None])
    keys = kinds * len(kinds) + _ranks(np.concatenate([known.earlier, wanted.earlier]))
    order = np.argsort(keys[:size], kind="stable")
    first, end = (np.searchsorted(kinds[order], kinds[size:], x) for x in ("left", "right"))
    middle = np.searchsorted(keys[order], keys[size:], "right")
    start = np.maximum(np.minimum(middle + _CANDIDATES // 4, end) - _CANDIDATES, first)
    slots = np.minimum(start[:, None] + np.arange(_CANDIDATES), end[:, None] - 1)
    found = np.full(len(first), -1)
    rows = np.flatnonzero(end > first)
    for some in (rows[k : k + _ROWS_AT_ONCE] for k in range(0, len(rows), _ROWS_AT_ONCE)):
        candidates = order[slots[some]]
        apart = np.abs(known.earlier[candidates] - wanted.earlier[some, None]).sum(2)
        theirs = known.held[torch.from_numpy(candidates).to(known.held.device)]
        ours = wanted.held[torch.from_numpy(some).to(known.held.device)]
        distance = (theirs - ours[:, None]).norm(dim=2).cpu().numpy()
        distance[apart > apart.min(1, keepdims=True)] = np.inf
        found[some] = candidates[np.arange(len(some)), distance.argmin(1)]
    return found


def _hashed(cells: Positions) -> Float[np.ndarray, "n"]:
    # These only hash the rows, so no result depends on their seed.
    codes = np.random.default_rng(0).integers(1, 2**30, cells.values.shape[1] + 1).astype(float)
    return cells.values @ codes[1:] + codes[0] * cells.symbols


def _ranks(rows: Matrix) -> Int[np.ndarray, "n"]:
    """Number the different rows in their order."""
    if not rows.shape[1]:
        return np.zeros(len(rows), np.int64)
    order = np.lexsort(rows.T[::-1])
    ranks = np.empty_like(order)
    ranks[order] = np.cumsum(np.diff(rows[order], axis=0, prepend=rows[order[:1]]).any(1))
    return ranks
