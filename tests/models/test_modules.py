"""Users' own modules, against themselves under plain torch hooks."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import circuitmatch as cm
from circuitmatch.errors import ModelError
from circuitmatch.models.edits import Edit
from tests.models import styles
from tests.models.styles import SIZE, AttentionOnly, Decoder, Encoder, Fused, Looped, Rotary, made
from tests.models.tiny import VOCAB, plain_logits, strings, tiny

# For each: its options, a layer of ours, and the user's part whose output that layer's heads make.
STYLES = {
    "post-norm encoder": (Encoder, {}, 1, "stack.layers.1.self_attn"),
    "pre-norm encoder": (Encoder, {"norm_first": True}, 0, "stack.layers.0.self_attn"),
    "masked padding": (Encoder, {"padding": 5}, 0, "stack.layers.0.self_attn"),
    "decoder, no memory": (Decoder, {}, 1, "body.layers.1.self_attn"),
    "decoder, own memory": (Decoder, {"memory": "masked"}, 1, "body.layers.0.multihead_attn"),
    "attention only": (AttentionOnly, {}, 0, "mixers.0"),
    "fused": (Fused, {}, 0, "c.0.o"),
    "rotary": (Rotary, {}, 1, "trunk.1.wo"),
    "partly rotary": (Rotary, {"pairing": "halves"}, 0, "trunk.0.wo"),
    "looped": (Looped, {}, 0, "merge"),
    "looped, with a bias": (
        Looped,
        {"scores": lambda x: x + torch.arange(x.shape[-1]) / 4},
        0,
        "merge",
    ),
    "no skip around the last MLP": (Looped, {"skips": False, "activation": torch.sin}, 0, "merge"),
    "parallel": (Looped, {"parallel": True}, 0, "merge"),
}
BASE, SOURCE = torch.randint(6, (2, 3, 20), generator=torch.Generator().manual_seed(0))
BASE[:, 0] = SOURCE[:, 0] = 2


def batch(ids):
    return cm.Batch.from_symbols(VOCAB, ids.numpy())


def second_head_patched(module, name):
    """MultiheadAttention has no module at its heads' outputs, so its projection is undone."""
    part, kept = module.get_submodule(name), []

    def swap(z):
        kept.append(z)
        return torch.cat([z[..., :SIZE], kept[0][..., SIZE:]], -1)

    def through(part, arguments, output):
        weight, bias = part.out_proj.weight.double(), part.out_proj.bias.double()
        return F.linear(swap((output[0] - bias) @ weight.T.inverse()), weight, bias).float(), None

    if isinstance(part, torch.nn.Linear):
        part.register_forward_pre_hook(lambda _, arguments: swap(arguments[0]))
    else:
        part.register_forward_hook(through)
    return [styles.logits(module, ids) for ids in (SOURCE, BASE)][1].detach().flatten(0, 1)


@pytest.mark.parametrize("name", STYLES)
def test_logits_and_a_patched_head_are_the_modules_own(name):
    style, options, layer, part = STYLES[name]
    module = made(style, **options).eval()
    model, site = cm.load_model(module), f"L{layer}H1"
    wanted = styles.logits(module, BASE).detach()
    torch.testing.assert_close(model.bridge(BASE), wanted, atol=1e-4, rtol=0)
    assert (model.cfg.n_ctx, model.cfg.d_vocab, model.cfg.n_heads) == (24, 6, 2)
    values = model.run(batch(SOURCE), read=[site]).activations[site]
    found = model.run(batch(BASE), edits={site: Edit(values, torch.arange(len(values)))}).logits
    torch.testing.assert_close(found, second_head_patched(module, part), atol=1e-4, rtol=0)
    assert (found - wanted.flatten(0, 1)).abs().max() > 0.01


@pytest.mark.parametrize("style", [Encoder, Decoder, AttentionOnly, Rotary])
def test_the_short_pass_equals_the_hooks_at_every_site(style):
    model = cm.load_model(made(style))
    hooked = replace(model, shortcuts=False)
    assert model.transformer and model.sites_of("q") and model.sites_of("mid")
    read = hooked.run(batch(SOURCE), read=hooked.sites).activations
    for site in (x for x in hooked.sites if x.kind != "kv"):
        edits = {site: Edit(read[site] + 0.1, torch.arange(len(read[site])))}
        ours, theirs = (x.run(batch(BASE), edits=edits).logits for x in (model, hooked))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_module_is_left_as_it_was():
    module = made(Looped).train()
    styles.logits(module, BASE)  # It now keeps a pattern that has a gradient.
    before, state = {k: x.clone() for k, x in module.state_dict().items()}, torch.get_rng_state()
    pattern = module.heads[0].pattern
    cm.load_model(module).shuffled(0)
    assert module.training and module.heads[0].pattern is pattern
    assert all(x.equal(before[k]) for k, x in module.state_dict().items())
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in module.modules())
    assert torch.get_rng_state().equal(state) and torch.backends.mha.get_fastpath_enabled()


