"""Dividing the inputs into the selection split and the test split. Only this module holds both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.rewrite import separate_counts
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.ends import Ends
from circuitmatch.data.names import readable
from circuitmatch.errors import InputError
from circuitmatch.experiment import drawing
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.criteria import SMALL_LANGUAGE
from circuitmatch.experiment.given import possible_ends
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.sizes import TOKENS_A_SEQUENCE, TRIED_SEQUENCES
from circuitmatch.experiment.split import Selection, Split
from circuitmatch.experiment.treatment import Treatment, by_model_alone, by_programs
from circuitmatch.models import Model
from circuitmatch.records.base import Lengths
from circuitmatch.records.report import InputsRecord

Source = Literal["task", "file", "batch", "random"]


@dataclass(frozen=True)
class Splits:
    """No sequence is in both splits, unless there are so few that each has them all.

    The splits' samples have the program with one count a step; `bound` has it as it was written.
    """

    bound: Binding
    selection: Selection
    test: Split
    source: Source
    name: str
    """Of the task or the file."""
    lengths: Lengths
    """A task's own lengths, and else numbers of tokens."""
    notes: list[str]
    ends: Ends
    """What was done to the user's inputs, and so is to be done to any others."""

    @property
    def settings(self) -> Settings:
        return self.test.settings

    @property
    def longest(self) -> int:
        """The most tokens in an input of either split."""
        return max(int(x.sample.batch.lengths.max()) for x in (self.selection, self.test))

    @property
    def record(self) -> InputsRecord:
        return InputsRecord(
            source=self.source,
            name=readable(self.name),
            unit="task length" if self.source == "task" else "tokens",
            lengths=self.lengths,
            transfer_lengths=None,
            select_sequences=len(self.selection.sample.batch),
            report_sequences=len(self.test.sample.batch),
            split="none" if self.test.is_whole else "sequences",
        )

    def for_program(self, program: Program, settings: Settings | None = None) -> "Splits":
        """Return the same two splits for another program over the same vocabulary.

        Other `settings` may cut them to fewer sequences.
        """
        assert program.vocab
        program = program.with_vocab(program.vocab.with_roles_of(self.test.sample.batch.vocab))
        bound, model = replace(self.bound, program=program), self.bound.model
        settings, empty = (settings or self.settings).sized(model), _empty(bound)
        batches = [x.sample.batch for x in (self.selection, self.test)]
        if not self.test.is_whole and settings.sequences < self.settings.sequences:
            share = _allowed((batches[0] + batches[1]).lengths, settings)
            batches = [x.take(np.arange(min(len(x), -(-share // 2)))) for x in batches]
        selection = _answered(empty.of(batches[0]))
        test = selection if self.test.is_whole else _answered(empty.of(batches[1]))
        return replace(
            self,
            bound=bound,
            selection=replace(self.selection, sample=selection, settings=settings, source_kinds={}),
            test=replace(self.test, sample=test, settings=settings, source_kinds={}),
        )

    def for_model(self, whole: Model) -> "Splits":
        """Return the same splits for another model, which is seen through the same tokens."""
        seen = self.bound.model
        model = replace(whole, ids=seen.ids, vocab=seen.vocab, token_id=seen.token_id)
        bound = replace(self.bound, model=model)
        if bound.whole:
            bound = replace(bound, whole=(whole, bound.whole[1]))
        own: dict[str, Any] = {"model": model, "control": model.shuffled(self.settings.seed)}
        selection = replace(self.selection, **own, source_kinds={})
        return replace(
            self, bound=bound, selection=selection, test=replace(self.test, **own, source_kinds={})
        )

    def release(self) -> None:
        self.selection.release()
        self.test.release()


def split_inputs(bound: Binding, settings: Settings, others: Sequence[Program] = ()) -> Splits:
    """Draw the inputs if none were given, and divide them at random.

    `others` are programs that will be run on the same splits, and so have a say in how the inputs
    are read.
    """
    model, settings = bound.model, settings.sized(bound.model)
    options = possible_ends(model, bound.program, settings)
    treatment, rows = Treatment(options[0], _empty(bound).batch.vocab), None
    if bound.given:
        # The division comes first, so inputs that any reading makes equal count as one.
        rows = max(options, key=lambda x: x.changes).apply(bound.given.batch).distinct_rows()
        order = _order(len(rows), settings)
        selected = rows if order is None else rows[order[: settings.sequences : 2]]
        tried = bound.given.batch.take(selected[:TRIED_SEQUENCES])
        treatment = _treatment(bound, others, tried, options)
        if not bound.given.lacking and settings.add_bos is None:
            # These inputs show that the model reads a start token, so any others need it too.
            treatment = replace(treatment, ends=replace(treatment.ends, adds_start=True))
        bound = bound.under(treatment.ends)
    elif bound.batch is None and bound.task is None:
        strings = drawing.trial_strings(model, _empty(bound), settings)
        treatment = _treatment(bound, others, strings, options)
    bound = replace(bound, program=bound.program.with_vocab(treatment.vocab))
    empty = _empty(bound)
    source: Source
    if bound.batch is not None:
        if settings.lengths:
            raise InputError("lengths are for drawing from a task; the inputs have their own")
        batch, name = bound.batch.with_vocab(treatment.vocab), bound.name
        source = "file" if name else "batch"
    elif bound.task:
        task = bound.task.over(empty.batch.vocab)
        lengths, name, source = (
            drawing.task_lengths(model, task, settings.lengths),
            task.name,
            "task",
        )
        batch = drawing.from_task(bound, settings.sequences, lengths, settings.rng("inputs"))
    else:
        batch, name = drawing.random_strings(model, empty, treatment.ends, settings)
        source = "random"
    model.check(batch)
    if source != "task":
        lengths = int(batch.lengths.min()), int(batch.lengths.max())
    distinct = batch.distinct() if rows is None else batch.take(rows)
    ours, theirs = _halves(empty, distinct, settings)
    notes = [*bound.notes, *treatment.notes]
    if source == "random":
        notes.append(
            f"No task or inputs were given, so uniformly random strings were drawn ({name}). "
            "The model may never have been trained on such strings; give --task or --inputs."
        )
    used = sum(len(x.batch) for x in {ours, theirs})
    if bound.batch is not None and used < len(batch):
        dropped = {"repeats": len(batch) - len(distinct), "over the limit": len(distinct) - used}
        listed = " and ".join(f"{n:,} {why}" for why, n in dropped.items() if n)
        notes.append(f"Of {len(batch):,} inputs, {used:,} were used; left out were {listed}.")
    control, is_whole = model.shuffled(settings.seed), ours is theirs
    selection = Selection("selection", model, control, ours, settings, is_whole)
    test = Split("test", model, control, theirs, settings, is_whole)
    return Splits(bound, selection, test, source, name, lengths, notes, treatment.ends)


def _treatment(
    bound: Binding, others: Sequence[Program], tried: Batch, options: list[Ends]
) -> Treatment:
    """Find out how the model reads inputs, on some that are not of the test split."""
    too_long = bound.given.too_long if bound.given else {}
    if bound.is_frame:
        return by_model_alone(bound.model, _empty(bound).of(tried), options, too_long)
    samples = [_empty(replace(bound, program=x)).of(tried) for x in (bound.program, *others)]
    return by_programs(bound.model, samples, options, too_long, is_made_up=not bound.given)


def _empty(bound: Binding) -> Sample:
    """Return the program as it is run, with no inputs."""
    program, task = separate_counts(bound.program), bound.task
    assert program.vocab
    mode = task.score if task and not program.classes else None
    readout = Readout.of(program, bound.model.n_logits, mode)
    return Sample(program, readout, Batch.from_symbols(program.vocab, []))


def _halves(empty: Sample, distinct: Batch, settings: Settings) -> tuple[Sample, Sample]:
    """Return two random halves of these different sequences, or a small language twice."""
    order = _order(len(distinct), settings)
    if order is None:
        whole = _answered(empty.of(distinct))
        return whole, whole
    order = order[: _allowed(distinct.lengths[order], settings)]
    ours, theirs = (_answered(empty.of(distinct.take(x))) for x in (order[::2], order[1::2]))
    return ours, theirs


def _order(size: int, settings: Settings) -> np.ndarray | None:
    """Return the order in which sequences are dealt, with the first to the selection split.

    There is none for a small language, which is not divided.
    """
    if size < 2:
        raise InputError(
            f"too few inputs: {size} different sequences; give a few hundred, or every "
            "string of a small language"
        )
    if size < min(SMALL_LANGUAGE, settings.sequences // 2):
        return None
    return settings.rng("split").permutation(size)


def _allowed(lengths: np.ndarray, settings: Settings) -> int:
    """Return how many of the first sequences the settings allow."""
    tokens = np.cumsum(lengths[: settings.sequences])
    affordable = int(np.searchsorted(tokens, settings.sequences * TOKENS_A_SEQUENCE))
    return max(affordable, settings.sequences // 4)


def _answered(sample: Sample) -> Sample:
    if not sample.is_scored.any():
        raise InputError("no position of these inputs is scored; see the score line, or --where")
    if not len(sample.answered):
        raise InputError(
            "the program predicts no token, or several, at every scored position of these "
            "inputs; look at one with circuitmatch run --trace"
        )
    return sample
