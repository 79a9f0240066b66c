"""A head's attention on one real input, beside the pattern that it should have."""

from collections.abc import Mapping

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.heads import Account
from circuitmatch.explanation.pairs import Pairs, Weights, roles
from circuitmatch.explanation.prescribed import Prescription
from circuitmatch.models import Model
from circuitmatch.report.accounts import AttentionPicture
from circuitmatch.sites import Site, Sites

_TOKENS = 20
_MOST_TOKENS = 40


def pictures(
    model: Model,
    test: Sample,
    heads: Sites,
    prescribed: Mapping[Site, Prescription],
    accounts: Mapping[Site, Account],
) -> list[AttentionPicture]:
    """The input is picked by its length and its number of different tokens, not by its outcome."""
    batch = test.batch
    rows = np.unique(batch.sequence[test.answered])
    best = min(rows, key=lambda n: (abs(batch.lengths[n] - _TOKENS) // 3, -_changes(batch.row(n))))
    sample = test.of(batch.take(np.array([best])))
    size = min(int(sample.batch.lengths[0]), _MOST_TOKENS)
    pairs = Pairs.of(sample, np.arange(size))

    def table(weights: Weights) -> list[list[float]]:
        found = np.split(weights.round(3), np.cumsum(np.arange(1, size)))
        return [row.tolist() if row.any() else [] for row in found]

    found = []
    for head, attention in pairs.attention(model, heads).items() if heads else ():
        own = prescribed.get(head)
        parts = [(x.operation.pattern, np.isin(roles(sample)[0], x.roles)) for x in accounts[head]]
        parts = [(own.pattern, sample.batch.mask(own.cells(sample)))] if own else parts
        weights = [x.weights(pairs) * at[pairs.query] for x, at in parts if x]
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


def _changes(row: np.ndarray) -> int:
    return len({*zip(row[:-1].tolist(), row[1:].tolist(), strict=True)})
