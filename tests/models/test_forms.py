"""One model in every form that we read, which must give one report and one R(T)."""

from dataclasses import astuple, replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import GPT2Config, GPT2LMHeadModel

import circuitmatch as cm
from circuitmatch import theory
from tests.conftest import ROOT, slow

PATH = ROOT / "examples/d2.pt"
STORED = torch.load(PATH)
CONFIG, WEIGHTS = GPT2Config(**STORED["config"]), STORED["weights"]
WIDTH, HEADS = CONFIG.n_embd, CONFIG.n_head


class Written(nn.Module):
    """GPT-2 as someone might write it, with its norms and its GELU spelled out."""

    def __init__(self):
        super().__init__()
        self.own = nn.ParameterDict({k.replace(".", "/"): x.clone() for k, x in WEIGHTS.items()})

    def pair(self, path):
        return (self.own[f"transformer/{path}/{x}"] for x in ("weight", "bias"))

    def linear(self, x, path):
        weight, bias = self.pair(path)
        return x @ weight + bias

    def norm(self, x, path):
        (gain, bias), x = self.pair(path), x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + bias

    def forward(self, ids):
        tokens, places = (self.own[f"transformer/{x}/weight"] for x in ("wte", "wpe"))
        x = tokens[ids] + places[: ids.shape[1]]
        for n in range(CONFIG.n_layer):
            qkv = self.linear(self.norm(x, f"h/{n}/ln_1"), f"h/{n}/attn/c_attn")
            q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.linear(z.transpose(1, 2).flatten(2), f"h/{n}/attn/c_proj")
            h = self.linear(self.norm(x, f"h/{n}/ln_2"), f"h/{n}/mlp/c_fc")
            h = 0.5 * h * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (h + 0.044715 * h**3)))
            x = x + self.linear(h, f"h/{n}/mlp/c_proj")
        return self.norm(x, "ln_f") @ self.own["lm_head/weight"].T


def live():
    hf = GPT2LMHeadModel(CONFIG).eval()
    hf.load_state_dict(WEIGHTS)
    return hf


def bridge():
    hf = live()
    return build_bridge_from_module(hf, "GPT2LMHeadModel", hf_config=hf.config)


def hooked():
    """The layout of HookedTransformer."""
    own = {k.removeprefix("transformer."): x for k, x in WEIGHTS.items()}
    found = {"embed.W_E": own["wte.weight"], "pos_embed.W_pos": own["wpe.weight"]}
    found |= {"unembed.W_U": own["lm_head.weight"].T}
    norms = {"ln_final": "ln_f"}
    for n in range(CONFIG.n_layer):
        norms |= {f"blocks.{n}.ln{k}": f"h.{n}.ln_{k}" for k in (1, 2)}
        weights = own[f"h.{n}.attn.c_attn.weight"].view(WIDTH, 3, HEADS, -1).permute(1, 2, 0, 3)
        biases = own[f"h.{n}.attn.c_attn.bias"].view(3, HEADS, -1)
        for name, weight, bias in zip("QKV", weights, biases, strict=True):
            found |= {f"blocks.{n}.attn.W_{name}": weight, f"blocks.{n}.attn.b_{name}": bias}
        found[f"blocks.{n}.attn.W_O"] = own[f"h.{n}.attn.c_proj.weight"].view(HEADS, -1, WIDTH)
        found[f"blocks.{n}.attn.b_O"] = own[f"h.{n}.attn.c_proj.bias"]
        for ours, theirs in (("in", "c_fc"), ("out", "c_proj")):
            found[f"blocks.{n}.mlp.W_{ours}"] = own[f"h.{n}.mlp.{theirs}.weight"]
            found[f"blocks.{n}.mlp.b_{ours}"] = own[f"h.{n}.mlp.{theirs}.bias"]
    for ours, theirs in norms.items():
        found |= {f"{ours}.w": own[f"{theirs}.weight"], f"{ours}.b": own[f"{theirs}.bias"]}
    return {"model": found, "cfg": {"act_fn": "gelu_new", "use_attn_scale": True}}


def nano():
    weights = {k: x.T if ".c_" in k and x.ndim == 2 else x for k, x in WEIGHTS.items()}
    return {"model": weights, "model_args": {"n_head": HEADS, "activation": "gelu_new"}}


def saved(value, folder, **options):
    torch.save(value, folder / "m.pt")
    return cm.load_model(folder / "m.pt", "cpu", **options)


def as_folder(folder):
    live().save_pretrained(folder)
    return cm.load_model(folder, "cpu")


def as_safetensors(folder):
    save_file({k: x.clone() for k, x in WEIGHTS.items()}, folder / "m.safetensors")
    return cm.load_model(folder / "m.safetensors", "cpu", n_heads=HEADS)


FORMS = {
    "module file": lambda x: saved(Written().state_dict(), x, module=f"{__file__}:Written"),
    "folder": as_folder,
    "HookedTransformer": lambda x: saved(hooked(), x),
    "live module": lambda _: cm.load_model(Written(), "cpu"),
    "live Hugging Face model": lambda _: cm.load_model(live(), "cpu"),
    "live bridge": lambda _: cm.load_model(bridge(), "cpu"),
    "the bridge of a module": lambda _: cm.load_model(cm.load_model(Written()).bridge, "cpu"),
    "state dict": lambda x: saved(WEIGHTS, x, n_heads=HEADS),
    "safetensors": as_safetensors,
    "whole pickle": lambda x: saved(live(), x),
    "nanoGPT": lambda x: saved(nano(), x),
    "Lightning": lambda x: saved(
        {"state_dict": {f"net.{k}": y for k, y in WEIGHTS.items()}, "hparams": {"n_head": HEADS}}, x
    ),
    "state dict of a bridge": lambda x: saved(bridge().state_dict(), x, n_heads=HEADS),
}


def report(model):
    """All of the report but what it says of the file. Only our own checkpoint names its task."""
    model = replace(model, name="", task=None, train_lengths=None, notes=(), has_guesses=False)
    settings = cm.Settings(pairs=64, sequences=192, lengths=(1, 16))
    found = cm.analyze(model, ROOT / "examples/d2.crasp", settings=settings).report
    return dict(flattened(found.model_dump(exclude={"model", "command"})))


def flattened(value, path=""):
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    for key, x in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flattened(x, f"{path}/{key}")


@pytest.fixture(scope="module")
def wanted():
    return report(cm.load_model(PATH, "cpu"))


@pytest.mark.parametrize("form", FORMS)
def test_the_regularizer_and_the_control_are_the_same(form, tmp_path, trained):
    ours, theirs = FORMS[form](tmp_path), trained("d2")
    found, wanted = (astuple(theory.regularizer(x)) for x in (ours, theirs))
    assert found == pytest.approx(wanted, 1e-5) and min(wanted) > 0
    batch = cm.tasks.get("d2").sample(8, (1, 16))
    logits = (x.shuffled(3).run(batch).logits for x in (ours, theirs))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["module file", *slow(*[*FORMS][1:])])
def test_the_report_is_the_same(form, tmp_path, wanted):
    assert wanted["/verdict"] == "implements" and len(wanted) > 1_000
    near = {k: pytest.approx(x, 1e-3, 1e-3) for k, x in wanted.items() if isinstance(x, float)}
    assert report(FORMS[form](tmp_path)) == wanted | near
