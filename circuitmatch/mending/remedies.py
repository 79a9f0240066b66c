"""The remedies, from the mildest on. Each is made and judged on the selection split alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from circuitmatch.crasp import structure
from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.positions import nearer
from circuitmatch.diagnosis.suspects import exact
from circuitmatch.experiment import gaps
from circuitmatch.experiment.criteria import CLEAR_LOSS, SHORT_LOSS
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.sizes import REPAIRING, TUNING, multiplications
from circuitmatch.mending import guidance, tables
from circuitmatch.mending.choosing import Remedy, Tried
from circuitmatch.mending.journal import Journal
from circuitmatch.mending.lessons import Source, Syllabus
from circuitmatch.mending.originals import Original
from circuitmatch.mending.tracing import Tracing
from circuitmatch.mending.tuning import BATCH, LESSON, Course, Tuner
from circuitmatch.models import Model
from circuitmatch.models.adjusting import (
    Adjustment,
    Sharper,
    SlidingWindow,
    adjusted,
    has_table,
    reads_distances,
)
from circuitmatch.models.importers.stored import Weights
from circuitmatch.progress import Progress
from circuitmatch.records.diagnosis import Factor
from circuitmatch.records.mending import AS_IT_IS, BASELINE

_STEPS = 400
_MOST_STEPS = 3_000
_RATE = 7e-3
_RELEARNING_RATE = 5e-2
"""For a model that must learn to read its windows from a new table."""
_BY_GAPS: tuple[Factor, ...] = ("position ids", "distances")
_BY_LENGTH: tuple[Factor, ...] = ("keys", "counts")
_TABLE, _TOKENS = "pos.weight", "tok_embed.weight"


@dataclass(frozen=True)
class Workshop:
    """`short` and `longer` are inputs of the selection split that `source` never draws."""

    model: Model
    original: Original
    trace: Callable[[], Tracing]
    source: Source
    short: Sample
    longer: Sequence[Sample]
    variables: Sequence[Variable]
    trained: int
    """The most tokens in a training input."""
    reach: int
    """The most tokens that the model is to be mended for."""
    seed: int
    journal: Journal
    progress: Progress

    def climb(self, every: bool) -> list[Tried]:
        """Try remedies until one mends the weights, and then train plainly for as long.

        With `every`, each kind of cause gets a remedy of its own, so that they can be compared.
        """
        untrained, trained = [self.as_it_is, *self.without_training()], list[Tried]()
        may_grow = self.source.max_length > self.source.trained

        def is_mended() -> bool:
            return any(x.is_enough and not x.remedy.adjustment for x in (*untrained, *trained))

        if every or not is_mended():
            trained.append(self.at_training_lengths())
        if may_grow and (not is_mended() or (every and not self._has_positions)):
            trained.append(self.on_longer_inputs(self._has_positions))
        if not is_mended():
            trained.append(self._for_more_steps(trained[-1].remedy))
        if may_grow and every and self._has_positions:
            trained.append(self.on_longer_inputs(has_gaps=False))
        baseline = self.plainly(max((x.remedy.steps for x in trained), default=_STEPS))
        return [*untrained, baseline, *trained]

    @cached_property
    def as_it_is(self) -> Tried:
        remedy = Remedy(AS_IT_IS, "The model as it was given.", self.original.weights)
        return Tried(remedy, self.model, self._score(self.model), True)

    def without_training(self) -> Iterator[Tried]:
        skeleton = self.tracing.skeleton
        self.progress("Remedies without training", 0, 1)
        yield self._best("sharper scores", ("keys",), (Sharper(self.trained, x) for x in (1, 2)))
        if reads_distances(skeleton):
            yield self._best("shorter distances", ("distances",), nearer(self.trained, self.reach))
        yield self._best("window", ("distances", "keys"), [SlidingWindow(self.trained)])
        if self._has_late_rows:
            new = tables.filled(self._ours[_TABLE], self.trained, self.short.program)
            weights = self.tracing.setting(self.original.weights, {_TABLE: new})
            text = f"The position embeddings from id {self.trained} on get a mean of trained ones."
            yield self._tried(Remedy("late positions filled", text, weights, ("position ids",)))
        self.progress("Remedies without training", 1, 1)

    def plainly(self, steps: int) -> Tried:
        syllabus = Syllabus(is_shifted=self._has_table and not self._needs_its_ids)
        text = "More training on the same kind of inputs, with the program's labels."
        remedy = Remedy(BASELINE, text, self.original.weights)
        return self._trained(remedy, Course(BASELINE, syllabus, steps, _RATE))

    def at_training_lengths(self) -> Tried:
        """Fine-tune with gaps in the position ids, and guidance where the steps were found."""
        name, answers = "gaps and guidance", _BY_GAPS
        text = "Training on the hardest inputs of the training lengths"
        if self._has_positions:
            text += ", with gaps in their position ids"
        else:
            name, answers = "guidance", ()
        sample = REPAIRING.of(self.model, self.source.like)
        if probes := guidance.probes(self.model, sample, self.variables, self.seed):
            text += ", and with each step held where it was found"
        remedy = Remedy(name, f"{text}.", self.original.weights, answers)
        course = self._course(name, is_long=False, has_gaps=self._has_positions)
        return self._trained(self._with_new_table(remedy), replace(course, probes=probes))

    def on_longer_inputs(self, has_gaps: bool) -> Tried:
        name = "longer inputs"
        text = f"Training on the hardest inputs of length up to {self.source.max_length}"
        if not has_gaps:
            remedy = Remedy(name, f"{text}.", self.original.weights, _BY_LENGTH)
            return self._trained(remedy, self._course(name, is_long=True, has_gaps=False))
        name, answers = f"{name} and gaps", _BY_GAPS + _BY_LENGTH
        text += ", with gaps in their position ids."
        remedy = self._with_new_table(Remedy(name, text, self.original.weights, answers))
        return self._trained(remedy, self._course(name, is_long=True, has_gaps=True))

    def _for_more_steps(self, last: Remedy) -> Tried:
        length = min(self.source.max_length / self.source.trained * self.trained, self.reach)
        work = BATCH * multiplications(self.model, np.array([length])).sum()
        steps = int(np.clip(TUNING / work, _STEPS, _MOST_STEPS)) // LESSON * LESSON
        text = f'That is "{last.name}", followed by {steps:,} more steps on the hardest inputs.'
        remedy = replace(last, name=f"{last.name}, more steps", description=text)
        course = self._course(remedy.name, is_long=True, has_gaps=self._has_positions)
        return self._trained(remedy, replace(course, steps=steps))

    def _course(self, name: str, is_long: bool, has_gaps: bool) -> Course:
        syllabus = Syllabus(is_long, has_gaps, has_gaps and self._has_table, is_hard=True)
        if not (has_gaps and self._has_late_rows and self._needs_its_ids):
            return Course(name, syllabus, _STEPS, _RATE)
        rate = _RELEARNING_RATE if structure.has_window(self.short.program) else _RATE
        # Each row would drift by itself, and the new table is right as it is.
        frozen = self.tracing.sources(_TABLE, self.original.weights)
        return Course(name, syllabus, _STEPS, rate, frozen)

    def _with_new_table(self, remedy: Remedy) -> Remedy:
        if not (self._has_late_rows and self._needs_its_ids):
            return remedy
        ours, program = self._ours, self.short.program
        new = tables.rewritten(ours[_TABLE], ours[_TOKENS], self.trained, self.reach, program)
        text = " The position embeddings are first replaced by ones that hold only what the "
        text += "program reads of the position."
        weights = self.tracing.setting(remedy.weights, {_TABLE: new})
        return replace(remedy, weights=weights, description=remedy.description + text)

    def _trained(self, start: Remedy, course: Course) -> Tried:
        tuner = Tuner(self.model, self.tracing, start.weights, course, self.source)
        if state := self.journal.entries.get(course.name):
            tuner.resume(state)
        stage = course.name.capitalize()
        self.progress(stage, tuner.step, course.steps)
        while tuner.step < course.steps:
            tuner.teach(self.reach, self.seed)
            if self.journal.is_due or tuner.step == course.steps:
                self.journal.keep(course.name, tuner.state)
            self.progress(stage, tuner.step, course.steps)
        done = replace(
            start,
            weights=tuner.weights,
            steps=start.steps + course.steps,
            most_tokens=max(start.most_tokens, tuner.most_tokens),
            highest_position=max(start.highest_position or 0, tuner.highest_position),
        )
        return self._tried(done)

    def _best(self, name: str, answers: tuple[Factor, ...], options: Iterable[Adjustment]) -> Tried:
        weights = self.original.weights
        each = (Remedy(name, f"In the code, {x}.", weights, answers, x) for x in options)
        return max(map(self._tried, each), key=lambda x: (x.is_harmless, x.score))

    def _tried(self, remedy: Remedy) -> Tried:
        """Judge it with its weights in the precision in which the user keeps them."""
        remedy = replace(remedy, weights=self.original.rounded(remedy.weights))
        transformer = self.tracing.transformer(remedy.weights)
        if remedy.adjustment:
            transformer = adjusted(transformer, remedy.adjustment)
        model = self.model.running(transformer)
        lost = exact(self.model, self.short).mean() - exact(model, self.short).mean()
        return Tried(remedy, model, self._score(model), bool(lost <= SHORT_LOSS))

    def _score(self, model: Model) -> float:
        each = [exact(model, x) for x in self.longer]
        return float(min(np.concatenate(each).mean(), each[-1].mean()))

    @cached_property
    def tracing(self) -> Tracing:
        self.progress("Tracing the weights", 0, 1)
        found = self.trace()
        self.progress("Tracing the weights", 1, 1)
        return found

    @cached_property
    def _ours(self) -> Weights:
        return self.tracing.tensors(self.original.weights)

    @cached_property
    def _has_table(self) -> bool:
        return has_table(self.tracing.skeleton)

    @cached_property
    def _has_positions(self) -> bool:
        return self._has_table or reads_distances(self.tracing.skeleton)

    @cached_property
    def _has_late_rows(self) -> bool:
        """Whether it has a table that is learned. A fixed one has no untrained rows."""
        return self._has_table and {_TABLE, _TOKENS} <= self._ours.keys()

    @cached_property
    def _needs_its_ids(self) -> bool:
        """Whether short inputs fail at late ids, as they do unless they were trained there."""
        late = self.short.of(self.short.batch.with_offsets(gaps.room(self.short, self.reach)))
        return bool(
            exact(self.model, self.short).mean() - exact(self.model, late).mean() > CLEAR_LOSS
        )
