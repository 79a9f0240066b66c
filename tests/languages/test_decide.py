import json
import re
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest

import circuitmatch as cm
from analyses.language_checks import mistakes
from circuitmatch.crasp.fragment import fragment
from circuitmatch.errors import InputError
from tests.conftest import slow
from tests.languages.expressions import random_expression

D4 = "(a(a(a(ab)*b)*b)*b)*"
# Huang et al., arXiv 2410.02140: whether a program exists with positions, and without.
PAPER = {
    **dict.fromkeys(("tomita1", "tomita2", "tomita7", "d2", "d3", "d4", "d12"), (True, True)),
    **dict.fromkeys(("abcde", "ab_d_bc"), (True, True)),
    **dict.fromkeys(("tomita4", "aastar", "aaaastar", "ababstar"), (True, False)),
    **dict.fromkeys(("tomita3", "tomita5", "tomita6", "012_0_2"), (False, False)),
}


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_languages_get_its_answers_and_their_programs_are_proved(name):
    task = cm.tasks.get(name)
    text = task.language.text
    found = cm.decide(json.loads(text) if text[0] == "{" else text[1:-1], task.alphabet)
    assert (bool(found.program), found.to_json()["nope"]) == PAPER[name]
    if found.program:
        assert found.fragment == fragment(found.program).name == fragment(task.program).name
        assert cm.verify(task.program).outcome == "equal" and not mistakes(found)


@pytest.mark.parametrize("predict", ["accept", *slow("state", "next")])
def test_the_published_labels_are_matched(shared, predict):
    table = pd.read_csv(shared / "data/regular_languages.csv")
    found = [cm.decide(x, predict=predict) for x in table.regex]
    assert [x.counting for x in found] == list(table.in_crasp)
    written = [x for x in found if x.program]
    assert len(written) >= 123 and not any(map(mistakes, written))


@pytest.mark.parametrize("seed", [*range(45), *slow(*range(45, 300))])
def test_a_random_expression_gets_a_right_program_or_true_pairs(seed):
    regex, alphabet = random_expression(seed)
    found = cm.decide(regex, alphabet, ["accept", "state", "next"][seed % 3])
    assert bool(found.program) == bool(found.fragment)
    if found.program:
        assert not mistakes(found, seed) and fragment(found.program).name == found.fragment
        assert cm.verify(found.program).outcome == "equal"
    if found.fragment != "plain":
        accepts = found.language.automaton.accepts
        assert all(accepts(x) and not accepts(y) for x, y in found.pairs(80, 5, seed))


def test_the_check_of_a_program_can_fail():
    for predict in ("accept", "state", "next"):
        found = cm.decide(D4, predict=predict)
        wrong = cm.parse_program(found.program.source.replace("> 4", "> 5"))
        assert mistakes(replace(found, program=wrong))


@pytest.mark.parametrize(
    ("regex", "counting", "name", "period", "window"),
    [
        (D4, True, "plain", 1, 0),
        ("(ab|bbaa)*", True, "plain", 1, 0),
        ("(a|b)*b", False, "plain", 1, 0),
        ("(abab)*", False, "periodic", 4, 0),
        ("(a{7})*", False, "periodic", 7, 0),
        ("(ab|aabb)*", False, "local", 1, 1),
        ("[abc]*ab[abc]*", False, "local", 1, 1),
        ("[ab]*a[ab]{5}", False, "local", 1, 5),
        ("([ab][ab])*ab", False, "periodic, local", 2, 1),
        ("a*(ba*ba*)*", False, None, None, None),
    ],
)
def test_the_least_fragment_is_found(regex, counting, name, period, window):
    found = cm.decide(regex).to_json()
    keys = "counting", "fragment", "period", "window"
    assert [found[x] for x in keys] == [counting, name, period, window]


@pytest.mark.parametrize(
    ("regex", "alphabet"),
    [
        ("(?!.*abcdef).*", "a..p"),
        ("(?!.*abcabc).*", "a..d"),
        ("(?!.*(abcd|efgh|ijkl|mnop)).*", "a..p"),
        (".*abcdef", "a..p"),
        ("(?!.*0{12}).*", "0 1"),
        ("(?=.*abcd)(?!.*efgh).*", "a..p"),
        (".*abcab.*bcd.*", "a..h"),
    ],
)
def test_long_words_over_large_alphabets_are_local(regex, alphabet):
    found = cm.decide(regex, alphabet)
    assert found.fragment == "local" and not mistakes(found)


