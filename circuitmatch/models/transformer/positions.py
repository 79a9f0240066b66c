"""What attention knows of positions: rotations of queries and keys, and biases by distance."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

Heads = Float[Tensor, "*cell head d_head"]
Bias = Float[Tensor, "#head #query distance"]
"""Added to the score of the key that stands this far before a query. -inf hides it."""


class Rotation(nn.Module):
    """Rotary positions as tables, so that any pairing of dimensions and any frequencies fit.

    A dimension becomes `cos` times itself, plus `sin` times its `partner`.
    """

    cos: Float[Tensor, "pos d_head"]
    sin: Float[Tensor, "pos d_head"]
    swap: Float[Tensor, "d_head d_head"]

    def __init__(self, partner: Int[Tensor, "d_head"], cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.register_buffer("cos", cos)
        self.register_buffer("sin", sin)
        # A product with a permutation is several times faster than indexing the last axis.
        self.register_buffer("swap", F.one_hot(partner, len(partner)).T.to(cos))

    @classmethod
    def of(
        cls,
        cos: Float[Tensor, "pos pair"],
        sin: Float[Tensor, "pos pair"],
        d_head: int,
        pairs_neighbours: bool,
    ) -> "Rotation":
        """Turn the first dimensions of a head in pairs: neighbours, or one from each half."""
        turned = torch.arange(2 * cos.shape[1])
        first, second = turned.view(-1, 2).T if pairs_neighbours else turned.view(2, -1)
        partner = torch.arange(d_head)
        partner[first], partner[second] = second, first
        own, other = cos.new_ones(len(cos), d_head), cos.new_zeros(len(cos), d_head)
        own[:, first], own[:, second], other[:, first], other[:, second] = cos, cos, -sin, sin
        return cls(partner, own, other)

    def at(self, positions: Float[Tensor, "pos"]) -> "Rotation":
        """Return the rotation whose rows are ours at these positions, which need not be whole."""
        low = positions.floor().long().to(self.cos.device)
        rows = torch.complex(self.cos.float(), self.sin.float())
        step = (rows[(low + 1).clamp(max=len(rows) - 1)] * rows[low].conj()).angle()
        turned = rows[low] * torch.exp(1j * step * (positions.to(step) - low)[:, None])
        return Rotation(self.swap.argmax(0), turned.real.to(self.cos), turned.imag.to(self.cos))

    def forward(self, x: Heads, positions: Int[Tensor, "*cell"]) -> Heads:
        cos, sin = (F.embedding(positions, table).unsqueeze(-2) for table in (self.cos, self.sin))
        return (x @ self.swap).mul_(sin).addcmul_(x, cos)


def rotary(
    n_ctx: int, d_head: int, width: int, base: float = 10_000, pairs_neighbours: bool = False
) -> Rotation:
    """Return the rotary positions of Su et al. (arXiv 2104.09864) on `width` dimensions."""
    angles = torch.outer(torch.arange(n_ctx), base ** -(torch.arange(width // 2) / (width // 2)))
    return Rotation.of(angles.cos(), angles.sin(), d_head, pairs_neighbours)


def alibi_slopes(heads: int) -> Float[Tensor, "head"]:
    """Return the slopes of Press et al. (arXiv 2108.12409).

    Heads past a power of two take every other slope of the next power.
    """
    whole = 2 ** int(math.log2(heads))
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(heads - whole) + 0.5])
    return 2 ** (-8 * steps / whole)


def alibi(slopes: Float[Tensor, "head"], n_ctx: int) -> Bias:
    return -slopes[:, None, None] * torch.arange(n_ctx)


def window(size: int, n_ctx: int) -> Bias:
    """Return the bias by which a query sees `size` keys, its own among them."""
    return torch.where(torch.arange(n_ctx) < size, 0.0, -torch.inf)[None, None]
