"""The length-generalization study: train and analyse the small grid, and keep its tables.

python -m analyses.study [--jobs N] [--summary]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import circuitmatch as cm
from analyses import signs
from analyses.running import RESULTS, Row, save
from circuitmatch.data.vocab import SEP
from circuitmatch.sweep import sweep
from circuitmatch.training.objective import Labelled

GRID = Path(__file__).parent / "grids" / "small.toml"
FOLDER = Path("out") / "study"
BINS = ["accuracy_1", "accuracy_2", "accuracy_3"]
COPYING = ("unique_copy", "repeat_copy")
OTHER_RECIPES = ("less dropout", "no penalty")
CURVE_SEQUENCES = 200


def runs(label: str = "study") -> pd.DataFrame:
    """The final model of each run with this label, and whether the theory covers it."""
    table = pd.read_csv(RESULTS / "study.csv").drop_duplicates("cell", keep="last")
    published = pd.read_csv(RESULTS / "published_accuracy.csv")
    published["task"] = published.task.str.lower()
    return table[table.label == label].merge(published, on=["task", "positions"])


def model_of(cell: str) -> cm.Model:
    return cm.load_model(FOLDER / "cells" / cell / "model.pt")


def first_seed(task: str) -> cm.Model:
    table = runs()
    return model_of(table[(table.task == task) & (table.positions == "ape")].cell.iloc[0])


def curves(table: pd.DataFrame) -> pd.DataFrame:
    """Accuracy at each even length, for the tasks of the two contrasts."""
    rows = []
    own = table[table.task.isin([*COPYING, "aastar"]) & (table.label != "forming")]
    for run in own.to_dict("records"):
        model, task = model_of(run["cell"]), cm.tasks.get(run["task"])
        about = {x: run[x] for x in ("label", "task", "positions", "seed", "fits", "max_length")}
        for n in range(2, run["bins"] * run["max_length"] + 1, 2):
            batch = task.sample(CURVE_SEQUENCES, (n, n), seed=1).distinct()
            labels = Labelled.of(task, batch)
            wrong = len(labels.missed(model.run(batch, labels.covered).logits))
            rows.append(about | {"length": n, "accuracy": 1 - wrong / len(batch), "n": len(batch)})
    return pd.DataFrame(rows)


def twists(table: pd.DataFrame) -> pd.DataFrame:
    """For (aa)*, the mean cosine between the directions in which the position embeddings tell odd
    from even, at places twice the training length apart. Training never compares such places."""
    own = table[(table.task == "aastar") & (table.positions == "ape")]
    cosines = []
    for run in own.to_dict("records"):
        embeddings = model_of(run["cell"]).bridge.pos_embed.weight.detach().cpu().numpy()
        steps = np.diff(embeddings[: run["bins"] * run["max_length"] + 2], axis=0)
        steps[::2] *= -1
        steps /= np.linalg.norm(steps, axis=1, keepdims=True)
        cosines.append(np.diagonal(steps @ steps.T, 2 * run["max_length"]).mean())
    return own[["label", "seed", "fits", "accuracy_3"]].assign(cosine=cosines)


def reading(task: str) -> list[Row]:
    """The last layer's attention from each symbol of the copy to each of the original, as a mean
    over heads and inputs, at the longest training length and at the longest of all."""
    model, found = first_seed(task), []
    assert model.train_lengths
    heads = [x for x in model.sites_of("head") if x.layer == model.cfg.n_layers - 1]
    for n in (model.train_lengths[1], signs.TIMES * model.train_lengths[1]):
        batch = cm.tasks.get(task).sample(CURVE_SEQUENCES, (n, n), seed=1)
        start = batch.tokens(0).index(SEP)
        patterns = [x.mean(0).cpu().numpy() for x in model.attention(batch, heads).values()]
        own = np.mean(patterns, 0)[start : start + n, 1 : n + 1]
        found.append({"length": n, "attention": own.astype(float).round(3).tolist()})
    return found


def examples() -> None:
    """Whole reports of the models that the figures take apart."""
    shipped = Path("examples")
    models = {x: cm.load_model(shipped / f"{x}.pt") for x in ("aastar", "unique_copy")}
    for name, model in (models | {"majority": first_seed("majority")}).items():
        report = cm.analyze(model, shipped / f"{name}.crasp").report
        (RESULTS / f"report_{name}.json").write_text(report.model_dump_json() + "\n")


def forming(table: pd.DataFrame) -> pd.DataFrame:
    """The two heads of the copying circuit, scored in each snapshot."""
    rows = []
    for run in table[table.label == "forming"].to_dict("records"):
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


def summary() -> None:
    study, groups = runs(), ["positions", "in_crasp"]
    fitting = study[study.fits]
    seeds = study.groupby(["positions", "task"]).fits.sum()
    print("Tasks that fit on three seeds:", (seeds >= 3).groupby("positions").sum().to_dict())
    print(study.groupby(groups).fits.agg(["sum", "size"]))
    for table, by in (
        (fitting, groups),
        (fitting, ["task", "positions"]),
        (pd.concat(map(runs, OTHER_RECIPES)), ["label", "task", "fits"]),
    ):
        print(table.groupby(by)[BINS].mean().round(3).to_string())
    twisted = pd.read_csv(RESULTS / "twists.csv").query("fits")
    print(twisted.groupby(twisted.cosine < 0).accuracy_3.agg(["size", "mean"]).round(3))
    print(fitting[fitting.in_crasp].groupby("verdict").accuracy_3.agg(["size", "mean"]).round(3))
    print("Chosen on the selection tasks:", signs.chosen(study).name)
    print(signs.correlations(study).round(2).to_string(index=False))
    print(signs.within_recipes(study).round(2).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--summary", action="store_true", help="only read the tables")
    options = parser.parse_args()
    if not options.summary:
        table = sweep(GRID, FOLDER, jobs=options.jobs)
        cells = table.cell[table.label != "forming"]
        measured = pd.DataFrame([signs.measure(model_of(x)) for x in cells], cells.index)
        save(table.join(measured), RESULTS / "study.csv")
        save(curves(table), RESULTS / "curves.csv")
        save(twists(table), RESULTS / "twists.csv")
        save(forming(table), RESULTS / "forming.csv")
        (RESULTS / "copying.json").write_text(json.dumps({x: reading(x) for x in COPYING}) + "\n")
        examples()
    summary()


if __name__ == "__main__":
    main()
