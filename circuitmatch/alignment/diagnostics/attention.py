"""Does a counting head attend where its step says it should?"""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells, spans
from circuitmatch.models import Model
from circuitmatch.report.records import AttentionRecord
from circuitmatch.sites import Site

Rows = Float[np.ndarray, "n key"]

_SEQUENCES = 32
# The patterns of all heads of all the sequences are held at once.
_MAX_FLOATS = 20_000_000


def predicted(sample: Sample, name: str) -> tuple[Cells, dict[str, Rows]]:
    """The cells that need a counting step, and the two patterns that would serve there.

    `range` is even over every position in range. `matches` is even over those that are counted,
    which is how a head looks one member of a family up.
    """
    count, points, batch = own_count(sample.program.step(name)), sample.needed[name], sample.batch
    assert count is not None
    cells, row = np.unique(points.cells, return_inverse=True)
    patterns = {}
    for kind, counted in (("range", replace(count, body=s.Truth(True))), ("matches", count)):
        events = sample.trace.events(counted)
        asked = points if kind == "matches" else Points.at(cells)
        first, last = events.ranges(asked)
        which, found = spans(first, last - first)
        marks = np.zeros((len(cells), int(batch.lengths.max())))
        marks[
            row[which] if kind == "matches" else which, batch.place[events.points.cells[found]]
        ] = 1
        patterns[kind] = marks / marks.sum(1, keepdims=True).clip(1)
    return cells, patterns


def compare_patterns(
    models: tuple[Model, Model], pool: Sample, name: str, heads: list[Site]
) -> list[AttentionRecord]:
    floats = models[0].cfg.n_heads * int(pool.batch.lengths.max()) ** 2
    size = min(
        len(pool.batch),
        _SEQUENCES // (4 if models[0].is_large else 1),
        max(_MAX_FLOATS // floats, 1),
    )
    sample = pool.of(pool.batch.take(np.arange(size)))
    if not len(sample.needed[name]):
        return []
    batch, (cells, patterns) = sample.batch, predicted(sample, name)
    keys = np.arange(batch.lengths.max())
    # Heads rest on <bos> when they have nothing to add, and no count includes it.
    counted = keys >= batch.has_bos[batch.sequence[cells], None]

    def overlap(attention: Rows, pattern: Rows) -> float:
        kept = attention * counted
        shares = np.minimum(kept / kept.sum(1, keepdims=True).clip(1e-12), pattern).sum(1)
        return float(shares[pattern.any(1)].mean()) if pattern.any() else 0.0

    at = batch.sequence[cells], batch.place[cells]
    real, control = (model.attention(batch, heads) for model in models)
    records = []
    for head in heads:
        rows, shuffled = (x[head].cpu().numpy()[at] for x in (real, control))
        kind = max(patterns, key=lambda x: overlap(rows, patterns[x]))
        records.append(
            AttentionRecord(
                step=name,
                head=str(head),
                pattern=kind,
                overlap=overlap(rows, patterns[kind]),
                control=overlap(shuffled, patterns[kind]),
                uniform=overlap((keys <= at[1][:, None]).astype(float), patterns[kind]),
                positions=patterns[kind].any(1).sum(),
            )
        )
    return records
