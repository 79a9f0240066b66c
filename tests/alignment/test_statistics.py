"""What a verdict may rest on: whole sequences, intervals, and steps that were really tested."""

from dataclasses import replace

import numpy as np
import pytest

import circuitmatch as cm
from analyses.programs import OUTPUT, strings
from circuitmatch.alignment import rivals
from circuitmatch.alignment.verdict import grade
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.records.scores import ScoreRecord

VOCAB = cm.Vocab.parse("a b c <bos>")
SETTINGS = cm.Settings(pairs=96, brief=True)
THREE = "C := #[j <= i] Q_a\nB := C >= 3"


def program(steps, output=None):
    return cm.parse_program(f"vocab {VOCAB}\n{steps}\n{output or OUTPUT.format('B')}")


def with_long_runs(n, length=16):
    """Short strings, and `n` in which a count passes 13."""
    runs = [[3, *[1] * (k % 6), *[2] * (k // 6), *[0] * length] for k in range(n)]
    return strings(VOCAB, 300, 0, 12) + cm.Batch.from_symbols(VOCAB, runs)


@pytest.fixture(scope="module")
def three():
    """It has an option that was guessed, as many checkpoints do."""
    return replace(cm.compile(program(THREE), 48), has_guesses=True)


def test_a_near_miss_that_one_sequence_suggests_is_named_and_vetoes_nothing(three):
    tested = program(f"{THREE} and C != 13")
    report = cm.analyze(three, tested, inputs=with_long_runs(1), settings=SETTINGS).report
    assert report.verdict == "implements" and report.steps[0].sites == ["L0H0"]
    assert report.behaviour.near_miss.proposed_on == (1, 1)
    assert "B := C >= 3." in report.summary and "on 1 of 1 inputs" in report.summary
    assert "options" not in report.summary


def test_a_near_miss_is_tested_on_the_split_that_did_not_suggest_it(three):
    tested = program(f"{THREE} and C != 13")
    few, some, many = (
        cm.analyze(three, tested, inputs=with_long_runs(n), settings=SETTINGS).report
        for n in (4, 7, 24)
    )
    for n, report in ((4, few), (7, some), (24, many)):
        miss = report.behaviour.near_miss
        assert miss.followed == miss.sequences == n - miss.proposed_on[1] < n
    # The other split has none of the inputs, too few to settle it, and enough.
    tests = [x.behaviour.near_miss.sequences for x in (few, some, many)]
    assert tests[0] == 0 < tests[1] < 6 <= tests[2]
    assert [x.verdict for x in (few, some, many)] == ["implements", "inconclusive", "disagrees"]


def test_a_near_miss_that_decides_the_verdict_is_named_though_the_model_often_follows_neither():
    output = (
        "predict a when B and not N\npredict b when not B and not N\npredict c when N\n"
        "score token where not Q[<bos>]"
    )
    steps = f"{THREE}\nN := C == 1 or (C == 13 and #[j <= i] Q_b >= 3)"
    model = cm.compile(program(steps, output), 48)
    tested = program(f"{THREE} and C != 13\nN := C == 1", output)
    inputs = with_long_runs(48) + strings(VOCAB, 1_200, 1, 12)
    report = cm.analyze(model, tested, inputs=inputs, settings=SETTINGS).report
    miss = report.behaviour.near_miss
    assert report.verdict == "disagrees" and 6 <= miss.followed < 0.7 * miss.sequences
    assert "closer to the program with B := C >= 3" in report.summary


def test_a_near_miss_that_a_small_language_cannot_settle_is_inconclusive():
    def even(test):
        return cm.parse_program(f"vocab a b <bos>\nB := {test}\n{OUTPUT.format('B')}")

    inputs = [" ".join("a" * n) for n in range(2, 30, 2)]
    model, tested = cm.compile(even("i % 2 == 0"), 32), even("i % 2 == 0 or i % 30 == 27")
    report = cm.analyze(model, tested, inputs=inputs, settings=SETTINGS).report
    assert report.inputs.split == "none" and report.behaviour.agreement > 0.99
    assert report.verdict == "inconclusive" and "on 1 of 1 inputs" in report.summary


def test_twenty_wrong_positions_of_one_sequence_are_one_observation(three):
    lines = "predict a when B and C < 13\npredict b when not B\npredict c when C >= 13"
    tested = program(THREE, f"{lines}\nscore token where not Q[<bos>]")
    inputs = strings(VOCAB, 1_500, 0, 12) + with_long_runs(1, 36).take(np.array([300]))
    # The long sequence must fall in the test split.
    each = (replace(SETTINGS, seed=x) for x in range(8))
    splits = (split_inputs(bind(three, tested, None, inputs, x), x) for x in each)
    settings = next(x.settings for x in splits if x.test.sample.batch.lengths.max() > 30)
    report = cm.analyze(three, tested, inputs=inputs, settings=settings).report
    answers = report.behaviour
    assert round((1 - answers.agreement) * answers.positions) >= 20
    assert answers.rare_failure is None and report.verdict == "implements"


def test_a_head_that_only_a_rare_answer_needs_is_needed():
    steps = f"{THREE}\nRUN := #[j <= i, j >= i - 5] Q_c >= 6"
    lines = "predict a when B and not RUN\npredict b when not B and not RUN\npredict c when RUN"
    planted = program(steps, f"{lines}\nscore token where not Q[<bos>]")
    model, inputs = cm.compile(planted, 32), strings(VOCAB, 600, 0)
    claim = {x: model.truth[x] for x in ("C", "B")}
    report = cm.validate(model, planted, claim, inputs=inputs, settings=SETTINGS).report
    assert np.mean(planted.predict(inputs) == 2) < 0.02
    assert report.other_heads.needed and "the answer c is kept" in report.other_heads.rare_failure
    assert report.verdict == "inconclusive" and "no other head is needed" not in report.summary


def test_a_close_call_is_measured_once_on_more_bases(monkeypatch):
    model, looks, real = cm.compile(program(THREE), 32), [], Experiment.records

    def watched(experiment, variables):
        variables = list(variables)
        if experiment.split.name == "test" and experiment.pairs >= 24:
            looks.extend((x.steps, str(x.location.sites[0]), experiment.pairs) for x in variables)
        return real(experiment, variables)

    monkeypatch.setattr(Experiment, "records", watched)
    # So few bases leave even a perfect step near the mark on the selection split.
    settings = replace(SETTINGS, pairs=24)
    result = cm.analyze(model, program(THREE), inputs=strings(VOCAB, 300, 0), settings=settings)
    assert [pairs for *where, pairs in looks if where == [("C",), "L0H0"]] == [96]
    assert result.steps.pairs["C"] == 96 and result.verdict == "implements"


def test_a_score_passes_only_above_chance_and_the_control():
    def graded(chance, control):
        figures = {"score": 0.92, "interval": (0.85, 0.96), "pairs": 256}
        return grade(ScoreRecord.model_construct(**figures, chance=chance, control=control))

    assert [graded(0.7, 0), graded(0.9, 0), graded(0, 0.75)] == ["passes", "uncertain", "uncertain"]
    # A fitted control can be within the margin of 1, and half of its errors must then be gone.
    assert graded(0, 0.69) == "passes"


def test_a_new_kind_of_rival_needs_only_its_function(three, monkeypatch):
    def doubled(data):
        (own,) = data.interchanges
        if own.steps == ("C",):
            values = 2 * own.source.trace["C"][own.cells[own.targets]]
            yield rivals.VariantRival("doubled", "twice C", data.setting("C", values))

    monkeypatch.setattr(rivals, "VARIANTS", [doubled])
    result = cm.analyze(three, program(THREE), inputs=strings(VOCAB, 300, 0), settings=SETTINGS)
    assert result.contests.query("kind == 'doubled'").outcome.tolist() == ["won"]
    assert "twice C" in result.report.summary.partition("Rivals beaten")[2]


@pytest.mark.slow
def test_the_unnamed_terms_of_a_sum_need_not_be_found():
    model = cm.compile(program("SUM := #[j < i, j >= i - 10] Q_a\nB := SUM >= 4"), 32)
    terms = " + ".join(f"2 * #[j = i - {k}] Q_a" for k in range(1, 11))
    tested = program(f"SUM := {terms}\nB := SUM >= 8")
    result = cm.analyze(model, tested, inputs=strings(VOCAB, 300, 0), settings=SETTINGS)
    assert result.verdict == "implements" and result.steps.sites["SUM"] == model.truth["SUM"]
    assert "SUM.1" not in result.report.summary


def test_the_head_of_a_step_that_gets_no_pairs_is_not_held_against_the_program():
    tested = cm.parse_program("""
        vocab 0..7
        PRED[a] := #[j = i - 1] Q[a] >= 1
        SEEN[a, b] := #[j <= i] (Q[b] and PRED[a]) >= 1
        NEXT[a] := any s: Q[s] and SEEN[s, a]
        predict a when NEXT[a] for a in Sigma
        score token where #[j <= i] true == 9""")
    model, rng = cm.compile(tested, 16), np.random.default_rng(0)
    rows = [[*map(str, rng.permutation(8))] for _ in range(300)]
    given = {"inputs": [" ".join([*x, x[rng.integers(7)]]) for x in rows], "settings": SETTINGS}
    found = cm.analyze(model, tested, **given)
    claim = found.steps.sites.to_dict() | {"PRED": model.truth["PRED"]}
    for result in (found, cm.validate(model, tested, claim, **given)):
        assert result.steps.verdict.tolist() == ["untestable", "implemented", "implemented"]
        assert result.verdict == "inconclusive"


def test_one_layer_is_not_credited_with_a_count_of_a_count():
    model = cm.compile(program("B := #[j <= i] Q_c >= 1"), 32)
    tested = program("S := #[j <= i] Q_c >= 1\nX := #[j <= i] S\nB := X >= 1")
    result = cm.analyze(model, tested, inputs=strings(VOCAB, 300, 0), settings=SETTINGS)
    assert model.cfg.n_layers == 1 and result.report.behaviour.agreement == 1
    assert result.steps.verdict["X"] == "not-found" and result.verdict == "differs"


def test_a_step_with_nothing_to_find_brings_no_winning_rival_into_the_summary(trained, small):
    lines = "C_1 := #[j <= i] Q_1\nC_0 := #[j <= i] Q_0\nD := C_1 - C_0\nM := D >= 0"
    output = "predict 1 when M\npredict 0 when not M\nscore token where Q[<sep>]"
    tested = cm.parse_program(f"task bin_majority\n{lines}\n{output}")
    report = cm.analyze(trained("bin_majority"), tested, settings=small).report
    assert report.verdict == "implements" and "Rivals that win" not in report.summary
