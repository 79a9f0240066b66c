"""Programs for a model whose classes are integers: the answer is a count, or a weighted sum."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.data.vocab import integer
from circuitmatch.discovery.features import Feature, weighted
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.tuning import INTEGER_FIT
from circuitmatch.discovery.writing import Draft, assemble

_MOST = 3


def integer_programs(
    seen: Observed, numbers: Sequence[Feature], leading: Sequence[Feature]
) -> Iterator[Draft]:
    """Yield the cheapest numbers that are the answer but for a constant, and the best whole-number
    combination of the `leading` ones."""
    names = seen.readout.names
    values = [integer(name) for name in names.tokens]
    if seen.readout.mode != "token" or None in values:
        return iter(())
    by_logit = np.zeros(seen.readout.width, int)
    by_logit[names.id_array] = values
    answers = by_logit[seen.scorer.answers]
    basis: list[Feature] = []
    table = np.ones((len(answers), 1))
    for number in sorted(leading, key=lambda x: x.cost):
        wider = np.column_stack([table, number.values[seen.cells]])
        if np.linalg.matrix_rank(wider) > table.shape[1]:
            basis, table = [*basis, number], wider
    weights = np.linalg.lstsq(table, answers)[0][1:].round().astype(int).tolist()
    sums = [{x: 1} for x in sorted(numbers, key=lambda x: x.cost)]
    sums.append({x: k for x, k in zip(basis, weights, strict=True) if k})

    def drafts(terms: dict[Feature, int]) -> Iterator[Draft]:
        rest = answers - sum(k * x.values[seen.cells] for x, k in terms.items())
        if np.mean(rest == (constant := int(np.median(rest)))) >= INTEGER_FIT:
            found = replace(weighted(terms, constant), hint="VALUE", is_optional=False)
            yield assemble(seen.frame, [s.Output(s.VALUE, found.ref())], [found])

    return islice((y for x in sums if x for y in drafts(x)), _MOST)
