"""Causes in the tokens: more keys than in training, and larger counts.

Short inputs are made long by repeating their stretches. If no count may leave the range that it has
in training, only the number of keys grows. If it may, the counts grow too.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from circuitmatch.crasp.quantities import quantities
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.positions import Adjusted
from circuitmatch.diagnosis.repair import Repairs
from circuitmatch.diagnosis.suspects import Evidence, Suspect, difference, exact
from circuitmatch.diagnosis.trials import Half
from circuitmatch.experiment.criteria import ACCOUNTS_FOR, STILL_HELD
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.estimate import share
from circuitmatch.experiment.pumping import Pump

_BORROWED = 0.25
_NEARLY = 0.8
"""An input counts as long once it has this share of the length that was drawn for it."""
_NOTHING = Evidence.lacking("No input could be made long in this way.")


@dataclass(frozen=True)
class Limits:
    """The least and the greatest value of each of the `quantities`, for all sequences or each."""

    low: Int[np.ndarray, "quantity #seq"]
    high: Int[np.ndarray, "quantity #seq"]
    of_each_count: bool

    @classmethod
    def of(cls, samples: list[Sample], of_each_count: bool) -> "Limits":
        values = np.hstack([quantities(x, of_each_count) for x in samples])
        return cls(values.min(1, keepdims=True), values.max(1, keepdims=True), of_each_count)

    @classmethod
    def of_each(cls, sample: Sample) -> "Limits":
        values, starts = quantities(sample, False), sample.batch.starts
        low, high = (x.reduceat(values, starts, 1) for x in (np.minimum, np.maximum))
        return cls(low, high, False)

    def left(
        self, sample: Sample, rows: Int[np.ndarray, "seq"] | None = None
    ) -> Bool[np.ndarray, "cell"]:
        """Mark the cells outside the limits. `rows` say whose limits each sequence has."""
        values, low, high = quantities(sample, self.of_each_count), self.low, self.high
        if rows is not None and low.shape[1] > 1:
            low, high = (x[:, rows[sample.batch.sequence]] for x in (low, high))
        return np.asarray(((values < low) | (values > high)).any(0))


def _made_long(half: Half, limits: Limits) -> tuple[Sample, Bool[np.ndarray, "seq"]]:
    """Return the first short inputs, pumped within these limits, and which became long."""
    lengths = half.long.sample.batch.lengths
    wanted = half.split.rng("lengths").choice(lengths, min(len(half.short.exact()), len(lengths)))
    sample = _pumped(half, limits, wanted)
    return sample, sample.batch.lengths >= np.maximum(_NEARLY * wanted, half.reach + 1)


def _pumped(half: Half, limits: Limits, wanted: Int[np.ndarray, "seq"]) -> Sample:
    short, rng, every = half.short.sample, half.split.rng("pumping"), np.arange(len(wanted))
    pump, unanswered = Pump.of(short).take(every), _unanswered(short)
    for _ in range(2 * pump.rounds(wanted)):
        drawn = pump.stretches(rng, rng.random(len(every)) < _BORROWED)
        drawn = drawn.where(pump.batch.lengths + drawn.sizes <= wanted)
        if not len(rows := np.flatnonzero(drawn.sizes)):
            continue
        tried = short.of(pump.inserted(drawn).batch.take(rows))
        has_left = np.logical_or.reduceat(limits.left(tried, rows), tried.batch.starts)
        # Where the program has no answer, the input is likely not of the task.
        is_kept = ~has_left & (_unanswered(tried) <= unanswered[rows])
        pump = pump.inserted(drawn.where(np.isin(every, rows[is_kept])))
    return short.of(pump.batch)


def _unanswered(sample: Sample) -> Int[np.ndarray, "seq"]:
    return np.add.reduceat(sample.is_scored & (sample.answers == UNDEFINED), sample.batch.starts)


@dataclass(frozen=True, eq=False)
class MoreKeys(Suspect):
    """Short inputs are made long, and no count that the program compares leaves their own range.

    The control repeats stretches in the same way, but only up to the training length.
    Where distances do harm too, an input counts as wrong only if it also is under `nearer`.
    With an `encoder`, the heads are also shown to hold the step divided by the position.
    """

    nearer: Adjusted | None
    encoder: Encoder | None

    def measure(self, half: Half) -> Evidence:
        limits = Limits.of_each(half.short.sample)
        sample, is_long = _made_long(half, limits)
        control = _pumped(half, limits, np.full(len(is_long), half.reach))
        rows = np.intersect1d(np.flatnonzero(is_long), sample.answering)
        if not len(rows := np.intersect1d(rows, control.answering)):
            return _NOTHING
        pumped, before = sample.take(rows), exact(half.model, control.take(rows))
        after = exact(half.model, pumped)
        if self.nearer:
            after = after | exact(self.nearer.model(half), pumped)
        figures, checks = {"control": before.mean(), "lengthened": after.mean()}, []
        opening = "More keys compete for attention than did in training."
        if self.encoder:
            fit = self.encoder.transfer(half.long.sample, "per-position")
            figures["fit"], checks = fit.value, [(fit, STILL_HELD)]
            opening = (
                f"The heads hold {self.step} divided by the number of tokens (R² {fit.value:.2f} "
                "at length), so its distance from a threshold shrinks."
            )
        also = ", even when they are run at short distances" if self.nearer else ""
        text = (
            f"{opening} Short inputs that are made long, with every compared count kept in the "
            f"range that it had, get {after.mean():.2f} of whole sequences right{also}; made only "
            f"as long as in training, {before.mean():.2f} ({len(rows)} inputs)."
        )
        return Evidence(half.as_loss(difference(before, after)), figures, text, checks)


@dataclass(frozen=True, eq=False)
class LargerCounts(Suspect):
    """The same short inputs are made as long in two ways: within the `trained` ranges of the
    counts, and within those that they have on the long inputs."""

    trained: Limits
    at_length: Limits

    def measure(self, half: Half) -> Evidence:
        (small, is_long), (large, is_too) = (
            _made_long(half, x) for x in (self.trained, self.at_length)
        )
        rows = np.flatnonzero(is_long & is_too)
        if not len(rows := np.intersect1d(rows, np.intersect1d(small.answering, large.answering))):
            return _NOTHING
        control, grown = (exact(half.model, x.take(rows)) for x in (small, large))
        text = (
            "The counts grow larger than they were in training. Short inputs that are made long "
            f"get {grown.mean():.2f} of whole sequences right if their counts may grow, and "
            f"{control.mean():.2f} if those keep to their training range ({len(rows)} inputs)."
        )
        checks = [(half.won_back(first_errors_outside(half, self.trained)), ACCOUNTS_FOR)]
        figures = {"large_counts": grown.mean(), "small_counts": control.mean()}
        return Evidence(half.as_loss(difference(control, grown)), figures, text, checks)


def first_errors_outside(half: Half, limits: Limits) -> Bool[np.ndarray, "answering"]:
    """Mark the long inputs whose first error comes while a count is outside these limits."""
    sample, wrong = half.long.sample, np.flatnonzero(~half.long.right())
    sequences, first = np.unique(sample.sequence[wrong], return_index=True)
    is_outside = limits.left(sample)[sample.answered[wrong[first]]]
    return np.isin(sample.answering, sequences[is_outside])


@dataclass(frozen=True, eq=False)
class Clipped(Suspect):
    """On long inputs, model and program both get counts that are cut to the range of training.

    The control writes the counts' true values in the same way.
    """

    limits: dict[str, tuple[int, int]]
    repairs: Repairs

    def measure(self, half: Half) -> Evidence:
        long, sample = half.long, half.long.sample
        trace = sample.trace.override({x: sample.trace[x].clip(*y) for x, y in self.limits.items()})
        (given,) = long.scorer.outcomes([half.repairer.patch(long.scorer, self.repairs, trace)])
        wanted = sample.readout.answers_at(trace, sample.answered)
        clipped, control = sample.throughout(given.answers == wanted), long.exact(self.repairs)
        low, high = next(iter(self.limits.values()))
        figures: dict[str, float] = {"low": low, "high": high}
        figures |= {"large_counts": control.mean(), "small_counts": clipped.mean()}
        text = (
            f"{self.step} leaves the range that the model has seen, {low} to {high}. With it cut "
            f"to that range in model and program, {clipped.mean():.2f} of whole sequences agree; "
            f"with its true value set in the same way, {control.mean():.2f} "
            f"({len(clipped)} inputs)."
        )
        # A cut may also change the program's answers into the model's errors, which mends none.
        were_wrong = ~long.right(self.repairs)
        mended = share((given.answers == sample.wanted) & were_wrong, sample.sequence, were_wrong)
        checks = [(half.won_back(difference(clipped, control)), ACCOUNTS_FOR)]
        checks.append((mended, ACCOUNTS_FOR))
        return Evidence(half.won_back(difference(clipped, long.exact())), figures, text, checks)
