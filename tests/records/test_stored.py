"""Files of format 1, as earlier releases wrote them. Never write these again with a later one."""

import json
import shutil

import pytest

import circuitmatch as cm
from circuitmatch.probes import StepProbe
from circuitmatch.records.comparison import Comparison
from circuitmatch.records.discovery import Summary
from circuitmatch.records.mending import Mending
from circuitmatch.sweep import read_results
from circuitmatch.training import Recipe, train
from tests.conftest import ROOT

STORED = ROOT / "tests/data/format1"
LEAD = ROOT / "tests/data/own/lead"
TASK = cm.tasks.get("bin_majority")


def cut_to(loaded, stored):
    """What was loaded, without the keys that the stored file lacks."""
    if isinstance(stored, dict):
        return {key: cut_to(loaded[key], x) for key, x in stored.items()}
    if isinstance(stored, list):
        return [cut_to(*pair) for pair in zip(loaded, stored, strict=True)]
    return loaded


def is_whole(record, path):
    stored = json.loads(path.read_text())
    return cut_to(record.model_dump(mode="json"), stored) == stored


@pytest.mark.parametrize(
    ("folder", "figure"), [(STORED, "circuit"), (STORED / "analysis", "repairs")], ids=["1", "2"]
)
def test_a_report_opens_whole_and_is_drawn(folder, figure, cli, tmp_path):
    shutil.copy(folder / "report.json", tmp_path)
    status, out, _ = cli("report", tmp_path)
    assert status == 0 and "Verdict: implements" in out
    assert (tmp_path / f"figures/{figure}.pdf").exists()
    assert (tmp_path / "tables/scores.tex").exists()
    for place in (folder, tmp_path):
        assert is_whole(cm.Alignment.load(place).report, folder / "report.json")


def test_an_earlier_report_gets_the_keys_that_it_lacks():
    first, later = (cm.Alignment.load(x).report for x in (STORED, STORED / "analysis"))
    assert first.hypothesis == {x.name: x.sites for x in first.steps} != {}
    assert "one source sequence" in first.method and "Jeffreys" not in later.method
    found = later.diagnosis
    assert found.fails_at == (64, 64) and [x.confirmed for x in found.blamed] == [True]
    assert found.confirmed_causes == found.causes != []


def test_a_hypothesis_with_subspaces_is_tested_as_it_stands():
    settings = cm.Settings(pairs=96, sequences=400, brief=True)
    saved = STORED / "analysis/hypothesis.json"
    result = cm.validate(
        LEAD, LEAD / "program.crasp", saved, inputs=LEAD / "inputs.txt", settings=settings
    )
    assert result.verdict == "implements" and result.steps.in_subspace.sum() == 2
    assert result.report.hypothesis.variables[0].sites == ["L0H0", "L0H1"]


@pytest.mark.usefixtures("unrendered")
def test_the_manifest_tells_our_files_from_those_that_were_changed(tmp_path):
    shutil.copytree(STORED / "analysis", tmp_path, dirs_exist_ok=True)
    (tmp_path / "hypothesis.json").write_text("mine")
    with pytest.warns(match="hypothesis.1.json"):
        cm.Alignment.load(STORED).save(tmp_path)
    assert [x.name for x in tmp_path.glob("*.1.*")] == ["hypothesis.1.json"]


@pytest.mark.parametrize(
    ("kind", "name"), [(Comparison, "compare"), (Summary, "discovery"), (Mending, "repair")]
)
def test_a_comparison_a_discovery_and_a_repair_open_whole(kind, name):
    path = STORED / f"{name}.json"
    assert is_whole(kind.model_validate_json(path.read_text()), path)


def test_a_training_state_resumes(tmp_path):
    state, steps = shutil.copy(STORED / "training.state", tmp_path), []
    recipe = Recipe(max_length=8, steps=20, eval_size=200)
    done = train(TASK, recipe, "cpu", lambda stage, step, total: steps.append(step), state=state)
    assert steps[0] == 8 and done.training["steps_taken"] == 20


def test_a_sweep_a_probe_and_checkpoints_open():
    assert read_results(STORED / "sweep").status.tolist() == ["done"]
    probe = StepProbe.load(STORED / "probe.npz")
    assert probe.predict([[1.0, 0.0], [-1.0, 0.0]]).tolist() == [True, False]
    batch = TASK.sample(50)
    for name in ("trained.pt", "compiled.pt"):
        given = cm.load_model(STORED / name).predict(TASK.program, batch)
        assert len(given) == 50 and (given == TASK.program.predict(batch)).all()
