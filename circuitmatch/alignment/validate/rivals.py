"""Rivals: other accounts of what a location holds, or of how the answers come about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from jaxtyping import Int

from circuitmatch.causal import Counterfactuals
from circuitmatch.causal.hypothesis import Steps
from circuitmatch.crasp import Trace, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.printer import format_step
from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.crasp.rewrite import edits, nearby_windows, shortened, with_children
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.probes.design import Design
from circuitmatch.probes.layers import commonest
from circuitmatch.probes.views import Matrix
from circuitmatch.report.records import RivalKind

Column = Int[np.ndarray, "cell"]

_MOST_VARIANTS = 24
_LETTERS = 5


@dataclass(frozen=True)
class Rival:
    kind: RivalKind
    text: str


GIVEN = Rival("token and position", "the token and the position alone")


def summaries(
    data: Counterfactuals, design: Design
) -> Iterator[tuple[Rival, Answers, Matrix | None]]:
    """What a location could hold in place of the steps: the outputs that this predicts under the
    interventions, and its values, unless a probe has nothing more to look for."""
    steps, program = design.steps, data.base.program
    is_table = any(len(program.step(x).indices) > 1 for x in steps)
    probed = not is_table and design.says_more_than(design.answers)
    probed = probed and not _only_exists(design.sample, steps)
    yield (
        Rival("answer", "the answer alone"),
        data.moved_answers,
        design.answers if probed else None,
    )
    for later in structure.readers(program, steps):
        values = design.values(later.name) if probed and len(later.indices) < 2 else None
        yield Rival("later step", f"{later.name} alone"), data.of([later.name]).answers, values
    if probed and (step := program.step(steps[0])).expr.steps and not step.expr.has(s.Count):
        inputs = [x.name for x in program.steps if x.name in step.expr.steps and len(x.indices) < 2]
        yield Rival("ingredients", "its ingredients alone"), data.answers, design.features(inputs)


def neighbours(data: Counterfactuals) -> Iterator[tuple[Rival, Counterfactuals]]:
    """The location holds the step with a range moved or a clause dropped, and so a swap moves
    the step only as far as it moves that."""
    (own,), base = data.interchanges, data.base
    here = np.flatnonzero(own.cells >= 0)
    for step in (base.trace.steps[x] for x in own.steps if not base.trace.steps[x].indices):
        variants = [*edits(step.expr, _moved_range), *edits(step.expr, shortened)]
        for expr in variants[:_MOST_VARIANTS]:
            values = base.trace[step.name].astype(np.int64)
            values[here] += own.source.trace.value(expr, Points.at(own.cells[here]))
            values[here] -= base.trace.value(expr, Points.at(here))
            run = data.trace.override({step.name: values > 0 if step.is_boolean else values})
            yield Rival("neighbour", format_step(replace(step, expr=expr))), replace(data, run=run)


def without_cancelling(sample: Sample, name: str) -> Iterator[tuple[Rival, Trace]]:
    """Runs with the same answers, in which a term that the step shares with others is constant."""
    step, trace = sample.program.step(name), sample.trace
    plain = [x for x in sample.program.steps if not x.indices]
    every = Points.at(np.arange(len(sample.answers)))
    terms = [x for x in dict.fromkeys(step.expr.walk()) if x != step.expr and not x.free]
    for term in terms[:_MOST_VARIANTS] if step in plain else ():
        sharing = [x for x in plain if term in x.expr.walk()]
        if len(sharing) < 2 or isinstance(term, s.Truth | s.Number):
            continue
        is_boolean = trace.value(term, Points.at(every.cells[:1])).dtype == bool
        for constant in (s.Truth(False), s.Truth(True)) if is_boolean else (s.Number(0),):
            new = {x.name: _substituted(x.expr, term, constant) for x in sharing}
            run = trace.override({x: trace.value(expr, every) for x, expr in new.items()})
            answers = sample.readout.answers_at(run, sample.answered)
            if np.array_equal(answers, sample.answers[sample.answered]):
                yield Rival("cancelling term", format_step(replace(step, expr=new[name]))), run


@dataclass(frozen=True)
class Table:
    """Values as a function of one feature and perhaps the token."""

    stride: int
    """The size of the vocabulary if the table also reads the current token, and else 0."""
    keys: Column
    values: Column

    def read(self, batch: Batch, feature: Column, own: Column) -> Column:
        """Where it has no entry, the program's own value stands."""
        keys = _keys(batch, feature, self.stride)
        row = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[row] == keys, self.values[row], own)


