"""The attention that each head is pulled towards, and what the head then gives."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.training.guided.layout import PREFIX, GuidedHead

ANCHOR = 1024.0
"""A head that counts over the whole prefix gives `<bos>` the weight of this many positions.

Even attention would give C / (i + 1). This gives C / (ANCHOR + i), which hardly falls with i.
"""
_MARGIN = 3.0
"""Attention outside the pattern is pushed down by this much more, in nats."""


def weights(
    head: GuidedHead, queries: Int[Tensor, "query"], keys: int
) -> Float[Tensor, "query key"]:
    """Even over the window. A window that lies before the sequence has only `<bos>`."""
    assert head.window
    (near, far), key = head.window, torch.arange(keys, device=queries.device)
    inside = key <= (queries[:, None] - near).clamp(min=0)
    if far is None:
        found = inside * torch.where(key == 0, ANCHOR, 1.0)
    else:
        found = (inside & (key >= queries[:, None] - far)).float()
    return found / found.sum(1, keepdim=True)


def gain(head: GuidedHead) -> float:
    """Return what the values are multiplied by, for the head's output to be about the count."""
    near, far = head.window or (0, 0)
    if head.limit:
        return 4 * head.limit
    return ANCHOR if far is None else far - near + 1


def scales(
    head: GuidedHead, position: Int[np.ndarray, "n"]
) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
    """Return what the head gives for each position counted, and what it gives if all count."""
    near, far = head.window or (0, 0)
    counted = np.minimum(position - near, np.inf if far is None else gain(head)).clip(min=0)
    rest = ANCHOR if head.window == PREFIX else counted < gain(head)
    each = gain(head) / (counted + rest)
    return each, each * counted


def stray(
    log_attention: Float[Tensor, "*query key"], wanted: Float[Tensor, "*query key"]
) -> Float[Tensor, "*query"]:
    """Return a loss on the attention outside the pattern, however the rest is shared."""
    inside = wanted > 0
    held, outside = (log_attention.masked_fill(x, -1e9).logsumexp(-1) for x in (~inside, inside))
    return F.softplus(outside - held + _MARGIN)


def distance(
    log_attention: Float[Tensor, "*query key"], wanted: Float[Tensor, "*query key"]
) -> Float[Tensor, "*query"]:
    """Return the attention outside the pattern, and the squared error of its logarithm inside.

    A cross-entropy would hardly see the small weights, which are the ones that count.
    """
    inside = wanted > 0
    held = log_attention.masked_fill(~inside, -1e9).logsumexp(-1, keepdim=True)
    error = (log_attention - held - wanted.clamp(min=1e-30).log()) * inside
    error = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=0.01)
    return error.sum(-1) / inside.sum(-1).clamp(min=1) + stray(log_attention, wanted)
