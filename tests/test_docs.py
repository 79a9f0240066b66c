"""The notebooks, and the commands and code that the docs show."""

import doctest
import inspect
import re
import shlex
import shutil
from dataclasses import replace
from glob import glob
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import circuitmatch as cm
from analyses import manual
from circuitmatch.cli import app
from circuitmatch.training import Recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Smaller than the docs' own settings, which the rest of each command keeps.
QUICK = {"train": "--steps 40", "sweep": "--cell 0"}
QUICK |= dict.fromkeys(
    ("analyze", "compare", "discover", "repair", "track"), "--brief --pairs 32 --sequences 100"
)
QUICK["discover"] += " --budget 2"


@pytest.mark.slow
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
    assert "DEPTH at L0H0: " in shown
    assert "image/png" in shown and "tomita4.crasp fits better than window" in shown


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
@pytest.mark.usefixtures("unrendered")
def test_a_page_runs_and_its_links_lead_somewhere(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("circuitmatch.tasks.registry._own", {})
    # No flag sets how many inputs a trained model is measured on.
    filled = Recipe.filled
    monkeypatch.setattr(Recipe, "filled", lambda x, *rest: filled(replace(x, eval_size=8), *rest))
    monkeypatch.setattr("circuitmatch.mending.remedies._STEPS", 100)
    monkeypatch.setattr("circuitmatch.mending.remedies._MOST_STEPS", 300)
    text, names = page.read_text(), {}
    for kind, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if kind == "python":
            exec(code, names)
        elif kind == "crasp":
            cm.parse_program(code)
            for name in re.findall(r"\A// (\w+\.crasp)", code):
                Path(name).write_text(code)
        elif kind == "toml":
            Path("grid.toml").write_text(code)
            assert cli("sweep", "grid.toml", "--out", "out", "--list")[0] == 0
        for folder in re.findall(r"^cd (.*)", code, re.M) if kind == "sh" else []:
            monkeypatch.chdir(folder)
            monkeypatch.syspath_prepend(Path.cwd())
        for line in re.findall(r"^circuitmatch (.*)", code, re.M) if kind == "sh" else []:
            words = [y for x in shlex.split(line, comments=True) for y in glob(x) or [x]]
            status, _, error = cli(*words, *QUICK.get(words[0], "").split())
            assert status == 0, error
    for link, part in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if part else [""]
        assert part in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def test_the_reference_is_that_of_the_docstrings():
    assert manual.PAGE.read_text() == manual.page(), "run python -m analyses.manual"


def test_each_public_function_has_its_parameters_and_a_true_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("circuitmatch.tasks.registry._own", {})
    runner = doctest.DocTestRunner()
    for package, name, value in (x for x in manual.public() if inspect.isfunction(x[2])):
        text, module = inspect.getdoc(value), import_module(package)
        listed = re.findall(r"\w+", " ".join(re.findall(r"^\S.*(?=\n    )", text, re.M)))
        assert {*inspect.signature(value).parameters} <= {*listed}, name
        assert "Returns\n" in text and ">>> " in text, name
        names = {x: getattr(module, x) for x in module.__all__} | {"cm": cm}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, None))
    assert runner.tries > 40 and not runner.failures


def test_the_examples_are_copied_and_a_changed_one_is_kept(cli, examples, tmp_path):
    (tmp_path / "d2.crasp").write_text("mine")
    assert cli("examples", tmp_path)[0] == 0
    assert (tmp_path / "d2.1.crasp").read_text() == "mine"
    assert (tmp_path / "d2.pt").read_bytes() == (examples / "d2.pt").read_bytes()


def test_each_commands_help_has_an_example(cli):
    for name in (x.callback.__name__ for x in app.registered_commands):
        assert f"Example: circuitmatch {name}" in cli(name, "--help")[1]
