import itertools
import json
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.compiler import Disguise
from circuitmatch.models.edits import Edit
from tests.crasp.reference import random_steps

SEEDS = int(os.environ.get("COMPILER_SEEDS", 24))


def inputs(vocab, rng, context):
    """Fair and lopsided strings, and one of each letter alone, the longest filling the context."""
    start = ["<bos>"] if "<bos>" in vocab else []
    letters, room = [x for x in vocab.tokens if x != "<bos>"], context - len(start)
    words = [rng.choices(letters, [rng.random() for _ in letters], k=n) for n in (1, 9, room, room)]
    return cm.Batch.from_tokens(vocab, [start + w for w in words + [[x] * room for x in letters]])


def assert_exact(model, program, batch):
    trace, cells = program.run(batch), np.arange(len(batch.symbols))
    for step in program.steps:
        domains = [np.array(batch.vocab.tokens)[trace.domain(x)] for x in step.indices]
        wanted = np.array([trace.at(step.name, cells, x) for x in itertools.product(*domains)]).T
        assert np.abs(model.read(batch, step.name) - wanted).max() < 0.2, str(program)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_equal_the_interpreter_at_every_position(seed):
    rng = random.Random(seed)
    vocab = cm.Vocab.parse("a b c" if seed % 3 == 0 else "a b c <bos>")
    program = cm.Program(random_steps(rng, "abc"), vocab=vocab)
    assert_exact(cm.compile(program, device="cpu"), program, inputs(vocab, rng, 320))


def test_nested_counts_stay_exact_at_the_full_context():
    program = cm.parse_program("""
        vocab a b <bos>
        LEAD := #[j <= i] Q_a - #[j < i] Q_b
        UP   := #[j <= i] (7 * LEAD > 3)
        NEAR := #[j <= i - 2, j >= i - 21] (UP > 2 * LEAD)
        X    := NEAR >= 5 ? 3 * UP : min(LEAD, 40)
        Y    := #[j <= i] (X != UP or j % 7 == 3) >= 150""")
    assert_exact(cm.compile(program), program, inputs(program.vocab, random.Random(0), 320))


@pytest.mark.parametrize("name", ["majority", "d4", "aastar", "tomita4"])
def test_a_disguise_keeps_the_values(example, name):
    program = example(name)
    disguise = Disguise(1, rotate=True, spread=3, share_heads=True, share_mlps=True, decoys=2)
    model = cm.compile(program, 40, disguise)
    assert_exact(model, program, inputs(program.vocab, random.Random(0), 40))
    assert len(model.decoys) == 2


def test_the_true_site_moves_its_step_and_no_other(example):
    program = example("bin_majority")
    model, task = cm.compile(program), cm.tasks.get("bin_majority")
    base, source = (task.sample(50, (9, 9), seed) for seed in (0, 1))
    read = model.run(source, read=map(cm.Site.parse, model.truth["C_1"])).activations
    cells = torch.arange(len(base.symbols))
    logits = model.run(base, edits={site: Edit(x, cells) for site, x in read.items()}).logits
    wanted = program.run(base, {"C_1": program.run(source)["C_1"]})["M"]
    assert np.array_equal(logits.argmax(1), wanted)
    assert not np.array_equal(wanted, program.run(base)["M"])


def test_the_command_writes_a_labelled_model_that_analyze_accepts(cli, examples, tmp_path, small):
    out, truth = tmp_path / "m.pt", tmp_path / "truth.json"
    assert cli("compile", examples / "tomita4.crasp", "--out", out, "--truth", truth)[0] == 0
    model = cm.load_model(out)
    assert {"PRED_0", "TWO", "Q[0]"} <= set(model.labels)
    result = cm.analyze(model, examples / "tomita4.crasp", settings=small)
    assert result.verdict == "implements"
    assert result.steps.sites.to_dict() == json.loads(truth.read_text())


def test_a_wide_family_is_refused_with_its_size(example):
    with pytest.raises(cm.CircuitMatchError, match=r"width of about [\d,]{6}.*limit is 4,096"):
        cm.compile(example("unique_copy"))
    narrow = replace(example("unique_copy"), vocab=cm.Vocab.parse("0..3 <bos> <sep> <eos>"))
    assert cm.compile(narrow).truth["PRED"] == ["L0H0"]


def test_numbers_past_single_precision_are_refused():
    with pytest.raises(cm.CircuitMatchError, match="too large to be exact"):
        cm.compile(cm.parse_program("X := 100000 * #[j <= i] Q_a >= 99999 * #[j <= i] Q_b"))
