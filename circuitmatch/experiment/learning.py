"""Learning the directions in which many sites hold a step, by gradient descent on interchanges.

This is distributed alignment search (Geiger et al., arXiv 2303.02536), in every site at once. It
can fit what a model does not use (Sutter et al., arXiv 2507.08802), so its freedom is kept small:
each site has a projection of its own, which can neither amplify a faint trace much, nor read one
head and write into another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.hypothesis import Bases
from circuitmatch.experiment.projections import Fading, Matrices, Projections, Turning
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sensitivity import scales
from circuitmatch.experiment.sizes import learning_schedule
from circuitmatch.models import Model
from circuitmatch.models.edits import Edit
from circuitmatch.models.outputs import aligned
from circuitmatch.sites import Site, Sites

_RANK = 4
_SPARSITY = 0.003
"""The loss that a site with one direction must save, to be worth its place."""
_RATE = 0.35
"""About how far a direction of unit length moves in one update."""
_MEMORY = 0.8, 0.95
_SCALING_SHARE = 8
"""One lesson in this many also gives the gradients by which the parts are scaled."""
_LEAST_CASES = 10
"""Added to the number of cases of each kind, so that a stray one cannot outweigh the rest."""


@dataclass(frozen=True)
class _Lesson:
    """The bases of one update, with the program's outputs and a weight for each."""

    scorer: Scorer
    sources: list[dict[Site, Edit]]
    """For each interchange, the edits that would swap whole layers."""
    wanted: Float[Tensor, "answered logit"]
    weights: Float[Tensor, "answered"]


class Learner:
    """It fits projections under which `model` follows the data, at some of these `parts`.

    A fit that `is_carried` starts from a neighbouring checkpoint's, and gets a shorter round.
    """

    def __init__(
        self,
        model: Model,
        data: Counterfactuals,
        parts: Sites,
        rng: np.random.Generator,
        is_carried: bool = False,
    ) -> None:
        self._model, self._data, self._parts, self._rng = model, data, parts, rng
        lengths = data.base.batch.lengths
        size, updates = learning_schedule(model, float(lengths.mean()))
        self._updates = updates // 2 if is_carried else updates
        are_set = np.concatenate([data.base.batch.sequence[x.targets] for x in data.interchanges])
        useful = np.intersect1d(data.sequence[data.valid], are_set)
        order = rng.permutation(useful)[: size * self._updates]
        # Bases of like lengths share an update, which then pads little.
        order = order[np.argsort(lengths[order], kind="stable")]
        groups = np.array_split(order, max(len(order) // size, 1))
        self._lessons = [self._lesson(x) for x in groups if len(x)]
        some = self._lessons[:: min(_SCALING_SHARE, len(self._lessons) // 4 + 1)]
        self._scales = scales((x.scorer for x in some), parts, rng)

    def sparse(self, is_wide: bool) -> Bases:
        """Return a few directions of each part, and none of most. A step that `is_wide` may need
        as many as it has members, and so can also take a part whole."""
        generator = torch.Generator().manual_seed(int(self._rng.integers(2**32)))
        widths = {x: self._model.width(x) for x in self._parts}
        fading = Fading(widths, _RANK, is_wide, generator, self._model.device)
        self._descend([fading], _RATE, last=0.3)
        return self._on_activations(fading.bases())

    def turned(self, starts: Sequence[Bases]) -> list[Bases]:
        """Return better directions of the same ranks, for each interchange of the data."""
        if not self._lessons:
            return list(starts)
        scaled = ({x: self._scales[x].to_coordinates(y) for x, y in own.items()} for own in starts)
        turning = [Turning(x) for x in scaled]
        self._descend(turning, _RATE / 2, last=0.1)
        return [self._on_activations(x.bases()) for x in turning]

    def _on_activations(self, bases: Bases) -> Bases:
        return {x: self._scales[x].to_activations(y) if y.rank else y for x, y in bases.items()}

    @torch.enable_grad()
    def _descend(self, each: Sequence[Projections], rate: float, last: float) -> None:
        """Lower the loss, at a rate that falls to the share `last` of itself."""
        parameters = [x for own in each for x in own.parameters]
        if not parameters or not self._lessons:
            return
        # A gate is one number, and should move as an entry of a short direction does.
        groups = [{"params": [x], "lr": rate / max(x.shape[1], 12) ** 0.5} for x in parameters]
        optimizer = torch.optim.Adam(groups, betas=_MEMORY)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, last, self._updates)
        for lesson in self._turns():
            matrices, sizes = zip(*(x.matrices() for x in each), strict=True)
            loss = self._loss(lesson, matrices) + _SPARSITY * sum(sizes)
            if not loss.requires_grad:
                return
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.nan_to_num()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()

    def _turns(self) -> Iterator[_Lesson]:
        order = self._rng.permutation(len(self._lessons))
        return islice(cycle(self._lessons[k] for k in order), self._updates)

    def _loss(self, lesson: _Lesson, each: Sequence[Matrices]) -> Float[Tensor, ""]:
        edits: dict[Site, Edit] = {}
        for sources, scaled in zip(lesson.sources, each, strict=True):
            matrices = {x: self._scales[x].on_activations(y) for x, y in scaled.items()}
            for layer in dict.fromkeys(x.whole_layer for x in matrices):
                nothing = lesson.weights.new_zeros(2 * [self._model.width(layer)])
                blocks = [matrices.get(x, nothing) for x in self._model.side_by_side(layer)]
                projection = torch.block_diag(*blocks) if len(blocks) > 1 else blocks[0]
                edits[layer] = replace(sources[layer], projection=projection).after(
                    edits.get(layer)
                )
        readout = self._data.base.readout
        logits = aligned(readout, lesson.scorer.passes.run(edits=edits).logits)
        criterion = F.binary_cross_entropy_with_logits if readout.mode == "set" else F.cross_entropy
        losses = criterion(logits, lesson.wanted, reduction="none").view(len(logits), -1).sum(1)
        return losses @ lesson.weights

    def _lesson(self, sequences: Int[np.ndarray, "seq"]) -> _Lesson:
        data, base = self._data, self._data.base
        part, cells = base.take(sequences), base.batch.cells(sequences)
        scorer, rows = (
            Scorer(self._model, part),
            np.searchsorted(base.answered, cells[part.answered]),
        )
        # Each kind of case weighs the same, since the rare ones tell a step from its rivals.
        kinds = [x[rows] for x in (data.strata[2], *data.kinds)]
        weights = np.sum([x / (x.sum() + _LEAST_CASES) for x in kinds], axis=0)
        return _Lesson(
            scorer,
            [self._sources(scorer, replace(x, cells=x.cells[cells])) for x in data.interchanges],
            scorer.tensor(data.predictions[rows].toarray().astype(np.float32)),
            scorer.tensor((weights / weights.sum()).astype(np.float32)),
        )

    def _sources(self, base: Scorer, interchange: Interchange) -> dict[Site, Edit]:
        source, targets, found = Scorer(self._model, interchange.source), interchange.targets, {}
        layers = {x.whole_layer: self._model.side_by_side(x.whole_layer) for x in self._parts}
        source.read(x for own in layers.values() for x in own)
        for layer, own in layers.items():
            values = [source.activations(x, interchange.cells[targets]) for x in own]
            found[layer] = base.edit(targets, torch.cat(values, 1))
        return found
