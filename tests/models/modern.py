"""A transformer with the options that papers on length generalization compare."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

TOKENS, WIDTH, HEADS = 6, 16, 4


def distances(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def ahead(x):
    return distances(x.shape[1]) < 0


def slopes():
    return (0.7 ** torch.arange(1, HEADS + 1))[:, None, None]


def turned(x, sign=0):
    """Rotary positions. With a sign, also the decay of xPos."""
    half, places = x.shape[-1] // 2, torch.arange(x.shape[-2])[:, None]
    angles = (places * 100 ** -(torch.arange(half) / half)).repeat(1, 2)
    x = x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()
    return x * (torch.linspace(0.4, 0.9, half).repeat(2) ** (sign * places / 64)) if sign else x


def log_places(x):
    return torch.arange(1, x.shape[-2] + 1).log()[:, None]


class Table(nn.Module):
    """A learned bias for each bucket of distances, as in T5."""

    def __init__(self):
        super().__init__()
        self.buckets = nn.Embedding(7, HEADS)

    def forward(self, scores):
        bucket = distances(scores.shape[-1]).clamp(min=0).add(1).log2().long().clamp(max=6)
        return scores + self.buckets(bucket).permute(2, 0, 1)


class Fire(nn.Module):
    """A bias that is a learned function of the distance as a share of the query's position."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, HEADS))

    def forward(self, scores):
        n = scores.shape[-1]
        share = distances(n).clamp(min=0).log1p() / torch.arange(n).clamp(min=4).log1p()[:, None]
        return scores + 3 * self.net(share[..., None]).permute(2, 0, 1)


class Written(nn.Module):
    """RMSNorm, with its gain stored less 1."""

    def __init__(self, *shape):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + self.gain)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.ones(24))

    def forward(self, x):
        return x + torch.sin(self.rate * x) ** 2 / self.rate


def same(x):
    return x


def built(part):
    return part() if isinstance(part, type) or getattr(part, "builds", False) else part


def new(make):
    """Marks a function that builds a part, of which each layer then has its own."""
    make.builds = True
    return make


