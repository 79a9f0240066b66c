"""What the trained benchmark trains and tests is fixed before any model or verdict exists."""

from dataclasses import replace

import numpy as np
import pytest

from analyses import trained_cases
from analyses.trained_cases import TURNS, objective, plan, trained


@pytest.mark.parametrize("seed", range(len(TURNS)))
def test_wrong_programs_give_the_same_answers_by_other_steps(seed):
    one = plan(seed)
    assert one.wrong and (TURNS[seed] in one.wrong or TURNS[seed] in ("random", "paper"))
    for wrong in one.wrong.values():
        assert np.array_equal(wrong.predict(one.inputs), one.program.predict(one.inputs))
        assert "X" in wrong.ancestors and "X" not in one.program.ancestors


def test_a_model_that_misses_its_objective_is_counted_and_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(trained_cases, "MODELS", tmp_path)
    monkeypatch.setattr(trained_cases, "RECIPE", replace(trained_cases.RECIPE, steps=2))
    (row,) = objective(7)
    assert (row["source"], row["heads"], row["holds"]) == ("d4", 2, False) and not trained(7)
