"""What a file of weights does not say, gathered from wherever it was said, or assumed aloud."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from circuitmatch.errors import ModelError
from circuitmatch.files import read_text

HEADS = ("n_head", "n_heads", "num_attention_heads", "num_heads", "nhead", "heads")
ACTIVATION = ("activation_function", "act_fn", "hidden_act", "activation")
WIDTH = ("n_embd", "d_model", "hidden_size")
LAYERS = ("n_layer", "n_layers", "num_hidden_layers", "num_layers")

Config = dict[str, Any]


@dataclass(frozen=True)
class Hints:
    """What the user says about a model."""

    n_heads: int | None = None
    activation: str | None = None
    config: str | Path | Config | None = None

    def sources(self) -> dict[str, Config]:
        if self.n_heads is not None and self.n_heads < 1:
            raise ModelError(f"--n-heads must be at least 1, not {self.n_heads}")
        given = (
            self.config if isinstance(self.config, dict | None) else read_config(Path(self.config))
        )
        return {
            "--n-heads": {HEADS[0]: self.n_heads},
            "--activation": {ACTIVATION[0]: self.activation},
            "--config": given or {},
        }


@dataclass
class Options:
    """Configs by where they came from. Two that disagree are an error, since one is wrong."""

    name: str
    sources: dict[str, Config]
    notes: list[str] = field(default_factory=list)

    @property
    def merged(self) -> Config:
        return {key: x for config in reversed(self.sources.values()) for key, x in config.items()}

    def get(self, keys: tuple[str, ...], what: str, known: Any = None) -> Any:
        """`known` is what the weights themselves show."""
        said = {} if known is None else {"the weights": known}
        for source, config in self.sources.items():
            if values := [
                config[key] for key in keys if isinstance(config.get(key), str | int | float)
            ]:
                said[source] = int(values[0]) if str(values[0]).isdecimal() else values[0]
        if len(set(said.values())) > 1:
            listed = ", but ".join(f"{x} by {source}" for source, x in said.items())
            raise ModelError(f"{what} of {self.name} is {listed}; drop the one that is wrong")
        return next(iter(said.values()), None)

    def assume(self, keys: tuple[str, ...], what: str, default: Any, flag: str = "--config") -> Any:
        if (value := self.get(keys, what)) is not None:
            return value
        self.notes.append(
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

    def add_neighbour(self, path: Path, width: int, layers: int) -> None:
        """A `config.json` beside the file, unless it plainly describes another model."""
        beside = path.with_name("config.json")
        if not beside.is_file() or self.sources["--config"]:
            return
        config = read_config(beside)
        sizes = (*((key, width) for key in WIDTH), *((key, layers) for key in LAYERS))
        if any(config.get(key, size) != size for key, size in sizes):
            self.notes.append(f"{beside} describes a model of another size, so it was not used.")
        else:
            self.sources[str(beside)] = config
            self.notes.append(f"{beside} was taken to describe this model.")


def read_config(path: Path) -> Config:
    try:
        config = json.loads(read_text(path, "config"))
    except ValueError as error:
        raise ModelError(f"the config {path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f'the config {path} must be a JSON object, such as {{"n_head": 2}}')
    return config
