"""Transformers as people write them, trained on labels alone with a plain loop."""

import random
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

import circuitmatch as cm
from analyses.ordinary_tasks import LONGEST, SHORTEST, TASKS, OrdinaryTask
from circuitmatch.crasp.readout import UNDEFINED, Readout

MODELS = Path("out") / "ordinary"
FITS = 0.99
"""Training stops when this share of fresh sequences is wholly right. A model fits if it does."""
ALIBI = range(80_000, 80_012)
"""The seeds whose models have ALiBi, one for each task."""
_MOST_STEPS, _CHECK_EVERY, _WARMUP = 3_000, 250, 100
_BATCH, _POOL, _RATE = 64, 3_000, 2e-3
_CONTEXT = 4 * LONGEST + 1

Stream = Float[Tensor, "seq pos d_model"]
Examples = tuple[Int[Tensor, "seq pos"], Int[Tensor, "seq pos"]]


@dataclass(frozen=True)
class Shape:
    task: str
    layers: int
    heads: int
    positions: str
    """`learned`, `rotary`, `alibi` or `none`."""
    is_llama: bool
    """Whether it has RMS norms and gated MLPs, in place of GPT-2's LayerNorm and GELU."""
    width: int = 48

    @classmethod
    def of(cls, seed: int) -> "Shape":
        """Tasks take turns, and so do the kinds of position for each. The rest is random."""
        turn, number = divmod(seed, len(TASKS))
        name, rng = list(TASKS)[number], random.Random(f"ordinary {seed}")
        kinds = ["learned", "rotary"] + ([] if TASKS[name].needs_positions else ["none"])
        positions = "alibi" if seed in ALIBI else kinds[(turn + number) % len(kinds)]
        layers, heads = rng.choice([2, 3, 3, 3, 4, 4, 5, 6]), rng.choice([4, 4, 6, 8])
        return cls(name, layers, heads, positions, rng.random() < 0.3)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, norm = shape.width, nn.RMSNorm if shape.is_llama else nn.LayerNorm
        self.heads, self.positions = shape.heads, shape.positions
        self.attention_norm, self.mlp_norm = norm(width, eps=1e-5), norm(width, eps=1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate = nn.Linear(width, 2 * width) if shape.is_llama else None
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Stream) -> Stream:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = rearrange(qkv, "seq pos (n head d) -> n seq head pos d", n=3, head=self.heads)
        if self.positions == "rotary":
            q, k = _rotated(q), _rotated(k)
        mask = _alibi(self.heads, x.shape[1]) if self.positions == "alibi" else None
        z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + self.out(rearrange(z, "seq head pos d -> seq pos (head d)"))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y) if self.gate else F.gelu(self.up(y)))


class Transformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        program, width = TASKS[shape.task].program, shape.width
        assert program.vocab
        self.tokens = nn.Embedding(len(program.vocab), width)
        self.places = nn.Embedding(_CONTEXT, width) if shape.positions == "learned" else None
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = (nn.RMSNorm if shape.is_llama else nn.LayerNorm)(width, eps=1e-5)
        self.output = nn.Linear(width, len(program.classes or program.vocab))

    def forward(self, ids: Int[Tensor, "seq pos"]) -> Float[Tensor, "seq pos logit"]:
        x = self.tokens(ids)
        if self.places:
            x = x + self.places(torch.arange(ids.shape[1]))
        return self.output(self.norm(self.blocks(x)))


def module(seed: int) -> Transformer:
    """Return the seed's model, whether or not it fits. It is trained once."""
    shape, path = Shape.of(seed), MODELS / f"{seed}.safetensors"
    torch.manual_seed(seed)
    net = Transformer(shape)
    if not path.exists():
        for _ in _training(net, TASKS[shape.task], np.random.default_rng([seed, 0])):
            pass
        MODELS.mkdir(parents=True, exist_ok=True)
        save_model(net, str(aside := path.with_suffix(".tmp")))
        aside.replace(path)
    load_model(net, path)
    return net.eval()


def checkpoints(seed: int, size: int) -> list[Transformer]:
    """Return the seed's model at evenly spaced steps of its training. It is trained once."""
    shape, paths = Shape.of(seed), [MODELS / f"{seed}_{k}_of_{size}.pt" for k in range(size)]
    torch.manual_seed(seed)
    net = Transformer(shape)
    if not paths[-1].exists():
        steps = _training(net, TASKS[shape.task], np.random.default_rng([seed, 0]))
        kept = [deepcopy(net.state_dict()) for step in steps if step % (_CHECK_EVERY // size) == 0]
        MODELS.mkdir(parents=True, exist_ok=True)
        for k, path in enumerate(paths, 1):
            torch.save(kept[k * len(kept) // size - 1], path)
    nets = [deepcopy(net).eval() for _ in paths]
    for own, path in zip(nets, paths, strict=True):
        own.load_state_dict(torch.load(path))
    return nets


def accuracy(net: Transformer, task: OrdinaryTask, rng: np.random.Generator) -> float:
    """Return the share of about a thousand new sequences that are wholly right."""
    return _accuracy(net, _examples(net, task, 64, rng))


def _training(net: Transformer, task: OrdinaryTask, rng: np.random.Generator) -> Iterator[int]:
    """Yield the number of each step, once it is taken."""
    pools, held_out = _examples(net, task, _POOL, rng), _examples(net, task, 64, rng)
    optimizer = torch.optim.AdamW(net.parameters(), _RATE, (0.9, 0.98), fused=True)
    for step in range(1, _MOST_STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = _RATE * min(step / _WARMUP, 1 - step / _MOST_STEPS)
        ids, labels = pools[rng.integers(len(pools))]
        rows = torch.from_numpy(rng.integers(_POOL, size=_BATCH))
        logits = net(ids[rows]).flatten(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[rows].flatten(), ignore_index=UNDEFINED).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        yield step
        # It must clear the mark by a little, to reach it on other sequences too.
        if step % _CHECK_EVERY == 0 and _accuracy(net, held_out) >= (1 + FITS) / 2:
            return


def _examples(
    net: Transformer, task: OrdinaryTask, n: int, rng: np.random.Generator
) -> list[Examples]:
    """Return `n` inputs of each length, with the program's labels."""
    readout, found = Readout.of(task.program, net.output.out_features), []
    for length in range(SHORTEST, LONGEST + 1):
        batch: cm.Batch = task.sample(n, rng, length)
        labels = np.full(len(batch.symbols), UNDEFINED)
        labels[readout.scored(task.program.run(batch))] = task.program.predict(batch)
        ids, wanted = (torch.from_numpy(x).long().view(n, -1) for x in (batch.symbols, labels))
        found.append((ids, wanted))
    return found


@torch.no_grad()
def _accuracy(net: Transformer, examples: list[Examples]) -> float:
    right = [((net(x).argmax(-1) == y) | (y == UNDEFINED)).all(1) for x, y in examples]
    return float(torch.cat(right).float().mean())


def _alibi(heads: int, length: int) -> Float[Tensor, "1 head query key"]:
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (-slopes[None, :, None, None] * distance).masked_fill(distance < 0, -torch.inf)


def _rotated(x: Float[Tensor, "seq head pos d"]) -> Float[Tensor, "seq head pos d"]:
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[2]), 1e4 ** -(torch.arange(half) / half)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()
