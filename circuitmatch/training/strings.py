"""Strings for a program that has no task, drawn so that every answer and rare clause occurs."""

from functools import cache

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp.cases import Cases
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, SEP
from circuitmatch.errors import ProgramError

Lengths = tuple[int, int]
Word = Int[np.ndarray, "letter"]

_ROUNDS, _ROUNDS_BEYOND = 24, 4
"""For the training lengths, and for each range that is only measured."""
_ROUND_TOKENS, _ROUND_STRINGS = 8_192, 192
_KEPT = 4
"""A round keeps this many times as many old strings as it adds."""


class Strings:
    """Words over Sigma, after `<bos>` if there is one, and before `<sep>` if the program names it.

    A corpus is grown as a coverage-guided fuzzer grows one: the strings that reach a rare case are
    edited, and the edits join them. A third of a draw is random, a third is edits, and a third is
    from the corpus, with every answer as likely.
    """

    def __init__(self, empty: Sample, seed: int) -> None:
        vocab, named = empty.batch.vocab, {x.name for x in empty.program.literals()}
        self._empty, self._seed, self._letters = empty, seed, np.flatnonzero(vocab.sigma)
        self._before = [vocab.symbols[x] for x in [BOS] if x in vocab]
        self._after = [vocab.symbols[x] for x in [SEP] if x in named]
        self.extra = len(self._before + self._after)
        """Tokens that a string has beside its word."""
        if not len(self._letters):
            cause = "it has no symbols to draw strings from; add a vocab line, or give --inputs"
            raise ProgramError(cause, name=empty.program.name)
        self._corpus = cache(self._grown)

    def draw(self, n: int, lengths: Lengths, rng: np.random.Generator) -> Batch:
        batch, cases = self._corpus(lengths)
        sizes = rng.integers(lengths[0], lengths[1] + 1, n - 2 * (n // 3))
        words = [self._random(x, rng) for x in sizes]
        words += [self._edited(batch, x, lengths, rng) for x in cases.draw(n // 3, rng)]
        return self._batch(words) + batch.take(batch.sequence[cases.draw(n // 3, rng, answers=1)])

    def _grown(self, lengths: Lengths) -> tuple[Batch, Cases]:
        rng, (low, high) = np.random.default_rng([self._seed, *lengths]), lengths
        n = int(np.clip(2 * _ROUND_TOKENS // (low + high), 8, _ROUND_STRINGS))
        batch = self._batch([self._random(x, rng) for x in rng.integers(low, high + 1, _KEPT * n)])
        if low > 1:
            batch += self._batch(self._multiplied(_KEPT * n, lengths, rng))
        for _ in range(_ROUNDS if low == 1 else _ROUNDS_BEYOND):
            cases = Cases(self._empty.of(batch))
            kept = np.unique(batch.sequence[cases.draw(_KEPT * n, rng, answers=0.5)])
            edits = [
                self._edited(batch, x, lengths, rng)
                for x in cases.draw(n, rng, rarity=1.0, answers=0.25)
            ]
            batch = batch.take(kept) + self._batch(edits)
        return batch, Cases(self._empty.of(batch))

    def _multiplied(self, n: int, lengths: Lengths, rng: np.random.Generator) -> list[Word]:
        """Short words repeated, whole or letter by letter, which often keeps a rare answer."""
        (low, high), words = lengths, []
        batch, cases = self._corpus((1, high - low + 1))
        for row in map(batch.row, batch.sequence[cases.draw(n, rng, answers=0.75)]):
            word = row[batch.vocab.sigma[row]]
            times = rng.integers(-(-low // len(word)), high // len(word) + 1)
            words.append(np.tile(word, times) if rng.random() < 0.5 else np.repeat(word, times))
        return words

    def _random(self, size: int, rng: np.random.Generator) -> Word:
        """Draw a word with its own frequencies of letters, and sometimes with long runs."""
        shares = rng.dirichlet(np.full(len(self._letters), rng.choice([0.5, 2.0, 50.0])))
        word = self._letters[np.searchsorted(shares.cumsum()[:-1], rng.random(size))]
        is_new = rng.random(size) >= rng.choice([0.0, 0.0, 0.0, 0.7])
        return word[np.maximum.accumulate(np.arange(size) * is_new)]

    def _edited(self, batch: Batch, cell: int, lengths: Lengths, rng: np.random.Generator) -> Word:
        """Return the word up to the cell, often with one letter changed, and then a new ending."""
        word = batch.row(batch.sequence[cell])[len(self._before) : batch.place[cell] + 1]
        word = word[batch.vocab.sigma[word]]
        if len(word) and rng.random() < 0.5:
            back = rng.geometric(0.25) if rng.random() < 0.5 else rng.integers(len(word)) + 1
            word[-min(back, len(word))] = rng.choice(self._letters)
        least = max(lengths[0], len(word))
        size = least if rng.random() < 0.3 else int(rng.integers(least, lengths[1] + 1))
        return np.append(word, self._random(size - len(word), rng))

    def _batch(self, words: list[Word]) -> Batch:
        rows = [[*self._before, *x.tolist(), *self._after] for x in words]
        return Batch.from_symbols(self._empty.batch.vocab, rows)


def lengthened(batch: Batch, tokens: int, rng: np.random.Generator) -> Batch:
    """Longer inputs made of these: each has the first words of others put before its own, in
    some with their letters repeated."""
    sigma, rows = batch.vocab.sigma, [*map(batch.row, range(len(batch)))]
    heads = [int(x) for x in batch.has_bos]
    words = [x[k:][np.cumprod(sigma[x[k:]]) > 0] for x, k in zip(rows, heads, strict=True)]
    mean, found = max(float(np.mean([*map(len, words)])), 1.0), []
    for row, start in zip(rows, heads, strict=True):
        room = max(tokens - len(row), 0)
        times = int((room / mean + 1) ** rng.random()) if rng.random() < 0.5 else 1
        chosen = rng.integers(len(words), size=int(room / mean / times) + 2)
        added = np.repeat(np.concatenate([words[k] for k in chosen]), times)[:room]
        found.append(np.insert(row, start, added))
    return Batch.from_symbols(batch.vocab, found)
