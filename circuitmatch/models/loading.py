"""From a file, folder, hub name or live model to a `Model` that gives the same logits."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from circuitmatch.arguments import checked
from circuitmatch.data.files import MODEL_SUFFIXES
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import ModelError, suggest
from circuitmatch.models import files
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import pick_device, precision_notes
from circuitmatch.models.importers import gpt2, hooked
from circuitmatch.models.importers.foreign import from_foreign, from_weights
from circuitmatch.models.importers.hints import Hints
from circuitmatch.models.importers.live import from_live, is_bridge
from circuitmatch.models.importers.module.building import build
from circuitmatch.models.importers.options import ACTIVATION, HEADS, Config, Options, read_config
from circuitmatch.models.importers.stored import Weights, weights_in
from circuitmatch.models.model import Model
from circuitmatch.models.network import Network
from circuitmatch.models.opened import Opened

Source = str | Path | Model | Checkpoint | nn.Module


@checked
def load_model(
    source: Source,
    device: str = "auto",
    *,
    n_heads: int | None = None,
    activation: str | None = None,
    config: str | Path | Config | None = None,
    bf16: bool = False,
    module: str | None = None,
) -> Model:
    """Load a checkpoint, a Hugging Face folder or hub name, or a copy of a live model.

    Parameters
    ----------
    source
        A path or a hub name; or a `TransformerBridge`, a Hugging Face model, or any `nn.Module`
        that maps token ids to logits and is a causal transformer. No code from a file is run.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    n_heads, activation, config
        What a file of weights does not say. `config` is a dict, or a file of JSON or a pickle.
    bf16
        Run the model in bfloat16.
    module
        `FILE.py:NAME`, a function or class that builds the model with no arguments. That file is
        run, and `source` then holds the weights.

    Returns
    -------
    Model
        `notes` lists what had to be assumed, and `parity` how far its logits are from the source's.

    Examples
    --------
    >>> load_model("examples/aastar.pt").cfg.n_heads
    2
    """
    if isinstance(source, Model):
        return source
    where, hints = pick_device(device), Hints(n_heads, activation, config)
    live = source if isinstance(source, nn.Module) else None
    if module:
        live, model = _built(source, module)
    else:
        model = _loaded(source, hints)
    said = vars(hints) | {
        "config": Path(config).absolute() if isinstance(config, str | Path) else config
    }
    opened = Opened(_lasting(source), said, live)
    if module or isinstance(source, nn.Module):
        own = {HEADS[0]: model.cfg.n_heads, ACTIVATION[0]: model.cfg.act_fn}
        if (theirs := model.network.own_bridge) and hasattr(theirs.original_model, "config"):
            own |= theirs.original_model.config.to_dict()
        _agreed(Options(model.name, hints.sources() | {"the model": own}))
    flags = {
        "--n-heads": n_heads,
        "--activation": activation,
        "--config": config,
        "--module": module,
    }
    words = [source, *(x for flag in flags.items() if flag[1] for x in flag)]
    if bf16:
        words.append("--bf16")
    typed = all(isinstance(x, str | Path | int) for x in words)
    notes = [*model.notes, *precision_notes(where)]
    # It was checked on the CPU, where no setting of a GPU's precision blurs the comparison.
    if where.type != "cpu" or bf16:
        model.network.move(where, torch.bfloat16 if bf16 else torch.float32)
    if bf16:
        notes.append(
            "The model was run in bfloat16, so its logits differ a little from the file's."
        )
    origin = tuple(map(str, words)) if typed else ()
    return replace(model, notes=tuple(notes), origin=origin, opened=opened)


def _lasting(source: Source) -> Path | str | Checkpoint | None:
    """Return what finds the same weights later, from any working folder."""
    if not isinstance(source, str | Path):
        return source if isinstance(source, Checkpoint) else None
    path = Path(source).expanduser()
    return path.absolute() if path.exists() else str(source)


def _built(source: Source, reference: str) -> tuple[nn.Module, Model]:
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    if path is None or not path.exists():
        raise ModelError(
            f"with --module, the model is a file or folder of its weights, and {source} is neither"
        )
    options, weights = Options(str(source), {}), Weights()
    for file in shards(path) if path.is_dir() else [path]:
        weights |= weights_in(files.read(file), options)
    module = build(reference, weights, str(source))
    model = from_live(module, str(source))
    return module, replace(model, notes=(*options.notes, *model.notes))


def is_pretrained(folder: Path) -> bool:
    """Return whether Hugging Face saved a model in this folder."""
    config = folder / "config.json"
    return config.is_file() and "model_type" in read_config(config)


def shards(folder: Path) -> list[Path]:
    """Return the files of weights that Hugging Face saved in a folder, or its one checkpoint."""
    for pattern in ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin"):
        if found := sorted(folder.glob(pattern)):
            return found
    return [only_checkpoint(folder)]


def only_checkpoint(folder: Path) -> Path:
    found = sorted(x for x in folder.iterdir() if x.suffix in MODEL_SUFFIXES)
    if len(found) != 1:
        raise ModelError(
            f"the folder {folder} has no config.json of a Hugging Face model, and {len(found)} "
            "checkpoints; give the path of one file"
        )
    return found[0]


def _pretrained(name: str, hints: Hints) -> Model:
    # Hugging Face and TransformerLens take seconds to import, and only their models need them.
    from circuitmatch.models.importers import pretrained

    return pretrained.from_pretrained(name, hints)


def _loaded(source: Source, hints: Hints) -> Model:
    if isinstance(source, nn.Module):
        return from_live(
            source, "a TransformerBridge" if is_bridge(source) else type(source).__name__
        )
    if isinstance(source, Checkpoint):
        return _from_checkpoint(source.model_copy(deep=True), "a checkpoint", hints)
    assert isinstance(source, str | Path)
    path = Path(source).expanduser()
    if path.is_dir():
        if is_pretrained(path):
            return _pretrained(str(path), hints)
        path = only_checkpoint(path)
    if path.is_file():
        stored = files.read(path)
        if checkpoint := Checkpoint.of(stored, path):
            return _from_checkpoint(checkpoint, str(path), hints)
        return from_foreign(stored, path, hints)
    check_exists(source)
    return _pretrained(str(source), hints)


def check_exists(source: str | Path) -> None:
    """Refuse what is neither a file or folder, nor a hub name."""
    path = Path(source).expanduser()
    if path.is_dir() or path.is_file() or _is_hub_name(source):
        return
    if path.parent.is_dir() and len(path.parts) > 1:
        near = suggest(path.name, (x.name for x in path.parent.iterdir()))
        raise ModelError(
            f"there is no model at {source}: no such file or folder in {path.parent}{near}"
        )
    raise ModelError(f"there is no model at {source}; a hub name is written owner/name")


def _agreed(options: Options) -> None:
    options.get(HEADS, "the number of heads")
    options.get(ACTIVATION, "the activation")


def _is_hub_name(source: str | Path) -> bool:
    """Whether this is `owner/name`, and does not look like a mistyped local path."""
    path = Path(source)
    is_file = path.suffix in (*MODEL_SUFFIXES, ".crasp")
    local = is_file or path.parent.exists() or str(source).startswith((".", "/", "~"))
    return isinstance(source, str) and len(path.parts) == 2 and not local


def _from_checkpoint(stored: Checkpoint, name: str, hints: Hints) -> Model:
    _agreed(Options(name, hints.sources() | {"the file": stored.config}))
    kind, config, weights = stored.config.get("model_type"), stored.config, stored.weights
    if kind == hooked.MODEL_TYPE:
        model = from_weights(lambda: Network(hooked.transformer(config, weights, name)), name)
    elif kind in gpt2.MODEL_TYPES.values():
        model = from_weights(lambda: gpt2.network(config, weights, name), name)
    else:
        raise ModelError(f"{name} holds a model of the type {kind}; upgrade circuitmatch")
    if len(stored.vocab) != model.cfg.d_vocab:
        raise ModelError(
            f"{name} names {len(stored.vocab)} tokens, but its model has {model.cfg.d_vocab}"
        )
    return replace(
        model,
        vocab=Vocab.of(stored.vocab),
        classes=Vocab.parse(stored.classes) if stored.classes else None,
        task=stored.task,
        train_lengths=stored.train_lengths,
        training=stored.training,
        labels=tuple(stored.labels),
    )
