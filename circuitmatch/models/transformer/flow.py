"""How one pass flows through a transformer: at which cells, and what is done to it on the way."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Arrangement:
    """Where the rows of a tensor stand in their sequences. Here they form a full rectangle."""

    places: Int[Tensor, "*cell"]
    """How many tokens come before each."""
    positions: Int[Tensor, "*cell"]
    """The position ids."""
    columns: Int[Tensor, "#seq pos"]
    """The column of each entry among all the keys. It has one row if the sequences are alike."""

    @classmethod
    def of(cls, places: Int[Tensor, "seq pos"], positions: Tensor | None = None) -> "Arrangement":
        columns = torch.arange(places.shape[1], device=places.device)[None]
        return cls(places, places if positions is None else positions, columns)

    def padded(self, x: Tensor) -> Tensor:
        """Return the rows as attention needs them, with the axes `seq` and `pos`."""
        return x

    def unpadded(self, x: Tensor) -> Tensor:
        return x


class Flow:
    """A pass over every cell, which changes nothing. Other passes override its methods."""

    shows_patterns = True
    """Whether the scores and the patterns are tapped. If not, a fused kernel hides them."""
    may_overwrite = False
    """Whether no hook can hold on to the output of a layer."""
    has_gaps = False
    """Whether tokens stand as far apart as their position ids, and not as their columns."""

    def __init__(
        self,
        ids: Int[Tensor, "*cell"] | None,
        every: Arrangement,
        lengths: Int[Tensor, "seq"],
        is_real: Bool[Tensor, "seq pos"] | None = None,
    ) -> None:
        """`lengths` are those of the whole sequences, and `is_real` is an attention mask."""
        self.ids, self.every, self.lengths, self.is_real = ids, every, lengths, is_real
        self._inputs: dict[int, Tensor] = {}
        self.position_embeddings: Float[Tensor, "*cell d_model"] | None = None
        """Those that queries and keys read in each layer, in a shortformer."""

    def queries(self, layer: int) -> Arrangement:
        """Return the cells at which a layer attends, and at which the rest of it is run."""
        return self.every

    def narrowed(self, x: Tensor, layer: int) -> Tensor:
        """Return the rows of a layer's queries, from a tensor that has every cell."""
        return x

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        """Return what goes on in place of an activation.

        Besides the kinds of site, there are `scores`, `pattern` and `attention`, which is what all
        the heads write.
        """
        return x

    def is_tapped(self, kind: str, layer: int) -> bool:
        """Return whether the queries, keys or values must exist as such."""
        return True

    def keep_input(self, layer: int, x: Tensor) -> None:
        self._inputs[layer] = x

    def input_of(self, layer: int) -> Tensor:
        return self._inputs[layer]
