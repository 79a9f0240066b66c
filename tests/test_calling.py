"""Whatever a caller passes either works or raises `CircuitMatchError`."""

import os
import shutil
import subprocess
import sys
import tomllib
import warnings
import zipfile
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from packaging.requirements import Requirement

import circuitmatch as cm
from circuitmatch import patching, probes, sweep
from circuitmatch.compiler import Disguise, needed_tokens
from circuitmatch.plots import fonts
from circuitmatch.theory import regularizer
from circuitmatch.training import train
from tests.conftest import ROOT
from tests.models.styles import Rotary, made
from tests.models.tiny import strings

QUICK = {"pairs": 32, "sequences": 100, "brief": True}


@pytest.fixture(scope="module")
def calls(trained, example):
    """Public functions, each with arguments that work."""
    model, program = trained("bin_majority"), example("bin_majority")
    task = cm.tasks.get("bin_majority")
    batch = task.sample(8, (9, 9))
    shared = dict.fromkeys(("task", "inputs", "settings")) | {"model": model}
    analysis = shared | dict.fromkeys(("progress", "longer"))
    naming = dict.fromkeys(("vocab", "classes", "score", "where"))
    probing = {"model": model, "program": program, "batch": batch}
    return {
        cm.analyze: analysis | {"program": program},
        cm.validate: analysis | {"program": program, "hypothesis": {"C_1": ["L0H0"]}},
        cm.compare: analysis | {"programs": [program] * 2, "hypothesis": None},
        cm.discover: analysis | naming | dict.fromkeys(("start", "budget")),
        cm.describe_heads: shared | naming,
        cm.compile: {"program": program} | dict.fromkeys(("context", "disguise", "device")),
        cm.load_program: {"path": ""},
        cm.parse_program: {"source": "", "name": ""},
        cm.Settings: dict.fromkeys(vars(cm.Settings())),
        cm.Vocab.parse: {"text": ""},
        cm.Alignment.load: {"path": ""},
        cm.tasks.get: {"name": ""},
        cm.tasks.register: {"task": task},
        task.sample: {"n": 1, "lengths": None, "seed": 0},
        program.run: {"inputs": batch, "overrides": None},
        program.predict: {"batch": batch},
        probes.probe_data: probing | {"step": None, "site": "L0H0", "encoding": None},
        probes.probe_groups: probing | {"step": None},
        probes.probe_layers: probing | {"longer": None, "seed": 0},
        patching.sweep_sites: {"model": model, "base": batch, "source": batch}
        | {"at": batch.is_last, "metric": sum, "sites": None},
        Disguise: dict.fromkeys(vars(Disguise())),
        needed_tokens: {"program": program},
        sweep.sweep: dict.fromkeys(("jobs", "scheduler", "cell", "device", "progress"))
        | {"grid": "", "out": ""},
        sweep.read_grid: {"path": ""},
        sweep.read_results: {"folder": ""},
    }


