"""Mending a model, from the command line and from Python."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_model
from torch import nn

import circuitmatch as cm
from circuitmatch.errors import ModelError
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.longer import drawn_longer
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.mending import remedies, tuning
from tests.conftest import ROOT
from tests.data.ordinary import models
from tests.models.tiny import tiny

D2 = ROOT / "examples/d2.pt", ROOT / "examples/d2.crasp"
LEAD, REPEAT = ROOT / "tests/data/own/lead", ROOT / "tests/data/ordinary/repeat"
SMALL = cm.Settings(pairs=48, sequences=400)
FLAGS = "--pairs", 48, "--sequences", 400


@pytest.fixture
def briefly(monkeypatch):
    """For tests of what is trained on, and not of what comes of it."""
    monkeypatch.setattr(remedies, "_STEPS", 50)
    monkeypatch.setattr(remedies, "_MOST_STEPS", 50)


@pytest.fixture
def taught(monkeypatch):
    """Every batch that is trained on."""
    batches, real = [], tuning.Tuner._steps

    def watched(tuner, lesson):
        batches.append(lesson.sample.batch)
        return real(tuner, lesson)

    monkeypatch.setattr(tuning.Tuner, "_steps", watched)
    return batches


def rows(*batches):
    return {" ".join(x.tokens(n)) for x in batches for n in range(len(x))}


def exact(model, program, batch):
    return np.mean(
        [(model.predict(program, [x]) == program.predict([x])).all() for x in rows(batch)]
    )


@pytest.mark.usefixtures("unrendered")
def test_the_bracket_model_is_mended_and_its_file_is_left(cli, tmp_path):
    stored = D2[0].read_bytes()
    status, shown, _ = cli("repair", *D2, "--out", tmp_path, *FLAGS)
    assert status == 0 and "Outcome: mended" in shown and "DEPTH at L0H0" in shown
    assert D2[0].read_bytes() == stored and not (tmp_path / "repair.state").exists()
    table = pd.read_csv(tmp_path / "remedies.csv").set_index("remedy")
    (taken,) = table.index[table.chosen]
    assert table.exact_match[taken] >= 0.95 > table.exact_match["plain training"]
    assert table.steps["plain training"] == table.steps[taken] > 0
    assert (table.longest_input[taken], table.longest_input["plain training"]) == (40, 20)
    record = json.loads((tmp_path / "repair.json").read_text())
    assert (record["format"], record["verdict_after"]) == (1, "implements")
    assert cm.Alignment.load(tmp_path / "after").report.diagnosis.outcome == "generalizes"
    fresh, program = cm.tasks.get("d2").sample(40, (56, 60), seed=9), cm.load_program(D2[1])
    assert exact(cm.load_model(tmp_path / "model/d2.pt"), program, fresh) >= 0.9
    assert exact(cm.load_model(D2[0]), program, fresh) < 0.2
    status, _, error = cli("repair", tmp_path / "model/d2.pt", D2[1], "--out", tmp_path)
    assert status == 2 and "another --out" in error


@pytest.mark.slow
def test_a_users_module_comes_back_in_its_own_class(taught):
    module = models.repeat()
    load_model(module, REPEAT / "model.safetensors")
    before = {name: x.clone() for name, x in module.state_dict().items()}
    given = {x: REPEAT / f"{x}.txt" for x in ("inputs", "longer")}
    with torch.no_grad():
        result = cm.repair(
            module, REPEAT / "program.crasp", settings=cm.Settings(pairs=64), **given
        )
    # A range has about 33 test inputs, too few to be sure of the mark. Fresh ones decide below.
    assert result.outcome in ("mended", "improved") and result.change is None
    assert result.before.causes.kind[0] == "distances"
    # The ranges count `<bos>`, so the input that is set beside them must too.
    seen = result.record.longest_seen(result.record.taken)
    assert seen == result.record.taken.longest_input + 1
    assert f"saw inputs of up to {seen} tokens" in result.record.summary
    assert all(x.equal(before[name]) for name, x in module.state_dict().items())
    fresh = models.repeat()
    fresh.load_state_dict(result.module.state_dict())
    ids = torch.from_numpy(
        np.random.default_rng(0).choice(8, (200, 129), p=[0.02] * 4 + [0.23] * 4)
    )
    ids[:, 0] = 8
    wanted = (ids[:, :, None] == ids[:, None]).tril(-1).any(2)[:, 1:]
    right = [(x(ids).argmax(-1)[:, 1:] == wanted).all(1).float().mean() for x in (module, fresh)]
    assert right[0] < 0.7 and right[1] >= 0.9
    assert max(x.lengths.max() for x in taught) <= 65 < max(x.position_ids.max() for x in taught)


class Classifier(nn.Module):
    """It has fixed sinusoids, dropout, no start token, and one logit at its last position."""

    def __init__(self):
        super().__init__()
        angles = torch.arange(128)[:, None] * 1e4 ** (-torch.arange(16) / 16)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True)
        self.tokens, self.output = nn.Embedding(3, 32), nn.Linear(32, 1)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.output(self.body(self.tokens(ids) + self.waves[: ids.shape[1]], mask)[:, -1])


@pytest.mark.slow
def test_a_classifier_with_fixed_positions_is_mended_and_keeps_them():
    torch.manual_seed(0)
    rng, module = np.random.default_rng(0), Classifier()

    def drawn(n, low, high):
        length = rng.integers(low, high + 1)
        rows = [rng.choice(3, length, p=rng.dirichlet([6, 6, 3])) for _ in range(n)]
        ids = torch.from_numpy(np.stack(rows))
        return ids, (ids == 0).sum(1) > (ids == 1).sum(1)

    def words(n, low, high):
        return [" ".join("abc"[k] for k in drawn(1, low, high)[0][0]) for _ in range(n)]

    optimizer = torch.optim.Adam(module.parameters())
    for step in range(900):
        (ids, labels), optimizer.param_groups[0]["lr"] = drawn(48, 6, 16), 3e-3 * (1 - step / 900)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(module(ids)[:, 0], labels.float()).backward()
        optimizer.step()
    program = cm.parse_program("vocab a b c\nLEAD := #[j <= i] Q_a - #[j <= i] Q_b\nM := LEAD > 0")
    given = {"inputs": words(1_200, 6, 16), "longer": words(400, 49, 64)}
    mended = cm.repair(module, program, settings=cm.Settings(pairs=64), **given).module
    ids, labels = drawn(1_000, 64, 64)
    before, after = (((x(ids)[:, 0] > 0) == labels).float().mean() for x in (module.eval(), mended))
    assert before < 0.92 and after >= 0.95 and mended.waves.equal(module.waves)


@pytest.mark.usefixtures("briefly")
def test_it_trains_on_no_longer_input_and_on_none_past_the_limit(taught, tmp_path):
    program = cm.load_program(LEAD / "program.crasp")
    short = (LEAD / "inputs.txt").read_text().splitlines()
    # Repeating a stretch of an input is just how training inputs are made.
    longer = [f"{x} {x[-3:]}" for x in short] + (LEAD / "longer.txt").read_text().splitlines()
    result = cm.repair(
        LEAD, program, inputs=short, longer=longer, max_length=18, settings=SMALL, every_remedy=True
    )
    seen = rows(*taught)
    assert {len(x.split()) for x in seen} >= {16, 18} and max(x.lengths.max() for x in taught) == 18
    assert seen.isdisjoint(longer) and seen.isdisjoint(rows(result.after._live._test.batch))
    table = result.remedies.set_index("remedy")
    assert table.longest_input.max() == 18 and table.highest_position["plain training"] == 15
    assert table.highest_position.max() == max(x.position_ids.max() for x in taught) > 18
    assert {"longer inputs", "longer inputs and gaps", "late positions filled"} <= {*table.index}


@pytest.mark.usefixtures("briefly")
def test_a_killed_repair_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("circuitmatch.mending.journal.SAVE_SECONDS", 0)
    given, state, stages = {"settings": SMALL}, tmp_path / "state", []

    def killed(stage, done, total):
        if (stage, done) == ("Longer inputs and gaps", 25):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cm.repair(*D2, progress=killed, state=state, **given)
    with pytest.raises(cm.CircuitMatchError, match="another --max-length"):
        cm.repair(*D2, state=state, max_length=30, **given)
    resumed = cm.repair(*D2, progress=lambda *x: stages.append(x[:2]), state=state, **given)
    whole = cm.repair(*D2, **given)
    assert ("Longer inputs and gaps", 0) not in stages and ("Placing steps", 0) not in stages
    assert resumed.remedies.equals(whole.remedies) and resumed.record.chosen
    assert all(x.equal(whole._weights[name]) for name, x in resumed._weights.items())


@pytest.mark.usefixtures("unrendered")
def test_if_nothing_helps_it_says_so_and_writes_no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(remedies, "_RATE", 0)
    monkeypatch.setattr(remedies, "_STEPS", 25)
    monkeypatch.setattr(remedies, "_MOST_STEPS", 25)
    monkeypatch.setattr(remedies.Workshop, "without_training", lambda _: [])
    model = cm.load_model(D2[0])
    result = cm.repair(model, D2[1], settings=SMALL)
    assert (result.outcome, result.after, result.model) == ("nothing helps", None, model)
    assert result.save(tmp_path) is None and not (tmp_path / "model").exists()
    assert "No remedy helps" in result.record.summary


@pytest.mark.slow
def test_a_change_of_code_is_reported_as_one(monkeypatch, tmp_path, unrendered):
    monkeypatch.setattr(remedies, "_RATE", 0)
    monkeypatch.setattr(remedies, "_STEPS", 25)
    monkeypatch.setattr(remedies, "_MOST_STEPS", 25)
    result = cm.repair(*D2, settings=SMALL)
    assert "log(n)" in result.change and "make that change yourself" in result.record.summary
    assert result.outcome == "improved" and result.save(tmp_path) is None
    fresh, program = cm.tasks.get("d2").sample(40, (40, 44), seed=9), cm.load_program(D2[1])
    assert exact(result.model, program, fresh) > exact(cm.load_model(D2[0]), program, fresh) + 0.3


def test_a_model_is_not_trained_on_another_tasks_labels(taught):
    wrong = cm.parse_program(D2[1].read_text().replace("DEPTH < 2", "DEPTH < 1"))
    result = cm.repair(D2[0], wrong, settings=SMALL)
    assert (result.outcome, taught, result.after) == ("disagrees", [], None)


@pytest.mark.slow
@pytest.mark.usefixtures("briefly", "unrendered")
def test_without_longer_inputs_some_are_made_and_earlier_weights_are_kept(tmp_path):
    given = {"inputs": LEAD / "inputs.txt", "settings": SMALL}
    result = cm.repair(LEAD, LEAD / "program.crasp", **given)
    assert any("Give real ones with --longer" in x for x in result.record.notes)
    assert result.record.remedies[0].by_length[-1].lengths[1] > 48
    saved = result.save(tmp_path)
    first = (saved / "model.safetensors").read_bytes()
    again = cm.repair(LEAD, LEAD / "program.crasp", max_length=20, **given)
    with pytest.warns(Warning, match="moved to"):
        again.save(tmp_path)
    assert (tmp_path / "model.1/model.safetensors").read_bytes() == first
    assert cm.load_model(saved).cfg == result.model.cfg


@pytest.mark.usefixtures("briefly", "unrendered")
def test_a_tasks_test_inputs_are_not_drawn_and_the_given_file_is_not_replaced(
    taught, tmp_path, monkeypatch
):
    monkeypatch.setattr(remedies.Workshop, "without_training", lambda _: [])
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model/d2.pt").write_bytes(D2[0].read_bytes())
    # With so few strings of these lengths, training would soon draw them all.
    settings = replace(SMALL, lengths=(2, 12), sequences=64)
    result = cm.repair(path, D2[1], max_length=18, settings=settings)
    splits = split_inputs(
        bind(result.model, cm.load_program(D2[1]), None, None, settings), settings
    )
    measured = rows(*(x.batch for x in drawn_longer(splits).test.values()))
    assert min(len(x.split()) for x in measured) < max(x.lengths.max() for x in taught)
    assert measured.isdisjoint(rows(*taught)) and result.record.chosen
    with pytest.raises(cm.CircuitMatchError, match="also an input"):
        result.save(tmp_path)
    assert path.read_bytes() == D2[0].read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("briefly")
def test_two_longer_inputs_show_no_mended_model():
    short, longer = (cm.tasks.get("d2").sample(*x) for x in ((400, (2, 20)), (2, (36, 40))))
    result = cm.repair(*D2, inputs=short, longer=longer, settings=SMALL)
    assert result.outcome != "mended" and not any(x.mends for x in result.record.remedies)
    assert max(x.by_length[-1].exact_match for x in result.record.remedies) == 1


def test_what_cannot_be_mended_is_refused_by_its_cause(monkeypatch):
    program = cm.parse_program("vocab 0 1 <bos> <sep> <eos> <pad>\npredict 1 when Q[1]\nA := Q[1]")
    full = [["<bos>", *x] for x in np.random.default_rng(0).choice(["0", "1"], (80, 39))]
    with pytest.raises(cm.CircuitMatchError, match="already fill the model's context of 40"):
        cm.repair(tiny(), program, inputs=full, settings=SMALL)
    with pytest.raises(cm.CircuitMatchError, match="max_length"):
        cm.repair(*D2, max_length=0)
    with pytest.raises(cm.CircuitMatchError, match="no input is as short as 3"):
        cm.repair(
            LEAD, LEAD / "program.crasp", inputs=LEAD / "inputs.txt", max_length=3, settings=SMALL
        )
    monkeypatch.setattr("circuitmatch.mending.api.MOST_WEIGHTS", 1_000)
    with pytest.raises(ModelError, match="a repair takes at most"):
        cm.repair(*D2)


def test_a_model_that_was_changed_after_loading_is_refused(tmp_path):
    (tmp_path / "d2.pt").write_bytes(D2[0].read_bytes())
    model = cm.load_model(tmp_path / "d2.pt")
    stored = torch.load(D2[0])
    stored["weights"]["transformer.h.0.attn.c_proj.weight"].neg_()
    torch.save(stored, tmp_path / "d2.pt")
    with pytest.raises(ModelError, match="load it again"):
        cm.repair(model, D2[1], settings=SMALL)
