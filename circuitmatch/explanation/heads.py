"""What each needed head does: it is replaced by an operation, and the answers must stay.

Operations are fitted and chosen on the selection split, and measured on the test split. Each side
also has its inputs with one letter changed. A language may fix a count by the position alone, and
only edited inputs then show which of the two a head uses.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from circuitmatch.causal.metric import PASSES, wilson
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation import catalogue
from circuitmatch.explanation.operations import Operation, Outputs, Regression, edit, mixed
from circuitmatch.explanation.pairs import Pairs, Weights, earlier, live, roles, separator
from circuitmatch.explanation.patterns import Pattern
from circuitmatch.explanation.scoring import Answered, Scorer, affordable, whole
from circuitmatch.models import Edit, Model
from circuitmatch.report.accounts import NOT_DESCRIBED, HeadRecord
from circuitmatch.sites import Site, Sites, joined, site_set
from circuitmatch.vocab import SEP

T = TypeVar("T")

RESTORES = 0.5
"""An operation must undo this share of what the mean does to the outputs. Where other heads cover
for a head, any operation would keep the answers."""
_SPARE = 0.98
_TIES = (0.03, 0.05)
"""In `kept` and in `restored`."""
_WORK, _MOST, _LEAST = 2e9, 192, 12
_SHORTLIST = 5
_GAIN = 0.9
_MOST_ROLES = 12
_IDLE = 0.01


@dataclass(frozen=True)
class Result:
    kept: Bool[np.ndarray, "seq"]
    kept_edited: Bool[np.ndarray, "seq"]
    moved: float


class Split:
    """Some inputs, followed by edited copies. If the model gives the program's answers (`agrees`),
    a patch that mends one of its slips still keeps the answer."""

    def __init__(
        self, model: Model, sample: Sample, rng: np.random.Generator, agrees: bool
    ) -> None:
        real = affordable(model, sample, _WORK, _MOST, _LEAST)
        edited = _edited(real, rng)
        self.model, self.size, self._agrees = model, len(real.batch), agrees
        if len(edited.batch) and len(edited.answered):
            real = real.of(real.batch + affordable(model, edited, _WORK / 2, _MOST, 4).batch)
        self.sample, self.scorer = real, Scorer(model, real)
        self._outputs = self.scorer.runner.everywhere(model.sites_of("head"))

    def cells(self, head: Site) -> Int[np.ndarray, "n"]:
        """Where its output can reach an answer."""
        is_last = head.layer == self.model.cfg.n_layers - 1
        return self.sample.answered if is_last else live(self.sample)

    def outputs(self, head: Site, cells: Int[np.ndarray, "n"]) -> Outputs:
        return self._outputs[head].cpu().numpy()[cells].astype(float)

    def edit(self, cells: Int[np.ndarray, "n"], outputs: Outputs) -> Edit:
        return edit(len(self.sample.answers), cells, outputs, self.model.device)

    def results(self, patches: list[dict[Site, Edit]]) -> list[Result]:
        return [self._result(x) for x in self.scorer.run(patches)]

    def _result(self, found: Answered) -> Result:
        mended = self._agrees & (found.answers == self.sample.answers[self.sample.answered])
        kept = whole(self.sample, mended | (found.answers == self.scorer.answers))
        return Result(kept[: self.size], kept[self.size :], float(found.moved.sum()))


class Describer:
    def __init__(self, selection: Split, test: Split, head: Site) -> None:
        self.selection, self.test, self.head = selection, test, head
        cells = selection.cells(head)
        self._mean = Regression.fit(_tokens(selection, cells), selection.outputs(head, cells))

    def mean(self, split: Split, cells: Int[np.ndarray, "n"] | None = None) -> Edit:
        """The head at its mean for the current token."""
        cells = split.cells(self.head) if cells is None else cells
        return split.edit(cells, self._mean(_tokens(split, cells)))

    def describe(self) -> tuple[HeadRecord, Operation]:
        fitted = list(self._candidates())
        operation, regression = self._choose(fitted)
        if not self._passes(self.selection, operation, regression) and not self._is_large:
            # It may read plain positions, and carry what earlier layers made of them.
            has_values = self.selection.model.values_of(self.head) is not None
            own = [(replace(x, cargo=None), None) for x in self._readings if has_values]
            if own and self._passes(self.selection, *(best := self._choose(own))):
                operation, regression = best
        return self._record(operation, regression), operation

    @property
    def _is_large(self) -> bool:
        return self.selection.model.is_large

    @cached_property
    def _active(self) -> Int[np.ndarray, "role"]:
        """The roles at which the head's output matters."""
        split, cells = self.selection, self.selection.cells(self.head)
        role = roles(split.sample)[0][cells]
        every = np.unique(role)
        groups = [[x] for x in every] if len(every) <= _MOST_ROLES else []
        groups = groups or [every[every % 2 == k].tolist() for k in np.unique(every % 2)]
        if self._is_large or len(groups) == 1:
            return every
        edits = [self.mean(split, cells[np.isin(role, x)]) for x in groups]
        results = split.results([{self.head: x} for x in edits])
        total = sum(x.moved for x in results)
        matter = (x.moved >= _IDLE * total or not x.kept.all() for x in results)
        return np.array([y for x, is_used in zip(groups, matter, strict=True) if is_used for y in x])

    def _pairs(self, split: Split) -> Pairs:
        cells = split.cells(self.head)
        return Pairs.of(split.sample, cells[np.isin(roles(split.sample)[0][cells], self._active)])

    @cached_property
    def _seen(self) -> tuple[Pairs, Weights]:
        pairs = self._pairs(self.selection)
        return pairs, pairs.attention(self.selection.model, (self.head,))[self.head]

    @cached_property
    def _readings(self) -> list[Operation]:
        """Those that are closest to the head's attention for their cost."""
        pairs, attention = self._seen
        read, found = attention * ~pairs.is_sink, []
        for reading in catalogue.readings(pairs, attention):
            if 2 * read[reading.selector(pairs)].sum() >= read.sum():
                pattern = Pattern.fit(reading.selector, reading.factors, pairs, attention)
                missed = 1 - pairs.overlap(attention, pattern.weights(pairs))
                found.append((reading.cost, missed + _IDLE, Operation(reading, pattern)))
        return _frontier(found)[-_SHORTLIST * 2 :]

    def _candidates(self) -> Iterator[tuple[Operation, Regression | None]]:
        """Those whose output is closest to the head's for their cost."""
        (pairs, _), split, model = self._seen, self.selection, self.selection.model
        outputs, found = split.outputs(self.head, pairs.cells), []
        written = torch.eye(outputs.shape[1], device=model.device)
        metric = model.to_residual(self.head, written).cpu().numpy()
        held = pairs.sample.batch.sequence[pairs.cells] % 3 == 2
        tried: list[tuple[Operation, Weights | None]]
        tried = [(Operation(cargo=x), None) for x in catalogue.positional()]
        cargoes = list(catalogue.cargoes(split.sample, self.head.layer))
        for x in self._readings:
            assert x.pattern
            weights = x.pattern.weights(pairs)
            tried += [(replace(x, cargo=cargo), weights) for cargo in cargoes]
        for operation, known in tried:
            features = operation.features(pairs, known)
            fit = Regression.fit(features[np.flatnonzero(~held)], outputs[~held])
            errors = fit(features[np.flatnonzero(held)]) - outputs[held]
            missed = float((errors @ (metric @ metric.T) * errors).sum())
            found.append((operation.cost, missed, (operation, features)))
        best = _frontier(found)
        if self._is_large:
            least = min(x[1] for x in found)
            best = _frontier([x for x in found if x[1] * _GAIN**4 <= least])[:2]
        return ((x, Regression.fit(features, outputs)) for x, features in best)

    def _replaced(self, split: Split, operation: Operation, fit: Regression | None) -> Edit:
        pairs, cells = self._pairs(split), split.cells(self.head)
        outputs = self._mean(_tokens(split, cells))
        if fit:
            own = fit(operation.features(pairs))
        else:
            assert operation.pattern
            values = split.scorer.runner.values(self.head)
            own = mixed(pairs, operation.pattern.weights(pairs), values)
        outputs[np.searchsorted(cells, pairs.cells)] = own
        return split.edit(cells, outputs)

    def _measure(
        self, split: Split, options: list[tuple[Operation, Regression | None]]
    ) -> tuple[Result, list[tuple[Result, float]]]:
        """The control, and each option with the share that it restores."""
        edits = [self.mean(split), *(self._replaced(split, *x) for x in options)]
        control, *found = split.results([{self.head: x} for x in edits])
        return control, [(x, 1 - x.moved / max(control.moved, 1e-12)) for x in found]

    def _choose(
        self, options: list[tuple[Operation, Regression | None]]
    ) -> tuple[Operation, Regression | None]:
        """The simplest that keeps as many answers as any, and leaves at most twice as much of the
        outputs unexplained. The options are in order of cost."""
        scores = [(x.kept.mean(), y) for x, y in self._measure(self.selection, options)[1]]
        close = [k for k, x in enumerate(scores) if x[0] >= max(scores)[0] - _TIES[0]]
        best = max(scores[k][1] for k in close)
        least = min(max(1 - 2 * (1 - best) - _TIES[1], RESTORES), best)
        return options[next(k for k in close if scores[k][1] >= least)]

    def _passes(self, split: Split, operation: Operation, fit: Regression | None) -> bool:
        ((result, restored),) = self._measure(split, [(operation, fit)])[1]
        return bool(result.kept.mean() >= PASSES and restored >= RESTORES)

    def _record(self, operation: Operation, fit: Regression | None) -> HeadRecord:
        control, ((result, restored),) = self._measure(self.test, [(operation, fit)])
        reading, cargo, overlap = operation.reading, operation.cargo, None
        if operation.pattern:
            pairs = self._pairs(self.test)
            attention = pairs.attention(self.test.model, (self.head,))[self.head]
            overlap = pairs.overlap(attention, operation.pattern.weights(pairs))
        holds = result.kept.mean() >= PASSES and restored >= RESTORES
        is_whole = holds and cargo is not None
        reads = reading.words if reading else "no other token"
        return HeadRecord(
            site=str(self.head),
            operation=str(operation) if is_whole else NOT_DESCRIBED,
            in_crasp=operation.in_crasp if is_whole or holds > operation.in_crasp else None,
            kept=result.kept.mean(),
            interval=wilson(int(result.kept.sum()), len(result.kept)),
            control=control.kept.mean(),
            restored=restored,
            kept_edited=result.kept_edited.mean() if len(result.kept_edited) else None,
            sequences=len(result.kept),
            reads=reads if holds else NOT_DESCRIBED,
            carries=cargo.words if holds and cargo else NOT_DESCRIBED,
            active=self._where(),
            absolute=holds and operation.is_absolute,
            overlap=overlap,
            closest="" if is_whole else str(operation) if cargo else f"its own values, from {reads}",
        )

    def _where(self) -> str:
        sample, cells = self.selection.sample, self.selection.cells(self.head)
        cells = cells[sample.batch.position[cells] > 0]
        used = np.isin(roles(sample)[0][cells], self._active)
        after, symbols = separator(sample)[cells] >= 0, sample.batch.symbols[cells]
        sides = {f"before {SEP}": ~after, f"from {SEP} on": after}
        parts = []
        for words, side in sides.items() if not used.all() else ():
            tokens = [sample.batch.vocab.tokens[k] for k in np.unique(symbols[side & used])]
            at = "" if used[side].all() else f"at {joined(tokens, 6, ', ')}"
            if tokens:
                parts.append(at if side.all() or tokens == [SEP] else f"{at} {words}".strip())
        return ", and ".join(parts)


