import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from analyses.planted_cases import paper_program, sample
from analyses.programs import OUTPUT, random_program, strings
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.sources import Sampler
from circuitmatch.sites import Site
from circuitmatch.training import GUIDED, loop, train
from circuitmatch.training.data import GivenStrings, training_data
from circuitmatch.training.guided.layout import Layout
from circuitmatch.training.guided.network import GuidedNetwork
from circuitmatch.training.guided.run import GuidedRun
from tests.models.tiny import plain_logits

BRIEF = replace(GUIDED, max_length=8, steps=6, warmup=2, eval_size=20)


def program(steps):
    return cm.parse_program(f"vocab a b c <bos>\n{steps}\n{OUTPUT.format('B')}")


# It has a window, a period, a count that is compared with a constant and one that is not.
MIXED = program(
    "P := #[j = i - 1] Q_a >= 1\nC := #[j <= i] (P and j % 2 == 0)\nD := #[j <= i] Q_b\n"
    "E := #[j <= i] Q_c\nB := C > D or E >= 2"
)
INPUTS = strings(MIXED.vocab, 90, 0, 8)


def started(towards, **recipe):
    data = training_data(towards, BRIEF, GivenStrings(INPUTS, None, False), None)
    return GuidedRun(data, replace(BRIEF, **recipe), towards, torch.device("cpu"))


@pytest.mark.slow
def test_a_count_holds_at_ten_times_the_length_and_is_found_at_its_sites(cli, examples, tmp_path):
    path, out, truth = examples / "d4.crasp", tmp_path / "m.pt", tmp_path / "truth.json"
    flags = "--max-length", 14, "--bins", 10, "--steps", 300
    status, said, _ = cli("train", "d4", "--towards", path, "--out", out, "--truth", truth, *flags)
    assert status == 0 and "does not hold" not in said and "unlabelled filler" in said
    model, d4 = cm.load_model(out, "cpu"), cm.load_program(path)
    batch = cm.tasks.get("d4").sample(100, (127, 140), seed=9)
    assert np.mean(model.predict(d4, batch) == d4.predict(batch)) > 0.999
    result = cm.analyze(model, d4, settings=cm.Settings(pairs=128, sequences=400, brief=True))
    assert result.verdict == "implements"
    # DEPTH can be read from the MLP too, which hands on only the answer.
    assert {x.name: x.sites for x in result.report.steps} == json.loads(truth.read_text())


def test_a_window_holds_at_ten_times_the_length():
    tomita4 = cm.tasks.get("tomita4")
    recipe = replace(GUIDED, max_length=10, bins=10, steps=300, eval_size=100)
    record = train(tomita4, recipe, "cpu", towards=tomita4.program).training
    assert record["accuracy"]["91-100"] >= 0.99 and record["towards"]["holds"]


def test_a_vocabulary_without_bos_gets_one(cli, tmp_path):
    path, inputs, out = tmp_path / "p.crasp", tmp_path / "inputs.txt", tmp_path / "m.pt"
    inputs.write_text("\n".join(" ".join(INPUTS.tokens(n)[1:]) for n in range(len(INPUTS))))
    train = "train", path, "--towards", path, "--inputs", inputs, "--steps", 2, "--out", out
    path.write_text("vocab a b c\nB := all x: #[j <= i] Q[x] >= 1")
    assert "add it to the vocab line" in cli(*train)[2]
    path.write_text("vocab a b c\nB := all x in Sigma: #[j <= i] Q[x] >= 1")
    assert "added with the id 3" in cli(*train)[2]
    flags = "--inputs", inputs, "--brief", "--pairs", 16, "--out", tmp_path / "out"
    status, said, _ = cli("analyze", out, path, *flags)
    assert status == 0 and "so it was added" in said


def test_a_model_that_has_not_learnt_says_so():
    record = train(MIXED, BRIEF, "cpu", towards=MIXED, inputs=INPUTS).training["towards"]
    assert not record["holds"] and min(record["interchange"].values()) < 0.6


