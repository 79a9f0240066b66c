"""Signs of generalization that a model shows at its training lengths, and how well they predict."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import spearmanr
from torch import Tensor

import circuitmatch as cm
from analyses.running import Row
from circuitmatch.training.objective import Labelled

SEQUENCES, RESAMPLES = 500, 2_000
TIMES = 3
_MOST_COMBINED = 3


def measure(model: cm.Model) -> Row:
    """On fresh inputs of the training lengths."""
    assert model.task and model.train_lengths
    task = cm.tasks.get(model.task)
    labels = Labelled.of(task, batch := task.sample(SEQUENCES, model.train_lengths, seed=1))
    patterns = model.attention(batch, list(model.sites_of("head"))).values()
    peaks = [x[batch.sequence, batch.place].amax(1).mean() for x in patterns]
    margins = _margins(labels, model.run(batch, labels.covered).logits)
    slope, start = np.polyfit(size := np.log(batch.lengths), margins, 1)
    spread = np.std(margins - start - slope * size) + 1e-6
    return {
        "sharpness": float(torch.stack(peaks).max()),
        "margin_trend": (start + slope * (size.max() + np.log(TIMES))) / spread,
        "diluted_accuracy": float(np.mean(_margins(labels, _diluted(model, labels)) > 0)),
    }


def _margins(labels: Labelled, logits: Float[Tensor, "n logit"]) -> Float[np.ndarray, "seq"]:
    """How far each sequence's closest call is from being wrong."""
    wanted = torch.from_numpy(labels.allowed[labels.covered]).to(logits.device)
    if labels.score == "set":
        each = torch.where(wanted, logits, -logits).amin(1)
    else:
        each = logits[wanted] - logits.masked_fill(wanted, -torch.inf).amax(1)
    least = np.full(len(labels.batch), np.inf)
    np.minimum.at(least, labels.batch.sequence[labels.covered], each.cpu().numpy())
    return least


@torch.no_grad()
def _diluted(model: cm.Model, labels: Labelled) -> Float[Tensor, "n logit"]:
    """With each query's strongest key against `TIMES` as many rivals, as in a longer input."""

    def dilute(pattern: Float[Tensor, "seq head query key"], hook: object) -> Tensor:
        weights = torch.where(pattern == pattern.amax(-1, keepdim=True), pattern, TIMES * pattern)
        return weights / weights.sum(-1, keepdim=True)

    batch = labels.batch
    ids = torch.zeros(len(batch), int(batch.lengths.max()), dtype=torch.long)
    ids[batch.sequence, batch.place] = torch.from_numpy(batch.vocab.id_array[batch.symbols])
    hooks: list[Any] = [
        (f"blocks.{k}.attn.hook_pattern", dilute) for k in range(model.cfg.n_layers)
    ]
    logits = model.bridge.run_with_hooks(ids.to(model.device), fwd_hooks=hooks)
    return logits[batch.sequence[labels.covered], batch.place[labels.covered]]


def predictors(runs: pd.DataFrame) -> pd.DataFrame:
    """Each is turned so that more should be better. With no program, its scores are 0."""
    return pd.DataFrame(
        {
            "low loss": -runs.loss_1,
            "low R": -runs.R_learned,
            "sharp heads": runs.sharpness,
            "all heads in C-RASP": (runs.heads_in_crasp == runs.heads_needed).astype(float),
            "faithfulness": runs.faithfulness.fillna(0),
            "alignment": runs.alignment.fillna(0),
            "a program exists": runs.in_crasp.astype(float),
            "trend of the margin": runs.margin_trend,
            "right under dilution": runs.diluted_accuracy,
        }
    )


def is_test(runs: pd.DataFrame) -> pd.Series:
    """Every other task, in order of the positions under which it has a program, and of name."""
    order = runs.groupby("task").in_crasp.mean().sort_values(kind="stable").index
    return runs.task.isin(order[1::2])


def chosen(runs: pd.DataFrame) -> pd.Series:
    """The mean percentile of the few predictors that do best on the selection tasks.

    It is named after them. `runs` are all of the study's, and those that fit are scored.
    """
    fitting = runs[runs.fits]
    ranks, is_seen = predictors(fitting).rank(pct=True), ~is_test(runs)[runs.fits]
    sets = (x for size in range(_MOST_COMBINED) for x in combinations(ranks, size + 1))
    means = (ranks[[*x]].mean(axis=1).rename(" + ".join(map(str, x))) for x in sets)
    return max(means, key=lambda x: spearmanr(x[is_seen], fitting.accuracy_3[is_seen])[0])


def correlations(runs: pd.DataFrame) -> pd.DataFrame:
    """Spearman's, with accuracy in the longest range, and 95% bootstrap intervals over tasks."""
    fitting, best, rng = runs[runs.fits], chosen(runs), np.random.default_rng(0)
    table = predictors(fitting).assign(chosen=best)
    table["accuracy"], found = fitting.accuracy_3, []
    for is_held, half in table.groupby(is_test(runs)[runs.fits]):
        tasks = [x.to_numpy() for _, x in half.groupby(fitting.task)]
        picks = [range(len(tasks)), *rng.integers(len(tasks), size=(RESAMPLES, len(tasks)))]
        samples = (pd.DataFrame(np.concatenate([tasks[k] for k in x])) for x in picks)
        rho = pd.DataFrame([x.corr("spearman").iloc[-1, :-1].to_numpy() for x in samples])
        rho.columns = table.columns[:-1]
        rho["chosen, less low loss"] = rho["chosen"] - rho["low loss"]
        about = "test" if is_held else "selection", len(tasks), len(half)
        found += [(*about, x, rho[x][0], *rho[x][1:].quantile([0.025, 0.975])) for x in rho]
    return pd.DataFrame(found, columns=["half", "tasks", "runs", "predictor", "rho", "low", "high"])


def within_recipes(runs: pd.DataFrame) -> pd.Series:
    """Rank correlations among the seeds of one recipe, where sizes and so R are comparable."""
    fitting = runs[runs.fits]
    table = predictors(fitting).assign(accuracy=fitting.accuracy_3)
    ranks = table.groupby([fitting.task, fitting.positions]).transform(
        lambda x: x.rank() - x.rank().mean()
    )
    return ranks.corr()["accuracy"].drop("accuracy").dropna()
