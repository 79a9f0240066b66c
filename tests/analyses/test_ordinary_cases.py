"""The benchmark of ordinary models is fixed before any verdict, and its second check can fail."""

import random

import numpy as np
import pytest
import torch

import circuitmatch as cm
from analyses.error_rates import BENCHMARKS
from analyses.ordinary_cases import wrong_programs
from analyses.ordinary_hooks import hooked_iia
from analyses.ordinary_models import Shape, Transformer
from analyses.ordinary_tasks import NESTED, TASKS
from circuitmatch.records.hypothesis import VariableRecord


def test_the_reported_models_vary_as_the_docs_say():
    benchmark = BENCHMARKS["ordinary"]
    shapes = [Shape.of(x) for x in benchmark.report]
    assert set(benchmark.report).isdisjoint(benchmark.calibration)
    assert {x.task for x in shapes} == set(TASKS)
    assert 2 * sum(x.task in NESTED for x in shapes) == len(shapes)
    assert {x.layers for x in shapes} == {2, 3, 4, 5, 6} and {x.heads for x in shapes} == {4, 6, 8}
    assert {x.positions for x in shapes} == {"learned", "rotary", "alibi", "none"}


@pytest.mark.parametrize("name", TASKS)
def test_wrong_programs_give_the_same_answers_by_other_steps(name):
    task, rng = TASKS[name], np.random.default_rng(0)
    found = wrong_programs(task.program, task.sample(200, rng), random.Random(0))
    fresh = task.sample(200, rng)
    assert found
    for wrong in found.values():
        assert np.array_equal(wrong.predict(fresh), task.program.predict(fresh))
        assert {"X", "Y"} <= wrong.ancestors.keys() - task.program.ancestors.keys()


def test_hooks_find_no_step_in_an_untrained_model():
    torch.manual_seed(0)
    net, task = Transformer(Shape("either", 2, 4, "rotary", False)).eval(), TASKS["either"]
    heads = [str(x) for x in cm.load_model(net, "cpu").sites_of("head")]
    variable = VariableRecord(steps=["FIRST"], sites=heads, context=["suffix"])
    assert hooked_iia(net, task, variable, np.random.default_rng(0)) < 0.6
