"""How much an analysis samples, and the thresholds that turn its scores into verdicts."""

import zlib
from dataclasses import asdict, dataclass, replace

import numpy as np

from circuitmatch.errors import InputError

AGREES = 0.98
"""Model and program agree if they do so at this share of positions."""
RARE_ANSWER = 0.8
"""They also disagree if, on any one answer, they clearly agree less often than this."""
PASSES = 0.9
"""An intervention passes at this agreement ..."""
PASSES_LOW = 0.8
"""... if the lower end of its interval is at least this."""
MARGIN = 0.2
"""A score is clearly above chance and the control when its interval clears both by this."""
TIE = 0.03
"""Scores this close are equal, and the smaller set of sites wins."""
HOLDS = 0.5
"""A site holds a step if the step explains this share of it, beyond the answer ..."""
READABLE = 0.8
"""... and a probe of it removes this share of the error left by the answer."""
HOLDS_SOME = 0.25
"""Below this on either figure, the site does not even partly hold the step."""
UNREAD = 0.02
"""A member of a group is not held on its own if a probe misses more than this share of it ..."""
UNREAD_FACTOR = 5
"""... and this many times what it misses of the best-read combination of the group."""
READ_BETTER = 1.5
"""Of two forms of a step, a site holds the one whose probe misses this many times less."""
MIN_CASES = 20
"""A share is only judged on this many positions ..."""
MIN_SEQUENCES = 5
"""... from this many different sequences."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = 0
    pairs: int = 0
    """Pairs that scores are reported on; sites are chosen on half as many others.
    0 means 256, or 48 for a large model."""
    sequences: int = 0
    """At most this many inputs are used, and about 32 times as many tokens.
    0 means 2,048, or 96 for a large model."""
    lengths: tuple[int, int] | None = None
    """Lengths to draw from a task. By default, those that the model was trained on."""
    brief: bool = False
    """Place the steps and stop: no probes, wiring, subspaces, other lengths or counterexamples."""
    add_bos: bool = True
    """Put `<bos>` before inputs that lack it, if the vocabulary has one."""

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("pairs", 16), ("sequences", 16)):
            if asdict(self)[name] and asdict(self)[name] < least:
                raise InputError(f"{name} must be at least {least}, not {asdict(self)[name]}")

    def sized(self, is_large: bool) -> "Settings":
        pairs, sequences = (48, 96) if is_large else (256, 2_048)
        return replace(self, pairs=self.pairs or pairs, sequences=self.sequences or sequences)

    def rng(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own stream, so that one stage's draws never shift another's."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])
