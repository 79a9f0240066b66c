"""The user's model in the form that it came in: its weights, and that form with other weights."""

import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from circuitmatch.errors import ModelError
from circuitmatch.models import Model, files, load_model
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.importers import hooked, stored
from circuitmatch.models.importers.live import from_live
from circuitmatch.models.importers.module.hosting import private_copy
from circuitmatch.models.importers.module.running import MAX_CONTEXT
from circuitmatch.models.importers.options import Options
from circuitmatch.models.importers.stored import Weights
from circuitmatch.models.loading import is_pretrained, only_checkpoint, shards
from circuitmatch.models.opened import Opened

Hints = dict[str, Any]

_SAFE = ".safetensors"
_DESCRIPTIONS = (".json", ".txt", ".model", ".jinja")
"""The files of a Hugging Face folder that describe the model and its tokenizer."""


class Original(ABC):
    weights: Weights
    """Those that may be trained, in their own precision. A tied weight is there once."""
    paths: list[Path]
    """The files that it was read from."""

    @abstractmethod
    def loaded(self, weights: Weights, longest: int) -> Model:
        """Return the model with these weights, on the CPU, for at least this many tokens."""

    def model(self, weights: Weights) -> Model:
        """Return it for its whole context, and referring to no file that will be gone."""
        return replace(self.loaded(weights, MAX_CONTEXT), opened=None)

    @abstractmethod
    def save(self, weights: Weights, folder: Path) -> Path:
        """Write the model with these weights into an empty folder, and return what to load."""

    def module(self, weights: Weights) -> nn.Module | None:
        """Return a copy of the user's module with these weights, if there is a module."""
        return None

    def rounded(self, weights: Weights) -> Weights:
        return {name: x.detach().to("cpu", self.weights[name].dtype) for name, x in weights.items()}


def original_of(model: Model) -> Original:
    if (opened := model.opened) is None:
        raise ModelError(f"{model.name} was not loaded by load_model; save it, and give the file")
    found, path = _in_its_form(opened, model.name), opened.stored
    found.paths = [*path.glob("*"), path] if isinstance(path, Path) else []
    return found


def _in_its_form(opened: Opened, name: str) -> Original:
    source = opened.stored
    if opened.module is not None:
        return _OwnModule(opened.module, name, source if isinstance(source, Path) else None)
    if isinstance(source, Checkpoint):
        return _OurFile(source, "model.pt")
    assert source is not None
    if isinstance(source, str):
        return _Folder(_downloaded(source), opened.hints)
    if source.is_dir() and is_pretrained(source):
        return _Folder(source, opened.hints)
    path = only_checkpoint(source) if source.is_dir() else source
    contents = files.read(path)
    if checkpoint := Checkpoint.of(contents, path):
        return _OurFile(checkpoint, path.name)
    return _StateDict(contents, path, opened.hints)


class _OwnModule(Original):
    def __init__(self, module: nn.Module, name: str, path: Path | None) -> None:
        self._module, self._name, self._path = private_copy(module, name), name, path
        tensors = chain(module.named_parameters(), module.named_buffers())
        self._kept_as = {key: (x.device, x.dtype) for key, x in tensors}
        every = dict(module.named_parameters())
        # A user who froze every weight did so to run the model, and not to fix a part of it.
        free = {key: x for key, x in every.items() if x.requires_grad} or every
        self.weights = _trainable({key: x.detach().cpu().clone() for key, x in free.items()})

    def loaded(self, weights: Weights, longest: int) -> Model:
        return from_live(self._with(weights), self._name, min(longest, MAX_CONTEXT))

    def model(self, weights: Weights) -> Model:
        return load_model(self.module(weights), "cpu")

    def module(self, weights: Weights) -> nn.Module:
        own = self._with(weights)
        for key, x in chain(own.named_parameters(), own.named_buffers()):
            x.data = x.data.to(*self._kept_as.get(key, (x.device, x.dtype)))
        return own

    def save(self, weights: Weights, folder: Path) -> Path:
        own: Any = self.module(weights).cpu()
        if hasattr(own, "save_pretrained"):
            own.save_pretrained(folder)
            return folder
        if self._path is None or self._path.suffix != _SAFE:
            path = folder / f"{self._path.stem if self._path else 'model'}.pt"
            torch.save(own.state_dict(), path)
            return path
        # The file has a tied weight once or twice, as the user's way of loading it needs.
        state = {stored.unwrapped(key): x for key, x in own.state_dict().items()}
        given = _read(self._path)
        new = {key: state.get(stored.unwrapped(key), x) for key, x in given.items()}
        _write(new, folder / self._path.name)
        return folder / self._path.name

    def _with(self, weights: Weights) -> nn.Module:
        own: nn.Module = private_copy(self._module, self._name)
        for key, x in own.named_parameters():
            if key in weights:
                x.data = weights[key].detach().to(x, copy=True)
        return own