def test_the_checkpoint_is_an_ordinary_gpt2(tmp_path):
    run = started(MIXED, heads=4, d_model=64)
    for step in (1, 2, 3):
        run.step(step)
    batch = INPUTS.take(np.arange(4)).with_offsets(np.array([0, 2, 6, 14]))
    with torch.no_grad():
        logits = run.guide.network.run(batch, {}).logits
        torch.testing.assert_close(plain_logits(run.finished(), batch), logits, atol=1e-2, rtol=0)
    run.checkpoint(3).save(tmp_path / "m.pt")
    model = cm.load_model(tmp_path / "m.pt", "cpu")
    loaded = model.run(batch, np.ones(len(logits), bool)).logits
    # The large constant in the stream costs a digit of single precision.
    torch.testing.assert_close(loaded, logits, atol=1e-2, rtol=0)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    recipe, state, steps = replace(BRIEF, steps=8), tmp_path / "state", []

    def dying(stage, step, total):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt

    def run(*progress, **more):
        return train(MIXED, recipe, "cpu", *progress, inputs=INPUTS, **{"towards": MIXED} | more)

    with pytest.raises(KeyboardInterrupt):
        run(dying, state=state)
    with pytest.raises(cm.CircuitMatchError, match="unfinished run with towards"):
        run(state=state, towards=None)
    resumed, whole = run(dying, state=state), run()
    assert steps[4] == 4
    assert all(torch.equal(x, resumed.weights[key]) for key, x in whole.weights.items())


def test_a_step_is_one_pass_over_inputs_of_the_training_lengths(monkeypatch):
    run, seen, real = started(MIXED), [], GuidedNetwork.run
    monkeypatch.setattr(GuidedNetwork, "run", lambda x, y, z: seen.append(y) or real(x, y, z))
    run.step(1)
    assert len(seen) == 1 and seen[0].lengths.max() <= 9 < run.model.config.n_positions


def test_spare_heads_are_resampled_apart_and_steps_are_left_alone():
    one = program("C := #[j <= i] Q_a\nB := C >= 2")
    guide, rng = started(one, heads=3, d_model=48).guide, np.random.default_rng(0)
    sampler = Sampler(Sample(one, guide.layout.readout, INPUTS), 20, rng)
    rows = guide._interventions.swaps(sampler, [sampler.data()], rng, 1.0)[Site("head", 0)].rows
    own, beside, spare, other = rows[len(INPUTS.symbols) :, [0, 1, 16, 32]].T
    assert torch.equal(own, torch.arange(len(INPUTS.symbols), len(rows)))
    for x, y in ((own, beside), (beside, spare), (spare, other)):
        assert (x == y).float().mean() < 0.02


def test_the_head_that_looks_up_a_table_learns_its_values():
    copy = paper_program("unique_copy")
    data = training_data(
        copy, GUIDED, GivenStrings(sample("unique_copy", copy, 50, 0), None, False), None
    )
    run = GuidedRun(data, GUIDED, copy, torch.device("cpu"))
    run.step(1)
    assert run.layout.truth["PRED"] == ["L0H0"] and run.layout.truth["NEXT"] == ["L1H0"]
    assert run.model.transformer.h[1].attn.c_attn.weight.grad.chunk(3, 1)[2][:, :6].any()


@pytest.mark.parametrize(
    ("steps", "truth"),
    [
        ("C := #[j <= i] Q_a\nD := #[j <= i] Q_b\nB := C > D", "L0H0 L0H0 L0MLP"),
        ("C := #[j <= i] Q_a\nD := #[j = i - 2] Q_b\nB := C > D", "L0H0 L0H1 L0MLP"),
        ("C := #[j <= i] Q_a\nD := C + C\nB := D > 3", "L0H0 L0H0 L0MLP"),
        ("C := #[j < i] Q_a\nB := C > 3", "L0H0 L0MLP"),
        ("P := #[j = i - 1] Q_a >= 1\nC := #[j <= i] P\nB := C > 3", "L0H0 L1H0 L1MLP"),
        (
            "C := #[j <= i] Q_a\nP := #[j = i - 1] Q_b >= 1\nD := #[j <= i] P\nB := C > D",
            "L1H0 L0H0 L1H0 L1MLP",
        ),
        ("T := Q_a or Q_b\nU := #[j <= i] Q_c\nB := T and i % 2 == 0", "embed  L0MLP"),
    ],
)
def test_each_step_goes_to_the_first_site_after_its_inputs(steps, truth):
    found = Layout(program(steps), 30).truth
    assert " ".join("+".join(x) for x in found.values()) == truth


