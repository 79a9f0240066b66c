"""Why a model fails at length, and running it with a step repaired."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import circuitmatch as cm
from analyses.fault_cases import planted
from circuitmatch.models.adjusting import Nearer, adjusted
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
    assert row["share_low"] < row["share"] <= row["share_high"] and row["share"] >= 0.9
    assert brackets.causes.factor.tolist() == ["keys"] and 21 < found.onset < 50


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
    assert page.index("How far does it generalize?") < page.index("DEPTH at L0H0: ")
    drawn = {x.stem for x in (tmp_path / "figures").iterdir()}
    assert drawn >= {"diagnosis", "repairs", "causes", "heads", "attention_L0H0"}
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


@pytest.mark.parametrize("seed", [0, 22, *slow(3, 4, 11, 19, 49)])
def test_a_planted_fault_is_blamed_and_the_sound_model_is_not(seed):
    case = planted(seed)
    given = {"inputs": case.inputs, "longer": case.longer, "settings": BRIEF}
    result = cm.analyze(case.faulty, case.program, **given)
    found = result.report.diagnosis
    assert found.blamed[0].step in case.at_fault and found.blamed[0].repaired >= 0.9
    assert [x.step for x in found.blamed[1:]] == [] and found.blamed[0].share >= 0.9
    assert {x.factor for x in found.confirmed_causes} - {None} == {case.factor}
    assert ("attention" in [x.kind for x in found.causes]) == ("attention" in case.kind)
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
    assert first.repaired >= 0.9 and first.share >= 0.9
    # Two hundred steps later most of the loss is gone, and what is left is still diagnosed.
    assert late.outcome == "fails" and late.exact_match > 0.5


def ordinary(name):
    folder = ROOT / "tests/data/ordinary"
    weights, program = (folder / name / x for x in ("model.safetensors", "program.crasp"))
    model = cm.load_model(weights, "cpu", module=f"{folder / 'models.py'}:{name}")
    return model, program, folder / name / "inputs.txt"


def test_a_mild_loss_of_a_rotary_model_is_put_down_to_distances():
    model, program, inputs = ordinary("repeat")
    given = {"inputs": inputs, "longer": inputs.with_name("longer.txt"), "settings": BRIEF}
    found = cm.analyze(model, program, **given).report.diagnosis
    assert found.outcome == "fails" and found.exact_match > 0.65
    assert [(x.step, x.confirmed) for x in found.blamed] == [("SAME", True)]
    assert [x.kind for x in found.confirmed_causes] == ["distances"]


def blame_of_bigram():
    model, program, inputs = ordinary("bigram")
    given = {"inputs": inputs, "longer": inputs.with_name("longer.txt")}
    return cm.analyze(model, program, settings=cm.Settings(brief=True), **given).report.diagnosis


def test_the_layer_whose_distances_do_the_harm_is_blamed():
    model, program, inputs = ordinary("bigram")
    program = cm.load_program(program)
    batch = cm.read_inputs(inputs.with_name("longer.txt"), program.vocab)
    wrong = []
    for layer in range(3):
        own = model.running(adjusted(model.transformer, Nearer(16, 0.143), layer))
        wrong.append(np.sum(own.predict(program, batch) != program.predict(batch)))
    assert 3 * wrong[0] < min(wrong[1:])
    (blame,) = blame_of_bigram().blamed
    assert (blame.step, blame.confirmed, blame.repair.kinds) == ("PRED", True, ["nearer"])
    assert {cm.Site.parse(x).layer for x in blame.sites} == {0} and blame.repair.control < 0.5


@pytest.mark.slow
def test_a_later_step_is_not_confirmed_for_what_an_earlier_repair_misses(monkeypatch):
    monkeypatch.setattr("circuitmatch.diagnosis.positions.shortened", lambda _: None)
    assert {x.step for x in blame_of_bigram().blamed if x.confirmed} <= {"PRED"}


@pytest.mark.slow
def test_the_last_step_has_no_share_for_the_answer_that_its_repair_hands_over():
    model, program, inputs = ordinary("recall")
    rng, keys = np.random.default_rng(0), np.arange(16)
    longer = []
    for values in rng.integers(8, size=(160, 16)):
        longer.append("<bos> " + " ".join(f"k{k} v{values[k]}" for k in rng.choice(keys, 56)))
    result = cm.analyze(model, program, inputs=inputs, longer=longer, settings=BRIEF)
    first, repairs = result.report.diagnosis.blamed[0], result.report.diagnosis.repairs
    assert (first.step, first.confirmed) == (
        "PREV",
        True,
    ) and first.repaired < 0.75 < 2 * first.share
    assert repairs[-1].exact_match >= 0.95 and repairs[-1].share < 0.1
    assert sum(x.share for x in repairs) == pytest.approx(1, abs=0.05)


def test_a_site_that_the_model_does_not_rely_on_is_not_named():
    case = planted(22)
    truth = {name: sites for name, sites in case.sound.truth.items() if sites}
    used = {cm.Site.parse(x).owner for sites in truth.values() for x in sites}
    decoy = str(next(x for x in case.faulty.sites_of("head") if x not in used))
    claim = truth | {x: [*truth[x], decoy] for x in case.at_fault}
    given = {"inputs": case.inputs, "longer": case.longer, "settings": BRIEF}
    result = cm.validate(case.faulty, case.program, claim, **given)
    assert decoy in result.report.hypothesis.model_dump_json()
    assert result.report.diagnosis.blamed[0].sites == [case.site]


@pytest.mark.slow
def test_position_embeddings_that_turn_are_told_from_untrained_ones():
    task = cm.tasks.get("aastar")
    recipe = Recipe(layers=1, heads=2, d_model=32, max_length=12, steps=600, lr=5e-3, bins=6)
    recipe = Recipe(**vars(recipe) | {"optimizer": "soap", "penalty": 0.0, "eval_every": 600})
    found = cm.analyze(train(task, recipe), task.program, settings=cm.Settings(pairs=64))
    assert found.diagnosis.step[0] == "EVEN" and found.causes.kind[0] == "turning positions"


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
    assert row["at_length"] == "fails" and "LEAD L0MLP" in row["blamed"]
    assert row["blamed_share"] > 0.4 and row["causes"] == "untrained positions"


def test_cutting_a_count_is_no_cause_if_it_only_changes_the_answers_to_the_models(examples):
    """With the closing brackets cut at 16, the program says "open" for ever, as this model does."""
    folder = examples / "brackets"
    model = cm.load_model(folder / "step1600.pt", "cpu", module=f"{folder / 'net.py'}:Net")
    given = {x: folder / f"{x}.txt" for x in ("inputs", "longer")}
    result = cm.analyze(model, folder / "depth.crasp", settings=cm.Settings(brief=True), **given)
    assert [x.kind for x in result.report.diagnosis.confirmed_causes] == ["untrained positions"]
