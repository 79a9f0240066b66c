"""Transformers as different people write them. No two share their attribute names."""

import math

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, WIDTH, HEADS, CONTEXT = 6, 16, 2, 24
SIZE = WIDTH // HEADS


def ahead(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def sinusoids(n):
    angles = torch.arange(n)[:, None] * torch.exp(torch.arange(0, WIDTH, 2) * -0.5)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Encoder(nn.Module):
    """nn.TransformerEncoder: post-LayerNorm, sinusoids, scaled embeddings."""

    def __init__(self, causal=True, padding=None, layers=2, **options):
        super().__init__()
        self.lookup, self.causal, self.padding = nn.Embedding(TOKENS, WIDTH), causal, padding
        self.lookup.weight.data /= WIDTH
        self.register_buffer("waves", sinusoids(CONTEXT))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, batch_first=True, **options)
        self.stack = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.readout = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids):
        n = ids.shape[1]
        x = self.lookup(ids) * math.sqrt(WIDTH) + self.waves[:n]
        padded = None if self.padding is None else ids == self.padding
        return self.readout(self.stack(x, ahead(n) if self.causal else None, padded))


class Decoder(nn.Module):
    """nn.TransformerDecoder alone, with positions first and log-probabilities out."""

    def __init__(self, memory="zeros", **options):
        super().__init__()
        self.words, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 32, activation="gelu", **options)
        self.body = nn.TransformerDecoder(layer, 2, nn.LayerNorm(WIDTH))
        self.out, self.memory = nn.Linear(WIDTH, TOKENS), memory

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(len(ids)))[:, None]
        mask = nn.Transformer.generate_square_subsequent_mask(len(ids))
        if self.memory == "zeros":
            x = self.body(x, torch.zeros_like(x[:1]), mask)
        else:
            x = self.body(x, x, mask, mask if self.memory == "masked" else None)
        return self.out(x).log_softmax(-1)


