"""Ways of saving a model that once gave a traceback, a wrong refusal, or other logits."""

import argparse
import json
import pickle
from collections import defaultdict, deque

import pytest
import torch
from safetensors.torch import save_file, save_model
from transformers import GPT2Config, GPT2LMHeadModel

import circuitmatch as cm
from circuitmatch.errors import ModelError
from tests.models.test_formats import FORMATS, assert_expected, assert_same
from tests.models.tiny import native, strings, tiny


@pytest.fixture
def saved(tmp_path):
    def save(value, **options):
        torch.save(value, tmp_path / "m.pt", **options)
        return tmp_path / "m.pt"

    return save


def hooked():
    return torch.load(FORMATS / "ht_state_dict.pt")


@pytest.mark.parametrize(
    "make",
    [
        lambda: native(act_fn="relu"),
        lambda: native(act_fn="relu", d_mlp=16, normalization_type="RMS"),
        lambda: native(attn_only=True, n_key_value_heads=1),
        lambda: native(act_fn="relu", positional_embedding_type="rotary"),
        lambda: cm.load_model(tiny()).bridge,
        lambda: cm.load_model(tiny(n_inner=16)).bridge,
    ],
)
def test_the_state_dict_of_a_bridge(make, saved):
    bridge = make()
    found = cm.load_model(saved(bridge.state_dict()), n_heads=2).run(strings(0)).logits
    torch.testing.assert_close(
        found, cm.load_model(bridge).run(strings(0)).logits, atol=1e-4, rtol=0
    )


def test_tied_weights_stored_once_and_numbers_as_text(tmp_path):
    hf = tiny(layer_norm_epsilon=0.01)
    about = {"n_head": "2", "n_positions": "40", "layer_norm_epsilon": "0.01"}
    save_model(hf, tmp_path / "m.safetensors", about)
    assert_same(cm.load_model(tmp_path / "m.safetensors"), hf)


def test_the_layout_of_the_grokking_work(saved):
    generator = torch.Generator().manual_seed(0)
    shapes = {"embed.W_E": (16, 6), "pos_embed.W_pos": (40, 16), "unembed.W_U": (16, 6)}
    shapes |= {f"blocks.0.attn.W_{x}": (2, 8, 16) for x in "QKV"} | {"blocks.0.attn.W_O": (16, 16)}
    own = {"W_in": (24, 16), "b_in": (24,), "W_out": (16, 24), "b_out": (16,)}
    shapes |= {f"blocks.0.mlp.{key}": x for key, x in own.items()}
    weights = {key: 0.4 * torch.randn(x, generator=generator) for key, x in shapes.items()}
    w, ids = {key.rpartition(".")[2]: x for key, x in weights.items()}, strings(0, [9])
    x = w["W_E"].T[ids.symbols] + w["W_pos"][:9]
    z = torch.nn.functional.scaled_dot_product_attention(
        *(x @ w[f"W_{y}"].mT for y in "QKV"), is_causal=True
    )
    x = x + z.transpose(0, 1).flatten(1) @ w["W_O"].T
    x = x + (x @ w["W_in"].T + w["b_in"]).relu() @ w["W_out"].T + w["b_out"]
    path = saved({"model": weights | {"blocks.0.attn.mask": torch.ones(40, 40).tril()}})
    torch.testing.assert_close(cm.load_model(path).run(ids).logits, x @ w["W_U"], atol=1e-4, rtol=0)


def test_a_live_model_whose_positions_are_a_module_that_returns_0():
    class Nothing(torch.nn.Module):
        def forward(self, _):
            return 0

    hf, zeroed = tiny(), tiny()
    hf.transformer.wpe = Nothing()
    torch.nn.init.zeros_(zeroed.transformer.wpe.weight)
    assert_same(cm.load_model(hf), zeroed)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt_neox", {"attention_bias": False}), ("gpt2", {"add_cross_attention": True})],
)
def test_options_that_transformer_lens_does_not_expect(kind, options, tmp_path):
    hf = tiny(kind, **options)
    assert_same(cm.load_model(hf), hf)
    hf.save_pretrained(tmp_path)
    assert_same(cm.load_model(tmp_path), hf)


def test_a_config_pickled_beside_the_weights(tmp_path):
    stored = cm.models.files.read(FORMATS / "ht_pickled_config.pt")
    torch.save(stored["model"], tmp_path / "ll_model.pth")
    config = {"act_fn": "gelu", "d_model": 16, "dtype": torch.float32, "use_attn_scale": True}
    (tmp_path / "ll_model_cfg.pkl").write_bytes(pickle.dumps(config))
    model = cm.load_model(tmp_path / "ll_model.pth")
    assert_expected(model, "ht_pickled_config")
    assert not any("assumed" in note for note in model.notes)


