"""Does training towards a program make a model generalize? The same models, with and without.

    python -m analyses.guidance

A run that was stopped goes on from the tasks and seeds that it had finished.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import circuitmatch as cm
from analyses.running import RESULTS, Row, run_all
from analyses.step_values import informative
from circuitmatch import training
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models.checkpoint import Checkpoint

TASKS = (
    *("d4", "d12", "bin_majority", "tomita7", "ab_d_bc"),
    *("tomita4", "aaaastar", "ababstar", "majority"),
)
SEEDS = 3
TIMES = (1, 3, 10)
SEQUENCES = 1_000
RECIPE = replace(training.GUIDED, bins=max(TIMES), eval_size=100)
RATES = (3e-3, 1e-2)
TABLE = RESULTS / "guidance.csv"
MODELS = Path("out") / "guidance"


def run(number: int) -> list[Row]:
    """One task and seed. All arms have the same shape, steps, inputs and labels."""
    task, seed = cm.tasks.get(TASKS[number // SEEDS]), number % SEEDS
    program = task.program
    assert program

    def kept(name: str, make: Callable[[], Checkpoint]) -> cm.Model:
        if not (path := MODELS / f"{task.name}_{seed}_{name}.pt").exists():
            MODELS.mkdir(parents=True, exist_ok=True)
            make().save(path)
        return cm.load_model(path, "cpu")

    given = replace(RECIPE, seed=seed)
    guided = kept("guided", lambda: training.train(program, given, "cpu", towards=program))
    recipe = training.Recipe(**guided.training["recipe"] | {"optimizer": "soap"})
    arms = {
        "plain, AdamW": kept("AdamW", lambda: _with_adamw(program, recipe)),
        "plain, SOAP": kept("SOAP", lambda: training.train(program, recipe, "cpu")),
        "guided": guided,
    }
    rows = []
    for arm, model in arms.items():
        row = {"task": task.name, "seed": seed, "arm": arm, "sequences": SEQUENCES}
        row |= {x: model.training["recipe"][x] for x in ("lr", "layers", "heads", "d_model")}
        for times in TIMES:
            lengths = recipe.spans()[times - 1]
            batch = replace(task, max_length=lengths[1]).sample(SEQUENCES, lengths, 1_000 + seed)
            row[f"accuracy_{times}"] = _right(model, program, batch)
        rows.append(row | (_found(model, program, seed) if model is guided else {}))
    return rows


def _with_adamw(program: cm.Program, recipe: training.Recipe) -> Checkpoint:
    """At the rate that gives the least loss at the training lengths."""
    runs = (training.train(program, replace(recipe, lr=x, optimizer="adamw"), "cpu") for x in RATES)
    return min(runs, key=lambda x: next(iter(x.training["loss"].values())))


def _right(model: cm.Model, program: cm.Program, batch: cm.Batch) -> float:
    sample = Sample(program, Readout.of(program), batch)
    missed = sample.answered[~Scorer(model, sample).right]
    return 1 - len(np.unique(batch.sequence[missed])) / len(batch)


def _found(model: cm.Model, program: cm.Program, seed: int) -> Row:
    """What `analyze` says, with no knowledge of the sites."""
    result = cm.analyze(model, program, settings=cm.Settings(seed=seed, brief=True))
    towards, inputs = model.training["towards"], cm.tasks.get(str(program.task)).sample(500)
    steps = {x for x in informative(program, inputs) if towards["truth"][x]}
    placed = [
        x.verdict == "implemented" and {*x.sites} <= {*towards["truth"][x.name]}
        for x in result.report.steps
        if x.name in steps
    ]
    about = {"holds": towards["holds"], "verdict": result.verdict}
    return about | {"placed": sum(placed), "steps": len(placed)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    run_all(run, range(len(TASKS) * SEEDS), TABLE, parser.parse_args().jobs)
    table = pd.read_csv(TABLE).groupby(["task", "arm"], sort=False)
    print(table[[f"accuracy_{x}" for x in TIMES]].mean().unstack().round(3).to_string())
