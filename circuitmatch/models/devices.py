"""Choosing where a model runs, and working around what a device lacks."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from circuitmatch.errors import InputError


def pick_device(name: str) -> torch.device:
    """Return the device of that name.

    `auto` takes CUDA if there is one. Like TransformerLens, which has seen wrong results on MPS, it
    takes that only with `TRANSFORMERLENS_ALLOW_MPS=1`.
    """
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if (name := str(name).lower()) == "auto":
        available["mps"] &= os.environ.get("TRANSFORMERLENS_ALLOW_MPS") == "1"
        return torch.device(next((kind for kind, here in available.items() if here), "cpu"))
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"{name} is not a device; use auto, cpu, cuda, cuda:N or mps")
    device = torch.device(name)
    if not available.get(device.type, True):
        raise InputError(f"PyTorch finds no {device.type} device on this machine; use --device cpu")
    if device.index and device.index >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no {name}: PyTorch finds {count} GPUs, counted from 0")
    return device


def precision_notes(device: torch.device) -> list[str]:
    matmul: Any = torch.backends.cuda.matmul
    if device.type != "cuda" or matmul.fp32_precision != "tf32":
        return []
    return ["TF32 is on, so the GPU's logits may differ from the file's in the third digit."]


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Restore the random state afterwards. By default, PyTorch would start every GPU for that."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def exact(x: torch.Tensor) -> torch.Tensor:
    """Convert to double precision, for regressions. MPS has none, so there it goes to the host."""
    return (x.cpu() if x.device.type == "mps" else x).double()


def solved(function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    """Run a decomposition of `torch.linalg`.

    MPS lacks most of them, so there it runs on the host.
    """
    if (device := tensors[0].device).type != "mps":
        return function(*tensors)
    return [x.to(device) for x in function(*(x.cpu() for x in tensors))]
