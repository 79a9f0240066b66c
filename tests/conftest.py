from pathlib import Path

import pytest

import circuitmatch as cm

ROOT = Path(__file__).parent.parent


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
