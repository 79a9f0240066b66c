"""Programs that a user gives as rivals, set against each other where they predict otherwise."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, pairwise, product

import numpy as np

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.specificity import edited_inputs
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.errors import InputError
from circuitmatch.experiment.contests import Tally
from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.criteria import AGREEMENT_DIGITS, FEWEST_SEQUENCES, SCORE_DIGITS
from circuitmatch.experiment.hypothesis import Steps, Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.split import Split
from circuitmatch.records.base import ORDER
from circuitmatch.records.comparison import Comparison, Duel, DuelTest, Rank
from circuitmatch.records.report import Report
from circuitmatch.sites import names


def rank(analyses: dict[str, Analysis], reports: dict[str, Report]) -> Comparison:
    """Rank by duels lost, then by verdict, then by the rounded score, then the shorter first."""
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
        return lost(x.program), ORDER.index(x.verdict), -round(x.score, SCORE_DIGITS)

    # Where no step is found, the answers are all that there is to go by.
    ranking.sort(
        key=lambda x: (
            standing(x),
            -round(x.agreement, AGREEMENT_DIGITS),
            analyses[x.program].program.size,
        )
    )
    won = [set(x.programs) for x in duels if x.winner]
    for place, (above, x) in enumerate(pairwise(ranking), 2):
        is_tie = standing(above) == standing(x) and {above.program, x.program} not in won
        x.rank = above.rank if is_tie else place
    return Comparison(ranking=ranking, duels=duels)


def _duel(first: str, second: str, one: Analysis, other: Analysis) -> Duel:
    ours, theirs = one.test.sample, other.test.sample
    if len({(x.readout.mode, x.readout.names, x.batch.vocab) for x in (ours, theirs)}) > 1:
        raise InputError(
            f"{first} and {second} must have the same vocabulary, classes and kind of score"
        )
    tests = list(_on_inputs(one.test, other.test))
    for side, (own, rival) in enumerate(((one, other), (other, one))):
        for variable in _contested(own, rival):
            tests.append(test := _intervene(variable, own, rival))
            test.wins = (test.wins[side], test.wins[1 - side])
            test.steps = (test.steps[side], test.steps[1 - side])
    # A model that gives one program's answers does not run the other, whatever is inside it.
    decisive = [x for x in tests if _winner(x) is not None]
    if _winner(tests[0]) is not None:
        decisive = decisive[:1]
    if len({_winner(x) for x in decisive}) != 1:
        summary = f"The data cannot separate {first} and {second}: {_why_tied(tests)}."
        return Duel(programs=(first, second), winner=None, summary=summary, tests=tests)
    best = max(decisive, key=lambda x: max(x.wins))
    winner, loser = (second, first) if _winner(best) else (first, second)
    where = {"answers": "their answers", "edits": "inputs with one letter changed"}
    summary = (
        f"{winner} fits better than {loser}: where they differ on "
        f"{where.get(best.kind, 'swapping ' + ' + '.join(best.sites))}, the model follows it on "
        f"{max(best.wins):,} of {best.sequences:,} inputs."
    )
    return Duel(programs=(first, second), winner=winner, summary=summary, tests=tests)


def _winner(test: DuelTest) -> int | None:
    return Tally(test.sequences, *test.wins).winner


def _why_tied(tests: list[DuelTest]) -> str:
    if any(_winner(x) is not None for x in tests):
        return "each fits better in some tests"
    if all(x.sequences < FEWEST_SEQUENCES for x in tests):
        return "hardly any input or intervention was found on which they differ"
    return "the model follows neither where they differ"


def _contested(own: Analysis, rival: Analysis) -> Iterator[Variable]:
    """Yield the variables that are evidence. One that needs more context than the rival's at the
    same sites is also tested in the rival's, since its own context hides their difference."""
    ours, theirs = (
        dict.fromkeys(x.credited for x in y.findings.values() if x.credited and x.is_evidence)
        for y in (own, rival)
    )
    yield from ours
    for x, y in product(ours, theirs):
        if x.location.sites == y.location.sites and {*y.location.context} < {*x.location.context}:
            yield x.given(y.location.context)


def _on_inputs(one: Experiment, other: Experiment) -> Iterator[DuelTest]:
    """Yield the tests on the inputs as they are, and with one letter changed."""
    for kind, sample in (("answers", one.sample), ("edits", edited_inputs(one))):
        first, second = (
            x.split.ranges.answers(x.sample.of(sample.batch))[sample.answered] for x in (one, other)
        )
        tally = Tally.of(Scorer(one.model, sample).answers, first, second, sample.sequence)
        wins = tally.first, tally.second
        yield DuelTest.model_validate({"kind": kind, "sequences": tally.cases, "wins": wins})


def _intervene(variable: Variable, own: Analysis, rival: Analysis) -> DuelTest:
    """Swap a location. The rival gets those of its steps that fit best on the selection split."""
    placed = (x.overridden(rival.program) for x in rival.hypothesis.variables)
    options = dict.fromkeys([(), *placed, *((x.name,) for x in rival.program.steps)])
    selection = Experiment(own.selection)
    (seen,), data = selection.outcomes([variable]), selection.data(variable)
    steps = max(options, key=lambda x: np.sum(_forecast(data, x, rival.selection) == seen.answers))
    (seen,), data = own.test.outcomes([variable]), own.test.data(variable)
    ours = np.where(data.valid, data.answers, UNDEFINED)
    tally = Tally.of(seen.answers, ours, _forecast(data, steps, rival.test.split), data.unit)
    return DuelTest(
        kind="interchange",
        sites=names(variable.location.sites),
        steps=(list(variable.steps), list(steps)),
        sequences=tally.cases,
        wins=(tally.first, tally.second),
    )


def _forecast(data: Counterfactuals, steps: Steps, rival: Split) -> Answers:
    """Return the rival's outputs when these of its steps are set at and from the same cells."""
    (own,), base = data.interchanges, rival.sample.of(data.base.batch)
    swap = Interchange(steps, rival.sample.of(own.source.batch), own.cells)
    theirs = replace(data, base=base, ranges=rival.ranges, interchanges=(swap,))
    answers = np.full(len(own.cells), UNDEFINED)
    answers[base.answered] = np.where(theirs.valid, theirs.answers, UNDEFINED)
    return answers[data.base.answered]
