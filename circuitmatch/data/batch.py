"""Sequences of tokens."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.arguments import checked
from circuitmatch.data.vocab import BOS, PAD, Vocab
from circuitmatch.errors import InputError, suggest

Cells = Int[np.ndarray, "n"]
"""Places in a batch, as indices into its `symbols`."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences laid end to end, with no padding. Each token's place is a *cell*.

    `offsets` gives the position id at which a model starts each sequence, and `skipped` how many
    more ids it has left out by each cell. Programs ignore both.
    """

    vocab: Vocab
    symbols: Int[np.ndarray, "cell"]
    lengths: Int[np.ndarray, "seq"]
    offsets: Int[np.ndarray, "seq"]
    skipped: Int[np.ndarray, "cell"] | None = None

    @classmethod
    def from_symbols(cls, vocab: Vocab, sequences: Sequence[Sequence[int] | np.ndarray]) -> "Batch":
        """Make a batch from rows of symbols, which are places in the vocabulary."""
        lengths = _lengths(sequences)
        flat = np.concatenate([np.zeros(0, np.int64), *sequences])
        return cls(vocab, flat, lengths, np.zeros_like(lengths))

    @classmethod
    @checked
    def from_tokens(cls, vocab: Vocab, sequences: Iterable[str | Sequence[str]]) -> "Batch":
        """Make a batch from lists of tokens, or from strings of them separated by spaces."""
        lists = [s.split() if isinstance(s, str) else s for s in sequences]
        return encode(vocab, {f"sequence {n}": s for n, s in enumerate(lists, 1)})

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Batch({len(self)} sequences, {len(self.symbols)} tokens)"

    @cached_property
    def starts(self) -> Int[np.ndarray, "seq"]:
        """The first cell of each sequence."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def sequence(self) -> Int[np.ndarray, "cell"]:
        """The sequence that each cell belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def place(self) -> Int[np.ndarray, "cell"]:
        """How many tokens of its sequence come before each cell."""
        return np.arange(len(self.symbols)) - self.starts[self.sequence]

    @cached_property
    def position_ids(self) -> Int[np.ndarray, "cell"]:
        """The position id that a model is given at each cell."""
        return self.place + self.offsets[self.sequence] + self._skips

    @property
    def _skips(self) -> Int[np.ndarray, "cell"]:
        return np.zeros_like(self.symbols) if self.skipped is None else self.skipped

    @cached_property
    def has_bos(self) -> Bool[np.ndarray, "seq"]:
        """Whether each sequence starts with `<bos>`."""
        start = self.vocab.symbols.get(self.vocab.token_for(BOS), -1)
        return np.asarray(self.symbols[self.starts] == start)

    @cached_property
    def position(self) -> Int[np.ndarray, "cell"]:
        """C-RASP's `i`: it counts from 1, and a leading `<bos>` is 0."""
        if not self.vocab.skips_padding:
            return self.place + ~self.has_bos[self.sequence]
        leading, _ = self.runs_at_ends(self.vocab.token_for(PAD))
        first = self.symbols[self.starts + np.minimum(leading, self.lengths - 1)]
        skipped = leading + (first == self.vocab.symbols.get(self.vocab.token_for(BOS), -1))
        return np.maximum(self.place + 1 - skipped[self.sequence], 0)

    def runs_at_ends(self, token: str) -> tuple[Int[np.ndarray, "seq"], Int[np.ndarray, "seq"]]:
        """Return how many copies of a token open each sequence, and how many close it."""
        is_other = self.symbols != self.vocab.symbols.get(token, -1)
        if is_other.all():
            return np.zeros_like(self.lengths), np.zeros_like(self.lengths)
        places = np.where(is_other, self.place, self.lengths[self.sequence])
        last = np.maximum.reduceat(np.where(is_other, self.place, -1), self.starts)
        return np.minimum.reduceat(places, self.starts), self.lengths - 1 - last

    @cached_property
    def is_last(self) -> Bool[np.ndarray, "cell"]:
        """Whether each cell ends its sequence."""
        return self.place == self.lengths[self.sequence] - 1

    def cells(self, sequences: Int[np.ndarray, "n"]) -> Cells:
        """Return the cells of those sequences, in that order."""
        return spans(self.starts[sequences], self.lengths[sequences])[1]

    def counts(
        self, marks: Bool[np.ndarray, "cell *symbol"], near: int = 0, far: int | None = None
    ) -> Int[np.ndarray, "cell *symbol"]:
        """Count the marked positions from `far` back to `near` back. `<bos>` never counts."""
        cells = np.arange(len(self.place))
        so_far = np.zeros((len(cells) + 1, *marks.shape[1:]), np.int32)
        np.cumsum((marks.T & (self.position > 0)).T, 0, out=so_far[1:])
        start = self.starts[self.sequence]
        low = start if far is None else np.maximum(cells - far, start)
        return so_far[np.maximum(cells - near + 1, low)] - so_far[low]

    def mask(self, cells: Cells) -> Bool[np.ndarray, "cell"]:
        """Return a mask that is true at these cells."""
        mask = np.zeros(len(self.symbols), bool)
        mask[cells] = True
        return mask

    def row(self, index: int) -> Int[np.ndarray, "pos"]:
        """Return the symbols of one sequence."""
        return self.symbols[self.starts[index] : self.starts[index] + self.lengths[index]]

    def tokens(self, index: int) -> list[str]:
        """Return the tokens of one sequence."""
        return [self.vocab.tokens[symbol] for symbol in self.row(index).tolist()]

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Batch":
        """Return these sequences, in this order."""
        cells, lengths = self.cells(sequences), self.lengths[sequences]
        skipped = None if self.skipped is None else self.skipped[cells]
        return Batch(self.vocab, self.symbols[cells], lengths, self.offsets[sequences], skipped)

    def with_offsets(self, offsets: Int[np.ndarray, "seq"]) -> "Batch":
        """Return the same sequences with these first position ids."""
        return replace(self, offsets=offsets)

    def with_vocab(self, vocab: Vocab) -> "Batch":
        """Return the same tokens under another vocabulary."""
        if vocab == self.vocab:
            return self
        if vocab.tokens == self.vocab.tokens:
            return replace(self, vocab=vocab)
        renamed = Batch.from_tokens(vocab, map(self.tokens, range(len(self))))
        return replace(renamed, offsets=self.offsets, skipped=self.skipped)

    def distinct(self) -> "Batch":
        """Return each sequence once, in an order that does not depend on the order given."""
        return self.take(self.distinct_rows())

    def distinct_rows(self) -> Int[np.ndarray, "n"]:
        """Return the numbers of the sequences that `distinct` keeps."""
        # Big-endian bytes sort as the symbols do.
        kind = np.dtype(np.min_scalar_type(len(self.vocab))).newbyteorder(">")
        found = {self.row(n).astype(kind).tobytes(): n for n in range(len(self))}
        return np.array([found[key] for key in sorted(found)], dtype=np.int64)

    def __add__(self, other: "Batch") -> "Batch":
        fields = ("symbols", "lengths", "offsets")
        joined = (np.concatenate([getattr(self, f), getattr(other, f)]) for f in fields)
        whole = Batch(self.vocab, *joined)
        if self.skipped is None and other.skipped is None:
            return whole
        return replace(whole, skipped=np.concatenate([self._skips, other._skips]))


