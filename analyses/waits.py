"""What a user waits for: whole analyses, and how their time and memory grow."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import circuitmatch as cm
from analyses.discovery import PUBLISHED
from analyses.running import Row
from analyses.timing import peak_memory, timed
from circuitmatch import training

EXAMPLES = Path(__file__).parent.parent / "examples"
DEMO = EXAMPLES / "unique_copy.pt", EXAMPLES / "unique_copy.crasp"
_BOTH = EXAMPLES.parent / "tests" / "data" / "ordinary" / "both"
TWELVE_HEADS = (
    _BOTH / "model.safetensors",
    _BOTH / "program.crasp",
    f"--module={_BOTH.parent / 'models.py'}:both",
    f"--inputs={_BOTH / 'inputs.txt'}",
)
SEQUENCES, FILE_LINES = 2_048, 10_000
CHECKPOINTS = {
    **PUBLISHED,
    **{f"unique_copy_step{x}": "unique_copy" for x in (1100, 1200)},
    "interleave_fails": "bin_majority_interleave",
}
SORTER = Path("out") / "sort.pt"
SORTING = training.Recipe(layers=1, heads=1, d_model=256, lr=1e-3, steps=3_000, batch_size=32)
_A_PASS = 64
_MAJORITY = """
vocab 0 1 <bos> <sep> <eos> <pad>
task bin_majority
ONES  := #[j <= i] Q_1
ZEROS := #[j <= i] Q_0
D0    := ONES - ZEROS
{0}
predict 1 when D{1} > {2}
predict 0 when D{1} <= {2}
score token where Q[<sep>]
"""


def analysis(folder: Path, task: str, device: str) -> Row:
    """Against one TransformerLens pass over as many inputs, each padded to the longest."""
    model, program = cm.load_model(folder, device), cm.tasks.get(task).program
    program = program or cm.load_program(EXAMPLES / f"{task}_window.crasp")
    batch = cm.tasks.get(task).sample(SEQUENCES)
    rows = [torch.from_numpy(batch.vocab.id_array[batch.row(n)]) for n in range(len(batch))]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    pass_s, _ = timed(lambda: [model.bridge(x).shape for x in ids.split(_A_PASS)])
    ours_s, result = timed(lambda: cm.analyze(model, program))
    return {
        "pass_s": pass_s,
        "ours_s": ours_s,
        "passes": ours_s / pass_s,
        "verdict": result.verdict,
    }


def sorting(device: str) -> Row:
    """A model of the size of the lab's, which is trained once."""
    if not SORTER.exists():
        SORTER.parent.mkdir(exist_ok=True)
        with torch.enable_grad():
            training.train(cm.tasks.get("sort"), SORTING, device).save(SORTER)
    return analysis(SORTER, "sort", device)


def steps(device: str) -> Row:
    """One model against a program of 3 steps, and one of 30 that all lead to the output."""
    model, seconds = cm.load_model(EXAMPLES / "bin_majority.pt", device), []
    for size in (3, 30):
        chain = [f"D{k + 1} := D{k} + {1 + k % 3}" for k in range(size - 3)]
        limit = sum(1 + k % 3 for k in range(size - 3))
        program = cm.parse_program(_MAJORITY.format("\n".join(chain), len(chain), limit))
        seconds.append(timed(partial(cm.analyze, model, program))[0])
    return {"seconds": seconds, "time_growth": seconds[1] / seconds[0]}


def growth(what: str, device: str) -> Row:
    """The demo with ten times the sequences, pairs or file. Each run has a process of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        runs = []
        for times in (1, 10):
            settings = cm.Settings(
                sequences=SEQUENCES * (times if what == "sequences" else 1),
                pairs=256 * (times if what == "pairs" else 1),
            )
            path = _written(Path(folder, "inputs.txt"), times) if what == "file" else None
            work = partial(_measured, settings, path, device, torch.get_num_threads())
            runs.append(pool.submit(work).result())
    (small, large), memory = zip(*runs, strict=True)
    ratios = {"time_growth": large / small, "memory_growth": memory[1] / memory[0]}
    return {"seconds": [small, large], "peak_kb": list(memory), **ratios}


def process(arguments: Sequence[str | Path], device: str) -> Row:
    """An analysis from the command line, figures included, against a bare import."""
    run = partial(subprocess.run, check=True, capture_output=True)
    import_s, _ = timed(lambda: run([sys.executable, "-c", "import torch, transformer_lens"]))
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("circuitmatch"), "analyze", *arguments]
        ours_s, _ = timed(lambda: run([*command, "--out", folder, "--device", device]))
    return {"import_s": import_s, "ours_s": ours_s, "imports": ours_s / import_s}


def _written(path: Path, times: int) -> Path:
    batch = cm.tasks.get("unique_copy").sample(FILE_LINES * times)
    path.write_text("".join(" ".join(batch.tokens(n)) + "\n" for n in range(len(batch))))
    return path


def _measured(
    settings: cm.Settings, inputs: Path | None, device: str, threads: int
) -> tuple[float, float]:
    torch.set_num_threads(threads)
    model, start = cm.load_model(DEMO[0], device), time.perf_counter()
    cm.analyze(model, DEMO[1], inputs=inputs, settings=settings)
    return time.perf_counter() - start, peak_memory()
