import json
import time
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest

import circuitmatch as cm
from analyses.programs import OUTPUT, strings
from circuitmatch.discovery import formulas, heads
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.choosing import Chosen
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.summary import summarise
from circuitmatch.discovery.verifying import checked_against_task, sentences
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.framing import framed
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.heads.readings import Matching, Window
from tests.conftest import ROOT, slow
from tests.models.tiny import tiny

BRIEF = cm.Settings(pairs=48, sequences=200, brief=True)


def blind(name):
    """The task with nothing but its sampler."""
    return replace(cm.tasks.get(name), targets=None, program_path=None, name="unnamed")


def rediscovered(planted, **options):
    model, inputs = cm.compile(planted, 32), strings(planted.vocab, 400, 0)
    return cm.discover(model, inputs=inputs, where="not Q[<bos>]", settings=BRIEF, **options)


def test_a_formula_is_found_among_thousands_of_tests():
    tests = np.random.default_rng(0).random((2_000, 1_500)) < 0.5
    target = (tests[3] & ~tests[77]) | (tests[500] & (tests[9] | tests[1_200]))
    offer = list(formulas.pack(tests)), [2.0] * 2_000
    search = formulas.Search(offer, target, np.ones(1_500, bool), most=8)
    assert sorted(formulas.tests_in(search.best(3, 1, Budget(600)))) == [3, 9, 77, 500, 1_200]


@pytest.mark.parametrize(
    "steps",
    [
        "E := i % 9 == 0\nP := #[j = i - 11] Q_a >= 1\nB := E or P",
        "A := #[j <= i] Q_a\nC := #[j <= i] Q_b\nB := A > 4 * C",
        *slow(
            "W := #[j <= i, j >= i - 9] Q_c\nF := W >= 5\nN := #[j <= i] (F and Q_a)\nB := N < 1",
            "A := #[j <= i] Q_a\nW := #[j <= i, j >= i - 6] Q_a\nN := 6 * A - W\nB := N >= 23",
        ),
    ],
    ids=["period and offset", "weight", "nested window", "weights that outputs leave open"],
)
def test_constants_are_read_from_the_model(steps):
    planted = cm.parse_program(f"vocab a b c <bos>\n{steps}\n{OUTPUT.format('B')}")
    found, longer = rediscovered(planted, budget=600), strings(planted.vocab, 100, 1, 60)
    assert np.array_equal(found.program.predict(longer), planted.predict(longer))
    assert found.verdict == "implements"


def test_the_first_counts_are_the_checked_operations_of_the_heads(trained):
    model, settings = trained("unique_copy"), cm.Settings(sequences=128, lengths=(6, 14))
    bound = framed(model, (None, None), None, None, None, None, None, settings)
    seen = Observed(split_inputs(bound, settings).selection)
    sites = model.sites_of("head")
    checked = heads.needed_heads(seen, Budget(600))
    (previous,), (*_, induction) = checked.values()
    assert (previous, induction) == (Window(1, 1), Matching(back=1))
    # It is a count even where attention alone would not propose it.
    first, second = heads.read_heads(seen, sites, checked)
    assert not second.windows(0.5).get(previous)
    assert replace(second, checked=first.checked).windows(0.5)[previous]


def test_a_shorter_program_loses_to_the_one_that_the_model_runs():
    # The answer is only whether the position is below 12.
    steps = "E := i % 7 == 3\nP := #[j = i - 9] E >= 1\nN := #[j <= i] P\nB := N < 1"
    planted = cm.parse_program(f"vocab a b <bos>\n{steps}\n{OUTPUT.format('B')}")
    found = rediscovered(planted, budget=600)
    winner, *others = found.summary.candidates
    assert found.verdict == "implements" and "j = i - 9" in winner.program
    assert any(x.size < winner.size and x.agreement == 1 for x in others)


def test_a_language_of_a_few_strings_is_not_refused(examples):
    inputs = ["<bos>" + " a" * n for n in range(2, 14, 2)]
    found = cm.discover(examples / "aastar.pt", inputs=inputs, settings=BRIEF)
    assert found.summary.fits and "i % 2" in str(found.program)
    assert "6 different inputs, and the search saw them all" in found.summary.summary
    assert "held-out" not in found.result.report.summary


