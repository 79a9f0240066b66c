"""Terms that cancel within a group of steps: no swap of the whole group can show them."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.rewrite import with_children
from circuitmatch.probes.sample import Sample

_MOST_TRIED = 24

Change = Callable[[s.Expr], s.Expr | None]
"""What a node becomes, if anything else."""


def simplifications(sample: Sample, steps: Steps) -> Iterator[Change]:
    """Ways to make one term of the steps constant, in all of them, that change no answer."""
    readout = sample.readout
    for change in islice(_changes(sample, steps), _MOST_TRIED):
        trace = simplified(sample, steps, change)
        answers = readout.answers(readout.predictions(trace, sample.answered))
        if np.array_equal(answers, sample.answers[sample.answered]):
            yield change


def simplified(sample: Sample, steps: Steps, change: Change) -> Trace:
    def changed(expr: s.Expr) -> s.Expr:
        return change(expr) or with_children(expr, [*map(changed, expr.children)])

    every = Points.at(np.arange(len(sample.batch.symbols)))
    plain = (x for x in map(sample.program.step, steps) if not x.indices)
    return sample.trace.override(
        {x.name: sample.trace.value(changed(x.expr), every) for x in plain}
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
