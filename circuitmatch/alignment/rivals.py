"""Setting two programs against each other, where they predict different things of a model."""

from dataclasses import replace
from itertools import combinations, pairwise
from typing import Literal

import numpy as np
from pydantic import BaseModel

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.behaviour import model_answers
from circuitmatch.alignment.counterfactuals import Pairs
from circuitmatch.alignment.findings import Placement
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.pairs import CANDIDATES_PER_PAIR, candidates
from circuitmatch.alignment.ranges import Ranges
from circuitmatch.alignment.records import Mismatch, Report, Verdict
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.settings import MIN_SEQUENCES
from circuitmatch.alignment.statistics import wilson
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.errors import InputError
from circuitmatch.sites import names

FORMAT = 1

ORDER: tuple[Verdict, ...] = ("implements", "partly", "inconclusive", "differs", "disagrees")


class Test(BaseModel):
    """Inputs or interventions on which two programs predict different outputs."""

    kind: Literal["answers", "interchange"]
    sites: list[str] = []
    steps: tuple[list[str], list[str]] = ([], [])
    """What each program has that fits those sites best. Empty: it expects no change."""
    sequences: int
    wins: tuple[int, int]
    """The inputs on which the model sides with each."""

    @property
    def winner(self) -> int | None:
        """It must take most of the inputs, including those where the model follows neither."""
        enough = self.sequences >= MIN_SEQUENCES
        return next(
            (k for k in (0, 1) if enough and wilson(self.wins[k], self.sequences)[0] > 0.5), None
        )


class Duel(BaseModel):
    programs: tuple[str, str]
    winner: str | None
    """None if the data cannot separate them."""
    summary: str
    tests: list[Test]


class Rank(BaseModel):
    rank: int = 1
    """From 1. Programs with one verdict share a rank if the data cannot separate them."""
    program: str
    verdict: Verdict
    score: float
    """Agreement times alignment."""
    agreement: float
    alignment: float | None
    counterexamples: list[Mismatch]
    """The shortest inputs found, given or made up, on which model and program differ."""


class Comparison(BaseModel):
    format: int = FORMAT
    ranking: list[Rank]
    duels: list[Duel]


def rank(analyses: dict[str, Analysis], reports: dict[str, Report]) -> Comparison:
    """By duels lost, then by verdict, then by score to one decimal, then the shorter first."""
    duels = [_duel(a, b, analyses[a], analyses[b]) for a, b in combinations(analyses, 2)]
    ranking = []
    for name, report in reports.items():
        made_up = report.counterexamples.shortest if report.counterexamples else []
        found = {x.input: x for x in (*report.behaviour.mismatches, *made_up)}
        ranking.append(
            Rank(
                program=name,
                verdict=report.verdict,
                score=report.behaviour.agreement * (report.alignment or 0),
                agreement=report.behaviour.agreement,
                alignment=report.alignment,
                counterexamples=sorted(found.values(), key=lambda x: len(x.input.split()))[:5],
            )
        )

    def lost(name: str) -> int:
        return sum(name in x.programs and x.winner not in (None, name) for x in duels)

    def standing(x: Rank) -> tuple[int, int, float]:
        return lost(x.program), ORDER.index(x.verdict), -round(x.score, 1)

    # Where no step is found, the answers are all that there is to go by.
    ranking.sort(
        key=lambda x: (standing(x), -round(x.agreement, 2), analyses[x.program].program.size)
    )
    won = [set(x.programs) for x in duels if x.winner]
    for place, (above, x) in enumerate(pairwise(ranking), 2):
        is_tie = standing(above) == standing(x) and {above.program, x.program} not in won
        x.rank = above.rank if is_tie else place
    return Comparison(ranking=ranking, duels=duels)


