"""What a file of weights does not say, gathered from wherever it was said, or assumed aloud."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from circuitmatch.data.files import read_text
from circuitmatch.errors import ModelError

HEADS = ("n_head", "n_heads", "num_attention_heads", "num_heads", "nhead", "heads")
ACTIVATION = ("activation_function", "act_fn", "hidden_act", "activation")
WIDTH = ("n_embd", "d_model", "hidden_size")
LAYERS = ("n_layer", "n_layers", "num_hidden_layers", "num_layers")
EPSILON = ("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps", "eps")
CONTEXT = ("n_positions", "max_position_embeddings", "n_ctx", "block_size")

_SYNONYMS = (HEADS, ACTIVATION, WIDTH, LAYERS, EPSILON)
_UNCHECKED = {
    "transformers_version",
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "use_cache",
    "device",
}
_MAY_BE_NONE = {"normalization_type", "sliding_window"}

Config = dict[str, Any]


@dataclass
class Options:
    """Configs by where they came from. Two that disagree are an error, since one is wrong."""

    name: str
    sources: dict[str, Config]
    notes: list[str] = field(default_factory=list)
    has_guesses: bool = False
    """Whether an option that no source gives was set to its usual value."""

    def __post_init__(self) -> None:
        for key in _flat(self.sources.get("--config", {})).keys() - _UNCHECKED:
            self.get(next((x for x in _SYNONYMS if key in x), (key,)), f"the option {key}")

    @property
    def merged(self) -> Config:
        own = reversed(self.sources.values())
        return {key: _typed(x) for config in own for key, x in config.items() if x is not None} | {
            key: None
            for config in self.sources.values()
            for key in _MAY_BE_NONE & config.keys()
            if config[key] is None
        }

    def chosen(self, keys: Iterable[str]) -> Config:
        """Return those of these options that any source gives."""
        for key in keys:
            self.get((key,), f"the option {key}")
        return {key: x for key, x in self.merged.items() if key in keys}

    def get(self, keys: tuple[str, ...], what: str, known: Any = None) -> Any:
        """Return an option, on which all sources must agree. `known` is what the weights show."""
        said = {} if known is None else {"the weights": known}
        for source, config in self.sources.items():
            given = map(_flat(config).get, keys)
            if values := [x for x in given if isinstance(x, str | int | float)]:
                said[source] = _typed(values[0])
        if len(set(said.values())) > 1:
            listed = ", but ".join(f"{x} by {source}" for source, x in said.items())
            raise ModelError(f"{what} of {self.name} is {listed}; drop the one that is wrong")
        return next(iter(said.values()), None)

    def guessed(self, note: str) -> None:
        self.has_guesses = True
        self.notes.append(note)

    def assume(self, keys: tuple[str, ...], what: str, default: Any, flag: str = "--config") -> Any:
        if (value := self.get(keys, what)) is not None:
            return value
        self.guessed(
            f"The model's file does not give {what}, so {default} was assumed. If that is wrong, "
            f"so is this report: set it with {flag}."
        )
        return default

    def heads(self, width: int) -> int:
        heads = self.get(HEADS, "the number of heads")
        if heads is None:
            raise ModelError(
                f"{self.name} does not say how many heads a layer has, and a wrong guess can keep "
                "its accuracy while every result about heads is false; give --n-heads N (n_heads= "
                "in Python), --config FILE, or a config.json beside it"
            )
        if not isinstance(heads, int) or heads < 1 or width % heads:
            raise ModelError(f"a width of {width} does not divide into {heads} heads (--n-heads)")
        return heads


def _flat(config: Config) -> Config:
    """Return the config with its rotary options at the top, where older configs have them."""
    inner = config.get("rope_parameters")
    return config | inner if isinstance(inner, dict) else config


def _typed(value: Any) -> Any:
    """Parse a value that may be text, as all the metadata of a safetensors file is."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (TypeError, ValueError):
        return value


def read_config(path: Path) -> Config:
    try:
        config = json.loads(read_text(path, "config"))
    except ValueError as error:
        raise ModelError(f"the config {path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f'the config {path} must be a JSON object, such as {{"n_head": 2}}')
    return config
