"""What the search knows: inputs, and what the model does on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED, Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.discovery.budget import Budget
from circuitmatch.experiment.criteria import AGREES
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import usual_pairs
from circuitmatch.experiment.split import Selection
from circuitmatch.heads.pairs import Pairs
from circuitmatch.models import Model


@dataclass(frozen=True)
class Fit:
    agreement: float
    """Where the program has an answer."""
    coverage: float
    """The share of scored positions where it has one."""
    wrong: Int[np.ndarray, "n"]
    """The sequences on which it does not give all the answers of the model."""

    @property
    def share(self) -> float:
        return self.agreement * self.coverage

    @property
    def worth(self) -> float:
        """The coverage, less for each wrong answer, since a wrong answer is worse than none.

        It is 0 where the agreement is at the floor of its mark.
        """
        return self.coverage * max(self.agreement - AGREES.floor, 0) / (1 - AGREES.floor)


@dataclass(frozen=True, eq=False)
class Observed:
    """The selection split, or a part of it. Its program is the frame, which has no content: every
    program that is found gets its vocabulary and its score line."""

    split: Selection

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Observed":
        return Observed(self.split.on(self.sample.take(sequences)))

    def framed_by(self, frame: Program) -> "Observed":
        return Observed(
            self.split.on(Sample(frame, Readout.of(frame, self.model.n_logits), self.batch))
        )

    @property
    def model(self) -> Model:
        return self.split.model

    @property
    def sample(self) -> Sample:
        return self.split.sample

    @property
    def frame(self) -> Program:
        return self.sample.program

    @property
    def batch(self) -> Batch:
        return self.sample.batch

    @property
    def readout(self) -> Readout:
        return self.sample.readout

    @property
    def cells(self) -> Cells:
        """The scored cells. The frame has an answer at each."""
        return self.sample.answered

    @cached_property
    def scorer(self) -> Scorer:
        return self.split.scorer

    @cached_property
    def counted(self) -> Cells:
        """The cells that a count at a scored position can include."""
        return self.sample.live[self.batch.position[self.sample.live] > 0]

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs.of(self.sample, np.arange(len(self.batch.symbols)))

    def said(self, tokens: Sequence[str]) -> dict[str, Bool[np.ndarray, "cell"]]:
        """Return where the model predicts each token, if it ever does. A label's is `true`."""
        names, outputs = self.readout.names, self.scorer.predictions.tocsc()
        is_label, found = self.readout.mode == "label", {}
        for token in tokens:
            column = 1 if is_label else names.ids[names.symbols[token]]
            ends = outputs.indptr[column : column + 2]
            if (
                len(rows := outputs.indices[ends[0] : ends[1]] if len(ends) == 2 else [])
                or is_label
            ):
                found[token] = self.batch.mask(self.cells[rows])
        return found

    def fit(self, program: Program, budget: Budget) -> Fit:
        budget.spend("node", program.size * (len(self.batch.symbols) + 2_000))
        readout = Readout.of(program, self.model.n_logits, self.readout.mode)
        answers = readout.answers_at(program.run(self.batch), self.cells)
        defined, right = answers != UNDEFINED, answers == self.scorer.answers
        wrong = np.unique(self.batch.sequence[self.cells[~right]])
        return Fit(right.sum() / max(defined.sum(), 1), defined.mean(), wrong)

    @cached_property
    def confidence(self) -> float:
        """The median probability that the model gives its answer, or a set's least sure member."""
        few = self.sample.first(usual_pairs(self.model))
        return float(np.quantile(Scorer(self.model, few).confidence, 0.5, method="lower"))
