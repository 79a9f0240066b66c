"""How many inputs each measurement gets. Sizes follow from counted work, and never from a clock,
so the same command gives the same result on any machine."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model

MORE = 4
"""A close call gets up to this many times the bases, which halves its interval. A first screening
gets this many times fewer."""
TOKENS_A_SEQUENCE = 32
"""The splits hold about this many tokens for each sequence that the settings allow."""
TRIED_SEQUENCES = 512
"""The most inputs on which each way of reading them is tried."""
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
RELYING = Allowance(2e9, 12, 64)
"""For finding the sites that the model relies on."""
LONGER = Allowance(3e10, 16, 384)
"""In each range of longer inputs, for both splits together."""
FAILING = Allowance(1e10, 16, 192)
"""Of each split, from all the failing ranges together, for repairs and causes."""
CONTESTED = Allowance(4e9, 12, 64)
"""Of the inputs that fail, for each step's share of the loss."""
EVERY_STRING = 4e10
"""The multiplications that the check of every short string may take."""


SWEEPING = 6e11
"""For patching each head alone, on the bases of a first screening. Without that, no sets of whole
heads are searched, and learning picks the sites."""
SHARING = 6e11
"""For the shares of one step's sites, and again for its test of minimality."""
LEARNING = 8e10
"""For the passes of one round of fitting directions. Their gradients cost as much again."""
DESCRIBING = 2e12
"""For finding the heads that a model needs, and describing them."""
TUNING = 3e11
"""For the passes of the longest round of fine-tuning. Their gradients cost twice as much again."""
DIAGNOSTIC = 1e12
"""For one of the diagnostics that patch site after site. It is left out if it would take more."""


def usual_pairs(model: Model) -> int:
    return int(np.clip(4e9 / model.n_weights, 48, 256))


def most_pairs(model: Model) -> int:
    """Return the most bases that are held at once."""
    return int(np.clip(8e9 / model.n_weights, 2 * usual_pairs(model), MORE * 256))


def usual_sequences(model: Model) -> int:
    return int(np.clip(14e9 / model.n_weights, 256, 2_048))


def passes_allowed(work: float, model: Model, sample: Sample) -> int:
    return int(work / multiplications(model, sample.batch.lengths).sum())


def can_survey(model: Model) -> bool:
    """Return whether the work of a diagnostic covers a small pass for each head."""
    each = multiplications(model, np.full(16, TOKENS_A_SEQUENCE)).sum()
    return bool(len(model.sites_of("head")) * each <= DIAGNOSTIC)


def learning_schedule(model: Model, length: float) -> tuple[int, int]:
    """Return the bases of one update and the updates of one round, for inputs of this length."""
    allowed = LEARNING / multiplications(model, np.array([length])).sum()
    bases = int(np.clip(min(640 / length, allowed / 64), 6, 64))
    return bases, int(np.clip(allowed / bases, 24, 64))


def multiplications(model: Model, lengths: Int[np.ndarray, "seq"]) -> Float[np.ndarray, "seq"]:
    """Return about what a pass costs for each sequence. The floor stands for fixed costs."""
    cfg = model.cfg
    each = cfg.n_layers * cfg.d_model * (12 * cfg.d_model + 2 * lengths) + 50_000 + 2_000 * lengths
    return lengths * each.astype(float)
