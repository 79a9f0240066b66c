"""A layer's attention, with its own mask, bias and scale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from circuitmatch.models.transformer.flow import Flow
from circuitmatch.models.transformer.layers import Cap, Gain, Linear, Norm, Stream
from circuitmatch.models.transformer.positions import Bias, Heads

Padded = Float[Tensor, "seq head pos d_head"]
Pattern = Float[Tensor, "seq head query key"]
Mask = Float[Tensor, "#seq #head query key"]

_VECTOR = 16


class HeadNorm(nn.Module):
    """A norm on queries or keys: on each head's, or with `is_joint` on all of them together."""

    def __init__(self, like: Norm, gain: Gain, is_joint: bool = False) -> None:
        """`like` gives the kind of norm. `gain` has a row for each head, or one for all."""
        super().__init__()
        self.norm = Norm(None, None, like.centres, like.eps, like.is_eps_outside)
        self.gain, self.is_joint = gain, is_joint

    def gains(
        self, heads: int
    ) -> tuple[Float[Tensor, "head d_head"], Float[Tensor, "head d_head"]]:
        """Return the gain and the bias of each head. Heads that share keys share these too."""
        gain = self.gain.weight
        assert gain is not None
        bias = torch.zeros_like(gain) if self.gain.bias is None else self.gain.bias
        times = heads // len(gain)
        return gain.repeat_interleave(times, 0), bias.repeat_interleave(times, 0)

    def with_gains(self, gain: Tensor, bias: Tensor | None) -> "HeadNorm":
        return HeadNorm(self.norm, Gain(gain, bias), self.is_joint)

    def forward(self, x: Heads, positions: Int[Tensor, "*cell"]) -> Heads:
        x = self.norm(x.flatten(-2)).view(x.shape) if self.is_joint else self.norm(x)
        gain, bias = self.gains(x.shape[-2])
        return torch.addcmul(bias, x, gain)


class FarKeys(nn.Module):
    """Other rotations for the queries and keys that stand more than `near` apart."""

    def __init__(
        self, near: int, query_steps: Sequence[nn.Module], key_steps: Sequence[nn.Module]
    ) -> None:
        super().__init__()
        self.near = near
        self.query_steps, self.key_steps = nn.ModuleList(query_steps), nn.ModuleList(key_steps)


