"""The operations that may stand in for a head, at some of its positions."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import torch
from scipy.sparse import vstack

from circuitmatch.data.batch import Cells
from circuitmatch.explanation import catalogue
from circuitmatch.explanation.catalogue import PLACEBO, Reading
from circuitmatch.explanation.operations import Operation, Outputs, Regression, mixed
from circuitmatch.explanation.pairs import Pairs, Weights
from circuitmatch.explanation.patterns import Pattern
from circuitmatch.explanation.split import Roles, Split
from circuitmatch.sites import Site

T = TypeVar("T")

_SHORTLIST = 8
_SCREENED_PAIRS = 16_000
_GAIN = 0.9
"""A costlier operation is kept only if its error is at most this share of the cheaper ones'."""
_UNEXPLAINED = 0.25
_ASTRAY = 0.3
"""A reading is dropped if it misses this much more of the attention than the best."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A head at the positions with some roles. With no regression, it keeps its own values."""

    head: Site
    roles: Roles
    operation: Operation
    regression: Regression | None

    def outputs(self, split: Split) -> tuple[Cells, Outputs]:
        pairs, pattern = split.queries(self.head, self.roles), self.operation.pattern
        if self.regression:
            return pairs.cells, self.regression(self.operation.features(pairs))
        assert pattern
        values = split.scorer.runner.values(self.head)
        return pairs.cells, mixed(pairs, pattern.weights(pairs), values)


class Fitter:
    def __init__(self, split: Split, head: Site, own: Roles) -> None:
        self._split, self._head, self._roles = split, head, own
        self._pairs, self._operation = split.queries(head, own), cache(self._fitted)

    def with_own_values(self) -> list[Piece]:
        """A head may read plain positions, and carry more of them than we have a name for."""
        can = self._split.model.values_of(self._head)
        return [Piece(self._head, self._roles, x, None) for x in self._readings(False) if can]

    def pieces(self, tables: bool) -> list[Piece]:
        """In order of cost, those whose output is closest to the head's for their cost."""
        pairs, model = self._pairs, self._split.model
        outputs, found = self._split.outputs(self._head, pairs.cells), []
        each = torch.eye(outputs.shape[1], device=model.device)
        written = model.to_residual(self._head, each).cpu().numpy()
        metric = written @ written.T
        fold = pairs.sample.batch.sequence[pairs.cells] % 3
        fitted, held = np.flatnonzero(fold < 2), np.flatnonzero(fold == 2)
        tried: list[tuple[Operation, Weights | None]]
        tried = [(Operation(cargo=x), None) for x in catalogue.positional() if not model.is_large]
        cargoes = list(catalogue.cargoes(pairs.sample, self._head.layer))
        for x in self._readings(tables):
            assert x.pattern
            weights = x.pattern.weights(pairs)
            tried += [(replace(x, cargo=cargo), weights) for cargo in cargoes]
        for operation, known in (x for x in tried if x[0].is_table == tables):
            features = operation.features(pairs, known)
            fit = Regression.fit(features[fitted], outputs[fitted])
            errors = fit(features[held]) - outputs[held]
            missed = float((errors @ metric * errors).sum())
            found.append((operation.cost, missed, (operation, features)))
        placebo = {x.reading: error for _, error, (x, _) in found if _period(x) == PLACEBO}
        found = [x for x in found if not _period(y := x[2][0]) or x[1] < _GAIN * placebo[y.reading]]
        best = _frontiers(found, [x[2][0].in_crasp for x in found])
        if model.is_large:
            # A pass is dear, so the output alone decides, and it must be well explained.
            spread = outputs[held] - outputs[fitted].mean(0)
            limit = _UNEXPLAINED * (spread @ metric * spread).sum()
            best = _frontier([x for x in found if x[1] <= limit])[:1]
        return [Piece(self._head, self._roles, x, Regression.fit(y, outputs)) for x, y in best]

    def _readings(self, tables: bool) -> list[Operation]:
        """Those that are closest to the head's attention for their cost."""
        own = [x for x in self._patterns if x[2].is_table <= tables]
        least = min((x[1] for x in own), default=0)
        own = [x for x in own if x[1] <= least + _ASTRAY]
        return [*map(self._operation, _frontiers(own, [x[2].in_crasp for x in own])[-_SHORTLIST:])]

    def _fitted(self, reading: Reading) -> Operation:
        attention = self._split.attention(self._head, self._pairs)
        pattern = Pattern.fit(reading.selector, reading.factors, self._pairs, attention)
        return Operation(reading, pattern)

    @cached_property
    def _patterns(self) -> list[tuple[float, float, Reading]]:
        """The readings that have most of the head's attention, with their cost and their misfit on
        the first sequences."""
        every, found = self._pairs, []
        readings = catalogue.readings(every, self._split.attention(self._head, every))
        last = every.row[:_SCREENED_PAIRS].max(initial=0)
        pairs = Pairs.of(every.sample, every.cells[: last + 1])
        attention = self._split.attention(self._head, pairs)
        read = attention * ~pairs.is_sink
        for reading in readings:
            if 2 * read[reading.selector(pairs)].sum() >= read.sum():
                pattern = Pattern.fit(reading.selector, reading.factors, pairs, attention)
                missed = 1 - pairs.overlap(attention, pattern.weights(pairs))
                # Gains among fits that are all but exact are noise.
                found.append((reading.cost, missed + 0.01, reading))
        periods = [x.period for *_, x in found]
        limit = _GAIN * found[periods.index(PLACEBO)][1]
        return [x for x, period in zip(found, periods, strict=True) if not period or x[1] < limit]


def pooled(pieces: list[Piece], split: Split) -> tuple[Piece, ...]:
    """A head has one map of values, so pieces that carry the same thing are fitted together. One
    alone may have too few positions to have seen every token."""
    carried = {x.operation.cargo and x.operation.cargo.words for x in pieces}
    if len(carried) > 1 or not all(x.operation.pattern for x in pieces):
        return tuple(pieces)
    queries = [split.queries(x.head, x.roles) for x in pieces]
    features = [x.operation.features(y) for x, y in zip(pieces, queries, strict=True)]
    for x in features:
        x.resize((x.shape[0], max(y.shape[1] for y in features)))
    outputs = split.outputs(pieces[0].head, np.concatenate([x.cells for x in queries]))
    shared = Regression.fit(vstack(features, "csr"), outputs)
    return tuple(replace(x, regression=shared) for x in pieces)


def _period(operation: Operation) -> int:
    return operation.cargo.period if operation.cargo else 0


def _frontiers(options: list[tuple[float, float, T]], in_crasp: list[bool]) -> list[T]:
    """Those inside C-RASP and those outside, in order of cost. A window can be nearer on average
    than the latest position of a kind, and yet lose the answers that lie far back."""
    sides = ([x for x, own in zip(options, in_crasp, strict=True) if own == y] for y in (0, 1))
    kept = {id(x) for side in sides for x in _frontier(side)}
    return [x for *_, x in sorted(options, key=lambda x: x[:2]) if id(x) in kept]


def _frontier(options: list[tuple[float, float, T]]) -> list[T]:
    """From the cheapest on, each option whose error is clearly below that of all before it."""
    found, least = list[T](), np.inf
    for _, error, option in sorted(options, key=lambda x: x[:2]):
        if error < _GAIN * least:
            found, least = [*found, option], error
    return found
