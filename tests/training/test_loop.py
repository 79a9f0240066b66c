from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.training import Recipe, train

TASK = cm.tasks.get("bin_majority")
BRIEF = Recipe(max_length=8, steps=20, eval_size=200)


def test_it_learns_at_every_offset_and_loads(tmp_path):
    checkpoint = train(TASK, replace(BRIEF, steps=300, lr=1e-2), "cpu")
    checkpoint.save(tmp_path / "m.pt")
    assert checkpoint.training["accuracy"]["1-8"] > 0.95
    model = cm.load_model(tmp_path / "m.pt", "cpu")
    batch = TASK.sample(200, (1, 8), seed=5)
    batch = batch.with_offsets(model.cfg.n_ctx - batch.lengths)
    given = model.run(batch, np.roll(batch.is_last, -1)).logits.argmax(1).numpy()
    assert (given == batch.symbols[batch.is_last]).mean() > 0.95


def test_the_seed_decides_the_weights():
    one, same, other = (train(TASK, replace(BRIEF, seed=x), "cpu").weights for x in (1, 1, 2))
    assert all(torch.equal(one[key], same[key]) for key in one)
    assert not torch.equal(one["lm_head.weight"], other["lm_head.weight"])


def test_impossible_shapes_are_named():
    with pytest.raises(cm.CircuitMatchError, match="16 does not divide into 3 heads"):
        train(TASK, replace(BRIEF, heads=3))
