"""How often is the right step blamed? Diagnose compiled models with one planted fault.

    python -m analyses.faults [--half report] [--seeds N] [--summary]

Each seed gives a faulty model and the sound one that it was made from. The diagnosis was developed
on the calibration half.
"""

import argparse
from pathlib import Path

import pandas as pd

import circuitmatch as cm
from analyses.fault_cases import FAULTS, planted
from analyses.running import RESULTS, Row, run_all

HALVES = {"calibration": 0, "report": 1_000}
PAIRS = 192


def run_seed(seed: int) -> list[Row]:
    case, settings = planted(seed), cm.Settings(seed=seed, pairs=PAIRS, brief=True)
    given = {"inputs": case.inputs, "longer": case.longer}
    result = cm.analyze(case.faulty, case.program, settings=settings, **given)  # type: ignore[arg-type]
    truth = {name: sites for name, sites in case.sound.truth.items() if sites}
    sound = cm.validate(case.sound, case.program, truth, settings=settings, **given)  # type: ignore[arg-type]
    found, control = result.report.diagnosis, sound.report.diagnosis
    assert found and control
    first = found.blamed[0] if found.blamed else None
    factors = {x.factor for x in found.confirmed_causes if x.factor}
    best = max(found.repairs, key=lambda x: x.exact_match, default=None)
    return [
        {"seed": seed, "kind": case.kind, "site": case.site, "at_fault": "+".join(case.at_fault)}
        | {"verdict": result.verdict, "exact_match": found.exact_match}
        | {"blamed": first and first.step, "sites": first and "+".join(first.sites)}
        | {"repaired": first and first.repaired, "share": first and first.share}
        | {"confirmed": bool(first and first.confirmed), "all_blamed": len(found.blamed)}
        | {"causes": "; ".join(x.kind for x in found.confirmed_causes)}
        | {"true_factor": case.factor in factors, "false_factor": bool(factors - {case.factor})}
        | {"right": bool(first and first.step in case.at_fault), "choices": len(found.repairs)}
        | {"right_by_best_repair": bool(best and best.steps[-1] in case.at_fault)}
        | {
            "chance": sum(x.steps[-1] in case.at_fault for x in found.repairs)
            / max(len(found.repairs), 1)
        }
        | {"sound_blamed": bool(control.blamed), "sound_outcome": control.outcome}
    ]


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Numbers of models, for each kind of fault and in all."""
    figures = pd.DataFrame(
        {
            "models": 1,
            "faulty step first": table.right,
            "another step first": ~table.right & table.blamed.notna(),
            "no blame": table.blamed.isna(),
            "by the best repair": table.right_by_best_repair,
            "by chance": table.chance,
            "a cause": table.causes.notna(),
            "the true factor": table.true_factor,
            "a false one": table.false_factor,
            "sound models blamed": table.sound_blamed,
        }
    )
    by_kind = figures.groupby(table.kind).sum().reindex(list(FAULTS)).dropna()
    return pd.concat([by_kind, figures.sum().to_frame("all").T]).round().astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--half", choices=HALVES, default="calibration")
    parser.add_argument("--seeds", type=int, default=80)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--summary", action="store_true", help="only read the table")
    options = parser.parse_args()
    first, path = HALVES[options.half], options.out / f"faults_{options.half}.csv"
    if not options.summary:
        run_all(run_seed, range(first, first + options.seeds), path, options.jobs)
    print(summarise(pd.read_csv(path)).to_string())


if __name__ == "__main__":
    main()