@pytest.mark.parametrize("seed", range(8))
def test_lifting_keeps_the_answers(seed):
    written = random_program(seed)
    batch = strings(written.vocab, 40, seed)
    assert np.array_equal(Layout(written, 30).program.predict(batch), written.predict(batch))


@pytest.mark.parametrize("test", ["== 0", ">= 3", "!= 2", "> 8"])
def test_lifting_keeps_a_test_of_the_earlier_positions(test):
    written = program(f"C := #[j < i] Q_a\nB := C {test}")
    batch = strings(written.vocab, 40, 0)
    assert np.array_equal(Layout(written, 30).program.predict(batch), written.predict(batch))


@pytest.mark.parametrize(
    ("wrong", "test", "heads"),
    [
        ("Q_b and D != 0", "== 0", 2),
        ("not (Q_a or D == 1) or D > 3", ">= 1", 3),
        ("not Q_b and D != 1 and D != 3", "< 1", 3),
        ("Q_b and D != 0", "> 1", 1),
        ("Q_b and D == 0", "> 0", 1),
        ("Q_b or D != 0", "> 0", 1),
    ],
)
def test_a_test_that_no_mlp_learns_gets_a_head_for_each_clause(wrong, test, heads):
    depth = "D := (#[j <= i] Q_a) - (#[j <= i] Q_b)"
    written = program(f"{depth}\nW := {wrong}\nE := #[j <= i] W\nB := E {test}")
    layout, batch = Layout(written, 30), strings(written.vocab, 200, 0, 8)
    assert layout.truth["W"] == ["L0MLP"] and len(layout.truth["E"]) == heads
    assert np.array_equal(layout.program.predict(batch), written.predict(batch))


def test_a_late_counter_weighs_all_tokens_alike_whatever_it_has_learnt():
    run = started(MIXED)
    for step in (1, 2, 3):
        run.step(step)
    (head,) = run.layout.late_counters
    found = run.guide.network.run(INPUTS.take(INPUTS.lengths.argmax()[None]), {})
    last = found.log_attention[head.site.layer][0, head.site.head, -1].detach()
    assert last[1:].std() < 1e-5 < abs(last[0] - last[1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("{p} --truth {t}/t.json", "trained --towards a program"),
        ("{p} --towards {p} --layers 1", "need layers of at least 2, not 1"),
        ("{p} --towards {p} --d-model 4", "need d_model of at least"),
        ("{p} --towards {p} --positions nope", "needs --positions ape"),
        ("{p} --towards {p} --dropout 0.1", "no dropout"),
        ("{p} --towards {p} --truth {p}", "input"),
        ("d2 --towards {e}/d4.crasp", "contradicts the labels"),
        ("d2 --inputs {p}", "draws its own inputs"),
        ("{t}/mute.crasp --towards {t}/mute.crasp", "has no answer at any position"),
        ("{t}/none.crasp", "cannot read the program"),
        ("{p} --bins 0", "bins must be above 0"),
    ],
)
def test_what_cannot_be_trained_is_named(flags, cause, cli, examples, tmp_path):
    path = tmp_path / "p.crasp"
    path.write_text(
        "vocab a b <bos>\nP := #[j = i - 1] Q_a >= 1\nC := #[j <= i] P\nB := C > 2", "utf-8"
    )
    (tmp_path / "mute.crasp").write_text("vocab a b <bos>\nB := Q_a\npredict a when false", "utf-8")
    words = flags.format(p=path, t=tmp_path, e=examples).split()
    status, _, error = cli("train", *words, "--max-length", 8, "--out", tmp_path / "m.pt")
    assert status == 2 and cause in error
    assert {x.suffix for x in tmp_path.iterdir()} == {".crasp"}
