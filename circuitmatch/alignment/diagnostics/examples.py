"""One intervention in full, for a reader to follow."""

import numpy as np

from circuitmatch.alignment.diagnostics.attention import predicted
from circuitmatch.alignment.experiment import Experiment
from circuitmatch.causal import Variable
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Model
from circuitmatch.report.records import AttentionPattern, Worked
from circuitmatch.sites import Site, names

_READABLE = 10
_SHOWN_HEADS = 4


def worked(test: Experiment, variable: Variable, is_credited: bool) -> list[Worked]:
    """The same example for each step. It is chosen by its length alone, so the model may well not
    follow the program."""
    data = test.data(variable)
    (swap,), base = data.interchanges, data.base
    # To be shown, a base keeps only the source cells that lie in one sequence.
    origin = np.where(swap.cells >= 0, swap.source.batch.sequence[swap.cells], -1)
    kept = np.maximum.reduceat(origin, base.batch.starts)[base.batch.sequence]
    data = data.with_sources([cells := np.where(origin == kept, swap.cells, -1)])
    if not len(rows := np.flatnonzero(data.changed)):
        return []
    row = rows[np.argmin(np.abs(base.batch.place[base.answered[rows]] - _READABLE))]
    cell, number, source = base.answered[row], data.sequence[row], swap.source.batch
    at, own = int(base.batch.place[cell]), cells[base.batch.starts[number] : cell + 1]
    places = [(int(k), int(source.place[own[k]])) for k in np.flatnonzero(own >= 0)]
    patch = test.runner.patch((data.interchanges[0], variable.location))
    before, after = test.model.outputs(base.readout, base.batch, base.batch.mask(cell), [{}, patch])
    heads = sorted(variable.heads)[:_SHOWN_HEADS] if is_credited else []
    one, describe = base.of(base.batch.take(np.array([number]))), base.readout.describe
    return [
        Worked(
            step=name,
            swapped=list(variable.steps),
            sites=names(variable.location.sites),
            base=one.batch.tokens(0)[: at + 1],
            source=source.tokens(kept[cell])[: max(x for _, x in places) + 1],
            places=places,
            program_before=describe(base.answered_predictions, row),
            program_after=describe(data.predictions, row),
            model_before=describe(before, 0),
            model_after=describe(after, 0),
            attention=_attention(test.model, one, name, at, heads) if heads else None,
        )
        for name in variable.steps
    ]


def _attention(
    model: Model, base: Sample, name: str, at: int, heads: list[Site]
) -> AttentionPattern:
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
    return AttentionPattern(
        place=at,
        heads={head: x.astype(float).round(3).tolist() for head, x in found.items()},
        predicted=None if best is None else best.round(3).tolist(),
    )