def needed(describers: dict[Site, Describer], split: Split) -> Sites:
    """The heads that are left when all that can be spared together are at their means."""
    means = {head: x.mean(split) for head, x in describers.items()}
    alone = dict(zip(means, split.results([{x: y} for x, y in means.items()]), strict=True))
    spared: dict[Site, Edit] = {}
    for head in sorted(means, key=lambda x: alone[x].moved):
        more = spared | {head: means[head]}
        if alone[head].kept.mean() >= _SPARE and split.results([more])[0].kept.mean() >= _SPARE:
            spared = more
    return tuple(x for x in describers if x not in spared)


def strongest(describers: dict[Site, Describer], split: Split, most: int) -> Sites:
    """The heads whose mean moves the outputs most."""
    results = split.results([{head: x.mean(split)} for head, x in describers.items()])
    moved = dict(zip(describers, (x.moved for x in results), strict=True))
    return site_set(sorted(moved, key=lambda x: -moved[x])[:most])


def _tokens(split: Split, cells: Int[np.ndarray, "n"]) -> csr_array:
    return Operation().features(Pairs(split.sample, cells, cells[:0], cells[:0]))


def _frontier(options: list[tuple[float, float, T]]) -> list[T]:
    """From the cheapest on, each option whose error is clearly below that of all before it."""
    found, least = [], np.inf
    for _, error, option in sorted(options, key=lambda x: x[:2]):
        if error < _GAIN * least:
            found, least = [*found, option], error
    return found


def _edited(sample: Sample, rng: np.random.Generator) -> Sample:
    """Inputs with one letter changed to another that is seen after the same token."""
    sample = sample.of(sample.batch.take(np.arange(_MOST) % len(sample.batch)))
    batch, before = sample.batch, earlier(sample, 1)
    letters = np.intersect1d(np.flatnonzero(batch.vocab.sigma[batch.symbols]), live(sample))
    symbols = batch.symbols.copy()
    for n in range(len(batch)):
        for cell in rng.permutation(letters[batch.sequence[letters] == n])[:8]:
            alike = (before[letters] == before[cell]) & (batch.symbols[letters] != symbols[cell])
            if alike.any():
                symbols[cell] = batch.symbols[rng.choice(letters[alike])]
                break
    changed = np.unique(batch.sequence[symbols != batch.symbols])
    return sample.of(replace(batch, symbols=symbols).take(changed))
