"""The ends of sequences: their padding, and the token that starts them."""

import numpy as np

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, PAD


def without_padding(batch: Batch) -> Batch:
    """Drop the padding at either end of each sequence."""
    if (is_real := batch.symbols != batch.vocab.symbols.get(PAD, -1)).all():
        return batch
    real = np.flatnonzero(is_real)
    kept, first, sizes = np.unique(batch.sequence[real], return_index=True, return_counts=True)
    rows = [
        batch.symbols[a : b + 1] for a, b in zip(real[first], real[first + sizes - 1], strict=True)
    ]
    return Batch.from_symbols(batch.vocab, rows).with_offsets(batch.offsets[kept])


def with_bos(batch: Batch) -> Batch:
    """Put `<bos>` before each sequence that lacks it, if the vocabulary has one."""
    lacking = ~batch.has_bos
    if BOS not in batch.vocab or not lacking.any():
        return batch
    symbols = np.insert(batch.symbols, batch.starts[lacking], batch.vocab.symbols[BOS])
    return Batch(batch.vocab, symbols, batch.lengths + lacking, batch.offsets)
