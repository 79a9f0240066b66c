"""Probing from a notebook: a model, a program and a batch in; arrays or a table out."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from circuitmatch.crasp import Program
from circuitmatch.crasp.sample import Sample
from circuitmatch.errors import InputError
from circuitmatch.inputs import Sequences
from circuitmatch.models import Model
from circuitmatch.probes.layers import ProbeRecord, probe_all
from circuitmatch.probes.linear import Labels
from circuitmatch.probes.sample import Activations
from circuitmatch.probes.views import View, views
from circuitmatch.sites import Site


def probe_data(
    model: Model,
    program: Program,
    batch: Sequences,
    step: str,
    site: str | Site,
    encoding: str | None = None,
) -> tuple[Float[np.ndarray, "n d"], Labels]:
    """Activations and the step's values, at the positions where the output needs the step.

    The default encoding is the first that `probe_layers` lists for the step. Rows of one
    sequence are alike, so split them by `probe_groups`, never at random.
    """
    sample = Sample(*model.bound(program, batch))
    view, encoding = _view(sample, step, encoding)
    points, place = view.anchored(sample.points(step)), Site.parse(site)
    read = Activations(model, sample.batch, (place,), points.cells)
    return read(place, points.cells).cpu().numpy(), view.target(sample.trace, points, encoding)


def probe_groups(model: Model, program: Program, batch: Sequences, step: str) -> np.ndarray:
    """The sequence of each row of `probe_data`, for scikit-learn's `groups`."""
    sample = Sample(*model.bound(program, batch))
    return sample.batch.sequence[np.unique(sample.points(program.step(step).name).cells)]


def probe_layers(
    model: Model, program: Program, batch: Sequences, longer: Sequences | None = None, seed: int = 0
) -> pd.DataFrame:
    """Probe every step at every site: fit on half the sequences, score on the rest.

    The column `transfer` is the score on `longer`, without refitting.
    """
    rng = np.random.default_rng(seed)
    sample = Sample(*model.bound(program, batch))
    sample = sample.of(sample.batch.distinct())
    if len(sample.batch) < 2:
        raise InputError("probing needs at least two different sequences")
    halves = np.array_split(rng.permutation(len(sample.batch)), 2)
    fit, test = (sample.of(sample.batch.take(half)) for half in halves)
    further = Sample(*model.bound(program, longer)) if longer is not None else None
    records = probe_all(model, model.shuffled(seed), fit, test, further, seed)
    return pd.DataFrame([dict(record) for record in records], columns=[*ProbeRecord.model_fields])


def _view(sample: Sample, step: str, encoding: str | None) -> tuple[View, str]:
    found = views(sample.trace, sample.program.step(step), sample.points(step))
    options = {name: view for view in found for name in view.encodings}
    encoding = encoding or next(iter(options))
    if encoding not in options:
        raise InputError(f"{step} has no encoding {encoding}; it has {', '.join(options)}")
    return options[encoding], encoding
