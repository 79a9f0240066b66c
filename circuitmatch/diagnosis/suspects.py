"""The ways in which a step can fail at length. Each can be measured on either split."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from jaxtyping import Float

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.blame import Accusation
from circuitmatch.diagnosis.repair import Repair, Repairs
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.criteria import ACCOUNTS_FOR, LIKELIER, STILL_HELD, UNLIKE
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.estimate import Estimate, Mark, ratio, share
from circuitmatch.records.diagnosis import CauseKind
from circuitmatch.sites import Sites

_SHARPER = 4

Table = Float[np.ndarray, "place d"]


@dataclass(frozen=True)
class Evidence:
    figures: dict[str, float]
    text: str
    checks: list[tuple[Estimate, Mark]]

    @property
    def is_suggestive(self) -> bool:
        """Whether every figure is past its level. On the selection split, that names a cause."""
        return all(estimate.value > mark.level for estimate, mark in self.checks)

    @property
    def is_clear(self) -> bool:
        """Whether every interval is above its floor. On the test split, that confirms a cause."""
        return all(estimate.low > mark.floor for estimate, mark in self.checks)


@dataclass(frozen=True, eq=False)
class Suspect(ABC):
    accusation: Accusation
    step: str | None
    sites: Sites

    @property
    @abstractmethod
    def kind(self) -> CauseKind: ...

    @abstractmethod
    def measure(self, half: Half) -> Evidence: ...


@dataclass(frozen=True, eq=False)
class StrayAttention(Suspect):
    """The attention of its one site leaves the step's pattern, and ideal attention mends that."""

    repair: Repair
    heads: Sites
    """All of the repair's heads that have a prescribed pattern."""
    kind = "attention"

    def measure(self, half: Half) -> Evidence:
        long, blamed = half.ranges[self.accusation.lengths], self.accusation.blamed
        ideal = Repair(self.repair.variable, "attention", self.heads)
        repaired = long.exact(tuple(ideal if x == self.repair else x for x in blamed))
        without = long.exact(tuple(x for x in blamed if x != self.repair)).astype(float)
        gain = share(repaired - without, whole=long.exact(blamed) - without)
        before, after = self.astray(half.short), self.astray(long)
        sharpened = self._sharpened(long)
        figures = {
            "astray_in_training": before.value,
            "astray": after.value,
            "before": long.exact().mean(),
            "repaired": repaired.mean(),
            "sharpened": sharpened,
        }
        text = (
            f"The attention of {self.sites[0]} spreads as the input grows: {after.value:.1%} of it "
            f"is off the pattern of {self.step}, against {before.value:.1%} at the training "
            f"lengths. Merely sharpening it gives {sharpened:.2f}."
        )
        checks = [(gain, ACCOUNTS_FOR), (after, Mark(before.value, before.high))]
        return Evidence(figures, text, checks)

    def astray(self, trials: Trials) -> Estimate:
        """Return the share of the site's attention that is off the step's pattern."""
        (head,) = self.sites
        pairs, ideal = trials.repairer.prescribed(self.repair.variable)[head].ideal(trials.sample)
        own = pairs.attention(trials.scorer, self.sites)[head]
        own, ideal = (np.where(pairs.is_sink, 0, x) for x in (own, ideal))
        larger = own if own.sum() > ideal.sum() else ideal
        sequence = trials.sample.batch.sequence[pairs.query]
        return ratio(np.minimum(own, ideal), sequence, larger).complement()

    def _sharpened(self, trials: Trials) -> float:
        """Return the accuracy with the heads' own attention made sharper."""
        scorer, edits = trials.scorer, {}
        for head in self.heads:
            pairs, _ = trials.repairer.prescribed(self.repair.variable)[head].ideal(trials.sample)
            sharp = pairs.normalised(pairs.attention(scorer, (head,))[head] ** _SHARPER)
            edits[head] = scorer.edit(pairs.cells, pairs.mixed(sharp, scorer.passes.values(head)))
        return float(trials.exact_under(edits).mean())


