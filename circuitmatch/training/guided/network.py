"""A GPT-2 as guided training sees it: some weights held at zero, and others rescaled.

The position embeddings keep to dimensions of their own, which only heads with a window read. So
all else that the model learns on short inputs holds at every position. `exported` folds this
into ordinary weights.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS
from circuitmatch.sites import Site
from circuitmatch.training.guided.layout import GuidedHead, Layout
from circuitmatch.training.guided.patterns import gain

_EMBEDDING = 2.0
"""The length of a token's embedding at the start, and of a position's."""
_BALLAST = 24.0
"""The length of a constant part of the stream, in a model of several layers. It makes LayerNorm
nearly linear, so that a large count does not shrink all that later heads read."""


@dataclass(frozen=True)
class Swap:
    """Each entry of a sublayer's output comes from the cell in `rows`, or else from `written`."""

    rows: Int[Tensor, "cell d"]
    written: Float[Tensor, "cell d"] | None = None
    """NaN where nothing is written."""

    def applied(self, x: Float[Tensor, "cell d"]) -> Float[Tensor, "cell d"]:
        x = x.gather(0, self.rows)
        return x if self.written is None else torch.where(self.written.isnan(), x, self.written)


@dataclass
class Pass:
    """Outputs are those before any swap. All the heads of a layer go under its first."""

    logits: Float[Tensor, "cell logit"] = field(init=False)
    outputs: dict[Site, Float[Tensor, "cell d"]] = field(default_factory=dict)
    streams: list[Float[Tensor, "cell d"]] = field(default_factory=list)
    log_attention: list[Float[Tensor, "seq head query key"]] = field(default_factory=list)
    values: list[Float[Tensor, "cell d"]] = field(default_factory=list)
    """Each layer's, less those at the first cell."""
    at_start: list[Float[Tensor, "d"]] = field(default_factory=list)
    """Each layer's values at the first cell."""


