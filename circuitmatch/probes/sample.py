"""The activations that probes are fitted to."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.data.batch import Batch, Cells
from circuitmatch.models import Model
from circuitmatch.sites import Site, Sites


class Activations:
    """A model's activations at some cells of a batch, read in one pass."""

    def __init__(self, model: Model, batch: Batch, sites: Sites, cells: Cells) -> None:
        at = batch.mask(cells)
        self._row = np.cumsum(at) - 1
        found = model.run(batch, at, read=sites, logits=False).activations
        self._values = found

    def __call__(self, site: Site, cells: Cells) -> Float[Tensor, "n d"]:
        values = self._values[site]
        return values[torch.from_numpy(self._row[cells]).to(values.device)]
