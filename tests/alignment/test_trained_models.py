"""Models trained with a plain loop, against their programs and others with the same answers."""

import json
from functools import cache
from pathlib import Path

import pytest

import circuitmatch as cm

OWN = Path(__file__).parent.parent / "data" / "own"
LEAD = "vocab a b c\n{}\nscore label where true"


@pytest.fixture(scope="module")
def own():
    @cache
    def run(name, text=None, seed=0):
        program = cm.parse_program(text or (OWN / name / "program.crasp").read_text())
        settings = cm.Settings(seed=seed, brief=True)
        inputs = OWN / name / "inputs.txt"
        return cm.analyze(OWN / name, program, inputs=inputs, settings=settings)

    return run


def test_two_counts_in_one_head_are_found_with_any_seed(own):
    one, other = own("lead"), own("lead", seed=3)
    assert one.verdict == other.verdict == "implements"
    assert one.steps.sites.to_dict() == other.steps.sites.to_dict()


CANCELS = "A := #[j <= i] (Q_a or Q_c)\nB := #[j <= i] (Q_b or Q_c)\nLEAD := A > B"
SHORT = "A := #[j < i] Q_a\nB := #[j <= i] Q_b\nLEAD := A + (Q_a ? 1 : 0) > B"
BY_PARITY = (
    "A := #[j <= i] (Q_a and j % 2 == 0)\nZ := #[j <= i] (Q_a and j % 2 == 1)\n"
    "B := #[j <= i] Q_b\nLEAD := A + Z > B"
)


@pytest.mark.parametrize(
    ("steps", "verdict", "of_a"),
    [
        # The heads hold all three letters' counts, so they hold both forms equally well.
        (CANCELS, "inconclusive", "untestable"),
        (SHORT, "partly", "not-found"),
        (BY_PARITY, "partly", "not-found"),
    ],
    ids=["a term that cancels", "one position short", "split by parity"],
)
def test_the_same_answers_by_other_steps_are_not_implemented(own, steps, verdict, of_a):
    result = own("lead", LEAD.format(steps))
    assert result.report.behaviour.agreement == own("lead").report.behaviour.agreement
    assert (result.verdict, result.steps.verdict["A"]) == (verdict, of_a)


def test_a_language_of_ten_strings_gets_a_verdict_and_says_that_all_were_used(own):
    report = own("abc").report
    assert report.verdict == "differs" and report.inputs.split == "none"
    assert "On all 10 sequences" in report.summary
    assert any(x.outcome == "lost" and x.by == "edited inputs" for x in report.contests)


def test_a_model_that_counts_is_not_said_to_look_its_counts_up(example):
    # The study's recipe for d2, with no positions. Off the language, it follows neither the depth
    # nor the parity of the position, but it does follow one count less a table of the other.
    model = cm.load_model(OWN.parent / "d2_no_positions.pt")
    report = cm.analyze(model, example("d2"), settings=cm.Settings(brief=True)).report
    edits = [x for x in report.contests if x.by == "edited inputs"]
    assert report.verdict == "inconclusive"
    assert edits and {x.outcome for x in edits} == {"not separable"}


def test_a_model_that_reads_only_its_token_implements_only_a_program_that_does(small):
    task = cm.tasks.get("tomita2")
    program = cm.load_program(task.program_path)
    model = cm.compile(program, 40)
    assert cm.analyze(model, program, settings=small).verdict == "implements"
    parity = cm.parse_program(program.source.replace("OPEN := Q_1", "OPEN := i % 2 == 1"))
    assert cm.analyze(model, parity, settings=small).verdict == "differs"
    assert cm.analyze(cm.compile(parity, 40), program, settings=small).verdict == "differs"


@pytest.mark.usefixtures("unrendered")
def test_a_saved_hypothesis_with_subspaces_gives_the_same_result(own, cli, tmp_path):
    found = own("lead")
    found.save(tmp_path / "first")
    saved = tmp_path / "first" / "hypothesis.json"
    assert any(x["subspace"] for x in json.loads(saved.read_text())["variables"])
    folder = OWN / "lead"
    flags = "--inputs", folder / "inputs.txt", "--brief", "--out", tmp_path / "again"
    assert cli("analyze", folder, folder / "program.crasp", "--hypothesis", saved, *flags)[0] == 0
    again = cm.Alignment.load(tmp_path / "again")
    assert again.verdict == "implements"
    assert again.report.faithfulness.score == pytest.approx(found.report.faithfulness.score)
