"""The user's inputs as they stand: all of them checked, and a sample of a great many kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import product

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.data.batch import Batch
from circuitmatch.data.ends import Ends, filled_rows, lacks_start, padding
from circuitmatch.data.vocab import BOS, PAD
from circuitmatch.errors import InputError
from circuitmatch.experiment.settings import Settings
from circuitmatch.models import Model


@dataclass(frozen=True)
class Given:
    """Inputs as they stand. The counts are of all of them, of which `batch` may be a sample."""

    batch: Batch
    size: int
    leading: int
    """How many open with padding."""
    trailing: int
    lacking: int
    """How many lack the start token."""
    too_long: dict[Ends, str]
    """The error message for each change under which an input does not fit the model."""

    def under(self, ends: Ends) -> Batch:
        """Return the inputs with their ends changed, if they then fit the model."""
        if ends in self.too_long:
            raise InputError(self.too_long[ends])
        return ends.apply(self.batch)

    def notes(self, ends: Ends) -> list[str]:
        """Say what is done to the inputs."""
        vocab, found = self.batch.vocab, []
        sides = (
            (self.leading, "start", ends.drops_leading),
            (self.trailing, "end", ends.drops_trailing),
        )
        if self.lacking:
            done = "so it was added (--no-add-bos stops that)"
            found.append(
                f"{self.lacking:,} of {self.size:,} inputs do not start with "
                f"{vocab.named_like(BOS)}, {done if ends.adds_start else 'and were left so'}."
            )
        for count, side, is_dropped in sides:
            if count:
                found.append(
                    f"{count:,} of {self.size:,} inputs {side} with {vocab.named_like(PAD)}, "
                    f"which was {'dropped' if is_dropped else 'kept'}."
                )
        return found


def possible_ends(model: Model, program: Program, settings: Settings) -> list[Ends]:
    """Return the changes that inputs may need for this model, with the usual one first.

    A setting leaves one way open, and so does a model that was made here, since it is known to
    read `<bos>` and no padding.
    """
    vocab = program.vocab
    assert vocab
    is_known = bool(model.training or model.labels)

    def options(setting: bool | None, token: str, is_usual: bool) -> list[bool]:
        if vocab.named_like(token) not in vocab:
            return [False]
        if setting is not None:
            return [setting]
        return [is_usual] if is_known else [is_usual, not is_usual]

    is_named = any(x.name == PAD for x in program.literals())
    drops = None if settings.keep_padding is None else not settings.keep_padding
    dropping = options(drops, PAD, PAD in vocab and not is_named)
    adding = options(settings.add_bos, BOS, BOS in vocab)
    return [Ends(*x) for x in product(dropping, dropping, adding)]


def gathered(
    chunks: Iterable[tuple[Batch, list[str]]],
    options: list[Ends],
    context: int,
    most: int,
    seed: int,
) -> Given:
    """Check every input, and keep only `most` of over twice as many.

    A chunk comes with the origin of each of its sequences, if it has those. Inputs that fit the
    model's `context` under none of the `options` are refused at once.
    """
    kept, counts, too_long = None, np.zeros(4, int), dict[Ends, str]()
    for chunk, origins in chunks:
        rows = filled_rows(chunk)
        batch = chunk if len(rows) == len(chunk) else chunk.take(rows)
        counts += [len(batch), *map(np.count_nonzero, (*padding(batch), lacks_start(batch)))]
        for ends in options if batch.lengths.max(initial=0) >= context else ():
            lengths = ends.apply(batch).lengths
            if ends not in too_long and len(long := np.flatnonzero(lengths > context)):
                row = rows[long[0]]
                too_long[ends] = (
                    f"{origins[row] if origins else f'sequence {row + 1}'} has {lengths[long[0]]} "
                    f"tokens, and the model's context is {context}; shorten or remove it"
                )
        if len(too_long) == len(options):
            raise InputError(too_long[options[0]])
        kept = batch if kept is None else kept + batch
        kept = _sampled(kept, options[0], most, seed) if len(kept) > 2 * most else kept
    size, leading, trailing, lacking = counts.tolist()
    if kept is None or not size:
        raise InputError("the inputs have no sequences, or nothing but padding")
    if size > 2 * most:
        kept = _sampled(kept, options[0], most, seed)
    return Given(kept, size, leading, trailing, lacking, too_long)


def _sampled(batch: Batch, ends: Ends, size: int, seed: int) -> Batch:
    """Return the different sequences with the least hashes, whatever their order and chunks."""
    salt, changed = str(seed).encode(), ends.apply(batch)
    rows = {blake2b(salt + changed.row(n).tobytes()).digest(): n for n in range(len(batch))}
    return batch.take(np.array([rows[x] for x in sorted(rows)[:size]]))