def test_an_argument_of_a_wrong_type_is_named(calls):
    for function, arguments in calls.items():
        for name in arguments:
            with pytest.raises(cm.CircuitMatchError, match=f"^{name} must be .*, not <object"):
                function(**arguments | {name: object()})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sequences": 10**9}, "at most 1,000,000"),
        ({"seed": -1}, "at least 0"),
        ({"seed": 1.5}, "an integer"),
        ({"pairs": float("nan")}, "an integer"),
        ({"brief": "no"}, "True or False"),
        ({"lengths": (9, 1)}, "such as"),
        ({"lengths": range(1, 51)}, "a tuple"),
        ({"sead": 1}, "did you mean seed"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.analyze("none.pt", "none.crasp", settings=settings)


@pytest.mark.usefixtures("unrendered")
def test_numpy_numbers_a_dict_and_none_mean_what_they_say(trained, example, tmp_path):
    both = trained("bin_majority"), example("bin_majority")
    given = {name: np.array(x)[()] for name, x in QUICK.items()}
    given |= {"seed": np.int64(2**40), "lengths": np.array([1, 8])}
    result = cm.analyze(*both, settings=given, progress=None)
    usual = cm.analyze(*both, settings=cm.Settings(**QUICK, seed=2**40, lengths=(1, 8)))
    result.save(tmp_path)
    assert (tmp_path / "report.json").read_text() == usual.report.model_dump_json(indent=1) + "\n"
    assert cm.compile(both[1], np.int64(16), Disguise(seed=np.int64(1))).cfg.n_ctx == 16


def test_a_list_of_tokens_is_a_vocabulary(trained, examples):
    model, tokens = replace(trained("aastar"), vocab=None), list(trained("aastar").vocab.tokens)
    found = cm.discover(model, vocab=np.array(tokens), settings=QUICK, budget=np.float32(1))
    assert list(found.program.vocab.tokens) == tokens
    assert "--vocab 'a <bos> <sep> <eos> <pad>'" in found.result.report.command


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.usefixtures("unrendered")
def test_names_of_files_need_not_be_utf8(cli, examples, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9 'x'")
    folder.mkdir()
    model, program = (shutil.copy(examples / f"bin_majority.{x}", folder) for x in ("pt", "crasp"))
    other = shutil.copy(program, folder / os.fsdecode(b"\xff.crasp"))
    flags = ["--brief", "--pairs", 32, "--out", folder]
    for name, lengths in (("inputs", (1, 8)), ("longer", (12, 16))):
        batch = cm.tasks.get("bin_majority").sample(150, lengths)
        (folder / name).write_text("\n".join(" ".join(batch.tokens(n)) for n in range(150)))
        flags += [f"--{name}", folder / name]
    assert cli("compare", model, program, other, *flags)[0] == 0
    report = cm.Alignment.load(next(folder.glob("?-bin_majority"))).report
    assert report.model.name.endswith(r"caf\xe9 'x'/bin_majority.pt")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {report.command}"])
    assert os.fsencode(folder / "longer") in words.splitlines()


@pytest.mark.parametrize("letter", ["多", "ᵫ", "𝒜"])
def test_a_step_may_have_letters_that_the_font_lacks(letter, trained, example):
    program = cm.parse_program(example("bin_majority").source.replace("C_1", letter))
    result = cm.analyze(trained("bin_majority"), program, settings=QUICK)
    figure = Figure()
    left, right = figure.subplots(1, 2)
    result.plot_alignment(ax=left)
    result.plot_circuit(ax=right)
    with warnings.catch_warnings(action="error"):
        figure.draw_without_rendering()
    assert any(fonts.drawable(letter) in x.get_text() for x in left.get_yticklabels())


def test_a_letter_that_no_font_has_is_written_as_its_code_point():
    assert fonts.drawable("é\U0010fffd") == "é[U+10FFFD]"


def test_examples_are_copied_or_it_is_an_error(cli, examples, tmp_path, monkeypatch):
    assert cli("examples", tmp_path / "a")[0] == 0
    assert (tmp_path / "a/d2.pt").read_bytes() == (examples / "d2.pt").read_bytes()
    monkeypatch.setattr("circuitmatch.cli.reading._EXAMPLES", [tmp_path / "none"])
    status, _, error = cli("examples", tmp_path / "b")
    assert status == 2 and "no examples" in error


@pytest.mark.slow
def test_the_wheel_has_the_examples_with_no_symlink(tmp_path):
    junk = shutil.ignore_patterns("__pycache__")
    for name in ("circuitmatch", "examples"):
        assert not any(x.is_symlink() for x in (ROOT / name).rglob("*"))
        shutil.copytree(ROOT / name, tmp_path / name, ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = (x for x in tmp_path.glob("*/**/*") if x.is_file())
    wanted = {x.relative_to(tmp_path).as_posix() for x in files}
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        names = {x for x in wheel.namelist() if x.startswith("circuitmatch/")}
    assert {x.replace("circuitmatch/examples/", "examples/") for x in names} == wanted


def test_training_takes_names_paths_dicts_and_none(examples):
    recipe = {"steps": np.int64(1), "max_length": 4, "eval_size": 8}
    assert train("bin_majority", recipe, "cpu", None).task == "bin_majority"
    assert train(examples / "d2.crasp", recipe, "cpu").training["steps_taken"] == 1
    with pytest.raises(cm.CircuitMatchError, match="lr must be at most"):
        train("bin_majority", recipe | {"lr": float("inf")})


@pytest.mark.parametrize("default", ["float64", "a GPU"])
def test_torchs_defaults_make_no_difference(default, examples, small):
    def figures():
        checkpoint = train("bin_majority", {"steps": 2, "max_length": 4, "eval_size": 8}, "cpu")
        model = cm.load_model(module, "cpu")
        found = [checkpoint.training["loss"], model.run(strings(0)).logits.tolist()]
        model = cm.load_model(examples / "bin_majority.pt", "cpu")
        result = cm.analyze(model, examples / "bin_majority.crasp", settings=small)
        return [*found, result.steps.score.tolist(), regularizer(model).total]

    module = made(Rotary)
    wanted = figures()
    with ExitStack() as stack:
        if default == "float64":
            stack.callback(torch.set_default_dtype, torch.float32)
            torch.set_default_dtype(torch.float64)
        else:
            # Tensors there have no values, so any that was made there would be an error.
            stack.enter_context(torch.device("meta"))
        assert figures() == wanted
        assert torch.zeros(1).dtype == torch.float64 or torch.zeros(1).is_meta


@pytest.mark.parametrize(
    ("name", "tried", "ruled_out"),
    [("numpy", "2.0.1", "2.0.0"), ("typer", "0.18.0", "0.16.0"), ("torch", "2.14.1", "2.15.0")],
)
def test_the_bounds_rule_out_versions_that_fail_or_were_never_tried(name, tried, ruled_out):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (x.specifier for x in map(Requirement, listed) if x.name == name)
    assert tried in allowed and ruled_out not in allowed
