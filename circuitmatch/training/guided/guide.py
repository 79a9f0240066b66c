"""The loss of guided training, and the check that a model meets it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import UNDEFINED, Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.experiment.counterfactuals import Counterfactuals
from circuitmatch.experiment.iia import iia, is_testable
from circuitmatch.experiment.sources import Sampler
from circuitmatch.models.outputs import choices
from circuitmatch.sites import Site
from circuitmatch.training.guided import patterns
from circuitmatch.training.guided.interventions import GuidedInterchanges
from circuitmatch.training.guided.layout import GuidedHead, Layout
from circuitmatch.training.guided.network import GuidedNetwork, Pass
from circuitmatch.training.guided.values import GrowingCounts, counted, held, ideal
from circuitmatch.training.objective import Labelled, losses

_FILLER_QUERIES = 128
_CHECKED = 256
_ANYWHERE = s.Compare("==", s.Number(0), s.Number(0))


class Guide:
    """`longer` are inputs whose counts are written into the heads. The model never reads them.

    With `everywhere`, interventions are scored at all positions, as if each were the last. One
    answer a sequence would say too little of which sites it must follow.
    """

    def __init__(self, model: Any, layout: Layout, longer: Batch, everywhere: bool) -> None:
        self.layout = layout
        self._longer = GrowingCounts(layout, Sample(layout.program, layout.readout, longer))
        self._trained = replace(layout.readout, where=_ANYWHERE) if everywhere else layout.readout
        self.network = GuidedNetwork(model, layout, self._longer.whitening())
        self._interventions = GuidedInterchanges(self.network, self._longer)

    def loss(self, labelled: Labelled, rng: np.random.Generator) -> Float[Tensor, ""]:
        """Return the guided loss.

        One pass has the batch itself, and then bases whose sources are in the batch.
        """
        batch, sample = labelled.batch, self._sample(labelled.batch, self._trained)
        sampler = Sampler(sample, len(batch), rng)
        parts = self._interventions.drawn(sampler, rng)
        found = self._run(batch, sampler, parts, rng)
        own, *others = found.logits.split([len(x.symbols) for x in _batches(batch, parts)])
        wanted = self._tensor(labelled.allowed[labelled.covered])
        terms = [losses(own[self._tensor(labelled.covered)], wanted, labelled.score).mean()]
        for logits, data in zip(others, parts, strict=True):
            rows = np.flatnonzero(data.answers != UNDEFINED)
            wanted = self._tensor(data.predictions[rows].toarray())
            each = losses(logits[self._tensor(data.base.answered[rows])], wanted, labelled.score)
            # Few outputs change, and those say the most.
            for cases in (data.differs[rows], ~data.differs[rows]):
                terms.append(each[self._tensor(cases)].sum() / max(cases.sum(), 16))
        terms += [self._attention(found, x, sample, parts, rng) for x in self.layout.heads]
        terms += self._values(found, sample, parts)
        return torch.stack(terms).sum()

    @torch.no_grad()
    def measure(self, batch: Batch, rng: np.random.Generator) -> dict[str, Any]:
        """Return the IIA of each step alone; the answers kept when all else is resampled; and the
        least overlap of a head's attention with its pattern."""
        sample = self._sample(batch, self.layout.readout)
        sampler, readout = Sampler(sample, _CHECKED, rng), self.layout.readout
        batch = sample.batch

        def answers(data: Counterfactuals, rest: float) -> tuple[np.ndarray, Pass]:
            found = self._run(batch, sampler, [data], rng, rest)
            logits = found.logits[self._tensor(len(batch.symbols) + data.base.answered)]
            given = readout.model_predictions(choices(readout, logits).cpu().numpy())
            return readout.answers(given), found

        steps = {}
        for channel in self.layout.channels:
            data = sampler.single((channel.step.name,), self._interventions.context(channel), rng)
            if is_testable(data) and all(x.source is sample for x in data.interchanges):
                steps[channel.step.name] = iia(data, answers(data, 0.0)[0])
        given, found = answers(sampler.data(), 1.0)
        overlaps = []
        for head in self.layout.heads:
            log_attention, wanted = self._patterns(found, head, sample)
            if head in self.layout.detectors:
                wanted = (wanted > 0).float()
            overlaps.append(float(torch.minimum(log_attention.exp(), wanted).sum(1).mean()))
        return {
            "interchange": steps,
            "resampled": float(np.mean(given == sampler.base.answers[sampler.base.answered])),
            "attention": min(overlaps, default=1.0),
        }

    def _sample(self, batch: Batch, readout: Readout) -> Sample:
        """Return the batch with no offsets, since sources are matched by their place."""
        return Sample(self.layout.program, readout, batch.with_offsets(0 * batch.offsets))

    def _run(
        self,
        batch: Batch,
        sampler: Sampler,
        parts: Sequence[Counterfactuals],
        rng: np.random.Generator,
        rest: float | None = None,
    ) -> Pass:
        first, *bases = _batches(batch, parts)
        offsets = batch.offsets[batch.sequence[sampler.own[sampler.base.batch.starts]]]
        whole = sum((x.with_offsets(offsets) for x in bases), first)
        return self.network.run(whole, self._interventions.swaps(sampler, parts, rng, rest))

    def _values(
        self, found: Pass, sample: Sample, parts: Sequence[Counterfactuals]
    ) -> list[Tensor]:
        """Return each site's loss against its step's value under the swaps before it."""
        has_table, terms = any(x.table for x in self.layout.heads), []
        traces = [sample.trace, *(x.trace for x in parts if not has_table)]
        for site, channel, dims in held(self.layout):
            if head := next((x for x in self.layout.heads if x.site == site and x.window), None):
                wanted = np.concatenate(
                    [counted(x, None if head.limit else channel) for x in traces]
                )
                given = found.values[site.layer][: len(wanted), self.network.columns(site, dims)]
                error = F.smooth_l1_loss(given, self._tensor(wanted), reduction="none", beta=0.01)
                terms.append(error.sum(1).mean())
                continue
            wanted = np.concatenate([ideal(self.layout, x, site, channel) for x in traces])
            output = found.outputs[Site(site.kind, site.layer)]
            given = output[: len(wanted), self.network.columns(site, dims)]
            target = self._tensor(wanted)
            if channel and channel.step.name in self.layout.signs:
                # An MLP cannot keep a test of a growing count at exactly 0 and 1.
                given = torch.where(target > 0, given.clamp(max=1), given.clamp(min=0))
            error = F.smooth_l1_loss(given, target, reduction="none").sum(1)
            # A table is looked up only where it is needed.
            needs = sample.needs([channel.step.name]) if has_table and channel else None
            terms.append(error.mean() if needs is None else error[self._tensor(needs)].mean())
        return terms

    def _attention(
        self,
        found: Pass,
        head: GuidedHead,
        sample: Sample,
        parts: Sequence[Counterfactuals],
        rng: np.random.Generator,
    ) -> Float[Tensor, ""]:
        measure = patterns.stray if head in self.layout.detectors else patterns.distance
        loss = measure(*self._patterns(found, head, sample, parts)).mean()
        if not head.reads_positions:
            return loss
        # Filler shows the head every distance that the context has, and has no labels.
        n_ctx, stream = self.network.model.config.n_positions, found.streams[head.site.layer]
        pool = np.flatnonzero(sample.batch.position > 0)
        rows = self._tensor(np.append(0, rng.choice(pool, n_ctx - 1)))
        queries = self._tensor(rng.permutation(n_ctx)[:_FILLER_QUERIES])
        log_attention = self.network.on_filler(head, stream[rows], queries)
        return (
            loss + patterns.distance(log_attention, patterns.weights(head, queries, n_ctx)).mean()
        )

    def _patterns(
        self, found: Pass, head: GuidedHead, sample: Sample, parts: Sequence[Counterfactuals] = ()
    ) -> tuple[Float[Tensor, "query key"], Float[Tensor, "query key"]]:
        """Return the head's log attention and its pattern, at the cells of the batch itself."""
        batch, every = sample.batch, found.log_attention[head.site.layer][:, head.site.head]
        if head.table:
            cells = np.unique(sample.needed[head.table].cells)
            query, key = sample.counted(head.table)
            marks = np.zeros((len(cells), every.shape[2]), np.float32)
            marks[np.searchsorted(cells, query), batch.place[key]] = 1
            marks[:, 0] = ~marks.any(1)
            wanted = self._tensor(marks / marks.sum(1, keepdims=True))
        elif head.limit:
            traces = [sample.trace, *(x.trace for x in parts)]
            batch = sum((x.batch for x in traces[1:]), batch)
            cells = np.arange(len(batch.symbols))
            marks = np.zeros((len(batch), every.shape[2]), np.float32)
            bodies = [counted(x, head.channels[0])[:, 0] for x in traces]
            marks[batch.sequence, batch.place] = np.concatenate(bodies)
            marks[:, 0] = head.limit
            marks = marks[batch.sequence] * (np.arange(every.shape[2]) <= batch.place[:, None])
            if head in self.layout.detectors:
                marks[:, 0] = ~marks[:, 1:].any(1)
            wanted = self._tensor(marks / marks.sum(1, keepdims=True))
        else:
            cells = np.arange(len(batch.symbols))
            wanted = patterns.weights(head, self._tensor(batch.place), every.shape[2])
        rows = self._tensor(batch.sequence[cells] * every.shape[1] + batch.place[cells])
        return every.flatten(0, 1).index_select(0, rows), wanted

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.network.model.device)


def _batches(batch: Batch, parts: Sequence[Counterfactuals]) -> list[Batch]:
    return [batch, *(x.base.batch for x in parts)]