def test_the_config_of_mingpt(saved, tmp_path):
    hf = GPT2LMHeadModel(
        GPT2Config(vocab_size=6, n_embd=48, n_layer=3, n_head=3, initializer_range=0.2)
    ).eval()
    weights = {k: x.T if ".c_" in k and x.ndim == 2 else x for k, x in hf.state_dict().items()}
    config = {"model": {"model_type": "gpt-nano", "n_head": None, "n_embd": None}, "trainer": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(cm.load_model(saved(weights)), hf)


class Node:
    def __init__(self, **state):
        vars(self).update(state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "config",
    [
        defaultdict(list, n_head=2),
        argparse.Namespace(n_head=2),
        # As Hydra's OmegaConf pickles its nodes.
        Node(_content={"model": Node(_content={"n_head": Node(_val=2)})}),
    ],
)
def test_other_objects_beside_the_weights(config, protocol, saved):
    state = {"model": tiny().state_dict(), "cfg": config, "losses": deque([1.0], 5), "seen": {1}}
    assert_same(cm.load_model(saved(state, pickle_protocol=protocol)), tiny())


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
)
def test_tensors_are_read_as_torch_reads_them(dtype, saved):
    whole = torch.arange(24).view(4, 6).to(dtype)
    wanted = {"a": whole, "b": whole.T[1:, ::2], "c": whole[:0], "d": whole[1, 1]}
    found = cm.models.files.read(saved(wanted))
    assert all(x.dtype == dtype and x.equal(wanted[key]) for key, x in found.items())


def test_a_config_that_contradicts_the_file_is_refused(saved, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "folder")
    with pytest.raises(ModelError, match=r"rope_theta .* 500 by --config, but 10000"):
        cm.load_model(tmp_path / "folder", config={"rope_theta": 500})
    path = saved({"model": tiny().state_dict(), "config": tiny().config.to_dict()})
    with pytest.raises(ModelError, match=r"layer_norm_epsilon .* 0.1 by --config"):
        cm.load_model(path, config={"layer_norm_epsilon": 0.1})


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"is_causal": False}, "bidirectional"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1, 2]}}, "rope_parameters"),
    ],
)
def test_a_files_own_option_is_never_dropped(option, cause, saved):
    hf = tiny("llama")
    with pytest.raises(ModelError, match=cause):
        cm.load_model(saved({"model": hf.state_dict(), "config": hf.config.to_dict() | option}))


def test_a_stored_mask_gives_the_window(saved):
    mask = torch.ones(64, 64).tril().triu(-4) > 0
    model = cm.load_model(saved(hooked() | {"blocks.1.attn.mask": mask}))
    first, second = model.attention(strings(0, [9]), ["L0H0", "L1H0"]).values()
    assert (first[0, 8] > 0).all() and (second[0] > 0).equal(mask[:9, :9])


@pytest.mark.parametrize(
    ("weights", "named"),
    [
        (hooked, ["shortformer", "bidirectional"]),
        (lambda: tiny("llama").state_dict(), ["Gemma", "Mistral", "causal"]),
        (lambda: tiny().state_dict(), ["epsilon", "scaled"]),
    ],
)
def test_bare_weights_name_each_assumption(weights, named, saved):
    notes = " ".join(cm.load_model(saved(weights()), n_heads=2).notes)
    assert all(word in notes for word in named)


def test_a_disagreement_may_be_due_to_an_assumption(saved, example, small):
    model = cm.load_model(saved(tiny().state_dict()), n_heads=2)
    report = cm.analyze(model, example("bin_majority"), settings=small).report
    assert report.verdict == "disagrees" and "assumption may be the cause" in report.summary
    assert "closer to" not in report.summary


@pytest.mark.parametrize("claim", [{"n_positions": 10**8}, {"n_layer": 10**5}])
def test_a_small_file_that_claims_a_huge_model(claim, saved, tmp_path):
    hf = tiny()
    hf.save_pretrained(tmp_path / "folder")
    (tmp_path / "folder/config.json").write_text(json.dumps(hf.config.to_dict() | claim))
    ours = torch.load(FORMATS.parent / "format1/trained.pt")
    weights = {key: x for key, x in hf.state_dict().items() if "wpe" not in key}
    save_file(
        {k: x.clone() for k, x in weights.items()},
        tmp_path / "m.safetensors",
        {k: str(x) for k, x in (claim | {"n_head": 2}).items()},
    )
    for source in (
        tmp_path / "folder",
        saved(ours | {"config": ours["config"] | claim}),
        tmp_path / "m.safetensors",
    ):
        with pytest.raises(ModelError, match=r"claims|100000 by the file"):
            cm.load_model(source)


def test_a_table_that_claims_a_huge_context(saved):
    with pytest.raises(ModelError, match="claims"):
        cm.load_model(saved(hooked() | {"pos_embed.W_pos": torch.zeros(16).expand(10**8, 16)}))


def test_a_config_of_another_width_names_the_mismatch(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny().config.to_dict() | {"n_embd": 32}))
    with pytest.raises(
        ModelError, match=r"has the shape \[48\], and the config's sizes make it \[96\]"
    ):
        cm.load_model(tmp_path)


def test_a_mistyped_folder_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "models/type").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="no such file or folder in models; did you mean type"):
        cm.load_model("models/typo")
