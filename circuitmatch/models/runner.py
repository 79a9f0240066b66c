"""Many passes of one model over one batch, cut into frames that fit a memory budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuitmatch.batch import Batch
from circuitmatch.errors import InputError
from circuitmatch.models import shortcut
from circuitmatch.models.frames import Edit, Frame, frame, groups
from circuitmatch.models.hooks import hooked_pass
from circuitmatch.models.passes import Request, Run
from circuitmatch.sites import Site

if TYPE_CHECKING:
    from circuitmatch.models.model import Model

T = TypeVar("T")

# Floats in the widest tensor of one pass. On a CPU small passes stay in cache and pad little.
PASS_FLOATS = {"cpu": 1_000_000, "cuda": 200_000_000, "mps": 20_000_000}
SAVED_FLOATS = 250_000_000
"""The most that a runner keeps of an unedited pass. Past it, every pass starts from the tokens."""
_LEAST_TOKENS = 512


class Runner:
    """Results are kept at the cells of `at`. With `resume`, a pass starts at its first edit."""

    def __init__(
        self,
        model: "Model",
        batch: Batch,
        at: Bool[np.ndarray, "cell"] | None,
        resume: bool = False,
    ) -> None:
        model.check(batch)
        self._model, self._batch, cfg = model, batch, model.cfg
        self._at = np.ones(len(batch.symbols), bool) if at is None else at
        width = max(4 * cfg.d_model, model.n_logits if model.network else cfg.d_vocab)
        if model.network and cfg.n_layers == 1:
            # The last layer is wide only at the cells that are wanted.
            width = max(cfg.d_model, int(width * self._at.mean()))
        if model.network is None:
            width = max(width, cfg.n_heads * int(batch.lengths.max(initial=1)))
        self.tokens = max(PASS_FLOATS[model.device.type] // width, _LEAST_TOKENS)
        """About how many tokens one pass takes."""
        kept = 2 * len(batch.symbols) * cfg.n_layers * cfg.d_model
        self._resumes = resume and model.network is not None and kept <= SAVED_FLOATS
        self._frames: list[Frame] | None = [] if resume else None
        self._saved: dict[int, shortcut.Saved] = {}

    def run(
        self,
        read: Iterable[Site] = (),
        edits: Mapping[Site, Edit] | None = None,
        logits: bool = True,
    ) -> Run:
        read = list(read)
        request = self._request(read, edits, logits, everywhere=False)
        frames, runs = zip(*self._retrying(lambda: list(self._passes(request))), strict=True)
        order = self._tensor(np.argsort(np.concatenate([x.wanted.flat for x in frames])))
        parts = {p: torch.cat([run.activations[p] for run in runs])[order] for p in request.read}
        activations = {
            site: parts[site] if site in parts else torch.cat([parts[p] for p in site.parts], 1)
            for site in read
        }
        return Run(torch.cat([run.logits for run in runs])[order], activations)

    def reduce(
        self, function: Callable[[Tensor], Tensor], edits: Mapping[Site, Edit] | None = None
    ) -> Tensor:
        """A function of each cell's logits, without ever holding the logits of all cells."""
        request = self._request((), edits, logits=True, everywhere=False)
        parts = self._retrying(
            lambda: [(x.wanted.flat, function(run.logits)) for x, run in self._passes(request)]
        )
        order = self._tensor(np.argsort(np.concatenate([cells for cells, _ in parts])))
        return torch.cat([values for _, values in parts])[order]

    def everywhere(
        self, read: Iterable[Site], edits: Mapping[Site, Edit] | None = None
    ) -> dict[Site, Float[Tensor, "cell d"]]:
        """The parts of the sites at every cell; zero at cells where they cannot reach `at`."""
        request = self._request(read, edits, logits=False, everywhere=True)
        model, size = self._model, len(self._at)

        def fill() -> dict[Site, Tensor]:
            found = {
                p: torch.zeros(size, model.width(p), device=model.device) for p in request.read
            }
            for one, run in self._passes(request):
                for part, values in run.activations.items():
                    rows = request.rows(one, part, model.cfg.n_layers)
                    found[part].index_copy_(0, rows.pick(rows.cells), values)
            return found

        return self._retrying(fill)

    def stream(self, read: Iterable[Site]) -> Iterator[tuple[Frame, Run]]:
        """The parts of the sites, a frame at a time, at the cells `frame.wanted.flat`."""
        return self._passes(self._request(read, None, logits=False, everywhere=False))

    def edited(self, edits: Mapping[Site, Edit]) -> Iterator[tuple[Frame, Run]]:
        """The logits a frame at a time, so that only one frame's gradients are ever held."""
        return self._passes(self._request((), edits, logits=True, everywhere=False))

    def _request(
        self,
        read: Iterable[Site],
        edits: Mapping[Site, Edit] | None,
        logits: bool,
        everywhere: bool,
    ) -> Request:
        read, edits, cfg = list(read), edits or {}, self._model.cfg
        for site in {*read, *edits}.difference(self._model.sites):
            raise InputError(
                f"the model has no site {site}: it has {cfg.n_layers} layers of "
                f"{cfg.n_heads} heads, counted from 0"
            )
        parts = tuple(dict.fromkeys(part for site in read for part in site.parts))
        return Request(parts, edits, logits, everywhere)

    def _passes(self, request: Request) -> Iterator[tuple[Frame, Run]]:
        model, network = self._model, self._model.network
        learns = any(edit.learns for edit in request.edits.values())
        for n, one in enumerate(self._cut()):
            with torch.set_grad_enabled(learns):
                if network is None:
                    run = hooked_pass(model.bridge, one, request, model.columns)
                else:
                    if self._resumes and n not in self._saved:
                        with torch.no_grad():
                            self._saved[n] = shortcut.save(network, one)
                    run = shortcut.short_pass(network, one, request, self._saved.get(n))
                run = Run(run.logits.float(), {x: y.float() for x, y in run.activations.items()})
            yield one, run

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
            except torch.OutOfMemoryError:
                if self.tokens <= 1:
                    raise InputError(
                        f"one sequence does not fit in the memory of {self._model.device}"
                    ) from None
                self.tokens = min(self.tokens, len(self._at)) // 2
                self._resumes, self._frames, self._saved = False, None, {}

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._model.device)
