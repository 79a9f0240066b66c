"""Are models that fail at length explained, and mended?

    python -m analyses.mending report|calibration|study [--jobs N] [--summary]

`report` and `calibration` are the halves of the ordinary benchmark. `study` has the study's runs
that fit, have a program and fail. A run that was stopped goes on from the models it had finished.
"""

import argparse
from functools import partial
from time import process_time

import numpy as np
import pandas as pd
import torch

import circuitmatch as cm
from analyses.length_cases import LengthCase, length_case, numbers
from analyses.running import RESULTS, Row, run_all
from circuitmatch.experiment.criteria import MENDED, SHORT_LOSS
from circuitmatch.records.mending import AS_IT_IS, BASELINE

FACTORS = ("position ids", "distances", "keys", "counts")
_AT_ONCE = 100


def accuracy(case: LengthCase, model: cm.Model | torch.nn.Module) -> float:
    """Return the share of the fresh inputs that are wholly right. A module is run as it is."""
    batch, wanted = case.fresh, case.program.predict(case.fresh)
    program, readout, _ = cm.load_model(case.model).bound(case.program, batch)
    scored = readout.scored(program.run(batch))
    if isinstance(model, cm.Model):
        given = model.predict(case.program, batch)
    else:
        ids = torch.from_numpy(batch.symbols).view(len(batch), -1)
        with torch.no_grad():
            given = (
                torch.cat([model(x).argmax(-1) for x in ids.split(_AT_ONCE)])
                .numpy()
                .ravel()[scored]
            )
    is_wrong = (given != wanted) & (wanted >= 0)
    return 1 - len(np.unique(batch.sequence[scored][is_wrong])) / len(batch)


def run_case(models: str, number: int) -> list[Row]:
    """Return a row for each remedy of a failing model, or one row for any other model."""
    case = length_case(models, number)
    model = case.model if isinstance(case.model, torch.nn.Module) else cm.load_model(case.model)
    about: Row = {"model": case.name, "task": case.task, "positions": case.positions}
    about["before"] = accuracy(case, model)
    if about["before"] >= MENDED.level:
        return [about]
    start = process_time()
    result = cm.repair(case.model, case.program, every_remedy=True, **case.given)
    about |= {"seconds": process_time() - start, "outcome": result.outcome}
    found, record = result.before.report.diagnosis, result.record
    assert found
    blamed = [x for x in found.blamed if x.confirmed]
    causes = [x for x in found.confirmed_causes if x.factor]
    # A remedy that changes the code leaves the module as it was, and so counts as a miss.
    about["after"] = accuracy(case, result.module or result.model)
    about |= {"verdict": record.verdict_before, "verdict_after": record.verdict_after}
    about |= {"at_length": found.outcome, "blamed": "; ".join(x.step for x in blamed)}
    about |= {"suggested": "; ".join(x.step for x in found.blamed if not x.confirmed)}
    about |= {"share": blamed[0].share if blamed else None}
    about |= {"causes": "; ".join(x.kind for x in found.confirmed_causes)}
    about |= {"factor": causes[0].factor if causes else None}
    return [
        about
        | {"remedy": x.name, "chosen": x.name == record.chosen, "answers": "; ".join(x.answers)}
        | {"steps": x.steps, "longest_input": x.longest_input}
        | {"short": x.by_length[0].exact_match, "long": x.by_length[-1].exact_match}
        for x in record.remedies
    ]


def by_model(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each failing model, with what was achieved for it."""
    rows = []
    for _, own in table.dropna(subset="remedy").groupby("model", sort=False):
        first, remedies = own.iloc[0], own.set_index("remedy")
        taken = own[own.chosen.eq(True)]
        short = taken.short.iloc[0] if len(taken) else remedies.short[AS_IT_IS]
        keeps_short = short >= remedies.short[AS_IT_IS] - SHORT_LOSS
        row = dict(first[["model", "task", "positions", "before", "after", "factor", "seconds"]])
        row |= {"step": pd.notna(first.blamed), "cause": pd.notna(first.factor)}
        row |= {"step, or unconfirmed": row["step"] or pd.notna(first.suggested)}
        row |= {
            "mended": first.after >= MENDED.level and keeps_short,
            "short_loss": remedies.short[AS_IT_IS] - short,
        }
        row["plain"] = remedies.long.get(BASELINE, remedies.long[AS_IT_IS])
        row["by_plain"] = row["plain"] >= MENDED.level
        row |= {"implements": first.verdict_after == "implements"}
        row |= {"remedy": taken.remedy.iloc[0] if len(taken) else None}
        rows.append(row | _answered(own, first.factor))
    return pd.DataFrame(rows)


def _answered(remedies: pd.DataFrame, factor: str | float) -> Row:
    """Set the best remedy that answers the first cause against the best that does not.

    A remedy that answers every cause says nothing of any, and is left out.
    """
    answers = remedies.answers.fillna("").str.split("; ")
    is_single = answers.map(lambda x: len(x) < len(FACTORS)) & ~remedies.remedy.str.contains(
        "more steps"
    )
    ours = remedies.long[is_single & answers.map(lambda x: factor in x)]
    others = remedies.long[is_single & answers.map(lambda x: factor not in x)]
    if not len(ours):
        return {"answer wins": False, "answer ties": False}
    return {"answer wins": ours.max() > others.max(), "answer ties": ours.max() == others.max()}


def summary(table: pd.DataFrame) -> None:
    models = by_model(table).assign(failing=1)
    print(f"{len(models)} of {table.model.nunique()} models get under {MENDED.level} at length.")
    counted = [
        "failing",
        "step",
        "step, or unconfirmed",
        "cause",
        "mended",
        "by_plain",
        "implements",
    ]
    pd.set_option("display.width", 120, "display.max_columns", None)
    print(
        pd.concat(
            [models.groupby("positions")[counted].sum(), models[counted].sum().to_frame("all").T]
        )
    )
    print(models.groupby("factor")[["failing", "answer wins", "answer ties"]].sum())
    print(models.remedy.value_counts().to_string())
    print(models[["before", "after", "short_loss", "seconds"]].describe().round(3))
    missed = models[~(models.step & models.cause & models.mended)]
    print(
        missed[
            ["model", "task", "positions", "before", "after", "step", "cause", "remedy"]
        ].to_string()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", choices=("report", "calibration", "study"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--summary", action="store_true", help="only read the table")
    options = parser.parse_args()
    path = RESULTS / f"mending_{options.models}.csv"
    if not options.summary:
        run_all(partial(run_case, options.models), numbers(options.models), path, options.jobs)
    summary(pd.read_csv(path))


if __name__ == "__main__":
    main()
