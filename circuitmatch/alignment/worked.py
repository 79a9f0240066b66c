"""One intervention in full, for a reader to follow."""

from collections.abc import Mapping

import numpy as np
import torch

from circuitmatch.alignment.findings import Finding
from circuitmatch.alignment.patterns import predicted
from circuitmatch.alignment.records import Gaze, Worked
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.models import Model
from circuitmatch.models.outputs import choices
from circuitmatch.patching.interchange import Patcher
from circuitmatch.probes.sample import Sample
from circuitmatch.sites import Site, names

_READABLE = 10
_SHOWN_HEADS = 4


def worked(name: str, findings: Mapping[str, Finding]) -> Worked | None:
    """The pair is chosen by its length alone, so the model may well not follow the program."""
    finding = findings[name]
    if (place := finding.place) is None or finding.learned:
        return None
    every, model = place.experiment.report.pairs, place.experiment.models[0]
    new = every.counterfactual(place.steps)
    telling = new.changed & new.distinct
    rows = np.flatnonzero(telling if telling.any() else new.changed)
    row = rows[np.argmin(np.abs(every.base.batch.place[every.cells[rows]] - _READABLE))]
    pairs, at = every.take(every.pair[[row]]), int(every.base.batch.place[every.cells[row]])
    base, source, readout = pairs.base, pairs.source.batch, pairs.base.readout
    patcher = Patcher(model, base.batch, source, pairs.paired, np.array([at]))
    runs = patcher.interchange(()), patcher.interchange(place.sites, place.trial.real.bases)
    given = readout.model_predictions(choices(readout, torch.cat(runs)).cpu().numpy())
    heads = sorted({site.owner for site in place.sites if site.owner})[:_SHOWN_HEADS]
    return Worked(
        step=name,
        swapped=list(place.steps),
        sites=names(place.sites),
        base=base.batch.tokens(0)[: at + 1],
        source=source.tokens(0)[: pairs.paired[at] + 1],
        program_before=readout.describe(every.predictions, row),
        program_after=readout.describe(new.predictions, row),
        model_before=readout.describe(given, 0),
        model_after=readout.describe(given, 1),
        attention=_gaze(model, base, name, at, heads) if heads and finding.credited else None,
    )


def _gaze(model: Model, base: Sample, name: str, at: int, heads: list[Site]) -> Gaze:
    """From the last position up to `at` that needs the nearest count behind the step."""
    counts = [x.name for x in base.program.lineage(name) if own_count(x)]
    patterns = {}
    if counts and len(base.needed[counts[-1]]):
        cells, options = predicted(base, counts[-1])
        if len(rows := np.flatnonzero(cells <= at)):
            at, patterns = int(cells[rows[-1]]), {kind: x[rows[-1]] for kind, x in options.items()}
    found = {
        str(x): y[0, at, : at + 1].cpu().numpy()
        for x, y in model.attention(base.batch, heads).items()
    }
    mean = np.mean(list(found.values()), axis=0)
    best = max(
        (x[: at + 1] for x in patterns.values()),
        key=lambda x: np.minimum(x, mean).sum(),
        default=None,
    )
    return Gaze(
        place=at,
        heads={head: x.astype(float).round(3).tolist() for head, x in found.items()},
        predicted=None if best is None else best.round(3).tolist(),
    )
