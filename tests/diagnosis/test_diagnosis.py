"""Why a model fails at length, and running it with a step repaired."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import circuitmatch as cm
from analyses.fault_cases import planted
from circuitmatch.report import lengths
from circuitmatch.training import Recipe, train
from tests.conftest import ROOT, slow

LEAD = ROOT / "tests/data/own/lead"
BRIEF = cm.Settings(pairs=96, sequences=400, brief=True)


@pytest.fixture(scope="module")
def brackets():
    """A trained model with no position embedding, whose depth is diluted by the length."""
    task = cm.tasks.get("d4")
    recipe = Recipe(layers=1, heads=1, d_model=32, positions="nope", lr=1e-2)
    recipe = Recipe(**vars(recipe) | {"max_length": 20, "steps": 600, "eval_size": 32})
    settings = cm.Settings(pairs=96, sequences=600)
    return cm.analyze(train(task, recipe), task.program, settings=settings)


def test_a_diluted_count_is_blamed(brackets):
    found, (row,) = brackets.report.diagnosis, brackets.diagnosis.to_dict("records")
    assert brackets.verdict == "implements" and found.outcome == "fails"
    assert found.exact_match < 0.5 < found.by_length[-1].agreement
    assert (row["step"], row["sites"], row["blamed"]) == ("DEPTH", ["L0H0"], True)
    assert row["repaired"] >= 0.9 > row["control"] and row["causes"] == "diluted count"


def test_the_terms_of_a_diluted_difference_are_not_called_out_of_range(examples):
    program = cm.parse_program(
        "task d2\nLEAD := #[j <= i] Q[a] - #[j <= i] Q[b]\npredict <eos> when LEAD < 1\n"
        "predict a when LEAD < 2\npredict b when LEAD >= 1\nscore set"
    )
    found = cm.analyze(examples / "d2.pt", program).report.diagnosis
    assert [(x.kind, x.step) for x in found.causes] == [("diluted count", "LEAD")]


def test_a_user_can_repair_a_step_or_set_it(brackets):
    longer = cm.tasks.get("d4").sample(40, (56, 60), seed=7)
    plain, repaired = (
        brackets.run(longer, x).groupby("sequence").agrees.all().mean() for x in ((), "DEPTH")
    )
    assert plain < 0.5 and repaired >= 0.9
    word = ["<bos> a a b a b a b"]
    assert brackets.run(word).model.iloc[-1] == "{a b}"
    for depth, answer in ((0, "{a <eos>}"), (4, "{b}")):
        values = np.array([0, 1, 2, 1, 2, 1, 2, 1])
        values[-1 if depth == 0 else -2] = depth
        row = brackets.run(word, values={"DEPTH": values}).iloc[-1 if depth == 0 else -2]
        assert row.model == row.program == answer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"repair": "DEPHT"}, "no step DEPHT"),
        ({"inputs": ["a b"], "values": {"DEPTH": np.zeros(7)}}, "has shape"),
        ({"inputs": ["a b " * 40]}, "context"),
    ],
)
def test_a_bad_run_names_its_cause(brackets, arguments, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        brackets.run(**arguments)


def test_a_stored_result_keeps_its_account_and_says_that_it_has_no_model(brackets, tmp_path):
    brackets.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.index("How far does it generalize?") < page.index("DEPTH at L0H0. With")
    drawn = {x.stem for x in (tmp_path / "figures").iterdir()}
    assert drawn >= {"diagnosis", "repairs", "heads", "attention_L0H0"}
    for loaded in (cm.Alignment.load(tmp_path), pickle.loads(pickle.dumps(brackets))):
        assert loaded.diagnosis.equals(brackets.diagnosis) and loaded.heads.equals(brackets.heads)
        with pytest.raises(cm.CircuitMatchError, match="has no model"):
            loaded.run()


def test_the_shortest_allowed_counterexample_is_found():
    task = cm.tasks.get("d4")
    wrong = cm.parse_program(str(task.program).replace("DEPTH < 4", "DEPTH < 4 and OPEN != 5"))
    settings = cm.Settings(pairs=64, sequences=64, lengths=(2, 4))
    found = cm.analyze(cm.compile(task.program, 12), wrong, settings=settings).report
    every = found.counterexamples.exhaustive
    # Five brackets must be opened and two closed, so that another could be opened.
    assert found.behaviour.agreement == 1 and (every.allowed, every.length) == (True, 7)
    assert len(every.shortest) == min(every.failing, 5) > 0
    assert all(x.input.count("a") == 5 and "a a a a a" not in x.input for x in every.shortest)


@pytest.mark.parametrize("task", ["d2", "tomita3", "bin_majority_interleave", "addition"])
def test_a_tasks_strings_have_all_that_it_draws(task):
    task = cm.tasks.get(task)
    batch, every = task.sample(300, (6, 6)), [*task.strings(6)]
    drawn = {tuple(batch.tokens(n)[: 7 if task.score == "set" else None]) for n in range(300)}
    assert drawn <= {*map(tuple, every)} and len(every) < len(task.alphabet) ** 6


@pytest.mark.parametrize("seed", [0, 11, 22, *slow(3, 49)])
def test_a_planted_fault_is_blamed_and_the_sound_model_is_not(seed):
    case = planted(seed)
    given = {"inputs": case.inputs, "longer": case.longer, "settings": BRIEF}
    result = cm.analyze(case.faulty, case.program, **given)
    found = result.report.diagnosis
    assert found.blamed[0].step in case.at_fault and found.blamed[0].repaired >= 0.9
    causes = {"scattered attention": ["attention"], "attention to late positions": ["attention"]}
    causes["count out of range"] = ["count out of range"]
    assert [x.kind for x in found.causes] == causes.get(case.kind, [])
    truth = {name: sites for name, sites in case.sound.truth.items() if sites}
    sound = cm.validate(case.sound, case.program, truth, **given).report.diagnosis
    assert (sound.outcome, sound.blamed, sound.exact_match) == ("generalizes", [], 1)


@pytest.mark.slow
def test_an_early_checkpoint_fails_at_the_previous_token(shared, example):
    longer = cm.tasks.get("unique_copy").sample(24, (130, 130), seed=3)
    early, late = (
        cm.analyze(
            shared / f"data/models/unique_copy_step{step}",
            example("unique_copy"),
            settings=BRIEF,
            longer=longer,
        ).report.diagnosis
        for step in (1200, 1400)
    )
    first = early.blamed[0]
    assert (early.exact_match, first.step, first.sites) == (0, "PRED", ["L0H0"])
    assert first.repaired >= 0.9 and early.causes[0].figures["sharpened"] < 0.5
    assert (late.outcome, late.blamed) == ("generalizes", [])


@pytest.mark.usefixtures("unrendered")
def test_longer_inputs_never_change_the_verdict(cli, tmp_path):
    command = "analyze", LEAD, LEAD / "program.crasp", "--inputs", LEAD / "inputs.txt", "--brief"
    command = (*command, "--pairs", 64, "--sequences", 300, "--out", tmp_path)
    reports = []
    for more in ((), ("--longer", LEAD / "longer.txt"), ("--longer", LEAD / "inputs.txt")):
        assert cli(*command, *more)[0] == 0
        reports.append(json.loads((tmp_path / "report.json").read_text()))
    plain, longer, same = reports
    assert plain["diagnosis"] is None and all(plain[x] == longer[x] for x in ("steps", "verdict"))
    assert longer["diagnosis"]["exact_match"] < 0.6 and "--longer" in longer["command"]
    assert "untrained positions" in [x["kind"] for x in longer["diagnosis"]["causes"]]
    assert same["diagnosis"] is None and "at most 16 tokens" in " ".join(same["notes"])
    (tmp_path / "bad.txt").write_text("a b " * 60)
    status, _, error = cli(*command, "--longer", tmp_path / "bad.txt")
    assert status == 2 and "the longer inputs" in error and "context" in error


def test_lengths_that_were_not_run_are_not_spoken_of():
    given = {x: LEAD / f"{x}.txt" for x in ("inputs", "longer")}
    report = cm.analyze(LEAD, LEAD / "program.crasp", settings=BRIEF, **given).report
    assert lengths.reach(report).startswith(
        "It fails at 64 tokens; 17 to 63 tokens were not tested."
    )


def test_a_sweep_has_the_diagnosis_in_its_table(cli, tmp_path):
    names = {"model": LEAD, "program": LEAD / "program.crasp"}
    names |= {x: LEAD / f"{x}.txt" for x in ("inputs", "longer")}
    lines = ["[analyze]", "brief = true", "pairs = 64", "sequences = 300", "[[checkpoints]]"]
    lines += [f"{key} = {json.dumps(str(path))}" for key, path in names.items()]
    (tmp_path / "grid.toml").write_text("\n".join(lines))
    assert cli("sweep", tmp_path / "grid.toml", "--out", tmp_path, "--jobs", 1)[0] == 0
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert (row["at_length"], row["blamed"][:5]) == ("fails", "LEAD ") and row["repaired"] >= 0.9