class AttentionOnly(nn.Module):
    """nn.MultiheadAttention with positions first; one MLP in two blocks; tied; no positions."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.mixers = nn.ModuleList(nn.MultiheadAttention(WIDTH, HEADS) for _ in range(2))
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(2))
        self.last = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))

    def forward(self, ids):
        assert ids.shape[1] <= CONTEXT
        x = self.table[ids].transpose(0, 1)
        for mixer, norm in zip(self.mixers, self.norms, strict=True):
            x = x + mixer(norm(x), norm(x), norm(x), attn_mask=ahead(len(x)))[0]
        x += self.last(x)
        return {"logits": x.transpose(0, 1) @ self.table.T}


class Fused(nn.Module):
    """One projection for q, k and v; scaled_dot_product_attention; logits and a loss."""

    def __init__(self, last_only=False, classes=TOKENS, dropout=0.0, layers=2):
        super().__init__()
        self.a, self.b = nn.Embedding(TOKENS, WIDTH), nn.Parameter(torch.randn(1, CONTEXT, WIDTH))
        sizes = {
            "qkv": (WIDTH, 3 * WIDTH),
            "o": (WIDTH, WIDTH),
            "up": (WIDTH, 48),
            "down": (48, WIDTH),
        }
        self.c = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(*x) for name, x in sizes.items()}
                | {name: nn.LayerNorm(WIDTH) for name in ("n1", "n2")}
            )
            for _ in range(layers)
        )
        self.d, self.e = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes, bias=False)
        self.last_only, self.dropout = last_only, dropout

    def forward(self, idx, targets=None):
        x = F.dropout(self.a(idx) + self.b[:, : idx.size(1)], self.dropout)
        for block in self.c:
            q, k, v = block.qkv(block.n1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.o(z.transpose(1, 2).flatten(2))
            h = block.up(block.n2(x))
            x = x + block.down(
                0.5 * h * (1 + torch.tanh((2 / math.pi) ** 0.5 * (h + 0.044715 * h**3)))
            )
        return self.e(self.d(x[:, -1] if self.last_only else x)), None


class RotaryBlock(nn.Module):
    def __init__(self, pairing):
        super().__init__()
        self.wq, self.wo = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.wk, self.wv = nn.Linear(WIDTH, SIZE, False), nn.Linear(WIDTH, SIZE, False)
        self.w1, self.w2 = nn.Linear(WIDTH, 80, False), nn.Linear(40, WIDTH, False)
        self.gains, self.pairing = nn.Parameter(torch.ones(2, WIDTH)), pairing

    def turn(self, x, angles):
        if self.pairing == "complex":
            pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * torch.polar(angles**0, angles)).flatten(-2)
        # The two halves of the first four dimensions, in place.
        cos, sin, turned = angles[..., :2].cos(), angles[..., :2].sin(), x.clone()
        turned[..., :2] = x[..., :2] * cos - x[..., 2:4] * sin
        turned[..., 2:4] = x[..., :2] * sin + x[..., 2:4] * cos
        return turned

    def forward(self, x, angles):
        def normed(x, k):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gains[k]

        q, k, v = (w(normed(x, 0)).unflatten(-1, (-1, SIZE)) for w in (self.wq, self.wk, self.wv))
        q, k = self.turn(q, angles), self.turn(k, angles)
        k, v = k.repeat_interleave(HEADS, 2), v.repeat_interleave(HEADS, 2)
        scores = torch.einsum("bjhd,bihd->bhij", k, q) / SIZE
        weights = (scores - 1e9 * ahead(x.shape[1])).softmax(-1)
        x = x + self.wo(torch.einsum("bjhd,bhij->bihd", v, weights).flatten(2))
        gate, up = self.w1(normed(x, 1)).chunk(2, -1)
        return x + self.w2(F.silu(gate) * up)


class Rotary(nn.Module):
    """Rotary positions, RMSNorm, grouped queries, a gated MLP and einsum."""

    def __init__(self, pairing="complex"):
        super().__init__()
        self.tok, self.logit = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.trunk = nn.ModuleList(RotaryBlock(pairing) for _ in range(2))
        self.angles = torch.arange(CONTEXT)[:, None, None] * 100 ** -torch.linspace(0, 1, SIZE // 2)

    def forward(self, ids):
        x = self.tok(ids)
        for block in self.trunk:
            x = block(x, self.angles[: ids.shape[1]])
        return self.logit(x)


class OneHead(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(WIDTH, SIZE) for _ in range(3))
        self.scores = scores

    def forward(self, x):
        scores = self.scores(self.query(x) @ self.key(x).mT * WIDTH**-0.5)
        scores = scores.masked_fill(ahead(x.shape[1]), -torch.inf)
        odds = (scores - scores.max(-1, keepdim=True).values).exp()
        self.pattern = odds / odds.sum(-1, keepdim=True)
        return self.pattern @ self.value(x)


class Looped(nn.Module):
    """A module for each head, a softmax and a LayerNorm written out, and one-hot inputs."""

    def __init__(self, scores=torch.clone, activation=torch.relu, skips=True, parallel=False):
        super().__init__()
        self.first, self.where = nn.Linear(TOKENS, WIDTH - 4), nn.Embedding(CONTEXT, 4)
        self.heads = nn.ModuleList(OneHead(scores) for _ in range(HEADS))
        self.merge, self.final = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.wide, self.narrow = nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)
        self.gamma, self.beta = (
            nn.Parameter(torch.ones(2, WIDTH)),
            nn.Parameter(torch.zeros(2, WIDTH)),
        )
        self.activation, self.skips, self.parallel = activation, skips, parallel

    def norm(self, x, k):
        centred = x - x.mean(-1, keepdim=True)
        return self.gamma[k] * centred / (x.std(-1, keepdim=True) + 1e-3) + self.beta[k]

    def forward(self, ids):
        places = self.where(torch.arange(ids.shape[1]).expand_as(ids))
        x = torch.cat([self.first(F.one_hot(ids, TOKENS).float()), places], -1)
        attended = x + self.merge(torch.cat([head(x) for head in self.heads], -1))
        x, kept = (x, attended) if self.parallel else (self.norm(attended, 0),) * 2
        written = self.narrow(self.activation(self.wide(x)))
        return self.final(self.norm(kept + written if self.skips else written, 1))


def made(style, **options):
    """With weights large enough that every part matters."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = style(**options)
        for weight in module.parameters():
            weight.data += 0.15 * torch.randn_like(weight)
    return module


def logits(module, ids):
    is_first = isinstance(module, Decoder)
    found = module(ids.T if is_first else ids)
    found = found["logits"] if isinstance(found, dict) else found
    found = found[0] if isinstance(found, tuple) else found
    return found.transpose(0, 1) if is_first else found
