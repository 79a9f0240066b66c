"""Probing every step at every site, each score beside its controls."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.design import commonest, thin
from circuitmatch.experiment.sizes import REGRESSION_ROWS, SCORED_ROWS
from circuitmatch.experiment.views import View, views
from circuitmatch.models import Model
from circuitmatch.probes import linear
from circuitmatch.probes.linear import METRICS, Probe, Target
from circuitmatch.probes.sample import Activations
from circuitmatch.progress import Progress, silent, track
from circuitmatch.records.diagnostics import ProbeRecord
from circuitmatch.sites import Site, Sites

_MIN_ROWS = 8


@dataclass(frozen=True)
class _Rows:
    cells: Cells
    target: Target


@dataclass(frozen=True, eq=False)
class _Job:
    """One thing to read: its rows in each sample where there are enough, and they vary."""

    rows: dict[str, _Rows]


_Scores = dict[tuple[_Job, Site, str], float]


def probe_all(
    model: Model,
    control: Model,
    fit: Sample,
    test: Sample,
    longer: Sample | None,
    seed: int,
    progress: Progress = silent,
    sites: Sites | None = None,
) -> list[ProbeRecord]:
    """Probe every step at every site. Steps that do not vary on these inputs are left out."""
    samples = {"fit": fit, "test": test} | ({"longer": longer} if longer else {})
    plans = _plans(samples, seed, model.device)
    if not plans:
        return []
    sites = sites or model.sites_of("embed", "head", "mid", "mlp", "post")
    jobs = [job for _, _, job, _ in plans]
    rest = [job for *_, job in plans if job]
    work = [(model, jobs + rest), (control, jobs)]
    real, shuffled = (_scores(*x, samples, sites) for x in track(work, "Probing", progress))
    records = []
    for view, encoding, job, elsewhere in plans:
        train, held = job.rows["fit"], job.rows["test"]
        (probe,) = linear.fit(_context(fit.batch, train, fit.batch), [train.target])
        baseline = linear.score(probe(_context(test.batch, held, fit.batch)), held.target)
        records += [
            ProbeRecord(
                step=view.step.name,
                site=str(site),
                encoding=encoding,
                metric=METRICS[held.target.kind],
                score=real[job, site, "test"],
                control=shuffled[job, site, "test"],
                baseline=float(baseline),
                transfer=real.get((job, site, "longer")),
                transfer_control=shuffled.get((job, site, "longer")),
                elsewhere=real[elsewhere, site, "test"] if elsewhere else None,
                rows=len(held.cells),
                transfer_rows=len(job.rows["longer"].cells) if "longer" in job.rows else 0,
                sequences=len(np.unique(test.batch.sequence[held.cells])),
            )
            for site in sites
        ]
    return records


def _scores(
    model: Model, jobs: Iterable[_Job], samples: dict[str, Sample], sites: Sites
) -> _Scores:
    """Fit and score the probes.

    One sample's activations are held at a time, and jobs on the same rows are done together.
    """
    probes: dict[tuple[_Job, Site], Probe] = {}
    scores: dict[tuple[_Job, Site, str], Float[Tensor, ""]] = {}
    for name, sample in samples.items():
        together: dict[bytes, list[_Job]] = {}
        for job in dict.fromkeys(job for job in jobs if name in job.rows):
            together.setdefault(job.rows[name].cells.tobytes(), []).append(job)
        if not together:
            continue
        cells = [group[0].rows[name].cells for group in together.values()]
        read = Activations(model, sample.batch, sites, np.concatenate(cells))
        for group, own in zip(together.values(), cells, strict=True):
            for site in sites:
                X = read(site, own)
                if name == "fit":
                    fitted = linear.fit(X, [job.rows[name].target for job in group])
                    probes |= {(job, site): x for job, x in zip(group, fitted, strict=True)}
                    continue
                for job in group:
                    scores[job, site, name] = linear.score(
                        probes[job, site](X), job.rows[name].target
                    )
    return dict(zip(scores, torch.stack(list(scores.values())).tolist(), strict=True))


def _plans(
    samples: dict[str, Sample], seed: int, device: torch.device
) -> list[tuple[View, str, _Job, _Job | None]]:
    """Plan for each view and encoding a job where the step is needed, and one where it is not."""
    known: dict[int, _Job] = {}

    def job(view: View, encoding: str, chosen: dict[str, Points]) -> _Job | None:
        rows: dict[str, _Rows] = {}
        for name, points in chosen.items():
            y = view.target(samples[name].trace, points, encoding)
            if len(y) >= _MIN_ROWS and (y != y[:1]).any():
                like = (rows["fit"].target.kind, rows["fit"].target.classes) if rows else ()
                rows[name] = _Rows(points.cells, Target(y, device, *like))
            elif name != "longer":
                return None
        # Steps with equal values, such as a count of 0 or 1 and its test, are probed once.
        key = hash(tuple((x.cells.tobytes(), x.target.y.tobytes()) for x in rows.values()))
        return known.setdefault(key, _Job(rows)) if rows else None

    plans, fit = [], samples["fit"]
    for step in fit.program.steps:
        for view in views(fit.trace, step, fit.points(step.name)):
            needed, rest = {}, {}
            for name, sample in samples.items():
                batch, most = sample.batch, REGRESSION_ROWS if name == "fit" else SCORED_ROWS
                points = sample.needed[step.name] if view.fixed else sample.points(step.name)
                needed[name] = thin(view.anchored(points), batch, most, seed)
                if name != "longer" and len(step.indices) < 2:
                    others = np.flatnonzero(~batch.mask(points.cells))
                    rest[name] = thin(Points.at(others), batch, most, seed)
            for encoding in view.encodings:
                if main := job(view, encoding, needed):
                    plans.append((view, encoding, main, job(view, encoding, rest)))
    return plans


def _context(batch: Batch, rows: _Rows, fitted_on: Batch) -> Float[Tensor, "n d"]:
    """Return what a model knows without attention: the token and the place."""
    tokens = commonest(fitted_on.symbols)
    place = batch.place[rows.cells, None]
    indicators = [batch.symbols[rows.cells, None] == tokens, place == commonest(fitted_on.place)]
    matrix = np.hstack([*indicators, place, 1 / (place + 1)], dtype=np.float32)
    return torch.from_numpy(matrix).to(rows.target.values.device)
