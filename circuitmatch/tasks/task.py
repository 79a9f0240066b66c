"""What a task is: a source of sequences, and the answers that a model is trained to give."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from circuitmatch.arguments import MAX_SEED, check_range, checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, Vocab, is_special
from circuitmatch.errors import InputError
from circuitmatch.languages.language import Language

_MOST_DRAWN = 10_000_000

Targets = list[Collection[str] | None]
"""For each position, the tokens that may come next; None where the loss does not look."""


@dataclass(frozen=True)
class Defaults:
    """The model and settings that `train` uses for a task unless told otherwise."""

    layers: int = 2
    heads: int = 2
    d_model: int = 64
    lr: float = 1e-3
    dropout: float = 0.0


@dataclass(frozen=True)
class Task:
    """A task in the format of lacoco-lab/decompiling_transformers.

    Lengths are the task's own parameter `n` (for copying, the symbols to copy), not tokens.
    """

    name: str
    alphabet: tuple[str, ...]
    score: str
    """`token` for cross-entropy on the next token; `set` for binary cross-entropy on each."""
    draw: Callable[[np.random.Generator, int], list[str]]
    targets: Callable[[list[str]], Targets]
    tokens_at: Callable[[int], int]
    """The most tokens that a sequence of length `n` has."""
    defaults: Defaults = Defaults()
    length_step: int = 1
    min_length: int = 1
    """Lengths start here, and go up by `length_step`."""
    train_lengths: tuple[int, int] = (1, 50)
    max_length: int = 150
    summary: str = ""
    no_program: str = ""
    """Why it has no C-RASP program, if it has none."""

    program_path: str | Path | None = None
    """A `.crasp` file that solves it."""

    redraw: Callable[[tuple[str, ...]], "Task"] | None = None
    """The same task over another alphabet, if any will do."""

    any_length: bool = False
    """Whether `draw` also works beyond `max_length`."""
    strings: Callable[[int], Iterable[list[str]]] | None = None
    """Every input of length `n`; for a language, every prefix of that length."""
    language: Language | None = None
    """The regular language, if the task is made of one."""
    near_misses: bool = False
    """Whether it also draws strings that are outside that language."""

    def over(self, vocab: Vocab) -> "Task":
        """Return the task for a vocabulary that may have other symbols than ours."""
        if self.redraw is None or all(token in vocab for token in self.alphabet):
            return self
        return self.redraw(tuple(token for token in vocab.tokens if not is_special(token)))

    @property
    def program(self) -> Program | None:
        """A program that solves it, if it has one."""
        return load_program(self.program_path) if self.program_path else None

    @property
    def vocab(self) -> Vocab:
        """The alphabet, and then `<bos>`, `<sep>`, `<eos>` and `<pad>`."""
        return Vocab.of((*self.alphabet, BOS, SEP, EOS, PAD))

    def lengths_in(self, lengths: tuple[int, int]) -> range:
        """Return the lengths that it has between these two."""
        low, high = max(lengths[0], self.min_length), min(lengths[1], self.max_length)
        return range(low + (self.min_length - low) % self.length_step, high + 1, self.length_step)

    @checked
    def sample(
        self,
        n: int,
        lengths: tuple[int, int] | None = None,
        seed: int | np.random.Generator = 0,
    ) -> Batch:
        """Draw `n` sequences, with lengths uniform between the two given, ends included."""
        check_range("n", n, 0, _MOST_DRAWN)
        if isinstance(seed, int):
            check_range("seed", seed, 0, MAX_SEED)
        low, high = lengths or self.train_lengths
        allowed = self.lengths_in((low, high))
        if not allowed or high > self.max_length:
            raise InputError(
                f"the task {self.name} cannot draw lengths {low} to {high}: its lengths go from "
                f"{self.min_length} to {self.max_length} in steps of {self.length_step}"
            )
        rng = np.random.default_rng(seed)
        drawn = [self.draw(rng, int(length)) for length in rng.choice(allowed, n)]
        return Batch.from_tokens(self.vocab, drawn)