def test_a_classifier_that_gives_only_its_last_position():
    module = made(Fused, last_only=True, classes=3)
    found = cm.load_model(module).run(batch(BASE), batch(BASE).is_last).logits
    torch.testing.assert_close(found, module(BASE)[0], atol=1e-4, rtol=0)


def test_wrappers_change_nothing():
    module = made(Rotary)
    for wrapped in (torch.compile(module), torch.nn.DataParallel(module)):
        found = cm.load_model(wrapped, "cpu").bridge(BASE)
        torch.testing.assert_close(found, module(BASE), atol=1e-4, rtol=0)


def test_a_hugging_face_model_that_has_no_faithful_bridge_is_mapped_like_any_module():
    hf = tiny(scale_attn_weights=False)
    found = cm.load_model(hf).run(strings(0)).logits
    torch.testing.assert_close(found, plain_logits(hf, strings(0)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("style", "options", "cause"),
    [
        (
            Encoder,
            {"causal": False},
            r"stack.layers.0.self_attn .* attend to later.* only looks back",
        ),
        (Decoder, {"memory": "open"}, r"layers.0.multihead_attn .* attend to later"),
        (Looped, {"scores": torch.sin}, r"heads.0 .* other than a softmax"),
        (Fused, {"dropout": 0.5}, "other logits on each run"),
        (lambda: torch.nn.Embedding(6, 6), {}, "no attention"),
        (lambda: torch.nn.Linear(6, 6), {}, "must map a tensor of token ids"),
    ],
)
def test_what_cannot_be_mapped_is_refused_by_its_part(style, options, cause):
    with pytest.raises(ModelError, match=cause):
        cm.load_model(made(style, **options))


def trained(module, program, rows, steps):
    ids = torch.from_numpy(rows)
    labels = torch.from_numpy(program.predict(batch(ids))).view(len(ids), -1)
    optimizer = torch.optim.AdamW(module.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for some in torch.randint(len(ids), (steps, 64), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        F.cross_entropy(styles.logits(module, ids[some])[:, 1:].mT, labels[some]).backward()
        optimizer.step()
        schedule.step()
    return module


LEAD = """vocab 0 1 <bos> <sep> <eos> <pad>
classes neg zero pos
LEAD := (#[j <= i] Q_1) - (#[j <= i] Q_0)
predict neg when LEAD < 0
predict zero when LEAD == 0
predict pos when LEAD > 0
score token where not Q[<bos>]"""
REPEAT = """vocab 0 1 <bos> <sep> <eos> <pad>
PRED := #[j = i - 1] Q_1 >= 1
predict 1 when PRED and Q_1
predict 0 when not (PRED and Q_1)
score token where not Q[<bos>]"""


@pytest.mark.parametrize(
    ("style", "options", "text"),
    [(Fused, {"classes": 3, "layers": 1}, LEAD), (Encoder, {"dropout": 0, "layers": 1}, REPEAT)],
)
def test_a_trained_module_implements_its_program(style, options, text):
    rows = np.random.default_rng(0).integers(2, size=(2_000, 13))
    rows[:, 0], program = 2, cm.parse_program(text)
    module = trained(made(style, **options), program, rows, 800)
    result = cm.analyze(module, program, inputs=rows[:600], settings=cm.Settings(brief=True))
    assert result.verdict == "implements", result
    assert result.steps.sites.iloc[0][0].startswith("L0H")


def test_the_flag_builds_the_module_and_the_recorded_command_has_it(cli, examples, tmp_path):
    weights = {f"module.{key}": x for key, x in made(Rotary).state_dict().items()}
    torch.save({"epoch": 3, "model_state_dict": weights}, tmp_path / "m.pt")
    command = "analyze", tmp_path / "m.pt", examples / "bin_majority.crasp", "--out", tmp_path
    status, _, error = cli(*command)
    assert status == 2 and "--module FILE.py:NAME" in error
    reference = f"{Path(styles.__file__)}:Rotary"
    assert cli(*command, "--module", reference, "--brief", "--pairs", 16, "--sequences", 32)[0] == 0
    assert f"--module {reference}" in cm.Alignment.load(tmp_path).report.command
    found = cm.load_model(tmp_path / "m.pt", module=reference).bridge(BASE)
    torch.testing.assert_close(found, made(Rotary)(BASE), atol=1e-4, rtol=0)
    faults = {"Rotery": "did you mean Rotary", "Fused": "it lacks b", "OneHead": "no arguments"}
    for name, cause in faults.items():
        status, _, error = cli(*command, "--module", f"{styles.__file__}:{name}")
        assert status == 2 and re.search(cause, error), error
    assert str(Path(styles.__file__).parent) not in sys.path