@dataclass(frozen=True)
class LookAlike:
    """Tables of one feature in place of some steps or, under the name None, of the answer."""

    feature: str
    tables: dict[str | None, Table]

    @property
    def steps(self) -> Steps:
        return tuple(filter(None, self.tables))

    @property
    def rival(self) -> Rival:
        token = "the token" * any(x.stride for x in self.tables.values())
        kind: RivalKind = GIVEN.kind if self.feature in ("", "the position") else "look-alike"
        return Rival(kind, " and ".join(filter(None, [token, self.feature])) + " alone")

    def answers(self, sample: Sample, features: dict[str, Column]) -> Answers:
        """At the sample's answered cells."""
        batch, feature = sample.batch, features[self.feature]
        if not self.steps:
            return self.tables[None].read(batch, feature, sample.answers)[sample.answered]
        values = {x: self.tables[x].read(batch, feature, sample.trace[x]) for x in self.steps}
        return sample.readout.answers_at(sample.trace.override(values), sample.answered)


def look_alikes(sample: Sample, variables: Sequence[Steps]) -> Iterator[LookAlike]:
    """Tables that give the answer, or steps of one variable, on every input of the sample.

    A variable's steps are replaced together. A rival that looked up one count of a difference would
    still count the other, and its win would not show that the model has no count.
    """
    features = simple_features(sample.batch, sample.batch)
    plain = ([x for x in steps if not sample.program.step(x).indices] for steps in variables)
    for targets in (_varying(sample, [None]), *(_varying(sample, names) for names in plain)):
        for feature, column in features.items():
            fitted = {name: _table(sample.batch, column, *x) for name, x in targets.items()}
            if tables := {name: x for name, x in fitted.items() if x}:
                yield LookAlike(feature, tables)


def _varying(sample: Sample, names: Sequence[str | None]) -> dict[str | None, tuple[Cells, Column]]:
    """Where each is needed, and its values there, unless those are all the same."""
    found = {}
    for name in names:
        cells = np.flatnonzero(sample.needs([name])) if name else sample.answered
        values = (sample.trace[name] if name else sample.answers)[cells]
        if np.any(values != values[:1]):
            found[name] = cells, values
    return found


def _table(batch: Batch, feature: Column, cells: Cells, values: Column) -> Table | None:
    for stride in (0, len(batch.vocab)):
        keys = _keys(batch, feature, stride)[cells]
        seen, first, row = np.unique(keys, return_index=True, return_inverse=True)
        # A table with about as many entries as cases has only memorised them.
        if 2 * len(seen) <= len(cells) and np.array_equal(values, values[first[row]]):
            return Table(stride, seen, values[first])
    return None


def simple_features(batch: Batch, real: Batch) -> dict[str, Column]:
    """What one head or an embedding can give, by name. Letters are the commonest of `real`."""
    counted, found = batch.position >= 1, {"": 0 * batch.place, "the position": batch.position}
    found |= {f"i % {modulus}": batch.position % modulus for modulus in (2, 3, 4)}
    for back in (1, 2):
        earlier = np.where(batch.position > back, np.roll(batch.symbols, back), -1)
        found[f"the token {back} back"] = earlier
    counts = {}
    for symbol in sorted(commonest(real.symbols[real.vocab.sigma[real.symbols]])[:_LETTERS]):
        marks = (batch.symbols == symbol) & counted
        total = np.cumsum(marks)
        counts[f"#{batch.vocab.tokens[symbol]}"] = (
            total - (total - marks)[batch.starts][batch.sequence]
        )
    return (
        found | counts | {f"{a} - {b}": counts[a] - counts[b] for a, b in combinations(counts, 2)}
    )


def _keys(batch: Batch, feature: Column, stride: int) -> Column:
    return feature * stride + batch.symbols if stride else feature


def _only_exists(sample: Sample, steps: Steps) -> bool:
    """Whether a count is only asked if it is zero. C-RASP has no other way to say "exists"."""
    step = sample.program.step(steps[-1])
    if step.indices or not isinstance(step.expr, s.Count):
        return False
    run = sample.trace.override({step.name: sample.trace[step.name].clip(max=1)})
    answers = sample.readout.answers_at(run, sample.answered)
    return np.array_equal(answers, sample.answers[sample.answers != UNDEFINED])


def _moved_range(expr: s.Expr) -> Iterator[s.Expr]:
    return iter(nearby_windows(expr) if isinstance(expr, s.Count) else ())


def _substituted(expr: s.Expr, old: s.Expr, new: s.Expr) -> s.Expr:
    children = [_substituted(x, old, new) for x in expr.children]
    return new if expr == old else with_children(expr, children)
