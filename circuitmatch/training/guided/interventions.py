"""The interventions of strict interchange intervention training (Gupta et al., arXiv 2407.14494).

A step's dimensions are swapped as the program's step is, and all others are resampled with no
effect on the labels.
"""

from collections.abc import Sequence

import numpy as np
import torch

from circuitmatch.data.batch import Batch
from circuitmatch.experiment.counterfactuals import Counterfactuals, Interchange
from circuitmatch.experiment.hypothesis import Context
from circuitmatch.experiment.sources import CellMask, Sampler
from circuitmatch.sites import Site
from circuitmatch.training.guided.layout import GuidedChannel
from circuitmatch.training.guided.network import GuidedNetwork, Swap
from circuitmatch.training.guided.values import GrowingCounts, held

_DENSITY = 0.1, 0.8


class GuidedInterchanges:
    def __init__(self, network: GuidedNetwork, longer: GrowingCounts) -> None:
        self._network, self._layout, self._longer = network, network.layout, longer
        self._channels = {x.step.name: x for x in self._layout.channels}
        self._last = max((x.site for x in self._layout.heads), default=Site("embed")).depth

    def context(self, channel: GuidedChannel) -> Context:
        """Return what a source must share with its base.

        A head that averages gives a count a scale, which is the same at one position.
        """
        averages = any(x.averages for x in self._layout.heads if x.site == channel.site)
        return ("position",) if averages else ()

    def drawn(self, sampler: Sampler, rng: np.random.Generator) -> list[Counterfactuals]:
        """Draw swaps of some steps, each from its own sources, and of longer inputs' counts."""
        pool, batch, longer = sampler.pool, sampler.base.batch, self._longer
        every, channels = np.ones(len(pool.answers), bool), self._layout.channels

        def some(site: Site, share: float) -> CellMask:
            density = rng.uniform(*_DENSITY, len(batch)) * (rng.random(len(batch)) < share)
            return (rng.random(len(batch.place)) < density[batch.sequence]) & self._open(
                site, batch
            )

        swaps = []
        for channel in channels:
            cells = sampler.match(pool, every, self.context(channel), rng)
            chosen = some(channel.site, min(0.8, 1.5 / len(channels)))
            swaps.append(Interchange((channel.step.name,), pool, np.where(chosen, cells, -1)))
        found = [sampler.data(*swaps)]
        if longer.heads and longer.sample.batch.lengths.max() > 1.5 * batch.lengths.max():
            steps = tuple(x.step.name for head in longer.heads for x in head.channels)
            chosen = self._open(longer.heads[0].site, batch) & (batch.position > 0)
            cells = np.where(chosen, longer.draw(len(chosen), rng), -1)
            found.append(sampler.data(Interchange(steps, longer.sample, cells)))
        return found

    def swaps(
        self,
        sampler: Sampler,
        parts: Sequence[Counterfactuals],
        rng: np.random.Generator,
        rest: float | None,
    ) -> dict[Site, Swap]:
        """Return what each site gets.

        For a pass over the pool and then the bases of each part. What holds no step is resampled at
        the share `rest` of the cells, or else at a random share of each base's.
        """
        config, batch, start = (
            self._network.model.config,
            sampler.base.batch,
            len(sampler.pool.answers),
        )
        columns, size = self._network.columns, len(batch.symbols)
        layers = [Site(kind, n) for n in range(config.n_layer) for kind in ("head", "mlp")]
        own = np.arange(start + len(parts) * size)
        shares = rng.uniform(-0.25, 1.25, len(batch)) if rest is None else np.full(len(batch), rest)
        shares = np.tile(shares[batch.sequence], len(parts))
        rows, written = {}, dict[Site, np.ndarray]()
        for site in layers:
            is_open = np.tile(self._open(site, batch), len(parts)) & (site != self._layout.output)
            # Each head has sources of its own, or two spare ones could learn to cancel.
            others = np.tile(own, (config.n_head if site.kind == "head" else 1, 1))
            for sources in others:
                chosen = start + np.flatnonzero(is_open & (rng.random(len(is_open)) < shares))
                sources[chosen] = rng.integers(start, size=len(chosen))
            rows[site] = np.repeat(others.T, config.n_embd // len(others), 1)
        for site, _, dims in held(self._layout):
            rows[Site(site.kind, site.layer)][:, columns(site, dims)] = own[:, None]
        for k, data in enumerate(parts):
            for swap in data.interchanges:
                at, cells = (
                    start + k * size + np.flatnonzero(swap.cells >= 0),
                    swap.cells[swap.cells >= 0],
                )
                if swap.source is sampler.pool:
                    channel = self._channels[swap.steps[0]]
                    site = Site(channel.site.kind, channel.site.layer)
                    rows[site][at, columns(channel.site, channel.dims)] = cells[:, None]
                    continue
                for head, values in self._longer.values.items():
                    empty = np.full((len(own), config.n_embd), np.nan, np.float32)
                    into = written.setdefault(Site("head", head.layer), empty)
                    into[at, columns(head, range(values.shape[1]))] = values[cells]
        device = self._network.model.device
        return {
            x: Swap(*(torch.from_numpy(y[x]).to(device) for y in (rows, written) if x in y))
            for x in layers
        }

    def _open(self, site: Site, batch: Batch) -> CellMask:
        """Heads rely on `<bos>` being always the same, so it is left alone before the last."""
        return (batch.position > 0) | (site.depth >= self._last)
