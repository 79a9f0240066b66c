"""Tracking ten checkpoints of an ordinary model, against analysing each of them by itself.

python -m analyses.tracking [--jobs N] [--summary]
"""

import argparse
import time

import pandas as pd

import circuitmatch as cm
from analyses import ordinary_cases
from analyses.ordinary_models import Shape, checkpoints
from analyses.ordinary_tasks import TASKS
from analyses.running import RESULTS, Row, run_all

TABLE = RESULTS / "tracking.csv"
SEEDS = 70_016, 70_021, 70_022, 70_026, 70_028
"""The first models of the report half of the benchmark that have twelve heads."""
CHECKPOINTS = 10


def compared(seed: int) -> list[Row]:
    """Return a row for each checkpoint and step. Times are of one thread."""
    shape, nets = Shape.of(seed), checkpoints(seed, CHECKPOINTS)
    program, inputs = TASKS[shape.task].program, ordinary_cases.inputs(seed)
    start = time.process_time()
    cm.analyze(nets[-1], program, inputs=inputs)
    middle = time.process_time()
    table = cm.track(nets, program, inputs=inputs).table
    times = {"analysis_s": middle - start, "track_s": time.process_time() - middle}
    brief = cm.Settings(brief=True)
    alone = pd.concat(cm.analyze(x, program, inputs=inputs, settings=brief).steps for x in nets)
    table = table[["model", "step", "accuracy", "score", "verdict"]].assign(
        score_alone=alone.score.to_numpy(), verdict_alone=alone.verdict.to_numpy()
    )
    about = {"seed": seed, "task": shape.task, "heads": shape.layers * shape.heads} | times
    return [about | {str(k): x for k, x in row.items()} for row in table.to_dict("records")]


def summary() -> None:
    table = pd.read_csv(TABLE)
    runs = table.drop_duplicates("seed").set_index("seed")[["task", "analysis_s", "track_s"]]
    print(runs.assign(ratio=runs.track_s / runs.analysis_s).round(1).to_string())
    print(pd.crosstab(table.verdict, table.verdict_alone))
    print((table.score - table.score_alone).groupby(table.verdict_alone).describe().round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--summary", action="store_true", help="only read the table")
    options = parser.parse_args()
    if not options.summary:
        run_all(compared, SEEDS, TABLE, options.jobs)
    summary()
