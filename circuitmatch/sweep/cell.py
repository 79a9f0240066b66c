"""The work of one cell. Its folder holds all its state, so any process can take it up."""

import json
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from circuitmatch import tasks, theory
from circuitmatch.alignment.analysis import Analysis
from circuitmatch.crasp import load_program
from circuitmatch.data.files import check_format, write_atomically
from circuitmatch.data.names import readable
from circuitmatch.data.vocab import SEP
from circuitmatch.errors import CircuitMatchError
from circuitmatch.experiment.hypothesis import Hypothesis
from circuitmatch.experiment.sizes import can_survey
from circuitmatch.heads.api import describe_heads
from circuitmatch.models import Model, load_model
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.records.heads import NOT_DESCRIBED
from circuitmatch.result import Alignment
from circuitmatch.stages import full_report
from circuitmatch.sweep.grid import FORMAT, Cell
from circuitmatch.tasks.registry import is_known
from circuitmatch.tracking.following import Follower
from circuitmatch.training import train
from circuitmatch.training.recipe import FITS

Row = dict[str, Any]

_INVARIANCE_SEQUENCES = 32


def stored(folder: Path) -> dict[str, Any] | None:
    """Return a cell's `result.json`: its `key`, its `status`, and its `rows` of the table."""
    path = folder / "result.json"
    try:
        result = dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return None
    check_format(path, result.get("format"), FORMAT)
    return result


def is_done(cell: Cell, folder: Path) -> bool:
    result = stored(folder)
    return result is not None and (result["key"], result["status"]) == (cell.key, "done")


def run_cell(cell: Cell, folder: Path, device: str) -> None:
    """Run one cell. A fault of the cell is recorded with whatever was measured, and not raised."""
    rows: list[Row] = []
    try:
        # Its files may be edited while it runs, and the key must be of what was read.
        _ = cell.key
        _fill(rows, cell, folder, device)
    except Exception as error:  # One cell's fault must not stop the others.
        if not isinstance(error, CircuitMatchError):
            write_atomically({folder / "traceback.txt": readable(traceback.format_exc()).encode()})
        record(cell, folder, rows, str(error) or type(error).__name__)
    else:
        record(cell, folder, rows)


def _fill(rows: list[Row], cell: Cell, folder: Path, device: str) -> None:
    """Add a row for each of the cell's models, from the latest back."""
    paths, load = [*models_of(cell, folder, device)], partial(load_model, module=cell.module)
    follower, found = None, list[Hypothesis]()
    for path in reversed(paths):
        rows.insert(0, {})
        model = load(path, device)
        task = _measure(cell, model, rows[0])
        if follower := follower or _follower(cell, task):
            analysis = follower.analyse(model)
            found.insert(0, analysis.hypothesis)
            rows[0] |= _reported(analysis, follower, _report_path(Path(path), folder))
        elif cell.settings and task and can_survey(model):
            rows[0] |= _described(cell, model, task)
    if follower is None:
        return
    improved = follower.second_looks(found, lambda k: follower.analyse(load(paths[k], device)))
    for k, analysis in improved:
        rows[k] |= _reported(analysis, follower, _report_path(Path(paths[k]), folder))


def record(cell: Cell, folder: Path, rows: list[Row], error: str = "") -> None:
    status = "failed" if error else "done"
    about: Row = {"cell": cell.name, "label": cell.label, "status": status, "error": error}
    about |= {"task": cell.task} | (asdict(cell.recipe) if cell.recipe else {"model": cell.model})
    result = {"format": FORMAT, "key": cell.key, "status": status}
    rows = [
        {name: readable(x) if isinstance(x, str) else x for name, x in (about | row).items()}
        for row in rows or [{}]
    ]
    text = json.dumps(result | {"rows": rows}, indent=1)
    write_atomically({folder / "result.json": text.encode()})


def models_of(cell: Cell, folder: Path, device: str) -> Iterator[str]:
    """Yield the paths of a cell's models, with the final one last. It is trained if need be."""
    if cell.model:
        yield cell.model
        return
    final, state = folder / "model.pt", folder / "model.pt.state"
    if not final.exists():
        train(
            tasks.get(cell.task or ""),
            cell.recipe,
            device,
            state=state,
            snapshot_every=cell.snapshot_every,
            on_snapshot=lambda step, x: x.save(folder / f"step{step:07}.pt"),
        ).save(final)
        state.unlink(missing_ok=True)
    last = f"step{Checkpoint.load(final).training['steps_taken']:07}.pt"
    yield from (str(x) for x in (*sorted(folder.glob("step*.pt")), final) if x.name != last)


