"""The length-generalization study: train and analyse the small grid, and keep its tables.

python -m analyses.study [--jobs N] [--summary]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import circuitmatch as cm
from analyses.running import RESULTS, save
from circuitmatch.sweep import sweep

GRID = Path(__file__).parent / "grids" / "small.toml"
FOLDER = Path("out") / "study"
RESAMPLES = 1_000


def runs(label: str = "study") -> pd.DataFrame:
    """The final model of each run with this label, and whether the theory covers it."""
    table = pd.read_csv(RESULTS / "study.csv").drop_duplicates("cell", keep="last")
    published = pd.read_csv(RESULTS / "published_accuracy.csv")
    published["task"] = published.task.str.lower()
    return table[table.label == label].merge(published, on=["task", "positions"])


def predictors(table: pd.DataFrame) -> pd.DataFrame:
    """Rank correlations with accuracy in the longest bin, with 95% intervals over tasks.

    `within tasks` compares only runs of one task, by taking out each task's mean rank.
    """
    table = table.dropna(subset="alignment").assign(fit=lambda x: -x.loss_1)
    columns, rng, rows = ["accuracy_3", "alignment", "fit"], np.random.default_rng(0), []
    ranks = table[columns].rank()
    within = (ranks - ranks.groupby(table.task).transform("mean")).assign(task=table.task)
    subsets = {"all runs": table, "runs that fit": table[table.fits], "within tasks": within}
    for name, subset in subsets.items():
        tasks = [x[columns].to_numpy() for _, x in subset.groupby("task")]
        picks = [range(len(tasks)), *rng.integers(len(tasks), size=(RESAMPLES, len(tasks)))]
        found = np.array(
            [spearmanr(np.concatenate([tasks[k] for k in x]))[0][0, 1:] for x in picks]
        )
        series = {
            "alignment": found[:, 0],
            "low loss": found[:, 1],
            "difference": found[:, 0] - found[:, 1],
        }
        rows += [
            (name, len(subset), what, x[0], *np.nanquantile(x[1:], [0.025, 0.975]))
            for what, x in series.items()
        ]
    return pd.DataFrame(rows, columns=["runs", "n", "predictor", "rho", "low", "high"])


def examples(table: pd.DataFrame) -> None:
    """Whole reports of three models, for the figure that takes them apart."""
    shipped = Path("examples")
    models = {name: shipped / f"{name}.pt" for name in ("aastar", "unique_copy")}
    models["majority"] = (
        FOLDER / "cells" / table[table.label == "example"].cell.iloc[0] / "model.pt"
    )
    for name, path in models.items():
        report = cm.analyze(path, shipped / f"{name}.crasp").report
        (RESULTS / f"report_{name}.json").write_text(report.model_dump_json() + "\n")


def forming(table: pd.DataFrame) -> pd.DataFrame:
    """The two heads of the copying circuit, scored in each snapshot."""
    rows = []
    for run in table.query("label == 'full length' and task == 'unique_copy'").to_dict("records"):
        folder = FOLDER / "cells" / run["cell"]
        snapshot = folder / f"step{int(run['step']):07}"
        scores = cm.Alignment.load(snapshot if snapshot.is_dir() else folder).scores
        for step, site in (("PRED", "L0H0"), ("NEXT", "L1H0")):
            found = scores[(scores.step == step) & (scores.site == site)].iloc[0]
            about = run["seed"], run["step"], f"{step} at {site}"
            rows.append((*about, found.score, *found.interval, found.control, found.pairs))
    return pd.DataFrame(
        rows, columns=["seed", "step", "test", "score", "low", "high", "control", "pairs"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--summary", action="store_true", help="only read the tables")
    options = parser.parse_args()
    if not options.summary:
        table = sweep(GRID, FOLDER, jobs=options.jobs)
        save(table, RESULTS / "study.csv")
        save(forming(table), RESULTS / "forming.csv")
        examples(table)
    study, bins = runs(), ["accuracy_1", "accuracy_2", "accuracy_3"]
    groups = ["positions", "in_crasp"]
    print(study.groupby(groups).fits.agg(["sum", "size"]))
    print(study[study.fits].groupby(groups)[bins].mean().round(3))
    print(study[study.fits].groupby("verdict").accuracy_3.agg(["size", "mean"]).round(3))
    print(predictors(study).round(2).to_string(index=False))
    print(runs("full length")[["task", "seed", "step", *bins, "verdict"]].to_string(index=False))


if __name__ == "__main__":
    main()
