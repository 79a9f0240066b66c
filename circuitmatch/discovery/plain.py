"""The simplest steps that any model could have, proposed without reading this one's activations.

Where many heads share the work, what probes read is near a step and seldom is one, and the program
that is written over it is long. A short one that gives the same answers is then worth testing.
"""

from collections.abc import Iterable, Iterator

from circuitmatch.crasp import syntax as s
from circuitmatch.discovery import features
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.features import Feature
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.synthesis import Pool
from circuitmatch.discovery.tuning import GUESS_COST
from circuitmatch.heads.readings import PREFIX, Window

MOST_LETTERS = 8
_NEAR_ZERO = 3
_MOST_TESTS = 150
_MOST_NESTED = 2


def plain_steps(seen: Observed, windows: Iterable[Window], budget: Budget) -> Iterator[Pool]:
    """Yield ever larger pools: the counts of each letter over these ranges, and then whether each
    test so far has ever held."""
    batch, pool = seen.batch, Pool(seen.batch)
    used = (k for k, is_letter in enumerate(batch.vocab.sigma) if is_letter and k in batch.symbols)
    letters = [x for k in used if (x := pool.add(features.token(batch, k)))]
    for window in windows:
        for letter in letters:
            pool.add(features.counted(batch, letter, window, GUESS_COST), leads=window == PREFIX)
    tests = [x for x in pool.tests if x.inputs and _constants(x) <= _NEAR_ZERO]
    yield pool
    for _ in range(_MOST_NESTED):
        tests = sorted(tests, key=lambda x: x.cost + _constants(x))[:_MOST_TESTS]
        bodies = [*tests, *map(features.negated, tests)]
        bodies += [features.both(x, y) for x in letters for y in bodies]
        budget.spend("value", len(bodies) * len(batch.symbols))
        counts = (features.counted(batch, x, PREFIX, GUESS_COST) for x in bodies)
        ever = (features.compared(x, ">=", 1) for x in counts)
        tests = [x for x in ever if pool.add(x) is x]
        yield pool


def _constants(test: Feature) -> int:
    """Return the sum of the sizes of the numbers that it is written with."""
    nodes = (x for part in test.lineage for x in part.expr.walk())
    return sum(abs(x.value) for x in nodes if isinstance(x, s.Number))
