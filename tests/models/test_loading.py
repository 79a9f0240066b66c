import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

import circuitmatch as cm
from circuitmatch import theory
from circuitmatch.errors import ModelError
from circuitmatch.models.checks import PARITY
from circuitmatch.models.importers.bridge import FAMILIES
from circuitmatch.models.importers.tokens import token_id
from tests.conftest import slow
from tests.models.test_formats import assert_same
from tests.models.test_shortcuts import SCORED, SOURCE, swapped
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


def test_an_option_that_the_bridge_ignores_is_kept(tmp_path):
    (hf := tiny(scale_attn_weights=False)).save_pretrained(tmp_path)
    assert_same(cm.load_model(tmp_path), hf)


def test_a_models_own_rounding_does_not_fail_the_parity_check(tmp_path):
    hf = tiny()
    with torch.no_grad():
        hf.lm_head.weight = torch.nn.Parameter(hf.lm_head.weight.clone())
        hf.config.tie_word_embeddings = False
        hf.transformer.wte.weight += 3_000
    hf.save_pretrained(tmp_path)
    model = cm.load_model(tmp_path, "cpu")
    assert model.transformer and model.parity > PARITY


WINDOW, GROUPED = {"sliding_window": 4}, {"num_key_value_heads": 1, "head_dim": 8}
SOME_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]} | WINDOW
DECODERS = {
    "qwen3": GROUPED,
    "gemma2": GROUPED | WINDOW,
    "bloom": {"num_attention_heads": 8, "hidden_size": 64},
    "qwen2": {"use_sliding_window": True} | SOME_LAYERS | GROUPED,
    "gemma": GROUPED,
    "gemma3_text": GROUPED | SOME_LAYERS,
    "mistral": GROUPED | WINDOW,
    "starcoder2": GROUPED | WINDOW,
    "phi3": {"pad_token_id": 5} | WINDOW,
    "phi": {},
    "stablelm": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "olmo": {"pad_token_id": 5},
    "olmo2": {"pad_token_id": 5} | GROUPED,
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
}


def test_every_family_that_is_read_from_its_bridge_is_tested():
    assert {*FAMILIES} == {*DECODERS, *ARCHITECTURES, "native"}


@pytest.mark.parametrize("kind", [*[*DECODERS][:3], *slow(*[*DECODERS][3:])])
def test_a_decoder_is_represented_and_patched_as_its_bridge_is(kind, tmp_path):
    hf, batch = tiny(kind, **DECODERS[kind]), strings(0)
    hf.save_pretrained(tmp_path / "folder")
    torch.save(hf.state_dict(), tmp_path / "m.pt")
    config = tmp_path / "folder" / "config.json"
    for model in (
        cm.load_model(tmp_path / "folder"),
        cm.load_model(tmp_path / "m.pt", config=config),
    ):
        assert model.transformer
        logits = model.run(batch).logits
        torch.testing.assert_close(logits, plain_logits(hf, batch), atol=1e-4, rtol=0)
    both = model, replace(model, shortcuts=False)
    sets = [(cm.Site.parse(x),) for x in ("L0H1", "L1H0.q", "L0MLP")]
    ours, theirs = (torch.stack(swapped(x, SOURCE, SCORED["some"], sets)) for x in both)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    ours, theirs = (x.attention(batch, ["L0H0"])["L0H0"][2] for x in both)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_a_decoder_that_we_do_not_represent_runs_through_its_hooks():
    hf = tiny("opt", ffn_dim=32, word_embed_proj_dim=8, do_layer_norm_before=False)
    model, batch = cm.load_model(hf), strings(0)
    run = model.run(batch, read=["L1H1"])
    torch.testing.assert_close(run.logits, plain_logits(hf, batch), atol=1e-4, rtol=0)
    assert model.transformer is None and run.activations["L1H1"].shape == (35, 8)
    assert model.attention(batch, ["L0H0"])["L0H0"][0, 3].sum() == pytest.approx(1)
    assert (model.shuffled(0).run(batch).logits - run.logits).abs().max() > 0.01
    with pytest.raises(ModelError, match=r"cannot say what its R\(T\) is"):
        theory.regularizer(model)


