"""Finding the sites that behave most like some steps. It only ever sees the selection split."""

from collections.abc import Callable, Iterator
from itertools import groupby, permutations

import numpy as np

from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.settings import MARGIN, PASSES, TIE
from circuitmatch.sites import Site, Sites, site_set

_SURE_TIE = 0.004
_LEADERS = (1, 4, 8, 16)
_CLOSE_CASES = 3.5
_FEW = 12
_LATECOMERS = 6
_EXACT_SHAPLEY = 4
_SHAPLEY_ORDERS = 8


def find_sites(
    whole: Bench | None,
    narrow: Callable[[Sites], tuple[Bench, Sites]],
    steps: Steps,
    allowed: Sites,
) -> tuple[Bench | None, list[Sites]]:
    """The earliest site or set that passes, or failing that the closest miss among whole sites.

    Several are returned if they are as simple and score alike; the best is first.

    Later sites carry what earlier ones computed, hence the earliest. What components write is
    tried first, since a head's input is only where its result comes from, and embeddings last.
    `narrow` gives a bench that swaps only some directions, and the sites that have such.
    """

    def stage(site: Site) -> tuple[int, tuple[int, int]]:
        return 2 if site.kind in ("embed", "pos") else site.is_read, site.depth

    tried: list[Sites] = []
    for _, group in groupby(sorted(allowed, key=stage), key=stage):
        here = tuple(group)
        earlier = tuple(x for x in allowed if x.kind == "head" and x.depth < here[0].depth)
        found = list(_options(whole, steps, here, earlier)) if whole else []
        if whole and any(whole.strict(steps, sites) >= 1 - _SURE_TIE for sites in found):
            return whole, _simplest(whole, steps, found)
        bench, useful = narrow(here)
        if whole:
            # Heads that do nothing one at a time can still be picked out by a probe.
            found += _best_set(whole, steps, list(useful))
            tried += found
        narrowed = list(_options(bench, steps, useful, ()))
        best = max(bench.strictly(steps, narrowed).values(), default=0)
        if whole and any(
            whole.passes(steps, x) and _no_worse(whole, steps, x, best) for x in found
        ):
            return whole, _simplest(whole, steps, found)
        if best >= PASSES:
            return bench, _simplest(bench, steps, narrowed)
    return (whole, _simplest(whole, steps, tried)) if whole and tried else (None, [])


def among_leaders(bench: Bench, steps: Steps, ranked: list[Site]) -> Sites:
    """For a large model: ever larger sets of the leading heads, then of their keys and values."""
    tried: list[Sites] = []
    for kind in ("head", "kv"):
        own = [site for site in ranked if site.kind == kind]
        for size in _LEADERS if own else ():
            tried.append(site_set(own[:size]))
            if bench.passes(steps, tried[-1]):
                return tried[-1]
    return _simplest(bench, steps, tried)[0] if tried else ()


def leaner(bench: Bench, steps: Steps, sites: Sites) -> Sites:
    """Without the members that add next to nothing: any head leaks a little into the stream."""
    least = max(bench.strict(steps, sites) - TIE, (1 + PASSES) / 2)
    while len(sites) > 1:
        best = bench.best(steps, _one_fewer(sites))
        if bench.strict(steps, best) < least:
            break
        sites = best
    return sites


def shapley(bench: Bench, steps: Steps, sites: Sites, rng: np.random.Generator) -> dict[str, float]:
    """Each site's mean gain in agreement where the output changed, over the orders of adding it."""
    new = bench.pairs.counterfactual(steps)
    orders: list[tuple[int, ...]] = [
        tuple(rng.permutation(len(sites))) for _ in range(_SHAPLEY_ORDERS)
    ]
    if len(sites) <= _EXACT_SHAPLEY:
        orders = list(permutations(range(len(sites))))
    gains = np.zeros(len(sites))
    chains = [[site_set(sites[k] for k in x[:n]) for n in range(len(sites) + 1)] for x in orders]
    bench.prepare(x for growing in chains for x in growing)
    for order, growing in zip(orders, chains, strict=True):
        values = [(bench.outcome(x).answers == new.answers)[new.changed].mean() for x in growing]
        gains[list(order)] += np.diff(values)
    return {str(site): float(gain / len(orders)) for site, gain in zip(sites, gains, strict=True)}


