"""Encoders: linear maps from the values of steps to the activation of a set of sites.

A probe asks whether a step can be read from a site. An encoder asks how much of the site the step
accounts for, and gives the vectors with which to write other values into it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float

from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp import Trace
from circuitmatch.crasp.points import Points
from circuitmatch.models import Model
from circuitmatch.probes.estimator import StepProbe
from circuitmatch.probes.layers import MAX_ROWS, commonest
from circuitmatch.probes.sample import Activations, Sample, thin
from circuitmatch.probes.views import Matrix, View, per_position, views
from circuitmatch.sites import Sites

_MAX_LEVELS = 32
_FEW_ANSWERS = 8
# A step with less than this share of its variance left has, in effect, none.
_NOTHING_LEFT = 0.01


class Design:
    """The regressors for some steps, at the cells where all of them are needed.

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
        return cells[times == times.max()]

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
        return bool(beyond_answer > max(_NOTHING_LEFT * beyond_context, rounding))


@dataclass(frozen=True, eq=False)
class Encoder:
    """`activation ≈ context @ from_context + features @ from_steps`, sites side by side.

    Fit is measured on held-out sequences, on what the sites add to the residual stream.
    """

    design: Design
    sites: Sites
    encoding: str
    from_context: Float[np.ndarray, "context d"]
    from_steps: Float[np.ndarray, "feature d"]
    fit: float
    """The share of the variance left by token and place that the steps explain."""
    beyond_answer: float = 0.0
    """The share of the variance left by those and the answer that the steps explain."""
    readable: dict[str, float] = field(default_factory=dict)
    """For each step, the share of a probe's error from those alone that the sites remove."""
    unread: dict[str, float] = field(default_factory=dict)
    """For each step, the share of the variance left by token and place that a probe misses.
    Under the empty name, the same for the best-read combination of the steps."""


def fit_encoder(model: Model, design: Design, sites: Sites, versus_answer: bool) -> Encoder:
    """Try each encoding, and keep the one that fits best on unseen sequences of the fitting set.

    Without `versus_answer`, the figures that compare it with the answer are left out.
    """
    fit, test = design.fit, design.test
    raw, written = {}, {}
    for sample, cells in design.cells.items():
        read = Activations(model, sample.batch, sites, cells)
        parts = [read(site, cells) for site in sites]
        raw[sample] = written[sample] = torch.cat(parts, 1).cpu().numpy().astype(np.float64)
        if not sites[0].is_read:
            total = torch.stack(list(map(model.to_residual, sites, parts))).sum(0)
            written[sample] = total.cpu().numpy().astype(np.float64)
    context = {s: design.context(s.batch, cells) for s, cells in design.cells.items()}

    def features(sample: Sample, encoding: str) -> Matrix:
        return design.features(design.values[sample], encoding, sample.batch, design.cells[sample])

    def validated(encoding: str) -> float:
        unseen = fit.batch.sequence[design.cells[fit]] % 3 == 0
        data = context[fit], features(fit, encoding), written[fit]
        return _gain(_Data(*(x[~unseen] for x in data)), _Data(*(x[unseen] for x in data)))

    options = design.encodings
    encoding = max(options, key=validated) if len(options) > 1 else options[0]
    train, held = (_Data(context[s], features(s, encoding), written[s]) for s in (fit, test))
    weights = _regress(replace(train, target=raw[fit]))
    encoder = Encoder(design, sites, encoding, *weights, fit=_gain(train, held))
    if not versus_answer:
        return encoder
    known = {s: design.context_and_answer(s) for s in design.cells}
    return replace(
        encoder,
        beyond_answer=_gain(replace(train, known=known[fit]), replace(held, known=known[test])),
        readable={name: _readable(design, name, known, raw) for name in design.views},
        unread=_unread(design, encoding, context, raw) if len(design.views) > 1 else {},
    )


@dataclass(frozen=True)
class _Data:
    known: Matrix
    features: Matrix
    target: Matrix


def _solve(X: Matrix, Y: Matrix, penalty: float = 1e-9) -> Matrix:
    gram = X.T @ X
    ridge = penalty * np.trace(gram) / len(gram) + 1e-12
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), X.T @ Y)


def _left(X: Matrix, Y: Matrix) -> float:
    return float(np.square(Y - X @ _solve(X, Y)).sum())


def _regress(data: _Data) -> tuple[Matrix, Matrix]:
    """The features get only what `known` cannot explain.

    Counts that sum to the place are collinear; the penalty shares their direction evenly.
    """
    rest = data.features - data.known @ _solve(data.known, data.features)
    rest[:, rest.std(0) <= 1e-5 * np.abs(data.features).max(0, initial=0)] = 0
    from_features = _solve(rest, data.target, penalty=1e-3)
    return _solve(data.known, data.target - data.features @ from_features), from_features


def _gain(train: _Data, held: _Data) -> float:
    """Partial R²: how much of the held-out error from `known` alone the features remove."""
    if not len(train.target) or not len(held.target):
        return 0.0
    from_known, from_features = _regress(train)
    before = np.square(held.target - held.known @ _solve(train.known, train.target)).sum()
    after = np.square(held.target - held.known @ from_known - held.features @ from_features).sum()
    return float(1 - after / before) if before > 1e-9 * np.square(held.target).sum() else 0.0


def _unread(
    design: Design, encoding: str, context: dict[Sample, Matrix], activations: dict[Sample, Matrix]
) -> dict[str, float]:
    fit, test = design.fit, design.test
    before, after = {}, {}
    for name in design.views:
        y = {
            x: design.features({name: design.values[x][name]}, encoding, x.batch, cells)
            for x, cells in design.cells.items()
        }
        both = {x: np.hstack([context[x], activations[x]]) for x in y}
        before[name], after[name] = (
            y[test] - X[test] @ _solve(X[fit], y[fit]) for X in (context, both)
        )
    found = {x: np.square(after[x]).sum() / max(np.square(before[x]).sum(), 1e-12) for x in before}
    spread, errors = (np.hstack(list(x.values())) for x in (before, after))
    sizes, turns = np.linalg.eigh(spread.T @ spread)
    varying = sizes > _NOTHING_LEFT * sizes[-1]
    whitened = errors @ turns[:, varying] / np.sqrt(sizes[varying])
    return found | {"": min(np.linalg.eigvalsh(whitened.T @ whitened), default=1.0)}


def _readable(
    design: Design, name: str, known: dict[Sample, Matrix], activations: dict[Sample, Matrix]
) -> float:
    view, best = design.views[name], 0.0
    for encoding in view.encodings:
        y = {}
        for sample, cells in design.cells.items():
            values = design.values[sample][name]
            if view.is_one_hot:
                y[sample] = np.where(values.any(1), values.argmax(1), -1)
            elif view.step.is_boolean:
                y[sample] = values != 0 if view.step.indices else values[:, 0] != 0
            else:
                scaled = encoding.endswith("per-position")
                y[sample] = per_position(values, sample.batch, cells) if scaled else values
        both = {sample: np.hstack([known[sample], activations[sample]]) for sample in known}
        before, after = (
            StepProbe().fit(X[design.fit], y[design.fit]).score(X[design.test], y[design.test])
            for X in (known, both)
        )
        if before < 1 - 1e-6:
            best = max(best, (after - before) / (1 - before))
    return best