class Unturned(LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, **more):
        more["attention_mask"] = torch.ones_like(input_ids)
        return super().forward(input_ids, position_ids=torch.zeros_like(input_ids), **more)


def unturned():
    own = Unturned(tiny("llama").config).eval()
    own.load_state_dict(tiny("llama").state_dict())
    return own


def test_a_class_of_the_users_own_is_never_run_as_the_stock_one(tmp_path):
    own, folder = unturned(), tmp_path / "folder"
    own.save_pretrained(folder)
    torch.save(own, tmp_path / "whole.pt")
    torch.save({"model": own.state_dict(), "config": own.config.to_dict()}, tmp_path / "parts.pt")
    for source in (folder, tmp_path / "whole.pt", tmp_path / "parts.pt"):
        with pytest.raises(ModelError, match=r"class .*Unturned.*--module"):
            cm.load_model(source)
    model = cm.load_model(folder, module=f"{__file__}:unturned")
    assert model.transformer
    assert_same(model, own)
    assert_same(
        cm.load_model(folder, config={"architectures": ["LlamaForCausalLM"]}), tiny("llama")
    )
    assert (
        plain_logits(own, strings(0)) - plain_logits(tiny("llama"), strings(0))
    ).abs().max() > 0.1


def test_a_folder_with_code_of_its_own_is_not_guessed_at(tmp_path):
    tiny(auto_map={"AutoModelForCausalLM": "modeling.GPT2LMHeadModel"}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"modeling.GPT2LMHeadModel.*--module"):
        cm.load_model(tmp_path)


def overflowing():
    hf = tiny("llama")
    for weight in hf.model.layers[0].mlp.parameters():
        weight.data *= 1e20
    return hf


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: tiny(num_hidden_layers=0), "no layers|no layer was recognised"),
        (lambda: tiny(vocab_size=1), "only one token"),
        (overflowing, "overflow"),
    ],
)
def test_a_degenerate_model_is_refused_by_name(build, cause, tmp_path):
    (hf := build()).save_pretrained(tmp_path / "folder")
    torch.save(hf.state_dict(), tmp_path / "m.pt")
    for source in (hf, tmp_path / "folder", tmp_path / "m.pt"):
        with pytest.raises(ModelError, match=cause):
            cm.load_model(source, n_heads=2)


def test_a_batch_with_the_tokens_in_another_order_is_renumbered(trained):
    model, rows = trained("bin_majority"), ["<bos> 1 1 0 <sep>"]
    other = cm.Batch.from_tokens(cm.Vocab.of(model.vocab.tokens[::-1]), rows)
    own = cm.Batch.from_tokens(model.vocab, rows)
    assert model.run(other).logits.equal(model.run(own).logits)
    assert model.attention(other, ["L0H0"])["L0H0"].equal(model.attention(own, ["L0H0"])["L0H0"])
    with pytest.raises(cm.CircuitMatchError, match="x is not in the vocabulary"):
        model.run(cm.Batch.from_tokens(cm.Vocab.parse("x 0 1"), ["x 1"]))


def test_bf16_leaves_the_rotary_frequencies_as_they_are():
    hf = tiny("llama", max_position_embeddings=600)
    model, positions = cm.load_model(hf, "cpu", bf16=True), torch.tensor([[500]])
    wanted = hf.model.rotary_emb(torch.zeros(1), positions)[0][0, 0]
    ours = model.transformer.layers[0].attn.key_steps[0].cos[500]
    theirs = model.bridge.rotary_emb.original_component(torch.zeros(1), positions)[0][0, 0]
    assert (ours - wanted).abs().max() < 0.01 and theirs.equal(wanted)
    assert model.bridge(torch.tensor([[1, 2]])).dtype == torch.bfloat16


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
    for ours, theirs in zip(*(x.transformer.parameters() for x in (model, control)), strict=True):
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
