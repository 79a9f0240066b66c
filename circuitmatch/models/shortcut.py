"""Running a transformer with sites read and edited, without work that cannot change the result.

A pass resumes at the first edit, and finishes that layer only at the edited cells. It stops after
the last read, and runs its last layer only at the wanted cells. A repeated frame resumes from what
was saved of one copy.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.models.edits import Edit, Patch, Stacked, copies
from circuitmatch.models.frames import Frame, FrameFlow
from circuitmatch.models.passes import Recording, Request, Run
from circuitmatch.models.transformer import Transformer
from circuitmatch.models.transformer.layers import Stream
from circuitmatch.models.transformer.positions import Heads
from circuitmatch.sites import EVERY_HEAD, Site

_MOST_EDITED = 0.8
_WORTH_PICKING = 200_000
"""Cells times the square of the width. Under it, picking costs more than it saves."""
_AT_EVERY_CELL = ("pos", "embed", "k", "v")


class Unedited(FrameFlow):
    """An unedited pass over a frame. It is read from the recording, or else run as far as it is
    asked for."""

    def __init__(
        self,
        transformer: Transformer,
        frame: Frame,
        recording: Recording | None = None,
        layers: int | None = None,
    ) -> None:
        super().__init__(frame, layers or len(transformer.layers))
        self._shorter: Unedited | None = None
        self._transformer, self._recording = transformer, recording
        self._heads: dict[int, Heads] = {}
        if transformer.is_shortformer and transformer.pos is not None:
            self.position_embeddings = transformer.pos(frame.every.positions)

    @torch.no_grad()
    def input_of(self, layer: int) -> Stream:
        """Return a layer's input. One past the last is the last one's output, where wanted."""
        if layer in self._inputs:
            return self._inputs[layer]
        if self._recording:
            site = Site("post", layer - 1) if layer else Site("embed")
            x = self._recorded(site, self.queries(layer - 1).cells)
        elif layer:
            block = self._transformer.layers[layer - 1]
            before = self.narrowed(self.input_of(layer - 1), layer - 1)
            x = block.finish(before, block.attn.written(self.heads(layer - 1), self), self)
        else:
            x = self._transformer.embedded(self)
        self.keep_input(layer, x)
        return x

    def input_at_queries(self, layer: int) -> Stream:
        """Return a layer's input where the layer is run. If no more is ever asked for, the layer
        before it is run there alone."""
        if layer in self._inputs or self._recording or not 0 < layer == self._last:
            return self.narrowed(self.input_of(layer), layer)
        if self._shorter is None:
            self._shorter = Unedited(self._transformer, self.frame, layers=layer)
            self._shorter.keep_input(layer - 1, self.input_of(layer - 1))
        return self._shorter.input_of(layer)

    @torch.no_grad()
    def heads(self, layer: int) -> Heads:
        if layer in self._heads:
            return self._heads[layer]
        block, cells = self._transformer.layers[layer], self.queries(layer).cells
        if self._recording:
            sites = (Site("head", layer, k) for k in range(block.attn.n_heads))
            self._heads[layer] = torch.stack([self._recorded(x, cells) for x in sites], 1)
        else:
            self._heads[layer] = block.attn.heads(block.ln1(self.input_of(layer)), self)
        return self._heads[layer]

    def _recorded(self, site: Site, cells: Int[Tensor, "n"]) -> Tensor:
        assert self._recording
        return self._recording.at(site, cells).to(self._transformer.head.weight.dtype)


def patterns(
    transformer: Transformer, frame: Frame, heads: list[Site], recording: Recording | None = None
) -> dict[Site, Float[Tensor, "seq query key"]]:
    """Return the heads' attention from every place of the frame."""
    unedited, found = Unedited(transformer, frame, recording), dict[Site, Tensor]()
    # With a layer to spare, the last one too attends from every place.
    flow = _Pass(transformer, frame, Request(), unedited, len(transformer.layers) + 1)
    for layer in sorted({x.layer for x in heads}):
        block = transformer.layers[layer]
        pattern = block.attn.pattern(block.ln1(unedited.input_of(layer)), flow)
        found |= {x: pattern[:, x.head].float() for x in heads if x.layer == layer}
    return found


def short_pass(
    transformer: Transformer, frame: Frame, request: Request, unedited: Unedited | None
) -> Run:
    layers = len(transformer.layers)
    if not (request.logits or request.everywhere or unedited):
        layers = 1 + max(site.layer for site in request.read)
    return _Pass(transformer, frame, request, unedited, layers).run()


