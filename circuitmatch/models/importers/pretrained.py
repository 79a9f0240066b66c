"""A Hugging Face model from a folder or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, PretrainedConfig
from transformers.utils import logging

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import (
    check_claims,
)
from circuitmatch.models.files import check_real
from circuitmatch.models.importers.classes import NO_POSITIONS, WITHOUT_POSITIONS, check_class
from circuitmatch.models.importers.hints import Hints
from circuitmatch.models.importers.huggingface import check_architecture, config_of, from_live
from circuitmatch.models.importers.options import ACTIVATION, HEADS, Options
from circuitmatch.models.importers.stored import BUFFERS
from circuitmatch.models.importers.tokens import token_id
from circuitmatch.models.model import Model

_GPT2_POSITIONS = "transformer.wpe.weight"
_CLASSIFIERS = ("SequenceClassification", "TokenClassification")


def from_pretrained(name: str, hints: Hints) -> Model:
    files = [x for end in ("safetensors", "bin") for x in Path(name).glob(f"*.{end}")]
    for path in files:
        check_real(path)
    with _quiet(name):
        stated = PretrainedConfig.get_config_dict(name)[0]
    check_architecture(stated.get("model_type"), name)
    options = Options(name, hints.sources() | {"its config": stated})
    check_class(options)
    config = config_of(stated | options.sources["--config"], name)
    # A config that omits these gets the library's defaults without a word.
    own = config.get_text_config()
    if own is config and hasattr(config, "num_attention_heads"):
        is_stated = config.attribute_map.get("num_attention_heads") in stated.keys() - set(HEADS)
        config.num_attention_heads = config.num_attention_heads if is_stated else options.heads(0)
    for key in (
        x for x in ACTIVATION if own is config and isinstance(getattr(config, x, None), str)
    ):
        setattr(
            config,
            key,
            options.assume(ACTIVATION, "the activation", getattr(config, key), "--activation"),
        )
    named = str((options.merged.get("architectures") or [""])[0])
    kind = getattr(
        transformers,
        f"AutoModelFor{next((x for x in _CLASSIFIERS if named.endswith(x)), 'CausalLM')}",
    )
    with _quiet(name):
        stored = sum(x.stat().st_size for x in files) if files else None
        check_claims(partial(kind.from_config, config), stored, name)
        hf, info = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            weights_only=True,
        )
    for key, theirs, wanted in sorted(info["mismatched_keys"]):
        raise ModelError(
            f"the weights in {name} do not fit its config: {key} has the shape {list(theirs)}, and "
            f"the config's sizes make it {list(wanted)}"
        )
    missing, unused = set(info["missing_keys"]), set(info["unexpected_keys"])
    # Hugging Face fills missing weights at random, and says nothing.
    if named == WITHOUT_POSITIONS or missing == {_GPT2_POSITIONS}:
        torch.nn.init.zeros_(hf.get_parameter(_GPT2_POSITIONS))
        options.notes.append(NO_POSITIONS)
    if missing := missing - {_GPT2_POSITIONS}:
        raise ModelError(f"{name} lacks weights that its config needs: {sorted(missing)[:4]}")
    # Older releases stored the causal mask among the weights.
    if unused := {key for key in unused if not key.endswith(BUFFERS)}:
        raise ModelError(f"{name} has weights that its config does not use: {sorted(unused)[:4]}")
    # Asked for a tokenizer that a folder lacks, the library makes up an empty one.
    tokenizers = ("tokenizer.json", "vocab.json", "tokenizer.model")
    has_tokenizer = not Path(name).is_dir() or any(Path(name, x).is_file() for x in tokenizers)
    lookup = partial(_pretrained_id, name) if has_tokenizer else None
    model = replace(from_live(hf, name), token_id=lookup)
    return replace(model, notes=(*options.notes, *model.notes), has_guesses=options.has_guesses)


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
    except ModelError:
        raise
    except Exception as error:  # The library has no one type for a bad file or a failed download.
        kind = "folder (is a file missing or truncated?)"
        if not Path(name).is_dir():
            kind = "hub model (there is no such local path)"
        raise ModelError(f"cannot load {name} as a Hugging Face {kind}: {brief(error)}") from None
    finally:
        if bars:
            logging.enable_progress_bar()
