"""How often is a verdict wrong? Analyse models against right and wrong programs.

    python -m analyses.planted [--half report] [--methods ...] [--seeds N] [--coverage]
    python -m analyses.trained [--half report] --summary
    python -m analyses.ordinary [--half report]

Rules and pass marks are set on the calibration half. The engine and the baselines have a table
each, and a run that was stopped goes on from the seeds that it had finished.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import pandas as pd

import circuitmatch as cm
from analyses.baselines import BASELINES, Baselines, Placed
from analyses.error_summary import ENGINE, judged, side_by_side, tune
from analyses.ordinary_cases import by_hooks, fit, ordinary
from analyses.ordinary_models import ALIBI
from analyses.planted_cases import SEQUENCES, Case, planted, sample
from analyses.running import RESULTS, Row, run_all
from analyses.trained_cases import objective, trained
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.records.report import StepRecord


@dataclass(frozen=True)
class Benchmark:
    cases: Callable[[int], Sequence[Case]]
    calibration: Sequence[int]
    report: Sequence[int]
    models: Callable[[int], list[Row]] | None = None
    """If its models are trained, this says whether a seed's is kept."""
    check: Callable[[int, cm.Alignment], dict[str, float | None]] | None = None
    """Where no circuit is known, this scores the steps of a true case in another way."""


BENCHMARKS = {
    "planted": Benchmark(planted, range(10_000, 10_108), range(30_000, 30_162)),
    "trained": Benchmark(trained, range(40_000, 40_016), range(50_000, 50_064), objective),
    "ordinary": Benchmark(
        ordinary, range(60_000, 60_024), (*range(70_016, 70_064), *ALIBI), fit, by_hooks
    ),
}
PAIRS = 192
COVERAGE_EVERY = 11
COVERAGE_FACTOR = 8


def run_seed(benchmark: str, seed: int, coverage: bool = False) -> list[Row]:
    """The engine's rows: one for each step of each case."""
    rows = []
    for case in BENCHMARKS[benchmark].cases(seed):
        settings, start = cm.Settings(seed=seed, pairs=PAIRS, brief=True), perf_counter()
        result = cm.analyze(case.model, case.program, inputs=case.inputs, settings=settings)
        found = {"method": ENGINE, "verdict": result.verdict, "seconds": perf_counter() - start}
        steps = {
            x.name: _step(case, x.name, x.sites, x.score, x.verdict == "implemented")
            | {"step_verdict": x.verdict, "right_as_variable": _is_with(case, x)}
            for x in result.report.steps
        }
        if check := BENCHMARKS[benchmark].check:
            again = check(seed, result) if case.kind == "true" else {}
            for step in result.report.steps:
                steps[step.name] |= {"directions": sum(step.ranks.values())}
                steps[step.name] |= {"by_hooks": again.get(step.name)}
        rows += _rows(seed, case, found, steps)
        if coverage and case.kind == "true" and seed % COVERAGE_EVERY == 0:
            rows += [_about(seed, case) | x for x in _coverage(seed, case, result.scores)]
    return rows


def run_baselines(benchmark: str, seed: int) -> list[Row]:
    """Their rows have scores and no verdicts, since the pass marks are tuned afterwards."""
    rows, baselines = [], None
    for case in BENCHMARKS[benchmark].cases(seed):
        # Work that methods or cases share is timed with the first that needs it.
        start = perf_counter()
        baselines = Baselines(case.model, case.program, case.inputs, seed, baselines)
        for method, place in BASELINES.items():
            placed: dict[str, Placed | None] = {x: place(baselines, x) for x in baselines.steps}
            steps = {name: _step(case, name, x.sites, x.score) for name, x in placed.items() if x}
            seconds, start = perf_counter() - start, perf_counter()
            found = {"method": method, "agreement": baselines.agreement, "seconds": seconds}
            rows += _rows(seed, case, found, steps)
    return rows


def _about(seed: int, case: Case) -> Row:
    return {"seed": seed} | {x: getattr(case, x) for x in ("kind", "look", "source", "noise")}


def _rows(seed: int, case: Case, found: Row, steps: dict[str, Row]) -> list[Row]:
    """Every step of the program gets a row, so a method gains nothing by leaving one out."""
    every, placeable = {x.name: _step(case, x.name) for x in case.program.steps}, case.placeable
    return [
        _about(seed, case) | found | row | {"placeable": name in placeable}
        for name, row in (every | steps).items()
    ]


