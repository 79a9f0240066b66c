import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import pandas as pd
import pytest

import circuitmatch as cm
from circuitmatch.errors import Notice
from circuitmatch.sweep import read_grid, read_results, sweep
from tests.conftest import ROOT

TRAIN = "[[train]]\ntask = 'bin_majority'\nmax_length = 8\neval_size = 50\n"
OWN_TASK = """import dataclasses, circuitmatch
own = dataclasses.replace(circuitmatch.tasks.get("bin_majority"), name="own")"""


@pytest.fixture
def grid(tmp_path):
    def write(text):
        (tmp_path / "grid.toml").write_text(text)
        return tmp_path / "grid.toml"

    return write


def test_a_failed_cell_is_recorded_and_a_rerun_skips_the_rest(grid, examples, tmp_path, cli):
    path = grid(
        f"[analyze]\nbrief = true\npairs = 32\n{TRAIN}steps = 4\nsnapshot_every = 2\n"
        f"[[checkpoints]]\nmodel = ['late.pt', '{examples / 'bin_majority.pt'}']"
    )
    status, out, _ = cli("sweep", path, "--out", tmp_path / "out", "--jobs", 1)
    table = pd.read_csv(tmp_path / "out/results.csv")
    assert status == 0 and "no model at" in out
    assert table.status.tolist() == ["done", "done", "failed", "done"]
    assert (
        table.positions[0] == "ape"
        and table.step[:2].tolist() == [2, 4]
        and table.agreement[3] == 1
    )
    stamps = {x: x.stat().st_mtime_ns for x in (tmp_path / "out/cells").glob("bin*/*.*")}
    (tmp_path / "late.pt").write_bytes((examples / "bin_majority.pt").read_bytes())
    assert set(sweep(path, tmp_path / "out", jobs=1).status) == {"done"}
    assert stamps and stamps == {x: x.stat().st_mtime_ns for x in stamps}


