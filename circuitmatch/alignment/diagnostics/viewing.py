"""A few inputs in full: the program's values, what the model holds, and where its heads attend."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from circuitmatch.crasp.points import Points
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.experiment.design import Design, thin
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.longer import Longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import SCORED_ROWS
from circuitmatch.experiment.split import Split
from circuitmatch.experiment.splits import Splits
from circuitmatch.experiment.views import Matrix
from circuitmatch.heads.pictures import typical
from circuitmatch.models import Model
from circuitmatch.records.examples import Example, ReadingRecord
from circuitmatch.sites import Site, Sites, site_set

_MOST_HEADS = 8
"""Of each step, those with the greatest shares."""
_MOST_PAIRS = 400_000
"""Of a query and a key, over all heads. Past that, only the last queries of an input are kept."""
_MOST_MEMBERS = 6
_PAST_FAILURE = 8


def examples(
    splits: Splits, longer: Longer | None, shares: Mapping[Variable, Mapping[Site, float]]
) -> tuple[list[Example], list[ReadingRecord]]:
    """Return the inputs, and how far the probes that read them can be trusted.

    `shares` has every credited variable.
    """
    test, probes, readings = splits.test, list[Encoder](), list[ReadingRecord]()
    for variable in (x for x in shares if _is_stored(test.sample, x)):
        needed = Points.at(np.flatnonzero(test.sample.needs(variable.steps)))
        cells = thin(needed, test.sample.batch, SCORED_ROWS, test.settings.seed).cells
        if not len(cells) or not splits.selection.sample.needs(variable.steps).any():
            continue
        design = splits.selection.design(variable.steps)
        probe, control = (
            Encoder(Scorer(x, design.sample), design, variable.location)
            for x in (test.model, test.control)
        )
        probes.append(probe)
        readings += _trust(probe, control, test.sample, cells)
    heads = site_set(head for own in shares.values() for head in _main_heads(own))
    chosen = _chosen(test, longer)
    return [_example(title, x, test.model, probes, heads) for title, x in chosen], readings


def _trust(probe: Encoder, control: Encoder, test: Sample, cells: Cells) -> Iterator[ReadingRecord]:
    shuffled, design = control.read(test, cells), probe.design
    for step, (read, encoding) in probe.read(test, cells).items():
        values, view = design.values_in(test.trace, [step], cells), design.view(step)
        is_one_hot = view is not None and view.is_one_hot
        measure = _accuracy if is_one_hot else _r2
        yield ReadingRecord(
            step=step,
            encoding=encoding,
            metric="accuracy" if is_one_hot else "R2",
            fit=measure(values, read),
            control=measure(values, shuffled[step][0]),
            positions=len(cells),
        )


def _accuracy(values: Matrix, read: Matrix) -> float:
    """Where no member holds, the probe's choice counts as wrong."""
    return float(np.take_along_axis(values, read.argmax(1, keepdims=True), 1).mean())


def _r2(values: Matrix, read: Matrix) -> float:
    spread = np.square(values - values.mean(0)).sum()
    return float(1 - np.square(read - values).sum() / max(spread, 1e-9))


def _is_stored(sample: Sample, variable: Variable) -> bool:
    """Return whether its sites hold its values. A table is only looked up in keys and values."""
    is_table = any(len(sample.program.step(x).indices) > 1 for x in variable.steps)
    return not is_table and not variable.location.sites[0].is_read


def _main_heads(shares: Mapping[Site, float]) -> list[Site]:
    ranked = sorted(shares, key=lambda x: -abs(shares[x]))
    return [x.owner for x in ranked if x.owner][:_MOST_HEADS]


def _chosen(test: Split, longer: Longer | None) -> Iterator[tuple[str, Sample]]:
    """Yield two inputs that are picked by length alone, and then any that go wrong."""
    sample = test.sample
    yield "A typical input", _alone(typical(sample), 0)
    yield "The longest input of the verdict", _longest(sample)
    if wrong := _failing(test.model, [sample]):
        yield "An input on which they differ", wrong
    if longer:
        samples = [x for span in reversed(longer.test) for x in longer.parts(span)]
        if wrong := _failing(test.model, samples):
            yield "A longer input that fails", wrong
        else:
            yield "A longer input", _longest(samples[0])


def _longest(sample: Sample) -> Sample:
    return _alone(sample, sample.answering[np.argmax(sample.batch.lengths[sample.answering])])


