"""A slice of the planted benchmark, and the hard cases one at a time."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import circuitmatch as cm
from analyses.error_rates import run_seed
from analyses.planted_cases import true_case
from analyses.programs import OUTPUT, strings
from circuitmatch.alignment.search import candidates, spread
from circuitmatch.compiler import Disguise
from tests.conftest import slow

VOCAB = cm.Vocab.parse("a b c <bos>")


def program(steps):
    return cm.parse_program(f"vocab {VOCAB}\n{steps}\n{OUTPUT.format('B')}")


def analyse(planted, tested, disguise=None, **settings):
    model = cm.compile(program(planted), 32, disguise)
    settings = replace(cm.Settings(pairs=96, brief=True), **settings)
    return model, cm.analyze(
        model, program(tested), inputs=strings(VOCAB, 300, 0), settings=settings
    )


@pytest.mark.parametrize("seed", [9, *slow(7, 1_016)])
def test_a_slice_of_the_benchmark(seed):
    rows = pd.DataFrame(run_seed("planted", seed, coverage=False)).query("method == 'circuitmatch'")
    assert rows.kind.nunique() == 2 and rows.placeable.sum() >= 3
    assert rows.query("placeable").right.all()
    assert not rows.query("step_verdict == 'implemented'").decoy.any()
    assert ((rows.verdict == "implements") == (rows.kind == "true")).all()


def test_a_sum_goes_to_the_mlp_that_writes_it_and_not_to_that_of_its_terms():
    case, settings = true_case(30_043), cm.Settings(seed=30_043, pairs=192, brief=True)
    result = cm.analyze(case.model, case.program, inputs=case.inputs, settings=settings)
    assert result.steps.sites["D"] == case.truth["D"] == ["L1MLP"]


@pytest.mark.parametrize(
    ("seed", "step"), [(30_076, "B3"), (30_117, "E3")], ids=["a narrow pass", "a masked subspace"]
)
@pytest.mark.slow
def test_one_site_that_holds_a_step_is_preferred_to_directions_of_many(seed, step):
    case, settings = true_case(seed), cm.Settings(seed=seed, pairs=192, brief=True)
    result = cm.analyze(case.model, case.program, inputs=case.inputs, settings=settings)
    assert result.steps.sites[step] == case.truth[step]


def test_counts_are_sought_beyond_the_one_head_that_holds_their_difference():
    case, settings = true_case(30_013), cm.Settings(seed=30_013, pairs=192, brief=True)
    result = cm.analyze(case.model, case.program, inputs=case.inputs, settings=settings)
    assert result.steps.verdict[["C1", "C2"]].tolist() == ["implemented"] * 2
    # The answer is only the current token, so nothing shows that it is made from the counts.
    assert result.verdict == "inconclusive"


def test_steps_that_share_a_head_and_an_mlp_are_placed_and_wired():
    steps = "X := #[j <= i] Q_a\nY := #[j <= i] Q_b\nP := X >= 3\nR := Y < 4\nB := P and R"
    disguise = Disguise(rotate=True, share_heads=True, share_mlps=True, decoys=1)
    model, result = analyse(steps, steps, disguise, brief=False)
    assert result.steps.sites.to_dict() == model.truth
    assert model.truth["X"] == model.truth["Y"] and model.truth["P"] == model.truth["R"]
    assert [x.verdict for x in result.report.wiring] == ["confirmed"] * 4


def test_a_near_miss_that_agrees_almost_everywhere_is_caught():
    _, result = analyse("C := #[j <= i] Q_a\nB := C >= 12", "C := #[j <= i] Q_a\nB := C >= 13")
    assert result.report.behaviour.interval[1] > 0.98
    assert result.verdict == "disagrees" and "C >= 12" in result.report.summary


def test_a_count_without_the_current_token_is_not_credited_to_one_with_it():
    rival = "C := #[j < i] Q_a\nB := C + (Q_a ? 1 : 0) >= 5"
    _, result = analyse("C := #[j <= i] Q_a\nB := C >= 5", rival)
    assert result.report.behaviour.agreement == 1
    assert (result.verdict, result.steps.verdict["C"]) == ("partly", "partial")
    assert "follows C := #[j <= i] Q[a] on 100%" in result.steps.reason["C"]


def test_a_rare_term_that_cancels_between_two_counts_is_credited_only_where_it_is_held():
    plain = "X := #[j <= i] Q_a\nY := #[j <= i] Q_b\nB := X > Y"
    padded = plain.replace("Q_a", "(Q_a or RARE)").replace("Q_b", "(Q_b or RARE)")
    padded = padded.replace("RARE", "(Q_c and j % 23 == 0)")
    _, wrong = analyse(plain, padded, Disguise(share_heads=True))
    assert wrong.report.behaviour.agreement == 1 and wrong.verdict == "differs"
    assert "a term that cancels" in wrong.steps.reason["X"]
    assert wrong.steps.reason["X"].endswith("X := #[j <= i] Q[a].")
    assert analyse(padded, padded, Disguise(share_heads=True))[1].verdict == "implements"


EITHER = "P := #[j = i - 1] (Q_a or Q_b) >= 1\nB := P and Q_c"
EACH = "P := #[j = i - 1] Q_a >= 1\nR := #[j = i - 1] Q_b >= 1\nB := (P or R) and Q_c"
CHAIN = "P := #[j = i - 1] Q_a >= 1\nR := #[j = i - 1] (P and Q_b) >= 1\nB := R and Q_c"
AT_ONCE = "P := #[j = i - 2] Q_a >= 1\nR := #[j = i - 1] Q_b >= 1\nB := P and R and Q_c"


@pytest.mark.parametrize(
    ("planted", "tested"),
    [(EITHER, EACH), (CHAIN, AT_ONCE), (AT_ONCE, CHAIN)],
    ids=["only the or", "one position earlier", "only its ingredients"],
)
def test_a_step_is_not_credited_to_sites_that_pass_without_holding_it(planted, tested):
    _, result = analyse(planted, tested)
    assert result.report.behaviour.agreement == 1
    assert (result.verdict, result.steps.verdict["P"]) == ("differs", "not-found")


def test_a_rare_clause_that_the_model_never_follows_is_caught():
    _, result = analyse(
        "C := #[j <= i] Q_a\nB := C >= 3", "C := #[j <= i] Q_a\nB := C >= 3 and C != 13"
    )
    assert result.report.behaviour.interval[1] > 0.98
    assert result.verdict == "disagrees" and "B := C >= 3," in result.report.summary


def test_tokens_that_are_only_outputs_stay_out_of_made_up_and_random_inputs():
    text = "vocab a b Y N <bos>\nB := #[j = i - 1] {} >= 1\npredict Y when B\npredict N when not B"
    tested = cm.parse_program(text.format("Q_a"))
    model = replace(cm.compile(cm.parse_program(text.format("(not Q_b)")), 32), labels=())
    inputs = strings(cm.Vocab.parse("a b <bos>"), 200, 0)
    report = cm.analyze(model, tested, inputs=inputs, settings=cm.Settings(pairs=32)).report
    assert report.counterexamples.tried > 20 and report.counterexamples.failing == 0
    with pytest.raises(cm.CircuitMatchError, match="only on those with Y, N"):
        cm.analyze(model, tested)


def test_with_no_work_for_a_sweep_learning_finds_the_same_heads(
    trained, example, small, monkeypatch
):
    monkeypatch.setattr(candidates, "SWEEPING", 0)
    with torch.no_grad():
        result = cm.analyze(trained("unique_copy"), example("unique_copy"), settings=small)
    assert result.verdict == "implements"
    assert result.steps.sites[["PRED", "EXISTS", "NEXT"]].tolist() == [
        ["L0H0"],
        ["L1H0.kv"],
        ["L1H0"],
    ]


@pytest.mark.slow
def test_sequences_of_two_thousand_tokens():
    tested = program("P := #[j = i - 1] Q_a >= 1\nB := P and Q_b")
    rng = np.random.default_rng(0)
    batch = cm.Batch.from_symbols(VOCAB, [[3, *rng.integers(3, size=1_999)] for _ in range(16)])
    model = cm.compile(tested, 2_000)
    result = cm.analyze(model, tested, inputs=batch, settings=cm.Settings(pairs=16, brief=True))
    assert result.steps.sites.to_dict() == model.truth


def test_a_search_that_finds_nothing_is_no_evidence_of_another_algorithm(monkeypatch):
    monkeypatch.setattr(candidates, "SWEEPING", 0)
    monkeypatch.setattr(spread.Spread, "options", lambda *_: iter(()))
    steps = "X := #[j <= i] Q_a\nP := #[j = i - 1] Q_b >= 1\nB := X >= 4 and P"
    _, result = analyse(steps, steps, sequences=300)
    assert result.verdict == "inconclusive" and not result.steps.instead.any()
    assert result.steps.verdict.tolist() == ["not-found"] * 3