@pytest.mark.slow
def test_one_cell_at_a_time_gives_what_local_processes_do(grid, tmp_path):
    path = grid(f"analyze = false\n{TRAIN}steps = 3\nseed = [0, 1]")
    assert sweep(path, tmp_path / "a", cell=1).status.tolist() == ["pending", "done"]
    sweep(path, tmp_path / "a", cell=0)
    pd.testing.assert_frame_equal(
        read_results(tmp_path / "a"), sweep(path, tmp_path / "b", jobs=2), rtol=1e-3
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{TRAIN}sead = 1", "did you mean seed"),
        (f"{TRAIN}steps = 'many'", "steps: Input should be a valid integer"),
        (f"{TRAIN}heads = 3", "does not divide"),
        ("[[checkpoints]]\ntask = 'd2'", "needs a model"),
        (f"{TRAIN}{TRAIN}seed = []", "leaves no cell"),
        ("format = 2", "has format 2"),
        ("", "has no cells"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(grid, text, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        read_grid(grid(text))


@pytest.mark.slow
def test_a_cluster_finishes_after_a_worker_is_killed(grid, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    path, out = (
        grid(f"analyze = false\n{TRAIN}steps = 100\nsnapshot_every = 50\nseed = [0, 1, 2, 3]"),
        tmp_path / "out",
    )
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=0, **local) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--no-nanny", "--nthreads", "1", "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        unfinished = []

        def kill_midway():
            while not list(out.glob("cells/*/step*.pt")) and workers[0].poll() is None:
                time.sleep(0.01)
            workers[0].kill()
            unfinished.append(4 - len(list(out.glob("cells/*/result.json"))))

        try:
            cluster.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill_midway, daemon=True).start()
            table = sweep(path, out, scheduler=cluster.scheduler_address, device="cpu")
            # The workers were started without this file of tasks.
            (tmp_path / "own.py").write_text(OWN_TASK)
            monkeypatch.setattr("circuitmatch.tasks.registry._own", {})
            monkeypatch.setenv("CIRCUITMATCH_TASKS", str(tmp_path / "own.py"))
            path = grid(f"analyze = false\n{TRAIN.replace('bin_majority', 'own')}steps = 1")
            own = sweep(path, tmp_path / "own", scheduler=cluster.scheduler_address, device="cpu")
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert unfinished[0] > 0
    assert table.status.tolist() == ["done"] * 8 and own.status.tolist() == ["done"]


def test_a_mistyped_folder_is_not_sought_on_the_hub(grid, tmp_path):
    (tmp_path / "models").mkdir()
    table = sweep(grid('[[checkpoints]]\nmodel = "models/typo"'), tmp_path / "out")
    assert "no such file or folder" in table.error[0]


def test_cells_that_differ_only_in_longer_or_label_are_both_kept(grid):
    table = "[[checkpoints]]\nmodel = 'm.pt'\n"
    (alone,) = read_grid(grid(table * 2))
    cells = read_grid(grid(f"{table}label = ['a', 'b']\nlonger = ['x.txt', 'y.txt']"))
    assert len({x.name for x in cells}) == 4 and cells[0].name == alone.name


@pytest.fixture
def quick(grid, monkeypatch):
    """Writes a grid whose cells only record the seed of their analysis."""

    def measure(cell, model, row):
        row["seed"] = cell.settings.seed

    monkeypatch.setattr("circuitmatch.sweep.cell._measure", measure)
    monkeypatch.setattr("circuitmatch.sweep.cell.load_model", lambda *_, **__: None)
    return lambda models, seed=0: grid(f"[analyze]\nseed={seed}\n[[checkpoints]]\nmodel={models}")


@pytest.mark.filterwarnings("error")
def test_a_table_that_only_grows_gets_no_backup(quick, tmp_path):
    for cell in (1, 0, 0):
        sweep(quick(["a", "b"]), tmp_path / "out", cell=cell)
    assert len(sweep(quick(["c", "a", "b"]), tmp_path / "out", jobs=1)) == 3
    assert [x.name for x in (tmp_path / "out").glob("*.csv")] == ["results.csv"]


@pytest.mark.parametrize("change", ["column", "empty column", "entry", "encoding", "grid"])
def test_a_table_that_would_be_lost_gets_a_backup(change, quick, tmp_path):
    path, table = tmp_path / "out/results.csv", sweep(quick(["a", "b"]), tmp_path / "out", jobs=1)
    edits = {"column": {"mine": 1}, "empty column": {"mine": ""}, "entry": {"label": "mine"}}
    encoding = "utf-16" if change == "encoding" else "utf-8"
    table.assign(**edits.get(change, {})).to_csv(path, index=False, encoding=encoding)
    before = path.read_bytes()
    with pytest.warns(Notice, match="results.1.csv"):
        sweep(quick(["c"] if change == "grid" else ["a", "b"]), path.parent, jobs=1)
    assert (tmp_path / "out/results.1.csv").read_bytes() == before != path.read_bytes()


@pytest.mark.filterwarnings("ignore:The earlier")
@pytest.mark.parametrize("change", ["settings", "file"])
def test_results_of_other_settings_or_files_are_pending(change, quick, tmp_path):
    (tmp_path / "b.pt").write_text("old")
    sweep(quick(["a.pt", "b.pt"]), tmp_path / "out", jobs=1)
    if change == "file":
        (tmp_path / "b.pt").write_text("newer")
    path = quick(["a.pt", "b.pt"], seed=int(change == "settings"))
    sweep(path, tmp_path / "out", cell=0)
    assert read_results(tmp_path / "out").status.tolist() == ["done", "pending"]
    assert sweep(path, tmp_path / "out", cell=1).status.tolist() == ["done", "done"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("start", "key"), [("analyze = false", "388c9d16a2"), ("", "09c8a27bea")])
def test_a_folder_of_the_first_release_resumes(start, key, grid, tmp_path, monkeypatch):
    """The name and the keys are those that the first release gives this cell."""
    name, stored = "bin_majority-ape-0-1884496902", "bin_majority-ape-0-f52774fc17"
    out = shutil.copytree(ROOT / "tests/data/format1/sweep", tmp_path / "out")
    for path in (*out.rglob("*.json"), out / "results.csv"):
        path.write_text(path.read_text().replace(stored, name).replace("ecae3e9508", key))
    (out / "cells" / stored).rename(out / "cells" / name)
    monkeypatch.setattr("circuitmatch.sweep.workers.run_cell", None)
    recipe = "layers = 1\nheads = 1\nd_model = 4\nmax_length = 4\nsteps = 2\neval_size = 20"
    path = grid(f"{start}\n[[train]]\ntask = 'bin_majority'\n{recipe}")
    assert sweep(path, out).status.tolist() == ["done"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
@pytest.mark.parametrize("is_killed", [False, True], ids=["ctrl-c", "killed"])
def test_workers_end_with_the_sweep(is_killed, grid, tmp_path):
    path = grid(f"analyze = false\n{TRAIN}snapshot_every = 5\nlr = 1e-9\nseed = [0, 1, 2, 3]")
    command = [
        sys.executable,
        "-m",
        "circuitmatch",
        "sweep",
        path,
        "--out",
        tmp_path,
        "--jobs",
        "2",
    ]
    # Tests that are run in the background would hand down an ignored Ctrl-C.
    heeding = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    parent = subprocess.Popen(
        command, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=heeding
    )
    try:
        while parent.poll() is None and not list(tmp_path.glob("cells/*/step*.pt")):
            time.sleep(0.05)
        if is_killed:
            parent.kill()
        else:
            os.killpg(parent.pid, signal.SIGINT)
        # The workers share this pipe, so it ends only when they all have.
        parent.communicate(timeout=120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode != 0 and 1 <= len(list(tmp_path.glob("cells/*"))) <= 2
    assert set(read_results(tmp_path).status) == {"pending"}


def test_a_grid_varies_the_positions(grid, tmp_path):
    lines = 'task = "bin_majority"\npositions = ["rope", "alibi"]\nsteps = 2\nmax_length = 4'
    table = sweep(grid(f"analyze = false\n[[train]]\n{lines}\neval_size = 8"), tmp_path, jobs=1)
    assert table.positions.tolist() == ["rope", "alibi"] and {*table.status} == {"done"}
    assert (table.R_position_attention > 0).tolist() == [False, True]
    assert (table.shift_logits < 1e-4).all()
