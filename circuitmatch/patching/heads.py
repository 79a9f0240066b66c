"""The plain sweep: every head patched in turn."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuitmatch.arguments import checked
from circuitmatch.data.batch import Batch
from circuitmatch.errors import InputError
from circuitmatch.models import Model
from circuitmatch.models.edits import Edit
from circuitmatch.models.frames import groups
from circuitmatch.models.runner import Runner
from circuitmatch.sites import Site

Metric = Callable[[Float[Tensor, "n logit"]], Float[Tensor, "n"]]


@checked
def sweep_sites(
    model: Model,
    base: Batch,
    source: Batch,
    at: Bool[np.ndarray, "cell"],
    metric: Metric,
    sites: Sequence[Site | str] | None = None,
) -> dict[str, float]:
    """Patch each site in turn with its activation on other inputs, and measure the output.

    All patches of a few sequences are done before the next few, so memory does not grow.

    Parameters
    ----------
    model
        A loaded model.
    base, source
        Batches of the same lengths. The base is run with the source's activation.
    at
        A mask of the base's cells at which the output is read.
    metric
        Gives one number for each row of logits.
    sites
        By default, every head.

    Returns
    -------
    dict
        The mean of the metric, by site.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> base, source = (cm.tasks.get("bin_majority").sample(8, (9, 9), x) for x in (0, 1))
    >>> list(sweep_sites(model, base, source, base.place == 10, lambda x: x[:, 1] - x[:, 0]))
    ['L0H0']
    """
    if not np.array_equal(base.lengths, source.lengths):
        raise InputError("each base and its source must have the same length")
    base, source = model.renumbered(base), model.renumbered(source)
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