def _failing(model: Model, samples: Sequence[Sample]) -> Sample | None:
    """Return an input of the first sample that has errors, cut soon after its first.

    It is the one at which that comes neither early nor late, but at the median place.
    """
    for sample in samples:
        wrong = sample.answered[~Scorer(model, sample).right]
        sequences, first = np.unique(sample.batch.sequence[wrong], return_index=True)
        if len(sequences):
            places = sample.batch.place[wrong[first]]
            middle = np.argsort(places, kind="stable")[len(places) // 2]
            return _alone(sample, sequences[middle], places[middle] + 1 + _PAST_FAILURE)
    return None


def _alone(sample: Sample, sequence: int, most: int | None = None) -> Sample:
    batch = sample.batch
    return sample.of(Batch.from_symbols(batch.vocab, [batch.row(sequence)[:most].tolist()]))


def _example(
    title: str, sample: Sample, model: Model, probes: Sequence[Encoder], heads: Sites
) -> Example:
    size, describe = len(sample.batch.symbols), sample.readout.describe
    rows, given = range(len(sample.answered)), Scorer(model, sample).predictions
    held = {}
    for probe in probes:
        if len(cells := np.flatnonzero(sample.needs(probe.design.steps))):
            for step, (read, _) in probe.read(sample, cells).items():
                held[step] = _spread(
                    size, cells, _readings(probe.design, step, read, sample, cells)
                )
    wanted = [describe(sample.answered_predictions, k) for k in rows]
    return Example(
        title=title,
        tokens=sample.batch.tokens(0),
        positions=sample.batch.position.tolist(),
        program=_spread(size, sample.answered, wanted),
        model=_spread(size, sample.answered, [describe(given, k) for k in rows]),
        values={x.name: _values(sample, x.name) for x in sample.program.steps},
        held=held,
        attention=_attention(model, sample, heads),
    )


def _spread(size: int, cells: Cells, texts: Sequence[str]) -> list[str]:
    found = dict(zip(cells.tolist(), texts, strict=True))
    return [found.get(k, "") for k in range(size)]


def _values(sample: Sample, name: str) -> list[str]:
    """Return a step's value at each cell. A family lists its members that are not zero or false;
    of a table or a look-up, only those that the output needs."""
    step, trace, cells = sample.program.step(name), sample.trace, np.arange(len(sample.answers))
    if not step.indices:
        return [str(x).lower() for x in trace[name].tolist()]
    if len(step.indices) > 1 or sample.is_looked_up(name):
        points = sample.needed[name]
        values, cells = trace.step_value(step, points), np.unique(points.cells)
    else:
        points, values = trace.members(name, cells)
    members: dict[int, list[str]] = {cell: [] for cell in cells.tolist()}
    for row in np.flatnonzero(values):
        key = ", ".join(sample.batch.vocab.tokens[points.bound[x.name][row]] for x in step.indices)
        members[points.cells[row]].append(key if step.is_boolean else f"{key}: {values[row]}")
    return _spread(len(sample.answers), cells, [*map(_listed, members.values())])


def _readings(design: Design, name: str, read: Matrix, sample: Sample, cells: Cells) -> list[str]:
    """Word what a probe reads as `_values` words the program's values."""
    step, tokens = sample.program.step(name), sample.batch.vocab.tokens
    if not step.indices:
        if step.is_boolean:
            return [f"{str(x > 0.5).lower()} ({x:z.2f})" for x in read[:, 0].tolist()]
        return [f"{x:z.1f}" for x in read[:, 0].tolist()]
    view, texts = design.view(name), []
    for row, cell in zip(read, cells, strict=True):
        symbols = view.members if view else sample.batch.symbols[[cell]]
        # A probe of many members shrinks each, so where only one can hold, the greatest is taken.
        kept = [int(row.argmax())] if view and view.is_one_hot else np.flatnonzero(abs(row) > 0.5)
        texts.append(
            _listed(
                [tokens[symbols[k]] + ("" if step.is_boolean else f": {row[k]:.1f}") for k in kept]
            )
        )
    return texts


def _listed(members: Sequence[str]) -> str:
    shown = "; ".join(members[:_MOST_MEMBERS]) or "none"
    return shown if len(members) <= _MOST_MEMBERS else f"{shown}; … ({len(members)} in all)"


def _attention(model: Model, sample: Sample, heads: Sites) -> dict[str, list[str]]:
    if not heads:
        return {}
    size, found = len(sample.batch.symbols), {}
    queries = np.arange(max(size - _MOST_PAIRS // (size * len(heads)), 0), size)
    for head, pattern in model.attention(sample.batch, heads).items():
        weights = (1_000 * pattern[0].float()).round().int().cpu().numpy()
        rows = [" ".join(map(str, weights[k, : k + 1].tolist())) for k in queries]
        found[str(head)] = _spread(size, queries, rows)
    return found
