"""The test of specificity: contests with rivals, where they predict otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.settings import HOLDS, HOLDS_SOME, READ_BETTER
from circuitmatch.alignment.validate import rivals
from circuitmatch.alignment.validate.behaviour import model_answers
from circuitmatch.alignment.validate.rivals import Rival
from circuitmatch.alignment.variables import idle
from circuitmatch.causal import Variable, iia
from circuitmatch.causal.hypothesis import Steps
from circuitmatch.causal.metric import MIN_SEQUENCES, PASSES, Numbers, beats
from circuitmatch.crasp import Program, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.rewrite import by_one, neighbours, own_count, shortened, whole_of
from circuitmatch.crasp.sample import Sample
from circuitmatch.report.records import Contest, NearMiss

_MOST_NEAR_MISSES = 200
_SCREENING_SEQUENCES = 32
_MOST_EDITED = 2_048
_DELETED = 0.25
_EXACT = 1e-4


def tally(given: Answers, one: Answers, other: Answers, sequence: Numbers) -> tuple[int, int, int]:
    """The sequences on which two predictions differ, and those where the model sides with each."""
    cases = (one != other) & (one != UNDEFINED) & (other != UNDEFINED)
    total, first, second = (
        np.bincount(sequence[cases], x[cases]) for x in (cases, given == one, given == other)
    )
    return int(np.sum(total > 0)), int(np.sum(2 * first > total)), int(np.sum(2 * second > total))


def contests(experiment: Experiment, variable: Variable) -> Iterator[Contest]:
    """Those that concern what the variable's location holds."""
    return chain(_against_summaries(experiment, variable), _against_variants(experiment, variable))


def _against_summaries(experiment: Experiment, variable: Variable) -> Iterator[Contest]:
    """Does the location hold the variable, or only something that follows from it?

    Where no interchange tells the two apart, a probe must read more than the rival gives.
    """
    program, steps = experiment.program, variable.steps
    if variable.overridden(program) != steps:
        # Swapping a body that is made of tokens and positions only edits the input.
        body = program.step(steps[0]).expr.children[0]
        live = (x for x in body.steps if not idle(experiment, (x,)))
        counts = any(structure.uses(program, x, s.Count) for x in live)
        if not counts and not isinstance(body, s.IsToken):
            yield _counted(steps, rivals.GIVEN, "interventions", (0, 0, 0), must_win=True)
        return
    data, design = experiment.data(variable), experiment.design(steps)
    for rival, answers, values in rivals.summaries(data, design):
        contest = _intervened(experiment, variable, rival, answers)
        if contest.outcome != "not separable":
            yield contest
        elif values is not None and design.says_more_than(values):
            read = max(1 - experiment.encoder(variable).unread(design.known(values)), 0)
            result = _outcome(read >= HOLDS, read < HOLDS_SOME)
            yield _contest(steps, rival, "probe", result, len(values), (read, 1 - read), True)


def _against_variants(experiment: Experiment, variable: Variable) -> Iterator[Contest]:
    """Does the location hold the variable, or one that is written a little differently?"""
    # The context may supply a current token that the sites leave out of a count. It may not hide
    # one that they put in, so a count that stops short of it also meets sources with other tokens.
    counts = (own_count(experiment.program.step(x)) for x in variable.steps)
    is_short = any(x and x.near == 1 for x in counts)
    context = tuple(x for x in variable.location.context if x != "token" or not is_short)
    free = replace(variable, location=replace(variable.location, context=context))
    found: dict[Rival, Contest] = {}
    for tried in dict.fromkeys([variable, free]):
        for rival, data in rivals.neighbours(experiment.data(tried)):
            contest = _intervened(experiment, tried, rival, data.answers)
            if contest.outcome == "lost":
                # To win, a neighbour must pass as a hypothesis of its own.
                if iia(data, experiment.outcomes([tried])[0].answers) >= PASSES:
                    found[rival] = contest
            elif contest.cases and (contest.outcome == "won" or tried is variable):
                found.setdefault(rival, contest)
    yield from found.values()
    # The unnamed terms of a weighted count claim nothing apart from their sum.
    for name in (x for x in variable.steps if whole_of(x) == x):
        for rival, run in rivals.without_cancelling(experiment.sample, name):
            design, encoder = experiment.design(variable.steps), experiment.encoder(variable)
            both = design.values(name), design.values_in(run, name, design.cells)
            if np.ptp(both[1]) and not np.array_equal(*both):
                own, other = (max(encoder.unread(design.known(), x), _EXACT) for x in both)
                result = _outcome(own * READ_BETTER <= other, other * READ_BETTER <= own)
                support = max(1 - own, 0), max(1 - other, 0)
                yield _contest(variable.steps, rival, "probe", result, len(both[0]), support, True)


