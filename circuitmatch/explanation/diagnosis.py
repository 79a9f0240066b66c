"""How far a model generalizes and, if it fails, the earliest steps whose repair is enough."""

from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from circuitmatch.alignment.validate.behaviour import mismatches
from circuitmatch.causal import Variable
from circuitmatch.causal.metric import MIN_SEQUENCES, PASSES
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.longer import Longer, Range
from circuitmatch.explanation.repair import Repair, Repairer
from circuitmatch.explanation.scoring import Flags, Scorer, accuracy, whole
from circuitmatch.report.accounts import Accuracy, Blame, Diagnosis, RepairRecord
from circuitmatch.report.records import Mismatch
from circuitmatch.sites import names, site_set

GENERALIZES = 0.75
"""A model generalizes to a range in which this share of whole sequences is right."""
ENOUGH = 0.75
"""A repair is enough if it wins back this share of the sequences that length has cost."""
_CLOSE = 0.02

Repairs = tuple[Repair, ...]


class Trials:
    """Repairs on one sample. Each is run once."""

    def __init__(self, repairer: Repairer, sample: Sample) -> None:
        self.repairer, self.sample = repairer, sample
        self._right: dict[Repairs, Flags] = {}

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.repairer.model, self.sample)

    def right(self, repairs: Repairs = (), scramble: np.random.Generator | None = None) -> Flags:
        if scramble or repairs not in self._right:
            patch = self.repairer.patch(self.scorer.runner, self.sample, repairs, None, scramble)
            if scramble:
                return self.scorer.right(patch)
            self._right[repairs] = self.scorer.right(patch)
        return self._right[repairs]

    def exact(self, repairs: Repairs = (), scramble: np.random.Generator | None = None) -> float:
        return float(whole(self.sample, self.right(repairs, scramble)).mean())