class _Pass(FrameFlow):
    def __init__(
        self,
        transformer: Transformer,
        frame: Frame,
        request: Request,
        unedited: Unedited | None,
        layers: int,
    ) -> None:
        super().__init__(frame, layers)
        self._transformer, self._request, self._unedited = transformer, request, unedited
        self._found: dict[Site, Tensor] = {}
        self._sites: dict[tuple[str, int], list[Site]] = {}
        for site in dict.fromkeys([*request.edits, *request.read]):
            self._sites.setdefault((site.kind, site.layer), []).append(site)
        if unedited and unedited.position_embeddings is not None:
            self.position_embeddings = self._repeated(unedited.position_embeddings)

    def run(self) -> Run:
        request, unedited = self._request, self._unedited
        only_reads_heads = {x.kind for x in request.read} == {"head"} and not request.edits
        if unedited and only_reads_heads and not request.logits:
            for layer in {x.layer for x in request.read}:
                self.tap("head", layer, unedited.heads(layer))
            return self._without_logits()
        first = min([*request.edits, *request.read], default=Site("head", self._last))
        if unedited is None or first.kind in ("embed", "pos"):
            start, x = 0, self._transformer.embedded(self)
        elif first.is_read:
            start, x = first.layer, self.input_of(first.layer)
        else:
            start, x = first.layer + 1, self._resumed(first.layer, unedited)
        for layer in range(start, self._last + 1):
            if self._is_done:
                break
            block = self._transformer.layers[layer]
            if block.is_memory:
                self.keep_input(layer, x)
            x = self._finished(layer, self.narrowed(x, layer), block.attn.heads(block.ln1(x), self))
        if self._is_done:
            return self._without_logits()
        return Run(self._transformer.logits(x), self._found)

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        """Apply the edits of one tensor, and then its reads. `x` itself is never changed."""
        if not (sites := self._sites.get((kind, layer))):
            return x
        request = self._request
        rows = self.frame.every if kind in _AT_EVERY_CELL else self.queries(layer)
        x = _edited(x, rows.cells, {y: request.edits[y] for y in sites if y in request.edits})
        for site in (y for y in sites if y in request.read):
            part = x[:, site.head] if site.owner else x
            asked = request.rows(self.frame, site, len(self._transformer.layers))
            self._found[site] = part if asked is rows else self.frame.of_wanted(part)
        return x

    def is_tapped(self, kind: str, layer: int) -> bool:
        return (kind, layer) in self._sites

    def input_of(self, layer: int) -> Stream:
        if layer in self._inputs or self._unedited is None:
            return super().input_of(layer)
        return self._repeated(self._unedited.input_of(layer))

    @property
    def _is_done(self) -> bool:
        return not self._request.logits and len(self._found) == len(self._request.read)

    def _without_logits(self) -> Run:
        empty = self._transformer.head.weight.new_zeros(len(self.frame.wanted.flat), 0)
        return Run(empty, self._found)

    def _finished(self, layer: int, before: Stream, heads: Heads) -> Stream:
        block, heads = self._transformer.layers[layer], self.tap("head", layer, heads)
        if self._is_done:
            return before
        return block.finish(before, block.attn.written(heads, self), self)

    def _resumed(self, layer: int, unedited: Unedited) -> Stream:
        """Return the layer's output. After attention no cell reaches another, so where few are
        edited, the rest are as they were."""
        edits = {x: y for x, y in self._request.edits.items() if x.layer == layer}
        is_read = any(x.layer == layer for x in self._request.read)
        cells, attention = unedited.queries(layer).cells, self._transformer.layers[layer].attn
        patches = copies(edits, len(self.frame.ids) // len(unedited.frame.ids))
        heads = [Site("head", layer, k) for k in range(attention.n_heads)]
        # On a GPU, finding the edited cells would mean waiting for the device.
        if cells.is_cpu and all(x in y and y[x].replaces(cells) for x in heads for y in patches):
            # The layer's own attention would be thrown away.
            before = unedited.input_at_queries(layer)
            blank = before.new_zeros(len(patches) * len(cells), len(heads), attention.d_value)
            return self._finished(layer, self._repeated(before), blank)
        before = unedited.narrowed(unedited.input_of(layer), layer)
        if before.is_cpu and before.numel() * before.shape[-1] >= _WORTH_PICKING and not is_read:
            marks = torch.zeros(len(patches), len(cells), dtype=torch.bool)
            for own, patch in zip(marks, patches, strict=True):
                for edit in patch.values():
                    own |= edit.sets(cells)
            if marks.sum() <= _MOST_EDITED * marks.numel():
                each = zip(patches, marks, strict=True)
                parts = [self._picked(layer, unedited, before, *x) for x in each]
                return parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._finished(layer, self._repeated(before), self._repeated(unedited.heads(layer)))

    def _picked(
        self, layer: int, unedited: Unedited, before: Stream, patch: Patch, is_edited: Tensor
    ) -> Stream:
        """Return one copy's output of the layer, which is run at the edited cells alone."""
        if not len(at := is_edited.nonzero()[:, 0]):
            return unedited.input_of(layer + 1)
        block = self._transformer.layers[layer]
        flow = _AtCells(unedited.frame, patch, unedited.queries(layer).cells[at])
        heads = flow.tap("head", layer, unedited.heads(layer).index_select(0, at))
        new = block.finish(before.index_select(0, at), block.attn.written(heads, flow), flow)
        return unedited.input_of(layer + 1).index_copy(0, at, new)

    def _repeated(self, saved: Tensor) -> Tensor:
        assert self._unedited
        times = len(self.frame.ids) // len(self._unedited.frame.ids)
        return saved if times == 1 else torch.cat([saved] * times)


class _AtCells(FrameFlow):
    """The rest of one layer after its attention, at some cells."""

    def __init__(self, frame: Frame, patch: Patch, cells: Int[Tensor, "n"]) -> None:
        super().__init__(frame, 0)
        self._patch, self._cells = patch, cells

    def tap(self, kind: str, layer: int, x: Tensor) -> Tensor:
        edits = {site: edit for site, edit in self._patch.items() if site.kind == kind}
        return _edited(x, self._cells, edits)


def _edited(x: Tensor, cells: Int[Tensor, "n"], edits: Mapping[Site, Edit | Stacked]) -> Tensor:
    """Return a tensor with these edits, whose sites all lie in it."""
    given = x
    for site, edit in edits.items():
        if site.head == EVERY_HEAD or not site.owner:
            x = edit.applied(x.flatten(1), cells).view(x.shape)
        else:
            old = x[:, site.head]
            x = x.clone() if x is given or x.requires_grad else x
            x[:, site.head] = edit.applied(old, cells)
    return x
