import itertools
from collections import Counter

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.crasp.fragment import fragment
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample


@pytest.mark.parametrize("name", cm.tasks.names())
def test_samples_are_seeded_and_have_the_stated_size(name):
    task = cm.tasks.get(name)
    one, same, other = (task.sample(30, (6, 30), seed) for seed in (1, 1, 2))
    assert np.array_equal(one.symbols, same.symbols)
    assert not np.array_equal(one.symbols, other.symbols)
    for n in task.lengths_in((6, 12)):
        assert n < task.sample(20, (n, n)).lengths.max() <= task.tokens_at(n)


def assert_solves(task, program, batch):
    sample = Sample(program, Readout.of(program), batch)
    targets = [t for n in range(len(batch)) for t in task.targets(batch.tokens(n))]
    rows = sample.readout.predictions(sample.trace, sample.answered).toarray()
    silent = {cell for cell, t in enumerate(targets) if t is not None} - set(sample.answered)
    # The paper's program for copying has no way to start.
    assert not silent or (task.name == "unique_copy" and len(silent) <= 2 * len(batch))
    assert len(sample.answered) >= len(batch) / 2
    for cell, row in zip(sample.answered, rows, strict=True):
        assert {task.vocab.tokens[k] for k in np.flatnonzero(row)} == set(targets[cell])


def short_inputs(task):
    """Every input up to some length, over at most five of the task's symbols."""
    letters = task.alphabet[:5]
    for n in range(1, {1: 24, 2: 10}.get(len(letters), 6)):
        for word in map(list, itertools.product(letters, repeat=n)):
            if task.score == "set":
                # Nothing may follow a string that has left the language.
                if task.targets(tokens := ["<bos>", *word, "<eos>"])[-2]:
                    yield tokens
            elif task.name == "induction":
                yield from [["<bos>", *word, *word]] * (len(set(word)) == n)
            elif is_question(task, word):
                answer = task.targets(["<bos>", *word, "<sep>"])[n + 1 : -1]
                yield ["<bos>", *word, "<sep>", *(token for (token,) in answer)]


def is_question(task, word):
    if task.name == "count":
        return len(word) == 2 and word[0] < word[1]
    if task.name == "unique_bigram_copy":
        return len(set(itertools.pairwise(word))) == len(word) - 1
    if "majority" not in task.name:
        return len(set(word)) == len(word)
    step = task.length_step
    counts = [[*sorted(Counter(word[k::step]).values())[::-1], 0] for k in range(step)]
    return len(word) % step == 0 and all(x[0] > x[1] for x in counts)


@pytest.mark.parametrize("name", cm.tasks.names())
def test_a_task_has_a_program_that_solves_it_or_a_reason(name):
    task = cm.tasks.get(name)
    assert bool(task.program) != bool(task.no_program)
    if task.program:
        assert_solves(task, task.program, cm.Batch.from_tokens(task.vocab, short_inputs(task)))
        assert_solves(task, task.program, task.sample(4, (task.max_length - 10, task.max_length)))


@pytest.mark.parametrize("name", [x for x in cm.tasks.names() if cm.tasks.get(x).score == "set"])
def test_a_language_draws_members_of_the_length_asked_for(name):
    task = cm.tasks.get(name)
    for n in task.lengths_in((1, 30)):
        batch = task.sample(10, (n, n))
        assert set(batch.lengths) == {n + 2}
        assert all("<eos>" in task.targets(batch.tokens(k))[-2] for k in range(10))


def test_the_examples_are_the_tasks_programs(examples, example):
    same = [
        x.stem for x in examples.glob("*.crasp") if x.stem in set(cm.tasks.names()) - {"induction"}
    ]
    assert same and all(example(name) == cm.tasks.get(name).program for name in same)


def test_fragments_match_the_papers_table():
    needs_positions = {"bin_majority_interleave", "unique_copy", "tomita4", "aastar", "aaaastar"}
    needs_positions |= {"ababstar", "unique_reverse", "unique_bigram_copy", "induction"}
    solved = [x for x in map(cm.tasks.get, cm.tasks.names()) if x.program]
    assert {x.name for x in solved if fragment(x.program).needs_positions} == needs_positions
    assert len(cm.tasks.names()) - len(solved) == 7


def test_users_add_tasks_from_a_file(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITMATCH_TASKS", "")
    monkeypatch.setattr("circuitmatch.tasks.registry._own", {})
    (tmp_path / "mine.py").write_text(
        "from circuitmatch.tasks import question_task\n"
        "FIRST = question_task('first', ('a', 'b'), lambda rng, n: list(rng.choice(['a', 'b'], n)),"
        " lambda word: word[:1], lambda n: n + 3)"
    )
    assert "first" in cli("--tasks", tmp_path / "mine.py", "tasks")[1]
    assert (
        cli("train", "first", "--out", tmp_path / "m.pt", "--steps", 1, "--max-length", 3)[0] == 0
    )
    assert cm.load_model(tmp_path / "m.pt").task == "first"


def test_unknown_tasks_and_impossible_lengths_are_named():
    with pytest.raises(cm.CircuitMatchError, match="did you mean unique_copy"):
        cm.tasks.get("uniq_copy")
    with pytest.raises(cm.CircuitMatchError, match="in steps of 2"):
        cm.tasks.get("aastar").sample(1, (3, 3))
