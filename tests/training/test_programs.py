"""Training on a program's answers."""

from dataclasses import replace

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.models.transformer import Transformer
from circuitmatch.training import Recipe, train
from circuitmatch.training.data import GivenStrings, training_data

BRIEF = Recipe(max_length=8, steps=5, eval_size=50)
DYCK = cm.parse_program(
    "vocab l r <bos>\nO := #[j <= i] Q_l\nC := #[j <= i] Q_r\nV := #[j <= i] (O < C)\n"
    "OK := V == 0 and O == C"
)


def test_strings_show_a_rare_answer_at_every_length():
    data = training_data(DYCK, replace(BRIEF, max_length=30, bins=4), None, None)
    for low, high in (data.bins[0], data.bins[3]):
        batch = data.held_out(300, (low, high), np.random.default_rng(0))
        assert low <= batch.lengths.min() - 1 and batch.lengths.max() - 1 <= high
        assert 0.1 < DYCK.predict(batch).mean() < 0.5


def test_strings_reach_a_clause_that_random_ones_would_not():
    run = " and ".join(f"#[j = i - {k}] Q_{x} >= 1" for k, x in enumerate("cabbdaccd", 1))
    rare = cm.parse_program(f"vocab a..d <bos>\nR := {run}\nB := Q_a or R")
    data = training_data(rare, replace(BRIEF, max_length=14), None, None)
    batch = data.draw(600, data.bins[0], np.random.default_rng(0))
    assert rare.run(batch)["R"][batch.is_last].sum() >= 5


@pytest.mark.usefixtures("unrendered")
def test_a_label_is_learnt_and_analysed_with_no_other_file(tmp_path):
    lead = cm.parse_program("vocab a b <bos>\nA := #[j <= i] Q_a\nB := #[j <= i] Q_b\nM := A > B")
    checkpoint = train(lead, replace(BRIEF, steps=200, lr=3e-3, bins=2), "cpu")
    assert [*checkpoint.training["accuracy"]] == ["1-8", "9-16"]
    checkpoint.save(tmp_path / "m.pt")
    model = cm.load_model(tmp_path / "m.pt", "cpu")
    result = cm.analyze(model, lead, settings=cm.Settings(pairs=64, sequences=300, brief=True))
    assert model.cfg.n_ctx == 17 and result.report.behaviour.agreement > 0.98


def test_a_files_own_sequences_are_trained_on_and_a_tenth_is_held_out(tmp_path):
    words = [" ".join(f"{k:08b}".replace("0", "l").replace("1", "r")) for k in range(200)]
    (tmp_path / "inputs.txt").write_text("\n".join(words))
    data = training_data(DYCK, Recipe(), GivenStrings(tmp_path / "inputs.txt", None, False), None)
    trained, held = (
        {" ".join(batch.tokens(n)[1:]) for n in range(len(batch))}
        for batch in (x(3000, (1, 8), np.random.default_rng(0)) for x in (data.draw, data.held_out))
    )
    assert trained | held == set(words) and not trained & held and len(held) == 20
    assert data.bins == [(1, 8)] and data.context == 25


@pytest.mark.parametrize("bins", [1, 10])
def test_bins_set_the_context_of_a_task(bins):
    task = cm.tasks.get("bin_majority")
    checkpoint = train(task, replace(BRIEF, bins=bins), "cpu")
    assert checkpoint.config["n_positions"] == task.tokens_at(8 * bins)
    assert len(checkpoint.training["accuracy"]) == bins


def test_a_step_makes_one_forward_pass(monkeypatch):
    passes, marks, real = [], [], Transformer.run
    monkeypatch.setattr(Transformer, "run", lambda *x: passes.append(1) or real(*x))
    train(cm.tasks.get("tomita4"), BRIEF, "cpu", lambda *_: marks.append(len(passes)))
    assert marks == [1, 2, 3, 4, 5]
