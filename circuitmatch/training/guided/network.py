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
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS
from circuitmatch.models.frames import Frame, FrameFlow, frame
from circuitmatch.sites import Site
from circuitmatch.training.forward import transformer_of
from circuitmatch.training.guided.layout import PREFIX, GuidedHead, Layout
from circuitmatch.training.guided.patterns import gain

_EMBEDDING = 2.0
"""The length of a token's embedding at the start, and of a position's."""
_AHEAD = -1e9
"""The score of a later key. It is finite, so that a loss can weigh it by 0."""
_BALLAST = 24.0
"""The length of a constant part of the stream, in a model of several layers. It makes LayerNorm
nearly linear, so that a large count does not shrink all that later heads read."""
_LOUD = 10.0
"""Where such a model counts over the prefix, its whitened counts and its heads' first outputs are
this much larger, and the constant twice as much. An MLP can then test a wide count to within 1."""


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
        self._volume = 1.0
        if config.n_layer > 1 and any(x.window == PREFIX for x in layout.heads):
            self._volume, self._ballast = _LOUD, 2 * _LOUD * _BALLAST
        self.gains, self.centres = torch.zeros(2, config.n_layer, d, device=model.device)
        self.mixing = torch.eye(d, device=model.device).repeat(config.n_layer, 1, 1)
        self.has_window = self.gains.new_zeros(config.n_layer, config.n_head, dtype=torch.bool)
        for head in (x for x in layout.heads if x.window):
            n, own = head.site.layer, self.columns(head.site, range(head.width + head.averages))
            self.gains[n, own], self.has_window[n, head.site.head] = gain(head), True
            # A new MLP bends near 0, so that is where the constant of a comparison belongs.
            self.centres[n, own] = gain(head) / 2 if head.limit else 0
            if head.site in mixing:
                self.mixing[n, own, own] = self._volume * mixing[head.site].to(model.device)
        self._masks = {model.get_parameter(k): x.float().to(model.device) for k, x in self._open()}
        self._constants = {model.get_parameter(k): x.to(model.device) for k, x in self._marks()}
        self._initialize()
        self.transformer = transformer_of(model)

    def columns(self, site: Site, dims: range) -> slice:
        """Return these dimensions' columns in a layer's heads side by side, or in its MLP."""
        return slice(site.head * self.d_head + dims.start, site.head * self.d_head + dims.stop)

    def constrain(self, gradients: bool = True) -> None:
        for weight, mask in self._masks.items():
            (weight.grad if gradients else weight.data).mul_(mask)
        if not gradients:
            for weight, constant in self._constants.items():
                weight.data.add_(constant)

    def run(self, batch: Batch, swaps: dict[Site, Swap]) -> Pass:
        """Run a batch with these swaps.

        The first sequence starts with `<bos>`, if the layout has heads, and has no swap.
        """
        everything = np.ones(len(batch.symbols), bool), np.arange(len(batch))
        flow = _Guided(self, frame(batch, *everything, self.model.device), swaps)
        flow.found.logits = self.transformer.run(flow)
        return flow.found

    def on_filler(
        self, head: GuidedHead, stream: Float[Tensor, "key d"], queries: Int[Tensor, "query"]
    ) -> Float[Tensor, "query key"]:
        """Return the head's log attention over rows of its input, at positions 0, 1, 2, ..."""
        block, table = self.transformer.layers[head.site.layer], self.model.transformer.wpe.weight
        start = table.shape[1] - self.layout.position_width
        x = block.ln1(torch.cat([stream[:, :start], table[: len(stream), start:]], 1))
        own = self.columns(head.site, range(self.d_head))
        q, k = block.attn.q(x[queries])[:, own], block.attn.k(x)[:, own]
        is_ahead = torch.arange(len(k), device=k.device) > queries[:, None]
        return (q * block.attn.scale @ k.T).masked_fill(is_ahead, _AHEAD).log_softmax(-1)

    @torch.no_grad()
    def exported(self) -> Any:
        """Return a copy that Hugging Face's own forward pass runs to the same logits."""
        model, vocab = copy.deepcopy(self.model), self.layout.readout.vocab
        start = self.run(Batch.from_symbols(vocab, [[vocab.symbols.get(BOS, 0)]]), {}).at_start
        for n, block in enumerate(model.transformer.h):
            gains, read = self.gains[n], block.attn.c_attn
            weight, bias = (x.chunk(3, -1)[2] for x in (read.weight, read.bias))
            bias.copy_(torch.where(gains > 0, (bias - start[n]) * gains, bias))
            weight.mul_(torch.where(gains > 0, gains, 1))
            block.attn.c_proj.weight.copy_(self.mixing[n] @ block.attn.c_proj.weight)
            block.attn.c_proj.bias.sub_(self.centres[n] @ block.attn.c_proj.weight)
        return model

    def _open(self) -> Iterator[tuple[str, Bool[Tensor, "*weight"]]]:
        """Yield the entries of each weight that may be other than 0."""
        layout, d = self.layout, self.model.config.n_embd
        tests = layout.start_width + 2 * len(layout.periods)
        free, readable = (torch.arange(d) < self._free + x for x in (0, tests))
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
            for head in (x for x in layout.late_counters if x.site.layer == n):
                reads[:, :2, self.columns(head.site, range(self.d_head))] = False
            yield f"{block}.attn.c_attn.weight", reads.flatten(1)
            yield f"{block}.mlp.c_fc.weight", readable[:, None]
            for part in ("weight", "bias"):
                yield f"{block}.attn.c_proj.{part}", free
                yield f"{block}.mlp.c_proj.{part}", free | (owners == n)

    def _marks(self) -> Iterator[tuple[str, Float[Tensor, "*weight"]]]:
        """Yield the mark of `<bos>`, and the keys that read it. They are 0 for all other tokens.

        Learnt keys would follow the counts in the stream, and be uneven on long inputs.
        """
        layout, d, vocab = self.layout, self.model.config.n_embd, self.layout.readout.vocab
        if not layout.late_counters:
            return
        mark, own = torch.tensor([1.0, -1.0]), slice(self._free, self._free + 2)
        table = torch.zeros(self.model.config.vocab_size, d)
        table[vocab.ids[vocab.symbols[BOS]], own] = mark
        yield "transformer.wte.weight", table
        for n in {x.site.layer for x in layout.late_counters}:
            reads = torch.zeros(d, 3, d)
            for head in (x for x in layout.late_counters if x.site.layer == n):
                reads[own, 1, self.columns(head.site, range(self.d_head))] = mark[:, None]
            yield f"transformer.h.{n}.attn.c_attn.weight", reads.flatten(1)

    @torch.no_grad()
    def _initialize(self) -> None:
        body, d = self.model.transformer, self.model.config.n_embd
        body.wpe.weight.requires_grad_(False).copy_(self._positions())
        body.wte.weight.normal_(std=_EMBEDDING / self._free**0.5)
        for block in body.h:
            block.mlp.c_fc.weight.normal_(std=d**-0.5)
            block.attn.c_proj.weight.normal_(std=0.02 * self._volume)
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
        parts = [np.zeros((len(place), self._free + layout.start_width))]
        parts += [np.stack([x, -x], 1) for x in holds]
        parts.append(np.tile([1, -1], (len(place), 1)) * self._ballast / 2**0.5)
        if width := layout.position_width:
            angles = place[:, None] * _frequencies(width // 2, len(place))
            waves = np.hstack([np.sin(angles), np.cos(angles)]) * _EMBEDDING / (width // 2) ** 0.5
            parts.append(waves @ np.linalg.svd(np.ones((1, width)))[2][1:])
        return torch.from_numpy(np.hstack(parts))


class _Guided(FrameFlow):
    """A pass with the network's rescalings and some swaps, which keeps what the losses need."""

    shows_patterns = True

    def __init__(self, network: GuidedNetwork, whole: Frame, swaps: dict[Site, Swap]) -> None:
        super().__init__(whole, len(network.transformer.layers))
        self._network, self._swaps, self.found = network, swaps, Pass()

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        network, found = self._network, self.found
        if kind in ("embed", "post"):
            found.streams.append(x)
        elif kind == "v":
            return self._values(x.flatten(1), network.gains[layer]).view(x.shape)
        elif kind == "scores":
            found.log_attention.append(x.clamp(min=_AHEAD).log_softmax(-1))
        elif kind == "pattern":
            # Attention over a window answers to its pattern alone, or it would never be exact.
            return torch.where(network.has_window[layer, :, None, None], x.detach(), x)
        elif kind == "head":
            z = self._swapped(Site("head", layer), x.flatten(1)) - network.centres[layer]
            return (z @ network.mixing[layer]).view(x.shape)
        elif kind == "mlp":
            return self._swapped(Site("mlp", layer), x)
        return x

    def _values(self, v: Float[Tensor, "cell d"], gains: Float[Tensor, "d"]) -> Tensor:
        self.found.at_start.append(v[0])
        # No count includes `<bos>`. Its value is exactly 0, since a large gain multiplies it.
        self.found.values.append(v - v[0])
        return torch.where(gains > 0, self.found.values[-1].detach() * gains, v)

    def _swapped(self, site: Site, x: Tensor) -> Tensor:
        self.found.outputs[site] = x
        return self._swaps[site].applied(x) if site in self._swaps else x


def _frequencies(size: int, n_ctx: int) -> Float[np.ndarray, "size"]:
    """Return the random set of frequencies under which positions look least alike."""
    rng = np.random.default_rng(0)
    sets = np.pi * ((np.arange(size) + rng.random((256, size))) / size) ** 1.5
    likeness = np.cos(sets[:, :, None] * np.arange(1, n_ctx + 1)).mean(1)
    return np.asarray(sets[likeness.max(1).argmin()])