@dataclass(frozen=True, eq=False)
class UntrainedPositions(Suspect):
    """The position embeddings past the training lengths are as they were drawn, and do harm."""

    seen: Table
    late: Table
    kind = "untrained positions"

    def measure(self, half: Half) -> Evidence:
        short, long, reach = half.short, half.ranges[self.accusation.lengths], len(self.seen)
        norms = [float(np.median(np.linalg.norm(x, axis=1))) for x in (self.seen, self.late)]
        start = int(np.median(short.sample.batch.place[short.sample.answered]))
        harmed, control = (self._accuracy(short, start, x) for x in (self.late, self.seen[::-1]))
        repaired = self._accuracy(long, reach, self.seen[reach // 2 :].mean(0, keepdims=True))
        # Trained embeddings can look like noise too. They must then be seen to do less harm.
        is_unlike = max(norms) > UNLIKE * min(norms) or not is_noise(self.seen)
        usual = 1 - (half.trained if is_unlike else control).value
        figures = {
            "first": reach,
            "norm_in_training": norms[0],
            "norm": norms[1],
            "in_training": half.trained.value,
            "harmed": harmed.value,
            "control": control.value,
            "before": long.exact().mean(),
            "repaired": repaired.value,
        }
        text = (
            f"The position embeddings from id {reach} on look untrained: they are like random "
            f"noise, with norm {norms[1]:.2g} against {norms[0]:.2g} before. Put into short "
            f"inputs, they take whole sequences from {half.trained.value:.2f} to "
            f"{harmed.value:.2f} (earlier ones, reversed: {control.value:.2f}). With a trained "
            f"mean in their place, long inputs go from {figures['before']:.2f} to "
            f"{repaired.value:.2f}."
        )
        # Harm of any size counts, so it must be beyond its interval on the selection split too.
        errors = harmed.complement()
        return Evidence(figures, text, [(errors, Mark(usual + errors.value - errors.low, usual))])

    def _accuracy(self, trials: Trials, start: int, rows: Table) -> Estimate:
        """Return the accuracy with these embeddings, over and over, from a place on."""
        place = trials.sample.batch.place
        cells = np.flatnonzero(place >= start)
        edit = trials.scorer.edit(cells, rows[(place[cells] - start) % len(rows)])
        return share(trials.exact_under({self.sites[0]: edit}))


@dataclass(frozen=True, eq=False)
class CountOutOfRange(Suspect):
    """The model follows the program again when both have counts cut to the range of training.

    The control writes the counts' true values in the same way.
    """

    limits: dict[str, tuple[int, int]]
    repairs: Repairs
    kind = "count out of range"

    def measure(self, half: Half) -> Evidence:
        lengths = self.accusation.lengths
        long, sample = half.ranges[lengths], half.ranges[lengths].sample
        trace = sample.trace.override({x: sample.trace[x].clip(*y) for x, y in self.limits.items()})
        (given,) = long.scorer.outcomes([half.repairer.patch(long.scorer, self.repairs, trace)])
        wanted = sample.readout.answers_at(trace, sample.answered)
        clipped, control = sample.throughout(given.answers == wanted), long.exact(self.repairs)
        low, high = next(iter(self.limits.values()))
        figures = {"low": low, "high": high, "clipped": clipped.mean(), "control": control.mean()}
        text = (
            f"{self.step} leaves the range that the model has seen, {low} to {high}. With it cut "
            f"to that range in model and program, {clipped.mean():.2f} of whole sequences agree; "
            f"with its true value set in the same way, {control.mean():.2f}."
        )
        gains = half.won_back(lengths, clipped), half.won_back(lengths, clipped, control)
        return Evidence(figures, text, [(x, ACCOUNTS_FOR) for x in gains])


@dataclass(frozen=True, eq=False)
class DilutedCount(Suspect):
    """Divided by the position, a count comes nearer to a threshold than it ever did in training,
    and the errors lie where it does."""

    encoder: Encoder
    averaged: list[str]
    """All the counts that the heads hold divided by the position."""
    kind = "diluted count"

    def measure(self, half: Half) -> Evidence:
        tests = comparisons_of(half.short.sample, self.averaged)
        limits = _margins(half.repairer.short, tests).min(1, keepdims=True, initial=np.inf)
        every = list(half.ranges.values())
        wrong = np.concatenate([~x.right() for x in every])
        outside = np.concatenate([(_margins(x.sample, tests) < limits).any(0) for x in every])
        sequence = np.concatenate([x.sample.sequence * len(every) + k for k, x in enumerate(every)])
        near = share(wrong & outside, sequence, outside)
        far, positions = share(wrong & ~outside, sequence, ~outside), int(np.sum(~outside))
        if outside.all():
            far, positions = half.short.scorer.agreement.complement(), len(half.short.right())
        fit = self.encoder.transfer(half.ranges[self.accusation.lengths].sample, "per-position")
        figures = {"errors_outside": near.value, "errors_inside": far.value, "fit": fit.value}
        figures |= {"outside": int(outside.sum()), "inside": positions}
        text = (
            f"The heads hold {self.step} divided by the position (R² {fit.value:.2f} at length), "
            "so its distance from a threshold shrinks. Where that is less than ever in training, "
            f"the model is wrong at {near.value:.1%} of {outside.sum():,} positions; elsewhere, at "
            f"{far.value:.1%} of {positions:,}."
        )
        checks = [
            (share(wrong & outside, sequence, wrong), ACCOUNTS_FOR),
            (near, Mark(LIKELIER * far.value, far.value)),
            (fit, STILL_HELD),
        ]
        return Evidence(figures, text, checks)


def comparisons_of(sample: Sample, counts: list[str]) -> list[tuple[str | None, s.Compare]]:
    """Return each plain comparison of any of these counts, with its step if it is in one."""
    program = sample.program
    return [
        (name, x)
        for name, expr in zip_longest(program.ancestors, program.expressions)
        for x in expr.walk()
        if isinstance(x, s.Compare) and not x.steps.isdisjoint(counts) and not x.free
    ]


def is_noise(rows: Table) -> bool:
    """Return whether no direction stands out more than among independent Gaussian entries."""
    edge = (np.sqrt(rows.shape[0]) + np.sqrt(rows.shape[1])) * np.sqrt(np.square(rows).mean())
    return bool(np.linalg.norm(rows, 2) <= UNLIKE * edge)


def _margins(
    sample: Sample, tests: list[tuple[str | None, s.Compare]]
) -> Float[np.ndarray, "test answered"]:
    """Return how far each comparison is from changing, as a share of the position, where its step
    is needed."""
    cells = sample.answered
    points, gaps = Points.at(cells), np.zeros((len(tests), len(cells)))
    for k, (name, test) in enumerate(tests):
        lead = sample.trace.value(test.left, points) - sample.trace.value(test.right, points)
        is_equality, is_above = test.op in ("==", "!="), test.op in (">", "<=")
        gaps[k] = abs(abs(lead) - 0.5) if is_equality else abs(lead + 0.5 - is_above)
        gaps[k, ~sample.needs([name])[cells] if name else []] = np.inf
    return gaps / (sample.batch.place[cells] + 1)
