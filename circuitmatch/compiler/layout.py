"""Giving each part of a circuit a layer: plainly, or as awkwardly as training might."""

from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field, replace
from graphlib import TopologicalSorter

import numpy as np

from circuitmatch.arguments import check_fields
from circuitmatch.compiler.circuit import Channel, Circuit, Dim, Head, Write
from circuitmatch.errors import InputError


@dataclass(frozen=True)
class Disguise:
    """Ways to make a compiled model harder to read. Only `noise` changes its answers."""

    seed: int = 0
    rotate: bool = False
    """Turn the residual stream by a random rotation, and shuffle each layer's heads."""
    spread: int = 1
    """Split one head into this many, each with a random share."""
    share_heads: bool = False
    """Merge the heads of a layer that attend alike."""
    share_mlps: bool = False
    """Let an MLP work on several steps."""
    decoys: int = 0
    """Copies of heads, which write where nothing reads."""
    noise: float = 0.0
    """Gaussian noise on each weight, as a share of the typical weight of its kind."""
    _: KW_ONLY
    averaged: bool = False
    """Hold each count over the whole prefix divided by the number of tokens so far."""
    weighted: bool = False
    """Hold each count over the whole prefix at a scale that the current token sets."""
    where_needed: bool = False
    """Rest each head on the first place at the current tokens where its count cannot matter.

    Steps then have their values only where a scored output needs them.
    """

    def __post_init__(self) -> None:
        check_fields(self)
        if self.spread < 1 or min(self.decoys, self.noise, self.seed) < 0:
            raise InputError("spread must be at least 1, and decoys, noise and seed at least 0")
        if self.averaged and self.weighted:
            raise InputError("counts can be averaged or weighted, but not both; choose one")


@dataclass
class Layer:
    heads: list[Head] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)


def arrange(circuit: Circuit, disguise: Disguise) -> list[Layer]:
    """Put each part in the first layer that has its inputs, and a free MLP if it needs one."""
    groups = _groups(circuit)
    before = _inputs(groups)
    # Attention in layer l happens at time 2l, and its MLP at 2l + 1.
    time: dict[int, int] = {}
    layers: defaultdict[int, Layer] = defaultdict(Layer)
    for k in TopologicalSorter(before).static_order():
        heads, writes = groups[k].heads, groups[k].writes
        now = max((time[x] + 1 for x in before[k]), default=0)
        now += now % 2 != bool(writes)
        while writes and layers[now // 2].writes and not disguise.share_mlps:
            now += 2
        time[k] = now
        layers[now // 2].heads += heads
        layers[now // 2].writes += writes
    arranged = [layers[n] for n in range(max(layers, default=0) + 1)]
    _disguise_heads(arranged, disguise)
    return arranged


def _groups(circuit: Circuit) -> list[Layer]:
    """Group the parts: each head alone, a step's results together, and other writes by depth."""
    parts = [Layer(heads=[x]) for x in circuit.heads] + [Layer(writes=[x]) for x in circuit.writes]
    before = _inputs(parts)
    depth: dict[int, int] = {}
    steps = [x.steps[0] for x in circuit.heads] + [x.step for x in circuit.writes]
    for k in TopologicalSorter(before).static_order():
        own = [depth[x] for x in before[k] if steps[x] == steps[k]]
        depth[k] = 1 + max(own, default=0)
    together: defaultdict[tuple[str, int], Layer] = defaultdict(Layer)
    for k, write in enumerate(circuit.writes, len(circuit.heads)):
        together[write.step, 0 if write.is_result else depth[k]].writes.append(write)
    return [*parts[: len(circuit.heads)], *together.values()]


def _inputs(groups: list[Layer]) -> dict[int, list[int]]:
    """Return for each group those that write what it reads."""
    writers: defaultdict[Dim, list[int]] = defaultdict(list)
    reads = []
    for k, group in enumerate(groups):
        links = [(c.value, c.dim) for head in group.heads for c in head.channels]
        links += [(write.form, write.dim) for write in group.writes]
        reads.append({dim for form, _ in links for dim in form.dims})
        for _, dim in links:
            writers[dim].append(k)
    return {k: sorted({x for dim in dims for x in writers[dim]}) for k, dims in enumerate(reads)}


def _disguise_heads(layers: list[Layer], disguise: Disguise) -> None:
    rng = np.random.default_rng([disguise.seed, 0])
    if disguise.share_heads:
        for layer in layers:
            alike = defaultdict(list)
            for head in layer.heads:
                alike[head.pattern].append(head)
            layer.heads = [
                Head(sum((x.steps for x in xs), ()), pattern, [c for x in xs for c in x.channels])
                for pattern, xs in alike.items()
            ]
    real = [(layer, head) for layer in layers for head in layer.heads]
    if not real:
        return
    for k in rng.integers(len(real), size=disguise.decoys):
        layer, head = real[k]
        unread = [
            replace(c, dim=Dim(f"decoy of {c.dim.label}", c.dim.bound)) for c in head.channels
        ]
        layer.heads.append(Head((), head.pattern, unread))
    layer, head = real[rng.integers(len(real))]
    layer.heads.remove(head)
    for share in rng.dirichlet([8] * disguise.spread) if disguise.spread > 1 else [1]:
        parts = [Channel(c.value, c.dim, c.gain * share) for c in head.channels]
        layer.heads.append(replace(head, channels=parts))
    width = max(len(layer.heads) for layer in layers)
    for layer in layers if disguise.rotate else []:
        idle = [Head((), head.pattern) for _ in range(width - len(layer.heads))]
        layer.heads = [[*layer.heads, *idle][k] for k in rng.permutation(width)]
