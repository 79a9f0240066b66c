"""The shortest input on which model and program differ, by trying every string in turn."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product

import numpy as np

from circuitmatch.alignment.validate.behaviour import mismatches, model_answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.explanation.scoring import cost
from circuitmatch.models import Model
from circuitmatch.report.records import Exhaustive
from circuitmatch.tasks import Task

_WORK = 4e10
"""Multiplications, and not seconds, so that the same command gives the same report."""
_MOST_STRINGS = 20_000
_MOST_SYMBOLS = 32

Strings = Callable[[int], Iterable[list[str]]]


def every_string(model: Model, real: Sample, task: Task | None, effort: float) -> Exhaustive | None:
    """Those that the task allows. With no task, all strings in the frame of the given inputs."""
    vocab = real.batch.vocab
    used = [vocab.tokens[k] for k in np.unique(real.batch.symbols) if vocab.sigma[k]]
    strings = task.strings if task and task.strings else _framed(real, used)
    if strings is None or len(used) > _MOST_SYMBOLS:
        return None
    found = Exhaustive(allowed=bool(task and task.strings), length=0, strings=0, failing=0)
    left = _WORK * effort
    for length in range(1, model.cfg.n_ctx + 1):
        rows = list(islice(strings(length), _MOST_STRINGS + 1))
        sizes = np.array([len(x) for x in rows], int)
        left -= cost(model, sizes).sum() + _WORK / 256
        if left < 0 or len(rows) > _MOST_STRINGS or sizes.max(initial=0) > model.cfg.n_ctx:
            break
        if any(token not in vocab for row in rows for token in row):
            break
        found.length, found.strings = length, found.strings + len(rows)
        sample = real.of(Batch.from_tokens(vocab, rows))
        if rows and len(sample.answered):
            wrong = model_answers(model, sample) != sample.answers[sample.answered]
            found.failing = len(np.unique(sample.batch.sequence[sample.answered[wrong]]))
        if found.failing:
            found.shortest = mismatches(model, sample)
            break
    return found if found.strings else None


def _framed(real: Sample, letters: list[str]) -> Strings | None:
    """If every input is the same `<...>` tokens around one stretch of letters."""
    batch, frames = real.batch, set()
    for n in range(len(batch)):
        tokens, at = batch.tokens(n), np.flatnonzero(batch.vocab.sigma[batch.row(n)])
        if len(at) and at[-1] - at[0] >= len(at):
            return None
        frames |= {(tuple(tokens[: at[0]]), tuple(tokens[at[-1] + 1 :]))} if len(at) else set()
    if len(frames) != 1:
        return None
    before, after = frames.pop()

    def strings(length: int) -> Iterator[list[str]]:
        return ([*before, *word, *after] for word in product(letters, repeat=length))

    return strings