def against_look_alikes(experiment: Experiment, variables: Sequence[Steps]) -> Iterator[Contest]:
    """Rivals that match the program on every given input part from it when a token is changed."""
    sample, program = experiment.sample, experiment.program
    names = tuple(chain(*variables))
    if not (tables := list(rivals.look_alikes(sample, variables))):
        return
    edited = edited_inputs(experiment)
    cells, features = edited.answered, rivals.simple_features(edited.batch, sample.batch)
    given = model_answers(experiment.model, edited)
    own = experiment.sampler.ranges.answers(edited)[cells]
    for table in tables:
        counts = tally(given, own, table.answers(edited, features), edited.batch.sequence[cells])
        # Any model has token and position, so a count that they give must be seen to be counted.
        lineage = (x for name in table.steps for x in program.lineage(name))
        counted = any(x.name in names and structure.counts_tokens(program, x) for x in lineage)
        must_win = (counted and table.rival.kind == rivals.GIVEN.kind) or counts[0] >= MIN_SEQUENCES
        if counts[0] or must_win:
            yield _counted(table.steps or names, table.rival, "edited inputs", counts, must_win)


def near_miss(written: Program, experiments: Sequence[Experiment]) -> NearMiss | None:
    """The program one edit away that fits the model best, if any fits better than this one.

    Such a program can agree almost everywhere, so every input of every split is used.
    """
    first, batches = experiments[0].sample, [x.sample.batch for x in experiments]
    sample = first.of(sum(batches[1:], batches[0]))
    given, own = np.concatenate([x.answers for x in experiments]), sample.answers[sample.answered]
    sequence = sample.batch.sequence[sample.answered]
    if not len(wrong := np.unique(sequence[given != own])[:_SCREENING_SEQUENCES]):
        return None
    few, on_few = sample.of(sample.batch.take(wrong)), np.isin(sequence, wrong)

    def answers(variant: Program, on: Sample) -> Answers:
        readout = Readout.of(variant, experiments[0].model.n_logits, on.readout.mode)
        return readout.answers_at(variant.run(on.batch), on.answered)

    best, most = None, np.sum(own == given)
    for variant in chain(
        *(islice(neighbours(written, x), _MOST_NEAR_MISSES) for x in (by_one, shortened))
    ):
        if np.sum(answers(variant.program, few) == given[on_few]) > np.sum((own == given)[on_few]):
            other = answers(variant.program, sample)
            if (hits := np.sum(other == given)) > most:
                cases, _, followed = tally(given, own, other, sequence)
                about = {"agreement": hits / len(given), "sequences": cases, "followed": followed}
                best, most = NearMiss(line=variant.line, **about), hits
    return best


def edited_inputs(experiment: Experiment) -> Sample:
    """Inputs with one letter replaced by another that the inputs have, or now and then deleted."""
    real, rng = experiment.sample.batch, experiment.rng("edits")
    batch = real.take(
        np.resize(rng.permutation(len(real)), min(4 * experiment.pairs, _MOST_EDITED))
    )
    letters, symbols = np.unique(real.symbols[real.vocab.sigma[real.symbols]]), batch.symbols.copy()
    marks = np.where(real.vocab.sigma[symbols], rng.random(len(symbols)), np.inf)
    cells = np.flatnonzero(
        marks <= np.minimum.reduceat(marks, batch.starts).clip(max=1)[batch.sequence]
    )
    if len(letters) > 1:
        moved = np.searchsorted(letters, symbols[cells]) + rng.integers(1, len(letters), len(cells))
        symbols[cells] = letters[moved % len(letters)]
    gone = cells[(rng.random(len(cells)) < _DELETED) & (batch.lengths[batch.sequence[cells]] > 1)]
    lengths = batch.lengths - np.bincount(batch.sequence[gone], minlength=len(batch))
    batch = replace(batch, symbols=np.delete(symbols, gone), lengths=lengths)
    edited = experiment.sample.of(batch.distinct())
    return edited if len(edited.answered) else experiment.sample


def _intervened(
    experiment: Experiment, variable: Variable, rival: Rival, answers: Answers
) -> Contest:
    data, (outcome,) = experiment.data(variable), experiment.outcomes([variable])
    counts = tally(
        outcome.answers, np.where(data.valid, data.answers, UNDEFINED), answers, data.unit
    )
    return _counted(variable.steps, rival, "interventions", counts, must_win=False)


def _counted(
    steps: Steps, rival: Rival, by: str, counts: tuple[int, int, int], must_win: bool
) -> Contest:
    cases, own, other = counts
    result = _outcome(beats(own, other, cases), beats(other, own, cases))
    support = own / max(cases, 1), other / max(cases, 1)
    return _contest(steps, rival, by, result, cases, support, must_win)


def _outcome(won: bool, lost: bool) -> str:
    return "won" if won else "lost" if lost else "not separable"


def _contest(steps: Steps, rival: Rival, *values: object) -> Contest:
    fields = zip(("by", "outcome", "cases", "support", "must_win"), values, strict=True)
    return Contest.model_validate(dict(fields, steps=steps, kind=rival.kind, rival=rival.text))
