"""The attention that a program's counts prescribe for the heads that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import PRESCRIBING
from circuitmatch.experiment.split import Selection
from circuitmatch.heads.pairs import Pairs, Weights
from circuitmatch.heads.patterns import Pattern
from circuitmatch.heads.readings import Counted, Window
from circuitmatch.heads.weighings import BY_TOKEN
from circuitmatch.sites import Site, site_set


@dataclass(frozen=True, eq=False)
class Prescription:
    """A count's positions, with the weights that the head gives them at the training lengths."""

    step: str
    pattern: Pattern
    overlap: float
    """With the head's own attention there."""

    def cells(self, sample: Sample) -> Cells:
        return np.flatnonzero(sample.needs([self.step]))

    def ideal(self, sample: Sample) -> tuple[Pairs, Weights]:
        pairs = Pairs.of(sample, self.cells(sample))
        return pairs, self.pattern.weights(pairs)


def prescriptions(
    selection: Selection, variable: Variable, others: Sequence[Variable]
) -> dict[Site, Prescription]:
    """Return for each head of a variable the count that the head follows most closely."""
    heads = site_set([*variable.heads, *(x.owner for x in variable.upstream if x.owner)])
    sample = PRESCRIBING.of(selection.model, selection.sample)
    found: dict[Site, Prescription] = {}
    for name in _counts(sample.program, variable, others) if heads else ():
        pairs = Pairs.of(sample, np.flatnonzero(sample.needs([name])))
        if not len(pairs.cells):
            continue
        for head, attention in pairs.attention(Scorer(selection.model, sample), heads).items():
            for reading in readings_of(sample.program, name):
                pattern = Pattern.fit(
                    reading, BY_TOKEN, pairs, attention, selection.model.reach(head)
                )
                overlap = pairs.overlap(attention, pattern.weights(pairs))
                if head not in found or overlap > found[head].overlap:
                    found[head] = Prescription(name, pattern, overlap)
    return found


def readings_of(program: Program, name: str) -> Iterator[Window | Counted]:
    """Yield the ways to attend for a count: to its whole range, or only to what it counts."""
    count = own_count(program.step(name))
    assert count
    yield (window := Window(count.near, count.far))
    if not window.is_offset:
        yield Counted(name, count)


def _counts(program: Program, variable: Variable, others: Sequence[Variable]) -> list[str]:
    """Return its own counts, and those that it reads through no variable at other heads."""
    apart = {x for y in others if y.heads.isdisjoint(variable.heads) for x in y.steps}
    wanted = set(variable.steps)
    for step in reversed(program.steps):
        if step.name in wanted and not own_count(step):
            wanted |= step.expr.steps - apart
    return [x.name for x in program.steps if x.name in wanted and own_count(x)]
