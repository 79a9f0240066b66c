"""Short inputs on which model and program differ, sought outside the inputs that were given.

Made-up inputs keep the `<...>` tokens of real ones. They may be strings that the task never
allows, so they are shown and do not affect the verdict.
"""

from itertools import pairwise

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.experiment.answers import SHOWN_MISMATCHES, mismatches
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.split import Split
from circuitmatch.records.behaviour import Counterexamples

_ROUNDS = 12
_MOST_RUNS = 4
_CUTS = 48

Word = tuple[int, ...]


def made_up(test: Split, tries: int) -> Counterexamples:
    """Overwrite real inputs with runs of one symbol, and shorten those that show a difference."""
    model, real, rng = test.model, test.sample, test.settings.rng("counterexamples")
    vocab = real.batch.vocab
    # A token that no input has may be an output alone.
    sigma = vocab.sigma & (np.bincount(real.batch.symbols, minlength=len(vocab)) > 0)

    def sample(words: list[Word]) -> Sample:
        return real.of(Batch.from_symbols(vocab, words))

    def failing(words: list[Word]) -> list[Word]:
        """Return each word that shows a difference, cut after the first; the shortest first."""
        made = sample(list(dict.fromkeys(words)))
        if not len(made.answered):
            return []
        batch, cells = made.batch, made.answered
        wrong = cells[~Scorer(model, made).right]
        first = wrong[np.unique(batch.sequence[wrong], return_index=True)[1]]
        found = {tuple(batch.symbols[c - batch.place[c] : c + 1].tolist()) for c in first}
        return sorted(found, key=lambda word: (len(word), word))

    rows = rng.integers(len(real.batch), size=tries)
    words = list(dict.fromkeys(_with_runs(real.batch.row(n), sigma, rng) for n in rows))
    found = failing(words)
    best = found[:SHOWN_MISMATCHES]
    for _ in range(_ROUNDS):
        shorter = [x for word in best for x in _shortened(word, sigma, rng)]
        merged = sorted({*best, *failing(shorter)}, key=lambda word: (len(word), word))
        if merged[:SHOWN_MISMATCHES] == best:
            break
        best = merged[:SHOWN_MISMATCHES]
    shortest = mismatches(Scorer(model, sample(best))) if best else []
    return Counterexamples(tried=len(words), failing=len(found), shortest=shortest)


def _with_runs(row: np.ndarray, sigma: np.ndarray, rng: np.random.Generator) -> Word:
    """Overwrite a stretch of the row with a few runs of one symbol, which samplers seldom draw."""
    free = np.flatnonzero(sigma[row])
    if len(free) and rng.random() < 0.5:
        free = free[rng.integers(len(free)) :][: 1 + rng.integers(len(free))]
    cuts = np.sort(rng.integers(len(free) + 1, size=rng.integers(_MOST_RUNS)))
    word = row.copy()
    for start, end in pairwise([0, *cuts, len(free)] if len(free) else []):
        word[free[start:end]] = rng.choice(np.flatnonzero(sigma))
    return tuple(word.tolist())


def _shortened(word: Word, sigma: np.ndarray, rng: np.random.Generator) -> list[Word]:
    """Return the word without one stretch, and without every occurrence of one symbol."""
    cuts = [(k, k + size) for size in (1, 2, 4, 8, 16) for k in range(len(word) - size + 1)]
    some = (cuts[k] for k in rng.permutation(len(cuts))[:_CUTS])
    options = [word[:a] + word[b:] for a, b in some if sigma[list(word[a:b])].all()]
    symbols = (x for x in rng.permutation(sorted(set(word)))[:_CUTS] if sigma[x])
    options += [tuple(x for x in word if x != gone) for gone in symbols]
    return [x for x in options if x]
