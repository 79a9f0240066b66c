"""Analyse the checkpoints of lacoco-lab/decompiling_transformers, and print a Markdown table.

    python -m analyses.reference MODELS [--from-file] [--seed N] [--out DIR]

MODELS is a folder with one Hugging Face folder for each model named below.
"""

import argparse
import tempfile
import time
from pathlib import Path

import circuitmatch as cm

EXAMPLES = Path(__file__).parent.parent / "examples"
FILE_SEQUENCES = 1_000

CASES = [
    ("unique_copy", "unique_copy"),
    ("unique_copy", "unique_copy_two_back"),
    ("unique_copy_step1100", "unique_copy"),
    ("bin_majority", "bin_majority"),
    ("majority", "majority"),
    ("aastar", "aastar"),
    ("d2", "d2"),
    ("d4", "d4"),
    ("tomita4", "tomita4"),
]


def write_inputs(task: str, path: Path, seed: int) -> Path:
    """A file as a user would give it: independent samples, and no word of the task."""
    batch = cm.tasks.get(task).sample(FILE_SEQUENCES, seed=seed + 1)
    path.write_text("".join(" ".join(batch.tokens(n)) + "\n" for n in range(len(batch))))
    return path


def describe(result: cm.Alignment) -> str:
    parts = []
    for step in result.report.steps:
        place = f" at {'+'.join(step.sites)}" if step.sites else ""
        score = "" if step.score is None else f" {step.score:.2f} ({step.control:.2f})"
        parts.append(f"{step.name} {step.verdict}{place}{score}")
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--from-file", action="store_true", help="use inputs files, not the tasks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep each report in this folder")
    options = parser.parse_args()
    print("| model | program | verdict | agreement | steps: score (control) | seconds |")
    print("|---|---|---|---|---|---|")
    for model, name in CASES:
        program = cm.load_program(EXAMPLES / f"{name}.crasp")
        with tempfile.TemporaryDirectory() as folder:
            inputs = None
            if options.from_file and program.task:
                inputs = write_inputs(program.task, Path(folder, "inputs.txt"), options.seed)
            start = time.perf_counter()
            settings = cm.Settings(seed=options.seed)
            result = cm.analyze(options.models / model, program, inputs=inputs, settings=settings)
        seconds = time.perf_counter() - start
        if options.out:
            result.save(options.out / f"{model}-{name}")
        agreement = result.report.behaviour.agreement
        print(
            f"| {model} | {name} | {result.verdict} | {agreement:.3f} | {describe(result)} "
            f"| {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
