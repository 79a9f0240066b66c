"""How often is a verdict wrong? Analyse compiled models, where the truth is known.

    python -m analyses.planted [--seeds N] [--half calibration|report] [--jobs N] [--out DIR]
    python -m analyses.planted --summary

Thresholds and rules are set on the calibration half. A rerun skips the seeds that are done.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import circuitmatch as cm
from analyses.planted_cases import Case, Planted, planted
from analyses.running import RESULTS, Row, run_all
from circuitmatch.probes import probe_layers

HALVES = {"calibration": 1_000, "report": 2_000}
PAIRS = 192
METHODS = ("circuitmatch", "probes alone", "logit difference")
BASELINE_PASSES = 0.9
COVERAGE_EVERY = 12
COVERAGE_FACTOR = 16


def run_seed(seed: int, coverage: bool = True) -> list[Row]:
    made, rows = planted(seed), []
    for case in made.cases:
        settings = cm.Settings(seed=seed, pairs=PAIRS, brief=True)
        result = cm.analyze(case.model, case.program, inputs=made.inputs, settings=settings)
        about = {"seed": seed, "source": made.source, "kind": case.kind, "noise": made.noise}
        for method, (verdict, steps) in _methods(made, case, result).items():
            rows += [
                about | {"method": method, "verdict": verdict} | _step_row(made, case, *step)
                for step in steps
            ]
        if coverage and case.kind == "true" and seed % COVERAGE_EVERY == 0:
            rows += [about | {"method": "coverage"} | x for x in _coverage(seed, case, result)]
    return rows


def _methods(made: Planted, case: Case, result: cm.Alignment) -> dict[str, tuple[str, list[Any]]]:
    """The baselines get the same test of behaviour, and are judged on the same steps."""
    steps = result.report.steps
    ours = [(x.name, x.verdict, x.sites, x.score) for x in steps]
    probes = probe_layers(case.model, case.program, made.inputs)
    patches = result.scores.assign(score=lambda x: x.recovered.clip(upper=1))
    found: dict[str, tuple[str, list[Any]]] = {METHODS[0]: (result.verdict, ours)}
    for method, table in zip(METHODS[1:], (probes, patches), strict=True):
        placed = []
        for step in (x for x in steps if x.verdict != "untestable"):
            own = table[(table.step == step.name) & table.site.str.fullmatch(r"L\d+(H\d+|MLP)")]
            # Of the sites that tie for the best, the earliest.
            best = own[own.score >= own.score.max() - 0.01]
            site = min(best.site, key=cm.Site.parse, default=None)
            passes = site is not None and best.score.max() >= BASELINE_PASSES
            verdict = "implemented" if passes else "not-found"
            placed.append((step.name, verdict, [site] if passes else [], best.score.max()))
        agrees = result.report.behaviour.agreement >= 0.98
        everything = agrees and all(x[1] == "implemented" for x in placed)
        found[method] = (
            "implements" if everything else "other",
            placed or [("", "untestable", [], None)],
        )
    return found


def _step_row(
    made: Planted, case: Case, name: str, verdict: str, sites: list[str], score: Any
) -> Row:
    heads = {site.partition(".")[0] for site in sites}
    truth = set(made.model.truth.get(name, []))
    return {
        "step": name,
        "step_verdict": verdict,
        "sites": "+".join(sites),
        "truth": "+".join(made.model.truth.get(name, [])),
        "score": None if score is None else round(score, 3),
        "right": verdict == "implemented" and bool(heads) and heads <= truth,
        "decoy": case.kind != "untrained" and not heads.isdisjoint(made.model.decoys),
    }


def _coverage(seed: int, case: Case, result: cm.Alignment) -> list[Row]:
    """Each interval against the same score on many more pairs of other inputs."""
    more = planted(seed, COVERAGE_FACTOR * 600).inputs
    size = COVERAGE_FACTOR * PAIRS
    settings = cm.Settings(seed=seed + 1, pairs=size, sequences=len(more) + 16, brief=True)
    exact = cm.analyze(case.model, case.program, inputs=more, settings=settings).scores
    both = result.scores.merge(exact, on=["step", "site", "pairing"], suffixes=("", "_exact"))
    # Scores of 0 and 1 are always covered, and equal scores are one case.
    both = both[both.score_exact.between(0.02, 0.98)].drop_duplicates(["score", "score_exact"])
    return [
        {"step": x["step"], "sites": x["site"], "score": round(x["score"], 3)}
        | {"right": x["interval"][0] <= x["score_exact"] <= x["interval"][1]}
        for x in both.to_dict("records")
    ]


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """For each method and figure, how many of how many."""
    rows = []
    for method in METHODS:
        own = table[table.method == method]
        steps = own[(own.kind == "true") & (own.step_verdict != "untestable")]
        cases = own.groupby(["seed", "kind"], as_index=False).agg(
            verdict=("verdict", "first"), decoy=("decoy", "any")
        )
        passes = cases.verdict == "implements"
        figures = {
            "testable steps at true sites": steps.right,
            "cases with a decoy credited": cases.decoy[cases.kind != "untrained"],
            "true cases called implements": passes[cases.kind == "true"],
            "negative cases called implements": passes[cases.kind != "true"],
        }
        for kind in ("detour", "near miss", "untrained"):
            figures[f"of which {kind}"] = passes[cases.kind == kind]
        if method == METHODS[0]:
            figures["steps called untestable"] = (
                own[own.kind == "true"].step_verdict == "untestable"
            )
            figures["intervals that cover"] = table[table.method == "coverage"].right
        rows += [(method, name, int(x.sum()), len(x)) for name, x in figures.items()]
    return pd.DataFrame(rows, columns=["method", "figure", "count", "of"])


def thresholds(table: pd.DataFrame) -> pd.DataFrame:
    """For each pass mark: true steps that score below it, and invented steps that reach it.

    An invented step has its group's score where that is higher, so no mark alone excludes all.
    """
    own = table[(table.method == METHODS[0]) & (table.step_verdict != "untestable")]
    true, invented = own[own.kind == "true"].score, own[own.step.isin(["X", "Y"])].score
    marks = (0.7, 0.8, 0.9, 0.95, 0.99)
    rows = [(x, (true < x).sum(), len(true), (invented >= x).sum(), len(invented)) for x in marks]
    return pd.DataFrame(rows, columns=["mark", "true below", "of", "invented above", "of"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="in each half; two cases a seed")
    parser.add_argument("--half", choices=HALVES, help="default: both")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--summary", action="store_true", help="only read the tables")
    options = parser.parse_args()
    for half in [options.half] if options.half else HALVES:
        path = options.out / f"planted_{half}.csv"
        if not options.summary:
            seeds = range(HALVES[half], HALVES[half] + options.seeds)
            run_all(partial(run_seed, coverage=half == "report"), seeds, path, options.jobs)
        table = pd.read_csv(path)
        print(f"{half}:\n{summarise(table).to_string(index=False)}")
        print(thresholds(table).to_string(index=False))


if __name__ == "__main__":
    main()
