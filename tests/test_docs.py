"""The notebooks, and the commands and code that the docs show."""

import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import circuitmatch as cm
from circuitmatch.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Smaller than the docs' own settings, which the rest of each command keeps.
QUICK = {"train": "--steps 40", "sweep": "--cell 0"}
QUICK |= dict.fromkeys(("analyze", "compare", "discover"), "--brief --pairs 32 --sequences 200")


def test_the_notebooks_run():
    """In one kernel, since the imports take longer than the cells."""
    paths = sorted((ROOT / "examples/notebooks").glob("*.ipynb"))
    forget = nbformat.v4.new_code_cell("%reset -f")
    cells = [cell for path in paths for cell in (*nbformat.read(path, 4).cells, forget.copy())]
    for number, cell in enumerate(cells):
        cell["id"] = str(number)
    whole = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(whole, resources={"metadata": {"path": paths[0].parent}}).execute()
    shown = str([cell.outputs for cell in whole.cells if cell.cell_type == "code"])
    assert len(paths) == 4 and "'intact': 99" in shown and "'erased': 99" not in shown
    assert "DEPTH at L0H0. With" in shown
    assert "image/png" in shown and "tomita4.crasp fits better than window" in shown


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("circuitmatch.tasks.registry._own", {})
    text, names = page.read_text(), {}
    for kind, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if kind == "python":
            exec(code, names)
        elif kind == "crasp":
            cm.parse_program(code)
        elif kind == "toml":
            Path("grid.toml").write_text(code)
            assert cli("sweep", "grid.toml", "--out", "out", "--list")[0] == 0
        for line in re.findall(r"^circuitmatch (.*)", code, re.M) if kind == "sh" else []:
            words = shlex.split(line, comments=True)
            status, _, error = cli(*words, *QUICK.get(words[0], "").split())
            assert status == 0, error
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_each_commands_help_has_an_example(cli):
    for name in (x.callback.__name__ for x in app.registered_commands):
        assert f"Example: circuitmatch {name}" in cli(name, "--help")[1]
