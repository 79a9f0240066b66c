"""One intervention in full, for a reader to follow."""

import numpy as np

from circuitmatch.alignment.diagnostics.attention import predicted
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.interventions import patch
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models import Model
from circuitmatch.records.diagnostics import AttentionPattern, Worked
from circuitmatch.sites import Site, names

_READABLE = 10
_SHOWN_HEADS = 4


def worked(test: Experiment, variable: Variable, is_credited: bool) -> list[Worked]:
    """Return the same example for each step. It is chosen by its length alone, so the model may
    well not follow the program."""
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
    heads = sorted(variable.heads)[:_SHOWN_HEADS] if is_credited else []
    one, describe = base.take(np.array([number])), base.readout.describe
    scorer, shown = Scorer(test.model, one), data.on(one, np.array([number]))
    (outcome,) = scorer.outcomes([patch(scorer, (shown.interchanges[0], variable.location))])
    own_row = int(np.searchsorted(one.answered, at))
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
            model_before=describe(scorer.predictions, own_row),
            model_after=describe(base.readout.model_predictions(outcome.choices), own_row),
            attention=_attention(test.model, one, name, at, heads) if heads else None,
        )
        for name in variable.steps
    ]


def _attention(
    model: Model, base: Sample, name: str, at: int, heads: list[Site]
) -> AttentionPattern:
    """Return the attention from the last place up to `at` that needs the step's nearest count."""
    counts = [x.name for x in base.program.lineage(name) if own_count(x)]
    patterns: dict[str, np.ndarray] = {}
    if counts and len(base.needed[counts[-1]]):
        pairs, options = predicted(base, counts[-1])
        if np.any(pairs.cells <= at):
            at = int(pairs.cells[pairs.cells <= at][-1])
            patterns = {kind: x[pairs.query == at] for kind, x in options.items()}
    found = {
        str(x): y[0, at, : at + 1].cpu().numpy()
        for x, y in model.attention(base.batch, heads).items()
    }
    mean = np.mean(list(found.values()), axis=0)
    best = max(
        patterns.values(),
        key=lambda x: np.minimum(x, mean).sum(),
        default=None,
    )
    return AttentionPattern(
        place=at,
        heads={head: x.astype(float).round(3).tolist() for head, x in found.items()},
        predicted=None if best is None else best.round(3).tolist(),
    )
