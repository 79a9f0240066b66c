"""The seed and the sample sizes that a user can set."""

import zlib
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from circuitmatch.arguments import MAX_SEED, check_fields, check_range
from circuitmatch.errors import InputError
from circuitmatch.experiment.sizes import usual_pairs, usual_sequences
from circuitmatch.models import Model

MOST_SEQUENCES = 1_000_000
_FEWEST, _MOST_PAIRS = 16, 65_536


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The seed and the sample sizes of an analysis."""

    seed: int = 0
    pairs: int = 0
    """Base sequences that each score is measured on, each with its own source cells.
    0 means 256, or as few as 48 for a model of over 16 million weights."""
    sequences: int = 0
    """At most this many inputs are used, up to a million, and about 32 times as many tokens.
    0 means 2,048, or as few as 256 for a model of over 7 million weights."""
    lengths: tuple[int, int] | None = None
    """Lengths to draw from a task. By default, those that the model was trained on."""
    brief: bool = False
    """Give the verdict and stop: no probes, wiring, heads, other lengths or counterexamples."""
    add_bos: bool | None = None
    """Whether to put `<bos>` before inputs that lack it. By default, both ways are tried."""
    keep_padding: bool | None = None
    """Whether the model reads the padding of the inputs. By default, both ways are tried."""
    column: str | None = None
    """The column of the inputs that is the sequence: a name, a number, `FIRST..LAST` or `all`."""
    keep_empty: bool = False
    """Read an empty line of the inputs as the empty string, which is `<bos>` alone."""

    def __post_init__(self) -> None:
        if isinstance(self.column, Integral):
            object.__setattr__(self, "column", str(self.column))
        check_fields(self)
        check_range("seed", self.seed, 0, MAX_SEED)
        for name, most in (("pairs", _MOST_PAIRS), ("sequences", MOST_SEQUENCES)):
            if size := getattr(self, name):
                check_range(name, size, _FEWEST, most)
        if self.lengths and not 0 <= self.lengths[0] <= self.lengths[1]:
            raise InputError(f"lengths must be a range such as (1, 50), not {self.lengths}")

    def sized(self, model: Model) -> "Settings":
        pairs, sequences = usual_pairs(model), usual_sequences(model)
        return replace(self, pairs=self.pairs or pairs, sequences=self.sequences or sequences)

    def effort(self, model: Model) -> float:
        # The sizes of the other samples follow `pairs`, as a share of its default.
        return self.sized(model).pairs / usual_pairs(model)

    def rng(self, purpose: str) -> np.random.Generator:
        """Return one purpose's random stream, so that one stage's draws never shift another's."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])
