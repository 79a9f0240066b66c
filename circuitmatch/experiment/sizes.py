"""How many inputs each measurement gets. Sizes follow from counted work, and never from a clock,
so the same command gives the same result on any machine."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model

MORE = 4
"""A close call gets this many times the bases, which halves its interval; in a large model, half
as many times. A first screening gets this many times fewer."""
TOKENS_A_SEQUENCE = 32
"""The splits hold about this many tokens for each sequence that the settings allow."""
REGRESSION_ROWS = 3_000
"""The most positions that a probe or an encoder is fitted on."""
SCORED_ROWS = 1_500
"""The most positions that a probe is scored on, which gives an accuracy to about 0.02."""
POSITIONS_A_PAIR = 2.5
"""Other sites and other lengths get this many scored positions for each base of the tests."""
RARE_ANSWER_SEQUENCES = 20
"""Completeness is tested on this many sequences with each answer, if the split has them."""
MOST_EDITED = 2_048
"""The most edited inputs that are made at once."""
LONGEST_DRAWN = 1_024
"""The most tokens in an input that is drawn from a task, whatever the model's context."""
RECORDED_FLOATS = 64_000_000
"""The most that is kept of one pass for others to resume from."""


@dataclass(frozen=True)
class Allowance:
    """As many sequences as one pass of `work` multiplications takes, from `least` to `most`."""

    work: float
    least: int
    most: int

    def scaled(self, effort: float) -> "Allowance":
        return Allowance(self.work * effort, self.least, max(int(self.most * effort), self.least))

    def count(self, model: Model, lengths: Int[np.ndarray, "seq"]) -> int:
        """Return how many of the first sequences are allowed."""
        costs = np.cumsum(multiplications(model, lengths))
        return int(np.clip(np.searchsorted(costs, self.work), self.least, self.most))

    def of(self, model: Model, sample: Sample) -> Sample:
        """Return the first sequences that have an answer, as many as are allowed."""
        order = sample.answering
        return sample.take(order[: self.count(model, sample.batch.lengths[order])])


HEADS = Allowance(2e9, 16, 192)
"""Of each split, for replacing heads by operations. Half as much again goes to edited inputs."""
PRESCRIBING = Allowance(2e9, 12, 128)
"""For fitting the attention that a step prescribes."""
REPAIRING = Allowance(8e9, 24, 512)
"""For fitting repairs, at the training lengths."""
TRAINED = Allowance(8e9, 24, 256)
"""Of each split, for the accuracy at the training lengths that longer inputs are set against."""
LONGER = Allowance(3e10, 16, 192)
"""In each range of longer inputs, for both splits together."""
EVERY_STRING = 4e10
"""The multiplications that the check of every short string may take."""


def usual_pairs(model: Model) -> int:
    return 48 if model.is_large else 256


def usual_sequences(model: Model) -> int:
    return 160 if model.is_large else 2_048


def multiplications(model: Model, lengths: Int[np.ndarray, "seq"]) -> Float[np.ndarray, "seq"]:
    """Return about what a pass costs for each sequence. The floor stands for fixed costs."""
    cfg = model.cfg
    each = cfg.n_layers * cfg.d_model * (12 * cfg.d_model + 2 * lengths) + 50_000 + 2_000 * lengths
    return lengths * each.astype(float)
