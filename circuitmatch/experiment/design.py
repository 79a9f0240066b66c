"""The values of steps as regressors, and what a site could show without holding them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int

from circuitmatch.crasp import Trace
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.criteria import SAYS_MORE
from circuitmatch.experiment.linear import residuals
from circuitmatch.experiment.sizes import REGRESSION_ROWS
from circuitmatch.experiment.views import Matrix, View, per_position, views

_MOST_PRODUCTS = 100
_MOST_CLASSES = 256


class Design:
    """One row for each of some cells: by default, of those at which the steps are needed."""

    def __init__(
        self, sample: Sample, steps: tuple[str, ...], seed: int, cells: Cells | None = None
    ) -> None:
        self.sample, self.steps = sample, steps
        among = np.flatnonzero(sample.needs(steps)) if cells is None else cells
        self.cells = thin(Points.at(among), sample.batch, REGRESSION_ROWS, seed).cells
        self.sequence = sample.batch.sequence[self.cells]
        self._views: dict[str, View] = {}
        self._values: dict[str, Matrix] = {}

    @cached_property
    def encodings(self) -> list[str]:
        """Attention averages, so a count may be held divided by the number of tokens."""
        if all(self.sample.trace.steps[x].is_boolean for x in self.steps):
            return ["raw"]
        return ["raw", "per-position"]

    @cached_property
    def _looked_up(self) -> set[str]:
        return {x.name for x in self.sample.program.steps if self.sample.is_looked_up(x.name)}

    def values(self, name: str) -> Matrix:
        """Return a step with one column a member. It has one index at most."""
        if name not in self._values:
            self._values[name] = self.values_in(self.sample.trace, [name], self.cells)
        return self._values[name]

    def values_in(self, trace: Trace, names: Iterable[str], cells: Cells) -> Matrix:
        """Return the same columns of these steps, in any run of the program."""
        own, columns = self.sample.trace, []
        for name in names:
            if view := self.view(name):
                columns.append(view.matrix(trace, Points.at(cells)))
            else:
                at = Points.at(cells, {own.steps[name].indices[0].name: trace.batch.symbols[cells]})
                columns.append(trace.step_value(own.steps[name], at)[:, None].astype(float))
        return np.hstack(columns)

    def view(self, name: str) -> View | None:
        """Return a step's columns, or None if its one column is the current token's member."""
        # A model need hold no other member, so a probe must not ask for one.
        if name in self._looked_up:
            return None
        if name not in self._views:
            trace = self.sample.trace
            self._views[name] = views(trace, trace.steps[name], Points.at(self.cells))[-1]
        return self._views[name]

    def features(self, names: Iterable[str]) -> Matrix:
        return np.hstack([np.zeros((len(self.cells), 0)), *map(self.values, names)])

    def encoded(self, values: Matrix, encoding: str) -> Matrix:
        return values if encoding == "raw" else per_position(values, self.sample.batch, self.cells)

    @cached_property
    def tokens(self) -> Matrix:
        return self.indicators(self.sample.batch.symbols[self.cells])

    def indicators(self, symbols: Int[np.ndarray, "n"]) -> Matrix:
        """Return any symbols in the columns of `tokens`."""
        return (symbols[:, None] == commonest(self.sample.batch.symbols[self.cells])).astype(float)

    @cached_property
    def answers(self) -> Matrix:
        answers = self.sample.answers[self.cells]
        return (answers[:, None] == commonest(answers)).astype(float)

    def known(self, values: Matrix | None = None) -> Matrix:
        """Return all that a site could show if it held only the token, the position and these."""
        place = self.sample.batch.place[self.cells, None]
        context = np.hstack([np.ones_like(place), self.tokens, place / 100, 1 / (place + 1)])
        if values is None:
            return context
        if context.shape[1] * values.shape[1] > _MOST_PRODUCTS:
            return np.hstack([context, values, self.encoded(values, "per-position")])
        products = context[:, :, None] * values[:, None, :]
        return np.hstack([context, products.reshape(len(place), -1)])

    def says_more_than(self, values: Matrix) -> bool:
        """Return whether the steps are more than a linear function of `known(values)`."""
        return self._left(self.known(values)) > self._negligible

    @cached_property
    def says_more_than_answer(self) -> bool:
        own = self.features(self.steps)
        # A step that is the answer, in other columns, needs no regression to show it.
        is_answer = {x.tobytes() for x in own.T} <= {x.tobytes() for x in self.answers.T}
        return not is_answer and self.says_more_than(self.answers)

    @cached_property
    def _negligible(self) -> float:
        own = self.features(self.steps)
        rounding = 1e-6 * np.square(own - own.mean(0)).sum()
        return SAYS_MORE * self._left(self.known()) + rounding

    def _left(self, known: Matrix) -> float:
        X, Y = (torch.from_numpy(x).double() for x in (known, self.features(self.steps)))
        return float(residuals(X, Y).square().sum())


def thin(points: Points, batch: Batch, limit: int, seed: int) -> Points:
    """Return at most `limit` of the points, in their order. Equal points give equal choices.

    They come from few enough sequences that half of what the model computes is used.
    """
    if len(points) <= limit:
        return points
    rng = np.random.default_rng(seed)
    turn = rng.permutation(len(batch))[batch.sequence[points.cells]]
    near = np.argsort(turn, kind="stable")[: 2 * limit]
    return points.take(np.sort(rng.choice(near, limit, replace=False)))


def commonest(values: np.ndarray) -> np.ndarray:
    """Return the distinct values, cut to a number that a regression can take as indicators."""
    distinct, times = np.unique(values, return_counts=True)
    return distinct[np.argsort(-times, kind="stable")[:_MOST_CLASSES]]
