"""From a file, folder, hub name or live model to a `Model` that gives the same logits."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import PretrainedConfig, PreTrainedModel

from circuitmatch.data.files import MODEL_SUFFIXES
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import ModelError, suggest
from circuitmatch.models import files, huggingface
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.checks import check_finite
from circuitmatch.models.devices import pick_device, precision_notes
from circuitmatch.models.foreign import from_foreign
from circuitmatch.models.hints import Hints
from circuitmatch.models.model import Model
from circuitmatch.models.modules.building import build
from circuitmatch.models.modules.mapping import from_module
from circuitmatch.models.modules.running import private_copy
from circuitmatch.models.native import MODEL_TYPE, native_model
from circuitmatch.models.options import ACTIVATION, HEADS, Config, Options, read_config
from circuitmatch.models.stored import weights_in
from circuitmatch.models.verifying import verified

Source = str | Path | Model | Checkpoint | nn.Module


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
    model = _built(source, module) if module else _loaded(source, hints)
    if module or isinstance(source, nn.Module):
        own = {HEADS[0]: model.cfg.n_heads, ACTIVATION[0]: model.cfg.act_fn}
        own |= getattr(model.bridge.original_model, "config", PretrainedConfig()).to_dict()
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
    # On the CPU, where no setting of a GPU's precision blurs the comparison.
    model.bridge.to("cpu", print_details=False)
    model = verified(model)
    model.bridge.to(where, print_details=False)
    notes = [*model.notes, *precision_notes(where)]
    if bf16:
        model.bridge.to(torch.bfloat16, print_details=False)
        notes.append(
            "The model was run in bfloat16, so its logits differ a little from the file's."
        )
    return replace(model, notes=tuple(notes), origin=tuple(map(str, words)) if typed else ())


def _built(source: Source, reference: str) -> Model:
    if not isinstance(source, str | Path) or not Path(source).expanduser().is_file():
        raise ModelError(f"with --module, the model is a file of its weights, and {source} is none")
    options = Options(str(source), {})
    weights = weights_in(files.read(Path(source).expanduser()), options)
    model = _from_live(build(reference, weights, str(source)), str(source))
    return replace(model, notes=(*options.notes, *model.notes))


def _from_live(source: nn.Module, name: str) -> Model:
    if isinstance(source, TransformerBridge):
        check_finite(source, "the bridge")
        lookup = partial(huggingface.token_id, source.tokenizer) if source.tokenizer else None
        return Model(copy.deepcopy(source).float().eval(), name, token_id=lookup)
    if isinstance(source, PreTrainedModel):
        try:
            return huggingface.from_live(private_copy(source, name), name)
        except huggingface.Unbridged as error:
            # A class or an option of the user's own may still compute a plain transformer.
            try:
                return from_module(source, name)
            except ModelError as other:
                raise ModelError(f"{error}. As a plain module: {other}") from None
    return from_module(source, name)


def _loaded(source: Source, hints: Hints) -> Model:
    if isinstance(source, nn.Module):
        is_bridge = isinstance(source, TransformerBridge)
        return _from_live(source, "a TransformerBridge" if is_bridge else type(source).__name__)
    if isinstance(source, Checkpoint):
        return _from_checkpoint(source, "a checkpoint", hints)
    if not isinstance(source, str | Path):
        raise ModelError(f"a {type(source).__name__} is neither a path nor an nn.Module")
    path = Path(source).expanduser()
    if path.is_dir():
        config = path / "config.json"
        if config.is_file() and "model_type" in read_config(config):
            return huggingface.from_pretrained(str(path), hints)
        found = sorted(x for x in path.iterdir() if x.suffix in MODEL_SUFFIXES)
        if len(found) != 1:
            raise ModelError(
                f"the folder {path} has no config.json of a Hugging Face model, and {len(found)} "
                "checkpoints; give the path of one file"
            )
        path = found[0]
    if path.is_file():
        stored = files.read(path)
        if checkpoint := Checkpoint.of(stored, path):
            return _from_checkpoint(checkpoint, str(path), hints)
        return from_foreign(stored, path, hints)
    if _is_hub_name(source):
        return huggingface.from_pretrained(str(source), hints)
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
    if stored.config.get("model_type") == MODEL_TYPE:
        model = native_model(stored.config, stored.weights, name)
    else:
        body = {key.partition(".")[2]: x for key, x in stored.weights.items() if key.count(".") > 1}
        head = {
            key.partition(".")[2]: x for key, x in stored.weights.items() if key.count(".") == 1
        }
        is_tied = stored.config.get(
            "tie_word_embeddings", stored.config.get("model_type") == "gpt2"
        )
        model = huggingface.from_parts(stored.config, body, None if is_tied else head, name)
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
