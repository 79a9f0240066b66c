"""Each site's share of a step, and its interval."""

from functools import cache

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.alignment.shares import regressed, shares
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.hypothesis import Location, Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.records.report import StepRecord
from circuitmatch.report.text import remarks
from tests.alignment.test_ordinary_models import FOLDER, loaded


@cache
def experiments():
    model, program = loaded("both"), cm.load_program(FOLDER / "both/program.crasp")
    each = [cm.Settings(seed=seed, pairs=64, sequences=256).sized(model) for seed in range(12)]
    bound = bind(model, program, None, FOLDER / "both/inputs.txt", each[0])
    return [Experiment(split_inputs(bound, x).test) for x in each]


@pytest.mark.parametrize("heads", [3, 12], ids=["every order", "random orders"])
@pytest.mark.slow
def test_the_margin_is_how_far_a_share_moves_between_samples(heads):
    sites = experiments()[0].model.sites_of("head")[:heads]
    variable = Variable(("X", "Y"), Location(sites))
    found = np.array([[*shares(x, variable).values()] for x in experiments()])
    values, margins = found[..., 0], found[..., 1]
    assert values.sum(1) == pytest.approx(1)
    spread = np.sqrt(values.var(0, ddof=1).mean())
    assert 0.7 < np.sqrt(np.mean(margins**2)) / 2 / spread < 1.4


@pytest.mark.parametrize("sites", [12, 92])
def test_few_bases_for_many_sites_do_not_understate_the_error(sites):
    rng, errors = np.random.default_rng(0), []
    truth = np.linspace(0, 1, sites)
    for _ in range(10):
        turns = rng.permuted(np.tile(np.arange(sites) % 4, (48, 1)), axis=1)
        is_added = (turns[:, None] == np.arange(4)[:, None]) * 1.0
        found = regressed(is_added, is_added @ truth + rng.normal(size=(48, 4)))
        errors += [*(found.sum(0) - truth) / np.linalg.norm(found - found.mean(0), axis=0)]
    assert 0.5 < np.std(errors) < 1.15


def test_the_text_leaves_out_shares_that_may_be_noise():
    step = StepRecord(name="X", definition="", verdict="implemented", reason="")
    step.shapley = {"L0H0": 0.1, "L0H1": 0.3, "L1H0": 0.6}
    step.shapley_margin = dict.fromkeys(step.shapley, 0.2)
    assert "L1H0 0.60 ± 0.20, L0H1 0.30 ± 0.20, and 1 that cannot" in remarks(step)
