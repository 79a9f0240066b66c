"""One split's inputs and edited copies of them, on which heads are replaced.

A language may fix a count by the position alone, and only edited inputs then show which of the two
a head uses.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.explanation.operations import Outputs, edit, one_hot
from circuitmatch.explanation.pairs import Pairs, Weights, earlier, roles, separator
from circuitmatch.explanation.scoring import Answered, Scorer, affordable, whole
from circuitmatch.models import Edit, Model
from circuitmatch.sites import Site, Sites

Roles = Int[np.ndarray, "role"]

_WORK, _MOST, _LEAST = 2e9, 192, 16


@dataclass(frozen=True)
class Result:
    kept: Bool[np.ndarray, "seq"]
    kept_edited: Bool[np.ndarray, "seq"]
    moved: float


class Split:
    """Some inputs, followed by edited copies. If the model gives the program's answers (`agrees`),
    a patch that mends one of its slips still keeps the answer."""

    def __init__(
        self,
        model: Model,
        sample: Sample,
        rng: np.random.Generator,
        agrees: bool,
        effort: float,
        least: int = _LEAST,
    ) -> None:
        work, most = _WORK * effort, max(int(_MOST * effort), least)
        real = affordable(model, sample, work, most, least)
        edited = _edited(real, most, rng)
        self.model, self.size, self._agrees = model, len(real.batch), agrees
        if len(edited.batch) and len(edited.answered):
            real = real.of(real.batch + affordable(model, edited, work / 2, most, 4).batch)
        self.sample, self.scorer = real, Scorer(model, real)
        self._pairs, self._attention = Pairs.of(real, real.live), dict[Site, Weights]()
        self._outputs = self.scorer.runner.everywhere(model.sites_of("head"))

    def cells(self, head: Site) -> Cells:
        """Where its output can reach an answer."""
        is_last = head.layer == self.model.cfg.n_layers - 1
        return self.sample.answered if is_last else self.sample.live

    def queries(self, head: Site, own: Roles) -> Pairs:
        """Those of its cells that have these roles."""
        cells = self.cells(head)
        return Pairs.of(self.sample, cells[np.isin(roles(self.sample)[0][cells], own)])

    def watch(self, heads: Sites) -> None:
        """Read the attention of these heads, in one pass."""
        self._attention = self._pairs.attention(self.model, heads) if heads else {}

    def attention(self, head: Site, pairs: Pairs) -> Weights:
        return self._attention[head][self.sample.batch.mask(pairs.cells)[self._pairs.query]]

    def outputs(self, head: Site, cells: Cells) -> Outputs:
        return self._outputs[head].cpu().numpy()[cells].astype(float)

    def edit(self, cells: Cells, outputs: Outputs) -> Edit:
        return edit(len(self.sample.answers), cells, outputs, self.model.device)

    def results(self, patches: list[dict[Site, Edit]]) -> list[Result]:
        return [self._result(x) for x in self.scorer.run(patches)]

    def _result(self, found: Answered) -> Result:
        mended = self._agrees & (found.answers == self.sample.answers[self.sample.answered])
        kept = whole(self.sample, mended | (found.answers == self.scorer.answers))
        return Result(kept[: self.size], kept[self.size :], float(found.moved.sum()))

    def tokens(self, cells: Cells, by_side: bool) -> csr_array:
        """A column for each token, or for each token on each side of `<sep>`."""
        batch = self.sample.batch
        columns = 2 * batch.symbols[cells] + by_side * (separator(self.sample)[cells] >= 0)
        return one_hot(columns, 2 * len(batch.vocab))


def _edited(sample: Sample, size: int, rng: np.random.Generator) -> Sample:
    """Inputs with one letter left out, or changed to another that is seen after the same token."""
    batch, before, rows = sample.batch, earlier(sample, 1), []
    letters = np.intersect1d(np.flatnonzero(batch.vocab.sigma[batch.symbols]), sample.live)
    for turn, n in enumerate((np.arange(size) % len(batch)).tolist()):
        if len(own := letters[batch.sequence[letters] == n]) and batch.lengths[n] > 1:
            cell = rng.choice(own)
            others = batch.symbols[letters[before[letters] == before[cell]]]
            others = others[others != batch.symbols[cell]]
            new = [rng.choice(others)] if len(others) and turn % 3 else []
            row, place = batch.row(n).tolist(), batch.place[cell]
            rows.append((*row[:place], *new, *row[place + 1 :]))
    return sample.of(Batch.from_symbols(batch.vocab, list(dict.fromkeys(rows))))
