from dataclasses import astuple

import pytest
import torch

import circuitmatch as cm
from circuitmatch import theory
from circuitmatch.training import Recipe
from tests.models.tiny import native, strings, tiny


def test_the_regularizer_matches_full_matrices():
    hf = tiny()
    for name, x in hf.named_parameters():
        x.data += torch.rand_like(x) * ("ln" in name or "bias" in name)
    found, table = theory.regularizer(cm.load_model(hf)), hf.transformer.wpe.weight
    scores, values = [], []
    for block in hf.transformer.h:
        for head in (0, 8):
            q, k, v = (block.attn.c_attn.weight[:, x + head :][:, :8] for x in (0, 16, 32))
            q, k, v = (block.ln_1.weight[:, None] * x for x in (q, k, v))
            scores.append(k @ q.T / 8**0.5)
            values.append(v @ block.attn.c_proj.weight[head : head + 8])
    assert (found.size, found.precision, found.value_rank) == (4, 32, 8)
    for ours, matrices in ((found.attention_norm, scores), (found.value_norm, values)):
        assert ours == pytest.approx(
            max(torch.linalg.matrix_norm(x, 2).item() for x in matrices), 1e-4
        )
    wanted = sum((table[0] @ x @ table.T).square().sum().item() for x in scores)
    assert found.position_attention == pytest.approx(wanted, 1e-4)
    mlps = [(x.ln_2.weight[:, None], x.mlp) for x in hf.transformer.h]
    norms = [y.norm().item() for g, x in mlps for y in (g * x.c_fc.weight, x.c_proj.weight)]
    assert found.mlp_norm == pytest.approx(max(norms))
    assert found.bias_norm == pytest.approx(max(x.c_fc.bias.norm().item() for _, x in mlps))
    assert found.learned == pytest.approx(found.total - 44)
    assert found.total == pytest.approx(sum(astuple(found)))


@pytest.mark.parametrize(
    "make", [lambda: tiny("llama", num_key_value_heads=1), lambda: tiny("gpt_neox")]
)
def test_rotary_models_have_no_position_terms_and_are_invariant(make):
    model = cm.load_model(make())
    assert theory.regularizer(model).position_attention == 0 < theory.regularizer(model).mlp_norm
    assert max(astuple(theory.translation_invariance(model, strings(0)))[:3]) < 1e-4


def test_learned_positions_are_not_invariant():
    assert min(astuple(theory.translation_invariance(cm.load_model(native()), strings(0)))) > 0.01


def test_inference_keeps_the_least_r_among_those_that_fit():
    recipes = [
        Recipe(d_model=d, steps=n, lr=1e-2, eval_size=200) for d, n in ((4, 1), (32, 150), (8, 150))
    ]
    found = theory.infer(cm.tasks.get("bin_majority"), 8, recipes, "cpu")
    assert found[0].regularizer.total < found[2].regularizer.total < found[1].regularizer.total
    assert [x.chosen for x in found] == [False, False, True]
