import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import circuitmatch as cm
from circuitmatch.errors import ModelError
from circuitmatch.models.checks import PARITY
from circuitmatch.models.importers.huggingface import token_id
from tests.models.tiny import ARCHITECTURES, plain_logits, strings, tiny


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_folder_with_no_tokenizer_gives_the_same_logits(kind, tmp_path):
    hf = tiny(kind)
    hf.save_pretrained(tmp_path)
    batch = strings(0).with_offsets(np.array([0, 7, 20, 1]))
    model = cm.load_model(tmp_path, "cpu")
    torch.testing.assert_close(model.run(batch).logits, plain_logits(hf, batch), atol=1e-4, rtol=0)
    assert model.parity < 1e-4


def test_a_live_model_is_left_as_it_was_and_run_without_dropout():
    hf = tiny().train()
    keys = list(hf.state_dict())
    model = cm.load_model(hf, "cpu")
    assert hf.training and list(hf.state_dict()) == keys
    assert torch.equal(model.run(strings(0)).logits, model.run(strings(0)).logits)


def saved_without(key, folder):
    hf = tiny()
    hf.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    del weights[key]
    save_file(weights, folder / "model.safetensors")
    return hf


def test_missing_positions_are_zero_not_random(tmp_path):
    hf = saved_without("transformer.wpe.weight", tmp_path)
    torch.nn.init.zeros_(hf.transformer.wpe.weight)
    model = cm.load_model(tmp_path, "cpu")
    torch.testing.assert_close(model.run(strings(0)).logits, plain_logits(hf, strings(0)))
    assert "NoPE" in model.notes[0]


def test_other_missing_weights_are_refused(tmp_path):
    saved_without("transformer.h.1.mlp.c_fc.weight", tmp_path)
    with pytest.raises(ModelError, match=r"lacks weights.*c_fc"):
        cm.load_model(tmp_path)


def test_an_option_that_the_bridge_ignores_fails_the_parity_check(tmp_path):
    tiny(scale_attn_weights=False).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="does not reproduce"):
        cm.load_model(tmp_path)


def test_a_models_own_rounding_does_not_fail_the_parity_check(tmp_path):
    hf = tiny()
    with torch.no_grad():
        hf.lm_head.weight = torch.nn.Parameter(hf.lm_head.weight.clone())
        hf.config.tie_word_embeddings = False
        hf.transformer.wte.weight += 3_000
    hf.save_pretrained(tmp_path)
    model = cm.load_model(tmp_path, "cpu")
    assert model.shortcuts and model.parity > PARITY * plain_logits(hf, strings(0)).abs().max()


DECODERS = {
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8, "do_layer_norm_before": False},
    "bloom": {},
}


@pytest.mark.parametrize("kind", DECODERS)
def test_any_decoder_that_has_a_bridge_runs_through_its_hooks(kind, tmp_path):
    hf, batch = tiny(kind, **DECODERS[kind]), strings(0)
    hf.save_pretrained(tmp_path / "folder")
    torch.save(hf.state_dict(), tmp_path / "m.pt")
    config = tmp_path / "folder" / "config.json"
    for model in (
        cm.load_model(tmp_path / "folder"),
        cm.load_model(tmp_path / "m.pt", config=config),
    ):
        run = model.run(batch, read=["L1H1"])
        torch.testing.assert_close(run.logits, plain_logits(hf, batch), atol=1e-4, rtol=0)
        assert run.activations["L1H1"].shape == (35, 8)
        assert model.attention(batch, ["L0H0"])["L0H0"][0, 3].sum() == pytest.approx(1)


def test_a_model_with_layers_that_cannot_be_patched_is_refused():
    with pytest.raises(ModelError, match="cannot patch an attention head in every layer"):
        cm.load_model(tiny("mamba"))


@pytest.mark.parametrize(
    ("hf", "site", "cause"),
    [
        (lambda: hooked(tiny("llama", num_key_value_heads=1)), "L0H1.k", "share their keys"),
        (lambda: tiny("gpt_neox"), "L0.mid", "in parallel"),
        (lambda: tiny("llama"), "embed.pos", "no position embedding"),
        (tiny, "L2H0", "2 layers of 2 heads"),
    ],
)
def test_a_missing_site_is_explained(hf, site, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.load_model(hf()).run(strings(0), read=[site])


def test_nan_weights_are_refused():
    hf = tiny()
    hf.transformer.h[0].mlp.c_fc.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        cm.load_model(hf)


def test_our_checkpoint_is_plain_data_and_says_what_it_is(examples, trained):
    assert torch.load(examples / "aastar.pt", weights_only=True)["circuitmatch_format"] == 1
    model = trained("aastar")
    assert (model.task, model.vocab) == ("aastar", cm.tasks.get("aastar").vocab)


def test_a_later_format_is_refused(examples, tmp_path):
    stored = torch.load(examples / "aastar.pt", weights_only=True) | {"circuitmatch_format": 99}
    torch.save(stored, tmp_path / "m.pt")
    with pytest.raises(cm.CircuitMatchError, match="format 99"):
        cm.load_model(tmp_path / "m.pt")


def test_loading_never_runs_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weights": MakesFolder()}, tmp_path / "m.pt")
    with pytest.raises(ModelError):
        cm.load_model(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


def test_the_control_keeps_each_tensors_values_and_spares_the_model():
    model = cm.load_model(tiny(), "cpu")
    before = model.run(strings(0)).logits
    control = model.shuffled(0)
    assert torch.equal(model.run(strings(0)).logits, before)
    assert (control.run(strings(0)).logits - before).abs().max() > 0.1
    for ours, theirs in zip(model.bridge.parameters(), control.bridge.parameters(), strict=True):
        assert torch.equal(ours.flatten().sort().values, theirs.flatten().sort().values)


@pytest.mark.parametrize(
    ("template", "start"),
    [(None, "<turn>"), ("{{ bos_token }}", "<turn>"), ("<turn>{{ role }}<end>", "<text>")],
)
def test_a_chat_model_starts_with_a_token_that_opens_no_turn(template, start):
    ids = {"<text>": 0, "<turn>": 1, "<end>": 2}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel(ids, "<text>")),
        bos_token="<turn>",
        eos_token="<end>",
        unk_token="<text>",
        chat_template=template,
    )
    assert token_id(tokenizer, "<bos>") == ids[start]


def hooked(source):
    return replace(cm.load_model(source, "cpu"), shortcuts=False)
