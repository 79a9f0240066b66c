"""What the search knows: inputs, and what the model does on them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED, Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.explanation.pairs import Pairs
from circuitmatch.models import Model
from circuitmatch.models.outputs import aligned


@dataclass(frozen=True)
class Clock:
    end: float

    @classmethod
    def of(cls, seconds: float) -> "Clock":
        return cls(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return max(self.end - time.monotonic(), 0.0)

    def share(self, part: float) -> "Clock":
        return Clock.of(part * self.left)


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


@dataclass(frozen=True, eq=False)
class Observed:
    """`frame` is a program with no content, whose vocabulary and score line all others get."""

    model: Model
    frame: Program
    batch: Batch

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Observed":
        return replace(self, batch=self.batch.take(sequences))

    @cached_property
    def readout(self) -> Readout:
        return Readout.of(self.frame, self.model.n_logits)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.frame, self.readout, self.batch)

    @cached_property
    def cells(self) -> Cells:
        return np.flatnonzero(self.sample.is_scored)

    @cached_property
    def counted(self) -> Cells:
        """The cells that a count at a scored position can include."""
        return self.sample.live[self.batch.position[self.sample.live] > 0]

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs.of(self.sample, np.arange(len(self.batch.symbols)))

    @cached_property
    def outputs(self) -> csr_array:
        return self.model.outputs(self.readout, self.batch, self.batch.mask(self.cells))[0]

    def said(self, tokens: Sequence[str]) -> dict[str, Bool[np.ndarray, "cell"]]:
        """Where the model predicts each token, if it ever does. A label's one token is `true`."""
        names, outputs = self.readout.names, self.outputs.tocsc()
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

    def fit(self, program: Program) -> Fit:
        readout = Readout.of(program, self.model.n_logits, self.readout.mode)
        answers = readout.answers_at(program.run(self.batch), self.cells)
        defined, right = answers != UNDEFINED, answers == self.readout.answers(self.outputs)
        wrong = np.unique(self.batch.sequence[self.cells[~right]])
        return Fit(right.sum() / max(defined.sum(), 1), defined.mean(), wrong)

    @cached_property
    def confidence(self) -> float:
        """The median probability that the model gives its answer, or a set's least sure member."""
        logits = self.model.run(self.batch, self.batch.mask(self.cells)).logits
        if self.readout.mode == "set":
            return float(logits.abs().amin(1).sigmoid().median())
        return float(aligned(self.readout, logits).softmax(1).amax(1).median())
