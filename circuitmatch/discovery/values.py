"""Programs for a model whose classes are integers: the answer is a count, or a weighted sum."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.discovery.features import Feature, assemble
from circuitmatch.discovery.observed import Observed
from circuitmatch.vocab import integer

_RIGHT = 0.95


def integer_programs(seen: Observed, numbers: Sequence[Feature]) -> Iterator[Program]:
    """The cheapest of `numbers` that is the answer but for a constant, and the best whole-number
    combination of the letters' totals."""
    names = seen.readout.names
    values = [integer(name) for name in names.tokens]
    if seen.readout.mode != "token" or not seen.frame.classes or None in values:
        return
    by_logit = np.zeros(seen.readout.width, int)
    by_logit[names.id_array] = values
    answers = by_logit[seen.readout.answers(seen.outputs)]
    totals = [x for x in numbers if _counts_a_letter(x, seen)]
    table = np.stack([*(x.data[seen.cells] for x in totals), np.ones(len(answers))], 1)
    weights = np.linalg.lstsq(table, answers)[0].round().astype(int).tolist()
    sums = [{x: 1} for x in sorted(numbers, key=lambda x: x.cost)]
    sums.append({x: k for x, k in zip(totals, weights, strict=False) if k})
    for terms in filter(None, sums):
        rest = answers - sum(k * x.data[seen.cells].astype(int) for x, k in terms.items())
        if np.mean(rest == (constant := int(np.median(rest)))) >= _RIGHT:
            found = _summed(terms, constant)
            yield assemble(seen.frame, [s.Output(s.VALUE, found.ref())], [found])


def _counts_a_letter(x: Feature, seen: Observed) -> bool:
    match x.expr:
        case s.Count(s.IsToken(symbol), 0, None):
            return bool(seen.batch.vocab.sigma[seen.batch.vocab.symbols[symbol.name]])
    return False


def _summed(terms: dict[Feature, int], constant: int) -> Feature:
    if [*terms.values()] == [1] and not constant:
        return next(iter(terms))
    parts = [(x.ref(), k) for x, k in terms.items()]
    parts = sorted(parts, key=lambda x: x[1] < 0)
    signed = [(x if abs(k) == 1 else s.Scale(x, abs(k)), k) for x, k in parts]
    signed += [(s.Number(abs(constant)), constant)] * bool(constant)
    first = signed[0][0] if signed[0][1] > 0 else s.Scale(*parts[0])
    expr = reduce(lambda a, b: s.Arithmetic("+-"[b[1] < 0], a, b[0]), signed[1:], first)
    return Feature(expr, tuple(terms), "VALUE", is_boolean=False)
