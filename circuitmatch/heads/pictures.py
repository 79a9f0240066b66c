"""A head's attention on one real input, beside the pattern that it should have."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.split import Split
from circuitmatch.heads.description import Piece
from circuitmatch.heads.pairs import Pairs, Weights, duties
from circuitmatch.heads.prescribed import Prescription
from circuitmatch.records.heads import AttentionPicture
from circuitmatch.sites import Site

_TOKENS = 20
_MOST_TOKENS = 40


def pictures(
    test: Split,
    described: Mapping[Site, tuple[Piece, ...]],
    prescribed: Mapping[Site, Prescription],
) -> list[AttentionPicture]:
    """Return a picture of each head. Its step's pattern is shown, or else its description's."""
    sample = typical(test.sample)
    size = min(len(sample.live), _MOST_TOKENS)
    pairs = Pairs.of(sample, np.arange(size))

    def table(weights: Weights) -> list[list[float]]:
        rows = np.split(weights.round(3), np.cumsum(np.arange(1, size)))
        return [row.tolist() if row.any() else [] for row in rows]

    found = []
    for head, attention in pairs.attention(Scorer(test.model, sample), (*described,)).items():
        parts = [(x.pattern, np.isin(duties(sample), x.roles)) for x in described[head]]
        if own := prescribed.get(head):
            parts = [(own.pattern, sample.needs([own.step]))]
        weights = [pattern.weights(pairs) * at[pairs.query] for pattern, at in parts if pattern]
        found.append(
            AttentionPicture(
                site=str(head),
                tokens=sample.batch.tokens(0)[:size],
                attention=table(attention),
                step=own.step if own else None,
                prescribed=table(np.sum(weights, 0)) if weights else None,
            )
        )
    return found


def typical(sample: Sample) -> Sample:
    """Pick one input by its length and its number of different bigrams, and not by its outcome."""
    batch = sample.batch
    distance = np.abs(batch.lengths[sample.answering] - _TOKENS) // 3
    rows = {n: batch.row(n).tolist() for n in sample.answering[distance == distance.min()]}
    best = max(rows, key=lambda n: len(set(pairwise(rows[n]))))
    return sample.take(np.array([best]))
