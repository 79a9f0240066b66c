from dataclasses import astuple

import pytest
import torch

import circuitmatch as cm
from circuitmatch import theory
from circuitmatch.training import Recipe
from tests.models import modern
from tests.models.test_modern import loaded
from tests.models.tiny import native, plain_logits, strings, tiny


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
    assert (found.size, found.precision, found.attention_precision, found.value_rank) == (
        4,
        32,
        32,
        8,
    )
    for ours, matrices in ((found.attention_norm, scores), (found.value_norm, values)):
        assert ours == pytest.approx(
            max(torch.linalg.matrix_norm(x, 2).item() for x in matrices), 1e-4
        )
    wanted = sum((table[0] @ x @ table.T).square().sum().item() for x in scores)
    assert found.position_attention == pytest.approx(wanted, 1e-4)
    mlps = [(x.ln_2.weight[:, None], x.mlp) for x in hf.transformer.h]
    norms = [y.norm().item() for g, x in mlps for y in (g * x.c_fc.weight, x.c_proj.weight)]
    assert found.mlp_norm == pytest.approx(max(norms))
    biases = [x.mlp.c_fc(x.ln_2.bias).norm().item() for x in hf.transformer.h]
    assert found.bias_norm == pytest.approx(max(biases))
    assert found.learned == pytest.approx(found.total - 76)
    assert found.total == pytest.approx(sum(astuple(found)))


@pytest.mark.parametrize(
    "make", [lambda: tiny("llama", num_key_value_heads=1), lambda: tiny("gpt_neox")]
)
def test_rotary_models_have_no_position_terms_and_are_invariant(make):
    model = cm.load_model(make())
    assert theory.regularizer(model).position_attention == 0 < theory.regularizer(model).mlp_norm
    assert max(astuple(theory.translation_invariance(model, strings(0)))[:3]) < 1e-4


def test_gemma_has_the_regularizer_of_the_llama_that_computes_the_same():
    options = {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": False}
    gemma, llama = (
        tiny("gemma", **options),
        tiny("llama", hidden_act="gelu_pytorch_tanh", **options),
    )
    weights = {key: x + ("norm" in key) for key, x in gemma.state_dict().items()}
    llama.load_state_dict(
        weights | {"model.embed_tokens.weight": 4 * gemma.model.embed_tokens.weight}
    )
    torch.testing.assert_close(*(plain_logits(x, strings(0)) for x in (gemma, llama)))
    ours, theirs = (astuple(theory.regularizer(cm.load_model(x))) for x in (gemma, llama))
    assert ours == pytest.approx(theirs, 1e-5) and min(ours[4:8]) > 0


def test_a_bias_by_distance_counts_as_attention_by_position_and_a_window_does_not():
    def term(kind):
        return theory.regularizer(loaded(kind)[1]).position_attention

    distances = torch.arange(48.0)
    wanted = 2 * (modern.slopes()[:, 0] * (distances - distances.mean())).square().sum()
    assert [term("alibi"), term("alibi by the key's position")] == pytest.approx(
        [float(wanted)] * 2, 1e-5
    )
    assert term("a window") == 0


def test_a_scale_of_log_n_is_the_papers_own_and_costs_nothing():
    kinds = ("a window", "queries by log position", "scores by log length")
    plain, *scaled = (theory.regularizer(loaded(x)[1]).attention_norm for x in kinds)
    assert scaled == pytest.approx([plain, plain], 1e-4)


def test_gains_on_queries_and_keys_narrow_values_and_an_output_mlp():
    module, model = loaded("all at once")
    scores, values, found = [], [], theory.regularizer(model)
    for layer in module.stack:
        q, k, v = (x.weight * layer.before[0].weight for x in (layer.q, layer.k, layer.v))
        for head in range(4):
            own = layer.q_norm.weight[:, None] * q.chunk(4)[head]
            scores.append((layer.k_norm.weight[:, None] * k.chunk(2)[head // 2]).T @ own / 2)
            values.append(layer.o.weight.chunk(4, 1)[head] @ v.chunk(2)[head // 2])
    wanted = [max(float(torch.linalg.matrix_norm(x, 2)) for x in y) for y in (scores, values)]
    assert [found.attention_norm, found.value_norm] == pytest.approx(wanted, 1e-4)
    output = torch.linalg.matrix_norm(module.readout[-1].weight, 2)
    assert (found.value_rank, found.output_norm) == (2, pytest.approx(float(output), 1e-5))


def test_learned_positions_are_not_invariant():
    assert min(astuple(theory.translation_invariance(cm.load_model(native()), strings(0)))) > 0.01


def test_inference_keeps_the_least_r_among_those_that_fit():
    recipes = [
        Recipe(d_model=d, steps=n, lr=1e-2, eval_size=200) for d, n in ((4, 1), (32, 150), (8, 150))
    ]
    found = theory.infer(cm.tasks.get("bin_majority"), 8, recipes, "cpu")
    assert found[0].regularizer.total < found[2].regularizer.total < found[1].regularizer.total
    assert [x.chosen for x in found] == [False, False, True]
