"""Compiled models with one fault in their weights, which shows only beyond the training lengths.

Two dimensions are added to the position embedding: one that is zero until the training lengths
end and then grows, and one of noise. Each fault wires them, or a count, into one head or MLP.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

import circuitmatch as cm
from analyses.programs import LONGEST, random_program, strings
from circuitmatch.compiler import CompiledModel, Disguise
from circuitmatch.crasp import syntax as s

CONTEXT = 96
SEQUENCES = 600
LONGER = 160
SHOWS = 0.5
"""A fault must leave at most this share of the longer sequences right."""
_SIZES = (0.3, 1, 3, 10, 30, 100)
_LATE, _NOISE = -2, -1

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    kind: str
    sound: CompiledModel
    faulty: cm.Model
    program: cm.Program
    site: str
    inputs: cm.Batch
    longer: cm.Batch

    @property
    def at_fault(self) -> list[str]:
        """The steps that the site works on. There are several if they share it."""
        return [name for name, sites in self.sound.truth.items() if self.site in sites]

    @property
    def factor(self) -> str:
        """What the fault reads, of all that changes with length."""
        return "counts" if FAULTS[self.kind][1] is _overflowing else "position ids"


@dataclass(frozen=True)
class Target:
    model: CompiledModel
    program: cm.Program
    site: cm.Site
    inputs: cm.Batch
    seed: int

    def key(self, name: str) -> str:
        return f"blocks.{self.site.layer}.{name}"

    def draw(self, size: int) -> torch.Tensor:
        return torch.randn(size, generator=torch.Generator().manual_seed(self.seed))


def _scattered(weights: Weights, at: Target, size: float) -> None:
    """The head's scores get noise, so its attention spreads."""
    weights[at.key("attn.W_Q")][at.site.head, _LATE, -1] = 10 * size
    weights[at.key("attn.W_K")][at.site.head, _NOISE, -1] = 1


def _recent(weights: Weights, at: Target, size: float) -> None:
    """The head is drawn to the positions that training never reached."""
    weights[at.key("attn.b_Q")][at.site.head, -1] = 10 * size
    weights[at.key("attn.W_K")][at.site.head, _LATE, -1] = 1


def _leaking(weights: Weights, at: Target, size: float) -> None:
    """Those positions' embeddings leak into the head's values."""
    values = weights[at.key("attn.W_V")]
    values[at.site.head, _LATE] = size * at.draw(values.shape[-1])


def _drifting(weights: Weights, at: Target, size: float) -> None:
    """The MLP's thresholds drift with the position."""
    into = weights[at.key("mlp.W_in")]
    into[_LATE, :-1] = size * at.draw(into.shape[1] - 1)


def _overflowing(weights: Weights, at: Target, size: float) -> None:
    """A neuron of the MLP fires once a count that it reads is larger than ever in training."""
    mid, values = cm.Site("mid", at.site.layer), at.program.run(at.inputs)[_growing(at)[0]]
    stream = at.model.run(at.inputs, read=[mid]).activations[mid].double().numpy()
    reader = np.linalg.lstsq(np.c_[stream, np.ones(len(stream))], values, 1e-7)[0]
    weights[at.key("mlp.W_in")][:_LATE, -1] = torch.from_numpy(reader[:-1])
    weights[at.key("mlp.b_in")][-1] = reader[-1] - values.max() - 0.5
    out = weights[at.key("mlp.W_out")]
    out[-1] = size * at.draw(len(out)) @ out


def _growing(at: Target) -> list[str]:
    """The counts over the whole prefix that the site's steps read from earlier sites."""
    own = {name for name, sites in at.model.truth.items() if str(at.site) in sites}
    read = {x for name in own for x in at.program.step(name).expr.steps} - own
    steps = (x for x in at.program.steps if x.name in read and not x.indices)
    return [x.name for x in steps if isinstance(x.expr, s.Count) and x.expr.far is None]


