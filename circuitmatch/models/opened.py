"""What a model was loaded from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from circuitmatch.models.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Opened:
    """It refers to the user's things, and copies none."""

    stored: Path | str | Checkpoint | None
    """A file or a folder, a hub name, or a checkpoint in memory."""
    hints: dict[str, Any]
    """The arguments of `load_model` that say what a file does not."""
    module: nn.Module | None
    """The user's own, whether it was given live or built for the stored weights."""
