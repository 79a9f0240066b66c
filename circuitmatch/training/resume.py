"""The file from which a killed training run goes on."""

import io
from pathlib import Path
from typing import Any

import torch

from circuitmatch.data.files import write_atomically
from circuitmatch.errors import InputError

FORMAT = 1
_UNSET = {"program": "", "towards": "", "curriculum": 0}
"""What a state means by not naming these."""


def save(
    path: Path,
    identity: dict[str, Any],
    step: int,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
) -> None:
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "run": identity, "step": step, **states}, buffer)
    write_atomically({path: buffer.getvalue()})


def load(path: Path, identity: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer) -> int:
    """Restore the model and the optimizer, and return the steps taken: 0 if there is no file."""
    if not path.exists():
        return 0
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        theirs = {"format": stored["format"], **_UNSET, **stored["run"]}
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise InputError(f"{path} is not a training state; delete it to start afresh") from None
    theirs.setdefault("optimizer", "soap" if theirs["towards"] else None)
    for name, value in ({"format": FORMAT} | identity).items():
        if theirs.get(name, value) != value:
            raise InputError(
                f"{path} is from an unfinished run with {name} {theirs[name]!r}, not {value!r}; "
                "repeat that run's settings to finish it, or delete the file to start afresh"
            )
    # Earlier releases cut the context at the task's longest input, and such a run keeps its own.
    if (table := stored["model"].get("transformer.wpe.weight")) is not None:
        model.transformer.wpe.weight.data = table.to(model.device)
        model.config.n_positions = len(table)
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    return int(stored["step"])