@pytest.mark.slow
def test_the_clock_has_no_part_in_a_search(trained, monkeypatch):
    def search():
        settings = replace(BRIEF, lengths=(1, 12))
        return cm.discover(trained("d2"), settings=settings, budget=1).summary

    idle, hours = search(), count(step=3_600)
    for clock in ("time", "monotonic", "perf_counter", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    assert search() == idle


@pytest.mark.usefixtures("unrendered")
def test_a_budget_that_is_too_small_gives_the_nearest_miss(cli, examples, tmp_path):
    flags = "--budget", 0.01, "--lengths", "6..14", "--sequences", 100, "--out", tmp_path
    status, _, _ = cli("discover", examples / "unique_copy.pt", *flags)
    summary = json.loads((tmp_path / "discovery.json").read_text())
    assert status == 0 and summary["out_of_time"] and not summary["fits"]
    assert "before the budget ran out. The nearest miss" in summary["summary"]


@cache
def untrained(task):
    return cm.discover(tiny(), task=blind(task), settings=replace(BRIEF, lengths=(1, 20)), budget=1)


@pytest.mark.parametrize("task", ["tomita5", *slow("tomita2")])
def test_an_untrained_model_gets_no_program(task):
    found = untrained(task)
    assert not found.summary.fits and found.program.source.startswith("// No program was found")


@pytest.mark.slow
def test_copying_is_found_to_be_induction(trained):
    settings = replace(BRIEF, lengths=(6, 14))
    found = cm.discover(
        trained("unique_copy"), task=blind("unique_copy"), settings=settings, budget=600
    )
    assert found.verdict == "implements"
    assert "j = i - 1" in str(found.program) and "i - 2" not in str(found.program)
    assert "// implemented at L0H0" in found.program.source
    assert "// The token one back." in found.program.source
    assert found.result.report.behaviour.left_out == 0


@pytest.mark.usefixtures("unrendered")
def test_the_command_writes_a_program_that_analyze_accepts(cli, examples, tmp_path):
    status, out, _ = cli("discover", examples / "aastar.pt", "--out", tmp_path, "--brief")
    assert status == 0 and "i % 2 == 0" in out
    assert cm.Alignment.load(tmp_path).report.command.startswith("circuitmatch discover ")
    summary = json.loads((tmp_path / "discovery.json").read_text())
    assert summary["fits"] and summary["against_task"]["outcome"] == "equal"
    assert (
        cm.analyze(examples / "aastar.pt", tmp_path / "program.crasp", settings=BRIEF).verdict
        == "implements"
    )


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ("d2", "There the model gives {b} too, as this program predicts"),
        ("d4", "There the model gives {a b}, so this program is not the model's"),
    ],
)
def test_where_the_program_parts_from_the_task_the_model_is_tried(runs, words, example):
    settings = replace(BRIEF, lengths=(2, 20))
    model, task = cm.compile(example(runs), 32), cm.tasks.get("d4")
    splits = split_inputs(bind(model, example("d4"), task, None, settings), settings)
    check = checked_against_task(example("d2"), splits)
    assert (check.outcome, check.input, check.task) == ("differ", "<bos> a a", "{a b}")
    assert words in sentences(check)


def test_a_program_is_mended_and_keeps_its_names():
    def program(window, limit):
        steps = f"MINE := #[{window}] Q_a >= 1\nN := #[j <= i] Q_b\nB := MINE or N >= {limit}"
        return cm.parse_program(f"vocab a b c <bos>\n{steps}\n{OUTPUT.format('B')}")

    right = program("j = i - 2", 5)
    inputs = strings(right.vocab, 300, 0)
    found = cm.discover(
        cm.compile(right, 32),
        start=program("j = i - 1", 3),
        inputs=inputs,
        settings=BRIEF,
        budget=600,
    )
    assert [x.name for x in found.program.steps] == ["MINE", "N", "B"]
    assert np.array_equal(found.program.predict(inputs), right.predict(inputs))


@pytest.mark.slow
def test_an_erratic_answer_position_stays_scored_and_is_counted_as_left_out():
    # After the answer it gives the parity of a count, up to a bound, which is no short formula.
    odd = " or ".join(f"N == {k}" for k in range(1, 24, 2))
    planted = cm.parse_program(f"""
        vocab 0 1 <bos> <sep> <eos> <pad>
        M := #[j <= i] Q_1 > #[j <= i] Q_0
        N := #[j <= i] Q_1
        NOISE := {odd}
        B := (Q[<sep>] and M) or (not Q[<sep>] and NOISE)
        predict 1 when B
        predict 0 when not B""")
    settings = replace(BRIEF, lengths=(1, 28))
    found = cm.discover(cm.compile(planted, 32), task=blind("bin_majority"), settings=settings)
    answers = found.result.report.behaviour
    assert found.program.scoring.where is None and answers.left_out == answers.positions
    assert found.summary.fits and found.summary.summary.startswith("The program leaves out 50.0%")
    first, *_, last = found.summary.candidates
    assert (first.coverage, last.coverage) == (0.5, 1) and last.agreement < 0.98


@pytest.mark.parametrize("out_of_time", [False, True])
def test_a_program_for_only_some_positions_is_not_called_found(out_of_time):
    steps = "vocab a b <bos>\nB := #[j = i - 1] Q_a >= 1\n"
    whole = cm.parse_program(steps + "predict a when B\npredict b when not B")
    part = cm.parse_program(steps + "predict a when B")
    inputs = strings(whole.vocab, 400, 0)
    report = cm.analyze(cm.compile(whole, 32), part, inputs=inputs, settings=BRIEF).report
    chosen = Chosen({}, {}, sought=1, confidence=1, out_of_time=out_of_time, pairs=0, notes=[])
    summary = summarise(report, chosen, part, None)
    assert not summary.fits and summary.summary.startswith("No program was found for all the")
    assert ("before the budget ran out" in summary.summary) == out_of_time


def test_when_nothing_fits_it_says_so_and_shows_where():
    found = untrained("tomita5")
    assert not found.summary.fits and found.verdict == "disagrees"
    assert "No program was found" in found.program.source and found.summary.wrong_on


@pytest.mark.slow
def test_a_head_outside_crasp_is_named():
    folder = ROOT / "tests/data/own/flipflop"
    given = {"vocab": "w r i 0 1 <bos>", "inputs": folder / "inputs.txt", "where": "Q_r"}
    found = cm.discover(folder, **given, settings=replace(BRIEF, sequences=300), budget=3)
    assert list(found.summary.outside_crasp) == ["L1H0"] and found.verdict == "disagrees"
    assert "The operation of L1H0 lies outside C-RASP" in found.summary.summary


def test_a_candidate_asks_whether_the_current_token_has_occurred():
    steps = "SEEN[s] := #[j < i] Q[s] >= 1 for s in Sigma\nB := any s in Sigma: Q[s] and SEEN[s]"
    planted = cm.parse_program(f"vocab a b c d e f g h k l <bos>\n{steps}\n{OUTPUT.format('B')}")
    found = rediscovered(planted)
    assert any("any x: Q[x] and" in x.program for x in found.summary.candidates)
