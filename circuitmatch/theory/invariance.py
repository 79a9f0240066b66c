"""Translation invariance: the theory assumes that shifting all positions changes nothing."""

from dataclasses import dataclass

import numpy as np
import torch

from circuitmatch.arguments import checked
from circuitmatch.data.batch import Batch
from circuitmatch.models import Model
from circuitmatch.models.runner import LEAST_LOGIT

_LEAST_WEIGHT = 1e-20


@dataclass(frozen=True)
class Invariance:
    """Means over heads and positions. All are 0 for a model that is invariant."""

    attention: float
    """The share of a head's attention that moves."""
    scores: float
    """The change of attention scores, beyond a constant a query, weighted by attention."""
    logits: float
    """The change of the logits, as a share of their spread."""
    positions: int


@checked
def translation_invariance(model: Model, batch: Batch, seed: int = 0) -> Invariance:
    """Measure how much a model changes when all position ids are shifted.

    Parameters
    ----------
    model
        A loaded model.
    batch
        Each sequence is run from position id 0, and from a random later one.
    seed
        Of those shifts.

    Returns
    -------
    Invariance
        All its figures are 0 for a model that is invariant.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> batch = cm.tasks.get("bin_majority").sample(64)
    >>> translation_invariance(model, batch).logits < 0.1
    True
    """
    rng = np.random.default_rng(seed)
    room = model.cfg.n_ctx - batch.lengths
    runs = [batch.with_offsets(x) for x in (0 * room, rng.integers(room.clip(max=1), room + 1))]
    heads, at = list(model.sites_of("head")), (batch.sequence, batch.place)
    before, after = (
        torch.stack([x.cpu()[at] for x in model.attention(run, heads).values()]) for run in runs
    )
    weight = (before + after) / 2
    change = after.clamp(min=_LEAST_WEIGHT).log() - before.clamp(min=_LEAST_WEIGHT).log()
    change -= (change * weight).sum(-1, keepdim=True)
    old, new = (model.run(run).logits for run in runs)
    is_live = old > LEAST_LOGIT
    old, new = old[is_live], new[is_live]
    return Invariance(
        attention=float((after - before).abs().sum(-1).mean() / 2),
        scores=float((change.abs() * weight).sum(-1).mean()),
        logits=float((new - old).abs().mean() / (old - old.mean()).abs().mean()),
        positions=len(batch.symbols),
    )
