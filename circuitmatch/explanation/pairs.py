"""Every query of a sample with every key that it can see, as one flat list."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells, spans
from circuitmatch.data.vocab import SEP
from circuitmatch.models import Model
from circuitmatch.sites import Site, Sites

Mask = Bool[np.ndarray, "pair"]
Weights = Float[np.ndarray, "pair"]

SMALL_ALPHABET = 32
"""Up to this many symbols, each may have weights of its own."""
_PATTERN_FLOATS = 20_000_000


@dataclass(frozen=True, eq=False)
class Pairs:
    sample: Sample
    cells: Cells
    """The queries."""
    row: Int[np.ndarray, "pair"]
    """Indexes `cells`, in order."""
    key: Int[np.ndarray, "pair"]

    @classmethod
    def of(cls, sample: Sample, cells: Cells) -> "Pairs":
        place = sample.batch.place[cells]
        return cls(sample, cells, *spans(cells - place, place + 1))

    def where(self, mask: Mask | Int[np.ndarray, "kept"]) -> "Pairs":
        """The same queries, with some of their keys."""
        return Pairs(self.sample, self.cells, self.row[mask], self.key[mask])

    @cached_property
    def query(self) -> Int[np.ndarray, "pair"]:
        return self.cells[self.row]

    @cached_property
    def distance(self) -> Int[np.ndarray, "pair"]:
        return self.query - self.key

    @cached_property
    def is_sink(self) -> Mask:
        """Heads rest on the first token, mostly `<bos>`, when they have nothing to add."""
        return self.sample.batch.place[self.key] == 0

    def within(self, near: int, far: int | None) -> Mask:
        """The keys in a count's range."""
        return (self.distance >= near) & (self.distance <= (np.inf if far is None else far))

    def total(self, weights: Weights | Mask) -> Float[np.ndarray, "query"]:
        return np.bincount(self.row, weights, len(self.cells))

    def normalised(self, weights: Weights | Mask) -> Weights:
        return weights / self.total(weights).clip(1e-30)[self.row]

    def overlap(self, one: Weights, other: Weights) -> float:
        """The share of attention that two patterns have in common, the first token aside."""
        one, other = one * ~self.is_sink, other * ~self.is_sink
        return float(np.minimum(one, other).sum() / max(one.sum(), other.sum(), 1e-30))

    def attention(self, model: Model, heads: Sites) -> dict[Site, Weights]:
        batch = self.sample.batch
        sequence, found = batch.sequence[self.query], {x: np.zeros(len(self.row)) for x in heads}
        size = max(model.cfg.n_heads, len(heads))
        for some in chunks(self.sample, _PATTERN_FLOATS // size):
            own = slice(*np.searchsorted(sequence, [some[0], some[-1] + 1]))
            at = sequence[own] - some[0], batch.place[self.query[own]], batch.place[self.key[own]]
            for head, pattern in model.attention(batch.take(some), heads).items():
                found[head][own] = pattern.cpu().numpy()[at]
        return found


def chunks(sample: Sample, pairs: int) -> Iterator[Int[np.ndarray, "seq"]]:
    """Runs of sequences that have about this many pairs of positions."""
    size = max(pairs // int(sample.batch.lengths.max()) ** 2, 1)
    every = np.arange(len(sample.batch))
    return (every[k : k + size] for k in range(0, len(every), size))


def values(sample: Sample, expr: s.Expr) -> Int[np.ndarray, "cell"]:
    return sample.trace.value(expr, Points.at(np.arange(len(sample.answers)))).astype(np.int64)


def earlier(sample: Sample, back: int) -> Int[np.ndarray, "cell"]:
    """The symbol that many places before each cell; where there is none, one past the last."""
    batch = sample.batch
    exists = (batch.position > back) | (back == 0)
    return np.where(exists, np.roll(batch.symbols, back), len(batch.vocab))


def separator(sample: Sample) -> Int[np.ndarray, "cell"]:
    """The place of the first `<sep>` at or before each cell, or -1."""
    batch = sample.batch
    is_sep = batch.symbols == batch.vocab.symbols.get(SEP, -1)
    first = np.minimum.reduceat(np.where(is_sep, batch.place, len(is_sep)), batch.starts)
    return np.where(first[batch.sequence] <= batch.place, first[batch.sequence], -1)


def roles(sample: Sample) -> tuple[Int[np.ndarray, "cell"], int]:
    """A number for each token on each side of `<sep>`, and how many there can be. The symbols of a
    large alphabet share one, and the first token has its own."""
    sigma = sample.batch.vocab.sigma
    own = ~sigma | (sigma.sum() <= SMALL_ALPHABET)
    kinds = (np.cumsum(own) * own)[sample.batch.symbols]
    kinds = np.where(sample.batch.place == 0, own.sum() + 1, kinds)
    return 2 * kinds + (separator(sample) >= 0), 2 * int(own.sum()) + 4
