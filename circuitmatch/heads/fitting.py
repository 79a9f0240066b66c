"""Fitting the catalogue's operations to a head, and keeping those that are worth their cost."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int
from scipy.sparse import csr_array, vstack

from circuitmatch.data.batch import Cells
from circuitmatch.experiment.criteria import (
    ASTRAY,
    CARRIED,
    EXACT_PATTERN,
    READS_MOST,
    WORTH_ITS_COST,
)
from circuitmatch.experiment.linear import FOLDS, Outputs, SparseMap
from circuitmatch.heads import catalogue
from circuitmatch.heads.cargoes import AbsolutePosition, Cargo, Remainder, Token
from circuitmatch.heads.description import Piece, counted_weights, features
from circuitmatch.heads.distances import period_of
from circuitmatch.heads.operation import Operation
from circuitmatch.heads.pairs import Pairs, Roles
from circuitmatch.heads.patterns import Pattern
from circuitmatch.heads.replacing import Replacer
from circuitmatch.heads.weighings import ByPeriod
from circuitmatch.sites import Site

_SHORTLIST = 8
_SCREENED_PAIRS = 16_000


@dataclass(frozen=True)
class _Tried:
    operation: Operation
    error: float
    """Of its attention, or of its output."""


class Fitter:
    """Fits one head at the positions with some roles. The head must be watched, and may read the
    `known` steps."""

    def __init__(
        self, replacer: Replacer, head: Site, roles: Roles, known: Collection[str]
    ) -> None:
        self._replacer, self._head, self._roles = replacer, head, roles
        self._pairs = replacer.queries(head, roles)
        self._known, self._reach = known, replacer.model.reach(head)
        self._patterns: dict[Operation, Pattern] = {}

    def with_own_values(self) -> list[Piece]:
        """Return pieces that only fix its attention. It may carry more than we have a name for."""
        if not self._replacer.model.values_of(self._head):
            return []
        return [self._piece(x, None) for x in self._attending(False)]

    def pieces(self, tables: bool) -> list[Piece]:
        """Return in order of cost those whose output is closest to the head's for their cost.

        They are all tables, or none of them is.
        """
        pairs = self._pairs
        outputs = self._replacer.outputs(self._head, pairs.cells)
        is_held = pairs.sample.batch.sequence[pairs.cells] % FOLDS == FOLDS - 1
        fitted, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        tried, rows = [], dict(self._with_cargoes(tables))
        for operation, own in rows.items():
            errors = SparseMap.fit(own[fitted], outputs[fitted])(own[held]) - outputs[held]
            tried.append(_Tried(operation, self._size(errors)))
        tried = _real_periods(tried)
        return [self._piece(x, rows[x]) for x in _frontiers(tried)]

    def plainer(self, piece: Piece) -> list[Piece]:
        """Return the piece with fewer kinds of weight, the fewest first."""
        found = []
        for operation in catalogue.plainer(piece.operation):
            rows = None
            if operation.cargo:
                counted = counted_weights(self._pattern(operation), self._pairs)
                rows = features(operation.cargo, self._pairs, counted)
            found.append(self._piece(operation, rows))
        return found

    def _piece(self, operation: Operation, rows: csr_array | None) -> Piece:
        pattern, vectors = self._pattern(operation) if operation.reading else None, None
        if rows is not None:
            vectors = SparseMap.fit(rows, self._replacer.outputs(self._head, self._pairs.cells))
        return Piece(self._roles, operation, pattern, vectors)

    def _with_cargoes(self, tables: bool) -> Iterator[tuple[Operation, csr_array]]:
        """Yield whole operations, each with its features."""
        pairs = self._pairs
        outputs = self._replacer.outputs(self._head, pairs.cells)
        if self._explains(AbsolutePosition(), pairs.cells, outputs):
            for cargo in catalogue.positional(self._periods):
                if (operation := Operation(cargo=cargo)).is_table == tables:
                    yield operation, features(cargo, pairs, None)
        for attending in self._attending(tables):
            counted = counted_weights(self._pattern(attending), pairs)
            for carried in self._cargoes:
                if (operation := replace(attending, cargo=carried)).is_table == tables:
                    yield operation, features(carried, pairs, counted)

    @cached_property
    def _cargoes(self) -> list[Cargo]:
        """The token, and whatever else the head's values are seen to hold."""
        sample, head = self._replacer.sample, self._head
        bodies = catalogue.bodies(sample, self._known)
        every = list(catalogue.cargoes(sample, head.layer, self._periods, bodies))
        if self._values is None:
            return every
        cells = sample.live[sample.batch.place[sample.live] > 0]
        # A remainder is a part of the position, whose other parts the head may carry to no effect.
        tested = {x: AbsolutePosition() if isinstance(x.main, Remainder) else x.main for x in every}
        are_held = {x: self._explains(x, cells, self._values[cells]) for x in {*tested.values()}}
        return [x for x in every if x == Token() or are_held[tested[x]]]

    def _explains(self, cargo: Cargo, cells: Cells, vectors: Outputs) -> bool:
        """Return whether a cargo explains most of what the token leaves of the head's vectors."""
        batch = self._replacer.sample.batch
        tokens, labels = batch.symbols[cells], cargo.labels(self._replacer.sample)[cells]
        both = labels * len(batch.vocab) + tokens
        before, after = (self._size(_about_means(vectors, x)) for x in (tokens, both))
        return after < (1 - CARRIED) * before

    @cached_property
    def _values(self) -> Outputs | None:
        if not self._replacer.model.values_of(self._head):
            return None
        return self._replacer.values(self._head).cpu().numpy()

    @cached_property
    def _periods(self) -> list[int]:
        """Those with which the head's output, or the values that it reads, follow the position."""
        replacer, head, position = self._replacer, self._head, self._pairs.sample.batch.position
        found = [period_of(replacer.outputs(head, self._pairs.cells), position[self._pairs.cells])]
        if self._values is not None:
            live = replacer.sample.live
            found.append(period_of(self._values[live], position[live]))
        return [x for x in found if x]

    def _size(self, changes: Outputs) -> float:
        """Return the squared size of changes to the head's output, in the residual stream."""
        return float((changes @ self._metric * changes).sum())

    @cached_property
    def _metric(self) -> Outputs:
        model = self._replacer.model
        each = torch.eye(model.width(self._head), device=model.device)
        written = model.to_residual(self._head, each).cpu().numpy()
        return written @ written.T

    def _attending(self, tables: bool) -> list[Operation]:
        """Return the patterns that are closest to the head's attention for their cost."""
        allowed = [x for x in self._screened if tables or not x.operation.is_table]
        least = min((x.error for x in allowed), default=0)
        return _frontiers([x for x in allowed if x.error <= least + ASTRAY])[-_SHORTLIST:]

    def _pattern(self, operation: Operation) -> Pattern:
        key = replace(operation, cargo=None)
        if key not in self._patterns:
            assert key.reading
            attention = self._replacer.attention(self._head, self._pairs)
            self._patterns[key] = Pattern.fit(
                key.reading, key.weighing, self._pairs, attention, self._reach
            )
        return self._patterns[key]

    @cached_property
    def _screened(self) -> list[_Tried]:
        """The patterns that have most of the head's attention, as fitted to the first sequences."""
        every, tried = self._pairs, []
        last = every.row[:_SCREENED_PAIRS].max(initial=0)
        pairs = Pairs.of(every.sample, every.cells[: last + 1])
        attention = self._replacer.attention(self._head, pairs)
        read = attention * ~pairs.is_sink
        bodies = catalogue.bodies(every.sample, self._known)
        for x in catalogue.attention_patterns(
            every, self._replacer.attention(self._head, every), bodies, self._reach
        ):
            assert x.reading
            if read[x.reading.mask(pairs)].sum() >= READS_MOST * read.sum():
                pattern = Pattern.fit(x.reading, x.weighing, pairs, attention, self._reach)
                missed = 1 - pairs.overlap(attention, pattern.weights(pairs))
                tried.append(_Tried(x, missed + EXACT_PATTERN))
        return _real_periods(tried)


