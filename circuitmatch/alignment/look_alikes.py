"""Tables of one simple feature that give a step, or the answer, on every input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp.readout import Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.criteria import CASES_AN_ENTRY
from circuitmatch.experiment.design import commonest
from circuitmatch.experiment.hypothesis import Steps

Column = Int[np.ndarray, "cell"]

_LETTERS = 5


@dataclass(frozen=True)
class FeatureTable:
    """Values as a function of one feature and perhaps the token."""

    stride: int
    """The size of the vocabulary if the table also reads the current token, and else 0."""
    keys: Column
    values: Column

    def read(self, batch: Batch, feature: Column, own: Column) -> Column:
        """Return its value at each cell. Where it has no entry, the program's `own` stands."""
        keys = _keys(batch, feature, self.stride)
        row = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[row] == keys, self.values[row], own)


@dataclass(frozen=True)
class LookAlike:
    """Tables of one feature in place of some steps or, under the name None, of the answer."""

    feature: str
    tables: dict[str | None, FeatureTable]

    @property
    def steps(self) -> Steps:
        return tuple(filter(None, self.tables))

    @property
    def is_given(self) -> bool:
        """Whether it reads only the token and the position, which any model is given."""
        return self.feature in ("", "the position")

    @property
    def words(self) -> str:
        parts = ["the token"] if any(x.stride for x in self.tables.values()) else []
        if self.feature:
            parts.append(self.feature)
        return " and ".join(parts) + " alone"

    def answers(self, sample: Sample, features: dict[str, Column]) -> Answers:
        """Return the answers that it gives at the sample's answered cells."""
        batch, feature = sample.batch, features[self.feature]
        if not self.steps:
            return self.tables[None].read(batch, feature, sample.answers)[sample.answered]
        values = {x: self.tables[x].read(batch, feature, sample.trace[x]) for x in self.steps}
        return sample.readout.answers_at(sample.trace.override(values), sample.answered)


def look_alikes(sample: Sample, variables: Sequence[Steps]) -> Iterator[LookAlike]:
    """Yield the tables that give the answer, or steps of one variable, on every input.

    A variable's steps are replaced together. A rival that looked up one count of a difference would
    still count the other, and its win would not show that the model has no count.
    """
    features = simple_features(sample.batch, sample.batch)
    plain = ([x for x in steps if not sample.program.step(x).indices] for steps in variables)
    for targets in (_varying(sample, [None]), *(_varying(sample, names) for names in plain)):
        for feature, column in features.items():
            fitted = {name: _table(sample.batch, column, *x) for name, x in targets.items()}
            if tables := {name: x for name, x in fitted.items() if x}:
                yield LookAlike(feature, tables)


def _varying(sample: Sample, names: Sequence[str | None]) -> dict[str | None, tuple[Cells, Column]]:
    """Return where each is needed and its values there, unless those are all the same."""
    found = {}
    for name in names:
        cells = np.flatnonzero(sample.needs([name])) if name else sample.answered
        values = (sample.trace[name] if name else sample.answers)[cells]
        if np.any(values != values[:1]):
            found[name] = cells, values
    return found


def _table(batch: Batch, feature: Column, cells: Cells, values: Column) -> FeatureTable | None:
    for stride in (0, len(batch.vocab)):
        keys = _keys(batch, feature, stride)[cells]
        seen, first, row = np.unique(keys, return_index=True, return_inverse=True)
        if CASES_AN_ENTRY * len(seen) <= len(cells) and np.array_equal(values, values[first[row]]):
            return FeatureTable(stride, seen, values[first])
    return None


def simple_features(batch: Batch, real: Batch) -> dict[str, Column]:
    """Return by name what one head or an embedding can give, for the commonest `real` letters."""
    found = {"": np.zeros_like(batch.place), "the position": batch.position}
    found |= {f"i % {modulus}": batch.position % modulus for modulus in (2, 3, 4)}
    for back in (1, 2):
        earlier = np.where(batch.position > back, np.roll(batch.symbols, back), -1)
        found[f"the token {back} back"] = earlier
    counts = {}
    for symbol in sorted(commonest(real.symbols[real.vocab.sigma[real.symbols]])[:_LETTERS]):
        counts[f"#{batch.vocab.tokens[symbol]}"] = batch.counts(batch.symbols == symbol).astype(int)
    return (
        found | counts | {f"{a} - {b}": counts[a] - counts[b] for a, b in combinations(counts, 2)}
    )


def _keys(batch: Batch, feature: Column, stride: int) -> Column:
    return feature * stride + batch.symbols if stride else feature
