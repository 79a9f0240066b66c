"""One split of the inputs, with the model that is measured on it.

A split has no way to reach another. Code that chooses is handed a `Selection`, and the import
contract keeps it from `splits.py`, which alone holds both.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
import torch

from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.criteria import AGREES, STILL
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.estimate import Estimate, Mark, share
from circuitmatch.experiment.hypothesis import Context, Steps
from circuitmatch.experiment.ranges import Ranges
from circuitmatch.experiment.scorer import Scorer, release
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.sources import REACH, SourceKind
from circuitmatch.models import Model
from circuitmatch.sites import Sites

_SPREAD_ROWS = 2_000


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    """It selects the random streams."""
    model: Model
    control: Model
    """The model with the entries of each weight tensor shuffled."""
    sample: Sample
    settings: Settings
    is_whole: bool = False
    """Whether the sample is all the inputs that there are, which were too few to split."""
    source_kinds: dict[tuple[Steps, Context], SourceKind] = field(default_factory=dict, repr=False)
    """The kind of source that has been found to test each variable."""
    _designs: dict[Steps, Design] = field(default_factory=dict, init=False, repr=False)

    def on(self, sample: Sample) -> Self:
        """Return the same split with other inputs: a part of its own, or its longer ones."""
        return self if sample is self.sample else replace(self, sample=sample)

    def rng(self, purpose: str) -> np.random.Generator:
        return self.settings.rng(f"{self.name} {purpose}")

    def reaches(self, estimate: Estimate, mark: Mark) -> bool:
        """Return whether a share of the inputs reaches a mark. Of all inputs, it is exact."""
        return (estimate.exact() if self.is_whole else estimate).reaches(mark)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.model, self.sample)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.sample)

    @cached_property
    def active(self) -> Sites:
        """The heads and MLPs whose output varies at all, beside the one that varies most."""
        sites, scorer = self.model.sites_of("head", "mlp"), self.scorer
        scorer.read(sites)
        outputs = {x: scorer.activations(x, scorer.reaching(x)[:_SPREAD_ROWS]) for x in sites}
        spreads = torch.stack(
            [self.model.to_residual(x, y).var(0).sum() for x, y in outputs.items()]
        )
        return tuple(compress(sites, (spreads > STILL * spreads.max()).tolist()))

    def design(self, steps: Steps) -> Design:
        if steps not in self._designs:
            self._designs[steps] = Design(self.sample, steps, self.settings.seed)
        return self._designs[steps]

    @cached_property
    def shift(self) -> tuple[Sample, Estimate]:
        """The inputs at later position ids, and the share of the model's answers that stay."""
        batch = self.sample.batch
        offsets = self.rng("offsets").integers(1, REACH + 1, len(batch))
        room = self.model.cfg.n_ctx - batch.lengths
        shifted = self.sample.of(batch.with_offsets(np.minimum(offsets, room)))
        stay = Scorer(self.model, shifted).answers == self.scorer.answers
        return shifted, share(stay, self.sample.sequence)

    def shifted(self) -> Sample | None:
        """Return the inputs at later position ids, if the model answers the same there."""
        sample, stay = self.shift
        return sample if self.reaches(stay, AGREES) else None

    @property
    def offset_agreement(self) -> float | None:
        """The share of answers that stay at later position ids, if that has been measured."""
        return self.shift[1].value if "shift" in vars(self) else None

    def release(self) -> None:
        """Free the activations and the regressors. Whatever needs them again will remake them."""
        release(self.sample)
        self._designs.clear()
        if "shift" in vars(self):
            release(self.shift[0])


class Selection(Split):
    """The split on which everything is chosen and fitted."""