class _Stored(Original):
    """Weights in files, where only its name shows a buffer, and only equal values show a tie."""

    def __init__(self, every: Weights, hints: Hints) -> None:
        self._every, self._hints = every, hints
        self._tied_to: dict[str, str] = {}
        self.weights = {}
        for key, x in _trainable(every).items():
            if key.endswith((*stored.BUFFERS, *hooked.TABLES, "attn.mask")):
                continue
            twins = (name for name, y in self.weights.items() if x.ndim > 1 and torch.equal(x, y))
            self._tied_to[key] = next(twins, key)
            self.weights.setdefault(self._tied_to[key], x)

    def loaded(self, weights: Weights, longest: int) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            return load_model(self.save(weights, Path(folder)), "cpu", **self._hints)

    def _whole(self, weights: Weights) -> Weights:
        own = {key: weights[x].detach().cpu().contiguous() for key, x in self._tied_to.items()}
        return self._every | own


class _OurFile(_Stored):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__(checkpoint.weights, {})
        self._checkpoint, self._name = checkpoint, name

    def save(self, weights: Weights, folder: Path) -> Path:
        # The record of its training has accuracies that no longer hold.
        changes = {"weights": self._whole(weights), "training": {}}
        self._checkpoint.model_copy(update=changes).save(folder / self._name)
        return folder / self._name


class _StateDict(_Stored):
    """A file that other code saved. It becomes a plain state dict, with any config beside it."""

    def __init__(self, contents: Any, path: Path, hints: Hints) -> None:
        super().__init__(stored.weights_in(contents, Options(str(path), {})), hints)
        self._path, self._config = path, stored.config_in(contents)

    def save(self, weights: Weights, folder: Path) -> Path:
        path = folder / f"{self._path.stem}{_SAFE if self._path.suffix == _SAFE else '.pt'}"
        _write(self._whole(weights), path)
        for config in stored.configs_beside(self._path):
            shutil.copyfile(config, folder / config.name)
        if self._config:
            (folder / f"{path.stem}.model_config.json").write_text(json.dumps(self._config))
        return path


class _Folder(_Stored):
    """A Hugging Face folder. Its weights keep their files and their names."""

    def __init__(self, folder: Path, hints: Hints) -> None:
        self._folder, self._shards = folder, {x.name: _read(x) for x in shards(folder)}
        super().__init__({key: x for own in self._shards.values() for key, x in own.items()}, hints)

    def save(self, weights: Weights, folder: Path) -> Path:
        whole = self._whole(weights)
        for name, keys in self._shards.items():
            _write({key: whole[key] for key in keys}, folder / name)
        # A folder may have its weights in two formats, and then an index for each.
        index = f"{Path(next(iter(self._shards))).suffix}.index.json"
        for path in self._folder.iterdir():
            is_stale = path.name.endswith(".index.json") and not path.name.endswith(index)
            if path.is_file() and path.suffix in _DESCRIPTIONS and not is_stale:
                shutil.copyfile(path, folder / path.name)
        return folder


def _trainable(weights: Weights) -> Weights:
    """A matrix of zeros stands for a part that the model lacks, such as position embeddings."""
    floats = {key: x for key, x in weights.items() if x.is_floating_point()}
    return {key: x for key, x in floats.items() if x.ndim < 2 or x.any()}


def _read(path: Path) -> Weights:
    if path.suffix != _SAFE:
        return dict(files.read(path))
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def _write(weights: Weights, path: Path) -> None:
    if path.suffix != _SAFE:
        torch.save(weights, path)
    else:
        save_file(
            {key: x.contiguous().clone() for key, x in weights.items()}, path, {"format": "pt"}
        )


def _downloaded(name: str) -> Path:
    """Return the folder in which loading left a model of the hub."""
    from transformers.utils import cached_file

    return Path(str(cached_file(name, "config.json"))).parent