class Attention(nn.Module):
    """Causal attention. The score of a key is `cap(scale * q · k) + bias`.

    `query_steps` and `key_steps` are the norms and rotations that those go through, in order. The
    scale is a product of `scale`, of `by_place` at the query's place, and of `by_length` at the
    place of its sequence's last token; with `is_bias_scaled`, the last multiplies the bias too.
    `hidden` marks the tokens that are never attended to. With `memory`, keys and values are made
    from the input of that block.
    """

    accepts_pattern_fn = True
    """TransformerLens then hands `forward` its hook, so that edits of a pattern take effect."""
    bias: Bias | None
    by_place: Float[Tensor, "place #head"] | None
    by_length: Float[Tensor, "place #head"] | None
    hidden: Bool[Tensor, "token"] | None

    def __init__(
        self,
        maps: Sequence[Linear],
        n_heads: int,
        *,
        scale: float | None = None,
        query_steps: Sequence[nn.Module] = (),
        key_steps: Sequence[nn.Module] = (),
        bias: Tensor | None = None,
        by_place: Tensor | None = None,
        hidden: Tensor | None = None,
        cap: float | None = None,
        is_bias_scaled: bool = False,
        memory: int | None = None,
    ) -> None:
        """`maps` give the queries, the keys, the values and the output."""
        super().__init__()
        self.q, self.k, self.v, self.o = maps
        self.n_heads, self.memory, self.layer = n_heads, memory, 0
        self.d_head, self.d_value = self.q.out_features // n_heads, self.o.in_features // n_heads
        self.n_key_heads = self.k.out_features // self.d_head
        self.scale = self.d_head**-0.5 if scale is None else scale
        self.query_steps, self.key_steps = nn.ModuleList(query_steps), nn.ModuleList(key_steps)
        self.cap, self.is_bias_scaled = Cap(cap) if cap else None, is_bias_scaled
        self.far: FarKeys | None = None
        self.on_scores: Callable[[Pattern], Pattern] | None = None
        """TransformerLens' hook on the scores, in a bridge."""
        tables = {"bias": bias, "by_place": by_place, "by_length": None, "hidden": hidden}
        for name, table in tables.items():
            self.register_buffer(name, table)

    @property
    def is_fused(self) -> bool:
        """Whether a pass can do without a tensor of all its scores."""
        is_masked = self.bias is not None or self.hidden is not None
        return not is_masked and not self._needs_scores and self.d_head == self.d_value

    @property
    def _needs_scores(self) -> bool:
        return self.cap is not None or self.far is not None

    def forward(
        self, hidden_states: Stream, flow: Flow, pattern_fn: Callable | None = None, **_: Any
    ) -> tuple[Stream]:
        heads = flow.tap("head", self.layer, self.heads(hidden_states, flow, pattern_fn))
        return (self.written(heads, flow),)

    def heads(self, x: Stream, flow: Flow, pattern_fn: Callable | None = None) -> Heads:
        """Return the heads' outputs at the layer's queries, from its input at every cell."""
        q, mask = self._queries(x, flow, self.query_steps), self._mask(flow, x.dtype)
        source = self._source(x, flow)
        if mask is not None and self._may_fold(q, mask, flow):
            z = self._folded(q, flow.every.padded(source), mask)
        else:
            k = self._keys(source, flow, self.key_steps)
            v = flow.every.padded(self._per_head("v", self.v(source), flow)).transpose(1, 2)
            if flow.shows_patterns or self._needs_scores:
                pattern = self._pattern(self._scores(x, q, k, flow), mask, flow)
                z = (pattern_fn(pattern) if pattern_fn else pattern) @ self._repeated(v)
            else:
                z = self._fused(q, k, v, mask)
        return flow.queries(self.layer).unpadded(z.transpose(1, 2))

    def written(self, heads: Heads, flow: Flow) -> Stream:
        """Return what the heads' outputs add to the residual stream."""
        return flow.tap("attention", self.layer, self.o(heads.flatten(-2)))

    def pattern(self, x: Stream, flow: Flow) -> Pattern:
        q = self._queries(x, flow, self.query_steps)
        k = self._keys(self._source(x, flow), flow, self.key_steps)
        return self._pattern(self._scores(x, q, k, flow), self._mask(flow, x.dtype), flow)

    def _source(self, x: Stream, flow: Flow) -> Stream:
        return x if self.memory is None else flow.input_of(self.memory)

    def _queries(self, x: Stream, flow: Flow, steps: nn.ModuleList) -> Padded:
        cells = flow.queries(self.layer)
        q = self.q(flow.narrowed(_located(x, flow), self.layer))
        q = flow.tap("q", self.layer, q.unflatten(-1, (self.n_heads, -1)))
        for step in steps:
            q = step(q, cells.positions)
        if self.by_place is not None:
            q = q * F.embedding(cells.places, self.by_place)[..., None]
        q = cells.padded(q).transpose(1, 2)
        if self.by_length is not None:
            q = q * F.embedding(flow.lengths - 1, self.by_length)[..., None, None]
        return q

    def _keys(self, x: Stream, flow: Flow, steps: nn.ModuleList) -> Padded:
        k = self._per_head("k", self.k(_located(x, flow)), flow)
        for step in steps:
            k = step(k, flow.every.positions)
        return flow.every.padded(k).transpose(1, 2)

    def _per_head(self, kind: str, x: Stream, flow: Flow) -> Heads:
        x = x.unflatten(-1, (self.n_key_heads, -1))
        if self.n_key_heads == self.n_heads or not flow.is_tapped(kind, self.layer):
            return flow.tap(kind, self.layer, x)
        # Heads that share keys or values each get a copy, so that one's can be patched.
        return flow.tap(kind, self.layer, x.repeat_interleave(self.n_heads // self.n_key_heads, -2))

    def _repeated(self, x: Padded) -> Padded:
        times = self.n_heads // x.shape[1]
        return x if times == 1 else x.repeat_interleave(times, 1)

    def _mask(self, flow: Flow, dtype: torch.dtype) -> Mask | None:
        """Return what is added to the scores, or None if each place sees itself and all before."""
        cells = flow.queries(self.layer)
        is_plain = self.bias is None and self.hidden is None and flow.is_real is None
        if is_plain and cells is flow.every:
            return None
        keys = torch.arange(flow.every.columns.shape[1], device=cells.places.device)
        queries = cells.columns
        is_hidden = (queries[..., None] < keys)[:, None]
        if flow.is_real is not None:
            is_hidden = is_hidden | ~flow.is_real[:, None, None]
        if self.hidden is not None and flow.ids is not None:
            is_hidden = is_hidden | flow.every.padded(self.hidden[flow.ids])[:, None, None]
        if self.bias is None:
            return torch.where(is_hidden, -torch.inf, 0.0).to(dtype)
        rows = queries[..., None].clamp(max=self.bias.shape[1] - 1)
        bias = self.bias[:, rows, self._distances(flow).clamp(min=0)].transpose(0, 1)
        if self.is_bias_scaled and self.by_length is not None:
            bias = bias * F.embedding(flow.lengths - 1, self.by_length)[..., None, None]
        return torch.where(is_hidden, -torch.inf, bias).to(dtype)

    def _distances(self, flow: Flow) -> Int[Tensor, "#seq query key"]:
        cells, every = flow.queries(self.layer), flow.every
        if flow.has_gaps:
            return cells.padded(cells.positions)[..., None] - every.padded(every.positions)[:, None]
        keys = torch.arange(every.columns.shape[1], device=cells.places.device)
        return cells.columns[..., None] - keys

    def _scores(self, x: Stream, q: Padded, k: Padded, flow: Flow) -> Pattern:
        scores = (q * self.scale) @ self._repeated(k).mT
        if self.far is not None:
            q = self._queries(x, flow, self.far.query_steps)
            k = self._keys(self._source(x, flow), flow, self.far.key_steps)
            is_far = self._distances(flow)[:, None] > self.far.near
            scores = torch.where(is_far, (q * self.scale) @ self._repeated(k).mT, scores)
        return scores if self.cap is None else self.cap(scores)

    def _pattern(self, scores: Pattern, mask: Mask | None, flow: Flow) -> Pattern:
        if mask is None:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        else:
            scores = scores + mask
        scores = flow.tap(
            "scores", self.layer, self.on_scores(scores) if self.on_scores else scores
        )
        return flow.tap("pattern", self.layer, _softmax(scores, mask))

    def _fused(self, q: Padded, k: Padded, v: Padded, mask: Mask | None) -> Padded:
        if k.shape[1] != v.shape[1]:
            k, v = self._repeated(k), self._repeated(v)
        spare = -k.shape[2] % _VECTOR
        if q.is_cpu and mask is None and 0 < spare < _VECTOR // 2 and not q.requires_grad:
            # Keys past the last whole vector are handled one by one. The causal mask hides padding.
            k, v = (F.pad(x, (0, 0, 0, spare)) for x in (k, v))
        is_grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale, enable_gqa=is_grouped
        )

    def _may_fold(self, q: Padded, mask: Mask, flow: Flow) -> bool:
        queries, keys = mask.shape[-2:]
        is_linear = not self.key_steps and self.cap is None and flow.position_embeddings is None
        is_seen = flow.shows_patterns or any(flow.is_tapped(x, self.layer) for x in "kv")
        are_few = 4 * queries < self.d_head and 2 * queries < keys
        return are_few and is_linear and not is_seen

    def _folded(self, q: Padded, x: Float[Tensor, "seq key d_model"], mask: Mask) -> Padded:
        """Attend from a few queries by taking them back through the key weights, and averaging
        before the values. No key or value is then computed.

        The key bias moves all of a query's scores alike.
        """

        def per_head(weight: Tensor) -> Tensor:
            return self._repeated(weight.unflatten(0, (1, self.n_key_heads, -1)))[0]

        back = einsum(q * self.scale, per_head(self.k.weight), "s h q e, h e d -> s h q d")
        scores = (back.flatten(1, 2) @ x.mT).unflatten(1, q.shape[1:3])
        pattern = _softmax(scores + mask, mask)
        mean = (pattern.flatten(1, 2) @ x).unflatten(1, q.shape[1:3])
        z = einsum(mean, per_head(self.v.weight), "s h q d, h e d -> s h q e")
        if self.v.bias is None:
            return z
        return z + pattern.sum(-1, keepdim=True) * per_head(self.v.bias)[:, None]


def _located(x: Stream, flow: Flow) -> Stream:
    return x if flow.position_embeddings is None else x + flow.position_embeddings


def _softmax(scores: Pattern, mask: Mask | None) -> Pattern:
    """Return the softmax of masked scores. A query that sees no key attends to nothing."""
    if mask is None:
        return scores.softmax(-1)
    is_blind = mask.amax(-1, keepdim=True).isneginf()
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
