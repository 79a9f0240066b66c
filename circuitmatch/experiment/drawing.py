"""Drawing inputs: from a task, or at random where there is none."""

from dataclasses import replace

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.ends import Ends
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, Vocab, is_special
from circuitmatch.errors import InputError, ModelError
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.criteria import AGREES
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.sizes import TRIED_SEQUENCES
from circuitmatch.models import Model
from circuitmatch.records.base import Lengths
from circuitmatch.tasks import Task

_RANDOM_LENGTHS = (1, 50)
_TRIAL_SEQUENCES = 96


def from_task(bound: Binding, n: int, lengths: Lengths, rng: np.random.Generator) -> Batch:
    """Draw different sequences of the task, in the program's vocabulary."""
    vocab = bound.program.vocab
    assert vocab and bound.task
    task = bound.task.over(vocab)
    batch = task.sample(n, lengths, rng)
    used = (task.vocab.tokens[symbol] for symbol in np.unique(batch.symbols))
    if missing := [token for token in used if token not in vocab]:
        raise InputError(
            f"the task {task.name} uses the token {missing[0]}, which the vocabulary "
            f"({str(vocab)[:80]}) lacks"
        )
    return batch.with_vocab(vocab).distinct()


def task_lengths(model: Model, task: Task, wanted: Lengths | None) -> Lengths:
    """Return the lengths to draw: those wanted or trained on, as far as the context allows."""
    every = task.lengths_in((1, task.max_length))
    fits = [n for n in every if task.tokens_at(n) <= model.cfg.n_ctx]
    if not fits:
        raise ModelError(f"no sequence of {task.name} fits a context of {model.cfg.n_ctx}")
    low, high = wanted or model.train_lengths or task.train_lengths
    if wanted and high > fits[-1] + task.length_step - 1:
        raise InputError(f"this model can take lengths of {task.name} up to {fits[-1]}, not {high}")
    return low, min(high, fits[-1])


def trial_strings(model: Model, empty: Sample, settings: Settings) -> Batch:
    """Draw random strings with no start token, on which to try whether the model reads one."""
    sigma, after = _letters(empty.batch.vocab), _closing(empty)
    low, high = _random_lengths(model, settings, 1 + len(after))
    size = min(TRIED_SEQUENCES, settings.sequences // 2) if sigma and 1 <= low <= high else 0
    words = _words(sigma, size, (low, max(low, high)), settings.rng("trial"))
    return Batch.from_tokens(empty.batch.vocab, ([*x, *after] for x in words))


def random_strings(
    model: Model, empty: Sample, ends: Ends, settings: Settings
) -> tuple[Batch, str]:
    """Draw strings over Sigma, and say what they are. They come after `<bos>` if the model reads
    one, and before `<sep>` if the program tests it."""
    vocab: Vocab = empty.batch.vocab
    before = [vocab.named_like(BOS)] if ends.adds_start else []
    sigma, after = _letters(vocab), _closing(empty)
    low, high = _random_lengths(model, settings, len(before + after))
    shape = " ".join([*before, f"{low} to {high} symbols", *after])
    rng, cause = settings.rng("inputs"), "the program has no answer for most of them"

    def draw(alphabet: list[str], n: int) -> Sample:
        words = _words(alphabet, n, (low, high), rng)
        return empty.of(Batch.from_tokens(vocab, ([*before, *w, *after] for w in words)))

    def agrees(alphabet: list[str]) -> bool:
        few = draw(alphabet, _TRIAL_SEQUENCES)
        return len(few.answered) > 0 and Scorer(model, few).agreement.reaches(AGREES)

    if sigma and 1 <= low <= high:
        sample = draw(sigma, settings.sequences)
        tested = {x.name for x in replace(empty.program, outputs=()).literals()}
        said = {x.name for x in empty.program.literals()} - tested
        rest = [token for token in sigma if token not in said]
        # A compiled model is right for any string.
        if 1 < len(rest) < len(sigma) and not model.labels and agrees(rest) and not agrees(sigma):
            listed = ", ".join(x for x in sigma if x in said)
            cause = f"the model differs only on those with {listed}, which may be outputs alone"
        elif 2 * len(sample.answered) > sample.is_scored.sum():
            return sample.batch, shape
    raise InputError(
        f"no task or inputs were given, and random strings ({shape}) will not do, because "
        f"{cause}; give --task or --inputs"
    )


def _letters(vocab: Vocab) -> list[str]:
    others = {vocab.named_like(x) for x in (BOS, SEP, EOS, PAD)}
    return [x for x in vocab.tokens if not is_special(x) and x not in others]


def _closing(empty: Sample) -> list[str]:
    separator = empty.batch.vocab.named_like(SEP)
    return [separator] if any(x.name == separator for x in empty.program.literals()) else []


def _random_lengths(model: Model, settings: Settings, around: int) -> Lengths:
    """Return how many letters to draw, beside `around` other tokens."""
    low, high = settings.lengths or model.train_lengths or _RANDOM_LENGTHS
    return low, min(high, model.cfg.n_ctx - around)


def _words(
    alphabet: list[str], n: int, lengths: Lengths, rng: np.random.Generator
) -> list[list[str]]:
    sizes = rng.integers(lengths[0], lengths[1] + 1, n)
    return [[alphabet[k] for k in rng.integers(len(alphabet), size=size)] for size in sizes]
