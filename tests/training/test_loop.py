from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch import theory
from circuitmatch.models.frames import frame
from circuitmatch.training import Recipe, loop, train
from circuitmatch.training.forward import Dropping, position_penalty, transformer_of
from circuitmatch.training.soap import Soap
from tests.models.tiny import plain_logits, strings, tiny

TASK = cm.tasks.get("bin_majority")
BRIEF = Recipe(max_length=8, steps=20, eval_size=200)


def test_it_learns_at_every_offset_and_loads(tmp_path):
    checkpoint = train(TASK, replace(BRIEF, steps=300, lr=1e-2), "cpu")
    checkpoint.save(tmp_path / "m.pt")
    assert checkpoint.training["accuracy"]["1-8"] > 0.95
    model = cm.load_model(tmp_path / "m.pt", "cpu")
    batch = TASK.sample(200, (1, 8), seed=5)
    batch = batch.with_offsets(model.cfg.n_ctx - batch.lengths)
    given = model.run(batch, np.roll(batch.is_last, -1)).logits.argmax(1).numpy()
    assert (given == batch.symbols[batch.is_last]).mean() > 0.95


def test_the_seed_decides_the_weights():
    one, same, other = (train(TASK, replace(BRIEF, seed=x), "cpu").weights for x in (1, 1, 2))
    assert all(torch.equal(one[key], same[key]) for key in one)
    assert not torch.equal(one["lm_head.weight"], other["lm_head.weight"])


def test_impossible_shapes_are_named():
    with pytest.raises(cm.CircuitMatchError, match="16 does not divide into 3 heads"):
        train(TASK, replace(BRIEF, heads=3))


@pytest.mark.parametrize("cells", [np.arange(35), np.array([2, 5, 10, 25, 30])])
def test_the_training_pass_gives_hugging_faces_logits(cells):
    hf, batch = tiny(), strings(0).with_offsets(np.array([0, 7, 20, 1]))
    one = frame(batch, batch.mask(cells), np.arange(4), hf.device)
    torch.testing.assert_close(
        transformer_of(hf).run(Dropping(one, 2, 0)), plain_logits(hf, batch)[cells]
    )


def test_the_penalty_is_the_sum_over_causal_pairs():
    hf, total = tiny(), 0
    table = hf.transformer.wpe.weight
    for block in hf.transformer.h:
        for head in (0, 8):
            q, k = (table @ block.attn.c_attn.weight[:, x + head :][:, :8] for x in (0, 16))
            total += sum((q[i] @ k[j]) ** 2 for i in range(40) for j in range(i + 1))
    torch.testing.assert_close(position_penalty(transformer_of(hf)), total / 40, rtol=1e-4, atol=0)


def test_a_curriculum_lengthens_the_inputs():
    drawn = []
    task = replace(TASK, draw=lambda rng, n: drawn.append(n) or TASK.draw(rng, n))
    train(task, replace(BRIEF, curriculum=16), "cpu")
    longest = np.reshape(drawn[-20 * 64 :], (20, 64)).max(1)
    assert longest.tolist() == [*(1 + k // 2 for k in range(1, 16)), *[8] * 5]


@pytest.mark.slow
def test_soap_fits_a_period_on_which_adamw_stalls():
    recipe = Recipe(d_model=32, max_length=16, steps=250, batch_size=16, dropout=0, eval_size=50)
    runs = (train(cm.tasks.get("aastar"), replace(recipe, optimizer=x)) for x in ("adamw", "soap"))
    adamw, soap = (x.training["accuracy"]["1-16"] for x in runs)
    assert adamw < 0.5 and soap == 1


@pytest.mark.parametrize("more", [{}, {"optimizer": "soap", "curriculum": 12}])
def test_a_killed_run_resumes_to_the_same_weights(more, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    recipe, state, seen = replace(BRIEF, dropout=0.1, penalty=1e-3, **more), tmp_path / "state", []

    def dying(stage, step, total):
        seen.append(step)
        if len(seen) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(TASK, recipe, "cpu", dying, state=state)
    with pytest.raises(cm.CircuitMatchError, match="unfinished run with seed 0"):
        train(TASK, replace(recipe, seed=1), "cpu", state=state)
    resumed, whole = train(TASK, recipe, "cpu", dying, state=state), train(TASK, recipe, "cpu")
    assert seen[8] == 8
    assert all(torch.equal(x, resumed.weights[key]) for key, x in whole.weights.items())


def test_without_positions_the_table_stays_zero():
    weights = train(TASK, replace(BRIEF, positions="nope"), "cpu").weights
    assert not weights["transformer.wpe.weight"].any()


@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_relative_positions_are_trained_resumed_and_loaded(positions, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    recipe, state = replace(BRIEF, positions=positions, heads=2, steps=6), tmp_path / "state"

    def dying(stage, step, total):
        if step == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(TASK, recipe, "cpu", dying, state=state)
    resumed, whole = train(TASK, recipe, "cpu", state=state), train(TASK, recipe, "cpu")
    assert all(torch.equal(x, resumed.weights[key]) for key, x in whole.weights.items())
    whole.save(tmp_path / "m.pt")
    model = cm.load_model(tmp_path / "m.pt", "cpu")
    assert (
        not model.sites_of("pos") and theory.translation_invariance(model, strings(0)).logits < 1e-4
    )
    # On equal tokens, only the distance tells keys apart.
    ones, layer = cm.Batch.from_tokens(model.vocab, ["1 1 1 1"]), model.transformer.layers[0]
    logs = model.attention(ones, ["L0H0"])["L0H0"][0, 3].log()
    x = layer.ln1(model.transformer.tok_embed.weight[1])
    q, k = (y(x)[:8].expand(4, 8) for y in (layer.attn.q, layer.attn.k))
    angles = torch.arange(4)[:, None] * 10_000 ** -(torch.arange(4) / 4)
    q, k = (torch.complex(y[:, :4], y[:, 4:]) * torch.polar(angles**0, angles) for y in (q, k))
    wanted = (q[3] * k.conj()).real.sum(1) / 8**0.5 if positions == "rope" else torch.arange(4) / 16
    torch.testing.assert_close(logs.diff(), wanted.diff(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("more", [{"penalty": 0.1}, {"towards": TASK.program}])
def test_what_needs_a_table_of_positions_refuses_relative_ones(more):
    recipe = replace(BRIEF, positions="alibi", penalty=more.get("penalty", 0))
    with pytest.raises(cm.CircuitMatchError, match="alibi"):
        train(TASK, recipe, "cpu", towards=more.get("towards"))


def test_soap_clamps_its_updates_as_the_docs_say():
    # A matrix this wide keeps its own axes. Adam would overshoot by half after so long a rest.
    layer = torch.nn.Linear(321, 321, bias=False)
    optimizer = Soap.of(layer)
    optimizer.param_groups[0]["lr"] = 1.0
    for step in range(220):
        layer.weight.grad = torch.full_like(layer.weight, step >= 200)
        layer.weight.data.zero_()
        optimizer.step()
    assert (layer.weight == -1).all()
