"""Outputs that are not input tokens, through every command that reads a program."""

import numpy as np
import pytest

import circuitmatch as cm

COUNTS = "vocab a b <bos>\nA := #[j <= i] Q_a\nB := #[j <= i] Q_b\n"
SIGN = f"""{COUNTS}classes neg zero pos
predict neg when A < B
predict zero when A == B
predict pos when A > B"""
DEPTH = COUNTS + "classes -12..12\nH := A - B\npredict H"
INPUTS = [
    " ".join(["<bos>", *np.random.default_rng(k).choice(["a", "b"], 4 + k % 9)]) for k in range(500)
]
QUICK = cm.Settings(pairs=96, brief=True)


def test_answers_are_the_classes_places(cli, tmp_path):
    assert cm.parse_program(SIGN).predict("<bos> b a a").tolist() == [1, 0, 1, 2]
    for text in (
        DEPTH,
        DEPTH.replace("predict H", ""),
        DEPTH.replace("predict H", "predict A - B"),
    ):
        program = cm.parse_program(text)
        assert program.predict("<bos> b a a").tolist() == [12, 11, 12, 13]
        assert cm.parse_program(str(program)) == program
        (tmp_path / "p.crasp").write_text(text)
        assert "predicts 0 -1 0 1" in cli("run", tmp_path / "p.crasp", "<bos> b a a")[1]
    assert cm.parse_program(DEPTH).predict("a " * 13)[-1] == -1


def test_a_family_predicts_the_class_of_its_tokens_name():
    text = (
        "vocab a b c\nclasses c b none\nP[s] := #[j = i - 1] Q[s] >= 1\npredict s when P[s] for s"
    )
    assert cm.parse_program(text).predict("b c a a").tolist() == [-1, 1, 0, -1]


@pytest.mark.parametrize("text", [SIGN, DEPTH], ids=["named", "integer"])
def test_compile_analyze_and_discover(text, tmp_path):
    program = cm.parse_program(text)
    cm.compile(program, context=16).save(tmp_path / "m.pt")
    model = cm.load_model(tmp_path / "m.pt")
    assert model.n_logits == len(program.classes)
    assert cm.analyze(model, program, inputs=INPUTS, settings=QUICK).verdict == "implements"
    found = cm.discover(model, inputs=INPUTS, settings=QUICK)
    assert found.program.classes == program.classes and found.verdict == "implements"
    assert (found.program.predict(INPUTS) == program.predict(INPUTS)).all()
    with pytest.raises(cm.CircuitMatchError, match="the program's classes are"):
        model.predict(cm.parse_program(text.replace("classes", "classes more")), INPUTS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SIGN.replace("predict pos", "predict poss"), "not among the classes .* did you mean pos"),
        (SIGN.replace("classes neg zero pos", ""), "needs a classes line"),
        (SIGN + "\npredict A", "no output .* is an integer"),
        (SIGN + "\npredict A > B", "predict TOKEN when EXPR"),
        (SIGN, "names 3 logits, and the model has 6"),
    ],
)
def test_faults_are_named(text, cause):
    from circuitmatch.crasp.readout import Readout

    with pytest.raises(cm.CircuitMatchError, match=cause):
        Readout.of(cm.parse_program(text), 6 if text == SIGN else None)


def test_a_step_may_still_be_named_classes():
    assert cm.parse_program("classes (i) := Q_a").steps[0].name == "classes"
