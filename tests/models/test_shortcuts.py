"""Every shortcut against TransformerLens' plain hooks, on each architecture."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.models import Edit, shortcut
from circuitmatch.models.runner import Runner
from circuitmatch.models.transformer import activations
from circuitmatch.patching import sweep_sites
from tests.models.tiny import native, strings, tiny

OFFSETS = np.array([0, 7, 20, 1])
BASE, SOURCE = (strings(seed).with_offsets(OFFSETS) for seed in (0, 1))
CELLS = np.arange(len(BASE.symbols))
SCORED = {"all": CELLS, "some": np.array([2, 5, 6, 13, 20, 24]), "one each": np.array([8, 25, 33])}
MODELS = {
    "gpt2": tiny,
    "gpt2, one head": lambda: tiny(num_attention_heads=1),
    "gpt2 relu": lambda: tiny(activation_function="relu"),
    "neox": lambda: tiny("gpt_neox"),
    "neox in series": lambda: tiny("gpt_neox", use_parallel_residual=False),
    "llama": lambda: tiny("llama"),
    "llama grouped": lambda: tiny("llama", num_key_value_heads=1),
    "native": native,
    "native rotary": lambda: native(positional_embedding_type="rotary", rotary_dim=4),
    "native grouped": lambda: native(n_key_value_heads=1, act_fn="solu_ln"),
    "native bare": lambda: native(attn_only=True, normalization_type=None),
}


@pytest.fixture(scope="module", params=MODELS)
def models(request):
    model = cm.load_model(MODELS[request.param](), "cpu")
    assert model.transformer is not None
    return model, replace(model, shortcuts=False)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def swapped(model, source, scored, sets):
    """For each set of sites, the base's logits with the source's activations there."""
    read = Runner(model, source, source.mask(scored)).everywhere(model.sites)
    cells = torch.from_numpy(CELLS)
    patches = [{y: Edit(read[y], cells) for x in sites for y in x.parts} for sites in sets]
    found = dict(Runner(model, BASE, BASE.mask(scored), resume=True).each(patches))
    return [found[k] for k in range(len(sets))]


@pytest.mark.parametrize("scored", SCORED.values(), ids=SCORED)
def test_reads_and_patches(models, scored):
    sites = models[1].sites
    theirs = models[1].run(BASE, BASE.mask(scored), sites)
    for site in sites:
        ours = models[0].run(BASE, BASE.mask(scored), [site], logits=False)
        assert_close(ours.activations[site], theirs.activations[site])
    sets = [*((x,) for x in sites), sites[3::4], models[0].sites_of("head")[1:], ()]
    for several, wanted in zip(sets, swapped(models[1], SOURCE, scored, sets), strict=True):
        assert_close(*swapped(models[0], SOURCE, scored, [several]), wanted)


@pytest.mark.parametrize("scored", SCORED.values(), ids=SCORED)
def test_stacked_patches(models, scored, monkeypatch):
    sites = models[1].sites
    sets = [(), *((site,) for site in sites), sites[3::4], sites[3::5]]
    passes = Mock(wraps=shortcut.short_pass)
    monkeypatch.setattr(shortcut, "short_pass", passes)
    found = swapped(models[0], SOURCE, scored, sets)
    assert passes.call_count <= 7 < len(sets) / 2
    assert_close(torch.stack(found), torch.stack(swapped(models[1], SOURCE, scored, sets)))
    for k in (0, 4, -1):
        assert_close(found[k], *swapped(models[1], SOURCE, scored, [sets[k]]))


def test_gradients(models):
    gradients = []
    for model in models:
        nudge = torch.zeros(len(CELLS), model.cfg.d_value, requires_grad=True)
        edits = {cm.Site("head"): Edit(nudge, torch.from_numpy(CELLS), add=True)}
        runner = Runner(model, BASE, BASE.mask(SCORED["some"]), resume=True)
        gradients += torch.autograd.grad(runner.run(edits=edits).logits[:, 0].sum(), nudge)
    assert gradients[0].abs().max() > 1e-3
    assert_close(*gradients)


def test_a_bridge_with_a_hook_of_its_own_is_run_through_its_hooks():
    bridge = native()
    bridge.add_perma_hook("blocks.0.attn.hook_z", lambda z, hook: 0 * z)
    model = cm.load_model(bridge, "cpu")
    assert "hooks left on it, at blocks.0.attn" in model.notes[0]
    ids = torch.from_numpy(BASE.row(0))[None]
    assert_close(model.run(strings(0)).logits[:9], bridge(ids)[0].detach())


def test_frames_shrink_when_memory_runs_out(monkeypatch):
    model = cm.load_model(tiny(), "cpu")
    wanted, real = model.run(BASE).logits, shortcut.short_pass

    def cramped(network, frame, *rest):
        if frame.every.grid.numel() > room:
            raise torch.OutOfMemoryError
        return real(network, frame, *rest)

    monkeypatch.setattr(shortcut, "short_pass", cramped)
    room = 15
    assert_close(model.run(BASE).logits, wanted)
    sets = [(site,) for site in model.sites_of("head")]
    found = swapped(model, BASE, CELLS, sets)
    assert_close(torch.stack(found), wanted.expand(len(sets), -1, -1))
    room = 5
    with pytest.raises(cm.CircuitMatchError, match="does not fit"):
        model.run(BASE)


def test_a_sweep_in_pieces_is_the_hooks_sweep(models, monkeypatch):
    monkeypatch.setattr("circuitmatch.models.runner.PASS_FLOATS", {"cpu": 1})
    monkeypatch.setattr("circuitmatch.models.runner._LEAST_TOKENS", 20)
    found = sweep_sites(models[0], BASE, SOURCE, BASE.mask(SCORED["some"]), lambda x: x[:, 0])
    sets = [(x,) for x in models[1].sites_of("head")]
    wanted = [x[:, 0].mean() for x in swapped(models[1], SOURCE, SCORED["some"], sets)]
    assert_close(list(found.values()), wanted)


def test_the_fast_gelu_is_the_usual_one():
    x = 4 * torch.randn(800, 300)
    wanted = torch.nn.functional.gelu(x, approximate="tanh")
    assert activations.named("gelu_new")(x, may_overwrite=True) is x
    torch.testing.assert_close(x, wanted, atol=1e-5, rtol=0)


def test_bf16_is_close_and_says_so():
    exact, rough = (cm.load_model(tiny(), "cpu", bf16=x) for x in (False, True))
    gap = (exact.run(BASE).logits - rough.run(BASE).logits).abs().max()
    assert 1e-4 < gap < 0.5 and "bfloat16" in rough.notes[0]


@pytest.mark.parametrize("scored", SCORED.values(), ids=SCORED)
def test_a_layer_is_finished_only_at_the_edited_cells(models, scored, monkeypatch):
    monkeypatch.setattr(shortcut, "_WORTH_PICKING", 0)
    monkeypatch.setattr(shortcut, "_AtCells", picked := Mock(wraps=shortcut._AtCells))
    sites = models[0].sites_of("head", "mid", "mlp", "post")
    read = Runner(models[0], SOURCE, SOURCE.mask(scored)).everywhere(sites)
    rows = [torch.from_numpy(np.where(k == CELLS % 3, CELLS, -1)) for k in range(3)]
    sets = [(), *((x,) for x in sites), sites, sites[::2]]
    patches = [
        {x: Edit(read[x], rows[(n + k) % 3]) for k, x in enumerate(own)}
        for n, own in enumerate(sets)
    ]
    ours, theirs = (
        dict(Runner(x, BASE, BASE.mask(scored), resume=True).each(patches)) for x in models
    )
    assert picked.called
    for k in theirs:
        assert_close(ours[k], theirs[k])


def test_attention_patterns(models):
    ours, theirs = (x.attention(BASE, x.sites_of("head")) for x in models)
    assert ours.keys() == theirs.keys() == {*models[0].sites_of("head")} != set()
    for head in theirs:
        assert_close(*(x[head][BASE.sequence, BASE.place] for x in (ours, theirs)))


@pytest.mark.parametrize("kind", ["k", "v", "kv"])
def test_a_head_that_shares_its_keys_is_patched_as_if_it_had_its_own(kind):
    grouped, apart = tiny("llama", num_key_value_heads=1), tiny("llama")
    heads = apart.config.num_attention_heads
    apart.load_state_dict(
        {
            name: torch.cat([x] * heads) if "k_proj" in name or "v_proj" in name else x
            for name, x in grouped.state_dict().items()
        }
    )
    ours, theirs = cm.load_model(grouped, "cpu"), cm.load_model(apart, "cpu")
    sets = [(), *((x,) for x in theirs.sites_of(kind))]
    found = swapped(ours, SOURCE, CELLS, sets)
    assert_close(
        torch.stack(found),
        torch.stack(swapped(replace(theirs, shortcuts=False), SOURCE, CELLS, sets)),
    )
    assert (found[1] - found[0]).abs().max() > 1e-3
