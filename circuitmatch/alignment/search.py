"""Finding the sites that behave most like some steps. It only ever sees the selection split."""

from collections.abc import Iterator
from itertools import groupby, permutations

import numpy as np

from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.settings import MARGIN, PASSES, TIE
from circuitmatch.sites import Site, Sites, site_set

_EXACT_SHAPLEY = 4
_SHAPLEY_ORDERS = 8


def find_sites(bench: Bench, steps: Steps, allowed: Sites) -> Sites:
    """The earliest site or set that passes, or failing that the closest miss.

    Later sites carry what earlier ones computed, hence the earliest. What components write is
    tried before what heads read, since a head's input is only where its result comes from.
    """
    written = [site for site in allowed if not site.is_read]
    read = [site for site in allowed if site.is_read]
    tried: list[Sites] = []
    for options in (*_by_depth(bench, steps, written), *_by_depth(bench, steps, read)):
        found = list(options)
        tried += found
        if found and max(bench.strict(steps, sites) for sites in found) >= PASSES:
            return _simplest(bench, steps, found)
    return _simplest(bench, steps, tried) if tried else ()


def shapley(bench: Bench, steps: Steps, sites: Sites, rng: np.random.Generator) -> dict[str, float]:
    """Each site's mean gain in agreement where the output changed, over the orders of adding it."""
    new = bench.pairs.counterfactual(steps)
    orders: list[tuple[int, ...]] = [
        tuple(rng.permutation(len(sites))) for _ in range(_SHAPLEY_ORDERS)
    ]
    if len(sites) <= _EXACT_SHAPLEY:
        orders = list(permutations(range(len(sites))))
    gains = np.zeros(len(sites))
    for order in orders:
        growing = (site_set(sites[k] for k in order[:n]) for n in range(len(sites) + 1))
        values = [(bench.outcome(x).answers == new.answers)[new.changed].mean() for x in growing]
        gains[list(order)] += np.diff(values)
    return {str(site): float(gain / len(orders)) for site, gain in zip(sites, gains, strict=True)}


def _by_depth(bench: Bench, steps: Steps, sites: list[Site]) -> Iterator[Iterator[Sites]]:
    """The options that end at each depth in turn. Nothing is run until they are asked for."""

    def options(here: list[Site]) -> Iterator[Sites]:
        yield from ((site,) for site in here)
        for kind in dict.fromkeys(site.kind for site in here if site.owner):
            yield from _best_set(bench, steps, [site for site in here if site.kind == kind])
        if here[0].kind == "head":
            so_far = [site for site in sites if site.kind == "head" and site.depth <= here[0].depth]
            if len(so_far) > len(here):
                yield from _best_set(bench, steps, so_far)

    for _, here in groupby(sorted(sites), key=lambda site: site.depth):
        yield options(list(here))


def _best_set(bench: Bench, steps: Steps, sites: list[Site]) -> Iterator[Sites]:
    """Grow a set in the order of the sites' own effect on the logits, then drop idle members."""
    if len(sites) < 2:
        return
    ranked = sorted(sites, key=lambda site: -bench.outcome((site,)).recovered[steps])
    sizes = (
        {*range(2, 5), *(round(4 * 1.5**k) for k in range(1, 12))}
        if sites[0].kind == "head"
        else set()
    )
    grown = [site_set(ranked[:n]) for n in sorted({*sizes, len(sites)}) if n <= len(sites)]
    best = _simplest(bench, steps, grown)
    top = bench.strict(steps, best)
    # A set can fail only because one member holds another step, so a low score is still pruned
    # if the logits move.
    if top >= MARGIN or bench.outcome(best).recovered[steps] >= MARGIN:
        for site in reversed(ranked):
            rest = tuple(other for other in best if other != site)
            if rest and rest != best and _no_worse(bench.strict(steps, rest), top):
                best, top = rest, max(top, bench.strict(steps, rest))
    yield best


def _simplest(bench: Bench, steps: Steps, options: list[Sites]) -> Sites:
    scores = {sites: bench.strict(steps, sites) for sites in options}
    close = [sites for sites in options if _no_worse(scores[sites], max(scores.values()))]
    return min(close, key=lambda x: (x[0].is_read, len(x), _parts(x), -scores[x]))


def _parts(sites: Sites) -> int:
    return sum(len(site.parts) for site in sites)


def _no_worse(score: float, best: float) -> bool:
    return score >= best - TIE and (score >= PASSES or best < PASSES)
