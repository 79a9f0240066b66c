"""Hugging Face models, from memory or from loose weights."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import (
    bidirectional,
    check_claims,
    check_finite,
    check_sizes,
    difference,
    is_close,
    stored_bytes,
)
from circuitmatch.models.importers.classes import NO_POSITIONS, is_stock
from circuitmatch.models.importers.module.mapping import from_module
from circuitmatch.models.importers.module.running import MAX_CONTEXT
from circuitmatch.models.importers.options import LAYERS, Config
from circuitmatch.models.importers.stored import Weights
from circuitmatch.models.importers.verifying import SMALL, Trial, represented, through_hooks
from circuitmatch.models.model import Model


class Unbridged(ModelError):
    """TransformerLens has no faithful bridge for the model."""


def check_architecture(kind: object, name: str) -> None:
    """Refuse anything but a decoder that both libraries know. Logits are checked afterwards."""
    stock = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(kind))
    if stock not in SUPPORTED_ARCHITECTURES or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise Unbridged(
            f"{name} has the architecture {kind}, which is not a decoder that TransformerLens "
            "bridges; if it is your own nn.Module, give --module FILE.py:NAME"
        )


def prefix(config: Config) -> str:
    """Return what the names of a language model's weights start with, outside its output layer."""
    stock = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]])
    return f"{stock.base_model_prefix}."


def from_parts(config: Config, body: Weights, head: Weights | None, name: str) -> Model:
    """Build a model from a config and weights.

    `head` has a `weight` and maybe a `bias`, of any number of logits. None ties it.
    """
    check_architecture(config.get("model_type"), name)
    rotary = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rotary, dict) and any(isinstance(x, list) for x in rotary.values()):
        raise ModelError(
            f"{name} has lists in its rope_parameters, as models do whose rotary frequencies "
            "change with the input's length; circuitmatch cannot run it faithfully"
        )
    try:
        options: Config = config | {"tie_word_embeddings": head is None}
        options |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        build = partial(AutoModelForCausalLM.from_config, config_of(options, name))
        check_claims(build, stored_bytes(body, head or {}), name)
        with torch.random.fork_rng(devices=[]):
            hf = build().float()
            if head:
                layer = torch.nn.Linear(
                    head["weight"].shape[1], len(head["weight"]), "bias" in head
                )
                layer.load_state_dict(head)
                hf.set_output_embeddings(layer)
        hf.base_model.load_state_dict(body)
    except ModelError:
        raise
    except Exception as error:  # Each architecture rejects a bad config in its own way.
        raise ModelError(f"the weights in {name} do not fit its config: {brief(error)}") from None
    return _read(hf, name)


def from_live(hf: Any, name: str) -> Model:
    """Read a Hugging Face model. It is taken over, so give a copy of one that is to be kept."""
    n_ctx = getattr(hf.config, "max_position_embeddings", None)
    try:
        check_architecture(hf.config.model_type, name)
        notes = [NO_POSITIONS] if _fill_positions(hf) else []
        is_classifier = hf.get_output_embeddings() is None
        model = _classifier(hf, name) if is_classifier else None
    except Unbridged as error:
        # A class or an option of the user's own may still compute a plain transformer.
        return _traced(hf, n_ctx, name, error)
    model = model or _read(hf, name)
    return replace(model, notes=(*notes, *model.notes))


@torch.no_grad()
def _classifier(hf: Any, name: str) -> Model:
    """Read a classifier as a language model with its output layer."""
    head = getattr(hf, "score", None) or getattr(hf, "classifier", None)
    if not isinstance(head, torch.nn.Linear):
        raise Unbridged(f"{name} has no linear output layer; give a language model or a classifier")
    model = from_parts(hf.config.to_dict(), hf.base_model.state_dict(), head.state_dict(), name)
    hf = hf.float().cpu().eval()
    hf.config.pad_token_id = None
    generator, gaps = torch.Generator().manual_seed(0), []
    for length in (2, 8, 32, 128):
        ids = torch.randint(
            model.cfg.d_vocab, (1, min(length, model.cfg.n_ctx)), generator=generator
        )
        wanted = hf(ids).logits.view(-1, head.out_features)
        gaps.append(difference(model.network.module(ids)[0, -len(wanted) :], wanted))
    if not is_close(max(gaps), model.rounding):
        raise Unbridged(f"{name} is not its stock body followed by a linear layer")
    return replace(model, parity=max(gaps))


