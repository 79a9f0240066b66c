"""How well discovery works: on compiled programs, and on guided, ordinary and published models.

    python -m analyses.discovery compiled [--programs N] [--first SEED]
    python -m analyses.discovery trained
    python -m analyses.discovery ordinary
    python -m analyses.discovery published MODELS [--only MODEL ...]

Each program found is compared with its model on fresh inputs, at every scored position. They are up
to twice as long as those searched for a compiled model, and up to 150 for a published one.
"""

import argparse
import time
from functools import partial, reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import circuitmatch as cm
from analyses.error_rates import BENCHMARKS
from analyses.grammar import LONGEST, drawn_program
from analyses.ordinary_cases import ordinary
from analyses.ordinary_tasks import TASKS
from analyses.planted_cases import sample
from analyses.programs import strings
from analyses.running import RESULTS, Row, run_all
from analyses.trained_cases import trained
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.training.objective import Labelled

PUBLISHED = {
    **{x: x for x in ("012_0_2", "aastar", "bin_majority", "count", "d2", "d4", "majority")},
    **{x: x for x in ("tomita2", "tomita4", "unique_copy")},
    "interleave_generalizes": "bin_majority_interleave",
    "unique_copy_step1400": "unique_copy",
}
"""The checkpoints of lacoco-lab/decompiling_transformers that generalize, with their tasks."""
BINS = ((1, 50), (51, 100), (101, 150))
SEQUENCES = 600
BRIEF = cm.Settings(brief=True)


def measured(model: cm.Model, fresh: cm.Batch, **options: Any) -> tuple[cm.Program, Row]:
    """A position at which the program has no answer counts against it."""
    start = time.monotonic()
    found = cm.discover(model, **options)
    seconds, program = time.monotonic() - start, found.program
    ours, theirs = program.predict(fresh), model.predict(program, fresh)
    return program, {
        "seconds": round(seconds),
        "fits": found.summary.fits,
        "verdict": found.verdict,
        "whole_sequences": _whole(program, model, fresh),
        "sequences": len(fresh),
        "agreement_longer": np.mean((ours == theirs)[ours >= 0]),
        "coverage_longer": np.mean(ours >= 0),
        "positions": len(ours),
        "outside_crasp": "+".join(found.summary.outside_crasp),
        "program": _one_line(program),
    }


def compiled(seed: int) -> list[Row]:
    program = drawn_program(seed)
    assert program.vocab
    inputs = strings(program.vocab, 3_000, seed, LONGEST)
    fresh = strings(program.vocab, SEQUENCES, seed + 2**31, 2 * LONGEST)
    model = cm.compile(program, 2 * LONGEST + 1)
    return _recovery(seed, model, program, inputs, fresh)


def guided(seed: int) -> list[Row]:
    """A model of the trained benchmark, at its training lengths. None if it was dropped."""
    for case in trained(seed)[:1]:
        inputs, fresh = (
            sample(case.source, case.program, size, seed + shift)
            for size, shift in ((3_000, 2**29), (SEQUENCES, 2**30))
        )
        return _recovery(seed, case.model, case.program, inputs, fresh)
    return []


def plain(seed: int) -> list[Row]:
    """A model of the ordinary benchmark, at its training lengths. None if it does not fit."""
    for case in ordinary(seed)[:1]:
        rng = np.random.default_rng([seed, 3])
        inputs, fresh = (TASKS[case.source].sample(size, rng) for size in (3_000, SEQUENCES))
        return _recovery(seed, case.model, case.program, inputs, fresh)
    return []


def published(folder: Path, names: list[str], number: int) -> list[Row]:
    task = cm.tasks.get(PUBLISHED[name := names[number]])
    fresh = reduce(add, (task.sample(SEQUENCES // len(BINS), x, seed=1) for x in BINS))
    program, row = measured(model := cm.load_model(folder / name), fresh, task=task)
    # Discovery also scores the position after a last answer, which training leaves open.
    labels = Labelled.of(task, fresh)
    whole = _whole(program, model, fresh, labels.covered)
    # A model's own slips follow no program, so its accuracy is about the most that one can match.
    accuracy = 1 - len(labels.missed(model.run(fresh, labels.covered).logits)) / len(fresh)
    return [{"model": name, **row, "whole_where_trained": whole, "accuracy": accuracy}]


def _whole(
    program: cm.Program, model: cm.Model, fresh: cm.Batch, among: np.ndarray | None = None
) -> float:
    """The share of sequences on which the program gives all the answers of the model."""
    scored = Sample(program, Readout.of(program), fresh).is_scored
    cells = np.flatnonzero(scored)[program.predict(fresh) != model.predict(program, fresh)]
    wrong = fresh.sequence[cells if among is None else cells[among[cells]]]
    return 1 - len(np.unique(wrong)) / len(fresh)


def _recovery(
    seed: int, model: cm.Model, planted: cm.Program, inputs: cm.Batch, fresh: cm.Batch
) -> list[Row]:
    """The search is told how the output is read, and nothing else of the program."""
    readout = Readout.of(planted)
    _, _, where = str(planted).rpartition("\nscore ")[2].partition(" where ")
    told = {"score": readout.mode, "where": where.strip() or None, "classes": planted.classes}
    program, row = measured(model, fresh, inputs=inputs, settings=BRIEF, **told)
    ours, theirs = program.predict(fresh), planted.predict(fresh)
    is_exact = np.array_equal(ours[theirs >= 0], theirs[theirs >= 0])
    return [{"seed": seed, "exact": is_exact, **row, "planted": _one_line(planted)}]


def _one_line(program: cm.Program) -> str:
    return "; ".join(x for x in str(program).split("\n") if ":=" in x or "predict" in x)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["compiled", "trained", "ordinary", "published"])
    parser.add_argument("models", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--programs", type=int, help="by default, 50, or all the trained ones")
    parser.add_argument("--first", type=int, help="the search was developed on seeds under 6,000")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    path = options.out / f"discovery_{options.kind}.csv"
    if options.kind != "published":
        recover, usual = {
            "compiled": (compiled, range(6_000, 6_050)),
            "trained": (guided, BENCHMARKS["trained"].report),
            "ordinary": (plain, BENCHMARKS["ordinary"].report),
        }[options.kind]
        seeds = usual[: options.programs]
        if options.first is not None:
            seeds = range(options.first, options.first + (options.programs or len(usual)))
        run_all(recover, seeds, path, options.jobs)
    elif options.models:
        work = partial(published, options.models, options.only)
        run_all(work, range(len(options.only)), path, options.jobs)
    else:
        parser.error("published needs the folder of models")
    table = pd.read_csv(path)
    print(table.drop(columns=["program", "planted"], errors="ignore").to_string(index=False))
    is_right = table.exact if "exact" in table else table.whole_where_trained >= 0.98
    both = is_right & (table.verdict == "implements")
    print(
        f"Of {len(table)}, {is_right.sum()} are recovered, and {both.sum()} of those implemented."
    )
    print(f"The median time is {table.seconds.median():.0f} seconds.")


if __name__ == "__main__":
    main()
