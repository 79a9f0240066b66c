"""From a file, folder, hub name or live model to a `Model` that gives the same logits."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedModel

from circuitmatch.batch import Batch
from circuitmatch.errors import ModelError
from circuitmatch.files import MODEL_SUFFIXES
from circuitmatch.models import files, huggingface
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.checks import check_finite, difference
from circuitmatch.models.devices import pick_device
from circuitmatch.models.foreign import from_foreign
from circuitmatch.models.model import Model
from circuitmatch.models.native import MODEL_TYPE, native_model
from circuitmatch.models.options import ACTIVATION, HEADS, Config, Hints, Options, read_config
from circuitmatch.vocab import Vocab

Source = str | Path | Model | Checkpoint | TransformerBridge | PreTrainedModel


def load_model(
    source: Source,
    device: str = "auto",
    *,
    n_heads: int | None = None,
    activation: str | None = None,
    config: str | Path | Config | None = None,
    bf16: bool = False,
) -> Model:
    """Load a checkpoint, a Hugging Face folder or hub name, or a copy of a live model.

    No code from a file is ever run. `n_heads`, `activation` and `config` (a dict or a JSON file)
    supply what a file of weights does not say; `Model.notes` lists what was still assumed.
    """
    if isinstance(source, Model):
        return source
    where = pick_device(device)
    model = _loaded(source, Hints(n_heads, activation, config))
    model.bridge.to(where, print_details=False)
    flags = {"--n-heads": n_heads, "--activation": activation, "--config": config}
    words = [source, *(x for flag in flags.items() if flag[1] for x in flag), *["--bf16"] * bf16]
    typed = all(isinstance(x, str | Path | int) for x in words)
    model = _checked(replace(model, origin=tuple(map(str, words)) if typed else ()))
    if bf16:
        model.bridge.to(torch.bfloat16, print_details=False)
        note = "The model was run in bfloat16, so its logits differ a little from the file's."
        return replace(model, notes=(*model.notes, note))
    return model


def _loaded(source: Source, hints: Hints) -> Model:
    if isinstance(source, TransformerBridge):
        check_finite(source, "the bridge")
        lookup = partial(huggingface.token_id, source.tokenizer) if source.tokenizer else None
        return Model(copy.deepcopy(source).float().eval(), "a TransformerBridge", token_id=lookup)
    if isinstance(source, PreTrainedModel):
        return huggingface.from_live(copy.deepcopy(source), type(source).__name__)
    if isinstance(source, Checkpoint):
        return _from_checkpoint(source, "a checkpoint", hints)
    if not isinstance(source, str | Path):
        raise ModelError(
            f"a {type(source).__name__} is not a path, a TransformerBridge or a Hugging Face model"
        )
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
    raise ModelError(f"there is no model at {source}; a hub name is written owner/name")


def _checked(model: Model) -> Model:
    """Refuse a model that looks ahead, and use the bridge's own pass if ours differs from it."""
    rng, cfg = np.random.default_rng(0), model.cfg
    vocab = Vocab.of(map(str, range(min(cfg.d_vocab, 1_000))))
    batch = Batch.from_symbols(vocab, list(rng.integers(len(vocab), size=(4, min(cfg.n_ctx, 32)))))
    batch = batch.with_offsets(rng.integers(cfg.n_ctx - batch.lengths + 1))
    hooked = replace(model, shortcuts=False)
    wanted = hooked.run(batch).logits
    if model.network and difference(model.run(batch).logits, wanted)[1]:
        return model
    early = batch.place < batch.lengths[0] // 2
    if early.any() and not difference(hooked.run(batch, early).logits, wanted[early])[1]:
        raise ModelError(f"{model.name} has bidirectional attention, and C-RASP only looks back")
    return hooked


def _is_hub_name(source: str | Path) -> bool:
    """`owner/name`, unless it looks like a mistyped local path."""
    path = Path(source)
    is_file = path.suffix in (*MODEL_SUFFIXES, ".crasp")
    local = is_file or path.parent.exists() or str(source).startswith((".", "/", "~"))
    return isinstance(source, str) and len(path.parts) == 2 and not local


def _from_checkpoint(stored: Checkpoint, name: str, hints: Hints) -> Model:
    options = Options(name, hints.sources() | {"the file": stored.config})
    options.get(HEADS, "the number of heads")
    options.get(ACTIVATION, "the activation")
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
        task=stored.task,
        train_lengths=stored.train_lengths,
        training=stored.training,
        labels=tuple(stored.labels),
    )
