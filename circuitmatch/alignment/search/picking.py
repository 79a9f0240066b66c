"""Picking one variable's location among its options."""

from collections.abc import Callable, Iterator

from circuitmatch.alignment.search.candidates import Candidates
from circuitmatch.alignment.search.racing import first_of_best
from circuitmatch.experiment.criteria import CLEAR_PASS, MARGIN, PASSES, TIE
from circuitmatch.experiment.hypothesis import Variable


def best_of(candidates: Candidates, options: Iterator[Variable]) -> Variable | None:
    """Return the first option that is about as good as any that passes, or else as any other."""
    race, scores = candidates.race, dict[Variable, float]()
    for option in options:
        scores |= race.fine([option])
        if scores[option] >= 1 - TIE and candidates.passes(option):
            break
    if passing := {x: scores[x] for x in scores if candidates.passes(x)}:
        return first_of_best(passing)
    if not scores:
        return None
    scores = race.usual.iias(x for x in scores if scores[x] >= max(scores.values()) - MARGIN)
    # Misses were measured on few bases, so any within the best one's interval is as good.
    best = race.usual.estimate(max(scores, key=scores.__getitem__))
    return next(x for x in scores if scores[x] >= min(best.low, max(scores.values())))


def will_pass(candidates: Candidates, option: Variable) -> bool:
    """Return whether it passes with so much room that it should on the test split too."""
    if not candidates.passes(option):
        return False
    race = candidates.race
    experiment = race.usual.larger if race.is_unsettled(option) else race.usual
    estimate = experiment.estimate(option)
    return estimate.value >= CLEAR_PASS or estimate.low >= PASSES.level + TIE


def or_learned(
    candidates: Candidates,
    best: Variable | None,
    learned: Iterator[Variable],
    will_do: Callable[[Variable], bool],
) -> Variable | None:
    """Return the first learned location that will do, or else the best of them and `best`.

    Learned directions must beat their rivals even to be the closest miss, since a fit can follow
    any step some of the way. If their heads will do whole, those are taken.
    """
    for option in filter(candidates.is_specific, learned):
        if found := next(filter(will_do, [*candidates.whole_of(option), option]), None):
            return found
        best = better_of(candidates, best, option)
    return best


def better_of(
    candidates: Candidates, one: Variable | None, other: Variable | None, lead: float = 0.0
) -> Variable | None:
    """Return the one that passes, or else the first, unless the other's IIA is over `lead` more."""
    if one is None or other is None:
        return one or other
    scores = candidates.race.fine([one, other])
    return max(scores, key=lambda x: (candidates.passes(x), scores[x] + lead * (x == one)))
