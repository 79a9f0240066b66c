"""The inputs that a `language` line draws, from `decide` through `train` to `analyze`."""

import json
from itertools import pairwise

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.languages.drawing import Walker
from circuitmatch.languages.language import read_language
from circuitmatch.tasks.registry import task_name
from tests.languages.expressions import random_expression

DEEP = "(a" * 12 + "b)*" * 12


@pytest.mark.parametrize(
    ("regex", "alphabet"),
    [(DEEP, None), ("a+b+c+d+e+", None), ("abcabc", None), *map(random_expression, range(12))],
)
def test_every_edge_is_reached_by_members_and_near_misses(regex, alphabet):
    automaton, rng = read_language(regex, alphabet).automaton, np.random.default_rng(0)
    walker, lengths = Walker(automaton), rng.integers(1, 51, 3_000).tolist()
    words = [walker.draw(rng, n) for n in lengths]
    assert list(map(len, words)) == lengths
    edges = {x for word in words for x in zip(automaton.states(word), word, strict=False)}
    assert len(edges) == len(automaton) * len(automaton.alphabet)
    assert {automaton.accepts(x) for x in words} == {True, False}


def test_long_strings_stay_alive_and_leave_a_loop_at_any_position():
    automaton, rng = read_language("a*b*").automaton, np.random.default_rng(0)
    words = [Walker(automaton).draw(rng, 400) for _ in range(400)]
    assert 0.3 < np.mean([automaton.accepts(x) for x in words]) < 0.9
    moves = (enumerate(pairwise(automaton.states(x))) for x in words)
    deaths = [t for each in moves for t, (x, y) in each if x != y == automaton.dead]
    assert np.histogram(deaths, 4, (0, 400))[0].min() >= 10


def test_the_line_names_a_task_that_is_seeded():
    program = cm.parse_program('vocab a b <bos>\nlanguage "(ab)*"\nA := Q_b')
    task = cm.tasks.get(task_name(program))
    first, again, other = (task.sample(20, (4, 9), x).symbols.tolist() for x in (0, 0, 1))
    assert first == again != other


def test_a_step_may_still_be_named_language():
    program = cm.parse_program('language "a:=b"\nlanguage (i) := Q_a\nB := not language')
    assert (program.language, program.steps[0].name) == ('"a:=b"', "language")
    with pytest.raises(cm.CircuitMatchError, match="in double quotes"):
        cm.parse_program("language (ab)*\nA := Q_a")


@pytest.mark.parametrize("predict", ["accept", "state", "next"])
def test_a_compiled_model_is_analysed_with_no_file_of_inputs(predict, small):
    program = cm.decide("[ab]*d[bc]*", predict=predict).program
    result = cm.analyze(cm.compile(program, 32), program, settings=small)
    assert result.verdict == "implements"


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_three_commands_give_a_model_that_generalizes(cli, tmp_path):
    program, model, out = tmp_path / "p.crasp", tmp_path / "m.pt", tmp_path / "out"
    assert cli("decide", "(a(ab)*b)*", "--out", program)[0] == 0
    assert cli("train", program, "--towards", program, "--bins", 10, "--out", model)[0] == 0
    assert cm.load_model(model).training["accuracy"]["451-500"] >= 0.99
    assert cli("analyze", model, program, "--brief", "--out", out)[0] == 0
    assert json.loads((out / "report.json").read_text())["verdict"] == "implements"


def test_a_start_token_of_another_name_is_not_drawn_as_a_letter():
    text = 'vocab [BOS] a b\nlanguage ".*a"\nM := Q[a]\nscore label where true'
    model = cm.compile(cm.parse_program(text.replace("language", "//")), device="cpu")
    with pytest.raises(cm.CircuitMatchError, match=r"draw \[BOS\] as a letter; write it as <bos>"):
        cm.analyze(model, cm.parse_program(text))
