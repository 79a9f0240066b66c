"""Our own `.pt` format: plain containers and tensors, so it loads with `weights_only=True`."""

import io
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from circuitmatch.data.files import check_format, write_atomically
from circuitmatch.errors import ModelError
from circuitmatch.models import files

FORMAT = 1
_FORMAT_KEY = "circuitmatch_format"


class Checkpoint(BaseModel):
    """A model with everything needed to run it."""

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True)

    config: dict[str, Any]
    """A GPT-2's, perhaps with other positions, or a HookedTransformer's; see `model_type`."""
    weights: dict[str, torch.Tensor]
    vocab: list[str]
    """The tokens in id order."""
    classes: str | None = None
    """The names of the logits, as a `classes` line gives them, if they are not the tokens."""
    task: str | None = None
    train_lengths: tuple[int, int] | None = None
    labels: list[str] = []
    """What each dimension of the residual stream holds, in a compiled model."""
    training: dict[str, Any] = {}
    """A record of how it was trained. Nothing depends on it."""

    def save(self, path: str | Path) -> None:
        write_atomically({Path(path): self.to_bytes()})

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        torch.save({_FORMAT_KEY: FORMAT, **dict(self)}, buffer)
        return buffer.getvalue()

    @classmethod
    def load(cls, path: str | Path) -> "Checkpoint":
        if checkpoint := cls.of(files.read(Path(path)), Path(path)):
            return checkpoint
        raise ModelError(f"{path} is not a circuitmatch checkpoint; open it with load_model")

    @classmethod
    def of(cls, stored: object, path: Path) -> "Checkpoint | None":
        """Return the checkpoint that was read from a file, or None if it is not in our format."""
        if not isinstance(stored, dict) or _FORMAT_KEY not in stored:
            return None
        check_format(path, stored[_FORMAT_KEY], FORMAT)
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"{path} is damaged: {first['loc'][0]}: {first['msg']}") from None
