"""Running a user's code on the CPU, whatever devices and kernels it asks for."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from circuitmatch.errors import ModelError, brief

_CPU = torch.device("cpu")


class OnHost(TorchFunctionMode):
    """A module may name a GPU, or keep a tensor there that is neither a weight nor a buffer.

    With `shows_heads`, attention is computed step by step, and not by a fused kernel.
    """

    def __init__(self, shows_heads: bool = False) -> None:
        super().__init__()
        self.kernels = [SDPBackend.MATH]
        if not shows_heads:
            self.kernels.append(SDPBackend.FLASH_ATTENTION)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return _copied(args[0])
        args, kwargs = map_aggregate((tuple(args), kwargs or {}), _hosted)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": _CPU}
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = tuple(_CPU if type(x) in (str, int) else x for x in args)
        if func is F.scaled_dot_product_attention:
            with sdpa_kernel(self.kernels):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


@contextmanager
def plainly(shows_heads: bool = False) -> Iterator[None]:
    """Run a module on the CPU, with no gradients and no compiled kernels."""
    before, mode = torch.backends.mha.get_fastpath_enabled(), OnHost(shows_heads)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(mode.kernels),
            mode,
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def private_copy(module: nn.Module, name: str) -> Any:
    """Copy the module to the CPU, in single precision and without dropout."""
    try:
        with OnHost():
            own = copy.deepcopy(module)
    except Exception as error:  # The user's attributes may raise anything.
        raise ModelError(f"{name} cannot be copied, to leave it as it is: {brief(error)}") from None
    for part in (x for x in own.modules() if isinstance(x, nn.DataParallel)):
        part.device_ids = []
    return own.float().eval()


def _hosted(x: Any) -> Any:
    if isinstance(x, torch.device):
        return _CPU
    return x.cpu() if isinstance(x, Tensor) and not x.is_cpu else x


def _copied(x: Tensor) -> Tensor:
    """Copy a tensor. It may be an activation of the last pass, which PyTorch refuses to copy."""
    own = x.detach().cpu().clone()
    own = own.float() if own.is_floating_point() else own
    return nn.Parameter(own, x.requires_grad) if isinstance(x, nn.Parameter) else own