def test_a_search_that_a_limit_ended_says_so():
    assert "too large to try" in str(cm.decide("[ab]*(c[ab]*c[ab]*)*a[ab]{5}"))
    assert "too large to try" not in str(cm.decide("[012]*02*"))


def test_brackets_get_the_program_that_a_person_writes():
    program = cm.decide(D4).program
    steps = [line.split("//")[0].split() for line in program.source.splitlines() if ":=" in line]
    assert [" ".join(x) for x in steps] == [
        "COUNT_a := #[j <= i] Q[a]",
        "COUNT_b := #[j <= i] Q[b]",
        "DEPTH := COUNT_a - COUNT_b",
        "WRONG := DEPTH > 4 or DEPTH < 0",
        "ERRORS := #[j <= i] WRONG",
        "ACCEPT := DEPTH == 0 and ERRORS == 0",
    ]
    assert fragment(program).layers == 2


def test_none_exists_is_said_only_of_plain_programs():
    text = str(cm.decide("a*(ba*ba*)*"))
    assert "none found, with a window of up to" in text and "no program was found" in text
    assert re.findall(r"no (\w+ )?program exists", text) == ["plain "]
    assert cm.decide("a*(ba*ba*)*").to_json()["ape"] is None


@pytest.mark.parametrize("regex", ["a*(ba*ba*)*", "[012]*02*", "(ab|aabb)*"])
@pytest.mark.parametrize("length", [40, 1_001])
def test_pairs_have_any_length_and_share_most_of_their_letters(regex, length):
    found = cm.decide(regex)
    pairs = found.pairs(length, 20, seed=1)
    assert pairs == found.pairs(length, 20, seed=1) != found.pairs(length, 20, seed=2)
    for member, other in pairs:
        assert re.fullmatch(regex, "".join(member)) and not re.fullmatch(regex, "".join(other))
        assert length - 4 <= len(member) == len(other) <= length
        assert sum(x != y for x, y in zip(member, other, strict=True)) <= 4


def test_a_plain_language_has_no_pairs():
    with pytest.raises(InputError, match="has a plain program"):
        cm.decide(D4).pairs(50)


def test_the_command_writes_the_program_and_the_pairs(cli, tmp_path):
    out, pairs = tmp_path / "p.crasp", tmp_path / "pairs.txt"
    status, text, _ = cli("decide", "(aa)*", "--out", out, "--pairs", pairs, "--length", 90)
    assert status == 0 and "Fragment: periodic, with the position modulo 2" in text
    assert cli("verify", out)[1].startswith("equal") and "Layers: 1" in cli("check", out)[1]
    batch = cm.read_inputs(pairs, cm.load_program(out).vocab)
    assert list(cm.load_program(out).run(batch)["ACCEPT"][batch.is_last]) == [True, False]
    kept = out.read_text()
    assert "is the name of a task" in cli("decide", "parity")[2]
    assert json.loads(cli("decide", "(aa)*", "--json")[1])["program"] == kept
    status, _, error = cli("decide", "a*(ba*ba*)*", "--out", out)
    assert status == 0 and "was not written" in error and out.read_text() == kept


@pytest.mark.parametrize("letters", ['( ) "', "\\ / '", "é 中 =", "when not 0", "- . #"])
def test_any_letters_survive_in_a_program(letters):
    first, second, third = (re.escape(x) for x in letters.split())
    for predict in ("accept", "state", "next"):
        found = cm.decide(f"({first} {third}* {second})* {third}", letters.split(), predict)
        assert not mistakes(found) and cm.verify(found.program).outcome == "equal"
        assert cm.parse_program(str(found.program)).language == found.program.language


def test_neither_command_imports_torch(examples):
    commands = [["decide", "(aa)*"], ["verify", str(examples / "d4.crasp")]]
    code = (
        "import sys; from circuitmatch.cli import app;"
        f"[app(x, standalone_mode=False) for x in {commands!r}];"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
