"""The plain sweep: every head patched in turn."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuitmatch.batch import Batch
from circuitmatch.errors import InputError
from circuitmatch.models import Edit, Model, Runner
from circuitmatch.models.frames import groups
from circuitmatch.sites import Site

Metric = Callable[[Float[Tensor, "n logit"]], Float[Tensor, "n"]]


def sweep_sites(
    model: Model,
    base: Batch,
    source: Batch,
    at: Bool[np.ndarray, "cell"],
    metric: Metric,
    sites: Sequence[Site | str] | None = None,
) -> dict[str, float]:
    """For each site (by default each head), the mean of `metric` at the cells of `at` when the
    base is run with the source's activation there. `metric` gives one number for each row.

    All patches of a few sequences are done before the next few, so memory does not grow.
    """
    if not np.array_equal(base.lengths, source.lengths):
        raise InputError("each base and its source must have the same length")
    chosen = [Site.parse(site) for site in sites or model.sites_of("head")]
    totals = torch.zeros(len(chosen), device=model.device)
    for some in groups(base, at, Runner(model, base, at).tokens):
        own = at[base.cells(some)]
        read = Runner(model, source.take(some), own).everywhere(chosen)
        runner = Runner(model, base.take(some), own, resume=True)
        cells = torch.arange(len(own), device=model.device)
        patches = [{part: Edit(read[part], cells) for part in site.parts} for site in chosen]
        for k, values in runner.each(patches, metric):
            totals[k] += values.sum()
    return dict(zip(map(str, chosen), (totals / int(at.sum())).tolist(), strict=True))
