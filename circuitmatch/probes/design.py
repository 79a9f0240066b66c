"""The values of steps as regressors, and what a site could show without holding them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch

from circuitmatch.crasp import Trace
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.probes.layers import MAX_ROWS, commonest
from circuitmatch.probes.linear import least_squares
from circuitmatch.probes.sample import thin
from circuitmatch.probes.views import Matrix, View, per_position, views

_NOTHING_LEFT = 0.01
_MOST_PRODUCTS = 100


class Design:
    """One row for each of some cells at which the steps are needed."""

    def __init__(self, sample: Sample, steps: tuple[str, ...], seed: int) -> None:
        self.sample, self.steps = sample, steps
        needed = Points.at(np.flatnonzero(sample.needs(steps)))
        self.cells = thin(needed, sample.batch, MAX_ROWS, seed).cells
        self._views: dict[str, View] = {}
        self._values: dict[str, Matrix] = {}

    @cached_property
    def encodings(self) -> list[str]:
        """Attention averages, so a count may be held divided by the number of tokens."""
        has_count = not all(self.sample.trace.steps[x].is_boolean for x in self.steps)
        return ["raw", *["per-position"] * has_count]

    def values(self, name: str) -> Matrix:
        """One column a member. The step has one index at most."""
        if name not in self._values:
            self._values[name] = self.values_in(self.sample.trace, name, self.cells)
        return self._values[name]

    def values_in(self, trace: Trace, name: str, cells: Cells) -> Matrix:
        """The same columns, in any run of the program."""
        if name not in self._views:
            own = self.sample.trace
            self._views[name] = views(own, own.steps[name], Points.at(self.cells))[-1]
        return self._views[name].matrix(trace, Points.at(cells))

    def features(self, names: Iterable[str]) -> Matrix:
        return np.hstack([np.zeros((len(self.cells), 0)), *map(self.values, names)])

    def encoded(self, values: Matrix, encoding: str) -> Matrix:
        return values if encoding == "raw" else per_position(values, self.sample.batch, self.cells)

    @cached_property
    def tokens(self) -> Matrix:
        symbols = self.sample.batch.symbols[self.cells]
        return (symbols[:, None] == commonest(symbols)).astype(float)

    @cached_property
    def answers(self) -> Matrix:
        answers = self.sample.answers[self.cells]
        return (answers[:, None] == commonest(answers)).astype(float)

    def known(self, values: Matrix | None = None) -> Matrix:
        """All that a site could show if it held the token, the position and these values alone."""
        place = self.sample.batch.place[self.cells, None]
        context = np.hstack([np.ones_like(place), self.tokens, place / 100, 1 / (place + 1)])
        if values is None:
            return context
        if context.shape[1] * values.shape[1] > _MOST_PRODUCTS:
            return np.hstack([context, values, self.encoded(values, "per-position")])
        products = context[:, :, None] * values[:, None, :]
        return np.hstack([context, products.reshape(len(place), -1)])

    def says_more_than(self, values: Matrix) -> bool:
        """Whether the steps are more than a linear function of `known(values)`."""
        own = self.features(self.steps)
        rounding = 1e-6 * np.square(own - own.mean(0)).sum()
        return _left(self.known(values), own) > _NOTHING_LEFT * _left(self.known(), own) + rounding


def _left(known: Matrix, values: Matrix) -> float:
    X, Y = (torch.from_numpy(x).double() for x in (known, values))
    return float((Y - X @ least_squares(X, Y)).square().sum())
