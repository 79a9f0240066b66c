import pytest

import circuitmatch as cm
from circuitmatch.errors import ProgramError

BEFORE = "P := Q_a\nC := #[j <= i] Q_a\nF[x] := Q[x]\n"


def last(line):
    return cm.parse_program(BEFORE + line).steps[-1]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("#[j <= i] Q_b and P >= 1", "(#[j <= i] (Q_b and P)) >= 1"),
        ("#[j <= i] Q_a - #[j <= i] Q_b", "(#[j <= i] Q_a) - (#[j <= i] Q_b)"),
        ("#[j <= i] Q_b and j % 2 != 1 >= 1", "(#[j <= i] (Q_b and (j % 2 != 1))) >= 1"),
        ("P or P and not P", "P or (P and (not P))"),
        ("not C >= 1", "not (C >= 1)"),
        ("C + 2 * C - 1", "(C + (2 * C)) - 1"),
        ("P or P ? C : C + 1", "(P or P) ? C : (C + 1)"),
        ("any s: F[s] and P or P", "any s: ((F[s] and P) or P)"),
        ("C(i) = 1", "C == 1"),
        ("#[j <= i, j = i - 1] P(j)", "#[j = i - 1] P"),
        ("#[j < i] P", "#[j <= i - 1] P"),
        ("#[i - j <= 3, i >= j] P", "#[j <= i, j >= i - 3] P"),
        ('Q["a"] // a comment', "Q_a"),
    ],
)
def test_reads_as(written, meant):
    assert last(f"X := {written}") == last(f"X := {meant}")


@pytest.mark.parametrize(
    ("line", "column", "cause"),
    [
        ("X := C % 2 == 0", 8, "no remainder of a count"),
        ("X := C * C", 8, "no product of two counts"),
        ("X := #[j >= i] P", 7, "looks ahead"),
        ("X := #[j = i + 1] P", 7, "looks ahead"),
        ("X := #[j <= i] P(i)", 17, "read at j alone"),
        ("X := i + 1", 6, "the position i is not a value"),
        ("X := C and P", 6, "C is a count, but a Boolean is needed"),
        ("X := P + 1", 6, "P is a Boolean, but a count is needed"),
        ("X := c", 6, "did you mean C"),
        ("X := X", 6, "no step X above"),
        ("X := F", 6, "takes 1 index, not 0"),
        ("X := (P", 8, "not closed"),
        ("X := P and", 11, "expected a value"),
        ("X := i % 2 == 2", 15, "never leaves 2"),
        ("P := true", 1, "defined twice"),
        ("score best", 7, "token, set or label"),
    ],
)
def test_errors_give_line_column_and_cause(line, column, cause):
    with pytest.raises(ProgramError, match=cause) as caught:
        last(line)
    assert (caught.value.line, caught.value.column) == (4, column)


def test_a_token_outside_the_vocabulary_is_an_error():
    with pytest.raises(ProgramError, match="line 2, column 8: c is not in the vocabulary"):
        cm.parse_program("vocab a b\nX := Q[c]")


def test_a_name_that_nothing_binds_is_a_token():
    run = cm.parse_program("X[a] := Q[a]\nY := X[a]").run("a b")
    assert run["Y"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("k0..k15", [f"k{n}" for n in range(16)]),
        ("x_08..x_10 <t1>..<t2>", ["x_08", "x_09", "x_10", "<t1>", "<t2>"]),
        *((x, x.split()) for x in ("[CLS] a [SEP]", "[ ] ( )", "(a a) (b b)", "(1 )1", "' 's ...")),
    ],
)
def test_numbered_names_are_a_range_and_brackets_may_be_tokens(line, tokens):
    assert list(cm.Vocab.parse(line).tokens) == tokens


def test_a_token_in_single_quotes_is_not_taken_for_another():
    with pytest.raises(ProgramError, match="bare or in double quotes"):
        cm.parse_program("X := Q['a']")


def test_vocabulary_ranges_and_ids():
    vocab = cm.Vocab.parse('0..4 a..e <bos> "(" word=1234 next')
    assert vocab.tokens[4:6] == ("4", "a")
    assert vocab.ids[-3:] == (11, 1234, 1235)
    assert vocab.sigma.sum() == len(vocab) - 1
    assert cm.Vocab.parse(str(vocab)) == vocab


def test_the_examples_survive_printing(examples):
    programs = [cm.load_program(path) for path in examples.glob("*.crasp")]
    assert programs
    assert [cm.parse_program(str(x)) for x in programs] == programs


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ("a…z", "not a range"),
        ("a-z", "not a range"),
        ("0 .. 9", "no spaces"),
        ("= 0 1", "takes no ="),
        ("0 1  # bits", "only after //"),
        ("0, 1", "not commas"),
        ("0; 1", "not semicolons"),
        ("'a' 'b'", "bare or in double quotes"),
        ("‘a’=3", "bare or in double quotes"),
        *((x, "no brackets") for x in ("[0 1]", "{a b c} <bos>", '["a" "b"]', "[0..9]", "(0,1)")),
        *((x, "not a range") for x in ("k0..v9", "k0-k15", '"a".."z"')),
    ],
)
def test_a_slip_in_a_vocab_line_adds_no_token(tokens, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.parse_program(f"vocab {tokens}\nA := true")


def test_signs_are_still_tokens():
    assert len(cm.Vocab.parse('0 1 # a b - = , "a-z" <bos> <end_of_text>')) == 11


def test_an_integer_never_wraps_around():
    text = "C := #[j <= i] Q_a\nD := 1000000000 * C\nE := 1000000000 * D"
    assert cm.parse_program(text).run("a " * 9)["E"][-1] == 9 * 10**18
    with pytest.raises(cm.CircuitMatchError, match=r"E can pass .* 10 tokens"):
        cm.parse_program(text).run("a " * 10)
    with pytest.raises(cm.CircuitMatchError, match=r"line 4.*F can pass"):
        cm.parse_program(text + "\nF := 10 * E")
