import json
import os
import subprocess
import sys

import pytest

import circuitmatch as cm


def test_run_prints_json(cli, examples):
    status, out, _ = cli("run", examples / "bin_majority.crasp", "<bos> 1 1", "--json")
    (result,) = json.loads(out)
    assert (status, result["accepts"], result["steps"]["C_1"]) == (0, True, [0, 1, 2])


def test_run_traces_families(cli, examples):
    _, out, _ = cli("run", examples / "unique_copy.crasp", "<bos> 5 9 <sep> 5 9", "--trace")
    assert "PRED[a]" in out and "predicts {} 9 <eos>" in out


def test_run_does_not_import_torch(examples):
    code = (
        "import sys; from circuitmatch.cli import app;"
        f"app(['run', {str(examples / 'd2.crasp')!r}, 'a b'], standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.usefixtures("unrendered")
def test_train_then_analyze_a_file_of_inputs(cli, examples, tmp_path):
    model, inputs = tmp_path / "m.pt", tmp_path / "inputs.txt"
    status, out, _ = cli("train", "bin_majority", "--out", model, "--steps", 2, "--max-length", 9)
    assert status == 0 and "has not learnt" in out
    batch = cm.tasks.get("bin_majority").sample(150, (1, 9))
    inputs.write_text("\n".join(" ".join(batch.tokens(n)) for n in range(len(batch))))
    program = examples / "bin_majority.crasp"
    status, out, _ = cli("analyze", model, program, "--inputs", inputs, "--out", tmp_path / "out")
    assert status == 0 and "Verdict: disagrees" in out
    assert json.loads((tmp_path / "out/report.json").read_text())["inputs"]["source"] == "file"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("analyze {e}/aastar.crasp {e}/aastar.pt", "the order is: analyze MODEL PROGRAM"),
        ("analyze {t}/none.pt {e}/aastar.crasp", "there is no model at"),
        ("analyze {t}/cut.pt {e}/aastar.crasp", "truncated"),
        ("analyze {e}/aastar.pt {t}/none.crasp", "cannot read the program"),
        ("analyze {e}/bin_majority.pt {e}/bin_majority.crasp --task d2", "trained on bin_majority"),
        ("analyze {e}/aastar.pt {e}/d2.crasp --inputs {t}/few.txt", "has 6 tokens"),
        ("analyze {e}/aastar.pt {e}/aastar.crasp --inputs {t}/few.txt", "too few inputs"),
        ("analyze {e}/aastar.pt {e}/aastar.crasp --inputs {t}/odd.txt", "line 2: the token z"),
        (
            "analyze {e}/aastar.pt {e}/aastar.crasp --inputs {t}/long.txt",
            "line 1 has 201 tokens, and the model's context is 152",
        ),
        ("analyze {e}/aastar.pt {e}/aastar.crasp --device tpu", "not a device"),
        ("analyze {e}/aastar.pt {e}/aastar.crasp --out {t}/few.txt/out", "cannot write"),
        ("analyze {t}/lfs.pt {e}/aastar.crasp", "git lfs pull"),
        ("compare {e}/aastar.pt {e}/aastar.crasp", "at least two programs"),
        ("compile {e}/unique_copy.crasp --out {t}/m.pt", "limit is 4,096"),
        ("tasks parity", "remainder of a count"),
        ("sweep {t}/few.txt --out {t}/out", "is not TOML"),
        ("run {e}/aastar.crasp", "give either tokens or --inputs"),
        ("train nothing --out {t}/m.pt", "no built-in task"),
    ],
)
def test_bad_input_exits_2_with_its_cause(cli, examples, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    (tmp_path / "cut.pt").write_bytes((examples / "aastar.pt").read_bytes()[:999])
    for name, text in {"few": "<bos> a a", "odd": "a\na z", "long": "a " * 200}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    status, out, error = cli(*(word.format(e=examples, t=tmp_path) for word in command.split()))
    assert (status, out) == (2, "")
    assert cause in error and error.count("error:") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("analyze {0}/aastar.pt {0}/aastar.crasp --pairs 5000000", "pairs must be at most"),
        ("train tomita1 --batch-size 5000000", "batch_size must be at most"),
        ("train tomita1 --d-model 4000000", "weights, and the limit is"),
    ],
)
def test_sizes_in_the_millions_are_refused(command, cause, cli, examples, tmp_path):
    status, _, error = cli(*command.format(examples).split(), "--out", tmp_path / "x")
    assert status == 2 and cause in error


def test_too_few_pairs_are_named_as_the_cause(trained, example):
    settings = cm.Settings(pairs=16, sequences=300, brief=True)
    steps = cm.analyze(trained("bin_majority"), example("bin_majority"), settings=settings).steps
    assert steps.verdict["C_1"] == "untestable" and "more pairs" in steps.reason["C_1"]


def test_a_console_that_lacks_a_tokens_letters(tmp_path):
    (tmp_path / "p.crasp").write_text("A := Q[φ]", encoding="utf-8")
    command = [sys.executable, "-m", "circuitmatch", "run", tmp_path / "p.crasp", "φ", "--trace"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0 and rb"accept: \u03c6" in done.stdout
