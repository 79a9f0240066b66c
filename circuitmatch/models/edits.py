"""Changes to a site's activation, cell by cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.sites import Site


@dataclass(frozen=True)
class Edit:
    """At each cell, replace a site's activation by a row of `values`, or add that row to it."""

    values: Float[Tensor, "row d"]
    rows: Int[Tensor, "cell"]
    """-1 leaves the cell alone."""
    add: bool = False
    projection: Float[Tensor, "d d"] | None = None
    """If set, only this part of the change is made. The rest is as the edited pass computes it."""
    earlier: "Edit | None" = None
    """An edit of the same site that is made first."""

    def after(self, earlier: "Edit | None") -> "Edit":
        """Return one edit that makes the earlier one, if there is any, and then this."""
        return replace(self, earlier=earlier) if earlier else self

    @property
    def learns(self) -> bool:
        own = any(x is not None and x.requires_grad for x in (self.values, self.projection))
        return own or bool(self.earlier and self.earlier.learns)

    def sets(self, cells: Int[Tensor, "n"]) -> Bool[Tensor, "n"]:
        own = self.rows[cells] >= 0
        return own | self.earlier.sets(cells) if self.earlier else own

    def replaces(self, cells: Int[Tensor, "n"]) -> bool:
        """Return whether nothing is left of the activation at these cells."""
        return not self.add and self.projection is None and bool((self.rows[cells] >= 0).all())

    def applied(self, old: Float[Tensor, "n d"], cells: Int[Tensor, "n"]) -> Tensor:
        # On a GPU, asking would mean waiting for the device.
        if old.is_cpu and self.replaces(cells):
            return F.embedding(self.rows[cells], self.values).to(old.dtype)
        if self.earlier:
            old = self.earlier.applied(old, cells)
        rows = self.rows[cells]
        values = F.embedding(rows.clamp(min=0), self.values).to(old.dtype)
        if self.projection is not None:
            change = torch.where(rows[..., None] >= 0, values - old, 0)
            return old + change @ self.projection.to(old.dtype)
        return torch.where(rows[..., None] >= 0, old + values if self.add else values, old)


Patch = Mapping[Site, Edit]
"""The edits of one pass."""


@dataclass(frozen=True)
class Stacked:
    """One site's edit in each copy of a repeated frame. None leaves that copy alone."""

    edits: tuple[Edit | None, ...]

    @property
    def learns(self) -> bool:
        return any(edit.learns for edit in self.edits if edit)

    def applied(self, old: Float[Tensor, "n d"], cells: Int[Tensor, "n"]) -> Tensor:
        size = len(self.edits)
        copies = zip(self.edits, old.chunk(size), cells.chunk(size), strict=True)
        return torch.cat([edit.applied(x, own) if edit else x for edit, x, own in copies])


def stacked(patches: Sequence[Patch]) -> Mapping[Site, Edit | Stacked]:
    """Join several patches into one, for a frame that is repeated once for each."""
    if len(patches) == 1:
        return patches[0]
    sites = dict.fromkeys(site for patch in patches for site in patch)
    return {site: Stacked(tuple(patch.get(site) for patch in patches)) for site in sites}


def copies(edits: Mapping[Site, Edit | Stacked], times: int) -> list[Patch]:
    """Return the patch of each copy of a repeated frame."""
    each = {x: y.edits if isinstance(y, Stacked) else [y] * times for x, y in edits.items()}
    return [{x: edit for x, own in each.items() if (edit := own[k])} for k in range(times)]
