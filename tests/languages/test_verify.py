import json
import random
import re
from itertools import product

import numpy as np
import pytest

import circuitmatch as cm
from analyses.programs import random_program
from circuitmatch.crasp.readout import Readout
from circuitmatch.errors import InputError
from circuitmatch.languages.language import read_language
from circuitmatch.verification import api
from circuitmatch.verification.proving import prove
from circuitmatch.verification.sides import against_language, against_program
from circuitmatch.verification.stepping import Stepper
from circuitmatch.verification.unrolling import unrolled
from circuitmatch.verification.walking import long_counterexample
from tests.conftest import slow
from tests.crasp.reference import random_steps

HEAD = "vocab a b c <bos>\nA := #[j <= i] Q_a\nB := #[j <= i] Q_b\n"


def program(*lines):
    return cm.parse_program(HEAD + "\n".join(lines))


def brackets(depth):
    return "(a" * depth + "b)*" * depth


def answers(of, words):
    """The interpreter's answer after each prefix."""
    readout = Readout.of(of)
    trace = of.run(cm.Batch.from_tokens(readout.vocab, [["<bos>", *x] for x in words]))
    cells = np.flatnonzero(trace.batch.position > 0)
    return readout.predictions(trace, cells).toarray().reshape(len(words), len(words[0]), -1)


@pytest.mark.parametrize("seed", [*range(20), *slow(*range(20, 100))])
def test_a_program_and_its_mutant_differ_first_where_the_interpreter_says(seed, monkeypatch):
    monkeypatch.setattr(api, "_PROOF", 1_000_000)
    monkeypatch.setattr(api, "_WHOLE_WALK", api._FIRST_WALK)
    monkeypatch.setattr(api, "_RANDOM_WALKS", api._FIRST_WALK)
    first, rng = random_program(seed), random.Random(seed)
    swaps = {">=": ">", "<=": "<", " and ": " or ", "Q_a": "Q_b", "max": "min", " - ": " + "}
    text = first.source
    steps = text[: text.index("predict")]
    if not (places := list(re.finditer(r"(?<!j )(>=|<=)| and |Q_a|max|(?<!i) - ", steps))):
        pytest.skip("this program has nothing to mutate")
    at = rng.choice(places)
    second = cm.parse_program(text[: at.start()] + swaps[at[0]] + text[at.end() :])
    words = list(product(first.vocab.tokens[:-1], repeat=6))
    differs = (answers(first, words) != answers(second, words)).any((0, 2))
    found = cm.verify(first, second)
    if differs.any():
        assert found.is_shortest and len(found.counterexample) == differs.argmax() + 1
    else:
        assert found.outcome != "differ" or len(found.counterexample) > 6
    assert cm.verify(first, first).outcome == "equal"


@pytest.mark.parametrize("seed", range(60))
def test_the_circuit_gives_the_interpreters_values(seed):
    """A program differs from `false` exactly where it is true."""
    never, rng = program("X := false", "score label where true"), random.Random(seed)
    steps = cm.Program(random_steps(rng, "abc"), vocab=never.vocab)
    words = [rng.choices("abc", rng.choices([1, 2, 8], k=3), k=25) for _ in range(30)]
    for step in steps.steps:
        bound = [f"x{k}" for k in range(len(step.indices))]
        text = step.name + (f"[{', '.join(bound)}]" if bound else "")
        text += "" if step.is_boolean else f" >= {rng.randint(0, 3)}"
        text = "".join(f"any {x} in Sigma: " for x in bound) + text
        own = cm.parse_program(f"{steps}\nLAST := {text}\nscore label where true")
        question = against_program(own, never).question
        stepper, found = Stepper(question), []
        rows = stepper.start.repeat(len(words), 0)
        for letters in zip(*words, strict=True):
            rows, differs = stepper.step(rows, np.array([*map(question.tokens.index, letters)]))
            found.append(differs)
        assert np.array_equal(np.transpose(found), answers(own, words)[:, :, 1]), text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("X := A >= B", "X := not B > A"),
        ("X := max(A, B) >= 3", "X := A >= 3 or B >= 3"),
        ("X := min(A, B) + max(A, B) == A + B", "X := true"),
        ("X := (Q_a ? A : B) > 2", "X := (Q_a and A > 2) or (not Q_a and B > 2)"),
        ("X := (#[j < i] Q_a) + (Q_a ? 1 : 0) > B", "X := A > B"),
        ("X := (#[j <= i] j % 2 == 0) <= (#[j <= i] j % 2 == 1)", "X := true"),
        ("X := A + B + (#[j <= i] Q_c) > 2 * A", "X := (#[j <= i] not Q_a) > A"),
    ],
)
def test_equal_programs_are_proved(first, second):
    assert cm.verify(program(first), program(second)).outcome == "equal"


