"""Running a base input with some activations taken from a source input, or written outright."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.batch import Batch, Cells
from circuitmatch.models import Edit, Model, Patch, Runner
from circuitmatch.sites import Site, Sites

Logits = Float[Tensor, "n logit"]
Bases = Callable[[Site], Float[Tensor, "d rank"]]
"""For each site, orthonormal columns that span the directions to swap."""


class Patcher:
    """Base cell `c` is paired with source cell `paired[c]`, or left alone where that is -1.

    Logits come back on the model's device, at the base cells `scored`, which must be in increasing
    order. Each of those must be paired, and pairing must keep the order of a sequence's cells.
    """

    def __init__(
        self,
        model: Model,
        base: Batch,
        source: Batch,
        paired: Int[np.ndarray, "cell"],
        scored: Cells,
    ) -> None:
        self.model, self._size, self._scored = model, len(base.symbols), scored
        self._paired = torch.from_numpy(paired).to(model.device)
        self._base = Runner(model, base, base.mask(scored), resume=True)
        self._source = Runner(model, source, source.mask(paired[scored]))
        self._sources: dict[Site, Float[Tensor, "cell d"]] = {}

    def prefetch(self, sites: Iterable[Site]) -> None:
        """Read these sites of the source in one pass, not one pass each."""
        parts = sorted({part for site in sites for part in site.parts} - self._sources.keys())
        if parts:
            self._sources |= self._source.everywhere(parts)

    def interchange(self, sites: Sites, bases: Bases | None = None) -> Logits:
        """The base's logits with the source's activations at the sites. No sites, no change."""
        return self._logits(self._swaps(sites, bases))

    def interchange_at(self, cells: Cells, sites: Sites, bases: Bases | None = None) -> Logits:
        """An interchange at some of the base's cells alone."""
        rows, chosen = (
            torch.full_like(self._paired, -1),
            torch.from_numpy(cells).to(self.model.device),
        )
        rows[chosen] = self._paired[chosen]
        return self._logits(
            {x: replace(y, rows=rows) for x, y in self._swaps(sites, bases).items()}
        )

    def interchanges(
        self, sets: Sequence[Sites], bases: Bases | None = None
    ) -> Iterator[tuple[int, Logits]]:
        """Each set's number and its interchange, in no fixed order: small passes are stacked."""
        self.prefetch(site for sites in sets for site in sites)
        return self._base.each([self._swaps(sites, bases) for sites in sets])

    @torch.enable_grad()
    def slopes(
        self, sites: Sites, directions: list[Float[np.ndarray, "n logit"]]
    ) -> Float[np.ndarray, "direction site"]:
        """How fast the logits move in each direction as each site starts towards the source's."""
        self.prefetch(sites)
        shares = torch.zeros(len(sites), device=self.model.device, requires_grad=True)
        edits = {
            part: Edit(self._sources[part], self._paired, share=share)
            for site, share in zip(sites, shares.unbind(), strict=True)
            for part in site.parts
        }
        ways = torch.from_numpy(np.stack(directions)).float().to(self.model.device)
        total = torch.zeros(len(ways), len(sites), device=self.model.device)
        for frame, run in self._base.edited(edits):
            rows = torch.from_numpy(np.searchsorted(self._scored, frame.wanted.flat)).to(
                ways.device
            )
            for k, way in enumerate(ways[:, rows, -run.logits.shape[1] :]):
                total[k] += torch.autograd.grad(run.logits, shares, way, retain_graph=True)[0]
        return total.cpu().numpy()

    def paths(
        self, senders: Sites, frozen: Sites, receivers: list[Sites], bases: Bases | None = None
    ) -> Iterator[Logits]:
        """For each set of receivers, the logits when a swap of the senders reaches them alone.

        The `frozen` sites keep the base's activations on the way, so no path leads through them.
        """
        cells = torch.arange(self._size, device=self.model.device)
        held = self._base.everywhere(frozen) if frozen else {}
        edits = {site: Edit(x, cells) for site, x in held.items()} | self._swaps(senders, bases)
        reached = self._base.everywhere([site for sites in receivers for site in sites], edits)
        for sites in receivers:
            yield self._logits({site: Edit(reached[site], cells) for site in sites})

    def write(self, sites: Sites, cells: Cells, values: Float[Tensor, "n d"], add: bool) -> Logits:
        """Add or assign values at base cells. Their columns are the sites', side by side."""
        rows = np.full(self._size, -1)
        rows[cells] = np.arange(len(cells))
        full, where = (x.to(self.model.device) for x in (values.float(), torch.from_numpy(rows)))
        parts = [part for site in sites for part in site.parts]
        widths = [self.model.width(part) for part in parts]
        pieces = zip(parts, full.split(widths, dim=1), strict=True)
        return self._logits({part: Edit(piece, where, add) for part, piece in pieces})

    def _swaps(self, sites: Sites, bases: Bases | None) -> dict[Site, Edit]:
        self.prefetch(sites)
        return {
            part: Edit(self._sources[part], self._paired, basis=bases(part) if bases else None)
            for site in sites
            for part in site.parts
        }

    def _logits(self, edits: Patch) -> Logits:
        return self._base.run(edits=edits).logits
