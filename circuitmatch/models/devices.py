"""Choosing where a model runs."""

import torch

from circuitmatch.errors import InputError


def pick_device(name: str) -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        return torch.device(next(kind for kind, here in available.items() if here))
    if name not in available:
        raise InputError(f"{name} is not a device; use auto, cpu, cuda or mps")
    if not available[name]:
        raise InputError(f"PyTorch finds no {name} device on this machine; use --device cpu")
    return torch.device(name)


def exact(x: torch.Tensor) -> torch.Tensor:
    """In double precision, for solving regressions. MPS has none, so there it goes to the host."""
    return (x.cpu() if x.device.type == "mps" else x).double()