FAULTS: dict[str, tuple[str, Callable[[Weights, Target, float], None]]] = {
    "scattered attention": ("head", _scattered),
    "attention to late positions": ("head", _recent),
    "leaking values": ("head", _leaking),
    "drifting threshold": ("mlp", _drifting),
    "count out of range": ("mlp", _overflowing),
}


def planted(seed: int) -> Case:
    """The first random program and site on which this seed's kind of fault shows."""
    kind, rng = list(FAULTS)[seed % len(FAULTS)], random.Random(f"fault {seed}")
    part, plant = FAULTS[kind]
    for at in _targets(part, rng):
        if plant is _overflowing and not _growing(at):
            continue
        vocab = at.inputs.vocab
        drawn = strings(vocab, 3 * LONGER, at.seed + 1, CONTEXT - 1)
        longer = drawn.take(np.flatnonzero(drawn.lengths > 2 * LONGEST + 1)[:LONGER])
        trial = longer.take(np.arange(48))
        for size in _SIZES:
            weights, config = _widened(at)
            plant(weights, at, size)
            stored = at.model.checkpoint.model_copy(update={"weights": weights, "config": config})
            faulty = cm.load_model(stored, "cpu")
            if _exact(faulty, at.program, trial) <= SHOWS:
                if (
                    _exact(faulty, at.program, at.inputs)
                    == _exact(at.model, at.program, trial)
                    == 1
                ):
                    return Case(kind, at.model, faulty, at.program, str(at.site), at.inputs, longer)
                break
    raise AssertionError("the targets never end")


def _targets(part: str, rng: random.Random) -> Iterator[Target]:
    """A third of the models share heads and MLPs between steps, and a fourth average counts."""
    is_shared, is_averaged = rng.random() < 1 / 3, rng.random() < 1 / 4
    while True:
        program = random_program(rng.getrandbits(32))
        disguise = Disguise(rng.getrandbits(32), True, rng.choice([1, 2]), decoys=1)
        disguise = replace(
            disguise, share_heads=is_shared, share_mlps=is_shared, averaged=is_averaged
        )
        model = cm.compile(program, CONTEXT, disguise, "cpu")
        every = sorted({cm.Site.parse(x) for sites in model.truth.values() for x in sites})
        if sites := [x for x in every if x.kind == part]:
            assert program.vocab
            seed = rng.getrandbits(31)
            inputs = strings(program.vocab, SEQUENCES, seed)
            yield Target(model, program, rng.choice(sites), inputs, seed)


def _widened(at: Target) -> tuple[Weights, dict]:
    """The same model with two more dimensions, and one more of each head and MLP."""
    config = dict(at.model.checkpoint.config)
    more = {"d_model": 2, "d_head": 1, "d_mlp": 1}
    axes = {"W_E": (0, 2), "W_pos": (0, 2), "W_U": (2, 0), "W_O": (0, 1, 2), "b_O": (2,)}
    axes |= {"W_in": (2, 1), "b_in": (1,), "W_out": (1, 2), "b_out": (2,), "b_U": (0,)}
    axes |= {f"W_{x}": (0, 2, 1) for x in "QKV"} | {f"b_{x}": (0, 1) for x in "QKV"}
    weights = {}
    for key, tensor in at.model.checkpoint.weights.items():
        name = key.rpartition(".")[2]
        # Scores are divided by the square root of a head's width.
        scale = (1 + 1 / config["d_head"]) ** 0.5 if name.endswith("Q") else 1
        weights[key] = F.pad(tensor * scale, [x for n in reversed(axes[name]) for x in (0, n)])
    table = weights["pos_embed.W_pos"]
    table[:, _LATE] = ((torch.arange(CONTEXT) - LONGEST) / LONGEST).clamp(min=0)
    table[:, _NOISE] = at.draw(CONTEXT)
    return weights, config | {name: config[name] + n for name, n in more.items()}


def _exact(model: cm.Model, program: cm.Program, batch: cm.Batch) -> float:
    wrong = model.predict(program, batch) != program.predict(batch)
    return 1 - len(np.unique(batch.sequence[batch.position > 0][wrong])) / len(batch)
