"""What each site should give: its steps' values, on short inputs and for long ones."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from jaxtyping import Float

from circuitmatch.crasp import Trace
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.cases import Cases
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.sites import Site
from circuitmatch.training.guided import patterns
from circuitmatch.training.guided.layout import PREFIX, GuidedChannel, Layout

_CLOSE = 3
"""Comparisons whose sides differ by more than this are one case."""
_SPREAD = 8.0
"""Of whitened counts. Small weights then suffice to tell a count from the next."""


def held(layout: Layout) -> Iterator[tuple[Site, GuidedChannel | None, range]]:
    """Yield every channel, and each averaging head's own dimension, which has no channel."""
    yield from ((x.site, x, x.dims) for x in layout.channels)
    yield from ((x.site, None, range(x.width, x.width + 1)) for x in layout.heads if x.averages)


def ideal(
    layout: Layout,
    trace: Trace,
    site: Site,
    channel: GuidedChannel | None,
    cells: Cells | None = None,
) -> Float[np.ndarray, "cell d"]:
    """Return what the site computes from its inputs in this run, even if its step is set."""
    cells = np.arange(len(trace.batch.symbols)) if cells is None else cells
    head = next((x for x in layout.heads if x.site == site and x.window), None)
    values = _values(trace, channel, channel.step.expr, cells) if channel else None
    if head and head in layout.detectors and values is not None:
        values = patterns.gain(head) * (values > 0)
    elif head and head.limit and values is not None:
        values = patterns.gain(head) * values / (values + head.limit)
    elif head:
        each, whole = patterns.scales(head, trace.batch.position[cells, None])
        values = whole if values is None else each * values
    return np.asarray(values, np.float32)


def counted(trace: Trace, channel: GuidedChannel | None) -> Float[np.ndarray, "cell d"]:
    """Return what each cell adds to a head's count."""
    if channel is None:
        return (trace.batch.position[:, None] > 0).astype(np.float32)
    count, cells = own_count(channel.step), np.arange(len(trace.batch.symbols))
    assert count
    values = _values(trace, channel, count.body, cells) * (trace.batch.position[:, None] > 0)
    return values.astype(np.float32)


def _values(
    trace: Trace, channel: GuidedChannel, expr: s.Expr, cells: Cells
) -> Float[np.ndarray, "cell d"]:
    step, points = trace.steps[channel.step.name], Points.at(cells)
    if not step.indices:
        return trace.value(expr, points)[:, None]
    domains = {x.name: trace.domain(x) for x in step.indices}
    found = trace.solve(expr, points, domains)
    ranks = [np.cumsum(domain)[found.bound[name]] - 1 for name, domain in domains.items()]
    sizes = [int(x.sum()) for x in domains.values()]
    table = np.zeros((len(cells), int(np.prod(sizes))))
    table[found.origin, np.ravel_multi_index(ranks, sizes)] = trace.value(expr, found)
    return table @ _code(table.shape[1], len(channel.dims))


class GrowingCounts:
    """The counts that grow with the length, on inputs that fill the context or more."""

    def __init__(self, layout: Layout, sample: Sample) -> None:
        self.sample, self._cases = sample, Cases(sample, _CLOSE)
        self.heads = [x for x in layout.heads if x.window == PREFIX]
        self.values = {
            head.site: np.hstack(
                [
                    ideal(layout, sample.trace, head.site, x)
                    for x in ([*head.channels, None] if head.averages else head.channels)
                ]
            )
            for head in self.heads
        }

    def draw(self, n: int, rng: np.random.Generator) -> Cells:
        """Close calls are rare at length, and decide how exact the model must be."""
        return self._cases.draw(n, rng)

    def whitening(self) -> dict[Site, Float[torch.Tensor, "d d"]]:
        """Return a whitening of each head's counts.

        Counts grow together, so their differences would be learnt last without this.
        """
        found = {}
        for site, values in ((x.site, self.values[x.site]) for x in self.heads if x.averages):
            spreads, axes = np.linalg.eigh(values.T.astype(float) @ values / len(values))
            found[site] = torch.from_numpy(
                axes * _SPREAD / (spreads.clip(min=0) + 1) ** 0.5
            ).float()
        return found


@cache
def _code(members: int, width: int) -> Float[np.ndarray, "member d"]:
    """Return one dimension a member if there are enough, and otherwise random directions."""
    if members == width:
        return np.eye(width)
    return np.random.default_rng(0).choice([-1, 1], (members, width)) / width**0.5