def _step(
    case: Case,
    name: str,
    sites: Sequence[str] = (),
    score: float | None = None,
    implemented: bool = True,
) -> Row:
    owners, truth = {site.partition(".")[0] for site in sites}, case.truth.get(name, [])
    return {
        "step": name,
        "sites": "+".join(sites),
        "truth": "+".join(truth),
        "score": None if score is None else round(score, 4),
        "right": implemented and bool(owners) and owners <= set(truth),
        "decoy": not owners.isdisjoint(case.decoys),
    }


def _is_with(case: Case, step: StepRecord) -> bool:
    """Whether its sites are those of the steps that the report says it cannot tell from it."""
    names = (step.name, *step.indistinguishable_from)
    truth = {site for name in names for site in case.truth.get(whole_of(name), [])}
    owners = {site.partition(".")[0] for site in step.sites}
    return step.verdict == "implemented" and bool(owners) and owners <= truth


def _coverage(seed: int, case: Case, scores: pd.DataFrame) -> list[Row]:
    """Each interval against the same score on many more pairs of other inputs."""
    more = sample(case.source, case.program, COVERAGE_FACTOR * SEQUENCES, seed + 1)
    size = COVERAGE_FACTOR * PAIRS
    settings = cm.Settings(seed=seed + 1, pairs=size, sequences=len(more) + 16, brief=True)
    exact = cm.analyze(case.model, case.program, inputs=more, settings=settings).scores
    keys = ["step", "site", "given", "pairing"]
    ours, theirs = (x[~x.in_subspace].assign(given=x.context.map(str)) for x in (scores, exact))
    both = ours.merge(theirs, on=keys, suffixes=("", "_exact"))
    # Scores of 0 and 1 are always covered, and equal scores are one case.
    both = both[both.score_exact.between(0.02, 0.98)].drop_duplicates(["score", "score_exact"])
    return [
        {"method": "coverage", "step": x["step"], "sites": x["site"], "score": round(x["score"], 4)}
        | {"right": x["interval"][0] <= x["score_exact"] <= x["interval"][1]}
        for x in both.to_dict("records")
    ]


def path(folder: Path, benchmark: str, half: str, part: str) -> Path:
    return folder / f"{benchmark}_{half}_{part}.csv"


def results(benchmark: str, half: str, folder: Path = RESULTS) -> pd.DataFrame:
    """The rows of the methods that have been run on a half, each with its verdict."""
    engine, baselines = (path(folder, benchmark, half, x) for x in (ENGINE, "baselines"))
    tables = [pd.read_csv(engine)] if engine.exists() else []
    if baselines.exists():
        calibration = path(folder, benchmark, "calibration", "baselines")
        if not calibration.exists():
            raise SystemExit(
                "the pass marks need a run with --methods baselines --half calibration"
            )
        tables.append(judged(pd.read_csv(baselines), tune(pd.read_csv(calibration))))
    if not tables:
        raise SystemExit(f"{folder} has no table of the {half} half; run without --summary")
    return pd.concat(tables, ignore_index=True)


def main(name: str) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    both = [ENGINE, "baselines"]
    parser.add_argument("--methods", nargs="*", choices=both, default=both)
    parser.add_argument("--half", choices=["calibration", "report"], default="calibration")
    parser.add_argument("--first", type=int, help="the first seed; by default, that of the half")
    parser.add_argument("--seeds", type=int, help="by default, all those of the half")
    parser.add_argument("--coverage", action="store_true", help="also check the engine's intervals")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--summary", action="store_true", help="only read the tables")
    options = parser.parse_args()
    usual = getattr(BENCHMARKS[name], options.half)
    seeds = usual[: options.seeds]
    if options.first is not None:
        seeds = range(options.first, options.first + (options.seeds or len(usual)))
    table = partial(path, options.out, name, options.half)
    work: dict[str, Callable[[int], list[Row]]] = {
        ENGINE: partial(run_seed, name, coverage=options.coverage),
        "baselines": partial(run_baselines, name),
    }
    parts = options.methods
    if models := BENCHMARKS[name].models:
        work["models"], parts = models, ["models", *parts]
    for part in [] if options.summary else parts:
        run_all(work[part], seeds, table(part), options.jobs)
    if table("models").exists():
        holds = pd.read_csv(table("models")).holds
        print(f"{holds.sum()} of {len(holds)} models meet their objective; the rest are dropped.")
    print(side_by_side(results(name, options.half, options.out)).to_string())
    if (calibration := path(options.out, name, "calibration", "baselines")).exists():
        marks = tune(pd.read_csv(calibration))
        named = {"agreement": marks.agreement} | marks.scores
        print("Pass marks:", ", ".join(f"{name} {mark:.4f}" for name, mark in named.items()))
