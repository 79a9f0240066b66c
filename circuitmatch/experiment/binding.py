"""Tying a program to a model: the task, the vocabulary, and the inputs in that vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path

import numpy as np

from circuitmatch import tasks
from circuitmatch.crasp import Program
from circuitmatch.data.batch import Batch, encode
from circuitmatch.data.ends import with_bos, without_padding
from circuitmatch.data.inputs import Sequences, read_chunks
from circuitmatch.data.reading import Lines
from circuitmatch.data.vocab import BOS, Vocab, is_special
from circuitmatch.errors import InputError, ModelError
from circuitmatch.experiment.settings import Settings
from circuitmatch.models import Model
from circuitmatch.tasks import Task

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
    options = settings.column, settings.keep_empty, notes
    if settings.column and inputs is None:
        raise InputError("--column chooses among the columns of --inputs, and none were given")
    if model.token_id and not program.vocab and not isinstance(inputs, Batch | None):
        chunks = list(read_chunks(inputs, None, (), *options))
        fallback = program.infer_vocab(x for lines in chunks for x in lines.values())
    vocab, batch = model.vocab_for(program.vocab, fallback), None
    if isinstance(inputs, Batch):
        batch = _gathered([(inputs.with_vocab(vocab), [])], model, settings, notes)
    elif inputs is not None:
        parts = (
            (encode(vocab, x), [*x]) for x in chunks or read_chunks(inputs, vocab, (), *options)
        )
        batch = _gathered(parts, model, settings, notes)
    name = str(inputs) if isinstance(inputs, str | Path) else ""
    bound = Binding(model, program.with_vocab(vocab), chosen, batch, notes, name=name)
    return _limited(bound) if model.n_tokens > _LARGE_VOCABULARY and not program.classes else bound


def _gathered(
    chunks: Iterable[tuple[Batch, list[str]]], model: Model, settings: Settings, notes: list[str]
) -> Batch:
    """Check every input, and keep only a sample of a great many. A chunk comes with the
    origin of each of its sequences, if it has those."""
    most, kept, size, lacking = max(_MOST_KEPT, 4 * settings.sequences), None, 0, 0
    for given, origins in chunks:
        batch = without_padding(given)
        size, lacking = size + len(batch), lacking + int((~batch.has_bos).sum())
        batch = with_bos(batch) if settings.add_bos else batch
        if len(long := np.flatnonzero(batch.lengths > model.cfg.n_ctx)):
            origin = origins[long[0]] if len(origins) == len(batch) else f"sequence {long[0] + 1}"
            raise InputError(
                f"{origin} has {batch.lengths[long[0]]} tokens, and the model's context is "
                f"{model.cfg.n_ctx}; shorten or remove it"
            )
        kept = batch if kept is None else kept + batch
        kept = _sampled(kept, most, settings.seed) if len(kept) > 2 * most else kept
    assert kept is not None
    if lacking and BOS in kept.vocab:
        done = (
            "so it was added (--no-add-bos stops that)" if settings.add_bos else "and were left so"
        )
        notes.append(f"{lacking:,} of {size:,} inputs do not start with {BOS}, {done}.")
    if size > 2 * most:
        kept = _sampled(kept, most, settings.seed)
        notes.append(f"All {size:,} inputs were checked, and {len(kept):,} different ones drawn.")
    return kept


def _sampled(batch: Batch, size: int, seed: int) -> Batch:
    """Return the different sequences with the least hashes, whatever their order and chunks."""
    salt = str(seed).encode()
    rows = {blake2b(salt + batch.row(n).tobytes()).digest(): n for n in range(len(batch))}
    return batch.take(np.array([rows[x] for x in sorted(rows)[:size]]))


def _task(model: Model, program: Program, flag: str | Task | None, required: bool) -> Task | None:
    """Return the task. The flag wins over the program, and either must agree with the model."""
    if isinstance(flag, Task):
        return flag
    if not required:
        # With inputs given, a task only fills in a missing vocabulary or way of scoring.
        name = model.task or program.task
        return tasks.get(name) if name and name.lower() in tasks.names() else None
    name = flag or program.task or model.task
    if name and model.task and tasks.get(name).name != model.task:
        raise ModelError(
            f"{'the task given is' if flag else 'the program names the task'} {name}, but "
            f"{model.name} was trained on {model.task}; use --inputs to run it on other sequences"
        )
    return tasks.get(name) if name else None


def _limited(bound: Binding) -> Binding:
    """Read a language model through the tokens in use, if the program cannot tell."""
    program, batch, part = bound.program, bound.batch, bound.program.vocab
    assert part
    if batch and len(part) > _LARGE_VOCABULARY:
        named = {x.name for x in program.literals()} | set(filter(is_special, part.tokens))
        used = np.union1d(batch.symbols, [part.symbols[x] for x in named]).astype(int).tolist()
        smaller = Vocab(tuple(part.tokens[k] for k in used), tuple(part.ids[k] for k in used))
        few = batch.take(np.arange(min(len(batch), _CHECKED_SEQUENCES)))
        before, after = (program.with_vocab(x).predict(few.with_vocab(x)) for x in (part, smaller))
        part = smaller if np.array_equal(before, after) else part
    if 2 * len(part) > bound.model.n_tokens:
        return bound
    bound.model.check(Batch.from_symbols(part, []))
    vocab = Vocab.of(part.tokens)
    return replace(
        bound,
        model=bound.model.limited_to(part),
        program=program.with_vocab(vocab),
        batch=batch.with_vocab(vocab) if batch else None,
        whole=(bound.model, part),
    )
