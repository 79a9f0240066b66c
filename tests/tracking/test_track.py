import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_model, save_model

import circuitmatch as cm
from circuitmatch.alignment.search.candidates import Candidates
from circuitmatch.experiment.learning import Learner
from circuitmatch.sweep import sweep
from circuitmatch.tracking.api import follow
from circuitmatch.tracking.following import Follower
from circuitmatch.training import Recipe, train
from tests.conftest import ROOT
from tests.data.ordinary import models

SMALL = cm.Settings(pairs=96, sequences=400, lengths=(1, 16))
ORDINARY = ROOT / "tests/data/ordinary"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three checkpoints of a model that is trained on labels alone."""
    folder = tmp_path_factory.mktemp("run")
    recipe = Recipe(steps=300, max_length=16, eval_size=50, optimizer="soap", lr=5e-3, warmup=50)

    def keep(step, checkpoint):
        if step in (1, 200):
            checkpoint.save(folder / f"step{step}.pt")

    task = cm.tasks.get("bin_majority")
    train(task, recipe, "cpu", snapshot_every=1, on_snapshot=keep).save(folder / "final.pt")
    return [folder / x for x in ("step1.pt", "step200.pt", "final.pt")]


@pytest.fixture(scope="module")
def tracked(run, example):
    return cm.track(sorted(run), example("bin_majority"), settings=SMALL, device="cpu")


def test_the_table_has_each_checkpoint_and_step_in_the_order_of_training(tracked, run):
    table = tracked.table
    assert table.model.tolist() == [str(x) for x in run for _ in range(3)]
    assert table.step.tolist() == ["C_1", "C_0", "M"] * 3
    first, last = (table[table.model == str(x)] for x in (run[0], run[-1]))
    assert (last.verdict == "implemented").all() and (last.score > 0.9).all()
    assert (first.verdict != "implemented").all() and (first.score < 0.6).all()
    assert first.accuracy.iloc[0] < 0.7 < 0.95 < last.accuracy.iloc[0]
    assert table.longer_accuracy.notna().all()
    assert tracked.forming.loc["C_1"].tolist() == ["step1", "step200"]
    assert "C_1, C_0, M: formed after step1 and by step200." in tracked.record.summary


def test_the_last_checkpoint_gets_the_figures_of_an_analysis(tracked, run, example):
    alone = cm.analyze(run[-1], example("bin_majority"), settings=replace(SMALL, brief=True))
    assert tracked.table.score.tolist()[-3:] == alone.steps.score.tolist()
    assert tracked.record.verdict == alone.verdict == "implements"
    assert tracked.record.inputs.sha256 == alone.report.inputs.sha256


def test_it_is_saved_and_plotted(tracked, tmp_path):
    tracked.save(tmp_path)
    assert cm.Tracked.load(tmp_path).table.equals(tracked.table)
    assert {x.suffix for x in tmp_path.glob("track.*")} == {".json", ".csv", ".tex", ".png", ".pdf"}
    labels = tracked.plot(Figure().subplots()).get_legend_handles_labels()[1]
    assert "IIA of C_1, C_0: formed by step200" in labels
    assert sum(x.startswith("sequences right") for x in labels) == 2


def test_a_neighbours_sites_spare_the_search_unless_the_step_has_moved(monkeypatch):
    program = cm.parse_program(
        "vocab a b <bos>\nP := #[j = i - 1] Q[a] >= 1\nC := #[j <= i] Q[b]\nM := P and C >= 2"
    )
    model, moved = cm.compile(program, device="cpu"), cm.compile(program, device="cpu")
    attention = moved.transformer.layers[0].attn
    size = attention.q.weight.shape[0] // attention.n_heads
    with torch.no_grad():
        for part in (attention.q, attention.k, attention.v):
            for tensor in (x for x in (part.weight, part.bias) if x is not None):
                tensor.copy_(tensor.roll(size, 0))
        attention.o.weight.copy_(attention.o.weight.roll(size, 1))
    searched, real = [], Candidates.anywhere
    monkeypatch.setattr(
        Candidates, "anywhere", lambda *x: searched.append(x[0]._experiment.model) or real(*x)
    )
    small = cm.Settings(pairs=96, sequences=400)
    table = cm.track({"moved": moved, "same": model, "last": model}, program, settings=small).table
    sites = table.set_index(["step", "model"]).sites["P"]
    assert (table.verdict[table.step == "P"] == "implemented").all()
    assert sites["same"] == sites["last"] != sites["moved"]
    assert len(set(searched)) == 2


def test_a_step_that_a_search_missed_is_sought_where_it_was_before(run, example, monkeypatch):
    last, real = cm.load_model(run[-1], "cpu"), Candidates.anywhere

    def blind(candidates, *rest):
        is_last = candidates._experiment.model.network is last.network
        return iter(()) if is_last else real(candidates, *rest)

    monkeypatch.setattr(Candidates, "anywhere", blind)
    monkeypatch.setattr("circuitmatch.alignment.search.spread.Spread.options", lambda *_: iter(()))
    found = cm.track({"before": run[1], "last": last}, example("bin_majority"), settings=SMALL)
    assert (found.table.verdict == "implemented").all() and found.record.verdict == "implements"


def test_a_sweep_also_seeks_a_missed_step_where_it_was_before(run, tmp_path, monkeypatch):
    real = Candidates.anywhere

    def blind(candidates, *rest):
        is_last = candidates._experiment.model.training["steps_taken"] == 300
        return iter(()) if is_last else real(candidates, *rest)

    monkeypatch.setattr(Candidates, "anywhere", blind)
    monkeypatch.setattr("circuitmatch.alignment.search.spread.Spread.options", lambda *_: iter(()))
    monkeypatch.setattr("circuitmatch.sweep.cell.models_of", lambda *_: map(str, run[1:]))
    (tmp_path / "grid.toml").write_text(
        "[analyze]\nbrief = true\npairs = 96\nsequences = 400\n[[train]]\ntask = 'bin_majority'\n"
    )
    table = sweep(tmp_path / "grid.toml", tmp_path / "out", jobs=1)
    assert table.step.tolist() == [200, 300] and (table.verdict == "implements").all()


@pytest.mark.slow
def test_learned_directions_are_carried_over_with_their_control(monkeypatch):
    module, folder = models.both(), ORDINARY / "both"
    load_model(module, folder / "model.safetensors")
    program = cm.load_program(folder / "program.crasp")
    follower = Follower(program, None, folder / "inputs.txt", None, cm.Settings(pairs=64))
    last = follower.analyse(cm.load_model(module, "cpu"))
    monkeypatch.setattr(Learner, "sparse", None)
    with torch.no_grad():
        module.head.bias += torch.tensor([6.0, -6.0])
    earlier = follower.test_steps(cm.load_model(module, "cpu"))
    old, new = (x.hypothesis.of("X").location for x in (last, earlier))
    assert old.sites == new.sites and new.directions.control is not None
    assert earlier.findings["X"].score.score < last.findings["X"].score.score


def test_checkpoints_are_let_go_as_they_are_done(run, example):
    loaded, alive = [], []

    def load(path):
        gc.collect()
        alive.append(sum(x() is not None for x in loaded))
        model = cm.load_model(path, "cpu")
        loaded.append(weakref.ref(model.network))
        return model

    follower = Follower(example("bin_majority"), None, None, None, SMALL)
    follow({str(k): run[-1] for k in range(5)}, load, follower, lambda *_: None)
    assert max(alive) <= 2


def test_a_loop_may_yield_one_module_again_and_again(example):
    module, folder = models.repeat(), ORDINARY / "repeat"

    def training():
        yield module
        load_model(module, folder / "model.safetensors")
        yield module

    small = cm.Settings(pairs=48, sequences=200)
    found = cm.track(
        training(), folder / "program.crasp", inputs=folder / "inputs.txt", settings=small
    )
    assert found.table.groupby("model").accuracy.first().round().tolist() == [0, 1]


@pytest.mark.usefixtures("unrendered")
def test_the_command_and_a_sweep_take_a_module(cli, tmp_path):
    module, folder = models.repeat(), ORDINARY / "repeat"
    save_model(copy.deepcopy(module), tmp_path / "step9.safetensors")
    (tmp_path / "step10.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    flags = f"--module={ORDINARY / 'models.py'}:repeat", f"--inputs={folder / 'inputs.txt'}"
    flags += (f"--longer={folder / 'longer.txt'}", "--pairs=48", "--sequences=200")
    files = sorted(tmp_path.glob("step*"))
    status, out, _ = cli("track", folder / "program.crasp", *files, *flags, "--out", tmp_path)
    assert status == 0 and "formed after step9 and by step10" in " ".join(out.split())
    (tmp_path / "grid.toml").write_text(
        f"[analyze]\nbrief = true\npairs = 48\nsequences = 200\n[[checkpoints]]\nmodel = 'step9*'\n"
        f"module = '{ORDINARY / 'models.py'}:repeat'\nprogram = '{folder / 'program.crasp'}'\n"
        f"inputs = '{folder / 'inputs.txt'}'\n"
    )
    table = sweep(tmp_path / "grid.toml", tmp_path / "sweep", jobs=1)
    assert table[["status", "verdict"]].values.tolist() == [["done", "disagrees"]]


def test_faults_are_named(cli, run, examples, example):
    program = example("bin_majority")
    for given, message in [
        ([], "no checkpoints"),
        (str(run[0]), "list of checkpoints"),
        ([run[0], run[0]], "given twice"),
        ([run[0], run[0].with_name("step7.pt")], "no model at"),
        ({"other": examples / "d2.pt", "own": run[-1]}, "cannot be a checkpoint of the same run"),
    ]:
        with pytest.raises(cm.CircuitMatchError, match=message):
            cm.track(given, program, settings=SMALL)
    status, _, error = cli("track", run[0], examples / "bin_majority.crasp")
    assert status == 2 and "track PROGRAM MODEL" in error


def test_the_labs_copying_checkpoints_show_pred_forming(shared, example):
    files = (shared / "data/models").glob("unique_copy_step*")
    small = cm.Settings(pairs=64, sequences=300)
    table = cm.track(files, example("unique_copy"), settings=small).table.query("step == 'PRED'")
    assert table.score.iloc[0] < 0.85 < 0.95 < table.score.iloc[-1]
    assert table.verdict.iloc[-1] == "implemented" != table.verdict.iloc[0]
