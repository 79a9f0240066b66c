"""The ends of sequences: their padding, and the token that starts them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, PAD


@dataclass(frozen=True)
class Ends:
    """What is done to the ends of inputs before a model reads them. By default, nothing.

    The padding and the start are `<pad>` and `<bos>`, or the tokens that are named like them.
    """

    drops_leading: bool = False
    drops_trailing: bool = False
    adds_start: bool = False
    """It goes after any padding that is kept."""

    @property
    def changes(self) -> int:
        return self.drops_leading + self.drops_trailing + self.adds_start

    def apply(self, batch: Batch) -> Batch:
        """Return the changed sequences, in the same order. Each must have more than padding."""
        leading, trailing = padding(batch)
        first = leading if self.drops_leading else np.zeros_like(leading)
        end = batch.lengths - trailing if self.drops_trailing else batch.lengths
        is_added = lacks_start(batch) & self.adds_start
        if not is_added.any() and np.array_equal(end - first, batch.lengths):
            return batch
        is_kept = (batch.place >= first[batch.sequence]) & (batch.place < end[batch.sequence])
        before = (batch.starts + leading)[is_added]
        start = batch.vocab.symbols.get(batch.vocab.named_like(BOS), -1)
        symbols = np.insert(batch.symbols, before, start)[np.insert(is_kept, before, True)]
        return Batch(batch.vocab, symbols, end - first + is_added, batch.offsets)


def padding(batch: Batch) -> tuple[Int[np.ndarray, "seq"], Int[np.ndarray, "seq"]]:
    """Return how many tokens of padding open each sequence, and how many close it."""
    return batch.runs_at_ends(batch.vocab.named_like(PAD))


def lacks_start(batch: Batch) -> Bool[np.ndarray, "seq"]:
    """Mark the sequences that do not open, padding apart, with the vocabulary's start token."""
    start = batch.vocab.named_like(BOS)
    if start not in batch.vocab:
        return np.zeros(len(batch), bool)
    return np.asarray(openers(batch) != batch.vocab.symbols[start])


def openers(batch: Batch) -> Int[np.ndarray, "seq"]:
    """Return the first symbol of each sequence that is no padding."""
    leading, _ = padding(batch)
    return batch.symbols[batch.starts + np.minimum(leading, batch.lengths - 1)]


def filled_rows(batch: Batch) -> Int[np.ndarray, "n"]:
    """Return the numbers of the sequences that have more than padding."""
    return np.flatnonzero(padding(batch)[0] < batch.lengths)


def without_padding(batch: Batch) -> Batch:
    """Drop `<pad>` at either end of each sequence, and the sequences that have nothing else."""
    if PAD not in batch.vocab:
        return batch
    return Ends(drops_leading=True, drops_trailing=True).apply(batch.take(filled_rows(batch)))


def with_bos(batch: Batch) -> Batch:
    """Put `<bos>` before each sequence that lacks it, if the vocabulary has one."""
    return Ends(adds_start=BOS in batch.vocab).apply(batch)
