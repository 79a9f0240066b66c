"""Our own `.pt` format: plain containers and tensors, so it loads with `weights_only=True`."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from circuitmatch.errors import ModelError
from circuitmatch.files import write_atomically

FORMAT = 1
_FORMAT_KEY = "circuitmatch_format"


class Checkpoint(BaseModel):
    """A model with everything needed to run it."""

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True)

    config: dict[str, Any]
    """A Hugging Face config, or a HookedTransformer's; `model_type` says which."""
    weights: dict[str, torch.Tensor]
    vocab: list[str]
    """The tokens in id order."""
    task: str | None = None
    train_lengths: tuple[int, int] | None = None
    labels: list[str] = []
    """What each dimension of the residual stream holds, in a compiled model."""
    training: dict[str, Any] = {}
    """A record of how it was trained. Nothing depends on it."""

    def save(self, path: str | Path) -> None:
        buffer = io.BytesIO()
        torch.save({_FORMAT_KEY: FORMAT, **dict(self)}, buffer)
        write_atomically({Path(path): buffer.getvalue()})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        stored = _read(path)
        if not isinstance(stored, dict) or _FORMAT_KEY not in stored:
            raise ModelError(
                f"{path} is not a circuitmatch checkpoint, and weights alone do not say how to "
                "run them; save the model with save_pretrained() and give that folder"
            )
        if stored[_FORMAT_KEY] != FORMAT:
            raise ModelError(
                f"{path} has format {stored[_FORMAT_KEY]}, and this version reads format "
                f"{FORMAT}; upgrade circuitmatch"
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"{path} is damaged: {first['loc'][0]}: {first['msg']}") from None


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    if not start.startswith((b"PK", b"\x80")):
        raise ModelError(
            f"{path} is not a PyTorch checkpoint; give a .pt file or a Hugging Face folder "
            "as the model, and the program after it"
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} holds pickled Python objects, and loading those could run code; save the "
            "model with save_pretrained() and give that folder"
        ) from None
    except Exception as error:  # A damaged archive surfaces as almost any exception.
        raise ModelError(f"{path} is truncated or damaged ({type(error).__name__})") from None
