import subprocess
import sys
import threading
import time

import pandas as pd
import pytest

import circuitmatch as cm
from circuitmatch.sweep import read_grid, read_results, sweep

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
