"""The model's side of an interchange: the patch that takes activations from source cells."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.hypothesis import Location, Subspace
from circuitmatch.experiment.scorer import Logits, Outcome, Scorer
from circuitmatch.models.edits import Edit, Patch
from circuitmatch.sites import Site

Swap = tuple[Interchange, Location]
Trial = tuple[Counterfactuals, Sequence[Swap]]
"""What the program does, and the swaps that should make the model do the same."""


class Recovery:
    """How far the logits have moved towards the program's new output. It is an `Effect`.

    Over all cells it sums to 0 for no move, and to 1 for a move that mirrors the unpatched logits.
    """

    def __init__(self, base: Scorer, data: Counterfactuals) -> None:
        change = (data.predictions - data.base.answered_predictions).tocoo()
        own = data.changed[change.row]
        self._rows, self._columns = (base.tensor(x[own].astype(np.int64)) for x in change.coords)
        signs = base.tensor(change.data[own].astype(np.float32))
        self._before = base.logits[self._rows, self._columns]
        self._weights = signs / (2 * (signs * self._before).sum().abs()).clamp(min=1e-9)

    def __call__(self, logits: Logits) -> Float[Tensor, "answered"]:
        moves = self._weights * (logits[self._rows, self._columns] - self._before)
        return logits.new_zeros(len(logits)).index_add_(0, self._rows, moves)


def patch(base: Scorer, *swaps: Swap) -> dict[Site, Edit]:
    """Return the edits that make these interchanges. At a shared site, the later one comes last."""
    edits: dict[Site, Edit] = {}
    # A learned location spans many depths, so only the program says which comes later.
    if not any(location.directions for _, location in swaps):
        swaps = tuple(sorted(swaps, key=lambda x: x[1].depth))
    for interchange, location in swaps:
        source = Scorer(base.model, interchange.source)
        source.read(location.parts)
        if isinstance(location.subspace, Subspace):
            new = _within(base, source, interchange, location, location.subspace, edits)
        else:
            new = {x: source.taken(x, interchange.cells) for x in location.parts}
        if own := location.directions:
            new = {x: replace(edit, projection=own.projections[x]) for x, edit in new.items()}
        edits |= {x: edit.after(edits.get(x)) for x, edit in new.items()}
    return edits


def swapped(base: Scorer, trials: Sequence[Trial]) -> list[Outcome]:
    """Run each trial. The `effects` of an outcome are those of `Recovery`."""
    patches = [patch(base, *swaps) for _, swaps in trials]
    return patched(base, [data for data, _ in trials], patches)


def patched(
    base: Scorer, wanted: Sequence[Counterfactuals], patches: Sequence[Patch]
) -> list[Outcome]:
    """Run each patch, and measure its `Recovery` towards the program's new outputs."""
    recoveries = {data: Recovery(base, data) for data in dict.fromkeys(wanted)}
    return base.outcomes(patches, [recoveries[data] for data in wanted])


def swapped_in_chunks(base: Scorer, trials: Sequence[Trial], size: int) -> list[Outcome]:
    """Do as `swapped` does, on this many bases at a time, to hold less in memory."""
    batch, chunks = base.sample.batch, []
    for start in range(0, len(batch) if trials else 0, size):
        some = np.arange(start, min(start + size, len(batch)))
        part, cells = base.sample.take(some), batch.cells(some)
        on_part = {data: data.on(part, some) for data in {data for data, _ in trials}}
        own = [
            (on_part[data], [(replace(x, cells=x.cells[cells]), y) for x, y in swaps])
            for data, swaps in trials
        ]
        weight = len(part.answered) / len(base.sample.answered)
        outcomes = swapped(Scorer(base.model, part), own)
        chunks.append([replace(x, effects=weight * x.effects) for x in outcomes])
    return [Outcome.joined(each) for each in zip(*chunks, strict=True)]


def frozen(base: Scorer, parts: Iterable[Site], edits: Patch | None = None) -> dict[Site, Edit]:
    """Return the edits that hold the parts at the values that they have under `edits`."""
    every = base.tensor(np.arange(len(base.sample.answers)))
    return {part: Edit(x, every) for part, x in base.passes.everywhere(parts, edits).items()}


def _within(
    base: Scorer,
    source: Scorer,
    interchange: Interchange,
    location: Location,
    subspace: Subspace,
    earlier: Patch,
) -> dict[Site, Edit]:
    """Return edits that set a probe's subspace from its sources, on top of the earlier edits."""
    parts, cells = location.parts, interchange.targets
    if earlier:
        found = base.passes.everywhere(parts, earlier)
        olds = [found[x][base.tensor(cells)] for x in parts]
    else:
        olds = [base.activations(x, cells) for x in parts]
    old = torch.cat(olds, 1)
    change = torch.cat([source.activations(x, interchange.cells[cells]) for x in parts], 1) - old
    change = subspace.project(change, base.tensor(base.sample.batch.symbols[cells]))
    pieces = (old + change).split([x.shape[1] for x in olds], 1)
    return {part: base.edit(cells, x) for part, x in zip(parts, pieces, strict=True)}
