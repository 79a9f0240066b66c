"""Saving work must not change what is found."""

import tracemalloc

import numpy as np
import pytest

import circuitmatch as cm
from circuitmatch.alignment.search.racing import Race
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.hypothesis import Location, Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.interventions import swapped, swapped_in_chunks
from circuitmatch.experiment.splits import split_inputs


@pytest.fixture(scope="module")
def splits(trained, example):
    settings = cm.Settings(pairs=96, sequences=200, lengths=(6, 12), brief=True)
    bound = bind(trained("unique_copy"), example("unique_copy"), None, None, settings)
    return split_inputs(bound, settings)


def at(step, site):
    return Variable((step,), Location((cm.Site.parse(site),)))


def test_a_hopeless_site_is_dropped_on_a_few_bases_and_a_good_one_is_not(splits, monkeypatch):
    experiment, patched = Experiment(splits.selection), []
    good, bad = at("NEXT", "L1H0"), at("NEXT", "L0H0")
    real = experiment.swapped

    def watched(trials, control):
        patched.extend(swaps[0][1] for _, swaps in trials)
        return real(trials, control)

    monkeypatch.setattr(experiment, "swapped", watched)
    scores = Race(experiment).rough([bad, good])
    assert patched == [good.location]
    assert scores[bad] < 0.5 < 0.95 < scores[good] == experiment.iias([good])[good]


def test_bases_in_chunks_give_the_answers_of_all_at_once(splits):
    test = Experiment(splits.test)
    variables = at("PRED", "L0H0"), at("CBIGRAM", "L1H0.kv"), at("NEXT", "L1H0")
    trials = [(test.data(x), [(test.data(x).interchanges[0], x.location)]) for x in variables]
    at_once, in_chunks = (
        swapped(test.scorer(), trials),
        swapped_in_chunks(test.scorer(), trials, 20),
    )
    for whole, parts in zip(at_once, in_chunks, strict=True):
        assert np.array_equal(whole.answers, parts.answers)
        assert np.any(whole.answers != test.scorer().answers)
        assert parts.effects.sum() == pytest.approx(whole.effects.sum(), abs=0.05)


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
