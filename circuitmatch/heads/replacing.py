"""Replacing heads on some inputs of one split, and seeing which answers stay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.experiment.edits import edited
from circuitmatch.experiment.estimate import Estimate, ratio, share
from circuitmatch.experiment.linear import Outputs
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import HEADS, Allowance
from circuitmatch.experiment.split import Split
from circuitmatch.heads.pairs import Pairs, Roles, Weights, duties, separator
from circuitmatch.models.edits import Patch
from circuitmatch.sites import Site, Sites

_FEWEST_EDITED = 4


@dataclass(frozen=True)
class Replaced:
    """What a patch did."""

    kept: Bool[np.ndarray, "real"]
    """Whether each real input keeps all its answers."""
    moved: Float[np.ndarray, "seq"]
    """The squared change in the log-odds, for each real and each edited input."""

    @property
    def kept_share(self) -> Estimate:
        return share(self.kept)

    def restored(self, control: "Replaced") -> Estimate:
        """Return the share of the control's effect on the log-odds that this patch undoes."""
        return ratio(self.moved, np.arange(len(self.moved)), control.moved).complement()


class Replacer:
    """Its sample has some inputs of a split, followed by edited copies of them.

    If the model gives the program's answers (`agrees`), a patch that mends one of its slips still
    keeps the answer.
    """

    def __init__(self, split: Split, agrees: bool, allowance: Allowance | None = None) -> None:
        self.split, self.model, self._agrees = split, split.model, agrees
        allowance = allowance or HEADS.scaled(min(split.settings.effort(self.model), 1))
        real = allowance.of(self.model, split.sample)
        changed = edited(real, allowance.most, split.rng("edits of heads"), is_mild=True)
        batch, self.size = real.batch, len(real.batch)
        if len(changed.answered):
            half = replace(allowance, work=allowance.work / 2, least=_FEWEST_EDITED)
            order = split.rng("order of edits").permutation(changed.answering)
            batch += half.of(self.model, changed.take(order)).batch
        self.sample: Sample = real.of(batch)
        self.scorer = Scorer(self.model, self.sample)
        self.scorer.record()
        self._values: dict[Site, Float[Tensor, "cell d"]] = {}
        self._pairs, self._attention = (
            Pairs.of(self.sample, self.sample.live),
            dict[Site, Weights](),
        )

    def queries(self, head: Site, own: Roles) -> Pairs:
        """Return the pairs of those of the head's cells that have these roles."""
        cells = self.scorer.reaching(head)
        return Pairs.of(self.sample, cells[np.isin(duties(self.sample)[cells], own)])

    def watch(self, heads: Sites) -> None:
        """Read the attention of these heads, in one pass."""
        self._attention = self._pairs.attention(self.scorer, heads)

    def attention(self, head: Site, pairs: Pairs) -> Weights:
        """Return the attention of a head that is watched."""
        return self._attention[head][self.sample.batch.mask(pairs.cells)[self._pairs.query]]

    def values(self, head: Site) -> Float[Tensor, "cell d"]:
        if head not in self._values:
            self._values[head] = self.scorer.passes.values(head)
        return self._values[head]

    def outputs(self, head: Site, cells: Cells) -> Outputs:
        return self.scorer.activations(head, cells).cpu().numpy().astype(float)

    def tokens(self, cells: Cells, by_side: bool) -> csr_array:
        """Return a column for each token, or for each token on each side of `<sep>`."""
        batch = self.sample.batch
        columns = 2 * batch.symbols[cells]
        if by_side:
            columns += separator(self.sample)[cells] >= 0
        entries = np.ones(len(cells)), (np.arange(len(cells)), columns)
        return csr_array(entries, (len(cells), 2 * len(batch.vocab)))

    def run(self, patches: Sequence[Patch]) -> list[Replaced]:
        sample, found = self.sample, []
        for outcome in self.scorer.outcomes(patches, [self.scorer.disturbance for _ in patches]):
            stays = outcome.answers == self.scorer.answers
            if self._agrees:
                stays |= outcome.answers == sample.wanted
            moved = np.bincount(sample.sequence, outcome.effects)
            found.append(Replaced(sample.throughout(stays)[: self.size], moved))
        return found
