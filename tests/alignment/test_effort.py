"""Saving work must not change what is found."""

import tracemalloc

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.alignment import Analysis
from circuitmatch.causal import Location, Variable
from circuitmatch.progress import silent


@pytest.fixture(scope="module")
def analysis(examples):
    model = cm.load_model(examples / "unique_copy.pt")
    program = cm.load_program(examples / "unique_copy.crasp")
    settings = cm.Settings(pairs=96, sequences=200, lengths=(6, 12), brief=True)
    return Analysis(model, program, None, None, settings, silent)


def test_a_hopeless_site_is_dropped_on_a_few_bases_and_a_good_one_is_not(analysis, monkeypatch):
    experiment, patched = analysis.selection.resized(100), []
    good, bad = (Variable(("NEXT",), Location((cm.Site.parse(x),))) for x in ("L1H0", "L0H0"))
    real = experiment.swapped

    def swapped(trials, control):
        patched.extend(swaps[0][1] for _, swaps in trials)
        return real(trials, control)

    monkeypatch.setattr(experiment, "swapped", swapped)
    scores = experiment.raced([bad, good])
    assert patched == [good.location]
    assert scores[bad] < 0.5 < 0.95 < scores[good] == experiment.iias([good])[good]


def test_bases_in_chunks_give_the_answers_of_all_at_once(analysis):
    test = analysis.test
    data = [(test.data(x), x.location) for x in analysis.hypothesis.variables]
    trials = [(x, [(x.interchanges[0], location)]) for x, location in data]
    for whole, parts in zip(
        test.runner.swapped(trials), test.runner.streamed(trials, 20), strict=True
    ):
        assert np.array_equal(whole.answers, parts.answers)
        assert parts.effect == pytest.approx(whole.effect) and whole.effect > 0
        assert parts.recovered == pytest.approx(whole.recovered, abs=0.05)


def test_many_pairs_are_all_scored(examples):
    files = examples / "bin_majority.pt", examples / "bin_majority.crasp"
    result = cm.analyze(*files, settings=cm.Settings(pairs=1_500, lengths=(4, 20)))
    assert result.verdict == "implements"
    assert result.report.faithfulness.pairs == 1_500


@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
def test_a_file_takes_a_few_words_of_memory_a_token(tmp_path, suffix):
    rows = np.random.default_rng(0).integers(10, 99, (1_000, 100)).astype(str).tolist()
    line = {"txt": " ".join, "csv": ",".join, "jsonl": lambda x: str(x).replace("'", '"')}[suffix]
    (path := tmp_path / f"inputs.{suffix}").write_text("\n".join(map(line, rows)))
    tracemalloc.start()
    batch = cm.read_inputs(path, cm.Vocab.parse("10..98"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.tokens(999) == rows[999]
    assert peak < 50 * len(batch.symbols)
