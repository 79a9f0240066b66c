"""The integers on which a program's answers turn."""

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample


def quantities(sample: Sample, of_each_count: bool = False) -> Int[np.ndarray, "quantity cell"]:
    """Return the difference between the sides of each comparison, the greatest needed member of
    each family of counts, and perhaps every other count."""
    size, trace = len(sample.batch.symbols), sample.trace
    every, found = Points.at(np.arange(size)), [np.zeros(size, np.int64)]
    exprs = [*(x.expr for x in sample.program.steps), *(x.expr for x in sample.readout.outputs)]
    for test in dict.fromkeys(x for expr in exprs for x in expr.walk()):
        if isinstance(test, s.Compare) and not test.free:
            found.append(trace.value(test.left, every) - trace.value(test.right, every))
    for step in (x for x in sample.program.steps if not x.is_boolean):
        if step.indices:
            points, greatest = sample.needed[step.name], np.zeros(size, np.int64)
            np.maximum.at(greatest, points.cells, trace.step_value(trace.steps[step.name], points))
            found.append(greatest)
        elif of_each_count:
            found.append(trace[step.name])
    return np.array(found)
