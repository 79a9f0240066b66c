"""Reading a model's answers off its logits, on its own device."""

import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from circuitmatch.crasp.readout import Readout


def aligned(readout: Readout, logits: Float[Tensor, "n logit"]) -> Float[Tensor, "n width"]:
    """Put logits in the columns of the program's predictions.

    A label's single logit stands against 0.
    """
    return F.pad(logits, (1, 0)) if logits.shape[1] < readout.width else logits


def choices(readout: Readout, logits: Float[Tensor, "n logit"]) -> Shaped[Tensor, "n *width"]:
    """Pick the greatest logit, or for a set those above 0: all that the host needs of a pass."""
    return logits > 0 if readout.mode == "set" else aligned(readout, logits).argmax(1)
