import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circuitmatch as cm
from circuitmatch.crasp.fragment import fragment
from circuitmatch.errors import ProgramError

PAPER = """
# Unique copy, as the paper prints it.
CP_a(i) := # [j ≤ i, j = i − 1] Q_a(j) for a ∈ Σ
PRED_a(i) := CP_a(i) ≥ 1 for all a ∈ Σ
CBIGRAM_{ab}(i) := # [j ≤ i] Q_b(j) ∧ PRED_a(j) for a, b ∈ Σ
EXISTS_{a,b}(i) := CBIGRAM_{ab}(i) ≥ 1 for a, b ∈ Σ
NEXT_a(i) := ⋁_{σ∈Σ} [Q_σ(i) ∧ EXISTS_{σa}(i)] for a ∈ Σ
"""
OURS = """
CP[a] := #[j = i - 1] Q[a] for a in Sigma
PRED[a] := CP[a] >= 1 for a in Sigma
CBIGRAM[a, b] := #[j <= i] (Q[b] and PRED[a]) for a, b in Sigma
EXISTS[a, b] := CBIGRAM[a, b] >= 1 for a, b in Sigma
NEXT[a] := any σ in Sigma: Q[σ] and EXISTS[σ, a] for a in Sigma
"""
CR = """#import pred
#import pred4
#import pos_even
// a comment
Q_a = "a"
sum = # Q_a + #[pred4] !"b" && pos_even
C = sum if #[pred] "(" >= 1 else max(sum, 2)
OUT = !Q_a && C <= 3 || pos_even
"""


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (PAPER, OURS),
        ("φ(i) := i ≡ 0 (mod 2)", "φ := i % 2 == 0"),
        ("X := (i ≢ 1 mod 3) ∨ ¬⊤ ∧ ⊥", "X := i % 3 != 1 or not true and false"),
        ("X := !Q_a && Q[!] || Q[“&&”]", 'X := not Q_a and Q["!"] or Q["&&"]'),
        ("C₁ := #[j≤i] Q_{<sep>}\nX := C_{1} ≠ 2", "C_1 := #[j <= i] Q[<sep>]\nX := C_1 != 2"),
        ("F[x] := Q[x]\nX := F_b", "F[x] := Q[x]\nX := F[b]"),
    ],
)
def test_the_papers_notation(written, meant):
    assert cm.parse_program(written) == cm.parse_program(meant)


def test_a_subscript_that_nothing_binds_is_part_of_the_name():
    program = cm.parse_program("C_{¬a}(i) := # [j ≤ i] ¬Q_a(j)\nA(i) := C_{¬a}(i) = 0")
    assert program.run("a b")["C_{¬a}"].tolist() == [0, 1]
    assert cm.parse_program(str(program)) == program


def test_errors_point_into_the_line_as_written():
    with pytest.raises(ProgramError, match="no step Y") as caught:
        cm.parse_program("X := ¬⊤ ∧ Y")
    assert caught.value.column == 11


def test_cr_files(tmp_path, cli):
    program = cm.parse_program(CR)
    run = program.run("a ( a b a")
    assert run["sum_"].tolist() == [1, 1, 2, 2, 4]
    assert run["C"].tolist() == [2, 2, 2, 2, 4]
    assert run["OUT"].tolist() == [True, True, True, True, True]
    (tmp_path / "p.cr").write_text('M = # "a" > # "b"')
    (tmp_path / "in.txt").write_text("// accepted\na a b\n\nb a // not\n")
    _, out, _ = cli("run", tmp_path / "p.cr", "--inputs", tmp_path / "in.txt")
    assert [line.split(":")[0] for line in out.splitlines()] == ["accept", "reject"]
    with pytest.raises(ProgramError, match="#import pred"):
        cm.parse_program('X = #[pred] "a"')


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("".join(f"S{n} := true\n" for n in range(3_000)), "at most 2,000 lines"),
        ("X := " + "(" * 6_000 + "true" + ")" * 6_000, "at most 10,000 characters"),
        ("X := " + "not " * 500 + "true", "nests over 100"),
        ("X := min(" + "1, " * 500 + "1)", "under 100"),
        ("vocab 0..999\nX[a, b, c, d] := true", "members"),
        ("vocab 0..99999999\nX := true", "at most 1,000,000 tokens"),
    ],
    ids=lambda x: x[:12],
)
def test_limits(source, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.parse_program(source)


def test_a_dense_family_is_refused_before_it_is_built():
    run = cm.parse_program("vocab 0..999\nX[a, b, c] := not Q[a] and b < c").run("1 2 3")
    with pytest.raises(cm.CircuitMatchError, match="a family has over"):
        run.members("X", run.batch.starts)


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(seed=st.integers(0, 2**32), junk=st.text(max_size=6))
def test_the_parser_only_raises_its_own_error(seed, junk):
    rng = random.Random(seed)
    ties = "vocab a b 0..3 <bos>\npredict a when NEXT[a] for a in Sigma\nscore token where Q[b]"
    text = rng.choice([PAPER, OURS + ties, CR])
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text)), rng.randrange(len(text))
        new = rng.choice([junk, "", text[other : other + rng.randint(1, 9)]])
        text = text[:at] + new + text[at + rng.randrange(4) :]
    with contextlib.suppress(cm.CircuitMatchError):
        program = cm.parse_program(text)
        assert cm.parse_program(str(program)).steps == program.steps


@pytest.mark.parametrize(
    ("source", "name", "depth"),
    [
        ("X := #[j < i] Q_a > #[j = i] Q_b", "plain", 1),
        ("X := #[j <= i - 2] Q_a > 0", "local", 1),
        ("X := #[j <= i] (#[j <= i, j >= i - 3] Q_a > 1 and j % 2 == 0) > 0", "periodic, local", 2),
        ("UNUSED := i % 2 == 0\nX := Q_a", "plain", 0),
    ],
)
def test_fragments(source, name, depth):
    found = fragment(cm.parse_program(source))
    assert (found.name, found.depth, found.needs_positions) == (name, depth, name != "plain")
