"""Taking away what a site knows about the context."""

import numpy as np
import torch

from circuitmatch.batch import Batch
from circuitmatch.models import Edit, Model, Runner
from circuitmatch.sites import Site, Sites


def mean_ablations(model: Model, sites: Sites, fit: Batch, batch: Batch) -> dict[Site, Edit]:
    """Edits for `batch` that set each site to its mean, over `fit`, for the current token.

    A head that only re-encodes the current token, or adds a constant, is unharmed by this.
    A token that `fit` lacks gets the mean over all tokens.
    """
    device, size = model.device, len(fit.vocab)
    sums = {site: torch.zeros(size, model.width(site), device=device) for site in sites}
    for frame, run in Runner(model, fit, None).stream(sites):
        # A product, since scattered additions come in another order on each run on a GPU.
        used, label = np.unique(fit.symbols[frame.wanted.flat], return_inverse=True)
        rows = torch.from_numpy(used).to(device)
        indicator = torch.from_numpy(label == np.arange(len(used))[:, None]).to(device).float()
        for site in sites:
            sums[site][rows] += indicator @ run.activations[site].float()
    seen = torch.from_numpy(np.bincount(fit.symbols, minlength=size)[:, None]).to(device)
    symbols = torch.from_numpy(batch.symbols).to(device)
    return {
        site: Edit(torch.where(seen > 0, x / seen, x.sum(0) / seen.sum()), symbols)
        for site, x in sums.items()
    }
