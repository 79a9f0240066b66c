"""The IIA of each step at other sites, of each site within a set, and at other lengths."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby, permutations

import numpy as np

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.validate.behaviour import agreement
from circuitmatch.alignment.variables import are_copies
from circuitmatch.alignment.verdict import Finding, is_close
from circuitmatch.causal import Location, Variable
from circuitmatch.causal.metric import is_testable
from circuitmatch.crasp.sample import Sample
from circuitmatch.progress import Progress, track
from circuitmatch.report.records import LengthRecord, ScoreRecord
from circuitmatch.sites import READS, Sites, site_set

_HEADS_READ = 8
_SOURCES, _LEAST = 256, 16
_POSITIONS = 2.5
"""Other sites and lengths get this many scored positions for each base of the tests."""
_EXACT_SHAPLEY = 4
_SHAPLEY_ORDERS = 8


def score_table(
    test: Experiment, findings: Mapping[str, Finding], progress: Progress
) -> list[ScoreRecord]:
    """Each variable, and each of its steps, at its own location and at every site that varies.

    The other sites are scored on a few bases, and on more if that leaves open whether they pass.
    """
    tested = {x.place: x.score for x in findings.values() if x.place and x.score}
    most = max(test.pairs // (4 if test.settings.brief else 2), 32)
    more, size = test.resized(most), _bases(test, test.sample, most)
    pool = test.sample.first(max(_SOURCES, 2 * size))
    few = test.resized(size, pool) if size < most else more
    columns = _columns(few, list(tested)) if tested and not test.model.is_large else []
    for runner in (few.runner, few.control) if columns else ():
        runner.activations(few.sample, Location(sum(columns, ())).parts)
    table = []
    for variable in track(list(tested), "Patching the other sites", progress):
        is_one, context = are_copies(test.sample, variable.steps), variable.location.context
        for steps in dict.fromkeys([variable.steps, *((x,) for x in variable.steps if not is_one)]):
            is_own = steps == variable.steps
            sets = (x for x in columns if not is_own or x != variable.location.sites)
            rows = _raced(few, more, [Variable(steps, Location(x, context)) for x in sets])
            rows += [tested[variable]] * is_own
            labels = [[x] for x in steps] if is_one else [list(steps)]
            table += [x.model_copy(update={"steps": label}) for label in labels for x in rows]
    return table


def _bases(test: Experiment, pool: Sample, most: int) -> int:
    """Sequences with many scored positions give as many cases on fewer bases."""
    size = _POSITIONS * test.pairs * len(pool.batch) / len(pool.answered)
    return int(np.clip(size, min(_LEAST, most), most))


def _raced(few: Experiment, more: Experiment, variables: list[Variable]) -> list[ScoreRecord]:
    """A close call is reported from the new bases alone, so that its interval holds."""
    first = [x for x in variables if is_testable(few.data(x))]
    found = dict(zip(first, few.records(first), strict=True))
    again = [x for x in variables if x not in found or is_close(found[x])]
    again = [x for x in again if is_testable(more.data(x))]
    found |= zip(again, more.records(again), strict=True)
    return [found[x] for x in variables if x in found]


def shapley(test: Experiment, variable: Variable) -> dict[str, float]:
    """Each site's mean gain in agreement where the output changed, over the orders of adding it."""
    location, data, rng = variable.location, test.data(variable), test.rng("shapley")
    if len(sites := location.sites) < 2 or location.subspace:
        return {}
    orders = [rng.permutation(len(sites)).tolist() for _ in range(_SHAPLEY_ORDERS)]
    if len(sites) <= _EXACT_SHAPLEY:
        orders = [list(x) for x in permutations(range(len(sites)))]
    gains = np.zeros(len(sites))
    for order in orders:
        growing = (site_set(sites[k] for k in order[: n + 1]) for n in range(len(sites)))
        outcomes = test.outcomes(
            replace(variable, location=replace(location, sites=x)) for x in growing
        )
        shares = [(x.answers == data.answers)[data.changed].mean() for x in outcomes]
        gains[order] += np.diff([0, *shares])
    return {str(site): float(gain / len(orders)) for site, gain in zip(sites, gains, strict=True)}


def by_length(
    test: Experiment,
    bins: Mapping[tuple[int, int], Sample],
    variables: list[Variable],
    progress: Progress,
) -> list[LengthRecord]:
    """Agreement, and each variable's IIA at the location already chosen, in each bin of lengths."""
    filled = [(span, x) for span, x in bins.items() if len(x.batch) and len(x.answered)]
    records = []
    for span, sample in track(filled, "Scoring by length", progress):
        # Long sequences have many scored positions each, or cost many times more for one.
        most = test.pairs // (8 if len(sample.answered) > 8 * len(sample.batch) else 2)
        size = _bases(test, sample, max(most, 8))
        own = test.resized(size, sample.first(max(2 * size, 64)))
        # A large model's steps are scored again only at the greatest lengths.
        again = variables if span == filled[-1][0] or not test.model.is_large else []
        scores = own.records(x for x in again if is_testable(own.data(x)))
        measured = agreement(test.model, sample, test.settings.seed)
        records.append(LengthRecord(lengths=span, behaviour=measured, scores=scores))
    return records


def _columns(experiment: Experiment, variables: list[Variable]) -> list[Sites]:
    active = experiment.active
    heads = [x for x in active if x.kind == "head"]
    layers = [tuple(own) for _, own in groupby(heads, key=lambda x: x.layer)]
    read = site_set(head for x in variables for head in x.heads)[:_HEADS_READ]
    inputs = [x for x in experiment.model.sites_of(*READS) if x.owner in read]
    singles = [(x,) for x in (*active, *([] if experiment.settings.brief else inputs))]
    return list(dict.fromkeys([*singles, *layers, *(x.location.sites for x in variables)]))
