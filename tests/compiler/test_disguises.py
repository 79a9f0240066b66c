"""The disguises that imitate trained models: exact answers, and heads of the stated form."""

import random

import numpy as np
import pytest

import circuitmatch as cm
from analyses.planted_cases import shows
from analyses.programs import OUTPUT, random_program, strings
from circuitmatch.compiler import Disguise, needed_tokens
from tests.compiler.test_compile import assert_exact, inputs
from tests.crasp.reference import random_steps

VOCAB = cm.Vocab.parse("a b c <bos>")
BATCH = strings(VOCAB, 40, 0)


def program(steps):
    return cm.parse_program(f"vocab {VOCAB}\n{steps}\n{OUTPUT.format('B')}")


def head_output(model, step, batch=BATCH):
    site = cm.Site.parse(model.truth[step][0])
    return model.run(batch, read=[site]).activations[site][:, 0].numpy()


@pytest.mark.parametrize("scale", ["averaged", "weighted"])
@pytest.mark.parametrize("seed", range(3))
def test_scaled_counts_give_every_step_its_value(seed, scale):
    rng = random.Random(seed)
    vocab = cm.Vocab.parse("a b c" if seed % 3 == 0 else "a b c <bos>")
    counts = cm.parse_program("L := #[j <= i] Q_a - #[j <= i - 2] Q_b\nK := #[j < i] (L > 1)").steps
    tested = cm.Program((*counts, *random_steps(rng, "abc")), vocab=vocab)
    model = cm.compile(tested, 64, Disguise(**{scale: True}), "cpu")
    assert_exact(model, tested, inputs(vocab, rng, 64))


@pytest.mark.parametrize("scale", [{}, {"averaged": True}, {"weighted": True}])
def test_resting_heads_leave_the_answers_under_the_other_disguises(scale):
    programs = [x for x in map(random_program, range(8)) if shows("where needed", x)]
    programs += [program("C := #[j < i] Q_b\nD := #[j = i - 2] Q_c\nB := (Q_a ? C : 3 * D) > 2")]
    for seed, tested in enumerate(programs):
        disguise = Disguise(seed, True, 2, True, True, 1, where_needed=True, **scale)
        batch = strings(tested.vocab, 40, seed)
        found = cm.compile(tested, 32, disguise, "cpu").predict(tested, batch)
        assert np.array_equal(found, tested.predict(batch)), str(tested)


def test_an_averaged_head_gives_the_count_over_the_number_of_tokens():
    tested = program("C := #[j <= i] Q_a\nB := C >= 4")
    model = cm.compile(tested, 32, Disguise(averaged=True))
    assert model.truth["C"] == ["L0H0", "L0MLP"]
    wanted = tested.run(BATCH)["C"] / (BATCH.place + 1)
    assert np.allclose(head_output(model, "C"), wanted, atol=1e-6)


def test_a_weighted_head_gives_the_count_at_the_scale_of_the_current_token():
    tested = program("C := #[j <= i] Q_a\nB := C >= 4")
    model = cm.compile(tested, 32, Disguise(weighted=True))
    assert model.truth["C"] == ["L0H0", "L0MLP"]
    count, w = tested.run(BATCH)["C"], BATCH.symbols % 3 + 1
    assert np.allclose(head_output(model, "C"), w * count / (32 + (w - 1) * count), atol=1e-6)


@pytest.mark.parametrize(("window", "gain"), [("j = i - 1", 1), ("j <= i", 32)])
def test_a_head_gives_nothing_at_tokens_that_make_its_step_irrelevant(window, gain):
    tested = program(f"C := #[{window}] Q_b\nB := Q_a and C >= 1")
    found = gain * head_output(cm.compile(tested, 32, Disguise(where_needed=True)), "C")
    assert np.allclose(found, tested.run(BATCH)["C"] * (BATCH.symbols == 0), atol=1e-4)


def test_a_head_gives_nothing_at_unscored_tokens(example):
    tested, batch = example("bin_majority"), cm.tasks.get("bin_majority").sample(20, (3, 20), 0)
    found = 32 * head_output(cm.compile(tested, 32, Disguise(where_needed=True)), "C_1", batch)
    at_sep = batch.symbols == batch.vocab.symbols["<sep>"]
    assert np.allclose(found, tested.run(batch)["C_1"] * at_sep, atol=1e-4)


def test_a_step_that_is_counted_is_needed_at_the_tokens_of_the_body():
    tested = program(
        "P := #[j = i - 1] Q_a >= 1\nC := #[j <= i] (Q_b and P)\nB := not (Q_c or C < 2)"
    )
    found = {step: tokens for (step, _), tokens in needed_tokens(tested).items()}
    assert found == {"P": {"b"}, "C": {"a", "b"}}


def test_two_scales_at_once_are_refused():
    with pytest.raises(cm.CircuitMatchError, match="not both"):
        Disguise(averaged=True, weighted=True)
