"""From an expression or an automaton to a language."""

import json
import re
from itertools import product

import pytest
from automata.fa.dfa import DFA
from automata.fa.nfa import NFA

import circuitmatch as cm
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.languages.language import read_language
from tests.languages.expressions import random_expression

EVEN = {"transitions": {"e": {"a": "o"}, "o": {"a": "e"}}, "initial_state": "e"}
EVEN |= {"final_states": ["e"]}
SYNTAX = [
    *(r"^a*b$", r"\Aa+?b*?\Z", "(?:ab){2,3}", "a{,2}b{2,}", "(a|)(|b)", "[^a]*.b", "(?P<x>a)b*"),
    *("(?!.*aa).*", "(?=.*a)(?=.*bc).*", "((?!ab).)*", "(a(?=b)|b|c$)*", r"\w[a-b]\D", "a|^b|c(^)"),
    *("", "()*", "(a*)*b", "a{0}", "(?!)", "(?=(?!a)..).*"),
]


@pytest.mark.parametrize("regex", [*SYNTAX, *(random_expression(x)[0] for x in range(60))])
def test_an_automaton_accepts_what_python_matches(regex):
    automaton = read_language(regex, "a b c").automaton
    for word in (x for n in range(7) for x in product("abc", repeat=n)):
        assert automaton.accepts(word) == bool(re.fullmatch(regex, "".join(word))), word


@pytest.mark.parametrize("alphabet", ["a b c", "abc", "a,b,c", "{a, b, c}", "a..c", list("abc")])
def test_an_alphabet_as_people_write_it(alphabet):
    assert read_language(".*a", alphabet).alphabet == ("a", "b", "c")


def test_tokens_may_be_words_and_spaces_only_set_them_apart():
    automaton = read_language("(open close)* end", "open close end").automaton
    assert automaton.accepts(["open", "close", "end"]) and not automaton.accepts(["open", "end"])
    assert read_language(" (a b | b a)* ").automaton == read_language("(ab|ba)*").automaton


def test_classes_of_tokens_that_are_words():
    automaton = read_language(r"\d[2-9]", "0..12 a").automaton
    assert automaton.accepts(["10", "9"]) and not automaton.accepts(["a", "9"])
    with pytest.raises(InputError, match="single characters"):
        read_language("[2-10]", "0..12 a")


def test_the_alphabet_that_a_language_names():
    assert read_language("(?!.*000)[01]*").alphabet == ("0", "1")
    assert read_language(r"(\{\})*é").alphabet == ("{", "}", "é")
    assert read_language(EVEN | {"alphabet": ["a", "b"]}).alphabet == ("a", "b")


def test_the_states_of_a_minimal_automaton_keep_their_names():
    swapped = {"transitions": {"q1": {"a": "q0"}, "q0": {"a": "q1"}}, "initial_state": "q1"}
    swapped |= {"final_states": ["q1"]}
    steps = "E := i % 2 == 0\npredict q1 when E\npredict q0 when not E"
    program = cm.parse_program(f"vocab a <bos>\nclasses q0 q1\n{steps}")
    assert cm.verify(program, regex=swapped).outcome == "equal"
    assert cm.verify(program, regex="(aa)*").outcome == "differ"
    assert read_language(EVEN, "a b").automaton.names == ["e", "o", "dead"]
    assert read_language(EVEN | {"final_states": ["e", "o"]}).automaton.names == ["q0"]
    numbered = {"transitions": {1: {"a": 0}, 0: {"a": 1}}, "initial_state": 1, "final_states": [1]}
    assert cm.verify(cm.decide(numbered, predict="state").program).outcome == "equal"


def test_an_automaton_in_each_of_its_forms(tmp_path):
    wanted = read_language("(aa)*").automaton
    (path := tmp_path / "even.JSON").write_text(json.dumps(EVEN, indent=2), encoding="utf-8-sig")
    nfa = NFA.from_regex("(aa)*")
    for source in (
        EVEN,
        json.dumps(EVEN),
        path,
        str(path),
        nfa,
        DFA.from_nfa(nfa),
        re.compile("(aa)*"),
    ):
        assert read_language(source).automaton == wanted
        assert cm.verify(cm.decide(source).program, regex="(aa)*").outcome == "equal"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"(a+)b\1", "back-reference"),
        ("(?P<x>a)(?P=x)", "back-reference"),
        ("(a)?(?(1)b|c)", "conditional"),
        ("a(?<=a)b", "look-behind"),
        ("a*+b", "possessive"),
        ("(?i)ab", "differ in case"),
        ("(ab", "not a regular expression"),
        (".*a", "depends on the alphabet"),
        ("(a + b)*", "union or a repeat"),
        ("a|ε", "empty string"),
        ("a^*", "no exponents"),
        ("a^nb^n", "no exponents"),
        *((x, "as a letter") for x in ("{a,b}*", "[a,b]*", "(ab)⁺", "a²", "¬a", "a{n}", "'ab*'")),
        (EVEN | {"initial_state": []}, "no initial state"),
        (EVEN | {"input_symbols": 2}, "list of letters"),
        (EVEN | {"transitions": {"e": {"a": "o"}, "o": {"a": "E"}}}, "names the state E"),
        (EVEN | {"transitions": {"e": {"ε": "e"}}}, "reads nothing"),
        ("", "no letters"),
        ("a" * 5_001, "at most 5,000 characters"),
        ("(a{1000}){1000}", "over 10,000 parts"),
        ("(){4000000000}a", "limit"),
        ("a{300}", "limit is 256"),
        ("[ab]*a[ab]{30}", "limit"),
        ("(" * 2_000 + "a" + ")" * 2_000, "nests too deeply"),
        ("[\u0100-\u0200]", "at most 128 letters"),
        ({"transitions": {}}, "needs the keys"),
        (EVEN | {"final_states": ["E"]}, "names the state E"),
        (EVEN | {"transitions": [["e", "a", "o"]]}, "transitions are written"),
        (7, "not int"),
        ("missing.json", "missing.json"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_what_is_refused_is_named(source, cause):
    with pytest.raises(InputError, match=cause):
        cm.decide(source)


def test_a_letter_outside_the_alphabet_is_named():
    with pytest.raises(InputError, match="letter 'c', which is not in the alphabet"):
        cm.decide("abc", "a b")
    with pytest.raises(ProgramError, match=r"language line.*'c'"):
        cm.verify(cm.parse_program('vocab a b\nlanguage "abc"\nA := Q_a'))
