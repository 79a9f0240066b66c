"""Reading a model's file without running any of it."""

import pickle
import struct
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from circuitmatch.errors import ModelError

_SCALARS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}


class Inert:
    """Stands in for each class and function that a pickle names, and only keeps their data."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments = args

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"state": state})


def check_real(path: Path) -> bytes:
    """The file's first bytes, unless it is unreadable or only a pointer to the real one."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    return start


def read(path: Path) -> Any:
    """A PyTorch or safetensors file. Objects of classes that it names come back as `Inert`."""
    start = check_real(path)
    damaged = f"{path} is truncated or damaged; copy or download it again"
    if start[8:9] == b"{":
        try:
            with safe_open(path, "pt") as file:
                weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                return {"state_dict": weights, "config": file.metadata() or {}}
        except SafetensorError:
            raise ModelError(damaged) from None
    if not start.startswith((b"PK", b"\x80")):
        raise ModelError(
            f"{path} is {'not a checkpoint' if start else 'empty'}; give a PyTorch or safetensors "
            "file, or a Hugging Face folder, as the model, and the program after it"
        )
    try:
        named = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if start[:1] == b"P" else []
        )
        stand_ins: list[Any] = [
            (_scalar if name.endswith("multiarray.scalar") else type(name, (Inert,), {}), name)
            for name in named
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} holds Python objects that cannot be read without running code; save it again "
            "with torch.save(model.state_dict(), path)"
        ) from None
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise ModelError(damaged) from None


def _scalar(dtype: Any, raw: bytes) -> Any:
    """A NumPy scalar as a Python one."""
    code = _SCALARS.get(dtype.arguments[0])
    return struct.unpack((">" if dtype.state[1] == ">" else "<") + code, raw)[0] if code else None
