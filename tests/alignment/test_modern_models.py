"""Models with today's attention, trained on labels alone."""

import re

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.heads.pairs import Pairs
from circuitmatch.heads.patterns import Pattern
from circuitmatch.heads.readings import PREFIX
from circuitmatch.heads.weighings import ByDistance
from circuitmatch.training import Recipe, train
from tests.conftest import slow
from tests.models.modern import KINDS, Modern, same, window
from tests.models.test_modern import loaded
from tests.models.test_modules import trained

RECENT = """vocab 0 1 <bos> <sep> <eos> <pad>
RECENT := #[j <= i, j >= i - 3] Q_1
predict 1 when RECENT >= 2
predict 0 when RECENT < 2
score token where not Q[<bos>]"""


@pytest.mark.parametrize("positions", ["alibi", *slow("rope")])
def test_a_model_with_relative_positions_implements_the_majority(positions, example, small):
    recipe = Recipe(positions=positions, max_length=16, steps=300, lr=1e-2, eval_size=100)
    result = cm.analyze(
        train("bin_majority", recipe, "cpu"), example("bin_majority"), settings=small
    )
    assert result.verdict == "implements" and result.steps.sites.iloc[0] == ["L0H0"]


@pytest.mark.slow
def test_a_head_in_a_sliding_window_is_described_and_drawn_as_the_module_runs_it():
    rows = np.random.default_rng(0).integers(2, size=(2_000, 21))
    rows[:, 0], program = 2, cm.parse_program(RECENT)
    torch.manual_seed(0)
    options = KINDS["all at once"] | {
        "scores": window(4),
        "layers": 1,
        "queries": same,
        "keys": same,
    }
    module = trained(Modern(**options), program, rows, 600)
    longer = np.random.default_rng(1).integers(2, size=(200, 48))
    longer[:, 0] = 2
    result = cm.analyze(module, program, inputs=rows[:800], longer=longer)
    assert result.verdict == "implements" and result.report.diagnosis.exact_match > 0.9
    assert all(re.match(r"#\[j <.*, j >= i - [123]\] Q", x) for x in result.heads.operation)
    assert result.heads.in_crasp.all() and len(result.heads) > 1
    picture, seen = result.report.attention_pictures[0], []
    module.stack[0].softmax.register_forward_hook(lambda _, __, x: seen.append(x.detach()))
    module(torch.tensor([[program.vocab.symbols[x] for x in picture.tokens]]))
    wanted = seen[0][0, cm.Site.parse(picture.site).head]
    for row, own in zip(picture.attention, wanted, strict=True):
        np.testing.assert_allclose(row, own[: len(row)], atol=1e-3)


def test_a_head_that_fades_with_distance_is_not_said_to_use_absolute_positions():
    """Its first token fades too, so a table over i and j would otherwise fit better."""
    task, slope = cm.tasks.get("tomita4"), 0.4
    batch = task.sample(32, (10, 20))
    pairs = Pairs.of(
        Sample(task.program, Readout.of(task.program), batch), np.arange(len(batch.symbols))
    )
    attention = pairs.normalised(np.exp(3 * pairs.is_sink - slope * pairs.distance))
    fits = (Pattern.fit(PREFIX, ByDistance(x), pairs, attention) for x in (True, False))
    fading, constant = (np.abs(x.weights(pairs) - attention).mean() for x in fits)
    assert fading < 0.002 < constant / 5


def test_the_reach_of_a_head_is_that_of_its_window():
    kinds = ("a window", "a long window in one layer", "alibi", "a window and the first token")
    found = [[loaded(x)[1].reach(cm.Site("head", n, 2)) for n in (0, 1)] for x in kinds]
    assert found == [[3, 3], [16, None], [None, None], [None, None]]
