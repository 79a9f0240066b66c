"""From an expression to a model that generalizes, for each language of a published table.

    python -m analyses.languages programs regular_languages.csv
    python -m analyses.languages models

The table has the columns `regex` and `in_crasp`. By default, they are read from the last result.
A run that was stopped goes on from what it had finished.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import circuitmatch as cm
from analyses.language_checks import mistakes
from analyses.running import RESULTS, Row, run_all
from circuitmatch import training
from circuitmatch.crasp.fragment import fragment
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.tasks.registry import task_name
from circuitmatch.training.guided.layout import Layout

PROGRAMS = RESULTS / "language_programs.csv"
MODELS = RESULTS / "language_models.csv"
PREDICTIONS = "accept", "state", "next"
TIMES = 1, 10
STRINGS = 500
GENERALIZES = 0.99
RECIPE = replace(training.GUIDED, bins=max(TIMES), eval_size=20)
PLAIN_STEPS = 3_000
"""A guided step runs its batch about three times, under different interventions."""
_CONTEXT = 501


def written(table: pd.DataFrame, number: int) -> list[Row]:
    """Decide one language, and verify its program for each kind of prediction."""
    regex, rows = table.regex[number], []
    # The first call imports the libraries, which is no part of the time.
    cm.decide("(ab)*")
    for predict in PREDICTIONS:
        start = time.perf_counter()
        found = cm.decide(regex, predict=predict)
        row = {"regex": regex, "in_crasp": table.in_crasp[number], "predict": predict}
        row |= {"counting": found.counting, "fragment": found.fragment}
        row["seconds"] = time.perf_counter() - start
        if program := found.program:
            verified = cm.verify(program)
            row |= {"steps": len(program.steps), "layers": fragment(program).layers}
            row |= {"outcome": verified.outcome, "proof": verified.proof, "length": verified.length}
            row["mistakes"] = mistakes(found)
        rows.append(row)
    return rows


def trained(table: pd.DataFrame, device: str, number: int) -> list[Row]:
    """Train one model. The numbers go through the languages once guided, and then plainly."""
    regex, is_guided = table.regex[number % len(table)], number < len(table)
    found = cm.decide(regex, predict="state")
    if not (program := found.program):
        return []
    if is_guided:
        checkpoint = training.train(program, RECIPE, device, towards=program)
    else:
        layers, heads, d_model = Layout(program, _CONTEXT).shape(None, None, None)
        recipe = replace(RECIPE, layers=layers, heads=heads, d_model=d_model, optimizer="soap")
        # With no positions, as in the published runs, wherever the language needs none.
        positions = "nope" if found.fragment == "plain" else "ape"
        recipe = replace(recipe, steps=PLAIN_STEPS, eval_every=PLAIN_STEPS, positions=positions)
        checkpoint = training.train(program, recipe, device)
    row = {"regex": regex, "counting": found.counting, "fragment": found.fragment}
    row |= {"arm": "guided" if is_guided else "plain", "device": device}
    row |= {x: checkpoint.training["recipe"][x] for x in ("layers", "heads", "d_model")}
    return [row | _measured(cm.load_model(checkpoint, device), found)]


def _measured(model: cm.Model, found: cm.Decision) -> Row:
    """The share of whole strings that are right, at the training lengths and at ten times those."""
    assert found.program
    task, row = cm.tasks.get(str(task_name(found.program))), {"strings": float(STRINGS)}
    for times in TIMES:
        lengths = 50 * (times - 1) + 1, 50 * times
        batch = replace(task, max_length=lengths[1]).sample(STRINGS, lengths, 1_000)
        readout = Readout.of(found.program)
        sample = Sample(found.program, readout, batch := batch.with_vocab(readout.vocab))
        is_right = np.ones(STRINGS, bool)
        is_right[batch.sequence[sample.answered[~Scorer(model, sample).right]]] = False
        row[f"accuracy_{times}"] = is_right.mean()
    automaton = found.language.automaton
    is_member = np.array([automaton.accepts(batch.tokens(k)[1:]) for k in range(STRINGS)])
    row["members"] = is_member.sum()
    row["accuracy_members"] = is_right[is_member].mean() if is_member.any() else np.nan
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["programs", "models"])
    parser.add_argument("table", type=Path, nargs="?", default=PROGRAMS)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    table = pd.read_csv(given.table).drop_duplicates("regex", ignore_index=True)
    if given.part == "programs":
        run_all(partial(written, table), table.index, PROGRAMS, given.jobs)
    else:
        run_all(partial(trained, table, given.device), range(2 * len(table)), MODELS, given.jobs)
