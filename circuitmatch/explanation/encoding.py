"""What sites hold at the training lengths, as a function of some steps' values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array, diags_array, hstack

from circuitmatch.causal.hypothesis import Steps
from circuitmatch.crasp import Trace
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.explanation.operations import Outputs, Regression, one_hot
from circuitmatch.explanation.pairs import SMALL_ALPHABET

Keys = tuple[Float[np.ndarray, "n"], Int[np.ndarray, "n"]]


@dataclass(frozen=True, eq=False)
class Encoding:
    """`outputs` are one site's at `cells`. With `by_token`, each token has a map of its own."""

    sample: Sample
    steps: Steps
    cells: Cells
    outputs: Outputs
    by_token: bool

    @property
    def explained(self) -> float:
        """The share of the site's variance beyond the current token that the steps explain."""
        tokens = _tokens(self.sample, self.cells)
        rest = np.square(Regression.fit(tokens, self.outputs)(tokens) - self.outputs).sum()
        return float(1 - self._fit[0] / rest) if rest > 1e-9 * len(self.cells) else 0.0

    def written(self, sample: Sample, cells: Cells, values: csr_array) -> Outputs:
        _, is_averaged, regression = self._fit
        return regression(self._features(sample, cells, values, is_averaged))

    def copied(self, sample: Sample, cells: Cells, values: csr_array) -> Outputs:
        """A value that no training position has cannot be copied, and is written."""
        outputs = self.written(sample, cells, values)
        rows = _nearest(_keys(sample, cells, values), _keys(self.sample, self.cells, self._values))
        outputs[rows >= 0] = self.outputs[rows[rows >= 0]]
        return outputs

    @cached_property
    def _values(self) -> csr_array:
        return step_values(self.sample.trace, self.steps, self.cells)

    @cached_property
    def _fit(self) -> tuple[float, bool, Regression]:
        """Attention averages, so a count is also tried divided by the position."""
        is_count, fits = not all(self.sample.program.step(x).is_boolean for x in self.steps), []
        for is_averaged in (False, True)[: 1 + is_count]:
            features = self._features(self.sample, self.cells, self._values, is_averaged)
            fit = Regression.fit(features, self.outputs)
            fits.append((float(np.square(fit(features) - self.outputs).sum()), is_averaged, fit))
        return min(fits, key=lambda x: x[0])

    def _features(
        self, sample: Sample, cells: Cells, values: csr_array, is_averaged: bool
    ) -> csr_array:
        batch = sample.batch
        if is_averaged:
            with_ones = hstack([values, np.ones((len(cells), 1))])
            values = diags_array(1 / (batch.place[cells] + 1)) @ with_ones
        if self.by_token and len(batch.vocab) <= SMALL_ALPHABET:
            masks = (1.0 * (batch.symbols[cells] == k) for k in range(len(batch.vocab)))
            values = hstack([diags_array(x) @ values for x in masks])
        return csr_array(hstack([values, _tokens(sample, cells)], format="csr"))


def _tokens(sample: Sample, cells: Cells) -> csr_array:
    return one_hot(sample.batch.symbols[cells], len(sample.batch.vocab))


def step_values(trace: Trace, steps: Sequence[str], cells: Cells) -> csr_array:
    """A column for each plain step, and for each member of a family."""
    parts = []
    for name in steps:
        if indices := trace.steps[name].indices:
            points, values = trace.members(name, cells)
            at, shape = (points.origin, points.bound[indices[0].name]), len(trace.batch.vocab)
            parts.append(csr_array((values.astype(float), at), (len(cells), shape)))
        else:
            parts.append(csr_array(trace.at(name, cells).astype(float)[:, None]))
    return csr_array(hstack(parts, format="csr"))


def _keys(sample: Sample, cells: Cells, values: csr_array) -> Keys:
    """A number that is equal where the values and the token are; and the place."""
    codes = np.random.default_rng(0).integers(1, 2**30, values.shape[1] + 1).astype(float)
    return values @ codes[1:] + codes[0] * sample.batch.symbols[cells], sample.batch.place[cells]


def _nearest(wanted: Keys, known: Keys) -> Int[np.ndarray, "n"]:
    """For each wanted key, the known row that has it at the nearest place, or -1."""
    kinds = np.unique(np.concatenate([known[0], wanted[0]]), return_inverse=True)[1]
    span = 4 * max(wanted[1].max(initial=0), known[1].max(initial=0)) + 4
    ours, asked = np.split(kinds * span + np.concatenate([known[1], wanted[1]]), [len(known[0])])
    order = np.argsort(ours, kind="stable")
    around = order[
        (np.searchsorted(ours[order], asked) - np.arange(2)[:, None]).clip(0, len(ours) - 1)
    ]
    gaps = np.abs(ours[around] - asked)
    return np.where(gaps.min(0) < span // 2, around[gaps.argmin(0), np.arange(len(asked))], -1)