def _options(bench: Bench, steps: Steps, here: Sites, earlier: Sites) -> Iterator[Sites]:
    """Sites of one depth alone and in sets, and with the heads before them."""
    yield from ((site,) for site in here)
    for kind in dict.fromkeys(site.kind for site in here if site.owner):
        yield from _best_set(bench, steps, [site for site in here if site.kind == kind])
    if earlier and here and here[0].kind == "head":
        yield from _best_set(bench, steps, [*earlier, *here])


def _best_set(bench: Bench, steps: Steps, sites: list[Site]) -> Iterator[Sites]:
    """Grow a set in the order of the sites' own effect on the logits, then drop idle members."""
    if len(sites) < 2:
        return
    bench.prepare((site,) for site in sites)
    ranked = sorted(sites, key=lambda site: -bench.outcome((site,)).recovered[steps])
    sizes = (
        {*range(2, 5), *(round(4 * 1.5**k) for k in range(1, 12))}
        if sites[0].kind == "head"
        else set()
    )
    grown = [site_set(ranked[:n]) for n in sorted({*sizes, len(sites)}) if n <= len(sites)]
    best = _simplest(bench, steps, grown)[0]
    # A set can fail only because one member holds another step, so a low score is still pruned
    # if the logits move.
    if max(bench.strict(steps, best), bench.outcome(best).recovered[steps]) >= MARGIN:
        best = _pruned(bench, steps, best, ranked)
    # A head that corrects the others moves the logits the wrong way alone, and so ranks last.
    while sites[0].kind == "head" and 2 * MARGIN <= bench.strict(steps, best) < 1 - _SURE_TIE:
        others = [x for x in ranked if x not in best and bench.moves_answers(x)][-_LATECOMERS:]
        better = bench.best(steps, [site_set([*best, site]) for site in others] or [best])
        if _no_worse(bench, steps, best, bench.strict(steps, better)):
            break
        best = _pruned(bench, steps, better, ranked)
    yield best
    if sites[0].kind == "head" and len(sites) <= _FEW and bench.strict(steps, best) < 1 - TIE:
        yield _whittled(bench, steps, site_set(sites), ranked)


def _whittled(bench: Bench, steps: Steps, sites: Sites, ranked: list[Site]) -> Sites:
    """From all the heads, drop the most harmful in turn: some only work together."""
    while len(sites) > 1 and bench.outcome(sites).recovered[steps] >= MARGIN:
        better = bench.best(steps, _one_fewer(sites))
        if bench.strict(steps, better) <= bench.strict(steps, sites) + _SURE_TIE:
            break
        sites = better
    return _pruned(bench, steps, sites, ranked) if bench.strict(steps, sites) >= MARGIN else sites


def _one_fewer(sites: Sites) -> Iterator[Sites]:
    return (tuple(x for x in sites if x != site) for site in sites)


def _pruned(bench: Bench, steps: Steps, sites: Sites, ranked: list[Site]) -> Sites:
    top = bench.strict(steps, sites)
    for site in reversed(ranked):
        rest = tuple(other for other in sites if other != site)
        if rest and rest != sites and _no_worse(bench, steps, rest, top):
            sites, top = rest, max(top, bench.strict(steps, rest))
    return sites


def _simplest(bench: Bench, steps: Steps, options: list[Sites]) -> list[Sites]:
    scores = bench.strictly(steps, options)
    close = [sites for sites in options if _no_worse(bench, steps, sites, max(scores.values()))]
    least = min(map(_size, close))
    return sorted({x: None for x in close if _size(x) == least}, key=lambda x: -scores[x])


def _size(sites: Sites) -> tuple[bool, int, int]:
    return sites[0].is_read, len(sites), sum(len(site.parts) for site in sites)


def _no_worse(bench: Bench, steps: Steps, sites: Sites, best: float) -> bool:
    """Near a perfect score a small gap is a large share of the errors, but any head can tip two
    or three close cases."""
    tie = min(TIE, max(_SURE_TIE + (1 - best) / 2, _CLOSE_CASES / bench.fewest_cases(steps)))
    score = bench.strict(steps, sites)
    return score >= best - tie and (score >= PASSES or best < PASSES)
