"""Taking away what a site knows about the context."""

import numpy as np
import torch

from circuitmatch.batch import Batch
from circuitmatch.models import Edit, Model
from circuitmatch.sites import Site, Sites


def mean_ablations(model: Model, sites: Sites, fit: Batch, batch: Batch) -> dict[Site, Edit]:
    """Edits for `batch` that set each site to its mean, over `fit`, for the current token.

    A head that only re-encodes the current token, or adds a constant, is unharmed by this.
    A token that `fit` lacks gets the mean over all tokens.
    """
    activations = model.run(fit, read=sites, logits=False).activations
    seen = np.bincount(fit.symbols, minlength=len(fit.vocab))[:, None]
    everywhere = torch.ones(len(batch.symbols), dtype=torch.bool, device=model.device)
    edits = {}
    for site, tensor in activations.items():
        # Summed on the host, where the order of additions is the same in every run.
        values = tensor.cpu().numpy()
        sums = np.zeros((len(fit.vocab), values.shape[1]))
        np.add.at(sums, fit.symbols, values)
        means = np.where(seen > 0, sums / np.maximum(seen, 1), values.mean(0)).astype(np.float32)
        edits[site] = Edit(torch.from_numpy(means[batch.symbols]).to(model.device), everywhere)
    return edits
