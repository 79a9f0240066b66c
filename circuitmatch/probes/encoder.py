"""Encoders: linear maps from the values of steps to the activation of a set of sites.

A probe asks whether a step can be read from a site. An encoder asks how much of the site the step
accounts for, and gives the vectors with which to write other values into it.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import Trace
from circuitmatch.models import Model
from circuitmatch.models.devices import exact
from circuitmatch.probes import linear
from circuitmatch.probes.design import NOTHING_LEFT, Design
from circuitmatch.probes.linear import Rows, Target, least_squares
from circuitmatch.probes.sample import Activations, Sample
from circuitmatch.probes.views import Matrix, per_position
from circuitmatch.sites import Sites


@dataclass(frozen=True, eq=False)
class Encoder:
    """`activation ≈ context @ from_context + features @ from_steps`, sites side by side.

    Fit is measured on held-out sequences, on what the sites add to the residual stream.
    """

    design: Design
    sites: Sites
    encoding: str
    from_context: Float[Tensor, "context d"]
    from_steps: Float[Tensor, "feature d"]
    fit: float
    """The share of the variance left by token and place that the steps explain."""
    beyond_answer: float = 0.0
    """The share of the variance left by those and the answer that the steps explain."""
    readable: dict[str, float] = field(default_factory=dict)
    """For each step, the share of a probe's error from those alone that the sites remove."""
    unread: dict[str, float] = field(default_factory=dict)
    """For each step, the share of the variance left by token and place that a probe misses.
    Under the empty name, the same for the best-read combination of the steps."""

    def change(self, features: Matrix) -> Rows:
        """What a change of the features adds to the activation."""
        return _beside(self.from_steps, features) @ self.from_steps

    def activation(self, features: Matrix, context: Matrix) -> Rows:
        return self.change(features) + _beside(self.from_context, context) @ self.from_context


def fit_encoder(model: Model, design: Design, sites: Sites, versus_answer: bool) -> Encoder:
    """Try each encoding, and keep the one that fits best on unseen sequences of the fitting set.

    Without `versus_answer`, the figures that compare it with the answer are left out.
    """
    fit, test = design.fit, design.test
    raw, written = {}, {}
    for sample, cells in design.cells.items():
        read = Activations(model, sample.batch, sites, cells)
        parts = [read(site, cells) for site in sites]
        raw[sample] = written[sample] = exact(torch.cat(parts, 1))
        if not sites[0].is_read:
            written[sample] = exact(torch.stack(list(map(model.to_residual, sites, parts))).sum(0))
    context = {s: _beside(raw[s], design.context(s.batch, x)) for s, x in design.cells.items()}

    def features(sample: Sample, encoding: str) -> Rows:
        values, cells = design.values[sample], design.cells[sample]
        return _beside(raw[sample], design.features(values, encoding, sample.batch, cells))

    def validated(encoding: str) -> float:
        data = context[fit], features(fit, encoding), written[fit]
        return _gain(*(_Data(*(x[rows] for x in data)) for rows in design.folds(raw[fit].device)))

    options = design.encodings
    encoding = max(options, key=validated) if len(options) > 1 else options[0]
    train, held = (_Data(context[s], features(s, encoding), written[s]) for s in (fit, test))
    weights = _regress(replace(train, target=raw[fit]))
    encoder = Encoder(design, sites, encoding, *weights, fit=_gain(train, held))
    if not versus_answer:
        return encoder
    known = {s: _beside(raw[s], design.context_and_answer(s)) for s in design.cells}
    # A probe can read a count whose effect on the site is best described value by value.
    tried = dict.fromkeys([encoding, *options[:2]]) if len(design.views) > 1 else ()
    unread = [_unread(design, x, context, raw) for x in tried]
    return replace(
        encoder,
        beyond_answer=_gain(replace(train, known=known[fit]), replace(held, known=known[test])),
        readable={name: _readable(design, name, known, raw) for name in design.views},
        unread=min(unread, key=lambda x: sum(x[name] for name in design.views), default={}),
    )


