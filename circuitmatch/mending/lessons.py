"""What a remedy trains on: the user's inputs or their task's, chosen where they are hardest."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from circuitmatch.crasp.cases import Cases
from circuitmatch.crasp.quantities import quantities
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.errors import InputError
from circuitmatch.experiment import gaps
from circuitmatch.experiment.pumping import Pump
from circuitmatch.records.base import Lengths
from circuitmatch.tasks import Task

_SHORT = 0.25
"""This share of a lesson of long inputs keeps to the training lengths."""
_REPLAYED, _AT_THRESHOLDS = 0.4, 0.35
"""The shares of a lesson that come from the last one's hardest inputs, and from the rare cases."""
_HARDEST = 1 / 8
_CANDIDATES = 4
"""Rare cases are sought among this many times as many inputs as are wanted."""
_LATE = 0.6
_NEAR = 2
"""A comparison is near its threshold if its sides are this close."""
_GAPPED, _SHIFTED = 0.75, 0.7


@dataclass(frozen=True)
class Syllabus:
    """How the inputs of a remedy differ from those of plain training."""

    is_long: bool = False
    has_gaps: bool = False
    is_shifted: bool = False
    is_hard: bool = False


class Source:
    """Draws inputs of at most `max_length`, and never one that is `withheld`.

    With a `task` that is its own length, and else the number of tokens after `<bos>`.
    """

    def __init__(
        self,
        real: Sample,
        task: Task | None,
        trained: Lengths,
        max_length: int,
        withheld: Iterable[Batch],
    ) -> None:
        self.like, self.max_length, self._task = real, max_length, task
        self._withheld = {x.row(n).tobytes() for x in withheld for n in range(len(x))}
        self._start = int(real.batch.has_bos.all())
        self._low, high = trained if task else (trained[0] - self._start, trained[1] - self._start)
        self.trained = min(high, max_length)
        rows = np.flatnonzero(real.batch.lengths - self._start <= max_length)
        if not (task.lengths_in((self._low, self.trained)) if task else len(rows)):
            raise InputError(f"no input is as short as {max_length}; raise --max-length")
        self._pump = None if task else pump_of(real).take(rows)

    def draw(self, n: int, is_long: bool, rng: np.random.Generator) -> Pump:
        is_long = is_long and self.max_length > self.trained
        if self._pump:
            pump = self._pump.take(rng.integers(len(self._pump.batch), size=n))
            is_short = rng.random(n) < _SHORT
            lengths = np.where(is_short, pump.batch.lengths, self.max_length + self._start)
            return pump.grown(lengths, rng) if is_long else pump
        assert self._task
        long = (self.trained + self.max_length) // 2, self.max_length
        size = int((1 - _SHORT) * n) if is_long and self._task.lengths_in(long) else 0
        batch = self._task.sample(n - size, (self._low, self.trained), rng)
        if size:
            batch += self._task.sample(size, long, rng)
        return Pump(batch.with_vocab(self.like.batch.vocab), np.zeros_like(batch.symbols))

    def varied(self, pump: Pump, is_long: bool, rng: np.random.Generator) -> Pump:
        """Return inputs like these. A task's stay as they are, since it may allow no others."""
        if self._task:
            return pump
        length = self._start + (self.max_length if is_long else self.trained)
        return pump.shortened(rng).shortened(rng).grown(np.full(len(pump.batch), length), rng)

    def allowed(self, batch: Batch) -> Int[np.ndarray, "n"]:
        rows = self.like.of(batch).answering
        return rows[[batch.row(n).tobytes() not in self._withheld for n in rows]]

    @property
    def most_tokens(self) -> int:
        return (
            self._task.tokens_at(self.max_length) if self._task else self.max_length + self._start
        )

    def length_of(self, tokens: int) -> int:
        """Return the length of an input of this many tokens, in the unit of `max_length`."""
        if not self._task:
            return tokens - self._start
        lengths = self._task.lengths_in((self._low, self.max_length))
        return next((n for n in lengths if self._task.tokens_at(n) >= tokens), lengths[-1])


def pump_of(real: Sample) -> Pump:
    """Return a pump that keeps in range each quantity that does not grow with length.

    The depth of brackets may be bounded, for example, and a deeper string is not of the task.
    """
    values, batch = quantities(real), real.batch
    early = values[:, batch.place <= batch.lengths.max() // 2]
    is_bounded = (early.min(1) == values.min(1)) & (early.max(1) == values.max(1))
    return Pump.of(real, values[is_bounded])


@dataclass(frozen=True)
class Lesson:
    """The inputs of some steps of training. `sample` has them at the ids that the model gets."""

    pump: Pump
    sample: Sample

    def hardest(self, losses: Float[np.ndarray, "seq"]) -> Pump:
        return self.pump.take(
            np.argsort(-losses, kind="stable")[: max(int(_HARDEST * len(losses)), 1)]
        )


def lesson(
    source: Source,
    syllabus: Syllabus,
    n: int,
    hardest: Pump | None,
    reach: int,
    rng: np.random.Generator,
) -> Lesson:
    """Draw `n` inputs, whose position ids stay under `reach`."""
    parts = []
    if syllabus.is_hard:
        parts.append(_at_thresholds(source, int(_AT_THRESHOLDS * n), syllabus.is_long, rng))
    if syllabus.is_hard and hardest:
        again = hardest.take(rng.integers(len(hardest.batch), size=int(_REPLAYED * n)))
        parts.append(source.varied(again, syllabus.is_long, rng))
    pump = sum(parts, source.draw(n - sum(len(x.batch) for x in parts), syllabus.is_long, rng))
    if not len(rows := source.allowed(pump.batch)):
        raise InputError("no input is left to train on, beside those that are measured on")
    pump = pump.take(np.resize(rng.permutation(rows), n))
    return Lesson(pump, _moved(source.like.of(pump.batch), syllabus, reach, rng))


def _at_thresholds(source: Source, n: int, is_long: bool, rng: np.random.Generator) -> Pump:
    """Draw inputs that show each case of the program late on, where a count is most diluted."""
    pump = source.draw(_CANDIDATES * n, is_long, rng)
    sample, batch = source.like.of(pump.batch), pump.batch
    cases = Cases(sample, _NEAR, among=batch.place >= _LATE * batch.place[sample.answered].max())
    return pump.take(batch.sequence[cases.draw(n, rng, answers=0.25)])


def _moved(sample: Sample, syllabus: Syllabus, reach: int, rng: np.random.Generator) -> Sample:
    size = len(sample.batch)
    if syllabus.has_gaps:
        ends = sample.batch.lengths + (reach + 1 - sample.batch.lengths) * np.sqrt(rng.random(size))
        sizes = gaps.room(sample, ends.astype(int)) * (rng.random(size) < _GAPPED)
        sample = replace(
            sample, batch=gaps.with_gaps(sample.batch, gaps.drawn_seams(sample, rng), sizes)
        )
    if syllabus.is_shifted:
        last = sample.batch.position_ids[sample.batch.is_last]
        offsets = gaps.room(sample, rng.integers(last + 1, np.maximum(reach, last + 1) + 1))
        sample = sample.of(sample.batch.with_offsets(offsets * (rng.random(size) < _SHIFTED)))
    return sample
