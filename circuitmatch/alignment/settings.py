"""How much an analysis samples, and the thresholds that turn its scores into verdicts."""

import zlib
from dataclasses import asdict, dataclass, replace

import numpy as np

from circuitmatch.errors import InputError

AGREES = 0.98
"""Model and program agree if they do so at this share of positions."""
RARE_ANSWER = 0.8
"""They also disagree if, on any one answer, they clearly agree less often than this."""
PASSES_LOW = 0.8
"""An IIA of `causal.metric.PASSES` counts only if its interval starts at this or above."""
MARGIN = 0.2
"""An IIA is clearly above chance and the control when its interval clears both by this."""
TIE = 0.01
"""The search takes the simplest location whose IIA is this close to the best."""
HOLDS = 0.5
"""A location holds more than a rival if a probe reads this share of what the rival leaves ..."""
HOLDS_SOME = 0.25
"""... and holds only the rival if it reads less than this."""
READ_BETTER = 1.5
"""Of two forms of a step, a location holds the one whose probe misses this many times less."""
_MOST_PAIRS = 65_536


def usual_pairs(is_large: bool) -> int:
    return 48 if is_large else 256


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The seed and the sample sizes of an analysis."""

    seed: int = 0
    pairs: int = 0
    """Base sequences that each score is measured on, each with its own source cells.
    0 means 256, or 48 for a large model."""
    sequences: int = 0
    """At most this many inputs are used, and about 32 times as many tokens.
    0 means 2,048, or 160 for a large model."""
    lengths: tuple[int, int] | None = None
    """Lengths to draw from a task. By default, those that the model was trained on."""
    brief: bool = False
    """Give the verdict and stop: no probes, wiring, subspaces, other lengths or counterexamples."""
    add_bos: bool = True
    """Put `<bos>` before inputs that lack it, if the vocabulary has one."""
    column: str | None = None
    """The column of the inputs that is the sequence: a name, a number, `FIRST..LAST` or `all`."""
    keep_empty: bool = False
    """Read an empty line of the inputs as the empty string, which is `<bos>` alone."""

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("pairs", 16), ("sequences", 16)):
            if asdict(self)[name] and asdict(self)[name] < least:
                raise InputError(f"{name} must be at least {least}, not {asdict(self)[name]}")
        if self.pairs > _MOST_PAIRS:
            raise InputError(f"pairs must be at most {_MOST_PAIRS:,}, not {self.pairs:,}")

    def sized(self, is_large: bool) -> "Settings":
        pairs, sequences = usual_pairs(is_large), 160 if is_large else 2_048
        return replace(self, pairs=self.pairs or pairs, sequences=self.sequences or sequences)

    def rng(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own stream, so that one stage's draws never shift another's."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])