def test_z3_proves_what_has_endless_states_and_nothing_that_is_false():
    found = cm.verify(cm.decide(brackets(4)).program)
    assert (found.outcome, found.proof) == ("equal", "invariant")
    matchup = against_language(
        cm.decide(brackets(4)).program, read_language(brackets(3)).automaton, False
    )
    assert not prove(matchup.question, 30_000_000)
    covered, word = unrolled(matchup.question, 2, 100, 30_000_000)
    assert (covered, "".join(word)) == (7, "aaaabbbb")


def test_a_counterexample_is_a_shortest_one_however_long():
    found = cm.verify(cm.decide(brackets(12)).program, regex=brackets(13))
    assert found.counterexample == ["a"] * 13 + ["b"] * 13 and found.answers == ("false", "true")
    found = cm.verify(program("X := A >= 700"), program("X := A >= 701"))
    assert found.counterexample == ["a"] * 700 and found.is_shortest and found.length == 699


def test_the_empty_string_is_an_input_only_after_bos():
    assert cm.verify(cm.decide("a*").program, regex="a+").counterexample == []
    assert cm.verify(cm.parse_program("X := Q_a"), regex="a*").outcome == "equal"


def test_random_walks_find_what_lies_past_the_search():
    far = program("C := #[j <= i] Q_c", "X := A > B + 300 and C > A + 300")
    matchup = against_program(far, program("X := false"))
    word = long_counterexample(matchup.question, 1_000_000_000, 0)
    assert matchup.answers(word) == ("true", "false")


def test_with_no_proof_it_is_unknown_up_to_the_length_that_was_covered():
    far = program("C := #[j <= i] Q_c", "X := A > B + 20000 and C > A")
    found = api.settle(against_program(far, program("X := false")), 0, effort=0.02)
    assert found.outcome == "unknown" and 20 < found.length < 20_000
    assert str(found).startswith(f"unknown: they agree on every string of up to {found.length}")


def test_a_program_with_no_vocabulary_takes_the_letters_that_are_named():
    own = cm.parse_program("B := #[j <= i] Q_b\nX := B == 0")
    assert cm.verify(own, regex="a*").outcome == "equal"
    assert cm.verify(own, regex="a*", alphabet="a b c").counterexample == ["c"]
    assert cm.verify(cm.parse_program("X := true"), regex="a*").outcome == "equal"
    words = cm.parse_program("X := Q[close]")
    assert cm.verify(words, regex="(open close)*").counterexample == ["close"]


def test_a_token_that_one_side_is_scored_by_is_never_dropped():
    text = "vocab a b <bos> <sep>\nX := Q_a\nscore label where Q[<sep>]"
    with pytest.raises(InputError, match="scored by the token <sep>"):
        cm.verify(cm.parse_program(text), cm.parse_program("vocab a b <bos>\nX := Q_a"))


def test_a_program_that_is_read_at_a_closing_token():
    text = "vocab a b <bos> <eos>\nB := #[j <= i] Q_b\nX := B == 0\nscore label where Q[<eos>]"
    assert cm.verify(cm.parse_program(text), regex="a*").outcome == "equal"
    assert cm.verify(cm.parse_program(text), regex="a*b?").counterexample == ["b", "<eos>"]


def test_the_examples_of_regular_tasks(example):
    assert {cm.verify(example(x)).outcome for x in ("d2", "d4", "aastar", "tomita4")} == {"equal"}
    found = cm.verify(example("012_0_2_window"))
    assert found.is_shortest and re.fullmatch("02+", "".join(found.counterexample))


def test_a_program_that_is_never_scored_is_not_called_equal():
    with pytest.raises(InputError, match="no position is scored"):
        cm.verify(program("X := Q_a", "score label where A < 0"), regex="[abc]*b")


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        (["bin_majority"], [], "names no regular language"),
        (["d2", "d4"], ["--regex", "a*"], "not both"),
        (["d2", "tomita4"], [], "alphabets differ"),
        (["bin_majority"], ["--regex", "[01]*"], "a language says nothing of those"),
        (["unique_copy", "unique_copy_two_back"], [], "limit"),
        (["d2"], ["(ab)*"], "give an expression after --regex"),
    ],
)
def test_what_cannot_be_compared_is_named(names, flags, cause, cli, examples):
    status, _, error = cli("verify", *(examples / f"{x}.crasp" for x in names), *flags)
    assert status and cause in " ".join(error.split())


def test_the_command_prints_json(cli, examples):
    status, out, _ = cli("verify", examples / "d2.crasp", examples / "d4.crasp", "--json")
    found = json.loads(out)
    assert (status, found["outcome"], found["counterexample"]) == (0, "differ", ["a", "a"])
