"""The attention that a variable's steps prescribe for the heads that hold it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from circuitmatch.causal import Variable
from circuitmatch.crasp import Program
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.explanation.pairs import Mask, Pairs, Weights
from circuitmatch.explanation.patterns import Pattern, Selector
from circuitmatch.models import Model
from circuitmatch.sites import Site, site_set


@dataclass(frozen=True, eq=False)
class Prescription:
    """A count's positions, with the weights that the head gives them at the training lengths."""

    step: str
    pattern: Pattern
    overlap: float
    """With the head's own attention there."""

    def cells(self, sample: Sample) -> Cells:
        return np.unique(sample.needed[self.step].cells)

    def ideal(self, sample: Sample) -> tuple[Pairs, Weights]:
        pairs = Pairs.of(sample, self.cells(sample))
        return pairs, self.pattern.weights(pairs)


def prescriptions(
    model: Model, sample: Sample, variable: Variable, others: Sequence[Variable]
) -> dict[Site, Prescription]:
    """For each head of the variable, the count of its own that the head follows most closely."""
    heads = site_set([*variable.heads, *(x.owner for x in variable.upstream if x.owner)])
    found: dict[Site, Prescription] = {}
    for name in _counts(sample.program, variable, others) if heads else ():
        pairs = Pairs.of(sample, np.unique(sample.needed[name].cells))
        for head, attention in pairs.attention(model, heads).items() if len(pairs.cells) else ():
            for selector in _selectors(sample.program, name):
                pattern = Pattern.fit(selector, ("token",), pairs, attention)
                overlap = pairs.overlap(attention, pattern.weights(pairs))
                if head not in found or overlap > found[head].overlap:
                    found[head] = Prescription(name, pattern, overlap)
    return found


def _counts(program: Program, variable: Variable, others: Sequence[Variable]) -> list[str]:
    """Its own counts, and those that it reads through no variable at other heads."""
    apart = {x for y in others if y.heads.isdisjoint(variable.heads) for x in y.steps}
    wanted = set(variable.steps)
    for step in reversed(program.steps):
        if step.name in wanted and not own_count(step):
            wanted |= step.expr.steps - apart
    return [x.name for x in program.steps if x.name in wanted and own_count(x)]


def _selectors(program: Program, name: str) -> Iterator[Selector]:
    """A head may attend to a count's whole range, or only to the positions that it counts."""
    count = own_count(program.step(name))
    assert count
    yield partial(Pairs.within, near=count.near, far=count.far)
    if count.near != count.far:
        yield partial(_counted, name)


def _counted(name: str, pairs: Pairs) -> Mask:
    """Of a family, the members that are needed at the query."""
    (query, key), size = pairs.sample.counted(name), len(pairs.sample.answers)
    counted, every = query * size + key, pairs.query * size
    every, mask = every + pairs.key, np.zeros(len(pairs.key), bool)
    at = np.searchsorted(every, counted).clip(max=len(every) - 1)
    mask[at[every[at] == counted]] = True
    return mask
