"""Finding the weights and the config in whatever a training script saved."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from circuitmatch.errors import ModelError
from circuitmatch.models.files import entries, read_pickle
from circuitmatch.models.importers.options import (
    ACTIVATION,
    HEADS,
    LAYERS,
    WIDTH,
    Config,
    Options,
    read_config,
)

Weights = dict[str, Tensor]
BUFFERS = (".attn.bias", ".masked_bias", ".attention.bias", "inv_freq")
"""Masks and tables that some releases stored among the weights."""

_WEIGHT_KEYS = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "net",
    "weights",
    "module",
)
_CONFIG_KEYS = (
    "model_args",
    "model_config",
    "cfg",
    "config",
    "hyper_parameters",
    "hparams",
    "args",
)
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_original_component)\.")
_NEIGHBOUR = r"({stem}[._-])?(model[_-])?(cfg|config)\.(json|pkl|pickle)"
_DEPTH = 3


def unwrapped(key: str) -> str:
    """Return a weight's name without what DataParallel, torch.compile and a bridge add."""
    return _WRAPPERS.sub("", key)


def weights_in(stored: Any, options: Options) -> Weights:
    if not (found := _weights(stored, options, _DEPTH)):
        raise ModelError(f"{options.name} holds no model's weights; is it the right file?")
    return {unwrapped(key): x for key, x in found.items()}


def config_in(stored: Any, depth: int = _DEPTH) -> Config:
    """Return the plain values of every config in the file.

    Where they overlap, the model's own wins.
    """
    own = entries(stored)
    config = {k: x for k, x in own.items() if isinstance(k, str) and _is_plain(x)}
    if (depth == _DEPTH and _weights(stored, Options("", {}), 1)) or "_modules" in own:
        config = {k: x for k, x in config.items() if k in (*HEADS, *ACTIVATION)}
    inner = [*entries(own.get("_modules")).values(), own.get("model")]
    for value in [*inner, *(own.get(key) for key in reversed(_CONFIG_KEYS))] if depth else []:
        config |= config_in(value, depth - 1)
    return config


def add_neighbours(options: Options, path: Path, widths: set[int], layers: int) -> None:
    """Add the configs beside the file, JSON or pickled, unless they describe another model."""
    for file in [] if options.sources["--config"] else configs_beside(path):
        config = config_file(file)
        sizes = (*((key, widths) for key in WIDTH), *((key, {layers}) for key in LAYERS))
        if any(isinstance(config.get(key), int) and config[key] not in own for key, own in sizes):
            options.notes.append(f"{file} describes a model of another size, so it was not used.")
        else:
            options.sources[str(file)] = config
            options.notes.append(f"{file} was taken to describe this model.")


def configs_beside(path: Path) -> list[Path]:
    pattern = re.compile(_NEIGHBOUR.format(stem=re.escape(path.stem)), re.I)
    return [x for x in sorted(path.parent.iterdir()) if pattern.fullmatch(x.name)]


def config_file(path: Path) -> Config:
    is_pickled = path.suffix.lower() in (".pkl", ".pickle")
    return config_in(read_pickle(path) if is_pickled else read_config(path), _DEPTH - 1)


def _weights(stored: Any, options: Options, depth: int) -> Weights:
    """Find a state dict or a pickled module, at the top or under a training state's usual key."""
    own = entries(stored)
    if "_modules" in own:
        return _module_state(stored, "", 20)
    tensors = {key: x for key, x in own.items() if isinstance(key, str) and isinstance(x, Tensor)}
    if any("." in key for key in tensors) or (depth == _DEPTH and len(tensors) == len(own)):
        return tensors
    inner = {k: y for k, x in own.items() if depth and (y := _weights(x, options, depth - 1))}
    usual = [key for key in _WEIGHT_KEYS if key in inner]
    if len(inner) > 1 and not usual and options.name:
        raise ModelError(f"{options.name} holds several models ({list(inner)[:4]}); save one alone")
    chosen = next(iter(usual or inner), None)
    if len(inner) > 1:
        options.notes.append(
            f"The file has weights under {list(inner)}; those of {chosen!r} were used."
        )
    return inner.get(chosen, {})


def _module_state(module: Any, prefix: str, depth: int) -> Weights:
    own = entries(module)
    tensors = entries(own.get("_parameters")) | entries(own.get("_buffers"))
    state = {prefix + key: x for key, x in tensors.items() if isinstance(x, Tensor)}
    for key, child in entries(own.get("_modules")).items() if depth else ():
        state |= _module_state(child, f"{prefix}{key}.", depth - 1)
    return state


def _is_plain(value: Any, depth: int = _DEPTH) -> bool:
    if type(value) in (dict, list, tuple) and depth:
        return all(_is_plain(x, depth - 1) for x in (entries(value).values() or value))
    return isinstance(value, str | int | float | None)
