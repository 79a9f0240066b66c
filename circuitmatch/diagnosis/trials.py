"""Repairs on the inputs of one split, and what they win back."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.repair import Repairer, Repairs
from circuitmatch.experiment.estimate import Estimate, share
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import CONTESTED, FAILING, TRAINED
from circuitmatch.experiment.split import Split
from circuitmatch.models.edits import Patch

Right = Bool[np.ndarray, "answered"]
"""Where the model gives the program's answer."""
Exact = Bool[np.ndarray, "answering"]
"""The sequences in which it does so throughout."""
Credit = Float[np.ndarray, "answering"]


class Trials:
    """Repairs on one sample. Each is run once."""

    def __init__(self, repairer: Repairer, sample: Sample) -> None:
        self.repairer, self.sample = repairer, sample
        self.scorer = Scorer(repairer.model, sample)
        self._right: dict[Repairs, Right] = {}
        self._patches: dict[Repairs, Patch] = {(): {}}

    def patch(self, repairs: Repairs) -> Patch:
        """Return their edits. Only those of all but the last are kept, for others to build on."""
        if repairs in self._patches:
            return self._patches[repairs]
        earlier = repairs[:-1]
        self._patches[earlier] = self.patch(earlier)
        return self.repairer.added(self.scorer, earlier, self._patches[earlier], repairs[-1])

    def right(self, repairs: Repairs = ()) -> Right:
        if repairs not in self._right:
            self._right[repairs] = self.right_under(self.patch(repairs))
        return self._right[repairs]

    def right_under(self, patch: Patch) -> Right:
        if not patch:
            return self.scorer.right
        return self.scorer.outcomes([patch])[0].answers == self.sample.wanted

    def exact(self, repairs: Repairs = ()) -> Exact:
        return self.sample.throughout(self.right(repairs))

    def exact_under(self, patch: Patch) -> Exact:
        return self.sample.throughout(self.right_under(patch))

    def credit(self, right: Right) -> Credit:
        """Return what each sequence gains by these answers: the share of its errors that are gone.

        One that was right loses 1 if it no longer is, and none loses more. Whole sequences alone
        would hide all progress until the last error went, and so credit the last step with it.
        """
        rows = np.searchsorted(self.sample.answering, self.sample.sequence)
        before, after = (np.bincount(rows, ~x) for x in (self.right(), right))
        return np.maximum((before - after) / np.maximum(before, 1), -1)


class Half:
    """One split's inputs at the training lengths, and its longer ones from the failing ranges."""

    def __init__(
        self, repairer: Repairer, split: Split, pool: Sample, reach: int, is_whole: bool
    ) -> None:
        """`reach` is the most tokens that a training input has. If the long inputs are the whole
        of a small language, shares of them are exact."""
        self._pool, self._is_whole = pool, is_whole
        self.repairer, self.split, self.model, self.reach = repairer, split, split.model, reach
        short = split.sample
        if split.is_whole:
            # There are no other inputs, so each is tried under several draws of an intervention.
            short = short.take(np.resize(short.answering, TRAINED.most))
        self.short = Trials(repairer, TRAINED.of(split.model, short))
        self.long = Trials(repairer, pool.of(FAILING.of(split.model, pool).batch))

    @cached_property
    def trained(self) -> Estimate:
        """The share of whole sequences that are right at the training lengths."""
        return share(self.short.exact())

    @cached_property
    def loss(self) -> float:
        """The share of whole sequences that length has cost. It is at least one sequence's."""
        exact = self.long.exact()
        return float(max(self.trained.value - exact.mean(), 1 / len(exact)))

    @cached_property
    def contested(self) -> Trials:
        """Long inputs that fail, with as many that come nearest to failing.

        A repair is never exact. Among all inputs its own slips would swamp a small loss, and among
        the failing ones alone any noise would seem to mend some.
        """
        pool, scorer = self._pool, Scorer(self.model, self._pool)
        is_right = pool.throughout(scorer.right)
        least = np.minimum.reduceat(
            scorer.confidence, np.searchsorted(pool.sequence, pool.answering)
        )
        failing = pool.answering[~is_right]
        failing = failing[: CONTESTED.count(self.model, pool.batch.lengths[failing])]
        nearest = pool.answering[is_right][np.argsort(least[is_right], kind="stable")]
        # If only some of the failing ones are taken, so are only some of those that match them.
        matched = np.sort(nearest[: np.sum(~is_right)])
        matched = matched[: round(len(matched) * len(failing) / max(np.sum(~is_right), 1))]
        rows = np.concatenate([failing, matched]) if len(failing) else pool.answering[:1]
        return Trials(self.repairer, pool.of(pool.batch.take(rows)))

    def won_back(self, gain: Credit) -> Estimate:
        """Return a gain on the long inputs, as a share of the sequences that length has cost."""
        return self._of_all(share(gain, whole=self.trained.value - self.long.exact()))

    def as_loss(self, harm: Credit) -> Estimate:
        """Return the harm that a change does to other inputs, as a share of the harm of length.

        It is at most 1, and its interval takes the harm of length as known.
        """
        found = share(harm)
        value, low, high = (min(x / self.loss, 1.0) for x in (found.value, *found.interval))
        return Estimate(float(value), float(low), float(high), found.sequences)

    def gain(self, repairs: Repairs, before: Repairs = ()) -> Estimate:
        """Return the share of the loss that these repairs win back, beyond what others do."""
        return self.gain_by(self.contested.right(repairs), before)

    def gain_by(self, right: Right, before: Repairs = ()) -> Estimate:
        """Return the share of the loss that these answers on the contested inputs win back."""
        trials = self.contested
        gain = trials.credit(right) - trials.credit(trials.right(before))
        return self._of_all(share(gain, whole=~trials.exact()))

    def _of_all(self, estimate: Estimate) -> Estimate:
        return estimate.exact() if self._is_whole else estimate