def spans(
    starts: Int[np.ndarray, "n"], sizes: Int[np.ndarray, "n"]
) -> tuple[Int[np.ndarray, "m"], Int[np.ndarray, "m"]]:
    """Return every `range(start, start + size)` laid end to end: which range, and the number."""
    which = np.repeat(np.arange(len(sizes)), sizes)
    return which, np.arange(len(which)) + (starts - (np.cumsum(sizes) - sizes))[which]


def _lengths(sequences: Iterable[Sized]) -> Int[np.ndarray, "seq"]:
    lengths = np.fromiter(map(len, sequences), np.int64)
    if not lengths.all():
        raise InputError("a sequence needs at least one token")
    return lengths


def encode(vocab: Vocab, sequences: Mapping[str, Sequence[str]]) -> Batch:
    """Return a batch of the sequences. Their keys say where each came from, for error messages."""
    lengths = _lengths(sequences.values())
    batch = Batch(vocab, np.empty(lengths.sum(), np.int64), lengths, np.zeros_like(lengths))
    for n, (origin, tokens) in enumerate(sequences.items()):
        try:
            batch.row(n)[:] = [vocab.symbols[token] for token in tokens]
        except KeyError as error:
            token = error.args[0]
            unspaced = all(character in vocab for character in token)
            hint = suggest(token, vocab.tokens[:10_000])
            if unspaced:
                hint = "; some tokens have several characters, so it could be cut in several ways"
                hint += ": put spaces between tokens"
            raise InputError(
                f"{origin}: the token {token[:40]} is not in the vocabulary "
                f"({str(vocab)[:80]}){hint}"
            ) from None
    return batch
