import gc
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import circuitmatch as cm
from circuitmatch.cli import main

ROOT = Path(__file__).parent.parent


def slow(*values):
    """Values of a parametrized test that only `make test-all` runs."""
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


def pytest_collection_finish():
    # The collector would otherwise walk all of PyTorch and transformers, time after time.
    gc.freeze()


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture(scope="session")
def example(examples):
    return lambda name: cm.load_program(examples / f"{name}.crasp")


@pytest.fixture(scope="session")
def shared():
    """The lab's checkpoints have no licence, so they are read from beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the lab's checkpoints are not here")
    return folder


@pytest.fixture(scope="session")
def trained(examples):
    """The example checkpoints, each loaded once."""
    return cache(lambda name: cm.load_model(examples / f"{name}.pt", "cpu"))


@pytest.fixture(scope="session")
def small():
    return cm.Settings(pairs=160, sequences=384, lengths=(1, 16), brief=True)


@pytest.fixture(scope="session")
def analysed(trained, example, small):
    """Small analyses of the example checkpoints, each made once."""
    # Notebooks often turn gradients off, and the search for subspaces needs them.
    return cache(
        torch.no_grad()(
            lambda model, program=None: cm.analyze(
                trained(model), example(program or model), settings=replace(small, brief=False)
            )
        )
    )


@pytest.fixture
def unrendered(monkeypatch):
    """For tests that look at no figure: they are still drawn, and saved as empty files."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process: exit status, stdout, stderr."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["circuitmatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
