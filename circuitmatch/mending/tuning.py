"""Fine-tuning the user's weights through our transformer, a lesson at a time."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuitmatch.data.batch import Batch
from circuitmatch.experiment.pumping import Pump
from circuitmatch.mending.guidance import FrozenProbe, Guidance, Watching
from circuitmatch.mending.lessons import Lesson, Source, Syllabus, lesson
from circuitmatch.mending.tracing import Tracing
from circuitmatch.models import Model
from circuitmatch.models.frames import frame
from circuitmatch.models.importers.stored import Weights
from circuitmatch.models.outputs import aligned
from circuitmatch.models.transformer import Flow, Transformer
from circuitmatch.training.objective import Labelled, losses

LESSON = 25
"""The steps for which inputs are drawn at once."""
BATCH = 16
_WARMUP = 20


@dataclass(frozen=True)
class Course:
    """One run of fine-tuning."""

    name: str
    syllabus: Syllabus
    steps: int
    rate: float
    """A share of each matrix's own size, so that it suits any scale of initialization."""
    frozen: tuple[str, ...] = ()
    probes: Sequence[FrozenProbe] = ()


class _Running(nn.Module):
    """Lets `functional_call` run a transformer on a flow."""

    def __init__(self, transformer: Transformer, columns: Int[Tensor, "logit"] | None) -> None:
        super().__init__()
        self.transformer, self._columns = transformer, columns

    def forward(self, flow: Flow) -> Float[Tensor, "cell logit"]:
        if self._columns is None:
            return self.transformer.run(flow)
        return self.transformer.with_logits(self._columns).run(flow)


class Tuner:
    """Each lesson has a random stream of its own, so a run goes on from its `state` as if whole."""

    def __init__(
        self, model: Model, tracing: Tracing, start: Weights, course: Course, source: Source
    ) -> None:
        self._model, self._tracing, self._course, self._source = model, tracing, course, source
        self.weights = {x: y.to(model.device, torch.float32, copy=True) for x, y in start.items()}
        self._free = [self.weights[x] for x in tracing.theirs if x not in course.frozen]
        self._running = _Running(tracing.skeleton, model.columns)
        matrices = [x.requires_grad_() for x in self._free if x.ndim > 1]
        vectors = [x.requires_grad_() for x in self._free if x.ndim < 2]
        sizes = [float(x.detach().square().mean().sqrt()) for x in matrices]
        groups = [{"params": [x], "size": y} for x, y in zip(matrices, sizes, strict=True)]
        groups.append({"params": vectors, "size": float(np.median(sizes or [1]))})
        self._optimizer = torch.optim.Adam(
            groups, betas=(0.9, 0.98), fused=model.device.type in ("cpu", "cuda")
        )
        self.step, self.most_tokens, self.highest_position = 0, 0, 0
        self._hardest: Pump | None = None

    @torch.enable_grad()
    def teach(self, reach: int, seed: int) -> None:
        """Take the steps of one lesson, with position ids under `reach`."""
        course = self._course
        rng = np.random.default_rng([seed, zlib.crc32(course.name.encode()), self.step])
        drawn = lesson(self._source, course.syllabus, LESSON * BATCH, self._hardest, reach, rng)
        self._hardest = drawn.hardest(self._steps(drawn))
        self.most_tokens = max(self.most_tokens, int(drawn.sample.batch.lengths.max()))
        self.highest_position = max(
            self.highest_position, int(drawn.sample.batch.position_ids.max())
        )

    def _steps(self, drawn: Lesson) -> Float[np.ndarray, "seq"]:
        """Return each sequence's loss, as it was when its turn came."""
        sample, model, course = drawn.sample, self._model, self._course
        labels, guidance = Labelled.by_program(sample), Guidance(course.probes, sample)
        at = sample.batch.mask(sample.live) if course.probes else labels.covered
        cells, each = [], []
        for sequences in np.arange(len(sample.batch)).reshape(-1, BATCH):
            one = frame(sample.batch, at, sequences, model.device, model.ids)
            flow, is_covered = Watching(one, model.cfg.n_layers), labels.covered[one.wanted.flat]
            ours = {f"transformer.{x}": y for x, y in self._tracing.tensors(self.weights).items()}
            logits = torch.func.functional_call(self._running, ours, flow, tie_weights=False)
            cells.append(one.wanted.flat[is_covered])
            rows, wanted = (
                torch.from_numpy(x).to(model.device)
                for x in (np.flatnonzero(is_covered), labels.allowed[cells[-1]])
            )
            found = losses(aligned(sample.readout, logits[rows]), wanted, labels.score)
            self._update(found.mean() + guidance.loss(flow))
            each.append(found.detach())
        sequence = sample.batch.sequence[np.concatenate(cells)]
        return np.bincount(sequence, torch.cat(each).cpu().numpy(), len(sample.batch))

    def _update(self, loss: Float[Tensor, ""]) -> None:
        self._optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._free, 1.0)
        left = 1 - self.step / self._course.steps
        self.step += 1
        for group in self._optimizer.param_groups:
            group["lr"] = self._course.rate * group["size"] * min(self.step / _WARMUP, 1, 2 * left)
        self._optimizer.step()

    @property
    def state(self) -> dict[str, Any]:
        """All that it needs to go on, as plain containers and tensors."""
        assert self._hardest
        hardest = self._hardest.batch.symbols, self._hardest.batch.lengths, self._hardest.kinds
        return {
            "weights": {name: x.detach() for name, x in self.weights.items()},
            "optimizer": self._optimizer.state_dict(),
            "counts": [self.step, self.most_tokens, self.highest_position],
            "hardest": [torch.from_numpy(x.astype(np.int64)) for x in hardest],
        }

    @torch.no_grad()
    def resume(self, state: dict[str, Any]) -> None:
        for name, x in state["weights"].items():
            self.weights[name].copy_(x)
        self._optimizer.load_state_dict(state["optimizer"])
        self.step, self.most_tokens, self.highest_position = state["counts"]
        symbols, lengths, kinds = (x.numpy() for x in state["hardest"])
        batch = Batch(self._source.like.batch.vocab, symbols, lengths, 0 * lengths)
        self._hardest = Pump(batch, kinds)