class Diagnoser:
    """`short` is a part of the test split."""

    def __init__(
        self, repairer: Repairer, short: Sample, longer: Longer, rng: np.random.Generator
    ) -> None:
        self.repairer, self.longer, self._rng = repairer, longer, rng
        self._trials: dict[Sample, Trials] = {}
        self.short = self.trials(short)
        self._samples = {longer.trained: short} | {x.lengths: x.whole for x in longer.ranges}
        self.blamed: Repairs = ()
        self.examined: Range | None = None
        """The range that the blame is for."""

    def trials(self, sample: Sample) -> Trials:
        return self._trials.setdefault(sample, Trials(self.repairer, sample))

    def diagnose(self, agrees: bool) -> Diagnosis:
        """`agrees`: whether the model gives the program's answers at the training lengths."""
        longer, by_length = self.longer, self._by_length(())
        beyond = by_length[1:]
        failing = [x for x, y in zip(longer.ranges, beyond, strict=True) if self._fails(y)]
        holding = [*takewhile(lambda x: x.exact_match >= PASSES, beyond)]
        holds = all(x.exact_match >= GENERALIZES and x.sequences >= MIN_SEQUENCES for x in beyond)
        found = Diagnosis(
            outcome="generalizes" if holds else "fails" if failing else "unsure",
            exact_match=beyond[-1].exact_match,
            by_length=by_length,
            holds_to=holding[-1].lengths[1] if holding else None,
            source=longer.source,
            unit=longer.unit,
        )
        if not agrees:
            found.outcome, found.holds_to = "disagrees", None
        if found.outcome == "generalizes":
            found.longest = self._longest()
        if found.outcome != "fails":
            return found
        # Further faults may set in later, so that only the first failing range can be mended.
        for span in dict.fromkeys([failing[-1], failing[0]]):
            best, self.blamed = self._blame(self.trials(span.selection))
            if not self._is_enough(self.trials(span.test), self.blamed):
                self.blamed = ()
            if self.blamed or not self.examined:
                self.examined, found.repairs = span, [self._record(span, (x,)) for x in best]
            if self.blamed:
                found.blamed = self._blames(span)
                break
        assert self.examined
        found.split = "none" if self.examined.test is self.examined.selection else "sequences"
        return found

    def mismatches(self, sample: Sample) -> list[Mismatch]:
        wrong = np.unique(sample.batch.sequence[sample.answered[~self.trials(sample).right()]])
        return (
            mismatches(self.repairer.model, sample.of(sample.batch.take(wrong)))
            if len(wrong)
            else []
        )

    def won_back(self, trials: Trials, exact: float) -> float:
        """The share of the sequences that length has cost."""
        before = trials.exact()
        return (exact - before) / max(self.short.exact() - before, 1e-9)

    def _longest(self) -> Accuracy | None:
        """A mean over a range can hide a fall at its end."""
        sample = self.longer.ranges[-1].whole
        lengths = sample.batch.lengths
        rows = np.flatnonzero(lengths >= np.quantile(lengths, 0.8))
        right = self.trials(sample).right()[np.isin(sample.batch.sequence[sample.answered], rows)]
        span = int(lengths[rows].min()), int(lengths.max())
        found = accuracy(sample.of(sample.batch.take(rows)), right, span)
        return found if found.interval[1] < GENERALIZES else None

    def _fails(self, found: Accuracy) -> bool:
        """Clearly worse than the mark, and than at the training lengths."""
        trained = accuracy(self.short.sample, self.short.right(), self.longer.trained)
        return found.interval[1] < min(GENERALIZES, trained.interval[0])

    def _is_enough(self, trials: Trials, repairs: Repairs) -> bool:
        return self.won_back(trials, trials.exact(repairs)) >= ENOUGH

    def _best(self, trials: Trials, variable: Variable, given: Repairs = ()) -> Repair:
        """The mildest repair that is enough and about as good as any, or else the one with most
        positions right of those that do no harm at the training lengths."""
        options = self.repairer.options(variable)
        if (first := trials.exact((*given, options[0]))) >= 1 - _CLOSE:
            return options[0]
        exact = {x: trials.exact((*given, x)) for x in options[1:]} | {options[0]: first}
        best = next(x for x in options if exact[x] >= max(exact.values()) - _CLOSE)
        if self._is_enough(trials, (*given, best)):
            return best
        options.sort(key=lambda x: -trials.right((*given, x)).mean())
        trained = self.trials(self.repairer.short)
        return next((x for x in options if trained.exact((x,)) >= PASSES * trained.exact()), best)

    def _blame(self, trials: Trials) -> tuple[list[Repair], Repairs]:
        """Each variable's best repair; and the earliest that are enough, alone or else together.

        Repairing a later step hands the model what an earlier one should have given it, so steps
        are repaired one after another until that is enough, and those not needed are then dropped.
        """
        variables = [x for x in self.repairer.variables if self.repairer.options(x)]
        best = [self._best(trials, x) for x in variables]
        chosen: Repairs = ()
        for k, alone in enumerate(best):
            if self._is_enough(trials, (alone,)):
                return best, self._fewest(trials, (alone,))
            more = (*chosen, self._best(trials, alone.variable, chosen))
            # Steps that share their sites may be of use only if all are written.
            writable = filter(self.repairer.can_write, variables[: k + 1])
            for repairs in (more, tuple(map(self.repairer.writing, writable))):
                if self._is_enough(trials, repairs):
                    return best, self._fewest(trials, repairs)
            if trials.right(more).mean() >= trials.right(chosen).mean():
                chosen = more
        return best, ()

    def _fewest(self, trials: Trials, repairs: Repairs) -> Repairs:
        """Without the steps that are not needed, and then without such sites."""
        for repair in reversed(repairs):
            fewer = tuple(x for x in repairs if x != repair)
            repairs = fewer if self._is_enough(trials, fewer) else repairs
        for k, site in [(k, x) for k, own in enumerate(repairs) for x in reversed(own.sites)]:
            own, rest = repairs[k], tuple(x for x in repairs[k].sites if x != site)
            location = own.variable.location
            if not rest or (
                own.kind != "attention" and location.subspace and site in location.parts
            ):
                continue
            fewer = (*repairs[:k], replace(own, sites=rest), *repairs[k + 1 :])
            if not self.repairer.model.is_large and trials.exact(fewer) >= trials.exact(repairs):
                repairs = fewer
        return repairs

    def _by_length(self, repairs: Repairs) -> list[Accuracy]:
        return [accuracy(x, self.trials(x).right(repairs), k) for k, x in self._samples.items()]

    def _record(self, span: Range, repairs: Repairs) -> RepairRecord:
        trials = self.trials(span.test)
        return RepairRecord(
            **dict(accuracy(span.test, trials.right(repairs), span.lengths)),
            steps=[x for y in repairs for x in y.variable.steps],
            sites=names(site_set(x for y in repairs for x in y.sites)),
            kinds=[x.kind for x in repairs],
            before=trials.exact(),
            control=trials.exact(repairs, self._rng),
            in_training=self.short.exact(repairs),
        )

    def _blames(self, span: Range) -> list[Blame]:
        record, by_length = self._record(span, self.blamed), self._by_length(self.blamed)
        steps = list(map(self.repairer.step, self.blamed))
        return [
            Blame(
                step=name,
                sites=names(repair.sites),
                repaired=record.exact_match,
                tested_with=[x for x in repair.variable.steps if x != name],
                together_with=[x for x in steps if x != name],
                repair=record,
                by_length=by_length,
            )
            for repair, name in zip(self.blamed, steps, strict=True)
        ]
