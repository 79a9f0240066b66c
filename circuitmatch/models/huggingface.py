"""Hugging Face models, from a folder, the hub, memory or loose weights, wrapped in a bridge."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig
from transformers.utils import logging

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_finite, difference
from circuitmatch.models.files import check_real
from circuitmatch.models.model import Model
from circuitmatch.models.native import Weights
from circuitmatch.models.options import ACTIVATION, Config, Hints, Options
from circuitmatch.vocab import BOS, EOS, PAD, SEP

ARCHITECTURES = ("gpt2", "gpt_neox", "llama")
NO_POSITIONS = "The model has no position embeddings, so it is run without them (NoPE)."

_GPT2_POSITIONS = "transformer.wpe.weight"
_CLASSIFIERS = ("SequenceClassification", "TokenClassification")


def check_architecture(kind: object, name: str) -> None:
    if kind not in ARCHITECTURES:
        raise ModelError(
            f"{name} has the architecture {kind}, which circuitmatch cannot run faithfully; it "
            f"runs {', '.join(ARCHITECTURES)} and HookedTransformer weights"
        )


def from_parts(config: Config, body: Weights, head: Weights | None, name: str) -> Model:
    """`head` has a `weight` and maybe a `bias`, of any number of logits. None ties it."""
    check_architecture(config.get("model_type"), name)
    try:
        options: Config = config | {"tie_word_embeddings": head is None}
        options |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        with torch.random.fork_rng():
            hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(**options)).float()
            if head:
                layer = torch.nn.Linear(hf.config.hidden_size, len(head["weight"]), "bias" in head)
                layer.load_state_dict(head)
                hf.set_output_embeddings(layer)
        hf.base_model.load_state_dict(body)
    except Exception as error:  # Each architecture rejects a bad config in its own way.
        raise ModelError(f"the weights in {name} do not fit its config: {brief(error)}") from None
    return _bridged(hf, name)


def from_live(hf: Any, name: str) -> Model:
    """The model is taken over, so give a copy of one that is to be kept."""
    check_architecture(hf.config.model_type, name)
    if hf.get_output_embeddings() is not None:
        return _bridged(hf, name)
    head = getattr(hf, "score", None) or getattr(hf, "classifier", None)
    if not isinstance(head, torch.nn.Linear):
        raise ModelError(
            f"{name} has no linear output layer; give a language model or a classifier"
        )
    model = from_parts(hf.config.to_dict(), hf.base_model.state_dict(), head.state_dict(), name)
    ids = torch.arange(min(8, hf.config.max_position_embeddings))[None] % hf.config.vocab_size
    hf.config.pad_token_id = None
    with torch.no_grad():
        wanted = hf.float().cpu().eval()(ids).logits.view(-1, head.out_features)[-1]
        if not difference(model.bridge(ids)[0, -1], wanted)[1]:
            raise ModelError(f"{name} does not classify by a linear layer on its last position")
    return model


def from_pretrained(name: str, hints: Hints) -> Model:
    for path in (x for end in ("safetensors", "bin") for x in Path(name).glob(f"*.{end}")):
        check_real(path)
    with _quiet(name):
        config = PretrainedConfig.get_config_dict(name)[0]
    check_architecture(config.get("model_type"), name)
    options, gpt2 = (
        Options(name, hints.sources() | {"its config": config}),
        config["model_type"] == "gpt2",
    )
    # A config that omits these gets the library's defaults without a word.
    given = {"num_attention_heads": options.heads(config.get("n_embd", 0))}
    default = {"gpt2": "gelu_new", "llama": "silu", "gpt_neox": "gelu"}[config["model_type"]]
    activation = options.assume(ACTIVATION, "the activation", default, "--activation")
    given["activation_function" if gpt2 else "hidden_act"] = activation
    named = str((config.get("architectures") or [""])[0])
    kind = next((x for x in _CLASSIFIERS if named.endswith(x)), "CausalLM")
    with _quiet(name):
        hf, info = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
            weights_only=True,
            **given,
        )
    if named and not hasattr(transformers, named):
        options.notes.append(
            f"The model names its own class, {named}; it was run as {type(hf).__name__}."
        )
    missing, unused = set(info["missing_keys"]), set(info["unexpected_keys"])
    # Hugging Face fills missing weights at random, and says nothing.
    if missing == {_GPT2_POSITIONS}:
        torch.nn.init.zeros_(hf.get_parameter(_GPT2_POSITIONS))
        options.notes.append(NO_POSITIONS)
    elif missing:
        raise ModelError(f"{name} lacks weights that its config needs: {sorted(missing)[:4]}")
    # Older releases stored the causal mask among the weights.
    if unused := {key for key in unused if not key.endswith((".attn.bias", ".masked_bias"))}:
        raise ModelError(f"{name} has weights that its config does not use: {sorted(unused)[:4]}")
    # Asked for a tokenizer that a folder lacks, the library makes up an empty one.
    files = ("tokenizer.json", "vocab.json", "tokenizer.model")
    has_tokenizer = not Path(name).is_dir() or any(Path(name, x).is_file() for x in files)
    lookup = partial(_pretrained_id, name) if has_tokenizer else None
    return replace(from_live(hf, name), notes=tuple(options.notes), token_id=lookup)


def token_id(tokenizer: Any, token: str) -> int | None:
    """A word is read as it would be inside a text, after a space, if that is one token."""
    special = {BOS: "bos", EOS: "eos", SEP: "sep", PAD: "pad"}
    if token in special:
        return getattr(tokenizer, f"{special[token]}_token_id")
    encodings = (tokenizer.encode(x, add_special_tokens=False) for x in (f" {token}", token))
    return next((x[0] for x in encodings if len(x) == 1 and x[0] != tokenizer.unk_token_id), None)


def _pretrained_id(name: str, token: str) -> int | None:
    return token_id(_tokenizer(name), token)


@cache
def _tokenizer(name: str) -> Any:
    with _quiet(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # The library has no one type for a bad file or a failed download.
        kind = "folder (is a file missing or truncated?)"
        if not Path(name).is_dir():
            kind = "hub model (there is no such local path)"
        raise ModelError(f"cannot load {name} as a Hugging Face {kind}: {brief(error)}") from None
    finally:
        if bars:
            logging.enable_progress_bar()


@torch.no_grad()
def _bridged(hf: Any, name: str) -> Model:
    """Wrap the model, which is rewired in place, and compare logits before and after."""
    hf = hf.float().cpu().eval()
    check_finite(hf, name)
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
    gap, close = difference(bridge(ids, **inputs), wanted)
    if not close:
        raise ModelError(
            f"TransformerLens does not reproduce {name}: its logits differ by {gap:.2g}, "
            "so the config has an option that the bridge ignores (such as scale_attn_weights)"
        )
    return Model(bridge, name=name, parity=gap)
