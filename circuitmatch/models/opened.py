"""What a model was loaded from."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.importers.hints import Hints


@dataclass(frozen=True, eq=False)
class Opened:
    """It refers to the user's things, and copies none."""

    stored: Path | str | Checkpoint | None
    """A file or a folder, a hub name, or a checkpoint in memory."""
    hints: Hints
    module: nn.Module | None
    """The user's own, whether it was given live or built for the stored weights."""
