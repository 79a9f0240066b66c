"""Many passes of one model over one batch, cut into frames that fit a memory budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.data.batch import Batch, Cells
from circuitmatch.errors import InputError
from circuitmatch.models import shortcut
from circuitmatch.models.edits import Edit, Patch, Stacked, stacked
from circuitmatch.models.frames import Frame, frame, groups
from circuitmatch.models.hooks import attention, hooked_pass
from circuitmatch.models.passes import Recording, Request, Run
from circuitmatch.models.transformer import Sizes, Transformer
from circuitmatch.sites import EVERY_HEAD, Site, Sites

T = TypeVar("T")

# Floats in the widest tensor of one pass. On a CPU, small passes stay in cache.
PASS_FLOATS = {"cpu": 2_100_000, "cuda": 200_000_000, "mps": 20_000_000}
SAVED_FLOATS = 250_000_000
"""The most that a runner keeps of an unedited pass. Past it, every pass starts from the tokens."""
_LEAST_TOKENS = 512
_MOST_STACKED = 16
LEAST_LOGIT = -1e4
"""A logit that a model rules out is raised to this, since -inf has no differences."""


class Runnable(Protocol):
    """The part of a `Model` that a pass needs."""

    @property
    def bridge(self) -> Any: ...
    @property
    def cfg(self) -> Sizes: ...
    @property
    def transformer(self) -> Transformer | None: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def ids(self) -> tuple[int, ...] | None: ...
    @property
    def columns(self) -> Int[Tensor, "logit"] | None: ...
    @property
    def n_logits(self) -> int: ...
    @property
    def sites(self) -> Sites: ...
    def site(self, name: Site | str) -> Site: ...
    def values_of(self, head: Site) -> Site | None: ...
    def width(self, part: Site) -> int: ...
    def check(self, batch: Batch) -> None: ...


class Runner:
    """Results are kept at the cells of `at`. With `resume`, a pass starts at its first edit.

    It resumes from the `recording` if there is one, and else from an unedited pass of its own.
    """

    def __init__(
        self,
        model: Runnable,
        batch: Batch,
        at: Bool[np.ndarray, "cell"] | None,
        resume: bool = False,
        recording: Recording | None = None,
        least_logit: float = LEAST_LOGIT,
    ) -> None:
        model.check(batch)
        self._recording, self._least_logit = recording, least_logit
        self._model, self._batch, cfg = model, batch, model.cfg
        self._at = np.ones(len(batch.symbols), bool) if at is None else at
        transformer = model.transformer
        width = max(4 * cfg.d_model, model.n_logits if transformer else cfg.d_vocab)
        self._wide_rows = PASS_FLOATS[model.device.type] // width
        if transformer and cfg.n_layers == 1:
            # The last layer is wide only at the cells that are wanted.
            width = max(cfg.d_model, int(width * self._at.mean()))
        if transformer is None or not all(x.attn.is_fused for x in transformer.layers):
            width = max(width, cfg.n_heads * int(batch.lengths.max(initial=1)))
        self.tokens = max(PASS_FLOATS[model.device.type] // width, _LEAST_TOKENS)
        """About how many tokens one pass takes."""
        kept = 2 * len(batch.symbols) * cfg.n_layers * cfg.d_model
        self._resumes = resume and transformer is not None and kept <= SAVED_FLOATS
        self._frames: list[Frame] | None = [] if resume else None
        self._saved: dict[int, shortcut.Unedited] = {}

    def run(
        self,
        read: Iterable[Site] = (),
        edits: Patch | None = None,
        logits: bool = True,
    ) -> Run:
        read = list(read)
        request = self._request(read, edits, logits, everywhere=False)
        frames, runs = zip(*self._retrying(lambda: list(self._passes(request))), strict=True)
        order = self._order([x.wanted.flat for x in frames])
        parts = {p: torch.cat([run.activations[p] for run in runs])[order] for p in request.read}
        activations = {
            site: parts[site] if site in parts else torch.cat([parts[p] for p in site.parts], 1)
            for site in read
        }
        return Run(torch.cat([run.logits for run in runs])[order], activations)

    def each(
        self, patches: Sequence[Patch], function: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each patch's number and a function of each cell's logits, in no fixed order.

        Patches that start at the same point share a pass, as far as the budget has room.
        """
        model, alike = self._model, dict[tuple[int, bool] | None, list[int]]()
        for k, patch in enumerate(patches):
            alike.setdefault(self._start(patch), []).append(k)
        held = 4 * PASS_FLOATS[model.device.type] // max(int(self._at.sum()) * model.n_logits, 1)
        size = min(max(held, 1), _MOST_STACKED)
        for numbers in alike.values():
            for some in (numbers[k : k + size] for k in range(0, len(numbers), size)):
                found = self._retrying(partial(self._stack, [patches[k] for k in some], function))
                yield from zip(some, found, strict=True)

    def everywhere(
        self, read: Iterable[Site], edits: Patch | None = None
    ) -> dict[Site, Float[Tensor, "cell d"]]:
        """Return the parts of the sites at every cell; zero where they cannot reach `at`."""
        return self._everywhere(
            self._request(read, edits, logits=False, everywhere=True)
        ).activations

    def record(self, parts: Sites, function: Callable[[Tensor], Tensor]) -> Run:
        """Return these parts as `everywhere` does, and a function of the logits, from one pass."""
        return self._everywhere(Request(parts, logits=True, everywhere=True), function)

    def values(self, head: Site, edits: Patch | None = None) -> Float[Tensor, "cell d"]:
        """Return what the head averages, which is no site where heads share their values."""
        site = self._model.values_of(head)
        assert site
        return self._everywhere(Request((site,), edits or {}, False, True)).activations[site]

    def patterns(
        self, heads: Sites
    ) -> Iterator[tuple[Frame, dict[Site, Float[Tensor, "seq query key"]]]]:
        """Yield the heads' attention a frame at a time, from the places of `frame.every`."""
        model = self._model
        longest = int(self._batch.lengths.max())
        room = 4 * PASS_FLOATS[model.device.type] // (max(model.cfg.n_heads, len(heads)) * longest)
        for some in groups(self._batch, self._at, min(room, self.tokens)):
            one = frame(self._batch, self._at, some, model.device, model.ids)
            with torch.no_grad():
                if model.transformer:
                    found = shortcut.patterns(model.transformer, one, [*heads], self._recording)
                else:
                    found = attention(model.bridge, one, [*heads])
            yield one, found

    def _everywhere(
        self, request: Request, function: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Run:
        model, size = self._model, len(self._at)

        def fill() -> Run:
            found = {
                p: torch.zeros(size, model.width(p), device=model.device) for p in request.read
            }
            cells, outputs = [], []
            for one, run in self._passes(request):
                for part, values in run.activations.items():
                    rows = request.rows(one, part, model.cfg.n_layers)
                    found[part].index_copy_(0, rows.cells, values)
                cells.append(one.wanted.flat)
                outputs.append(function(run.logits))
            return Run(torch.cat(outputs)[self._order(cells)], found)

        return self._retrying(fill)

    def stream(self, read: Iterable[Site]) -> Iterator[tuple[Frame, Run]]:
        """Yield the parts of the sites, a frame at a time, at the cells `frame.wanted.flat`."""
        return self._passes(self._request(read, None, logits=False, everywhere=False))

    def edited(self, edits: Patch) -> Iterator[tuple[Frame, Run]]:
        """Yield the logits a frame at a time, so that only one frame's gradients are ever held."""
        return self._passes(self._request((), edits, logits=True, everywhere=False))

    def _request(
        self,
        read: Iterable[Site],
        edits: Mapping[Site, Edit | Stacked] | None,
        logits: bool,
        everywhere: bool,
    ) -> Request:
        read, edits = list(read), edits or {}
        for site in {*read, *edits}.difference(self._model.sites):
            self._model.site(replace(site, head=0) if site.head == EVERY_HEAD else site)
        parts = tuple(dict.fromkeys(part for site in read for part in site.parts))
        return Request(parts, edits, logits, everywhere)

    def _start(self, patch: Patch) -> tuple[int, bool] | None:
        """Return the layer at which a pass resumes, and whether it runs that layer's attention
        again."""
        first = min(patch, default=Site("head", self._model.cfg.n_layers - 1))
        resumes = self._resumes and first.kind not in ("embed", "pos")
        return (first.layer, first.is_read) if resumes else None

    def _stack(self, patches: list[Patch], function: Callable[[Tensor], Tensor]) -> Tensor:
        is_late = self._start(patches[0]) == (self._model.cfg.n_layers - 1, False)
        cells, results = [], []
        for n, one in enumerate(self._cut()):
            room = self.tokens // one.every.grid.numel()
            if is_late:
                room = min(self.tokens, self._wide_rows) // one.wanted.cells.numel()
            room, found = max(room, 1), []
            saved = self._unedited(n, one)
            for some in (patches[k : k + room] for k in range(0, len(patches), room)):
                request = self._request((), stacked(some), logits=True, everywhere=False)
                logits = self._pass(one, saved, request, len(some)).logits
                found.append(function(logits).unflatten(0, (len(some), -1)))
            cells.append(one.wanted.flat)
            results.append(_joined(found, 0))
        return _joined(results, 1).index_select(1, self._order(cells))

    def _passes(self, request: Request) -> Iterator[tuple[Frame, Run]]:
        for n, one in enumerate(self._cut()):
            yield one, self._pass(one, self._unedited(n, one), request)

    def _pass(
        self, one: Frame, saved: shortcut.Unedited | None, request: Request, times: int = 1
    ) -> Run:
        model, transformer = self._model, self._model.transformer
        with torch.set_grad_enabled(any(edit.learns for edit in request.edits.values())):
            if transformer is None:
                run = hooked_pass(model.bridge, one.repeated(times), request, model.columns)
            else:
                run = shortcut.short_pass(transformer, one.repeated(times), request, saved)
            logits = run.logits.float().clamp(min=self._least_logit)
            return Run(logits, {x: y.float() for x, y in run.activations.items()})

    def _unedited(self, n: int, one: Frame) -> shortcut.Unedited | None:
        transformer = self._model.transformer
        if transformer is None or not self._resumes:
            return None
        if n not in self._saved:
            self._saved[n] = shortcut.Unedited(transformer, one, self._recording)
        return self._saved[n]

    def _cut(self) -> Iterable[Frame]:
        if not self._at.any():
            raise InputError("there is no position to run the model at")
        batch, at, device = self._batch, self._at, self._model.device
        frames = (
            frame(batch, at, some, device, self._model.ids)
            for some in groups(batch, at, self.tokens)
        )
        if self._frames is None:
            return frames
        self._frames = self._frames or list(frames)
        return self._frames

    def _retrying(self, work: Callable[[], T]) -> T:
        """When the device runs out of memory, keep nothing and halve the frames."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                # MPS has no class of error for it.
                if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(
                    error
                ):
                    raise
                if self.tokens <= 1:
                    raise InputError(
                        f"one sequence does not fit in the memory of {self._model.device}"
                    ) from None
                self.tokens = min(self.tokens, len(self._at)) // 2
                self._resumes, self._frames, self._saved = False, None, {}

    def _order(self, cells: list[Cells]) -> Int[Tensor, "n"]:
        return torch.from_numpy(np.argsort(np.concatenate(cells), kind="stable")).to(
            self._model.device
        )


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
