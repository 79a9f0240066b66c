"""New rows for a table of position embeddings that was trained only on its first ones."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import Program, structure

Table = Float[Tensor, "position d_model"]

_FASTEST = 0.5
"""In radians a position. Faster waves come round so often that a head mistakes far for near."""
_APART = 4
"""Each wave is about this many times slower than the last. The slowest makes half a turn."""


def filled(table: Table, trained: int, program: Program) -> Table:
    """Give each row past the `trained` ones the mean of the later trained rows of its phase."""
    period, found = structure.period(program), table.clone()
    later = np.arange(min(trained // 2, max(trained - period, 0)), trained)
    for phase in np.unique(later % period):
        first = trained + (phase - trained) % period
        found[first::period] = table[later[later % period == phase]].mean(0)
    return found


def rewritten(table: Table, tokens: Table, trained: int, reach: int, program: Program) -> Table:
    """Return a table that holds only what the program reads of the position, at every length.

    That is the start; the phase, if it has a period; and waves, from which attention can read a
    distance, if it has a window. They lie in directions that the `tokens` use least.
    """
    period = structure.period(program)
    speeds = [2 * math.pi * k / period for k in range(1, period // 2 + 1)]
    if structure.has_window(program):
        slowest = min(math.pi / reach, _FASTEST)
        waves = 1 + round(math.log(_FASTEST / slowest, _APART))
        speeds += np.geomspace(_FASTEST, slowest, waves).tolist()
    speeds = speeds[: table.shape[1] // 4]
    mean = table[1:trained].mean(0)
    found = mean.repeat(len(table), 1)
    if speeds:
        angles = torch.outer(torch.arange(len(table)), torch.tensor(speeds)).to(table)
        # A norm subtracts the mean, so that direction is of no use either.
        taken = torch.cat([tokens, tokens.new_ones(1, tokens.shape[1])]).cpu()
        spare = torch.linalg.eigh(taken.T @ taken)[1][:, : 2 * len(speeds)].to(table)
        size = (table[1:trained] - mean).norm(dim=1).mean() / math.sqrt(len(speeds))
        found += size * torch.cat([angles.cos(), angles.sin()], 1) @ spare.T
    found[0] = table[0]
    return found
