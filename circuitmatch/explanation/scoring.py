"""One model on one sample, with its answers under any patch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuitmatch.alignment import Settings
from circuitmatch.alignment.settings import usual_pairs
from circuitmatch.causal.metric import wilson
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model, Patch, Runner
from circuitmatch.models.outputs import aligned, choices
from circuitmatch.report.accounts import Accuracy

Flags = Bool[np.ndarray, "answered"]


@dataclass(frozen=True)
class Answered:
    answers: Answers
    moved: Float[np.ndarray, "answered"]
    """The squared change in the log-odds of the unpatched answer."""


class Scorer:
    def __init__(self, model: Model, sample: Sample) -> None:
        self.model, self.sample = model, sample
        self.runner = Runner(model, sample.batch, sample.answers != UNDEFINED, resume=True)
        self._logits = self.runner.run().logits
        self.answers = self._answered(self._logits).answers

    def run(self, patches: Sequence[Patch]) -> list[Answered]:
        found = {k: self._answered(logits) for k, logits in self.runner.each(patches)}
        return [found[k] for k in range(len(patches))]

    def right(self, patch: Patch | None = None) -> Flags:
        """Where it gives the program's answer."""
        answers = self.run([patch])[0].answers if patch else self.answers
        return answers == self.sample.answers[self.sample.answered]

    def _answered(self, logits: Float[Tensor, "n logit"]) -> Answered:
        readout = self.sample.readout
        new, old = (aligned(readout, x) for x in (logits, self._logits))
        if readout.mode != "set":
            own = old.argmax(1, keepdim=True)
            new, old = (
                x.gather(1, own) - x.scatter(1, own, -torch.inf).logsumexp(1, keepdim=True)
                for x in (new, old)
            )
        chosen = readout.model_predictions(choices(readout, logits).cpu().numpy())
        return Answered(readout.answers(chosen), (new - old).square().sum(1).cpu().numpy())


def whole(sample: Sample, flags: Flags) -> Bool[np.ndarray, "seq"]:
    """For each sequence that has an answer, whether all its flags are set."""
    sequence = sample.batch.sequence[sample.answered]
    return ~np.isin(np.unique(sequence), sequence[~flags])


def accuracy(sample: Sample, right: Flags, lengths: tuple[int, int]) -> Accuracy:
    exact = whole(sample, right)
    return Accuracy(
        lengths=lengths,
        exact_match=exact.mean(),
        interval=wilson(int(exact.sum()), len(exact)),
        agreement=right.mean(),
        sequences=len(exact),
    )


def effort(model: Model, settings: Settings) -> float:
    """`pairs` as a share of its default. The numbers of sequences here follow it."""
    return settings.pairs / usual_pairs(model.is_large)


def affordable(model: Model, sample: Sample, work: float, most: int, least: int) -> Sample:
    """The first sequences that have an answer, as many as `work` multiplications a pass allow."""
    batch = sample.batch
    order = np.unique(batch.sequence[sample.answered])
    costs = np.cumsum(cost(model, batch.lengths[order]))
    return sample.of(batch.take(order[: np.clip(np.searchsorted(costs, work), least, most)]))


def cost(model: Model, lengths: np.ndarray) -> Float[np.ndarray, "seq"]:
    """About how many multiplications each sequence takes. The floor stands for fixed costs."""
    cfg = model.cfg
    each = cfg.n_layers * cfg.d_model * (12 * cfg.d_model + 2 * lengths) + 50_000 + 2_000 * lengths
    return lengths * each.astype(float)
