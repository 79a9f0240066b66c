"""What one forward pass over a frame is asked for, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.models.edits import Edit, Stacked
from circuitmatch.models.frames import Frame, Rows
from circuitmatch.sites import Site, Sites


@dataclass(frozen=True)
class Request:
    """Sites here are single tensors: `.kv` has been split into its parts."""

    read: Sites = ()
    edits: Mapping[Site, Edit | Stacked] = field(default_factory=dict)
    logits: bool = True
    everywhere: bool = False
    """Read at every cell that can reach a wanted one, not just at those."""

    def rows(self, frame: Frame, site: Site, layers: int) -> Rows:
        """Return where a site is read. Past the last keys and values, no cell reaches another."""
        is_late = site.layer == layers - 1 and site.kind in ("q", "head", "mid", "mlp", "post")
        return frame.every if self.everywhere and not is_late else frame.wanted


@dataclass(frozen=True)
class Recording:
    """What an unedited pass left at each cell of a batch, for passes over a part of that batch."""

    parts: Mapping[Site, Float[Tensor, "row d"]]
    """The embedding, every head, and the stream after each layer."""
    rows: Int[Tensor, "cell"]
    """The row of each cell of the part."""

    def at(self, site: Site, cells: Int[Tensor, "n"]) -> Float[Tensor, "n d"]:
        return F.embedding(self.rows[cells], self.parts[site])


class BySite(dict[Site, Tensor]):
    """A site's name will do as the key."""

    def __missing__(self, key: Site | str) -> Tensor:
        if not isinstance(key, str):
            raise KeyError(key)
        return self[Site.parse(key)]


@dataclass(frozen=True)
class Run:
    """Logits and activations at the chosen cells, in the order of the cells."""

    logits: Float[Tensor, "n logit"]
    activations: dict[Site, Float[Tensor, "n d"]]