def misses(
    model: Model, design: Design, name: str, sites: Sites, runs: list[dict[Sample, Trace]]
) -> list[float]:
    """For the step's values in each run, the share of the variance left by token and place that
    a probe of the sites misses."""
    context, both = {}, {}
    for sample, cells in design.cells.items():
        read = Activations(model, sample.batch, sites, cells)
        X = exact(torch.cat([read(site, cells) for site in sites], 1))
        context[sample] = _beside(X, design.context(sample.batch, cells))
        both[sample] = torch.cat([context[sample], X], 1)
    found = []
    for run in runs:
        values = {x: design.matrix(name, x, run[x], cells) for x, cells in design.cells.items()}
        errors = (_errors(design, name, values, x, context, both) for x in design.encodings[:2])
        found.append(min(float(_share(*x)) for x in errors))
    return found


@dataclass(frozen=True)
class _Data:
    known: Rows
    features: Rows
    target: Rows


def _beside(other: Tensor, matrix: Matrix) -> Rows:
    """On the device of `other`, and in its precision."""
    return torch.from_numpy(matrix).to(other)


def _regress(data: _Data) -> tuple[Tensor, Tensor]:
    """The features get only what `known` cannot explain.

    Counts that sum to the place are collinear; the penalty shares their direction evenly.
    """
    rest = data.features - data.known @ least_squares(data.known, data.features)
    rest *= rest.std(0, correction=0) > 1e-5 * data.features.abs().amax(0)
    from_features = least_squares(rest, data.target, penalty=1e-3)
    return least_squares(data.known, data.target - data.features @ from_features), from_features


def _gain(train: _Data, held: _Data) -> float:
    """Partial R²: how much of the held-out error from `known` alone the features remove."""
    if not len(train.target) or not len(held.target):
        return 0.0
    from_known, from_features = _regress(train)
    before = (held.target - held.known @ least_squares(train.known, train.target)).square().sum()
    after = (held.target - held.known @ from_known - held.features @ from_features).square().sum()
    return float(torch.where(before > 1e-9 * held.target.square().sum(), 1 - after / before, 0))


def _errors(
    design: Design,
    name: str,
    values: dict[Sample, Matrix],
    encoding: str,
    *inputs: dict[Sample, Rows],
) -> list[Rows]:
    """The held-out errors of a probe of these values of a step, from each of the inputs."""
    fit, test = (
        _beside(
            inputs[0][x], design.features({name: values[x]}, encoding, x.batch, design.cells[x])
        )
        for x in (design.fit, design.test)
    )
    return [test - X[design.test] @ least_squares(X[design.fit], fit) for X in inputs]


def _share(before: Rows, after: Rows) -> Float[Tensor, ""]:
    return after.square().sum() / before.square().sum().clamp(1e-12)


def _unread(
    design: Design, encoding: str, context: dict[Sample, Rows], activations: dict[Sample, Rows]
) -> dict[str, float]:
    both = {x: torch.cat([context[x], activations[x]], 1) for x in context}
    before, after = {}, {}
    for name in design.views:
        values = {x: design.values[x][name] for x in design.cells}
        before[name], after[name] = _errors(design, name, values, encoding, context, both)
    found = {x: _share(before[x], after[x]) for x in before}
    spread, errors = (torch.cat(list(x.values()), 1) for x in (before, after))
    sizes, turns = torch.linalg.eigh(spread.T @ spread)
    varying = sizes > NOTHING_LEFT * sizes[-1]
    whitened = errors @ turns[:, varying] / sizes[varying].sqrt()
    least = min(torch.linalg.eigvalsh(whitened.T @ whitened).tolist(), default=1.0)
    return dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True)) | {"": least}


def _readable(
    design: Design, name: str, known: dict[Sample, Rows], activations: dict[Sample, Rows]
) -> float:
    view, fit, test, best = design.views[name], design.fit, design.test, 0.0
    both = {sample: torch.cat([known[sample], activations[sample]], 1) for sample in known}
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
        if not (y[test] != y[test][:1]).any():
            continue
        train = Target(y[fit], known[fit].device)
        held = Target(y[test], known[fit].device, train.kind, train.classes)
        before, after = (
            float(linear.score(linear.fit(X[fit], [train])[0](X[test]), held))
            for X in (known, both)
        )
        if before < 1 - 1e-6:
            best = max(best, (after - before) / (1 - before))
    return best
