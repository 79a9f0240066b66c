"""The shortest input on which model and program differ, by trying every string in turn."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product

import numpy as np

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.experiment.answers import mismatches
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import EVERY_STRING, multiplications
from circuitmatch.experiment.split import Split
from circuitmatch.records.behaviour import Exhaustive
from circuitmatch.tasks import Task

_MOST_STRINGS = 20_000
_MOST_SYMBOLS = 32

Strings = Callable[[int], Iterable[list[str]]]


def every_string(test: Split, task: Task | None) -> Exhaustive | None:
    """Check the strings that the task allows, or with no task all in the frame of the inputs."""
    model, real = test.model, test.sample
    vocab = real.batch.vocab
    used = [vocab.tokens[k] for k in np.unique(real.batch.symbols) if vocab.sigma[k]]
    strings = task.strings if task and task.strings else _framed(real, used)
    if strings is None or len(used) > _MOST_SYMBOLS:
        return None
    found = Exhaustive(allowed=bool(task and task.strings), length=0, strings=0, failing=0)
    left = EVERY_STRING * test.settings.effort(model)
    for length in range(1, model.cfg.n_ctx + 1):
        rows = list(islice(strings(length), _MOST_STRINGS + 1))
        sizes = np.array([len(x) for x in rows], int)
        left -= multiplications(model, sizes).sum() + EVERY_STRING / 256
        if left < 0 or len(rows) > _MOST_STRINGS or sizes.max(initial=0) > model.cfg.n_ctx:
            break
        if any(token not in vocab for row in rows for token in row):
            break
        found.length, found.strings = length, found.strings + len(rows)
        sample = real.of(Batch.from_tokens(vocab, rows))
        if rows and len(sample.answered):
            found.failing = int(np.sum(~sample.throughout(Scorer(model, sample).right)))
        if found.failing:
            found.shortest = mismatches(Scorer(model, sample))
            break
    return found if found.strings else None


def _framed(real: Sample, letters: list[str]) -> Strings | None:
    """Return all strings, if every input is the same `<...>` tokens around a stretch of letters."""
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
