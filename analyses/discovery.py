"""How well discovery works: on published models, and on compiled random programs.

    python -m analyses.discovery compiled [--programs N] [--first SEED] [--jobs N]
    python -m analyses.discovery published MODELS [--jobs N]

Each program found is compared with its model on fresh inputs of twice the lengths searched.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import circuitmatch as cm
from analyses.programs import LONGEST, random_program, strings
from analyses.running import RESULTS, Row, run_all

PUBLISHED = ("d4", "unique_copy", "majority", "bin_majority", "aastar", "d2", "tomita2", "tomita4")
RECOVERED = 0.99


def measured(model: cm.Model, longer: cm.Batch, **options: Any) -> Row:
    start = time.monotonic()
    found = cm.discover(model, **options)
    seconds, program = time.monotonic() - start, found.program
    ours, theirs = program.predict(longer), model.predict(program, longer)
    return {
        "seconds": round(seconds),
        "fits": found.summary.fits,
        "verdict": found.verdict,
        "agreement_longer": np.mean((ours == theirs)[ours >= 0]),
        "coverage_longer": np.mean(ours >= 0),
        "positions": len(ours),
        "program": "; ".join(x for x in str(program).split("\n") if ":=" in x or "predict" in x),
    }


def compiled(seed: int) -> list[Row]:
    program = random_program(seed)
    assert program.vocab
    inputs, longer = (
        strings(program.vocab, 1_500, seed),
        strings(program.vocab, 300, seed + 1, 2 * LONGEST),
    )
    model = cm.compile(program, 2 * LONGEST + 1)
    row = measured(
        model, longer, inputs=inputs, where="not Q[<bos>]", settings=cm.Settings(brief=True)
    )
    return [
        {
            "seed": seed,
            **row,
            "planted": "; ".join(x for x in str(program).split("\n") if ":=" in x),
        }
    ]


def published(folder: Path, number: int) -> list[Row]:
    name = PUBLISHED[number]
    longer = cm.tasks.get(name).sample(300, (51, 100), seed=1)
    return [{"model": name, **measured(cm.load_model(folder / name), longer, task=name)}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["compiled", "published"])
    parser.add_argument("models", type=Path, nargs="?")
    parser.add_argument("--programs", type=int, default=50)
    parser.add_argument("--first", type=int, default=5_000, help="seeds under 100 are not fresh")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    path = options.out / f"discovery_{options.kind}.csv"
    if options.kind == "compiled":
        run_all(
            compiled, range(options.first, options.first + options.programs), path, options.jobs
        )
    elif options.models:
        run_all(partial(published, options.models), range(len(PUBLISHED)), path, options.jobs)
    else:
        parser.error("published needs the folder of models")
    table = pd.read_csv(path)
    print(table.drop(columns=["program", "planted"], errors="ignore").to_string(index=False))
    good = (table.agreement_longer >= RECOVERED).sum()
    print(f"{good} of {len(table)} agree at {RECOVERED:.0%} or more")


if __name__ == "__main__":
    main()