def _measure(cell: Cell, model: Model, row: Row) -> tasks.Task | None:
    """Add what needs no program to the row, and return the model's task."""
    if trained := model.training:
        row |= {
            "step": trained["steps_taken"],
            "fits": next(iter(trained["accuracy"].values())) >= FITS,
        }
        for name in ("accuracy", "loss"):
            row |= {f"{name}_{k}": x for k, x in enumerate(trained.get(name, {}).values(), 1)}
    # A model that runs through hooks has no R(T).
    if model.transformer:
        terms = theory.regularizer(model)
        row |= {f"R_{name}": x for name, x in asdict(terms).items()} | {"R": terms.total}
        row["R_learned"] = terms.learned
    named = cell.task or model.task
    task = tasks.get(named) if named and (cell.task or is_known(named)) else None
    if task:
        batch = task.sample(_INVARIANCE_SEQUENCES, model.train_lengths)
        shift = theory.translation_invariance(model, batch.with_vocab(model.vocab or task.vocab))
        row |= {"task": task.name} | {f"shift_{k}": x for k, x in asdict(shift).items()}
    return task


def _follower(cell: Cell, task: tasks.Task | None) -> Follower | None:
    """Return what analyses the cell's models, unless there is no program or no analysis."""
    program = load_program(cell.program) if cell.program else task and task.program
    if not cell.settings or not program:
        return None
    given = None if cell.inputs else cell.task
    return Follower(program, given, cell.inputs, cell.longer, cell.settings)


def _described(cell: Cell, model: Model, task: tasks.Task) -> Row:
    given, where = None if cell.inputs else cell.task, _trained_at(task)
    return _heads(
        describe_heads(model, task=given, inputs=cell.inputs, where=where, settings=cell.settings)
    )


def _report_path(model: Path, folder: Path) -> Path:
    is_snapshot = model.parent == folder and model.stem != "model"
    return (folder / model.stem if is_snapshot else folder) / "report.json"


def _reported(analysis: Analysis, follower: Follower, target: Path) -> Row:
    """Write the report, and return what the table shows of it."""
    report, _ = full_report(analysis, follower.given_longer, with_heads=True, with_diagnosis=True)
    write_atomically({target: report.model_dump_json(indent=1).encode()})
    row: Row = {
        "program": Path(follower.program.name).name,
        "verdict": report.verdict,
        "agreement": report.behaviour.agreement,
        "scored_positions": report.behaviour.positions,
        "alignment": report.alignment,
        "step_verdicts": "; ".join(
            f"{x.name} {x.verdict} {'+'.join(x.sites)}".strip() for x in report.steps
        ),
        "faithfulness": report.faithfulness.score if report.faithfulness else None,
        **_heads(Alignment(report).heads),
    }
    if found := report.diagnosis:
        row |= {
            "at_length": found.outcome,
            "longer_lengths": "{} to {}".format(*found.by_length[-1].lengths),
            "longer_exact_match": found.exact_match,
            "blamed": "; ".join(f"{x.step} {'+'.join(x.sites)}" for x in found.blamed),
            "repaired": found.blamed[0].repaired if found.blamed else None,
            "blamed_share": found.blamed[0].share if found.blamed else None,
            "confirmed": found.blamed[0].confirmed if found.blamed else None,
            "causes": "; ".join(dict.fromkeys(x.kind for x in found.confirmed_causes)),
        }
    return row


def _trained_at(task: tasks.Task) -> str | None:
    """Return where to score, if the answer is one token, since training says nothing after it."""
    tokens = task.sample(1).tokens(0)
    covered = [x for x, target in zip(tokens, task.targets(tokens), strict=True) if target]
    return f"Q[{SEP}]" if covered == [SEP] else None


def _heads(table: pd.DataFrame) -> Row:
    texts = table.operation.where(table.operation != NOT_DESCRIBED, "reads " + table.reads)
    texts = texts.where(table.reads != NOT_DESCRIBED, NOT_DESCRIBED)
    return {
        "operations": "; ".join(
            f"{site} {text}" for site, text in zip(table.site, texts, strict=True)
        ),
        "heads_needed": len(table),
        "heads_in_crasp": int(table.in_crasp.eq(True).sum()),
        "heads_outside_crasp": int(table.in_crasp.eq(False).sum()),
        "heads_overlap": float(table.overlap.astype(float).min()) if table.overlap.any() else None,
    }
