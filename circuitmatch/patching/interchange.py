"""Running a base input with some activations taken from a source input, or written outright."""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.batch import Batch, Cells
from circuitmatch.models import Edit, Model
from circuitmatch.sites import Site, Sites

Logits = Float[np.ndarray, "n logit"]


class Patcher:
    """Base cell `c` is paired with source cell `paired[c]`, or left alone where that is -1.

    Logits come back at the base cells `scored`, which must be in increasing order.
    """

    def __init__(
        self,
        model: Model,
        base: Batch,
        source: Batch,
        paired: Int[np.ndarray, "cell"],
        scored: Cells,
    ) -> None:
        self.model, self._base, self._source = model, base, source
        self._paired = torch.from_numpy(paired).to(model.device)
        self._at = np.zeros(len(base.symbols), bool)
        self._at[scored] = True
        self._sources: dict[Site, Float[Tensor, "cell d"]] = {}

    def prefetch(self, sites: Iterable[Site]) -> None:
        """Read these sites of the source in one pass, not one pass each."""
        parts = sorted({part for site in sites for part in site.parts} - self._sources.keys())
        if parts:
            found = self.model.run(self._source, read=parts, logits=False).activations
            self._sources |= {part: found[part][self._paired] for part in parts}

    def interchange(self, sites: Sites) -> Logits:
        """The base's logits with the source's activations at the sites. No sites, no change."""
        self.prefetch(sites)
        parts = (part for site in sites for part in site.parts)
        return self._logits({p: Edit(self._sources[p], self._paired >= 0) for p in parts})

    def write(
        self, sites: Sites, cells: Cells, values: Float[np.ndarray, "n d"], add: bool
    ) -> Logits:
        """Add or assign values at base cells. Their columns are the sites', side by side."""
        device, size = self.model.device, len(self._base.symbols)
        rows = torch.from_numpy(cells).to(device)
        where = torch.zeros(size, dtype=torch.bool, device=device).index_fill(0, rows, True)
        full = torch.zeros(size, values.shape[1], device=device)
        full[rows] = torch.from_numpy(values.astype(np.float32)).to(device)
        parts = [part for site in sites for part in site.parts]
        widths = [self.model.cfg.d_head if p.owner else self.model.cfg.d_model for p in parts]
        pieces = zip(parts, full.split(widths, dim=1), strict=True)
        return self._logits({part: Edit(piece, where, add) for part, piece in pieces})

    def _logits(self, edits: dict[Site, Edit]) -> Logits:
        return self.model.run(self._base, self._at, edits=edits).logits.cpu().numpy()