class Layer(nn.Module):
    def __init__(
        self,
        *,
        scores=same,
        queries=same,
        keys=same,
        q_norm=same,
        k_norm=same,
        joint_norm=None,
        activation=F.gelu,
        mlp=None,
        d_head=4,
        d_value=4,
        key_heads=HEADS,
        width=WIDTH,
        norm=nn.LayerNorm,
        sandwich=False,
        skip=1,
        kernel=None,
        einsum=False,
    ):
        super().__init__()
        self.q, self.k = nn.Linear(width, HEADS * d_head), nn.Linear(width, key_heads * d_head)
        self.v, self.o = nn.Linear(width, key_heads * d_value), nn.Linear(HEADS * d_value, width)
        self.scores, self.queries, self.keys = map(built, (scores, queries, keys))
        self.q_norm, self.k_norm, self.softmax = built(q_norm), built(k_norm), nn.Softmax(-1)
        sizes = self.q.out_features, self.k.out_features
        self.joint = nn.ModuleList(joint_norm(x) if joint_norm else nn.Identity() for x in sizes)
        self.before = nn.ModuleList(norm(width) for _ in range(2))
        self.after = nn.ModuleList(norm(width) if sandwich else nn.Identity() for _ in range(2))
        self.up, self.down = nn.Linear(width, 24), nn.Linear(24, width)
        self.activation, self.mlp = built(activation), built(mlp)
        self.sizes, self.skip, self.kernel = (d_head, d_head, d_value), skip, kernel
        self.einsum = einsum

    def attended(self, x):
        maps = self.joint[0](self.q(x)), self.joint[1](self.k(x)), self.v(x)
        q, k, v = (
            y.unflatten(-1, (-1, n)).transpose(1, 2) for y, n in zip(maps, self.sizes, strict=True)
        )
        q, k = self.queries(self.q_norm(q)), self.keys(self.k_norm(k))
        if self.einsum:
            scores = torch.einsum("bhid,bjd->bhij", q, k[:, 0]).masked_fill(ahead(x), -torch.inf)
            return torch.einsum("bhij,bjd->bhid", self.softmax(scores), v[:, 0])
        k, v = (y.repeat_interleave(HEADS // y.shape[1], 1) for y in (k, v))
        if self.kernel:
            with sdpa_kernel(self.kernel):
                return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        scores = self.scores(q @ k.mT / math.sqrt(q.shape[-1]))
        return self.softmax(scores.masked_fill(ahead(x), -torch.inf)) @ v

    def forward(self, x):
        z = self.attended(self.before[0](x)).transpose(1, 2).flatten(2)
        x = self.skip * x + self.after[0](self.o(z))
        read = self.before[1](x)
        written = self.mlp(read) if self.mlp else self.down(self.activation(self.up(read)))
        return self.skip * x + self.after[1](written)


class Modern(nn.Module):
    """`first` has options for the first layer alone."""

    def __init__(self, context=48, first=None, output=None, last=same, layers=2, **options):
        super().__init__()
        width, self.context = options.get("width", WIDTH), context
        self.table = nn.Embedding(TOKENS, width)
        own = [options | (first or {}), options][:layers]
        self.stack = nn.Sequential(*(Layer(**x) for x in own))
        self.norm, self.last = options.get("norm", nn.LayerNorm)(width), last
        self.readout = built(output) or nn.Linear(width, TOKENS)

    def forward(self, ids):
        if self.context and ids.shape[1] > self.context:
            raise ValueError("too long")
        return self.last(self.readout(self.norm(self.stack(self.table(ids)))))


class GatedOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.out = nn.Linear(WIDTH, 20), nn.Linear(10, TOKENS)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.out(up * gate * gate.sigmoid())


def window(size, fill=-torch.inf):
    return lambda x: x.masked_fill(distances(x.shape[-1]) >= size, fill)


def alibi(scores):
    return scores - slopes() * distances(scores.shape[-1])


def ruled_out(value):
    return lambda x: x.masked_fill(torch.arange(TOKENS) == 5, value)


def hidden_layers(*parts):
    return new(lambda: nn.Sequential(nn.Linear(WIDTH, 12), *(x() for x in parts), nn.Linear(12, 6)))


RMS, LAYER_NORM = new(lambda: nn.RMSNorm(4, 1e-6)), new(lambda: nn.LayerNorm(4))
ROTARY = {"queries": turned, "keys": turned}
KINDS = {
    "alibi": {"scores": alibi},
    "alibi by the key's position": {"scores": lambda x: x + slopes() * torch.arange(x.shape[-1])},
    "a table by distance": {"scores": Table},
    "a bias by query and distance": {"scores": Fire},
    "a window": {"scores": window(4, -1e9)},
    "a long window in one layer": {"first": {"scores": window(17)}},
    "a window and the first token": {
        "scores": lambda x: torch.where(torch.arange(x.shape[-1]) == 0, x, window(5)(x))
    },
    "alibi in a window": {"scores": lambda x: window(15, -1e4)(alibi(x))},
    "capped scores": {"scores": lambda x: 2 * torch.tanh(x / 2)},
    "RMSNorm on queries and keys": {"q_norm": RMS, "k_norm": RMS} | ROTARY,
    "LayerNorm on queries and keys": {"q_norm": LAYER_NORM, "k_norm": LAYER_NORM, "key_heads": 2},
    "a gain for each head": {"q_norm": new(lambda: Written(HEADS, 1, 4))} | ROTARY,
    "one norm over all heads": {"joint_norm": Written, "key_heads": 2} | ROTARY,
    "cosines after rotation": {
        "queries": lambda x: F.normalize(turned(x), dim=-1),
        "keys": lambda x: F.normalize(turned(x), dim=-1),
        "scores": lambda x: 10 * slopes() * x,
    },
    "queries by log position": {"queries": lambda x: x * log_places(x)},
    "scores by log position": {"scores": lambda x: x * slopes() * log_places(x)},
    "scores by log position, late": {"scores": lambda x: x * (log_places(x) / 2.7).clamp(min=1)},
    "scores by log length": {"scores": lambda x: x * math.log(x.shape[-1])},
    "alibi, then log length": {"scores": lambda x: alibi(x) * math.log(x.shape[-1])},
    "log length, then alibi": {"scores": lambda x: alibi(x * math.log(x.shape[-1]))},
    "queries by log length, late": {
        "queries": lambda x: x * math.log(x.shape[-2], 16) if x.shape[-2] > 16 else x
    },
    "xPos": {"queries": lambda x: turned(x, 1), "keys": lambda x: turned(x, -1)},
    "rotary in one layer": {"first": ROTARY},
    "narrow values": {"d_head": 6, "d_value": 2},
    "wide values": {"d_value": 6, "key_heads": 1},
    "one key for all heads, by einsum": {"key_heads": 1, "einsum": True} | ROTARY,
    "an MLP as the output": {"output": hidden_layers(nn.ReLU)},
    "a deep output": {
        "output": hidden_layers(
            nn.GELU, lambda: nn.LayerNorm(12), lambda: nn.Linear(12, 12), nn.Tanh
        )
    },
    "a gated output": {"output": GatedOutput},
    "capped logits": {"last": lambda x: 3 * torch.tanh(x / 3)},
    "a logit at -inf": {"last": ruled_out(-torch.inf)},
    "a logit at -1e30": {"last": lambda x: ruled_out(-1e30)(x).log_softmax(-1)},
    "LeakyReLU": {"activation": nn.LeakyReLU(0.2)},
    "PReLU": {"activation": nn.PReLU},
    "a ReLU that saturates": {"activation": lambda x: F.relu6(3 * x)},
    "an activation by cases": {"activation": lambda x: torch.where(x > 0, x.square(), x.expm1())},
    "a sum of activations": {"activation": lambda x: x.clamp(min=0) + 0.1 * x.clamp(max=0)},
    "an activation with weights": {"activation": Snake},
    "a deep MLP": {
        "activation": new(
            lambda: nn.Sequential(nn.ReLU(), nn.LayerNorm(24), nn.Linear(24, 24), nn.SiLU())
        )
    },
    "GLU": {"mlp": new(lambda: nn.Sequential(nn.Linear(WIDTH, 12), nn.GLU(), nn.Linear(6, WIDTH)))},
    "the identity as the MLP": {"mlp": nn.Identity},
    "a linear MLP": {"mlp": new(lambda: nn.Linear(WIDTH, WIDTH))},
    "norms on both sides": {"sandwich": True, "norm": Written},
    "a scaled skip": {"skip": 1.4},
    "width 2": {"width": 2, "norm": lambda width: nn.LayerNorm(width, eps=1)},
    "all at once": {
        "q_norm": RMS,
        "k_norm": RMS,
        "queries": lambda x: turned(x) * log_places(x),
        "keys": turned,
        "scores": lambda x: window(16)(alibi(x)),
        "d_value": 2,
        "key_heads": 2,
        "activation": nn.Mish,
        "output": hidden_layers(nn.ELU),
    },
}
OWN_KERNEL = {"kernel": SDPBackend.FLASH_ATTENTION}
