"""One task saved in the ways that people save models, with each library's own logits."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import circuitmatch as cm
from circuitmatch.errors import ModelError
from tests.models.tiny import VOCAB, native, plain_logits, strings, tiny

FORMATS = Path(__file__).parent.parent / "data" / "formats"
FILES = sorted(x for x in FORMATS.iterdir() if x.suffix != ".json")


def assert_expected(model, name):
    expected = json.loads((FORMATS / f"{name}.expected.json").read_text())
    logits = model.run(cm.Batch.from_symbols(VOCAB, expected["tokens"])).logits
    torch.testing.assert_close(
        logits, torch.tensor(expected["logits"]).flatten(0, 1), atol=1e-4, rtol=0
    )
    assert model.cfg.n_heads == expected["n_heads"]


def assert_same(model, hf):
    torch.testing.assert_close(
        model.run(strings(0)).logits, plain_logits(hf, strings(0)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("path", FILES, ids=lambda x: x.name)
def test_gives_the_saved_logits(path):
    is_bare = path.name.startswith("gpt2") and path.is_file()
    assert_expected(cm.load_model(path, "cpu", n_heads=2 if is_bare else None), path.stem)


@pytest.mark.parametrize("name", ["alibi", "local", "shortformer", "gemma"])
def test_the_options_of_hooked_transformer(name):
    """These files and their logits were made with transformer-lens 2.16.1."""
    path = FORMATS.parent / "hooked" / f"{name}.pt"
    stored, model = torch.load(path), cm.load_model(path, "cpu")
    found = model.run(cm.Batch.from_symbols(VOCAB, stored["ids"].numpy())).logits
    for logits in (found.view(2, 12, 6), model.bridge(stored["ids"])):
        torch.testing.assert_close(logits, stored["logits"], atol=1e-4, rtol=0)


def test_layers_under_another_name_are_said_to_be_unrecognised(tmp_path):
    weights = torch.load(FORMATS / "ht_state_dict.pt")
    torch.save(
        {k.replace("blocks", "attn_blocks"): x for k, x in weights.items()}, tmp_path / "m.pt"
    )
    with pytest.raises(ModelError, match=r"no layer was recognised.*--module"):
        cm.load_model(tmp_path / "m.pt")


def test_a_safetensors_file_that_starts_like_a_zip_archive(tmp_path):
    path, weights = (
        tmp_path / "m.safetensors",
        {k: x.clone() for k, x in tiny().state_dict().items()},
    )
    save_file(weights, path, {"about": ""})
    size = len(path.read_bytes()[8 : 8 + int.from_bytes(path.read_bytes()[:8], "little")].rstrip())
    save_file(weights, path, {"about": "x" * (19_280 - size)})
    assert path.read_bytes().startswith(b"PK")
    assert_same(cm.load_model(path, n_heads=2), tiny())


def test_there_are_fifteen():
    assert len(FILES) == 15


def test_heads_are_never_guessed(tmp_path):
    path = Path(shutil.copy(FORMATS / "gpt2_state_dict.pt", tmp_path))
    with pytest.raises(ModelError, match="--n-heads"):
        cm.load_model(path)
    with pytest.raises(ModelError, match="does not divide into 3"):
        cm.load_model(path, n_heads=3)
    (tmp_path / "config.json").write_text('{"n_head": 4, "n_embd": 768}')
    with pytest.raises(ModelError, match="--n-heads"):
        cm.load_model(path)
    (tmp_path / "config.json").write_text('{"n_head": 2, "n_embd": 16}')
    assert_expected(cm.load_model(path), "gpt2_state_dict")


def test_a_folder_whose_config_omits_the_heads_is_not_given_the_default(tmp_path):
    tiny().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["n_head"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="--n-heads"):
        cm.load_model(tmp_path)
    assert_same(cm.load_model(tmp_path, n_heads=2), tiny())


@pytest.mark.parametrize("name", ["nanogpt_ckpt.pt", "ht_state_dict.pt", "llama_tiny"])
def test_a_flag_that_contradicts_the_file_is_an_error(name):
    with pytest.raises(ModelError, match="4 by --n-heads"):
        cm.load_model(FORMATS / name, n_heads=4)


def test_an_assumption_is_printed_and_recorded(cli, examples, tmp_path):
    command = "analyze", FORMATS / "ht_state_dict.pt", examples / "bin_majority.crasp", "--brief"
    _, out, _ = cli(*command, "--out", tmp_path, "--lengths", "1..20", "--pairs", 32)
    assert "relu was assumed" in " ".join(out.split())
    assert "--activation" in json.loads((tmp_path / "report.json").read_text())["notes"][0]
    told = cm.load_model(FORMATS / "ht_state_dict.pt", activation="gelu")
    assert told.cfg.act_fn == "gelu" and "activation" not in " ".join(told.notes)


def test_rotary_options_are_read_from_a_bare_state_dict(tmp_path):
    from circuitmatch.models.files import read

    torch.save(read(FORMATS / "ht_rotary.pt")["model"], tmp_path / "m.pt")
    assert_expected(cm.load_model(tmp_path / "m.pt"), "ht_rotary")


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("gpt_neox", {}), ("llama", {"num_key_value_heads": 1})]
)
def test_safetensors_files_and_whole_pickles(kind, options, tmp_path):
    hf = tiny(kind, **options)
    save_file({key: x.clone() for key, x in hf.state_dict().items()}, tmp_path / "m.safetensors")
    assert_same(cm.load_model(tmp_path / "m.safetensors", n_heads=2), hf)
    torch.save(hf, tmp_path / "whole.pt")
    assert_same(cm.load_model(tmp_path / "whole.pt"), hf)


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_classifiers(kind, labels, tmp_path, small):
    config = tiny(kind, num_labels=labels).config
    hf = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    hf.save_pretrained(tmp_path / "folder")
    torch.save(hf.state_dict(), tmp_path / "m.pt")
    batch = strings(0, [9])
    for source in (hf, tmp_path / "folder", tmp_path / "m.pt"):
        model = cm.load_model(source, n_heads=2)
        wanted = hf(torch.from_numpy(batch.symbols)[None]).logits
        torch.testing.assert_close(
            model.run(batch, batch.is_last).logits, wanted, atol=1e-4, rtol=0
        )
    program = cm.parse_program(f"vocab {VOCAB}\nM := #[j <= i] Q_1 >= #[j <= i] Q_0")
    report = cm.analyze(model, program, settings=small).report
    assert (report.program.score, report.verdict) == ("label", "disagrees")


def test_a_live_bridge_is_left_as_it_was(example, small):
    bridge = native().train()
    before = {key: x.clone() for key, x in bridge.state_dict().items()}
    cm.analyze(bridge, example("bin_majority"), settings=small)
    assert bridge.training and all(
        torch.equal(x, before[key]) for key, x in bridge.state_dict().items()
    )
    assert not any(hook.fwd_hooks for hook in bridge.hook_dict.values())


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"num_experts": 2}, "num_experts"),
        ({"positional_embedding_type": "relative_positional_bias"}, "relative_positional_bias"),
        ({"attention_dir": "bidirectional"}, "bidirectional"),
        ({"act_fn": "gleu"}, "no activation gleu"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_by_name(config, named):
    with pytest.raises(ModelError, match=named):
        cm.load_model(FORMATS / "ht_state_dict.pt", config=config)


def test_other_architectures_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="architecture bert"):
        cm.load_model(tmp_path)
    with pytest.raises(ModelError, match="bidirectional"):
        cm.load_model(native(attention_dir="bidirectional"))


def test_unscaled_attention_is_folded_into_the_queries(tmp_path):
    weights = torch.load(FORMATS / "ht_state_dict.pt")
    for key in [key for key in weights if key.endswith(("W_Q", "b_Q"))]:
        weights[key] = weights[key] / 8**0.5 * (int(key.split(".")[1]) + 1)
    torch.save(weights, tmp_path / "m.pt")
    config = {"use_attn_scale": False, "scale_attn_by_inverse_layer_idx": True}
    assert_expected(cm.load_model(tmp_path / "m.pt", config=config), "ht_state_dict")


@pytest.mark.parametrize("save", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_call_hidden_beside_real_weights_is_not_made(save, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save({"model": tiny().state_dict(), "extra": Touches()}, tmp_path / "m.pt")
    if save is torch.save:
        assert_same(cm.load_model(tmp_path / "m.pt", n_heads=2), tiny())
    else:
        with pytest.raises(ModelError):
            cm.load_model(tmp_path / "m.pt", n_heads=2)
    assert not (tmp_path / "ran").exists()
