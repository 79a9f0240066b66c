"""Analyse trained models whose mechanism is known, with several seeds, and print a table.

    python -m analyses.reference MODELS [--seeds N] [--only MODEL ...] [--out TABLE.csv]

MODELS has a Hugging Face folder for each checkpoint of lacoco-lab/decompiling_transformers that
is named below. Each is analysed on its task with every seed, and once on a file of inputs.
"""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

import circuitmatch as cm
from analyses.running import RESULTS, Row, run_all

ROOT = Path(__file__).parent.parent
OWN = ROOT / "tests" / "data" / "own"
FILE_SEQUENCES = 1_000

CASES = [
    ("d2", "d2"),
    ("d2", "d2_parity"),
    ("d4", "d4"),
    ("tomita2", "tomita2"),
    ("tomita4", "tomita4"),
    ("aastar", "aastar"),
    ("012_0_2", "012_0_2_window"),
    ("bin_majority", "bin_majority"),
    ("majority", "majority"),
    ("interleave_generalizes", "bin_majority_interleave"),
    ("interleave_fails", "bin_majority_interleave"),
    ("unique_copy", "unique_copy"),
    ("unique_copy", "unique_copy_two_back"),
    *((f"unique_copy_step{step}", "unique_copy") for step in (1100, 1200, 1400)),
    ("lead", "program"),
    ("abc", "program"),
]


@dataclass(frozen=True)
class Run:
    model: Path
    program: str
    seed: int
    from_file: bool


def write_inputs(task: str, path: Path, seed: int) -> Path:
    """A file as a user would give it: independent samples, and no word of the task."""
    batch = cm.tasks.get(task).sample(FILE_SEQUENCES, seed=seed + 1)
    path.write_text("".join(" ".join(batch.tokens(n)) + "\n" for n in range(len(batch))))
    return path


def analyse(runs: list[Run], number: int) -> list[Row]:
    run = runs[number]
    paths = (folder / f"{run.program}.crasp" for folder in (run.model, ROOT / "examples"))
    path = next((x for x in paths if x.exists()), None) or cm.tasks.get(run.program).program_path
    assert path
    program = cm.load_program(path)
    with tempfile.TemporaryDirectory() as folder:
        inputs = None if program.task else run.model / "inputs.txt"
        if run.from_file and program.task:
            inputs = write_inputs(program.task, Path(folder, "inputs.txt"), run.seed)
        settings = cm.Settings(seed=run.seed, brief=True)
        report = cm.analyze(run.model, program, inputs=inputs, settings=settings).report
    about = {"model": run.model.name, "program": run.program, "seed": run.seed}
    about |= {"inputs": report.inputs.source, "verdict": report.verdict}
    return [
        about
        | {"agreement": report.behaviour.agreement, "step": x.name, "step_verdict": x.verdict}
        | {"sites": "+".join(x.sites), "context": "+".join(x.context), "subspace": x.in_subspace}
        | {"score": x.score, "chance": x.chance, "control": x.control, "pairs": x.pairs}
        for x in report.steps
    ]


def describe(table: pd.DataFrame) -> str:
    """Each case's first run, and every other run whose verdicts or sites are not the same."""
    lines = []
    for (model, program), case in (
        table.astype(object).fillna("").groupby(["model", "program"], sort=False)
    ):
        runs = [x for _, x in case.groupby(["inputs", "seed"], sort=False)]
        found = [x[["verdict", "step_verdict", "sites"]].to_numpy().tolist() for x in runs]
        lines.append(f"{model}, {program}: {found.count(found[0])} of {len(runs)} runs alike")
        for k in (k for k, x in enumerate(found) if k == 0 or x != found[0]):
            lines.append(runs[k].drop(columns=["model", "program"]).to_string(index=False))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="models to analyse; by default, all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS / "reference.csv")
    options, runs = parser.parse_args(), []
    for name, program in (x for x in CASES if x[0] in (options.only or x)):
        is_own = (OWN / name).is_dir()
        model = (OWN if is_own else options.models) / name
        runs += [Run(model, program, seed, False) for seed in range(options.seeds)]
        if not is_own:
            runs.append(Run(model, program, 0, True))
    run_all(partial(analyse, runs), range(len(runs)), options.out, options.jobs)
    print(describe(pd.read_csv(options.out).round(3)))


if __name__ == "__main__":
    main()
