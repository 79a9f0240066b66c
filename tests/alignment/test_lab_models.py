"""Checkpoints of lacoco-lab/decompiling_transformers, at reduced settings."""

from dataclasses import replace

import pytest

import circuitmatch as cm


@pytest.fixture
def analyse(shared, example, small):
    def run(model, program=None, **settings):
        folder = shared / "data" / "models" / model
        return cm.analyze(folder, example(program or model), settings=replace(small, **settings))

    return run


@pytest.mark.slow
def test_heads_share_the_counts_of_majority(analyse):
    counts = analyse("majority", lengths=(1, 30), brief=False).steps.loc["C"]
    assert counts.verdict == "implemented"
    assert len(counts.sites) >= 3 and "L0MLP" not in counts.sites
    assert sum(counts.shapley.values()) > 0.85


def test_one_head_of_aastar_holds_parity(analyse):
    assert analyse("aastar", lengths=None).steps.sites["EVEN"] == ["L0H1"]


def test_d2_counts_brackets_relative_to_the_token_and_uses_no_parity(shared, example, small):
    programs, settings = [example("d2_parity"), example("d2")], replace(small, lengths=(1, 30))
    found = cm.compare(shared / "data/models/d2", programs, settings=settings)
    assert found.table[["program", "verdict", "rank"]].to_numpy().tolist() == [
        ["d2.crasp", "implements", 1],
        ["d2_parity.crasp", "differs", 2],
    ]
    depth = found.results["d2.crasp"].steps.loc["DEPTH"]
    assert depth.sites == ["L0H0"] and "token" in depth.context


@pytest.mark.slow
def test_a_half_trained_model_disagrees_but_shows_its_head(analyse):
    result = analyse("unique_copy_step1100", "unique_copy", lengths=(20, 40), sequences=96)
    assert result.verdict == "disagrees"
    pred = result.scores.query("step == 'PRED' and site == 'L0H0'").iloc[0]
    assert pred.control + 0.2 < pred.changed < 0.9


@pytest.mark.slow
def test_a_search_finds_inputs_that_the_sampler_never_draws(analyse):
    found = analyse("012_0_2", "012_0_2_window", lengths=(1, 24), pairs=48, brief=False).report
    assert found.counterexamples.shortest[0].input.endswith("2 2 2 2 2")


def test_two_heads_of_d4_hold_the_depth_between_them(analyse):
    result = analyse("d4", lengths=(30, 50), pairs=96, sequences=200)
    assert result.verdict == "implements"
    assert result.steps.sites["DEPTH"] == ["L0H0", "L0H1"]
