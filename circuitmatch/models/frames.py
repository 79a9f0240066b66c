"""Cutting a batch into the frames that a transformer is run on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.data.batch import Batch, Cells
from circuitmatch.models.transformer.flow import Arrangement, Flow


@dataclass(frozen=True)
class Rows(Arrangement):
    """Cells laid end to end, with no padding. Only attention sees them as a rectangle."""

    cells: Int[Tensor, "n"]
    grid: Int[Tensor, "seq pos"]
    """The row at each entry of the rectangle. A short sequence repeats its last."""
    entries: Int[Tensor, "n"]
    """The entry of each row, in the flattened rectangle."""
    flat: Cells
    """The cells, on the host."""

    def padded(self, x: Tensor) -> Tensor:
        if len(x) < self.grid.numel():
            x = x.index_select(0, self.grid.flatten())
        return x.unflatten(0, self.grid.shape)

    def unpadded(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if len(x) == len(self.entries) else x.index_select(0, self.entries)

    def repeated(self, times: int) -> "Rows":
        places, positions, cells = (
            x.repeat(times) for x in (self.places, self.positions, self.cells)
        )
        grid = _shifted(self.grid, len(self.cells), times)
        entries = _shifted(self.entries, self.grid.numel(), times)
        columns = self.columns if len(self.columns) == 1 else self.columns.repeat(times, 1)
        return Rows(places, positions, columns, cells, grid, entries, np.tile(self.flat, times))


@dataclass(frozen=True)
class Frame:
    """Some sequences, each cut after its last wanted cell, since later ones cannot matter."""

    ids: Int[Tensor, "n"]
    lengths: Int[Tensor, "seq"]
    """Before they were cut."""
    every: Rows
    wanted: Rows
    kept: Int[Tensor, "wanted"]
    """The row of each wanted cell, among every one."""
    has_gaps: bool = False

    def of_wanted(self, x: Float[Tensor, "n d"]) -> Float[Tensor, "wanted d"]:
        return x if self.wanted is self.every else x.index_select(0, self.kept)

    def repeated(self, times: int) -> "Frame":
        if times == 1:
            return self
        every = self.every.repeated(times)
        wanted = every if self.wanted is self.every else self.wanted.repeated(times)
        kept = _shifted(self.kept, len(self.ids), times)
        ids, lengths = self.ids.repeat(times), self.lengths.repeat(times)
        return Frame(ids, lengths, every, wanted, kept, self.has_gaps)


def _shifted(indices: Tensor, size: int, times: int) -> Tensor:
    """Return indices into copies of a tensor of this size, laid end to end."""
    return torch.cat([indices + k * size for k in range(times)])


class FrameFlow(Flow):
    """A pass over a frame, whose last layer is run only at the wanted cells."""

    shows_patterns = False
    may_overwrite = True

    def __init__(self, frame: Frame, layers: int) -> None:
        super().__init__(frame.ids, frame.every, frame.lengths)
        self.frame, self._last, self.has_gaps = frame, layers - 1, frame.has_gaps

    def queries(self, layer: int) -> Rows:
        return self.frame.wanted if layer == self._last else self.frame.every

    def narrowed(self, x: Tensor, layer: int) -> Tensor:
        return self.frame.of_wanted(x) if layer == self._last else x

    def is_tapped(self, kind: str, layer: int) -> bool:
        return False


def frame(
    batch: Batch,
    at: Bool[np.ndarray, "cell"],
    sequences: Int[np.ndarray, "seq"],
    device: torch.device,
    own_ids: tuple[int, ...] | None = None,
) -> Frame:
    """Lay out sequences for one pass.

    Each of the sequences must have a cell in `at`. `own_ids` are the model's for the batch's.
    """

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    def rows(flat: Cells, sizes: Int[np.ndarray, "seq"]) -> Rows:
        column, places = np.arange(sizes.max()), batch.place[flat]
        grid = (np.cumsum(sizes) - sizes)[:, None] + np.minimum(column, sizes[:, None] - 1)
        entries = np.flatnonzero(column < sizes[:, None])
        # Padding may stand anywhere, so it is put where it lets all sequences share one mask.
        shared = places[grid[sizes.argmax()]]
        is_alike = np.array_equal(shared[entries % len(column)], places)
        columns = shared[None] if is_alike else places[grid]
        return Rows(
            tensor(places),
            tensor(batch.position_ids[flat]),
            tensor(columns),
            tensor(flat),
            tensor(grid),
            tensor(entries),
            flat,
        )

    cells, lengths = batch.cells(sequences), batch.lengths[sequences]
    wanted = cells[at[cells]]
    sizes = np.add.reduceat(at[cells], np.cumsum(lengths) - lengths, dtype=np.int64)
    lasts = wanted[np.cumsum(sizes) - 1]
    cells = cells[cells <= np.repeat(lasts, lengths)]
    numbers = batch.vocab.id_array[batch.symbols[cells]]
    ids = tensor(np.array(own_ids)[numbers] if own_ids else numbers)
    every = rows(cells, batch.place[lasts] + 1)
    own = every if len(cells) == len(wanted) else rows(wanted, sizes)
    kept = tensor(np.flatnonzero(at[cells]))
    return Frame(ids, tensor(lengths), every, own, kept, batch.skipped is not None)


def groups(batch: Batch, at: Bool[np.ndarray, "cell"], tokens: int) -> Iterator[np.ndarray]:
    """Group the sequences that have a cell in `at` by length, about this many tokens a group."""
    reach = np.zeros(len(batch), np.int64)
    reach[batch.sequence[at]] = batch.place[at] + 1
    order = np.argsort(-reach, kind="stable")[: np.count_nonzero(reach)]
    while len(order):
        size = max(tokens // int(reach[order[0]]), 1)
        yield order[:size]
        order = order[size:]
