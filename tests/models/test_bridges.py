"""`model.bridge` as a TransformerLens model, whatever the model was read from."""

import subprocess
import sys

import pytest
import torch

import circuitmatch as cm
from tests.conftest import ROOT
from tests.models.modern import Modern, alibi
from tests.models.styles import made
from tests.models.test_formats import FORMATS
from tests.models.test_modules import BASE, batch
from tests.models.tiny import tiny

SOURCES = {
    "checkpoint": lambda: ROOT / "examples/bin_majority.pt",
    "HookedTransformer": lambda: FORMATS / "ht_pickled_config.pt",
    "Hugging Face": lambda: tiny("llama"),
    "module": lambda: made(Modern, scores=alibi),
}


@pytest.fixture(params=SOURCES)
def model(request):
    return cm.load_model(SOURCES[request.param](), "cpu")


def test_its_cache_gradients_and_hook_on_the_scores_work(model):
    logits, cache = model.bridge.run_with_cache(BASE)
    scores, pattern = (cache[f"blocks.0.attn.hook_{x}"] for x in ("attn_scores", "pattern"))
    torch.testing.assert_close(scores.softmax(-1), pattern)
    written = torch.einsum("sphd,hdm->spm", cache["blocks.0.attn.hook_z"], model.bridge.W_O[0])
    change = cache["blocks.0.hook_attn_out"] - written
    torch.testing.assert_close(change, change[:1, :1].expand_as(change), atol=1e-5, rtol=0)
    assert cache["ln_final.hook_scale"].shape == (*BASE.shape, 1)
    logits.sum().backward()
    assert model.bridge.embed.weight.grad.abs().max() > 0


@torch.no_grad()
def test_an_edit_of_its_weights_reaches_the_analysis(model):
    before = model.run(batch(BASE)).logits
    model.bridge.blocks[0].attn.v.weight.mul_(0.5)
    after = model.run(batch(BASE)).logits
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(after, model.bridge(BASE).flatten(0, 1), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_checkpoint_and_a_module_are_run_without_importing_transformer_lens():
    code = """import sys, circuitmatch as cm
from tests.models.styles import Rotary
for source in ("examples/d2.pt", Rotary()):
    model = cm.load_model(source).shuffled(0)
cm.analyze("examples/d2.pt", "examples/d2.crasp", settings=cm.Settings(pairs=16, sequences=64))
print({"transformer_lens", "transformers"} & sys.modules.keys())"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "set()", done.stderr