class GuidedNetwork:
    def __init__(self, model: Any, layout: Layout, mixing: dict[Site, Tensor]) -> None:
        self.model, self.layout, config = model, layout, model.config
        self.d_head, d = config.n_embd // config.n_head, config.n_embd
        self._free, self._ballast = d - layout.fixed_width, _BALLAST * (config.n_layer > 1)
        self._gains, self._centres = torch.zeros(2, config.n_layer, d, device=model.device)
        self._mixing = torch.eye(d, device=model.device).repeat(config.n_layer, 1, 1)
        self._has_window = self._gains.new_zeros(config.n_layer, config.n_head, dtype=torch.bool)
        for head in (x for x in layout.heads if x.window):
            n, own = head.site.layer, self.columns(head.site, range(head.width + head.averages))
            self._gains[n, own], self._has_window[n, head.site.head] = gain(head), True
            # A new MLP bends near 0, so that is where the constant of a comparison belongs.
            self._centres[n, own] = gain(head) / 2 if head.limit else 0
            if head.site in mixing:
                self._mixing[n, own, own] = mixing[head.site].to(model.device)
        self._masks = {model.get_parameter(k): x.float().to(model.device) for k, x in self._open()}
        self._initialize()

    def columns(self, site: Site, dims: range) -> slice:
        """Return these dimensions' columns in a layer's heads side by side, or in its MLP."""
        return slice(site.head * self.d_head + dims.start, site.head * self.d_head + dims.stop)

    def constrain(self, gradients: bool = True) -> None:
        for weight, mask in self._masks.items():
            (weight.grad if gradients else weight.data).mul_(mask)

    def run(self, batch: Batch, swaps: dict[Site, Swap]) -> Pass:
        """Run a batch with these swaps.

        The first sequence starts with `<bos>`, if the layout has heads, and has no swap.
        """
        body, config, found = self.model.transformer, self.model.config, Pass()
        longest, device = int(batch.lengths.max()), self.model.device
        arrays = batch.vocab.id_array[batch.symbols], batch.place + batch.offsets[batch.sequence]
        ids, positions = (torch.from_numpy(x).to(device) for x in arrays)
        real = torch.from_numpy(batch.sequence * longest + batch.place).to(device)
        ahead = torch.full((longest, longest), -1e9, device=device).triu(1)

        def swapped(site: Site, x: Tensor) -> Tensor:
            found.outputs[site] = x
            return swaps[site].applied(x) if site in swaps else x

        x = body.wte(ids) + body.wpe(positions)
        for n, block in enumerate(body.h):
            found.streams.append(x)
            q, k, v = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
            found.at_start.append(v[0])
            # No count includes `<bos>`. Its value is exactly 0, since a large gain multiplies it.
            found.values.append(v - v[0])
            v = torch.where(self._gains[n] > 0, found.values[n].detach() * self._gains[n], v)
            qkv = torch.cat([q * self.d_head**-0.5, k, v], 1)
            padded = qkv.new_zeros(len(batch) * longest, qkv.shape[1]).index_copy(0, real, qkv)
            q, k, v = padded.view(len(batch), longest, 3, config.n_head, -1).permute(2, 0, 3, 1, 4)
            scores = q @ k.mT + ahead
            found.log_attention.append(scores.log_softmax(-1))
            # Attention over a window answers to its pattern alone, or it would never be exact.
            weights = scores.softmax(-1)
            weights = torch.where(self._has_window[n, :, None, None], weights.detach(), weights)
            z = (weights @ v).transpose(1, 2).flatten(2).flatten(0, 1)
            z = swapped(Site("head", n), z.index_select(0, real)) - self._centres[n]
            x = x + torch.addmm(
                block.attn.c_proj.bias, z, self._mixing[n] @ block.attn.c_proj.weight
            )
            hidden = F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + swapped(Site("mlp", n), block.mlp.c_proj(hidden))
        found.logits = self.model.lm_head(body.ln_f(x))
        return found

    def on_filler(
        self, head: GuidedHead, stream: Float[Tensor, "key d"], queries: Int[Tensor, "query"]
    ) -> Float[Tensor, "query key"]:
        """Return the head's log attention over rows of its input, at positions 0, 1, 2, ..."""
        block, table = self.model.transformer.h[head.site.layer], self.model.transformer.wpe.weight
        start = table.shape[1] - self.layout.position_width
        x = block.ln_1(torch.cat([stream[:, :start], table[: len(stream), start:]], 1))
        own = self.columns(head.site, range(self.d_head))
        q, k, _ = (y[:, own] for y in block.attn.c_attn(x).chunk(3, -1))
        is_ahead = torch.arange(len(k), device=k.device) > queries[:, None]
        return (q[queries] * self.d_head**-0.5 @ k.T).masked_fill(is_ahead, -1e9).log_softmax(-1)

    @torch.no_grad()
    def exported(self) -> Any:
        """Return a copy that Hugging Face's own forward pass runs to the same logits."""
        model, vocab = copy.deepcopy(self.model), self.layout.readout.vocab
        start = self.run(Batch.from_symbols(vocab, [[vocab.symbols.get(BOS, 0)]]), {}).at_start
        for n, block in enumerate(model.transformer.h):
            gains, read = self._gains[n], block.attn.c_attn
            weight, bias = (x.chunk(3, -1)[2] for x in (read.weight, read.bias))
            bias.copy_(torch.where(gains > 0, (bias - start[n]) * gains, bias))
            weight.mul_(torch.where(gains > 0, gains, 1))
            block.attn.c_proj.weight.copy_(self._mixing[n] @ block.attn.c_proj.weight)
            block.attn.c_proj.bias.sub_(self._centres[n] @ block.attn.c_proj.weight)
        return model

    def _open(self) -> Iterator[tuple[str, Bool[Tensor, "*weight"]]]:
        """Yield the entries of each weight that may be other than 0."""
        layout, d = self.layout, self.model.config.n_embd
        free, readable = (torch.arange(d) < self._free + x for x in (0, 2 * len(layout.periods)))
        owners = torch.full((d,), -1)
        for channel in (x for x in layout.channels if x.site.kind == "mlp"):
            owners[channel.dims] = channel.site.layer
        free &= owners < 0
        yield from (("lm_head.weight", readable), ("transformer.wte.weight", free))
        for n in range(self.model.config.n_layer):
            block, reads = f"transformer.h.{n}", readable[:, None, None].repeat(1, 3, d)
            for head in (x for x in layout.heads if x.site.layer == n and x.reads_positions):
                own = self.columns(head.site, range(self.d_head))
                reads[-layout.position_width :, :2, own] = True
            yield f"{block}.attn.c_attn.weight", reads.flatten(1)
            yield f"{block}.mlp.c_fc.weight", readable[:, None]
            for part in ("weight", "bias"):
                yield f"{block}.attn.c_proj.{part}", free
                yield f"{block}.mlp.c_proj.{part}", free | (owners == n)

    @torch.no_grad()
    def _initialize(self) -> None:
        body, d = self.model.transformer, self.model.config.n_embd
        body.wpe.weight.requires_grad_(False).copy_(self._positions())
        body.wte.weight.normal_(std=_EMBEDDING / self._free**0.5)
        for block in body.h:
            block.mlp.c_fc.weight.normal_(std=d**-0.5)
            block.attn.c_proj.weight.normal_(std=0.02)
        for norm in (x for x in body.modules() if isinstance(x, torch.nn.LayerNorm)):
            norm.requires_grad_(False).weight.fill_(max(1, 2 * self._ballast / d**0.5))
        self.constrain(gradients=False)

    def _positions(self) -> Float[Tensor, "pos d"]:
        """Return the position embeddings.

        Every row has the same length and a mean of 0, so LayerNorm lets no position through.
        """
        place, layout = np.arange(self.model.config.n_positions), self.layout
        position = place + (BOS not in layout.readout.vocab)
        holds = [np.where(position % x.modulus == x.remainder, 0.5, -0.5) for x in layout.periods]
        parts = [np.zeros((len(place), self._free)), *(np.stack([x, -x], 1) for x in holds)]
        parts.append(np.tile([1, -1], (len(place), 1)) * self._ballast / 2**0.5)
        if width := layout.position_width:
            angles = place[:, None] * _frequencies(width // 2, len(place))
            waves = np.hstack([np.sin(angles), np.cos(angles)]) * _EMBEDDING / (width // 2) ** 0.5
            parts.append(waves @ np.linalg.svd(np.ones((1, width)))[2][1:])
        return torch.from_numpy(np.hstack(parts))


def _frequencies(size: int, n_ctx: int) -> Float[np.ndarray, "size"]:
    """Return the random set of frequencies under which positions look least alike."""
    rng = np.random.default_rng(0)
    sets = np.pi * ((np.arange(size) + rng.random((256, size))) / size) ** 1.5
    likeness = np.cos(sets[:, :, None] * np.arange(1, n_ctx + 1)).mean(1)
    return np.asarray(sets[likeness.max(1).argmin()])
