"""Where a run's inputs and labels come from: a task, a program, or a program and a file."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from circuitmatch import tasks
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, encode
from circuitmatch.data.ends import with_bos, without_padding
from circuitmatch.data.inputs import Sequences, read_lines
from circuitmatch.data.vocab import BOS, Vocab
from circuitmatch.errors import InputError, Notice
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import task_name
from circuitmatch.tasks.regular import check_drawable
from circuitmatch.tasks.task import Defaults
from circuitmatch.training.objective import Labelled
from circuitmatch.training.recipe import Recipe
from circuitmatch.training.strings import Lengths, Strings

Draw = Callable[[int, Lengths, np.random.Generator], Batch]

_STRING_LENGTH = 50
_HELD_OUT = 10
"""One in this many of a file's sequences is not trained on, if it has at least ..."""
_SMALL_FILE = 100


@dataclass(frozen=True)
class GivenStrings:
    """A user's inputs, and how to read them."""

    inputs: Sequences
    column: str | None
    keep_empty: bool


@dataclass(frozen=True)
class Data:
    recipe: Recipe
    """With its length filled in, and checked."""
    vocab: Vocab
    task: Task | None
    readout: Readout | None
    """Of the program that gives the labels, if one does."""
    label: Callable[[Batch], Labelled]
    draw: Draw
    held_out: Draw
    bins: list[Lengths]
    """The training lengths, and then those beyond them of which there are inputs."""
    context: int
    identity: dict[str, str]
    """What a resumed run must have the same."""
    measured_on: str = "fresh samples"


def training_data(
    source: Task | Program, recipe: Recipe, given: GivenStrings | None, declared: Vocab | None
) -> Data:
    """Return the inputs to train on, and those to measure on.

    `declared` is the vocabulary of the program to train towards, if that has one.
    """
    if isinstance(source, Task):
        if given:
            raise InputError(f"{source.name} draws its own inputs; --inputs are for a program")
        return _of_task(source, declared or source.vocab, recipe)
    task = tasks.get(name) if (name := task_name(source)) else None
    vocab = source.vocab or declared or (task.vocab if task else None)
    if recipe.curriculum and (given or not task):
        raise InputError("a curriculum needs a task, which draws inputs of any length")
    if task and not given:
        check_drawable(task)
    inputs = _read(given, source, vocab) if given else None
    vocab = inputs.vocab if inputs else vocab or source.infer_vocab([[BOS]])
    program = source.with_vocab(vocab)
    readout = Readout.of(program, None, task.score if task and not program.classes else None)
    empty = Sample(program, readout, Batch.from_symbols(vocab, []))
    if inputs:
        data = _of_batch(inputs, empty, recipe)
    else:
        data = _of_task(task, vocab, recipe) if task else _of_strings(empty, recipe)
    identity = {"task": "", "inputs": ""} | data.identity | {"program": digest(str(program))}
    return replace(data, readout=readout, label=partial(_label, empty), identity=identity)


def digest(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def _label(empty: Sample, batch: Batch) -> Labelled:
    return Labelled.by_program(empty.of(batch))


def _of_task(task: Task, vocab: Vocab, recipe: Recipe) -> Data:
    task, recipe = task.over(vocab), recipe.resolved(task)
    assert recipe.max_length
    longest = recipe.bins * recipe.max_length
    task = replace(task, max_length=longest) if task.any_length else task

    def draw(n: int, lengths: Lengths, rng: np.random.Generator) -> Batch:
        return task.sample(n, lengths, rng).with_vocab(vocab)

    label, bins = partial(Labelled.of, task), recipe.length_bins(task)
    identity = {"task": task.name, "program": ""}
    return Data(
        recipe, vocab, task, None, label, draw, draw, bins, task.tokens_at(longest), identity
    )


def _of_strings(empty: Sample, recipe: Recipe) -> Data:
    recipe = recipe.filled(Defaults(), _STRING_LENGTH)
    # Each has a corpus of its own, so that accuracy is not measured on edits of training strings.
    own, other = (Strings(empty, 2 * recipe.seed + k) for k in (0, 1))
    bins, label = recipe.spans(), partial(_label, empty)
    context = bins[-1][1] + own.extra
    return Data(
        recipe, empty.batch.vocab, None, None, label, own.draw, other.draw, bins, context, {}
    )


def _of_batch(batch: Batch, empty: Sample, recipe: Recipe) -> Data:
    """Make training data of given inputs. Lengths count the tokens after `<bos>`."""
    batch = batch.distinct()
    sizes = np.maximum(batch.position[batch.is_last], 1)
    recipe = recipe.filled(Defaults(), int(sizes.max()))
    spans = recipe.spans()

    def among(lengths: Lengths) -> np.ndarray:
        return np.flatnonzero((lengths[0] <= sizes) & (sizes <= lengths[1]))

    short = np.random.default_rng(recipe.seed).permutation(among(spans[0]))
    if not len(short):
        raise InputError(f"no input has {recipe.max_length} tokens or fewer; raise --max-length")
    cut = len(short) // _HELD_OUT * (len(short) >= _SMALL_FILE)

    def held_out(n: int, lengths: Lengths, rng: np.random.Generator) -> Batch:
        return batch.take(
            rng.permutation(short[:cut] if cut and lengths == spans[0] else among(lengths))[:n]
        )

    return Data(
        recipe,
        batch.vocab,
        None,
        None,
        partial(_label, empty),
        lambda n, _, rng: batch.take(rng.choice(short[cut:], n)),
        held_out,
        [x for x in spans if len(among(x))],
        spans[-1][1] + (BOS in batch.vocab),
        {"inputs": digest(str([batch.symbols.tolist(), batch.lengths.tolist()]))},
        "inputs that were held out" if cut else "the training inputs, which are too few to split",
    )


def _read(given: GivenStrings, program: Program, vocab: Vocab | None) -> Batch:
    if isinstance(given.inputs, Batch):
        batch = given.inputs.with_vocab(vocab or given.inputs.vocab)
    else:
        named = {x.name for x in program.literals()}
        lines, notes = read_lines(given.inputs, vocab, named, given.column, given.keep_empty)
        for note in notes:
            warnings.warn(note, Notice, stacklevel=2)
        batch = encode(vocab or program.infer_vocab([[BOS], *lines.values()]), lines)
    return with_bos(without_padding(batch))
