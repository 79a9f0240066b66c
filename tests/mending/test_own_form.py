"""Weights that are changed through our transformer must mean the same in the user's own form."""

import json
import runpy

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from transformers import AutoModelForCausalLM

import circuitmatch as cm
from circuitmatch.mending.originals import original_of
from circuitmatch.mending.tracing import traced
from tests.conftest import ROOT, slow
from tests.models.modern import KINDS, Modern
from tests.models.styles import logits, made
from tests.models.test_formats import FILES
from tests.models.test_modules import STYLES
from tests.models.tiny import native, tiny

IDS = torch.randint(6, (2, 20), generator=torch.Generator().manual_seed(0))
QUICK = ["a table by distance", "a gain for each head", "an activation with weights"]
QUICK_FILES = ["lightning_gpt2.ckpt", "ht_pickled_config.pt", "gpt2_nope", "nanogpt_ckpt.pt"]
TIED = """
from tests.data.ordinary.models import Decoder

def net():
    model = Decoder(6, 1, "learned", classes=6, width=16)
    model.head.weight = model.embed.weight
    return model
"""


def disturbed(model):
    """The original, other weights for it, and the logits that our transformer gives for those."""
    original = original_of(model)
    tracing, generator = traced(original, 40), torch.Generator().manual_seed(1)
    weights = dict(original.weights)
    for name in tracing.theirs:
        weights[name] = weights[name] + 0.05 * torch.randn(weights[name].shape, generator=generator)
    weights = original.rounded(weights)
    ours = tracing.transformer(weights)(IDS)
    trained = sum(weights[x].numel() for x in tracing.theirs)
    assert trained > 0.6 * sum(x.numel() for x in weights.values())
    assert not torch.allclose(ours, model.transformer(IDS), atol=0.01)
    return original, weights, ours


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.detach(), theirs.detach().float(), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", [*QUICK, *slow(*(x for x in KINDS if x not in QUICK))])
def test_a_module_of_any_kind_gets_the_weights_that_were_trained(kind):
    module = made(Modern, **KINDS[kind]).eval()
    before = module(IDS)
    original, weights, ours = disturbed(cm.load_model(module, "cpu"))
    copy = original.module(weights)
    assert type(copy) is Modern and module(IDS).equal(before)
    assert_close(ours, copy(IDS))


@pytest.mark.parametrize("name", slow(*STYLES))
def test_a_module_of_any_style_does(name):
    style, options = STYLES[name][:2]
    original, weights, ours = disturbed(cm.load_model(made(style, **options), "cpu"))
    assert_close(ours, logits(original.module(weights), IDS))


@pytest.mark.parametrize(
    "path", [x if x.name in QUICK_FILES else slow(x)[0] for x in FILES], ids=lambda x: x.name
)
def test_a_file_is_written_so_that_it_loads_as_the_first_did(path, tmp_path):
    heads = 2 if path.name.startswith("gpt2") and path.is_file() else None
    original, weights, ours = disturbed(cm.load_model(path, "cpu", n_heads=heads))
    saved = original.save(weights, tmp_path)
    assert_close(ours, cm.load_model(saved, "cpu", n_heads=heads).transformer(IDS))


@pytest.mark.parametrize("kind", ["llama", "gemma", *slow("gpt2", "gpt_neox")])
def test_a_hugging_face_model_stays_one_and_keeps_its_ties(kind, tmp_path):
    hf = tiny(
        kind,
        tie_word_embeddings=True,
        **{"head_dim": 8, "num_key_value_heads": 1} if kind == "gemma" else {},
    )
    hf.save_pretrained(tmp_path / "given")
    (tmp_path / "given/vocab.txt").write_text("0 1")
    for k, source in enumerate((tmp_path / "given", hf)):
        original, weights, ours = disturbed(cm.load_model(source, "cpu"))
        (tmp_path / str(k)).mkdir()
        saved = AutoModelForCausalLM.from_pretrained(original.save(weights, tmp_path / str(k)))
        assert_close(ours, saved(IDS).logits)
        assert saved.get_output_embeddings().weight is saved.get_input_embeddings().weight
    assert (tmp_path / "0/vocab.txt").read_text() == "0 1"
    assert json.loads((tmp_path / "0/config.json").read_text())["model_type"] == kind


@pytest.mark.slow
def test_a_live_bridge_is_copied_as_one():
    original, weights, ours = disturbed(cm.load_model(native(), "cpu"))
    assert_close(ours, original.module(weights)(IDS))


@pytest.mark.parametrize("is_twice", [True, False])
def test_tied_weights_are_saved_as_the_users_file_had_them(is_twice, tmp_path):
    (tmp_path / "net.py").write_text(TIED)
    net, path = runpy.run_path(str(tmp_path / "net.py"))["net"], tmp_path / "net.safetensors"
    if is_twice:
        save_file({key: x.clone() for key, x in net().state_dict().items()}, path)
    else:
        save_model(net(), path)
    original, weights, ours = disturbed(cm.load_model(path, module=f"{tmp_path / 'net.py'}:net"))
    (tmp_path / "out").mkdir()
    fresh, saved = net(), original.save(weights, tmp_path / "out")
    fresh.load_state_dict(load_file(saved)) if is_twice else load_model(fresh, saved)
    assert_close(ours, fresh(IDS))


def test_a_model_without_positions_gets_none_and_a_frozen_weight_stays():
    nope = original_of(cm.load_model(ROOT / "tests/data/d2_no_positions.pt", "cpu"))
    assert "transformer.wte.weight" in nope.weights and "transformer.wpe.weight" not in nope.weights
    module = made(Modern)
    name, first = next(module.named_parameters())
    first.requires_grad_(False)
    assert name not in original_of(cm.load_model(module, "cpu")).weights
