"""The modules of the checkpoints in this folder. Each function builds the one of its name."""

import torch
import torch.nn.functional as F
from torch import nn


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (
            nn.Linear(width, 2 * width, bias=False),
            nn.Linear(width, 2 * width, bias=False),
        )
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def norm(width, llama):
    return nn.RMSNorm(width, eps=1e-6) if llama else nn.LayerNorm(width)


class Block(nn.Module):
    def __init__(self, width, heads, rotary, llama):
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.n1, self.n2 = norm(width, llama), norm(width, llama)
        self.qkv, self.out = (
            nn.Linear(width, 3 * width, not llama),
            nn.Linear(width, width, not llama),
        )
        self.mlp = (
            Gated(width)
            if llama
            else nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        )

    def forward(self, x):
        b, n, width = x.shape
        q, k, v = self.qkv(self.n1(x)).view(b, n, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if self.rotary:
            half = q.shape[-1] // 2
            angle = torch.arange(n)[:, None] * 10000 ** (-torch.arange(half) / half)
            cos, sin = angle.cos().repeat(1, 2), angle.sin().repeat(1, 2)
            q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(z.transpose(1, 2).reshape(b, n, width))
        return x + self.mlp(self.n2(x))


class Decoder(nn.Module):
    def __init__(self, tokens, layers, positions, classes=2, width=48, heads=4, llama=False):
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.place = nn.Embedding(161, width) if positions == "learned" else None
        self.blocks = nn.Sequential(
            *(Block(width, heads, positions == "rotary", llama) for _ in range(layers))
        )
        self.norm, self.head = norm(width, llama), nn.Linear(width, classes, not llama)

    def forward(self, ids):
        x = self.embed(ids)
        if self.place is not None:
            x = x + self.place(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def bigram():
    return Decoder(4, 3, "rotary")


def both():
    return Decoder(5, 3, "rotary")


def first():
    return Decoder(33, 3, "rotary", width=32, llama=True)


def recall():
    return Decoder(25, 3, "rotary", classes=25, heads=2, llama=True)


def repeat():
    return Decoder(9, 2, "rotary")
