import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.crasp.readout import Readout
from circuitmatch.probes.sample import Sample


@pytest.mark.parametrize("name", cm.tasks.names())
def test_samples_are_seeded_and_have_the_stated_size(name):
    task = cm.tasks.get(name)
    one, same, other = (task.sample(30, (6, 40), seed) for seed in (1, 1, 2))
    assert np.array_equal(one.symbols, same.symbols)
    assert not np.array_equal(one.symbols, other.symbols)
    for n in task.lengths_in((6, 12)):
        assert n < task.sample(20, (n, n)).lengths.max() <= task.tokens_at(n)


def test_each_example_program_gives_its_tasks_targets(examples):
    for path in examples.glob("*.crasp"):
        program = cm.load_program(path)
        task = cm.tasks.get(program.task)
        batch = task.sample(40, (1, 150))
        sample = Sample(program, Readout.of(program, len(task.vocab)), batch)
        targets = [t for n in range(len(batch)) for t in task.targets(batch.tokens(n))]
        rows = sample.readout.predictions(sample.trace, sample.answered).toarray()
        assert len(rows) > 0.9 * sum(t is not None for t in targets), path.name
        for cell, row in zip(sample.answered, rows, strict=True):
            assert {task.vocab.tokens[k] for k in np.flatnonzero(row)} == set(targets[cell])


def test_unknown_tasks_and_impossible_lengths_are_named():
    with pytest.raises(cm.CircuitMatchError, match="did you mean unique_copy"):
        cm.tasks.get("uniq_copy")
    with pytest.raises(cm.CircuitMatchError, match="in steps of 2"):
        cm.tasks.get("aastar").sample(1, (3, 3))
