"""The values of some steps as regressors, and what a site could hold without them."""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int

from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp import Trace
from circuitmatch.crasp.points import Points
from circuitmatch.probes.layers import MAX_ROWS, commonest
from circuitmatch.probes.linear import least_squares
from circuitmatch.probes.sample import Sample, thin
from circuitmatch.probes.views import Matrix, View, per_position, views

NOTHING_LEFT = 0.01
"""A step with less than this share of its variance left has, in effect, none."""
_MAX_LEVELS = 32
_FEW_ANSWERS = 8


class Design:
    """The regressors for some steps, at the cells where all of them are needed; or any, for tests.

    `context` (token and place) is always regressed out first: the model has it for free.
    """

    def __init__(self, steps: tuple[str, ...], fit: Sample, test: Sample, seed: int) -> None:
        self.fit, self.test = fit, test
        self.views: dict[str, View] = {}
        for name in steps:
            *rows, table = views(fit.trace, fit.program.step(name), fit.points(name))
            self.views[name] = table if table.is_whole or not rows else rows[0]
        self.cells = {
            sample: thin(Points.at(self.where(sample)), sample.batch, MAX_ROWS, seed).cells
            for sample in (fit, test)
        }
        self._tokens = commonest(fit.batch.symbols[self.cells[fit]])
        self.values = {
            sample: {name: self.matrix(name, sample, sample.trace, cells) for name in steps}
            for sample, cells in self.cells.items()
        }

    def where(self, sample: Sample) -> Cells:
        every = [np.unique(sample.points(name).cells) for name in self.views]
        cells, times = np.unique(np.concatenate(every), return_counts=True)
        # Both sides of an `or` are needed only where they are equal, which would hide the two.
        has_test = any(x.step.is_boolean and not x.step.indices for x in self.views.values())
        return cells if has_test else cells[times == times.max()]

    def folds(self, device: torch.device) -> list[Int[torch.Tensor, "n"]]:
        """The rows of two thirds of the fitting sequences, and those of the rest."""
        unseen = self.fit.batch.sequence[self.cells[self.fit]] % 3 == 0
        return [torch.from_numpy(np.flatnonzero(x)).to(device) for x in (~unseen, unseen)]

    def matrix(self, name: str, sample: Sample, trace: Trace, cells: Cells) -> Matrix:
        """The step in `trace`, which is the sample's run or an overridden one."""
        view = self.views[name]
        if not view.fixed:
            return view.matrix(trace, Points.at(cells))
        anchors = view.anchored(sample.needed[name])
        _, rows, found = np.intersect1d(cells, anchors.cells, return_indices=True)
        matrix = np.zeros((len(cells), len(view.members)))
        matrix[rows] = view.matrix(trace, anchors.take(found))
        return matrix

    @cached_property
    def levels(self) -> dict[str, np.ndarray]:
        """The values of each plain count that takes only a few."""
        plain = (n for n, v in self.views.items() if not v.step.indices and not v.step.is_boolean)
        seen = {name: np.unique(self.values[self.fit][name]) for name in plain}
        return {name: values for name, values in seen.items() if 2 < len(values) <= _MAX_LEVELS}

    @property
    def encodings(self) -> list[str]:
        has_count = any(not v.step.is_boolean and not v.is_one_hot for v in self.views.values())
        return ["raw", *["per-position"] * has_count, *["one-hot"] * bool(self.levels)]

    def features(
        self, values: dict[str, Matrix], encoding: str, batch: Batch, cells: Cells
    ) -> Matrix:
        columns = []
        for name, matrix in values.items():
            view = self.views[name]
            if encoding == "one-hot" and name in self.levels:
                matrix = (matrix == self.levels[name]).astype(float)
            elif encoding == "per-position" and not (view.step.is_boolean or view.is_one_hot):
                matrix = per_position(matrix, batch, cells)
            columns.append(matrix)
        return np.hstack(columns)

    def context(self, batch: Batch, cells: Cells) -> Matrix:
        place = batch.place[cells, None]
        tokens = batch.symbols[cells, None] == self._tokens
        return np.hstack([np.ones_like(place), tokens, place / 100, 1 / (place + 1)])

    def context_and_answer(self, sample: Sample) -> Matrix:
        """Everything that a site which holds only the answer could show."""
        cells = self.cells[sample]
        context = self.context(sample.batch, cells)
        known = commonest(self.fit.answers[self.cells[self.fit]])
        answers = sample.answers[cells, None] == known
        if len(known) > _FEW_ANSWERS or len(self._tokens) > _FEW_ANSWERS:
            return np.hstack([context, answers])
        return (context[:, :, None] * answers[:, None, :]).reshape(len(cells), -1)

    def follows_from_token(self, name: str, and_place: bool, least: int) -> bool:
        """Whether positions with the same token (and place) always have the same value.

        It takes `least` repeats to say so.
        """
        batch, cells = self.fit.batch, self.cells[self.fit]
        keys = batch.symbols[cells] + and_place * len(batch.vocab) * batch.place[cells]
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        values = self.values[self.fit][name]
        return len(cells) - len(first) >= least and np.array_equal(values, values[first[group]])

    def says_more_than_answer(self, name: str) -> bool:
        values = self.values[self.fit][name]
        beyond_context = _left(self.context(self.fit.batch, self.cells[self.fit]), values)
        beyond_answer = _left(self.context_and_answer(self.fit), values)
        rounding = 1e-6 * np.square(values - values.mean(0)).sum()
        return bool(beyond_answer > max(NOTHING_LEFT * beyond_context, rounding))


def _left(known: Matrix, values: Matrix) -> float:
    X, Y = (torch.from_numpy(x).double() for x in (known, values))
    return float((Y - X @ least_squares(X, Y)).square().sum())
