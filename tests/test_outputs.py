"""No command destroys a file of the user's, and each can be run again as it was."""

import shutil
import subprocess
import sys

import pytest

from circuitmatch.data import files
from circuitmatch.data.outputs import write_results

QUICK = "--brief", "--pairs", 32, "--sequences", 100, "--lengths", "1..8"


def test_train_and_compile_move_another_model_aside(cli, examples, tmp_path):
    out, truth = tmp_path / "m.pt", tmp_path / "t.json"
    for path in (out, truth):
        path.write_text("mine")
    for _ in range(2):
        status, _, said = cli("compile", examples / "d2.crasp", "--out", out, "--truth", truth)
    assert status == 0 and not said
    compiled = out.read_bytes()
    status, _, said = cli("train", "tomita1", "--out", out, "--steps", 1, "--max-length", 4)
    assert status == 0 and f"moved to {tmp_path / 'm.2.pt'}" in said
    kept = {x.name: x.read_bytes() for x in tmp_path.glob("*.?.*")}
    assert kept == {"m.1.pt": b"mine", "t.1.json": b"mine", "m.2.pt": compiled}


def test_a_report_replaces_only_what_is_still_ours(cli, examples, tmp_path):
    command = "analyze", examples / "bin_majority.pt", examples / "bin_majority.crasp", *QUICK
    (tmp_path / "report.html").write_text("my page")
    assert "report.1.html" in cli(*command, "--out", tmp_path)[2]
    (tmp_path / "tables/scores.csv").write_text("my edit")
    assert cli(*command, "--out", tmp_path, "--seed", 1)[2].count("was moved") == 1
    kept = {x.name: x.read_text() for x in tmp_path.rglob("*.?.*")}
    assert kept == {"report.1.html": "my page", "scores.1.csv": "my edit"}


def test_our_own_outdated_files_go_and_no_others(tmp_path):
    write_results(tmp_path, dict.fromkeys(["f/a", "f/b", "f/c", "top"], b"ours"), ["f"])
    for name in ("f/c", "f/d"):
        (tmp_path / name).write_text("mine")
    write_results(tmp_path, {"f/a": b"new"}, ["f"])
    left = {x.name: x.read_text() for x in (*tmp_path.glob("f/*"), tmp_path / "top")}
    assert left == {"a": "new", "c": "mine", "d": "mine", "top": "ours"}


def test_discover_keeps_an_edited_program(cli, examples, tmp_path):
    shutil.copy(examples / "d2.crasp", tmp_path / "program.crasp")
    assert cli("discover", examples / "bin_majority.pt", "--out", tmp_path, *QUICK)[0] == 0
    assert (tmp_path / "program.1.crasp").read_text() == (examples / "d2.crasp").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "compile program.crasp --out ./program.crasp",
        "compile program.crasp --out x --truth x",
        "compile program.crasp --out link.pt",
        "discover m.pt --from program.crasp --out .",
        "analyze m.pt program.crasp --hypothesis hypothesis.json --out .",
    ],
)
def test_an_output_that_is_also_an_input_is_an_error(command, cli, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(examples / "d2.crasp", "program.crasp")
    (tmp_path / "link.pt").symlink_to("program.crasp")
    status, _, error = cli(*command.split())
    assert status == 2 and "is an output and also" in error
    assert (tmp_path / "program.crasp").read_text() == (examples / "d2.crasp").read_text()


def test_a_rerun_removes_what_a_killed_process_left_aside(tmp_path, monkeypatch):
    code = (
        "import os, pathlib; from circuitmatch.data.files import write_atomically;"
        f"write_atomically({{pathlib.Path({str(tmp_path)!r}, 'a'): b'1'}}, lambda _: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    for name in (".b.4242.tmp", ".mine.4242.tmp"):
        (tmp_path / name).touch()
    monkeypatch.setattr(files, "_WRITING_SECONDS", 0)
    files.write_atomically({tmp_path / "b": b"2"})
    assert sorted(x.name for x in tmp_path.iterdir()) == [".mine.4242.tmp", "b"]


def test_a_slow_writer_loses_nothing_to_one_that_tidies_up(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WRITING_SECONDS", 0)
    contents = {tmp_path / "a": b"1", tmp_path / "b": b"2"}
    files.write_atomically(contents, lambda _: files.write_atomically({tmp_path / "c": b"3"}))
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"a": b"1", "b": b"2", "c": b"3"}
