"""Interchange intervention accuracy, and intervals for shares of dependent positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Int, Shaped
from pydantic import BaseModel

from circuitmatch.causal.counterfactuals import Cases, Counterfactuals
from circuitmatch.crasp.readout import UNDEFINED, Answers

Mask = Bool[np.ndarray, "n"]
Numbers = Int[np.ndarray, "n"]
Weights = Shaped[np.ndarray, "n"]
Interval = tuple[float, float]

PASSES = 0.9
"""The IIA at which a hypothesis passes."""
MIN_CASES = 20
"""A share is only judged on this many positions ..."""
MIN_SEQUENCES = 5
"""... from this many different sequences."""

_RESAMPLES = 1_000
_Z = 1.96


@dataclass(frozen=True)
class Outcome:
    """What is kept of a patched pass. Logits are too large to keep for every site."""

    answers: Answers
    recovered: float
    """How far the logits moved towards the program's new output; see `Score`."""
    effect: float
    """The share of the model's outputs that changed."""

    @classmethod
    def joined(cls, parts: Sequence["Outcome"]) -> "Outcome":
        sizes = [len(x.answers) for x in parts]
        means = np.average([(x.recovered, x.effect) for x in parts], 0, sizes)
        return cls(np.concatenate([x.answers for x in parts]), *means.tolist())


class Score(BaseModel):
    """Interchange intervention accuracy (IIA), with what is needed to read it."""

    score: float
    """The smaller of `changed` and `unchanged`."""
    interval: Interval
    changed: float
    """At positions where the intervention changed the program's output."""
    unchanged: float | None
    """Where it did not: the lower of the cells that were set and those that were left alone."""
    distinct: float | None
    """Where the program's new output is not the source's. A site with only the answer fails."""
    same_token: float | None
    """The score where base and source have the same current token."""
    chance: float
    """The score against the program's output for an unrelated source."""
    specific: float | None = None
    """Agreement where that output differs from the one for the real source."""
    recovered: float
    """How far the logits moved: 0 not at all, 1 as sure of the new output as of the old."""
    pairs: int
    n_changed: int
    n_unchanged: int
    n_distinct: int
    n_undefined: int
    """Left out: the program's new output is no token, or several."""
    n_out_of_range: int
    """Left out: a count, or the output, took a value that it never takes on real inputs."""

    @property
    def strict(self) -> float:
        """The score, or `distinct` if that is lower."""
        return self.score if self.distinct is None else min(self.score, self.distinct)


def iia(data: Counterfactuals, answers: Answers, among: Cases | bool = True) -> float:
    """The lowest agreement with the program in any stratum, so that no constant answer scores.

    It is 0 if no intervention changes the program's output.
    """
    strata, right = _strata(data, among), answers == data.answers
    return float(min(np.average(right, weights=x) for x in strata)) if strata[0].any() else 0.0


def iia_interval(data: Counterfactuals, answers: Answers, seed: int) -> Interval:
    return interval(answers == data.answers, _strata(data), data.unit, data.sequence, seed)


def is_testable(data: Counterfactuals) -> bool:
    return enough(data.changed, data.unit)


def score(data: Counterfactuals, outcome: Outcome, seed: int) -> Score:
    """The interventions must change the program's output somewhere."""
    right, strata = outcome.answers == data.answers, _strata(data)
    unrelated, first = data.unrelated(np.random.default_rng(seed)), data.interchanges[0]
    cells, theirs = data.base.answered, data.source_answers
    distinct = data.valid & (theirs != UNDEFINED) & (theirs != data.answers)
    alike = first.source.batch.symbols[first.cells[cells]] == data.base.batch.symbols[cells]
    alike &= first.cells[cells] >= 0

    def share(cases: Cases) -> float | None:
        return float(right[cases].mean()) if enough(cases, data.unit) else None

    return Score(
        score=iia(data, outcome.answers),
        interval=iia_interval(data, outcome.answers, seed),
        changed=np.average(right, weights=strata[0]),
        unchanged=min((np.average(right, weights=x) for x in strata[1:]), default=None),
        distinct=share(distinct),
        same_token=share(data.changed & alike) and iia(data, outcome.answers, alike),
        chance=iia(unrelated, outcome.answers),
        specific=share(data.valid & (unrelated.answers != data.answers)),
        recovered=outcome.recovered,
        pairs=len(np.unique(data.sequence[data.valid])),
        n_changed=data.changed.sum(),
        n_unchanged=data.unchanged.sum(),
        n_distinct=distinct.sum(),
        n_undefined=np.sum(data.answers == UNDEFINED),
        n_out_of_range=np.sum(~data.valid & (data.answers != UNDEFINED)),
    )


def _strata(data: Counterfactuals, among: Cases | bool = True) -> list[Weights]:
    changed, *rest = (x & among for x in data.strata)
    return [changed * data.balance, *(x for x in rest if enough(x, data.unit))]


def enough(cases: Mask, sequence: Numbers) -> bool:
    return bool(
        cases.sum() >= MIN_CASES and np.count_nonzero(np.bincount(sequence[cases])) >= MIN_SEQUENCES
    )


def wilson(right: int, total: int) -> Interval:
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * np.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return max(float(centre - half), 0.0), 1.0 if right == total else float(centre + half)


@lru_cache(maxsize=4)
def _draws(size: int, strata: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.exponential(size=(_RESAMPLES, size)), rng.gamma(0.5, size=(strata, 2, _RESAMPLES))


def interval(
    right: Mask, strata: Sequence[Weights], sequence: Numbers, trial: Numbers, seed: int
) -> Interval:
    """A 95% interval for the smallest share of `right` among the strata, none of them empty.

    It is a Bayesian bootstrap over sequences. Resampling a sample with no errors would claim
    certainty, so half a wrong trial and half a right one are added, as in Jeffreys' interval.
    """
    size = int(sequence.max()) + 1
    weights, halves = _draws(size, len(strata), seed)
    shares = []
    for cases, half in zip(strata, halves, strict=True):
        prior = half * cases.sum() / np.count_nonzero(np.bincount(trial, cases))
        hits, total = (weights @ np.bincount(sequence, x, size) for x in (cases * right, cases))
        shares.append((hits + prior[0]) / (total + prior.sum(0)))
    low, high = np.quantile(np.min(shares, axis=0), [0.025, 0.975])
    point = min(np.average(right, weights=cases) for cases in strata)
    return float(min(low, point)), float(max(high, point))


def beats(wins: int, losses: int, cases: int) -> bool:
    """Whether one prediction is clearly followed more than another where the two differ.

    A model that follows neither on nearly all the cases has settled nothing.
    """
    return 4 * wins >= cases > 0 and wilson(wins, wins + losses)[0] > 0.5
