"""Testing a researcher's own hypothesis, with no search."""

import pytest

import circuitmatch as cm
from analyses.programs import strings
from circuitmatch.compiler import Disguise


@pytest.fixture(scope="module")
def copying(trained, example):
    settings = cm.Settings(pairs=96, sequences=300, lengths=(4, 12), brief=True)
    return lambda claim: cm.validate(
        trained("unique_copy"), example("unique_copy"), claim, settings=settings
    )


@pytest.mark.parametrize(
    ("site", "verdict"), [("L0H0", "implemented"), ("L0H0.v", "not-found"), ("L1H0", "not-found")]
)
def test_pred_is_implemented_only_where_it_is_computed(copying, site, verdict):
    result = copying({"PRED": [site]})
    assert result.steps.verdict["PRED"] == verdict
    # The claim leaves out the other steps, so nothing is known of the program.
    assert result.steps.verdict["NEXT"] == "untestable" and result.verdict == "inconclusive"


def test_a_whole_claim_as_people_type_it(copying):
    result = copying({"pred[a]": "l0h0", "EXISTS": ["L1H0.kv"], "NEXT(i)": ["L1H0"]})
    assert result.verdict == "implements"
    assert "chance" in result.report.summary and "Rivals beaten" in result.report.summary


def test_an_inputs_file_places_pred_at_the_head_and_not_its_values(trained, example):
    batch = cm.tasks.get("unique_copy").sample(300, (4, 12))
    lines = [" ".join(batch.tokens(n)) for n in range(len(batch))]
    settings = cm.Settings(pairs=96, brief=True)
    found = cm.analyze(
        trained("unique_copy"), example("unique_copy"), inputs=lines, settings=settings
    )
    assert found.steps.sites["PRED"] == ["L0H0"]


def test_the_truth_of_a_compiled_model_passes_and_a_decoy_is_padding():
    program = cm.parse_program(
        "vocab a b c <bos>\nX := #[j <= i] Q_a\nY := #[j = i - 1] Q_b\nB := X >= 3 and Y >= 1\n"
        "predict a when B\npredict b when not B"
    )
    model = cm.compile(program, 32, Disguise(rotate=True, decoys=1))
    options = {"inputs": strings(program.vocab, 300, 0), "settings": cm.Settings(brief=True)}
    assert cm.validate(model, program, model.truth, **options).verdict == "implements"
    padded = model.truth | {"X": [*model.truth["X"], *model.decoys]}
    result = cm.validate(model, program, padded, **options)
    assert result.verdict == "partly" and model.decoys[0] in result.steps.reason["X"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"PREED": ["L0H0"]}', "did you mean PRED"),
        ('{"PRED": ["L7H0"]}', "L7H0, which this model lacks"),
        ('{"PRED": ["L0H0"], "PRED": ["L1H0"]}', "names PRED twice"),
        ('{"PRED": ["L0H0"], "pred": ["L1H0"]}', "names PRED twice"),
        ('{"PRED": 3}', "not a list"),
        ('{"PRED": []}', "names no site"),
        ('["L0H0"]', "is a list"),
        ("PRED: L0H0", "cannot read"),
        ('{"format": 99, "variables": []}', "format 99"),
    ],
)
def test_a_bad_hypothesis_names_its_cause(copying, tmp_path, text, cause):
    (path := tmp_path / "hypothesis.json").write_text(text)
    with pytest.raises(cm.CircuitMatchError, match=cause):
        copying(path)
