"""The model's side of an interchange: the patch that takes activations from source cells."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.hypothesis import Location
from circuitmatch.experiment.scorer import Logits, Outcome, Scorer
from circuitmatch.models.frames import Edit, Patch
from circuitmatch.models.outputs import aligned
from circuitmatch.sites import Site, Sites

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

    def gradient(self, like: Logits) -> Logits:
        """Return the gradient of its sum with respect to the logits."""
        return torch.zeros_like(like).index_put_((self._rows, self._columns), self._weights)


def patch(base: Scorer, *swaps: Swap) -> dict[Site, Edit]:
    """Return the edits that make these interchanges. At a shared site, the later one comes last."""
    edits: dict[Site, Edit] = {}
    for interchange, location in sorted(swaps, key=lambda x: x[1].depth):
        source = Scorer(base.model, interchange.source)
        source.read(location.parts)
        if location.subspace or edits.keys() & location.parts:
            edits |= _merged(base, source, (interchange, location), edits)
        else:
            edits |= {x: source.taken(x, interchange.cells) for x in location.parts}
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


@torch.enable_grad()
def attributions(base: Scorer, data: Counterfactuals, sites: Sites) -> dict[Site, float]:
    """Return each site's total `Recovery`, as one gradient predicts it (attribution patching)."""
    shares = torch.zeros(len(sites), device=base.model.device, requires_grad=True)
    edits = {
        part: replace(edit, share=share)
        for site, share in zip(sites, shares.unbind(), strict=True)
        for part, edit in patch(base, (data.interchanges[0], Location((site,)))).items()
    }
    way, total = Recovery(base, data).gradient(base.logits), torch.zeros_like(shares)
    for frame, run in base.passes.edited(edits):
        rows = base.tensor(np.searchsorted(base.sample.answered, frame.wanted.flat))
        logits = aligned(base.sample.readout, run.logits)
        total += torch.autograd.grad(logits, shares, way[rows], retain_graph=True)[0]
    return dict(zip(sites, total.tolist(), strict=True))


def _merged(base: Scorer, source: Scorer, swap: Swap, earlier: Patch) -> dict[Site, Edit]:
    """Return edits that set a location from its sources, on top of the earlier edits."""
    interchange, location = swap
    parts, cells = location.parts, interchange.targets
    if earlier:
        found = base.passes.everywhere(parts, earlier)
        olds = [found[x][base.tensor(cells)] for x in parts]
    else:
        olds = [base.activations(x, cells) for x in parts]
    old = torch.cat(olds, 1)
    change = torch.cat([source.activations(x, interchange.cells[cells]) for x in parts], 1) - old
    if location.subspace:
        change = location.subspace.project(change, base.tensor(base.sample.batch.symbols[cells]))
    pieces = (old + change).split([x.shape[1] for x in olds], 1)
    return {
        part: overlaid(earlier.get(part), base.edit(cells, x))
        for part, x in zip(parts, pieces, strict=True)
    }


def overlaid(old: Edit | None, new: Edit) -> Edit:
    """Return one edit that does what both do. Where both set a cell, the new one wins."""
    if old is None:
        return new
    rows = torch.where(new.rows >= 0, new.rows + len(old.values), old.rows)
    return Edit(torch.cat([old.values, new.values]), rows)
