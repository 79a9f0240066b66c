"""Repairs on the inputs of one split, and what they win back."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.repair import Repairer, Repairs
from circuitmatch.experiment.estimate import Estimate, share
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import TRAINED
from circuitmatch.experiment.split import Split
from circuitmatch.models.edits import Patch
from circuitmatch.records.base import Lengths

Right = Bool[np.ndarray, "answered"]
"""Where the model gives the program's answer."""
Exact = Bool[np.ndarray, "answering"]
"""The sequences in which it does so throughout."""


class Trials:
    """Repairs on one sample. Each is run once."""

    def __init__(self, repairer: Repairer, sample: Sample) -> None:
        self.repairer, self.sample = repairer, sample
        self.scorer = Scorer(repairer.model, sample)
        self._right: dict[Repairs, Right] = {}

    def right(self, repairs: Repairs = ()) -> Right:
        if repairs not in self._right:
            self._right[repairs] = self.right_under(self.repairer.patch(self.scorer, repairs))
        return self._right[repairs]

    def right_under(self, patch: Patch) -> Right:
        if not patch:
            return self.scorer.right
        return self.scorer.outcomes([patch])[0].answers == self.sample.wanted

    def exact(self, repairs: Repairs = ()) -> Exact:
        return self.sample.throughout(self.right(repairs))

    def exact_under(self, patch: Patch) -> Exact:
        return self.sample.throughout(self.right_under(patch))


class Half:
    """One split's inputs at the training lengths, and its part of each longer range."""

    def __init__(self, repairer: Repairer, split: Split, longer: Mapping[Lengths, Sample]) -> None:
        self.repairer, self.split = repairer, split
        self.short = Trials(repairer, TRAINED.of(split.model, split.sample))
        self.ranges = {lengths: Trials(repairer, x) for lengths, x in longer.items()}

    @cached_property
    def trained(self) -> Estimate:
        """The share of whole sequences that are right at the training lengths."""
        return share(self.short.exact())

    def won_back(self, lengths: Lengths, after: Exact, before: Exact | None = None) -> Estimate:
        """Return a gain in a range, as a share of the sequences that length has cost there.

        The gain is from `before`, which by default is the model as it is.
        """
        plain = self.ranges[lengths].exact()
        gain = after.astype(float) - (plain if before is None else before)
        return share(gain, whole=self.trained.value - plain)