def pooled(pieces: Sequence[Piece], replacer: Replacer, head: Site) -> tuple[Piece, ...]:
    """Fit pieces that carry the same thing together, since a head has one map of values.

    One piece alone may have too few positions to have seen every token.
    """
    if len({x.operation.cargo for x in pieces}) > 1 or not all(x.pattern for x in pieces):
        return tuple(pieces)
    queries = [replacer.queries(head, x.roles) for x in pieces]
    rows = [x.features(y) for x, y in zip(pieces, queries, strict=True)]
    for own in rows:
        own.resize((own.shape[0], max(x.shape[1] for x in rows)))
    outputs = replacer.outputs(head, np.concatenate([x.cells for x in queries]))
    shared = SparseMap.fit(vstack(rows, "csr"), outputs)
    return tuple(replace(x, vectors=shared) for x in pieces)


def _about_means(vectors: Outputs, classes: Int[np.ndarray, "n"]) -> Outputs:
    _, row, times = np.unique(classes, return_inverse=True, return_counts=True)
    members = csr_array((1 / times[row], (row, np.arange(len(row)))))
    return vectors - (members @ vectors)[row]


def _real_periods(tried: list[_Tried]) -> list[_Tried]:
    """Drop the placebos, and each period that does not fit clearly better than its placebo."""

    def period(operation: Operation) -> tuple[ByPeriod | Remainder | None, Operation]:
        """Return the period that is on trial, and the operation without it."""
        if operation.cargo and isinstance(operation.cargo.main, Remainder):
            return operation.cargo.main, replace(operation, cargo=None)
        if not operation.cargo and isinstance(operation.weighing, ByPeriod):
            return operation.weighing, Operation(operation.reading)
        return None, operation

    parts = [(x, *period(x.operation)) for x in tried]
    placebos = {rest: x.error for x, own, rest in parts if own and own.is_placebo}
    return [x for x, own, rest in parts if not own or x.error < WORTH_ITS_COST * placebos[rest]]


def _frontiers(tried: list[_Tried]) -> list[Operation]:
    """Return the frontiers inside and outside C-RASP together, in order of cost.

    A window can be nearer on average than the latest position of a kind, and yet lose the answers
    that lie far back.
    """
    inside = _frontier(x for x in tried if x.operation.in_crasp)
    outside = _frontier(x for x in tried if not x.operation.in_crasp)
    return [x.operation for x in sorted(inside + outside, key=_order)]


def _frontier(tried: Iterable[_Tried]) -> list[_Tried]:
    """Return from the cheapest on each one whose error is clearly below that of all before it."""
    found: list[_Tried] = []
    for x in sorted(tried, key=_order):
        if not found or x.error < WORTH_ITS_COST * found[-1].error:
            found.append(x)
    return found


def _order(tried: _Tried) -> tuple[float, float]:
    return tried.operation.cost, tried.error
