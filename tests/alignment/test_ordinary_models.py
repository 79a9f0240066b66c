"""Models of many heads, trained on labels alone."""

import json

import numpy as np
import pytest

import circuitmatch as cm
from tests.conftest import ROOT

FOLDER = ROOT / "tests/data/ordinary"
SETTINGS = cm.Settings(pairs=96, brief=True)


def loaded(name):
    weights = FOLDER / name / "model.safetensors"
    return cm.load_model(weights, "cpu", module=f"{FOLDER / 'models.py'}:{name}")


def given(name):
    return {"inputs": FOLDER / name / "inputs.txt", "settings": SETTINGS}


@pytest.mark.slow
def test_two_counts_lie_in_directions_of_many_heads(tmp_path, unrendered):
    model, program = loaded("both"), FOLDER / "both/program.crasp"
    result = cm.analyze(model, program, **given("both"))
    assert result.verdict == "implements"
    counts = result.steps.loc[["X", "Y"]]
    assert (counts.score >= 0.9).all() and (counts.control < 0.7).all()
    assert all(len(x) > 2 for x in counts.ranks)
    assert {"X", "Y"} <= {*result.contests.query("outcome == 'won'").steps.sum()}

    shares = result.shares
    assert set(shares.index) >= {f"L{layer}H{head}" for layer in range(3) for head in range(4)}
    assert shares.sum().to_numpy() == pytest.approx(1)
    for step in ("X", "Y"):
        assert set(shares.index[shares[step] != 0]) == set(counts.sites[step])

    result.save(tmp_path)
    again = cm.validate(model, program, tmp_path / "hypothesis.json", **given("both"))
    assert again.steps.score.tolist() == pytest.approx(result.steps.score.tolist(), abs=0.02)

    # Directions that amplify what they read could write anything into a head.
    saved = json.loads((tmp_path / "hypothesis.json").read_text())
    axes = next(iter(saved["variables"][0]["directions"].values()))
    axes["read"] = (9 * np.array(axes["read"])).tolist()
    with pytest.raises(cm.CircuitMatchError, match="no projection"):
        cm.validate(model, program, saved, **given("both"))


@pytest.mark.slow
def test_counts_that_the_model_lacks_are_not_fitted():
    halves = "ODD := #[j <= i] Q_a and j % 2 == 1\nEVEN := #[j <= i] Q_a and j % 2 == 0\n"
    text = (FOLDER / "both/program.crasp").read_text()
    text = text.replace("X := (#[j <= i] Q_a)", f"{halves}X := ODD + EVEN")
    result = cm.analyze(loaded("both"), cm.parse_program(text), **given("both"))
    assert result.verdict == "partly"
    assert "implemented" not in result.steps.verdict[["ODD", "EVEN"]].tolist()
    assert result.steps.verdict["Y"] == "implemented"


@pytest.mark.slow
def test_heads_that_cover_for_each_other_are_described_together():
    program = cm.load_program(FOLDER / "first/program.crasp")
    frame = {"vocab": program.vocab, "classes": program.classes, "where": "not Q[<bos>]"}
    heads = cm.describe_heads(loaded("first"), **frame, **given("first"))
    first = heads[heads.site.str.startswith("L0")]
    assert len(first) > 1 and first.operation.str.startswith("sum s: Q[s] ? #[j <").all()
    for head in first.itertuples():
        assert {head.site, *head.together_with} == set(first.site)
    described = heads[heads.reads != "not described"]
    assert (described.control < [low for low, _ in described.interval]).all()


def test_an_induction_head_is_described_as_one():
    vocab = cm.load_program(FOLDER / "recall/program.crasp").vocab
    repeats = "i % 2 == 1 and (any s: Q[s] and #[j < i] Q[s] >= 1)"
    heads = cm.describe_heads(loaded("recall"), vocab=vocab, where=repeats, **given("recall"))
    assert heads.set_index("site").reads["L1H0"] == "positions just after the current token"
