"""A head's description: operations with their fitted weights, which can be put in its place."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from circuitmatch.data.batch import Cells
from circuitmatch.data.vocab import SEP
from circuitmatch.experiment.linear import Outputs, SparseMap
from circuitmatch.heads.cargoes import Cargo
from circuitmatch.heads.operation import Operation
from circuitmatch.heads.pairs import Pairs, Roles, Weights, duties
from circuitmatch.heads.patterns import Pattern
from circuitmatch.heads.readings import Reading, Window
from circuitmatch.heads.replacing import Replacer
from circuitmatch.models.edits import Edit
from circuitmatch.sites import Site

SIDES = (f"up to {SEP}", f"after {SEP}")


@dataclass(frozen=True, eq=False)
class Piece:
    """An operation at the positions with some roles."""

    roles: Roles
    operation: Operation
    pattern: Pattern | None
    """The fitted attention, if the operation reads other positions."""
    vectors: SparseMap | None
    """From `features` to the head's output, unless the head keeps its own values."""

    def outputs(self, replacer: Replacer, head: Site) -> tuple[Cells, Outputs]:
        pairs = replacer.queries(head, self.roles)
        if self.vectors is None:
            assert self.pattern
            values = replacer.values(head)
            return pairs.cells, pairs.mixed(self.pattern.weights(pairs), values)
        return pairs.cells, self.vectors(self.features(pairs))

    def features(self, pairs: Pairs) -> csr_array:
        assert self.operation.cargo
        counted = counted_weights(self.pattern, pairs) if self.pattern else None
        return features(self.operation.cargo, pairs, counted)


@dataclass(frozen=True, eq=False)
class Means:
    """A head's mean output at each token: overall, and on each side of `<sep>`."""

    head: Site
    overall: SparseMap
    by_side: SparseMap

    @classmethod
    def fit(cls, replacer: Replacer, head: Site) -> "Means":
        cells = replacer.scorer.reaching(head)
        outputs = replacer.outputs(head, cells)
        return cls(
            head, *(SparseMap.fit(replacer.tokens(cells, x), outputs) for x in (False, True))
        )

    def everywhere(self, replacer: Replacer) -> Edit:
        """Return the edit that sets the head to its mean. It is the control."""
        cells = replacer.scorer.reaching(self.head)
        return replacer.scorer.edit(cells, self.overall(replacer.tokens(cells, by_side=False)))

    def at(self, replacer: Replacer, cells: Cells) -> Outputs:
        return self.by_side(replacer.tokens(cells, by_side=True))


@dataclass(frozen=True, eq=False)
class Description:
    """All that was chosen and fitted for one head on the selection split."""

    means: Means
    active: Roles
    """Where its output matters. Elsewhere it is set to its mean."""
    where: str
    """Those roles in words, unless they are all."""
    pieces: tuple[Piece, ...]
    """One, or one for each side of `<sep>`. With none, nothing was worth trying."""

    @property
    def head(self) -> Site:
        return self.means.head

    @property
    def readings(self) -> tuple[Reading, ...]:
        return tuple(x.operation.reading or Window(0, 0) for x in self.pieces)

    def edit(self, replacer: Replacer) -> Edit:
        """Return the edit that puts it in the head's place. Active positions that no piece covers
        are left as they are."""
        cells = replacer.scorer.reaching(self.head)
        outputs = self.means.at(replacer, cells)
        is_active = np.isin(duties(replacer.sample)[cells], self.active)
        outputs[is_active] = replacer.outputs(self.head, cells[is_active])
        for piece in self.pieces:
            own, values = piece.outputs(replacer, self.head)
            outputs[np.searchsorted(cells, own)] = values
        return replacer.scorer.edit(cells, outputs)


def counted_weights(pattern: Pattern, pairs: Pairs) -> Weights:
    """Return the pattern's weights at the keys that a count would include, and 0 elsewhere."""
    is_counted = pattern.reading.mask(pairs) & (pairs.sample.batch.position[pairs.key] > 0)
    return np.where(is_counted, pattern.weights(pairs), 0)


def features(cargo: Cargo, pairs: Pairs, counted: Weights | None) -> csr_array:
    """Return a row for each query: its token, and the weight that it gives to each label.

    With no weights, the row has the query's own token and label together.
    """
    batch, n = pairs.sample.batch, len(pairs.cells)
    size, symbols, labels = len(batch.vocab), batch.symbols[pairs.cells], cargo.labels(pairs.sample)
    rows, columns, entries = np.arange(n), labels[pairs.cells] * size + symbols, np.ones(n)
    if counted is not None:
        some = np.flatnonzero(counted)
        # A first token that is counted may also be where the head rests.
        labels = 2 * labels + (batch.place == 0)
        rows = np.concatenate([rows, pairs.row[some]])
        columns = np.concatenate([symbols, size + labels[pairs.key[some]]])
        entries = np.concatenate([entries, counted[some]])
    return csr_array((entries, (rows, columns)), (n, int(columns.max(initial=0)) + 1))
