"""The paper's inference procedure, for growing n.

python -m analyses.inference [--jobs N]
"""

import argparse
from dataclasses import asdict, replace
from itertools import product

import circuitmatch as cm
from analyses.running import RESULTS, Row, run_all
from circuitmatch.theory import infer
from circuitmatch.training import Recipe

TASKS = ("bin_majority", "tomita4", "parity")
CONTEXTS = (6, 12, 24, 48)
SEEDS = (0, 1, 2)
RUNS = list(product(TASKS, CONTEXTS, SEEDS))
RECIPE = Recipe(layers=1, steps=600, lr=1e-2, batch_size=32, eval_size=500, penalty=1e-3)
SHAPES = ((1, 16), (2, 32))


def run(number: int) -> list[Row]:
    task, n, seed = RUNS[number]
    recipes = [replace(RECIPE, heads=heads, d_model=width, seed=seed) for heads, width in SHAPES]
    return [
        {"task": task, "n": n, "seed": seed, "heads": recipe.heads, "d_model": recipe.d_model}
        | {"seen": x.seen, "unseen": x.unseen, "chosen": x.chosen, "R": x.regularizer.total}
        | asdict(x.regularizer)
        for recipe, x in zip(recipes, infer(cm.tasks.get(task), n, recipes), strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    run_all(run, range(len(RUNS)), RESULTS / "inference.csv", parser.parse_args().jobs)
