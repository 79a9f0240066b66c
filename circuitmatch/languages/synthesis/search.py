"""The search for a shallow and short sketch."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from circuitmatch.languages.machine import SMALL, Machine, TooLarge
from circuitmatch.languages.synthesis.candidates import SumCandidates, Weights
from circuitmatch.languages.synthesis.covers import Stock
from circuitmatch.languages.synthesis.pruning import pruned
from circuitmatch.languages.synthesis.ranges import CaseSet, Known, ValueRange, packed
from circuitmatch.languages.synthesis.sketch import Cover, Measure, Sketch, WeightedSum

_SPARE = 24
"""Sums of a level that are kept although others of it tell the same cases apart."""


@dataclass(frozen=True)
class Solution:
    machine: Machine
    sketch: Sketch
    levels: int
    price: float


def synthesize(machine: Machine, outputs: Sequence[Collection[int]]) -> Solution | None:
    """Return the shallowest and then shortest sketch, or None past the limit on work.

    Each output is to be true in the automaton's states that are given for it.
    """
    best: Solution | None = None
    for variant in _variants(machine):
        try:
            found = _solve(variant, outputs, best.levels if best else None)
        except TooLarge:
            continue
        if found and (not best or (found.levels, found.price) < (best.levels, best.price)):
            best = found
    return best


def _variants(machine: Machine) -> Iterator[Machine]:
    """Yield the machine, and others of the same fragment that may have a simpler program."""
    yield machine
    for more in (1, 2) if machine.window else ():
        with suppress(TooLarge):
            yield Machine.of(machine.automaton, machine.period, machine.window + more, SMALL)
    sizes = {len(machine.edges)}
    for sinks in (False, True):
        try:
            unfolded = machine.unfolded(SMALL, sinks)
        except TooLarge:
            return
        if len(unfolded.edges) not in sizes:
            sizes.add(len(unfolded.edges))
            yield unfolded


def _solve(
    machine: Machine, outputs: Sequence[Collection[int]], most_levels: int | None
) -> Solution | None:
    stock, reached = Stock(machine), [*(x.reached for x in machine.edges), 0]
    marks = [np.isin(reached, list(states)) for states in outputs]
    goals = [Known(packed(x), packed(~x)) for x in marks]
    candidates, levels = SumCandidates(stock), 0
    while not all(stock.separates(*goal) for goal in goals):
        if levels == most_levels or not _add_level(stock, candidates):
            return None
        levels += 1
    sketches = [pruned(stock, x, goals) for x in _sketches(stock, goals)]
    best = min(sketches, key=stock.sketch_price)
    return Solution(machine, best, levels, stock.sketch_price(best))


def _add_level(stock: Stock, candidates: SumCandidates) -> bool:
    """Add the sums that tell new cases apart, and return whether there were any."""
    seen, useful = set(), []
    for weights in candidates:
        if weights.tobytes() not in seen:
            seen.add(weights.tobytes())
            spans = stock.ranges.accumulated(_steps(weights))
            if _split(stock, stock.confused, spans) != stock.confused:
                useful.append((weights, spans))
    confused, sums = stock.confused, list[WeightedSum]()
    for weights, spans in useful:
        finer = _split(stock, confused, spans)
        if finer != confused or len(sums) < _SPARE:
            sums.append(_sum_of(stock, weights))
            confused = finer
    for total in sorted(dict.fromkeys(sums), key=stock.sum_price):
        stock.add(total)
    return bool(sums)


def _steps(weights: Weights) -> ValueRange:
    """Return what each case may add, whichever bodies are chosen where the weights are open."""
    values = np.unique(weights[~np.isnan(weights)])
    low, high = values[values < 0].sum(), values[values > 0].sum()
    return ValueRange(*(np.where(np.isnan(weights), x, weights) for x in (low, high)))


def _split(
    stock: Stock, confused: list[CaseSet], spans: tuple[ValueRange, ValueRange]
) -> list[CaseSet]:
    return stock.split(stock.split(confused, spans[0]), spans[1])


def _sum_of(stock: Stock, weights: Weights) -> WeightedSum:
    is_given, paid = ~np.isnan(weights), frozenset[Measure]()
    parts = []
    for weight in sorted(set(weights[is_given].tolist()) - {0}, reverse=True):
        body = stock.cover(packed(weights == weight), packed(is_given & (weights != weight)), paid)
        parts.append((int(weight), body))
        paid |= stock.closure(body.measures)
    return tuple(parts)


def _sketches(stock: Stock, goals: list[Known]) -> list[Sketch]:
    """Return the few best ways of writing the outputs.

    A greedy choice cannot foresee what later ones will need, so it is made again with each sum
    that it came to read taken as paid for.
    """

    def outputs(paid: frozenset[Measure]) -> tuple[Cover, ...]:
        covers = []
        for goal in goals:
            covers.append(stock.cover(*goal, paid))
            paid |= stock.closure(covers[-1].measures)
        return tuple(covers)

    first = outputs(frozenset())
    read = sorted({x for cover in first for x in cover.measures if x.is_sum}, key=lambda x: x[::-1])
    found = dict.fromkeys([first, *(outputs(stock.needs[x]) for x in read[-3:])])
    return [Sketch(stock.sums, x).trimmed() for x in sorted(found, key=stock.price)[:2]]
