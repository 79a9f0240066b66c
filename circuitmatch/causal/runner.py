"""The model's side of an intervention: forward passes with activations taken from sources."""

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.causal.counterfactuals import Counterfactuals, Interchange
from circuitmatch.causal.hypothesis import Location
from circuitmatch.causal.metric import Outcome
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.models import Edit, Model, Patch, Runner
from circuitmatch.models.outputs import aligned, choices
from circuitmatch.sites import Site, Sites

Activations = MutableMapping[Sample, dict[Site, Float[Tensor, "cell d"]]]
Swap = tuple[Interchange, Location]
Trial = tuple[Counterfactuals, Sequence[Swap]]


class InterventionRunner:
    """Runs one model on fixed bases. A patched pass resumes at its first edit.

    Runners of one model can share what they have `read` of their sources.
    """

    def __init__(self, model: Model, base: Sample, read: Activations | None = None) -> None:
        self.model, self.base = model, base
        self.passes = Runner(model, base.batch, base.answers != UNDEFINED, resume=True)
        self._read = {} if read is None else read

    @cached_property
    def _clean(self) -> Float[Tensor, "scored logit"]:
        return aligned(self.base.readout, self.passes.run().logits)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def activations(self, sample: Sample, parts: Sites) -> list[Float[Tensor, "cell d"]]:
        """Unpatched, and zero at cells from which a part cannot reach a scored output."""
        known = self._read.setdefault(sample, {})
        if kinds := {x.kind for x in parts if x not in known}:
            # One pass reads a kind of site in every layer, since the others will be wanted too.
            runner = Runner(self.model, sample.batch, sample.answers != UNDEFINED)
            known |= runner.everywhere(self.model.sites_of(*kinds))
        return [known[x] for x in parts]

    def patch(self, *swaps: Swap) -> dict[Site, Edit]:
        """The edits that make these interchanges. At a shared site, the later one comes last."""
        edits: dict[Site, Edit] = {}
        for interchange, location in sorted(swaps, key=lambda x: x[1].depth):
            parts, rows = location.parts, self.tensor(interchange.cells)
            values = self.activations(interchange.source, parts)
            if location.subspace or edits.keys() & parts:
                values = self._merged(values, rows, location, edits)
                kept = [edits[x].rows >= 0 for x in parts if x in edits]
                every = torch.arange(len(rows), device=rows.device)
                rows = torch.where(torch.stack([rows >= 0, *kept]).any(0), every, -1)
            edits |= {part: Edit(x, rows) for part, x in zip(parts, values, strict=True)}
        return edits

    def outcomes(self, trials: Sequence[tuple[Counterfactuals, Patch]]) -> list[Outcome]:
        """The passes are made together, and the device is waited for only after the last."""
        if not trials:
            return []
        readout, chosen, figures = self.base.readout, {}, {}
        before = choices(readout, self._clean)
        ways = {data: self.direction(data) for data in {data for data, _ in trials}}
        for k, logits in self.passes.each([patch for _, patch in trials]):
            moved, way = aligned(readout, logits) - self._clean, ways[trials[k][0]]
            chosen[k] = choices(readout, logits)
            figures[k] = torch.stack([(moved * way).sum(), (chosen[k] != before).float().mean()])
        given, numbers = (torch.stack([x[k] for k in sorted(x)]) for x in (chosen, figures))
        return [
            Outcome(readout.answers(readout.model_predictions(x)), *y)
            for x, y in zip(given.cpu().numpy(), numbers.tolist(), strict=True)
        ]

    def swapped(self, trials: Sequence[Trial]) -> list[Outcome]:
        return self.outcomes([(data, self.patch(*swaps)) for data, swaps in trials])

    def streamed(self, trials: Sequence[Trial], size: int) -> list[Outcome]:
        """`swapped`, on this many bases at a time. Nothing is kept of a chunk but its answers."""
        batch, chunks = self.base.batch, []
        for start in range(0, len(batch) if trials else 0, size):
            some = np.arange(start, min(start + size, len(batch)))
            base, cells = self.base.of(batch.take(some)), batch.cells(some)
            parts = {x: x.on(base, some) for x in {data for data, _ in trials}}
            own = [
                (parts[data], [(replace(x, cells=x.cells[cells]), y) for x, y in swaps])
                for data, swaps in trials
            ]
            chunks.append(InterventionRunner(self.model, base, self._read).swapped(own))
        return [Outcome.joined(x) for x in zip(*chunks, strict=True)]

    def direction(self, data: Counterfactuals) -> Float[Tensor, "scored logit"]:
        """Positive at logits that the interventions should turn on, and negative at those that
        they should turn off. A move that mirrors the unpatched logits has a product of 1."""
        change = (data.predictions - self.base.answered_predictions).multiply(data.changed[:, None])
        way = self.tensor(change.toarray().astype(np.float32))
        return way / (2 * (way * self._clean).sum().abs()).clamp(min=1e-9)

    @torch.enable_grad()
    def attributions(self, data: Counterfactuals, sites: Sites) -> dict[Site, float]:
        """Attribution patching: each site's `recovered`, as one gradient predicts it."""
        shares = torch.zeros(len(sites), device=self.model.device, requires_grad=True)
        edits = {
            part: Edit(edit.values, edit.rows, share=share)
            for site, share in zip(sites, shares.unbind(), strict=True)
            for part, edit in self.patch((data.interchanges[0], Location((site,)))).items()
        }
        way, total = self.direction(data), torch.zeros_like(shares)
        for frame, run in self.passes.edited(edits):
            rows = self.tensor(np.searchsorted(self.base.answered, frame.wanted.flat))
            logits = aligned(self.base.readout, run.logits)
            total += torch.autograd.grad(logits, shares, way[rows], retain_graph=True)[0]
        return dict(zip(sites, total.tolist(), strict=True))

    def kept(self, parts: Iterable[Site], edits: Patch | None = None) -> dict[Site, Edit]:
        """Edits that hold the parts at the values that they have under `edits`."""
        every = self.tensor(np.arange(len(self.base.answers)))
        return {x: Edit(y, every) for x, y in self.passes.everywhere(parts, edits).items()}

    def _merged(
        self, sources: list[Tensor], rows: Tensor, location: Location, edits: Patch
    ) -> list[Float[Tensor, "cell d"]]:
        """The base's activations under the earlier edits, with the location set from sources."""
        parts = location.parts
        found = self.passes.everywhere(parts, edits) if edits else {}
        olds = [found[x] for x in parts] if edits else self.activations(self.base, parts)
        old = torch.cat(olds, 1)
        change = (torch.cat([x[rows] for x in sources], 1) - old) * (rows >= 0)[:, None]
        if location.subspace:
            change = location.subspace.project(change, self.tensor(self.base.batch.symbols))
        return list((old + change).split([x.shape[1] for x in olds], 1))
