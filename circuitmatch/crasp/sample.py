"""A batch together with the program's run on it, and the answers that are scored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from circuitmatch.crasp.points import Points
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.relevance import needed
from circuitmatch.crasp.rewrite import own_count, separate_bodies
from circuitmatch.crasp.trace import Trace
from circuitmatch.data.batch import Batch, Cells, spans
from circuitmatch.data.vocab import Vocab


@dataclass(frozen=True, eq=False)
class Sample:
    """A part that `take` made reads what it can from the whole, and so works nothing out twice."""

    program: Program
    readout: Readout
    batch: Batch
    origin: "tuple[Sample, Cells] | None" = None
    """The sample that it was taken from, and its cells there."""

    def of(self, batch: Batch) -> "Sample":
        """Return the same program on other inputs."""
        return Sample(self.program, self.readout, batch)

    def with_roles_of(self, other: Vocab) -> "Sample":
        """Return the same program and inputs, with tokens in the roles that they have there."""
        vocab = self.readout.vocab.with_roles_of(other)
        batch = self.batch.with_vocab(self.batch.vocab.with_roles_of(other))
        return Sample(self.program.with_vocab(vocab), replace(self.readout, vocab=vocab), batch)

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Sample":
        """Return these sequences, in this order."""
        origin = self, self.batch.cells(sequences)
        return Sample(self.program, self.readout, self.batch.take(sequences), origin)

    def first(self, size: int) -> "Sample":
        """Return at most this many of the sequences, among those that have an answer."""
        if len(self.batch) <= size:
            return self
        return self.take(self.answering[:size])

    def wholes(self) -> Iterator[tuple["Sample", Cells]]:
        """Yield this sample and each that it was taken from, with our cells in it."""
        sample, cells = self, np.arange(len(self.batch.symbols))
        yield sample, cells
        while sample.origin:
            sample, there = sample.origin
            cells = there[cells]
            yield sample, cells

    @cached_property
    def trace(self) -> Trace:
        """The program's run. Each table's body is a step of it, so that a body can be set."""
        return separate_bodies(self.program).run(self.batch)

    @cached_property
    def is_scored(self) -> Bool[np.ndarray, "cell"]:
        if self.origin:
            whole, cells = self.origin
            return whole.is_scored[cells]
        return self.readout.scored(self.trace)

    @cached_property
    def predictions(self) -> csr_array:
        """One row a scored cell."""
        if self.origin:
            whole, cells = self.origin
            rows = np.cumsum(whole.is_scored) - 1
            return whole.predictions[rows[cells[self.is_scored]]]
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
    def wanted(self) -> Answers:
        """The program's answer at each cell of `answered`."""
        return self.answers[self.answered]

    @cached_property
    def sequence(self) -> Int[np.ndarray, "answered"]:
        """The sequence of each cell of `answered`."""
        return self.batch.sequence[self.answered]

    @cached_property
    def answering(self) -> Int[np.ndarray, "n"]:
        """The sequences that have an answer."""
        return np.unique(self.sequence)

    def throughout(self, flags: Bool[np.ndarray, "answered"]) -> Bool[np.ndarray, "answering"]:
        """Return whether all the flags are set, for each sequence that has an answer."""
        return ~np.isin(self.answering, self.sequence[~flags])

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
        """Return where the step is needed, or everywhere if it is needed nowhere."""
        found = self.needed[step]
        return found if len(found) else Points.at(np.arange(len(self.batch.symbols)))

    def needs(self, steps: Iterable[str]) -> Bool[np.ndarray, "cell"]:
        """Return the cells from which any of the steps can reach a scored output."""
        for whole, cells in self.wholes():
            if "needed" in vars(whole):
                return whole._needs(steps)[cells]
        return self._needs(steps)

    def _needs(self, steps: Iterable[str]) -> Bool[np.ndarray, "cell"]:
        return np.any([self.batch.mask(self.needed[name].cells) for name in steps], axis=0)

    def is_looked_up(self, step: str) -> bool:
        """Return whether it is a family of which only the current token's member is ever needed."""
        points, indices = self.needed[step], self.program.step(step).indices
        if len(indices) != 1 or not len(points):
            return False
        return np.array_equal(points.bound[indices[0].name], self.batch.symbols[points.cells])

    def counted(self, step: str) -> tuple[Cells, Cells]:
        """Return each cell that needs a count, with each cell that a needed member counts there."""
        count, points = own_count(self.program.step(step)), self.needed[step]
        assert count
        events = self.trace.events(count)
        first, last = events.ranges(points)
        which, found = spans(first, last - first)
        return points.cells[which], events.points.cells[found]
