"""`--module FILE.py:NAME`: the only place where a file's model code is run."""

import importlib.util
import sys
import traceback
from pathlib import Path

import torch
from torch import nn

from circuitmatch.errors import ModelError, brief, suggest
from circuitmatch.models.importers.module.hosting import OnHost
from circuitmatch.models.importers.stored import Weights, unwrapped

_IMPORTED_AS = "circuitmatch_user_module"


def build(reference: str, weights: Weights, name: str) -> nn.Module:
    """Call `NAME()` of `FILE.py`, and give its module these weights from the file `name`."""
    module = _built(reference)
    keys = {unwrapped(key): key for key in module.state_dict()}
    own = module.state_dict(keep_vars=True)
    loaded = {keys[key]: x for key, x in weights.items() if key in keys}
    # A tied weight may be stored once, and a pickled model keeps buffers that a state dict omits.
    filled = {id(own[key]) for key in loaded}
    buffers = {unwrapped(key) for key, _ in module.named_buffers(remove_duplicate=False)}
    faults = {
        "lacks": [key for key, x in own.items() if id(x) not in filled],
        "has no place for": [key for key in weights if key not in {*keys, *buffers}],
        "has in another shape": [
            f"{key} ({list(x.shape)}, not {list(own[key].shape)})"
            for key, x in loaded.items()
            if x.shape != own[key].shape
        ],
    }
    if found := [f"{fault} {', '.join(x[:3])}" for fault, x in faults.items() if x]:
        raise ModelError(
            f"{name} does not fit what {reference} builds: it {'; it '.join(found)}. Build the "
            "model with the sizes that it was trained with"
        )
    module.load_state_dict(loaded, strict=False)
    return module


def _built(reference: str) -> nn.Module:
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(_IMPORTED_AS, path)
    if not (spec and spec.loader and name.isidentifier()):
        raise ModelError(f"--module takes FILE.py:NAME, such as model.py:Net, not {reference}")
    if not path.is_file():
        raise ModelError(f"there is no file {path} (--module)")
    source = sys.modules[_IMPORTED_AS] = importlib.util.module_from_spec(spec)
    # As if it were run: it may import its neighbours, and parse arguments, which are not ours.
    sys.path.insert(0, str(path.resolve().parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with torch.random.fork_rng(devices=[]), OnHost():
            spec.loader.exec_module(source)
            module = getattr(source, name)() if hasattr(source, name) else None
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        lines = [
            x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == spec.origin
        ]
        raise ModelError(
            f"{reference} must build the model with no arguments, but raised "
            f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {brief(error)}"
        ) from None
    finally:
        sys.argv = arguments
        sys.path.remove(str(path.resolve().parent))
    if not hasattr(source, name):
        raise ModelError(f"{path} defines no {name}{suggest(name, vars(source))}")
    if not isinstance(module, nn.Module):
        raise ModelError(f"{reference} gives a {type(module).__name__}, not an nn.Module")
    return module