def config_of(options: Config, name: str) -> Any:
    # Some configs make a list with an entry for each layer.
    for key in LAYERS:
        check_sizes(options.get(key), options.get("vocab_size"), name)
    try:
        return AutoConfig.for_model(**options)
    except Exception as error:  # Each architecture rejects a bad config in its own way.
        raise ModelError(f"the config of {name} is not valid: {brief(error)}") from None


def _fill_positions(hf: Any) -> bool:
    """Put a table in place of the module that returns 0, by which Huang et al. remove GPT-2's
    positions."""
    table, size = getattr(hf.base_model, "wpe", None), getattr(hf.config, "n_positions", 0)
    if table is None or isinstance(table, torch.nn.Embedding):
        return False
    with torch.no_grad():
        values = torch.zeros(1, size, hf.config.n_embd) + table(torch.arange(size)[None])
    hf.base_model.wpe = torch.nn.Embedding.from_pretrained(values[0], freeze=False)
    return not values.any()


@torch.no_grad()
def _read(hf: Any, name: str) -> Model:
    """Read a language model, which is rewired in place, by the first way that gives its logits.

    A small model that the bridge gets wrong, or that has a class of the user's, is traced as any
    module is. What is left runs through the bridge's hooks.
    """
    hf, config = hf.float().cpu().eval(), hf.config.get_text_config()
    tokens = hf.get_input_embeddings().num_embeddings
    check_finite(hf, name)
    check_sizes(getattr(config, "num_hidden_layers", None), tokens, name)
    if getattr(config, "is_causal", True) is False:
        raise bidirectional(name, "is_causal")
    n_ctx = getattr(config, "max_position_embeddings", None)
    spare = copy.deepcopy(hf) if hf.num_parameters() <= SMALL else None
    try:
        bridge, trial, gap = _bridged(hf, tokens, n_ctx, name)
    except Unbridged as error:
        return _traced(spare, n_ctx, name, error)
    if model := represented(bridge, trial, name):
        return model
    if spare is not None and not all(is_stock(type(x).__module__) for x in spare.modules()):
        with suppress(ModelError):
            return _as_module(spare, n_ctx, name)
    return through_hooks(bridge, gap, trial, name)


def _as_module(hf: Any, n_ctx: int | None, name: str) -> Model:
    return from_module(hf, name, min(n_ctx or MAX_CONTEXT, MAX_CONTEXT))


def _traced(hf: Any, n_ctx: int | None, name: str, error: Unbridged) -> Model:
    """Read as a plain module a model that has no bridge, for the reason in `error`."""
    if hf is None:
        raise error
    try:
        return _as_module(hf, n_ctx, name)
    except ModelError as other:
        raise ModelError(f"{error}. As a plain module: {other}") from None


def _bridged(hf: Any, tokens: int, n_ctx: int | None, name: str) -> tuple[Any, Trial, float]:
    """Return the model's bridge, its own logits, and how far the bridge's are from those."""
    try:
        trial = Trial.of(hf, tokens, n_ctx, name)
        # A fused kernel has no attention pattern to read.
        hf.set_attn_implementation("eager")
        stock = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[hf.config.model_type]
        bridge = build_bridge_from_module(hf, stock, hf_config=hf.config).eval()
        gap = trial.gap(bridge)
    except ModelError:
        raise
    except Exception as error:  # An option that an adapter does not expect fails in any way.
        raise Unbridged(f"TransformerLens cannot run {name}: {brief(error)}") from None
    if not is_close(gap, trial.rounding):
        raise Unbridged(
            f"TransformerLens does not reproduce {name}: its logits differ by {gap:.2g}"
        )
    return bridge, trial, gap
