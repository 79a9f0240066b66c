"""A blamed head whose attention leaves the pattern that its step prescribes."""

from dataclasses import dataclass

import numpy as np

from circuitmatch.diagnosis.blame import Stage
from circuitmatch.diagnosis.repair import Repair, Repairs
from circuitmatch.diagnosis.suspects import Evidence, Suspect
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.estimate import Estimate, Mark, ratio
from circuitmatch.sites import Sites

_SHARPER = 4


@dataclass(frozen=True, eq=False)
class StrayAttention(Suspect):
    """The attention of its one site leaves the step's pattern, and ideal attention mends that."""

    stage: Stage
    heads: Sites
    """All of the repair's heads that have a prescribed pattern."""

    @property
    def repairs(self) -> Repairs:
        return (*self.stage.earlier, Repair(self.stage.repair.variable, "attention", self.heads))

    def measure(self, half: Half) -> Evidence:
        long, earlier, repairs = half.long, self.stage.earlier, self.repairs
        before, after = self.astray(half.short), self.astray(long)
        sharpened = self._sharpened(long)
        figures = {
            "astray_in_training": before.value,
            "astray": after.value,
            "before": long.exact().mean(),
            "repaired": long.exact(repairs).mean(),
            "sharpened": sharpened,
        }
        text = (
            f"The attention of {self.sites[0]} spreads as the input grows: {after.value:.1%} of it "
            f"is off the pattern of {self.step}, against {before.value:.1%} at the training "
            f"lengths. Merely sharpening it gives {sharpened:.2f}."
        )
        checks = [(after, Mark(before.high, before.high))]
        return Evidence(half.gain(repairs, earlier), figures, text, checks)

    def astray(self, trials: Trials) -> Estimate:
        """Return the share of the site's attention that is off the step's pattern."""
        (head,) = self.sites
        prescribed = trials.repairer.prescribed(self.stage.repair.variable)
        pairs, ideal = prescribed[head].ideal(trials.sample)
        own = pairs.attention(trials.scorer, self.sites)[head]
        own, ideal = (np.where(pairs.is_sink, 0, x) for x in (own, ideal))
        larger = own if own.sum() > ideal.sum() else ideal
        sequence = trials.sample.batch.sequence[pairs.query]
        return ratio(np.minimum(own, ideal), sequence, larger).complement()

    def _sharpened(self, trials: Trials) -> float:
        """Return the accuracy with the heads' own attention made sharper."""
        scorer, edits = trials.scorer, {}
        for head in self.heads:
            prescribed = trials.repairer.prescribed(self.stage.repair.variable)
            pairs, _ = prescribed[head].ideal(trials.sample)
            sharp = pairs.normalised(pairs.attention(scorer, (head,))[head] ** _SHARPER)
            edits[head] = scorer.edit(pairs.cells, pairs.mixed(sharp, scorer.passes.values(head)))
        return float(trials.exact_under(edits).mean())
