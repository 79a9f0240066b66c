"""Verdicts on the checkpoints that ship in examples/."""

import json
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


def test_a_wrong_program_does_not_change_the_account_of_the_heads(analysed):
    heads = analysed("unique_copy", "unique_copy_two_back").heads.set_index("site")
    assert heads.operation["L0H0"] == "#[j = i - 1] Q[a]" and heads.active["L0H0"] == "up to <sep>"
    assert heads.reads["L1H0"] == "positions just after the current token"
    assert (heads.kept >= 0.9).all() and (heads.control < 0.2).all()
    for operation in heads.operation:
        cm.parse_program(f"HEAD[a] := {operation}")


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
    assert result.steps.sites["EVEN"] and "position" in result.steps.context["EVEN"]
    assert result.report.faithfulness.pairing == "shifted"


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_a_detour_that_the_model_does_not_take_is_not_credited(trained, small, seed):
    """Directions that move the whole count by half get an IIA of about 0.9 for each part."""
    steps = """
        ODD  := #[j <= i] Q_1 and j % 2 == 1
        EVEN := #[j <= i] Q_1 and j % 2 == 0
        C_0  := #[j <= i] Q_0
        M    := ODD + EVEN >= C_0"""
    program = cm.parse_program(HEADER + steps + OUTPUT)
    result = cm.analyze(trained("bin_majority"), program, settings=replace(small, seed=seed))
    assert result.report.behaviour.agreement >= 0.99
    assert result.verdict == "partly"
    assert result.steps.verdict.tolist() == ["not-found", "not-found", "implemented", "implemented"]


def test_other_answers_disagree_and_show_where(trained, small):
    program = cm.parse_program(f"{HEADER}M := #[j <= i] Q_1 >= 2 * #[j <= i] Q_0{OUTPUT}")
    result = cm.analyze(trained("bin_majority"), program, settings=small)
    assert result.verdict == "disagrees"
    example = result.report.behaviour.mismatches[0]
    assert (example.program, example.model) == ("0", "1")
    assert 1 < example.input.count("1") / example.input.count("0") < 2


def test_swapped_outputs_are_not_blamed_on_a_step(trained, example, small):
    text = example("bin_majority").source.replace("1 when M", "0 when M")
    program = cm.parse_program(text.replace("0 when not", "1 when not"))
    summary = cm.analyze(trained("bin_majority"), program, settings=small).report.summary
    assert "vocab line" in summary and "closer to" not in summary


def test_untrained_weights_implement_nothing(example, small):
    result = cm.analyze(tiny(), example("bin_majority"), settings=small)
    assert result.verdict == "disagrees"
    assert result.steps.verdict.tolist() == ["not-found"] * 3


def test_the_seed_decides_the_report(analysed, trained, example, small):
    same, other = (
        cm.analyze(trained("bin_majority"), example("bin_majority"), settings=x).report
        for x in (replace(small, brief=False), replace(small, seed=1))
    )
    assert same == analysed("bin_majority").report
    assert other.scores != same.scores


def test_order_and_repeats_of_inputs_do_not_matter(trained, example, small):
    batch = cm.tasks.get("bin_majority").sample(200, (1, 16))
    settings = replace(small, lengths=None)
    lines = [" ".join(batch.tokens(n)) for n in batch.lengths.argsort()]
    one, other = (
        cm.analyze(trained("bin_majority"), example("bin_majority"), inputs=x, settings=settings)
        for x in (batch, lines + lines)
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


def test_names_padding_and_batching_do_not_matter(trained, example, small, monkeypatch):
    model, program = trained("bin_majority"), example("bin_majority")
    batch, settings = (
        cm.tasks.get("bin_majority").sample(400, (1, 16)),
        replace(small, lengths=None),
    )
    plain = cm.analyze(model, program, inputs=batch, settings=settings)
    renamed = cm.parse_program(program.source.replace("C_1", "Z").replace("C_0", "A"))
    padded = cm.Batch.from_tokens(
        batch.vocab, (batch.tokens(n)[1:] + ["<pad>"] * 3 for n in range(400))
    )
    monkeypatch.setattr("circuitmatch.models.runner.PASS_FLOATS", {"cpu": 1})
    other = cm.analyze(model, renamed, inputs=padded, settings=settings)
    columns = ["verdict", "sites", "score"]
    assert other.steps[columns].to_numpy().tolist() == plain.steps[columns].to_numpy().tolist()
    assert other.verdict == plain.verdict == "implements"
    assert "so it was added" in other.report.notes[0]


def test_counts_inside_a_step_are_found(trained, small):
    program = cm.parse_program(f"{HEADER}M := #[j <= i] Q_1 >= #[j <= i] Q_0{OUTPUT}")
    report = cm.analyze(trained("bin_majority"), program, settings=small).report
    assert report.verdict == "implements" and "L0H0" in report.steps[0].sites
    assert [(x.name, x.sites) for x in report.parts] == [("M.1", ["L0H0"]), ("M.2", ["L0H0"])]


def test_pred_reaches_the_induction_head_through_its_keys(analysed):
    report = analysed("unique_copy").report
    (edge,) = (x for x in report.wiring if x.verdict != "internal")
    assert (edge.source, edge.verdict, edge.through) == ("PRED", "confirmed", "k")
    assert max(edge.inputs[x].score for x in "qv") < 0.2
    assert [(x.head, x.overlap > 0.8 > 2 * x.control) for x in report.attention] == [
        ("L0H0", True),
        ("L1H0", True),
    ]


def test_differs_names_its_evidence(analysed):
    result = analysed("unique_copy", "unique_copy_two_back")
    assert "In place of BACK2, no head" in result.report.summary
    assert "L0H0 reads j = i - 1" in result.steps.instead["BACK2"]


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_compare_ranks_the_true_program_first_and_cannot_separate_its_twin(cli, examples, tmp_path):
    twin = tmp_path / "twin.crasp"
    twin.write_text((examples / "unique_copy.crasp").read_text().replace("PRED", "BEFORE"))
    programs = examples / "unique_copy_two_back.crasp", examples / "unique_copy.crasp", twin
    flags = "--brief", "--lengths", "4..10", "--pairs", 96, "--sequences", 300, "--out", tmp_path
    assert cli("compare", examples / "unique_copy.pt", *programs, *flags)[0] == 0
    result = json.loads((tmp_path / "compare.json").read_text())
    assert [x["verdict"] for x in result["ranking"]] == ["implements", "implements", "differs"]
    assert [x["rank"] for x in result["ranking"]] == [1, 1, 3]
    assert [x["winner"] for x in result["duels"]] == ["unique_copy.crasp", "twin.crasp", None]
