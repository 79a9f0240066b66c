"""Turning a batch into the rectangles that a transformer takes."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuitmatch.batch import Batch


def pad(
    batch: Batch, device: torch.device
) -> tuple[Int[Tensor, "seq pos"], Int[Tensor, "seq pos"], Bool[Tensor, "seq pos"]]:
    """Token ids, position ids, and which entries are real.

    Padding is on the right, where causal attention never sees it, so its id does not matter.
    """
    place = np.arange(batch.lengths.max())
    real = place < batch.lengths[:, None]
    ids = np.zeros(real.shape, dtype=np.int64)
    ids[real] = np.array(batch.vocab.ids)[batch.symbols]
    positions = np.minimum(place, batch.lengths[:, None] - 1) + batch.offsets[:, None]
    return (
        torch.from_numpy(ids).to(device),
        torch.from_numpy(positions).to(device),
        torch.from_numpy(real).to(device),
    )
