"""Verdicts on the checkpoints that ship in examples/."""

from dataclasses import replace

import pytest

import circuitmatch as cm
from tests.models.tiny import tiny

HEADER = "vocab 0 1 <bos> <sep> <eos> <pad>\n"
OUTPUT = "\npredict 1 when M\npredict 0 when not M\nscore token where Q[<sep>]"


def test_unique_copy_runs_the_induction_program(analysed):
    result = analysed("unique_copy")
    steps = result.steps
    assert result.verdict == "implements"
    assert steps.sites[["PRED", "EXISTS", "NEXT"]].tolist() == [["L0H0"], ["L1H0.kv"], ["L1H0"]]
    assert steps.score.min() >= 0.9 and steps.control.max() < 0.2
    assert steps.indistinguishable_from["PRED"] == ["CP"]


def test_a_rival_with_the_same_answers_differs(analysed):
    result = analysed("unique_copy", "unique_copy_two_back")
    assert result.report.behaviour.agreement >= 0.99
    assert result.verdict == "differs"
    assert result.steps.verdict["BACK2"] == "not-found"


def test_two_counts_share_a_head_and_writing_separates_them(analysed):
    result = analysed("bin_majority")
    assert result.verdict == "implements"
    assert result.steps.sites[["C_1", "C_0"]].tolist() == [["L0H0"], ["L0H0"]]
    assert result.scores.query("step == 'C_1' and site == 'L0H0'").score.item() < 0.9
    assert result.writing.query("step == 'C_1' and site == 'L0H0'").score.max() >= 0.9


def test_a_periodic_step_needs_shifted_pairs_and_a_constant_is_untestable(trained, example):
    result = cm.analyze(trained("aastar"), example("aastar"))
    assert result.steps.verdict[["EVEN", "C_other"]].tolist() == ["implemented", "untestable"]
    assert "always 0" in result.steps.reason["C_other"]
    assert set(result.scores.pairing) == {"shifted"}


def test_a_detour_that_the_model_does_not_take_is_not_credited(trained, small):
    steps = """
        ODD  := #[j <= i] Q_1 and j % 2 == 1
        EVEN := #[j <= i] Q_1 and j % 2 == 0
        C_0  := #[j <= i] Q_0
        M    := ODD + EVEN >= C_0"""
    program = cm.parse_program(HEADER + steps + OUTPUT)
    result = cm.analyze(trained("bin_majority"), program, settings=small)
    assert result.report.behaviour.agreement >= 0.99
    assert result.verdict != "implements"
    assert "implemented" not in result.steps.verdict[["ODD", "EVEN"]].tolist()


def test_other_answers_disagree_and_show_where(trained, small):
    program = cm.parse_program(f"{HEADER}M := #[j <= i] Q_1 >= 2 * #[j <= i] Q_0{OUTPUT}")
    result = cm.analyze(trained("bin_majority"), program, settings=small)
    assert result.verdict == "disagrees"
    example = result.report.behaviour.mismatches[0]
    assert (example.program, example.model) == ("0", "1")
    assert 1 < example.input.count("1") / example.input.count("0") < 2


def test_untrained_weights_implement_nothing(example, small):
    result = cm.analyze(tiny(), example("bin_majority"), settings=small)
    assert result.verdict == "disagrees"
    assert "implemented" not in result.steps.verdict.tolist()


def test_the_seed_decides_the_report(analysed, trained, example, small):
    same, other = (
        cm.analyze(trained("bin_majority"), example("bin_majority"), settings=x).report
        for x in (small, replace(small, seed=1))
    )
    assert same == analysed("bin_majority").report
    assert other.scores != same.scores


def test_order_and_repeats_of_inputs_do_not_matter(trained, example, small):
    batch = cm.tasks.get("bin_majority").sample(200, (1, 16))
    settings = replace(small, lengths=None)
    one, other = (
        cm.analyze(trained("bin_majority"), example("bin_majority"), inputs=x, settings=settings)
        for x in (batch, batch.take(batch.lengths.argsort()) + batch)
    )
    assert one.report.steps == other.report.steps


def test_with_no_task_random_strings_are_drawn_and_the_report_says_so(trained, example, small):
    model = replace(trained("bin_majority"), task=None)
    report = cm.analyze(model, replace(example("bin_majority"), task=None), settings=small).report
    assert report.inputs.source == "random"
    assert "random strings" in report.notes[0]


def test_random_strings_are_refused_where_they_make_no_sense(trained, example):
    model = replace(trained("unique_copy"), task=None)
    with pytest.raises(cm.CircuitMatchError, match="give --task or --inputs"):
        cm.analyze(model, replace(example("unique_copy"), task=None))
