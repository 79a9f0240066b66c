"""Each thing that changes with length can be varied while the others stay."""

import math

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.rewrite import separate_counts
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment import gaps
from circuitmatch.experiment.pumping import Pump
from circuitmatch.mending.lessons import pump_of
from circuitmatch.models.adjusting import Nearer, Sharper, SlidingWindow, adjusted
from tests.models import modern
from tests.models.modern import KINDS, Modern
from tests.models.styles import made
from tests.models.tiny import VOCAB, strings, tiny

IDS = torch.randint(6, (2, 20), generator=torch.Generator().manual_seed(0))
DISTANCE = torch.arange(20)[:, None] - torch.arange(20)


def sample_of(text, batch=None, words=()):
    program = separate_counts(cm.parse_program(text) if isinstance(text, str) else text)
    batch = batch or cm.Batch.from_tokens(program.vocab, words)
    program = program.with_vocab(batch.vocab)
    return Sample(program, Readout.of(program), batch)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.view(theirs.shape), theirs.detach(), atol=2e-4, rtol=1e-4)


def with_a_gap(batch, place, size):
    return gaps.with_gaps(batch, batch.place == place, np.full(len(batch), size))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_gap_is_a_jump_in_the_position_ids(kind):
    hf, batch = tiny(kind), with_a_gap(strings(0, (9, 9)), 4, 11)
    assert batch.take(np.array([1])).position_ids.tolist() == [0, 1, 2, 3, 15, 16, 17, 18, 19]
    ids, positions = (torch.from_numpy(x).view(2, 9) for x in (batch.symbols, batch.position_ids))
    wanted = hf(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    assert_close(cm.load_model(hf, "cpu").run(batch).logits, wanted)


def test_a_gap_reaches_a_bias_by_distance():
    ids = torch.arange(20) + 7 * (torch.arange(20) >= 5)
    gapped = made(Modern, scores=lambda x: x - modern.slopes() * (ids[:, None] - ids).abs())
    plain = made(Modern, scores=lambda x: x - modern.slopes() * by_distance(x))
    batch = with_a_gap(cm.Batch.from_symbols(VOCAB, IDS.numpy()), 5, 7)
    assert_close(cm.load_model(plain, "cpu").run(batch).logits, gapped(IDS))


def by_distance(scores):
    places = torch.arange(scores.shape[-1])
    return (places[:, None] - places).abs()


def test_shorter_distances_are_those_of_a_module_that_is_written_so():
    near = torch.minimum(DISTANCE, 4 + 0.25 * (DISTANCE - 4))
    changed = made(Modern, scores=lambda x: x - modern.slopes() * near)
    plain = cm.load_model(made(Modern, scores=lambda x: x - modern.slopes() * by_distance(x)))
    before = plain.transformer(IDS)
    assert_close(adjusted(plain.transformer, Nearer(4, 0.25))(IDS), changed(IDS))
    assert plain.transformer(IDS).equal(before)


def test_rotations_are_rescaled_as_hugging_face_does_and_near_keys_stay():
    own = cm.load_model(tiny("llama"), "cpu").transformer
    scaled = tiny(
        "llama", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    )
    assert_close(adjusted(own, Nearer(0, 0.25))(IDS), scaled(IDS).logits)
    capped, plain = adjusted(own, Nearer(6, 0))(IDS), own(IDS)
    assert_close(capped[:, :7], plain[:, :7])
    assert not torch.allclose(capped[:, 8], plain[:, 8], atol=1e-3)
    assert_close(adjusted(own, Nearer(6, 1))(IDS), plain)


def test_a_scale_and_a_window_are_the_changes_of_code_that_they_say():
    own = cm.load_model(made(Modern), "cpu").transformer
    factor = (torch.arange(1, 21).log() / math.log(8)).clamp(min=1)[:, None]
    assert_close(adjusted(own, Sharper(8))(IDS), made(Modern, scores=lambda x: x * factor)(IDS))
    assert_close(adjusted(own, SlidingWindow(4))(IDS), made(Modern, **KINDS["a window"])(IDS))


def test_no_gap_parts_a_window_from_what_it_counts_and_each_keeps_the_period():
    step = "M := #[j <= i - 1, j >= i - 2] Q_a >= 1 and i % 3 == 0"
    sample = sample_of(
        f"vocab a b <bos>\n{step}\nscore label where true", words=["<bos> b a b b b b"]
    )
    assert np.flatnonzero(gaps.seams(sample)).tolist() == [1, 2, 4, 5, 6]
    assert gaps.room(sample, 18).tolist() == [9]


def test_pumping_keeps_real_neighbours_and_a_bounded_depth():
    task, rng = cm.tasks.get("d2"), np.random.default_rng(0)
    sample = sample_of(task.program, task.sample(100, (10, 20)))
    grown = {
        name: sample.of(x.grown(np.full(100, 80), rng).batch)
        for name, x in (("free", Pump.of(sample)), ("bounded", pump_of(sample)))
    }
    for own in grown.values():
        assert own.batch.lengths.max() <= 80 and np.median(own.batch.lengths) > 70
        assert own.batch.has_bos.all()
    assert {*grown["bounded"].trace["DEPTH"]} == {0, 1, 2} < {*grown["free"].trace["DEPTH"]}
