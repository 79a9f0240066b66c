import itertools
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circuitmatch as cm
from circuitmatch.crasp import trace
from circuitmatch.crasp.readout import UNDEFINED, Readout
from circuitmatch.crasp.relevance import needed
from circuitmatch.crasp.sample import Sample
from circuitmatch.crasp.trace import Borrowed
from tests.crasp.reference import interpret, random_steps

VOCAB = cm.Vocab.parse("a b c <bos>")
seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)


def random_case(seed):
    rng = random.Random(seed)
    program = cm.Program(random_steps(rng, "abc"), vocab=VOCAB)
    lengths = [rng.randint(1, 8) for _ in range(3)]

    def draw():
        return [rng.choices(VOCAB.tokens, k=1) + rng.choices("abc", k=n) for n in lengths]

    return rng, program, draw(), draw()


def assert_same(run, references):
    for n, reference in enumerate(references):
        cells = run.batch.cells(np.array([n]))
        sparse = run.plain(n)
        for name, step in run.steps.items():
            for member in itertools.product(VOCAB.tokens, repeat=len(step.indices)):
                wanted = [reference(name, t, member) for t in range(len(cells))]
                assert run.at(name, cells, member).tolist() == wanted
                if member:
                    assert [at.get(",".join(member), 0) for at in sparse[name]] == wanted


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dense", [False, True])
@settings(seeded, max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_matches_plain_loops_with_and_without_overrides(sparse, dense, seed):
    # Each way of evaluating gets programs of its own.
    rng, program, bases, sources = random_case(4 * seed + 2 * sparse + dense)
    name = rng.choice(program.steps).name
    with pytest.MonkeyPatch.context() as patch:
        if sparse:
            patch.setattr(trace, "SMALL_FAMILY", 0)
            patch.setattr(trace, "MAX_TABLE", 0)
        if not dense:
            patch.setattr(trace, "MAX_DENSE", 0)
        base, source = (program.run(cm.Batch.from_tokens(VOCAB, x)) for x in (bases, sources))
        assert_same(base, [interpret(program, tokens) for tokens in bases])
        swapped = base.override({name: Borrowed(source, np.arange(len(base.batch.symbols)))})
        references = [
            interpret(program, b, {name: interpret(program, s)})
            for b, s in zip(bases, sources, strict=True)
        ]
        assert_same(swapped, references)


@seeded
@given(seed=st.integers(0, 2**32))
def test_printing_then_parsing_gives_the_same_program(seed):
    program = random_case(seed)[1]
    assert cm.parse_program(str(program)) == program


def test_positions_count_from_one_and_bos_is_never_counted():
    program = cm.parse_program("N := #[j <= i] true\nE := i % 2 == 0\nB := Q[<bos>]")
    run = program.run(["<bos> a a", "a a"])
    assert run["N"].tolist() == [0, 1, 2, 1, 2]
    assert run["E"].tolist() == [True, False, True, False, True]
    assert run["B"].tolist() == [True, False, False, False, False]


def test_overrides_by_value_reach_later_steps_only(example):
    program = example("bin_majority")
    run = program.run("<bos> 0 0 1 <sep>", {"C_1": np.array([0, 5, 5, 0, 5])})
    assert run["M"].tolist() == [True, True, True, False, True]
    assert run["C_0"].tolist() == [0, 1, 2, 2, 2]
    assert program.run("<bos> 1 <sep>", {"C_0": 9}).accepts == [False]
    with pytest.raises(cm.CircuitMatchError, match="shape"):
        program.run("<bos> 1 <sep>", {"C_0": np.zeros(7)})
    with pytest.raises(cm.CircuitMatchError, match="did you mean C_0"):
        program.run("<bos> 1 <sep>", {"c_0": 1})


def test_bigram_table_is_never_dense(example):
    program = example("unique_copy")
    batch = cm.tasks.get("unique_copy").sample(100, (150, 150))
    readout = Readout.of(program, 154)
    tracemalloc.start()
    run = program.run(batch)
    cells = np.flatnonzero(readout.scored(run))
    answers = readout.answers(readout.predictions(run, cells))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    defined = answers != UNDEFINED
    assert defined.sum() == 100 * 150
    assert (answers[defined] == batch.symbols[cells[defined] + 1]).all()
    assert peak < len(batch.symbols) * 154**2 / 20


def test_long_chains_of_steps_do_not_overflow_the_stack():
    lines = ["C0 := #[j <= i] Q_a"] + [
        f"C{n} := max(C{n - 1}, C{n - 1}) + 1" for n in range(1, 600)
    ]
    assert cm.parse_program("\n".join(lines)).run("a a")["C599"].tolist() == [600, 601]


def test_needed_positions_of_copying(example):
    program = example("unique_copy")
    run = program.run("<bos> 5 6 7 <sep> 5 6 7 <eos>")
    found = needed(run, Readout.of(program, 154), np.array([5, 6, 7]))
    assert found["PRED"].cells.tolist() == [2, 3, 4]
    # At each symbol: the bigram that it began, and the one that would end the copy.
    exists, sep = found["EXISTS"], program.vocab.symbols["<sep>"]
    bigrams = zip(exists.cells, exists.bound["a"], exists.bound["b"], strict=True)
    assert set(bigrams) == {(5, 5, 6), (5, 5, sep), (6, 6, 7), (6, 6, sep), (7, 7, sep)}


def test_a_step_masked_by_a_token_test_is_not_needed(example):
    program = example("tomita4")
    found = needed(program.run("<bos> 0 1 0 0 1"), Readout.of(program, 6), np.arange(6))
    assert found["PRED_0"].cells.tolist() == [1, 3, 4]


def test_a_family_may_count_what_does_not_depend_on_its_index():
    text = "vocab a b <bos>\nA := Q_a\nC[x] := #[j <= i] A\nB := all s: C[s] == 0"
    program = cm.parse_program(text)
    sample = Sample(program, Readout.of(program), program.run("<bos> a b a").batch)
    assert sample.needed["A"].cells.tolist() == [1, 2, 3]
