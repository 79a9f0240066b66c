"""A batch together with the program's run on it, and the answers that are scored."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool
from scipy.sparse import csr_array

from circuitmatch.crasp.points import Points
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.relevance import needed
from circuitmatch.crasp.rewrite import own_count, separate_bodies
from circuitmatch.crasp.trace import Trace
from circuitmatch.data.batch import Batch, Cells, spans


@dataclass(frozen=True, eq=False)
class Sample:
    program: Program
    readout: Readout
    batch: Batch

    def of(self, batch: Batch) -> "Sample":
        """The same program on other inputs."""
        return Sample(self.program, self.readout, batch)

    def first(self, size: int) -> "Sample":
        """At most this many of the sequences, among those that have an answer."""
        if len(self.batch) <= size:
            return self
        return self.of(self.batch.take(np.unique(self.batch.sequence[self.answered])[:size]))

    @cached_property
    def trace(self) -> Trace:
        """It also has the body of each table as a step, so that a body can be overridden."""
        return separate_bodies(self.program).run(self.batch)

    @cached_property
    def is_scored(self) -> np.ndarray:
        return self.readout.scored(self.trace)

    @cached_property
    def predictions(self) -> csr_array:
        """One row a scored cell."""
        return self.readout.predictions(self.trace, np.flatnonzero(self.is_scored))

    @cached_property
    def answers(self) -> Answers:
        """The program's answer at every cell; `UNDEFINED` where it has none or none is read."""
        answers = np.full(len(self.batch.symbols), UNDEFINED)
        answers[self.is_scored] = self.readout.answers(self.predictions)
        return answers

    @cached_property
    def answered(self) -> Cells:
        return np.flatnonzero(self.answers != UNDEFINED)

    @cached_property
    def live(self) -> Cells:
        """The cells up to each sequence's last answer. Later ones cannot matter."""
        batch, answered = self.batch, self.answers != UNDEFINED
        last = np.maximum.reduceat(np.where(answered, batch.place, -1), batch.starts)
        return np.flatnonzero(batch.place <= last[batch.sequence])

    @cached_property
    def answered_predictions(self) -> csr_array:
        """One row for each cell of `answered`."""
        return self.predictions[np.flatnonzero(self.answers[self.is_scored] != UNDEFINED)]

    @cached_property
    def needed(self) -> dict[str, Points]:
        return needed(self.trace, self.readout, self.answered)

    def points(self, step: str) -> Points:
        """Where the step is needed, or everywhere if it is needed nowhere."""
        found = self.needed[step]
        return found if len(found) else Points.at(np.arange(len(self.batch.symbols)))

    def needs(self, steps: Iterable[str]) -> Bool[np.ndarray, "cell"]:
        """The cells from which any of the steps can reach a scored output."""
        return np.any([self.batch.mask(self.needed[name].cells) for name in steps], axis=0)

    def counted(self, step: str) -> tuple[Cells, Cells]:
        """Each cell that needs a count, with each cell that a needed member counts there."""
        count, points = own_count(self.program.step(step)), self.needed[step]
        assert count
        events = self.trace.events(count)
        first, last = events.ranges(points)
        which, found = spans(first, last - first)
        return points.cells[which], events.points.cells[found]
