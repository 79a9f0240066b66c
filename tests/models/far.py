"""A simulated accelerator. It computes on the CPU, but keeps a GPU's rules: its tensors do not mix
with the host's or turn into arrays, and each copy to the host is recorded."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from transformer_lens.model_bridge.generalized_components import attention

from circuitmatch.models.runner import PASS_FLOATS

# The one other device that a CPU build of PyTorch can name.
DEVICE = torch.device("meta")
aten = torch.ops.aten


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        far = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        far.real_ = real
        return far

    def __init__(self, real):
        pass

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("the simulated device is not in use")


class _Operations(TorchDispatchMode):
    def __init__(self, copies):
        super().__init__()
        self.copies = copies

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        was_far = any(isinstance(x, Far) for x in tensors)
        is_far = kwargs["device"] == DEVICE if kwargs.get("device") else was_far
        if not was_far and not is_far:
            return func(*args, **kwargs)
        # As on CUDA, a scalar or an index may come from the host.
        may_mix = func in (aten.index.Tensor, aten.index_put_.default) and isinstance(args[0], Far)
        if was_far and not may_mix and any(x.is_cpu and x.ndim for x in tensors):
            raise RuntimeError(f"{func} was given tensors on two devices")
        if not is_far or func is aten._local_scalar_dense.default:
            self.copies.append(args[0])
        plain, named = tree_map_only(Far, lambda x: x.real_, (args, kwargs))
        result = func(*plain, **named | ({"device": "cpu"} if kwargs.get("device") else {}))
        if not is_far:
            return result
        result = tree_map_only(torch.Tensor, Far, result)
        return return_and_correct_aliasing(func, args, kwargs, result)


class _Conversions(TorchFunctionMode):
    """Those that PyTorch does not dispatch."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if func is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        return func(*args, **kwargs)


@contextmanager
def simulated():
    """Gives the list of tensors that have been copied to the host."""
    copies = []
    # TransformerLens takes weights on this device to have no values.
    readable = patch.object(attention, "require_readable_weight", lambda weight, **_: weight)
    budget = patch.dict(PASS_FLOATS, {DEVICE.type: PASS_FLOATS["cuda"]})
    with readable, budget, _Conversions(), _Operations(copies):
        yield copies
