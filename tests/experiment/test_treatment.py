"""A model is run on what its user runs it on. Each model here was really trained that way."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import circuitmatch as cm
from circuitmatch.data.ends import Ends
from circuitmatch.errors import Notice
from circuitmatch.experiment import splits as splitting
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.framing import framed
from circuitmatch.probes import probe_data

WIDTH, CONTEXT = 12, 24
BOS, PAD, SEP = 2, 3, 4
SETTINGS = cm.Settings(brief=True, pairs=64)
THREE = "ONES := #[j <= i] Q_1\nM := ONES >= 3"
EVEN = "M := i % 2 == 0"


def words(n, seed, lengths=(1, WIDTH)):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(lengths[0], lengths[1] + 1, n)
    return [(rng.random(x) < rng.uniform(0.1, 0.6)).astype(int).tolist() for x in sizes]


@cache
def trained_on(way, steps=THREE):
    """Return a model that answers at `<sep>`, on rows with `bos`, with padding on the `left`, with
    that padding `masked`, or `bare`."""
    rows, ends, labels = [], [], []
    for word in words(2_000, 0):
        before = {"bos": [BOS], "bare": []}.get(way, [PAD] * (WIDTH - len(word)))
        row = [*before, *word, SEP]
        rows.append(row + [PAD] * (WIDTH + 2 - len(row)))
        ends.append(len(row) - 1)
        labels.append(int(sum(word) >= 3 if steps == THREE else len(word) % 2 == 1))
    rows, ends, labels = map(torch.tensor, (rows, ends, labels))
    sizes = {"vocab_size": 5, "n_positions": CONTEXT, "n_embd": 16, "n_layer": 1, "n_head": 1}
    off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    off |= {"bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**sizes, **off, initializer_range=0.1))
        optimizer = torch.optim.AdamW(model.parameters())
        for rate in np.linspace(0.01, 0, 200):
            some = torch.randint(len(rows), (48,))
            mask = (rows[some] != PAD).long() if way == "masked" else None
            logits = model(rows[some], attention_mask=mask).logits[torch.arange(48), ends[some]]
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels[some]).backward()
            optimizer.step()
    return cm.load_model(model.eval(), "cpu")


def program(steps=THREE, start="<bos>", pad="<pad>", sep="<sep>", where=True):
    scoring = f'score token where Q["{sep}"]' if where else ""
    return cm.parse_program(
        f'vocab 0 1 "{start}" "{pad}" "{sep}"\n{steps}\npredict 1 when M\npredict 0 when not M\n'
        + scoring
    )


def lines(start="", pad="", sep="<sep>", lengths=(1, WIDTH)):
    return [
        " ".join([*[pad] * (lengths[1] - len(x)), start, *map(str, x), sep])
        for x in words(600, 1, lengths)
    ]


def split(model, tested, inputs, **settings):
    own = replace(SETTINGS, **settings)
    return splitting.split_inputs(bind(model, tested, None, inputs, own), own)


def agreement(splits):
    return splits.test.scorer.agreement.value


def outcome(result):
    return result.verdict, result.steps[["verdict", "sites"]].to_numpy().tolist()


def test_a_model_that_reads_its_padding_gets_it_as_when_it_is_renamed():
    model, inputs = trained_on("left"), lines(pad="<pad>")
    assert agreement(split(model, program(), inputs, keep_padding=False)) < 0.97
    longer = lines(pad="<pad>", lengths=(14, 18))
    result = cm.analyze(model, program(), inputs=inputs, longer=longer, settings=SETTINGS)
    renamed = program(start="<x>", pad="<p>")
    other = cm.analyze(model, renamed, inputs=lines(pad="<p>"), settings=SETTINGS)
    assert outcome(result) == outcome(other) and result.verdict == "implements"
    notes = " ".join(result.report.notes)
    assert "with leading <pad> kept, with no <bos> added (used)" in notes
    assert [x.lengths for x in result.report.diagnosis.by_length][-1] == (19, 19)
    assert result.run(inputs[:50]).agrees.all() and result.run(inputs[:1]).position[0] == WIDTH + 1


def test_padding_that_the_model_reads_need_not_be_counted_by_the_program():
    tested = program(THREE.replace("Q_1", "not Q_0").replace("3", "4"))
    result = cm.analyze(trained_on("left"), tested, inputs=lines(pad="<pad>"), settings=SETTINGS)
    assert result.verdict == "implements"
    assert any("does not count the <pad>" in x for x in result.report.notes)


def test_a_model_that_never_met_padding_is_spared_it():
    splits = split(trained_on("bos", EVEN), program(EVEN), lines(pad="<pad>"))
    assert splits.ends == Ends(True, True, True) and agreement(splits) == 1


def test_masked_padding_that_takes_up_positions_is_refused():
    with pytest.raises(cm.CircuitMatchError, match="masked and still takes up positions"):
        split(trained_on("masked"), program(), lines(pad="<pad>"))


@pytest.mark.parametrize("start", ["<BOS>", "<s>", "[CLS]", "^"])
def test_a_start_token_of_another_name_is_position_0(start):
    model = trained_on("bos", EVEN)
    usual = split(model, program(EVEN), lines("<bos>")).test.sample
    splits = split(model, program(EVEN, start), lines(start))
    assert np.array_equal(splits.test.sample.answers, usual.answers) and agreement(splits) == 1
    assert np.array_equal(splits.test.sample.batch.vocab.sigma, usual.batch.vocab.sigma)
    assert f"The program reads {start} as it would <bos>." in splits.notes


def test_other_names_give_the_same_verdict_though_the_file_lacks_the_start():
    model, names = trained_on("bos", EVEN), {"start": "[CLS]", "pad": "[PAD]", "sep": "[SEP]"}
    usual = cm.analyze(model, program(EVEN, where=False), inputs=lines("<bos>"), settings=SETTINGS)
    inputs = [f"{x} [PAD]" for x in lines(sep="[SEP]")]
    other = cm.analyze(model, program(EVEN, **names, where=False), inputs=inputs, settings=SETTINGS)
    assert other.verdict == usual.verdict and other.report.behaviour.agreement == 1


def test_a_program_that_counts_its_start_token_is_left_so():
    tested = program("M := i % 2 == 1", "<s>")
    splits = split(trained_on("bos", EVEN), tested, lines("<s>"))
    assert agreement(splits) == 1 and not splits.test.sample.batch.vocab.roles


def test_probes_number_positions_as_the_model_does():
    model = trained_on("bos", EVEN)
    wanted = probe_data(model, program(EVEN), lines("<bos>"), "M", "L0.post")
    with pytest.warns(Notice):
        found = probe_data(model, program(EVEN, "<s>"), lines("<s>"), "M", "L0.post")
    assert all(map(np.array_equal, found, wanted))


@pytest.mark.parametrize("inputs", [lines(), None], ids=["given", "random"])
@pytest.mark.parametrize("way", ["bare", "bos"])
def test_bos_is_added_only_for_a_model_that_reads_it(way, inputs):
    splits = split(
        trained_on(way, EVEN), program(EVEN), inputs, lengths=None if inputs else (1, WIDTH)
    )
    assert splits.ends.adds_start == (way == "bos") and agreement(splits) == 1


def test_random_strings_do_not_lose_their_bos_over_a_few_slips(trained, example):
    """This model was never shown a tie, and gets more of those right with no `<bos>`."""
    model = replace(trained("bin_majority"), task=None, training={})
    splits = split(model, replace(example("bin_majority"), task=None), None, sequences=300)
    assert splits.ends.adds_start and splits.test.sample.batch.has_bos.all()


def test_compare_reads_the_inputs_as_its_best_program_needs():
    programs = [program("M := Q_0"), program(EVEN)]
    ranking = cm.compare(trained_on("bare", EVEN), programs, inputs=lines(), settings=SETTINGS)
    assert [x.report.behaviour.agreement for x in ranking.results.values()][1] == 1


def test_a_wrong_program_disagrees_on_the_inputs_as_they_stand():
    splits = split(trained_on("bos", EVEN), program(), lines(pad="<pad>"))
    assert not splits.ends.adds_start and not splits.ends.drops_leading


def test_inputs_that_fill_the_context_are_too_long_only_with_a_bos_that_is_needed():
    inputs = [*lines(), " ".join(["0"] * CONTEXT)]
    assert not split(trained_on("bare", EVEN), program(EVEN), inputs).ends.adds_start
    with pytest.raises(cm.CircuitMatchError, match=f"601 has {CONTEXT + 1} tokens"):
        split(trained_on("bos", EVEN), program(EVEN), inputs)


def test_the_reading_is_chosen_on_the_selection_split(monkeypatch):
    tried, choose = [], splitting.by_programs

    def watched(model, samples, *rest, **options):
        tried.append(samples[0].batch)
        return choose(model, samples, *rest, **options)

    monkeypatch.setattr(splitting, "by_programs", watched)
    splits = split(trained_on("left"), program(), lines(pad="<pad>"))
    selection = splits.selection.sample.batch
    assert len((tried[0] + selection).distinct()) == len(selection) > 100


def test_inputs_that_differ_only_in_padding_are_not_in_both_splits():
    inputs = [f"{pads}{x}" for x in lines("<bos>") for pads in ("[PAD] ", "[PAD] [PAD] ")]
    splits = split(trained_on("bos", EVEN), program(EVEN, pad="[PAD]"), inputs)
    both = splits.selection.sample.batch + splits.test.sample.batch
    assert len(both.distinct()) == len(both) == len(set(lines()))


def without_a_program(model, inputs, **settings):
    own = replace(SETTINGS, **settings)
    bound = framed(model, (program().vocab, None), "token", "Q[<sep>]", None, None, inputs, own)
    return splitting.split_inputs(bound, own)


@pytest.mark.parametrize("way", ["bare", "bos"])
def test_with_no_program_the_answers_in_the_file_decide(way):
    inputs = [f"{x} {len(x.split()) % 2 ^ 1}" for x in lines()]
    assert without_a_program(trained_on(way, EVEN), inputs).ends.adds_start == (way == "bos")


def test_with_nothing_to_decide_it_the_user_is_asked():
    model = trained_on("bos", EVEN)
    with pytest.raises(cm.CircuitMatchError, match="--add-bos or --no-add-bos"):
        without_a_program(model, lines())
    assert not without_a_program(model, lines(), add_bos=False).ends.adds_start


@pytest.mark.slow
def test_discovery_finds_the_program_of_a_model_that_reads_its_padding():
    options = {"vocab": program().vocab, "where": "Q[<sep>]", "settings": SETTINGS}
    found = cm.discover(trained_on("left"), inputs=lines(pad="<pad>"), budget=10, **options)
    fresh = lines(pad="<pad>")
    assert np.array_equal(found.program.predict(fresh), program().predict(fresh))
    assert found.verdict == "implements"


def test_padding_at_the_end_of_rows_of_ids_is_left_for_the_model_to_decide():
    rows = np.array([[*x, *[PAD] * (WIDTH - len(x))] for x in words(50, 1)])
    model, settings = trained_on("bare"), replace(SETTINGS, keep_padding=True, add_bos=False)
    assert {*bind(model, program(), None, rows, settings).batch.lengths} == {WIDTH}
    assert PAD not in cm.read_inputs(rows, program().vocab).symbols
