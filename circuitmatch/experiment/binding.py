"""Tying a program to a model: the task, the vocabulary, and the inputs in that vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from circuitmatch import tasks
from circuitmatch.crasp import Program
from circuitmatch.data.batch import Batch, encode
from circuitmatch.data.ends import Ends
from circuitmatch.data.inputs import Sequences, read_chunks
from circuitmatch.data.reading import Lines
from circuitmatch.data.vocab import BOS, PAD, Vocab, is_special
from circuitmatch.errors import InputError, ModelError
from circuitmatch.experiment.given import Given, gathered, possible_ends
from circuitmatch.experiment.settings import Settings
from circuitmatch.models import Model
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import are_one_task, is_known, task_name
from circuitmatch.tasks.regular import check_drawable

_LARGE_VOCABULARY = 1_024
_CHECKED_SEQUENCES = 4
_MOST_KEPT = 8_192


@dataclass(frozen=True)
class Binding:
    """A model, a program over its vocabulary, and the task or the inputs that they are run on."""

    model: Model
    program: Program
    task: Task | None
    batch: Batch | None
    notes: list[str] = field(default_factory=list)
    whole: tuple[Model, Vocab] | None = None
    """If `model` is seen through a part of its vocabulary: all of it, and that part's own ids."""
    name: str = ""
    """Of the file that `batch` was read from."""
    given: Given | None = None
    """The user's inputs as they stand, until it is known how the model reads their ends. Till then
    `batch` has them with the usual change."""
    is_frame: bool = False
    """Whether the program only says how the output is read, and has no answers of its own."""

    def under(self, ends: Ends) -> "Binding":
        """Return it with this change to the ends of the user's inputs, and with notes on that."""
        if self.given is None:
            return self
        notes = [*self.notes, *self.given.notes(ends)]
        return replace(self, batch=self.given.under(ends), given=None, notes=notes)


def bind(
    model: Model,
    program: Program,
    task: str | Task | None,
    inputs: Sequences | None,
    settings: Settings,
) -> Binding:
    if inputs is not None and task is not None:
        raise InputError("give either a task or inputs, not both")
    program = model.with_classes(program)
    chosen = _task(model, program, task, required=inputs is None)
    fallback = inputs.vocab if isinstance(inputs, Batch) else chosen.vocab if chosen else None
    notes, chunks = list[str](), list[Lines]()
    read = partial(
        read_chunks,
        named=(),
        column=settings.column,
        keep_empty=settings.keep_empty,
        notes=notes,
        keeps_padding=True,
    )
    if settings.column and inputs is None:
        raise InputError("--column chooses among the columns of --inputs, and none were given")
    if model.token_id and not program.vocab and not isinstance(inputs, Batch | None):
        chunks = list(read(inputs, None))
        fallback = program.infer_vocab(x for lines in chunks for x in lines.values())
    vocab = model.vocab_for(program.vocab, fallback)
    name = str(inputs) if isinstance(inputs, str | Path) else ""
    bound = Binding(model, program.with_vocab(vocab), chosen, None, notes, name=name)
    if isinstance(inputs, Batch):
        bound = _with_inputs(bound, [(inputs.with_vocab(vocab), [])], settings)
    elif inputs is not None:
        lines = chunks or read(inputs, vocab)
        bound = _with_inputs(bound, ((encode(vocab, x), [*x]) for x in lines), settings)
    return _limited(bound) if model.n_tokens > _LARGE_VOCABULARY and not program.classes else bound


def _with_inputs(
    bound: Binding, chunks: Iterable[tuple[Batch, list[str]]], settings: Settings
) -> Binding:
    options = possible_ends(bound.model, bound.program, settings)
    most, notes = max(_MOST_KEPT, 4 * settings.sequences), []
    given = gathered(chunks, options, bound.model.cfg.n_ctx, most, settings.seed)
    if given.size > 2 * most:
        drawn = len(given.batch)
        notes.append(f"All {given.size:,} inputs were checked, and {drawn:,} different ones drawn.")
    batch = options[0].apply(given.batch)
    return replace(bound, batch=batch, given=given, notes=[*bound.notes, *notes])


def _task(model: Model, program: Program, flag: str | Task | None, required: bool) -> Task | None:
    """Return the task. The flag wins over the program, and either must agree with the model."""
    if isinstance(flag, Task):
        return flag
    if program.language and not program.vocab and model.vocab and not model.token_id:
        program = program.with_vocab(model.vocab)
    if not required:
        # With inputs given, a task only fills in a missing vocabulary or way of scoring.
        name = model.task or task_name(program)
        return tasks.get(name) if name and is_known(name) else None
    name = flag or task_name(program) or model.task
    if name and model.task and not are_one_task([tasks.get(name).name, model.task]):
        raise ModelError(
            f"{'the task given is' if flag else 'the program names the task'} {name}, but "
            f"{model.name} was trained on {model.task}; use --inputs to run it on other sequences"
        )
    if not name:
        return None
    check_drawable(task := tasks.get(flag or model.task or name))
    return task


def _limited(bound: Binding) -> Binding:
    """Read a language model through the tokens in use, if the program cannot tell."""
    program, batch, part = bound.program, bound.batch, bound.program.vocab
    assert part
    if batch and len(part) > _LARGE_VOCABULARY:
        named = {x.name for x in program.literals()} | set(filter(is_special, part.tokens))
        named |= {part.named_like(x) for x in (BOS, PAD)} & part.symbols.keys()
        used = np.union1d(batch.symbols, [part.symbols[x] for x in named]).astype(int).tolist()
        smaller = Vocab(tuple(part.tokens[k] for k in used), tuple(part.ids[k] for k in used))
        few = batch.take(np.arange(min(len(batch), _CHECKED_SEQUENCES)))
        before, after = (program.with_vocab(x).predict(few.with_vocab(x)) for x in (part, smaller))
        part = smaller if np.array_equal(before, after) else part
    if 2 * len(part) > bound.model.n_tokens:
        return bound
    bound.model.check(Batch.from_symbols(part, []))
    vocab, given = Vocab.of(part.tokens), bound.given
    return replace(
        bound,
        model=bound.model.limited_to(part),
        program=program.with_vocab(vocab),
        batch=batch.with_vocab(vocab) if batch else None,
        given=replace(given, batch=given.batch.with_vocab(vocab)) if given else None,
        whole=(bound.model, part),
    )
