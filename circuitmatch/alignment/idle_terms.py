"""Terms that cancel between steps. No answer shows them, and few swaps do."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from circuitmatch.alignment.hypotheses import Steps, groups
from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.probes.sample import Sample

_MOST_TRIED = 24

Runs = dict[Sample, Trace]
Change = Callable[[s.Expr], s.Expr | None]
"""What a node becomes, if anything else."""


class IdleTerms:
    """Found on the first of the samples."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, first = samples, samples[0]
        self._groups = groups(first.program, first.readout, first.program.ancestors)
        self._found: dict[Steps, list[Runs]] = {}

    def without(self, name: str) -> list[Runs]:
        """Runs with the same answers, in which a term that the step shares is constant."""
        return [x for steps in self._groups if name in steps for x in self._of(steps)]

    def _of(self, steps: Steps) -> list[Runs]:
        if steps not in self._found:
            first, readout = self._samples[0], self._samples[0].readout
            self._found[steps] = []
            for change in islice(_changes(first, steps), _MOST_TRIED):
                trace = _simplified(first, steps, change)
                answers = readout.answers_at(trace, first.answered)
                if np.array_equal(answers, first.answers[first.answered]):
                    runs = {x: _simplified(x, steps, change) for x in self._samples}
                    self._found[steps].append(runs)
        return self._found[steps]


def _simplified(sample: Sample, steps: Steps, change: Change) -> Trace:
    def changed(expr: s.Expr) -> s.Expr:
        return change(expr) or with_children(expr, [*map(changed, expr.children)])

    every = Points.at(np.arange(len(sample.batch.symbols)))
    new = {x: changed(x.expr) for x in map(sample.program.step, steps) if not x.indices}
    return sample.trace.override(
        {x.name: sample.trace.value(expr, every) for x, expr in new.items() if expr != x.expr}
    )


def _changes(sample: Sample, steps: Steps) -> Iterator[Change]:
    """A term can only cancel if it is in several of the steps."""
    exprs = [x.expr for x in map(sample.program.step, steps) if not x.indices]
    if sum(x.has(s.Periodic) for x in exprs) > 1:
        yield lambda x: s.Truth(x.remainder == 0) if isinstance(x, s.Periodic) else None
    terms = [dict.fromkeys(x.walk()) for x in exprs]
    for term in dict.fromkeys(x for own in terms for x in own):
        is_shared = sum(term in own for own in terms) > 1 and term not in exprs
        if is_shared and not term.free and not isinstance(term, s.Truth | s.Number):
            is_boolean = sample.trace.value(term, Points.at(np.zeros(1, np.int64))).dtype == bool
            for constant in (s.Truth(False), s.Truth(True)) if is_boolean else (s.Number(0),):
                yield {term: constant}.get