def _duel(first: str, second: str, one: Analysis, other: Analysis) -> Duel:
    ours, theirs = one.inputs.report, other.inputs.report
    if (ours.readout.mode, ours.batch.vocab) != (theirs.readout.mode, theirs.batch.vocab):
        raise InputError(f"{first} and {second} must have the same vocabulary and kind of score")
    cells = ours.answered
    given, sequence = model_answers(one.models[0], ours), ours.batch.sequence[cells]
    tests = [_tally("answers", given, ours.answers[cells], theirs.answers[cells], sequence)]
    for side, (own, rival) in enumerate(((one, other), (other, one))):
        places = (x.credited for x in own.findings.values() if x.is_evidence)
        for place in {(x.sites, x.steps if x.within else ()): x for x in places if x}.values():
            test = _intervene(place, rival)
            test.wins = (test.wins[side], test.wins[1 - side])
            test.steps = (test.steps[side], test.steps[1 - side])
            tests.append(test)
    # A model that gives one program's answers does not run the other, whatever is inside it.
    winners = {x.winner for x in (tests if tests[0].winner is None else tests[:1])} - {None}
    if len(winners) == 1:
        test = max(
            (x for x in tests if x.winner in winners),
            key=lambda x: (x.kind == "answers", max(x.wins)),
        )
        winner = (first, second)[test.winner or 0]
        where = f"swapping {' + '.join(test.sites)}" if test.sites else "their answers"
        summary = (
            f"{winner} fits better than {second if winner == first else first}: where they "
            f"differ on {where}, the model follows it on {max(test.wins):,} of "
            f"{test.sequences:,} inputs."
        )
        return Duel(programs=(first, second), winner=winner, summary=summary, tests=tests)
    cause = (
        "each fits some sites better" if winners else "the model follows neither where they differ"
    )
    if not winners and all(x.sequences < MIN_SEQUENCES for x in tests):
        cause = "hardly any input or intervention was found on which they differ"
    summary = f"The data cannot separate {first} and {second}: {cause}."
    return Duel(programs=(first, second), winner=None, summary=summary, tests=tests)


def _intervene(place: Placement, rival: Analysis) -> Test:
    """The rival gets whichever of its steps fit these sites best on the selection split."""
    experiment, settings = place.experiment, place.experiment.settings
    options: list[Steps] = [(), *(x for own in rival.experiments for x in own.testable)]
    select = (
        experiment.select.narrowed(place.within[0].basis) if place.within else experiment.select
    )
    seen = select.outcome(place.sites).answers
    chosen = replace(select.pairs, real=Ranges(rival.inputs.select))
    steps = max(options, key=lambda x: np.sum(_forecast(chosen, x, select.pairs) == seen))

    pool, rng = experiment.drawn[1].real.pool, settings.rng("rivals")
    drawn = candidates(
        pool, experiment.pairing, CANDIDATES_PER_PAIR * settings.pairs, [place.steps], rng
    )

    def forecasts(pairs: Pairs) -> tuple[Answers, Answers]:
        theirs = replace(pairs, real=Ranges(rival.inputs.report))
        return _forecast(pairs, place.steps, pairs), _forecast(theirs, steps, pairs)

    telling = np.bincount(drawn.pair[_differ(*forecasts(drawn))], minlength=len(drawn))
    rows = np.sort(rng.permutation(np.flatnonzero(telling))[: settings.pairs])
    test = Test(kind="interchange", sequences=0, wins=(0, 0))
    if len(rows):
        pairs = drawn.take(rows)
        bench = Bench(experiment.models[0], pairs, [], settings.seed)
        bench.bases = select.bases
        test = _tally(
            "interchange", bench.outcome(place.sites).answers, *forecasts(pairs), pairs.sequence
        )
    return test.model_copy(
        update={"sites": names(place.sites), "steps": (list(place.steps), list(steps))}
    )


def _forecast(pairs: Pairs, steps: Steps, like: Pairs) -> Answers:
    """The counterfactual at the cells that `like` scores."""
    answers = np.full(len(pairs.paired), UNDEFINED)
    new = pairs.counterfactual(steps)
    answers[pairs.cells] = np.where(new.out_of_range, UNDEFINED, new.answers)
    return answers[like.cells]


def _differ(one: Answers, other: Answers) -> np.ndarray:
    return (one != other) & (one != UNDEFINED) & (other != UNDEFINED)


def _tally(
    kind: Literal["answers", "interchange"],
    given: Answers,
    one: Answers,
    other: Answers,
    sequence: np.ndarray,
) -> Test:
    cases = _differ(one, other)
    total, *hits = (
        np.bincount(sequence[cases], x[cases]) for x in (cases, given == one, given == other)
    )
    first, second = (int(np.count_nonzero(2 * x > total)) for x in hits)
    return Test(kind=kind, sequences=int(np.sum(total > 0)), wins=(first, second))
