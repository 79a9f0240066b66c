"""Probing every step at every site, each score beside its controls."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel

from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp.points import Points
from circuitmatch.models import Model
from circuitmatch.probes.estimator import METRICS, Labels, StepProbe, kind_of
from circuitmatch.probes.sample import Activations, Sample, thin
from circuitmatch.probes.views import View, views
from circuitmatch.progress import Progress, silent, track
from circuitmatch.sites import Site

MAX_ROWS = 3_000
_MIN_ROWS = 8
_MAX_CLASSES = 256


class ProbeRecord(BaseModel):
    """One probe, fitted on one set of sequences and scored on others. None: not measurable."""

    step: str
    site: str
    encoding: str
    metric: str
    score: float
    control: float
    """The same probe, refitted on the model with its weights shuffled."""
    baseline: float
    """A probe of the current token and the position alone."""
    transfer: float | None
    """On longer inputs, without refitting."""
    transfer_control: float | None
    elsewhere: float | None
    """Fitted and scored at the positions where the step is not needed."""
    rows: int
    transfer_rows: int
    sequences: int


@dataclass(frozen=True)
class _Rows:
    cells: Cells
    y: Labels


def probe_all(
    model: Model,
    control: Model,
    fit: Sample,
    test: Sample,
    longer: Sample | None,
    rng: np.random.Generator,
    progress: Progress = silent,
) -> list[ProbeRecord]:
    """Steps that do not vary on these inputs are left out."""
    samples = {"fit": fit, "test": test} | ({"longer": longer} if longer else {})
    jobs = _jobs(samples, rng)
    if not jobs:
        return []
    sites = model.sites_of("embed", "head", "mid", "mlp", "post")
    real, shuffled = {}, {}
    for name in track(list(samples), "Reading activations", progress):
        parts = [r.cells for *_, rows in jobs for key, r in rows.items() if key.startswith(name)]
        cells, batch = np.concatenate([np.zeros(0, np.int64), *parts]), samples[name].batch
        real[name], shuffled[name] = (Activations(m, batch, sites, cells) for m in (model, control))

    def scores(
        read: dict[str, Activations], site: Site, rows: dict[str, _Rows], suffix: str = ""
    ) -> list[float | None]:
        """On held-out and on longer inputs."""
        train = rows["fit" + suffix]
        probe = StepProbe().fit(read["fit"](site, train.cells), train.y)
        held = [(name, rows.get(name + suffix)) for name in ("test", "longer")]
        return [probe.score(read[name](site, r.cells), r.y) if r else None for name, r in held]

    records = []
    for view, encoding, rows in track(jobs, "Probing", progress):
        train, held = rows["fit"], rows["test"]
        context = StepProbe().fit(_context(fit.batch, train.cells, fit.batch), train.y)
        baseline = context.score(_context(test.batch, held.cells, fit.batch), held.y)
        has_rest = "fit rest" in rows and "test rest" in rows
        for site in sites:
            score, transfer = scores(real, site, rows)
            untrained, untrained_transfer = scores(shuffled, site, rows)
            assert score is not None and untrained is not None
            records.append(
                ProbeRecord(
                    step=view.step.name,
                    site=str(site),
                    encoding=encoding,
                    metric=METRICS[kind_of(held.y)],
                    score=score,
                    control=untrained,
                    baseline=baseline,
                    transfer=transfer,
                    transfer_control=untrained_transfer,
                    elsewhere=scores(real, site, rows, " rest")[0] if has_rest else None,
                    rows=len(held.cells),
                    transfer_rows=len(rows["longer"].cells) if "longer" in rows else 0,
                    sequences=len(np.unique(test.batch.sequence[held.cells])),
                )
            )
    return records


def _jobs(
    samples: dict[str, Sample], rng: np.random.Generator
) -> list[tuple[View, str, dict[str, _Rows]]]:
    """For each view and encoding, the rows of each sample, where there are enough that vary."""
    jobs, fit = [], samples["fit"]
    for step in fit.program.steps:
        for view in views(fit.trace, step, fit.points(step.name)):
            chosen = {}
            for name, sample in samples.items():
                points = sample.needed[step.name] if view.fixed else sample.points(step.name)
                chosen[name] = sample, thin(view.anchored(points), MAX_ROWS, rng)
                if name != "longer" and len(step.indices) < 2:
                    rest = np.setdiff1d(np.arange(len(sample.batch.symbols)), points.cells)
                    chosen[f"{name} rest"] = sample, thin(Points.at(rest), MAX_ROWS, rng)
            for encoding in view.encodings:
                rows = {}
                for name, (sample, points) in chosen.items():
                    y = view.target(sample.trace, points, encoding)
                    if len(y) >= _MIN_ROWS and (y != y[:1]).any():
                        rows[name] = _Rows(points.cells, y)
                if "fit" in rows and "test" in rows:
                    jobs.append((view, encoding, rows))
    return jobs


def _context(batch: Batch, cells: Cells, fitted_on: Batch) -> Float[np.ndarray, "n d"]:
    """What a model knows without attention: the token and the place."""
    tokens = commonest(fitted_on.symbols)
    place = batch.place[cells, None]
    indicators = [batch.symbols[cells, None] == tokens, place == commonest(fitted_on.place)]
    return np.hstack([*indicators, place, 1 / (place + 1)])


def commonest(values: np.ndarray) -> np.ndarray:
    """The distinct values, cut to a number that a regression can take as indicators."""
    distinct, times = np.unique(values, return_counts=True)
    return distinct[np.argsort(-times, kind="stable")[:_MAX_CLASSES]]
