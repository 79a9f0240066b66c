"""What the values of a program's steps on some inputs say about them, with no model."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float

import circuitmatch as cm
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.trace import Borrowed
from circuitmatch.data.batch import Cells

Table = Float[np.ndarray, "cell member"]

LEAST_UNEXPLAINED = 0.01
"""A step is absent if nothing in the model comes near its value at this share of the cells."""
LEAST_EFFECT = 0.01


def values(trace: cm.Trace, step: s.Step, cells: Cells) -> Table:
    domains = [np.array(trace.batch.vocab.tokens)[trace.domain(x)] for x in step.indices]
    return np.array([trace.at(step.name, cells, x) for x in product(*domains)], float).T


def live_cells(program: cm.Program, trace: cm.Trace) -> Cells:
    """The cells after `<bos>` that are scored, or that come before one that is."""
    batch, last = trace.batch, np.zeros(len(trace.batch), int)
    scored = Readout.of(program).scored(trace)
    np.maximum.at(last, batch.sequence[scored], batch.place[scored])
    return np.flatnonzero((batch.position > 0) & (batch.place <= last[batch.sequence]))


def informative(program: cm.Program, inputs: cm.Batch) -> list[str]:
    """The steps that the current token does not give. A constant step is not among them."""
    trace = program.run(inputs)
    cells = live_cells(program, trace)
    tables = {x.name: values(trace, x, cells) for x in program.steps}
    return [name for name, x in tables.items() if _centred(x, inputs.symbols[cells]).any()]


def matters(program: cm.Program, name: str, inputs: cm.Batch) -> bool:
    """Whether values from other cells change some of the answers."""
    trace, readout = program.run(inputs), Readout.of(program)
    scored = np.flatnonzero(readout.scored(trace))
    moved = trace.override({name: Borrowed(trace, np.roll(np.arange(len(inputs.symbols)), 101))})
    changed = readout.answers_at(moved, scored) != readout.answers_at(trace, scored)
    return bool(changed.mean() >= LEAST_EFFECT)


def is_absent(tested: cm.Program, name: str, run: cm.Program, inputs: cm.Batch) -> bool:
    """Whether a step of `tested` varies, and is no affine function of a value that `run` computes.

    The slope may depend on the current token, and the intercept on the position too, since a
    model that holds a step relative to that context does hold it.
    """
    trace = tested.run(inputs)
    cells = live_cells(tested, trace)
    tokens = inputs.symbols[cells]
    context = inputs.place[cells] * len(inputs.vocab) + tokens
    wanted = _centred(values(trace, tested.step(name), cells), context)
    for table in _computed(run, inputs, cells):
        held, missed = _centred(table, context), 0
        for rows in (tokens == token for token in np.unique(tokens)):
            fitted = held[rows] @ np.linalg.lstsq(held[rows], wanted[rows])[0]
            missed += (np.abs(fitted - wanted[rows]) > 0.25).any(1).sum()
        if missed < LEAST_UNEXPLAINED * len(cells):
            return False
    return True


def _computed(program: cm.Program, inputs: cm.Batch, cells: Cells) -> Iterator[Table]:
    """Each step, and each part of one that the compiler may store on the way."""
    trace = program.run(inputs)
    yield from (values(trace, x, cells) for x in program.steps if x.indices)
    parts = {node for step in program.steps for node in step.expr.walk() if not node.free}
    # A count that leaves out the nearest places is compiled as the difference of two.
    late = [x for x in parts if isinstance(x, s.Count) and x.near and x.far is None]
    parts |= {s.Count(x.body, 0, far) for x in late for far in (None, x.near - 1)}
    yield from (trace.value(x, Points.at(cells))[:, None].astype(float) for x in parts)


def _centred(table: Table, groups: np.ndarray) -> Table:
    return table - pd.DataFrame(table).groupby(groups).transform("mean").to_numpy()
