"""From a file, folder, hub name or live model to a `Model` that gives the same logits."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel
from transformers.utils import logging

from circuitmatch.batch import Batch
from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import pick_device
from circuitmatch.models.model import Model
from circuitmatch.models.native import MODEL_TYPE, native_bridge
from circuitmatch.vocab import Vocab

ARCHITECTURES = ("gpt2", "gpt_neox", "llama")
PARITY = 1e-4
"""The largest logit difference accepted, as a share of the largest logit if that is above 1."""

_GPT2_POSITIONS = "transformer.wpe.weight"


def load_model(
    source: "str | Path | Model | Checkpoint | TransformerBridge | PreTrainedModel",
    device: str = "auto",
) -> Model:
    """Load our `.pt`, a Hugging Face folder or hub name, or a copy of a live model.

    No code from a file is ever run.
    """
    if isinstance(source, Model):
        return source
    where = pick_device(device)
    if isinstance(source, TransformerBridge):
        _check_finite(source, "the bridge")
        model = Model(copy.deepcopy(source).float().eval(), name="a TransformerBridge")
    elif isinstance(source, PreTrainedModel):
        _check_architecture(source.config.model_type, type(source).__name__)
        model = _bridged(copy.deepcopy(source), type(source).__name__)
    elif isinstance(source, Checkpoint):
        model = _from_checkpoint(source, "a checkpoint")
    elif not isinstance(source, str | Path):
        raise ModelError(
            f"a {type(source).__name__} is not a path, a TransformerBridge or a Hugging Face model"
        )
    elif Path(source).is_file():
        model = _from_checkpoint(Checkpoint.load(Path(source)), str(source))
    elif Path(source).is_dir() or _is_hub_name(source):
        model = _from_pretrained(str(source))
    else:
        raise ModelError(f"there is no model at {source}")
    model.bridge.to(where, print_details=False)
    return _with_checked_shortcuts(replace(model))


def _with_checked_shortcuts(model: Model) -> Model:
    """Fall back on the bridge's own pass if ours does not give its logits."""
    rng, cfg = np.random.default_rng(0), model.cfg
    vocab = Vocab.of(map(str, range(min(cfg.d_vocab, 1_000))))
    batch = Batch.from_symbols(vocab, list(rng.integers(len(vocab), size=(4, min(cfg.n_ctx, 32)))))
    batch = batch.with_offsets(rng.integers(cfg.n_ctx - batch.lengths + 1))
    hooked = replace(model, shortcuts=False)
    wanted = hooked.run(batch).logits
    return model if _difference(model.run(batch).logits, wanted)[1] else hooked


def _difference(logits: torch.Tensor, wanted: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether it is small enough."""
    difference = float((logits - wanted).abs().max())
    return difference, difference <= PARITY * max(1.0, float(wanted.abs().max()))


def _is_hub_name(source: str | Path) -> bool:
    """`owner/name`, unless it looks like a mistyped local path."""
    path = Path(source)
    is_file = path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".crasp")
    local = is_file or path.parent.exists() or str(source).startswith((".", "/", "~"))
    return isinstance(source, str) and len(path.parts) == 2 and not local


def _check_finite(module: torch.nn.Module, name: str) -> None:
    for key, weight in module.named_parameters():
        if not weight.isfinite().all():
            key = key.replace("._original_component", "")
            raise ModelError(f"{name} has NaN or infinite weights, in {key}")


def _check_architecture(kind: object, name: str) -> None:
    if kind not in ARCHITECTURES:
        raise ModelError(
            f"{name} has the architecture {kind}, and circuitmatch runs {', '.join(ARCHITECTURES)}"
        )


def _from_checkpoint(stored: Checkpoint, name: str) -> Model:
    if stored.config.get("model_type") == MODEL_TYPE:
        model = Model(native_bridge(stored.config, stored.weights, name), name=name)
        _check_finite(model.bridge, name)
    else:
        _check_architecture(stored.config.get("model_type"), name)
        try:
            with torch.random.fork_rng():
                hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(**stored.config))
            hf.load_state_dict(stored.weights)
        except Exception as error:  # Each architecture rejects a bad config in its own way.
            raise ModelError(
                f"the weights in {name} do not fit its config: {brief(error)}"
            ) from None
        model = _bridged(hf, name)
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


def _from_pretrained(name: str) -> Model:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise ModelError(f"the folder {name} has no config.json, so it is not a Hugging Face model")
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        _check_architecture(PretrainedConfig.get_config_dict(name)[0].get("model_type"), name)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
            weights_only=True,
        )
    except ModelError:
        raise
    except Exception as error:  # The library has no one type for a bad file or a failed download.
        kind = "folder" if Path(name).is_dir() else "hub model (there is no such local path)"
        raise ModelError(f"cannot load {name} as a Hugging Face {kind}: {brief(error)}") from None
    finally:
        if bars:
            logging.enable_progress_bar()
    hf, info = loaded
    notes: tuple[str, ...] = ()
    missing, unused = set(info["missing_keys"]), set(info["unexpected_keys"])
    # Hugging Face fills missing weights at random, and says nothing.
    if missing == {_GPT2_POSITIONS}:
        torch.nn.init.zeros_(hf.get_parameter(_GPT2_POSITIONS))
        notes = ("The model has no position embeddings, so it is run without them (NoPE).",)
    elif missing:
        raise ModelError(f"{name} lacks weights that its config needs: {sorted(missing)[:4]}")
    # Older releases stored the causal mask among the weights.
    if unused := {key for key in unused if not key.endswith((".attn.bias", ".masked_bias"))}:
        raise ModelError(f"{name} has weights that its config does not use: {sorted(unused)[:4]}")
    return replace(_bridged(hf, name), notes=notes)


@torch.no_grad()
def _bridged(hf: Any, name: str) -> Model:
    """Wrap the model, which is rewired in place, and compare logits before and after."""
    hf = hf.float().cpu().eval()
    _check_finite(hf, name)
    generator = torch.Generator().manual_seed(0)
    n_ctx = hf.config.max_position_embeddings
    length = min(n_ctx, 32)
    ids = torch.randint(hf.config.vocab_size, (4, length), generator=generator)
    offsets = torch.randint(n_ctx - length + 1, (4, 1), generator=generator)
    inputs = {"position_ids": offsets + torch.arange(length), "attention_mask": ids >= 0}
    wanted = getattr(hf(ids, **inputs), "logits", None)
    if wanted is None or wanted.ndim != 3:
        raise ModelError(f"{name} does not give logits at every position")
    stock = next(c.__name__ for c in type(hf).__mro__ if c.__module__.startswith("transformers."))
    bridge = build_bridge_from_module(hf, stock, hf_config=hf.config).eval()
    difference, close = _difference(bridge(ids, **inputs), wanted)
    if not close:
        raise ModelError(
            f"TransformerLens does not reproduce {name}: its logits differ by {difference:.2g}, "
            "so the config has an option that the bridge ignores (such as scale_attn_weights)"
        )
    return Model(bridge, name=name, parity=difference)
