"""A task's loss and accuracy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.batch import Batch
from circuitmatch.models.frames import frame, groups
from circuitmatch.tasks import Task
from circuitmatch.training.forward import wanted_logits

_EVALUATION_TOKENS = 8_192


@dataclass(frozen=True)
class Labelled:
    """A batch, the cells that the loss covers, and the tokens that may follow each."""

    batch: Batch
    score: str
    covered: Bool[np.ndarray, "cell"]
    allowed: Bool[np.ndarray, "cell vocab"]

    @classmethod
    def of(cls, task: Task, batch: Batch) -> "Labelled":
        kinds: dict[tuple[str, ...] | None, int] = {None: 0}
        kind = np.array(
            [
                kinds.setdefault(None if target is None else tuple(target), len(kinds))
                for n in range(len(batch))
                for target in task.targets(batch.tokens(n))
            ]
        )
        table = np.zeros((len(kinds), len(batch.vocab)), bool)
        for tokens, row in kinds.items():
            table[row, [batch.vocab.symbols[token] for token in tokens or ()]] = True
        return cls(batch, task.score, kind > 0, table[kind])

    def loss(self, model: Any) -> Float[Tensor, ""]:
        logits, wanted, _ = self._forward(model, np.arange(len(self.batch)))
        return self._losses(logits, wanted).mean()

    @torch.no_grad()
    def measure(self, model: Any) -> tuple[float, float]:
        """The share of sequences that are right at every covered cell, and the mean loss."""
        wrong, loss = 0, 0.0
        for sequences in groups(self.batch, self.covered, _EVALUATION_TOKENS):
            logits, wanted, cells = self._forward(model.eval(), sequences)
            given = logits > 0 if self.score == "set" else logits == logits.amax(1, keepdim=True)
            missed = cells[(given != wanted).any(1).cpu().numpy()]
            wrong += len(np.unique(self.batch.sequence[missed]))
            loss += float(self._losses(logits, wanted).sum())
        return 1 - wrong / len(self.batch), loss / int(self.covered.sum())

    def _losses(self, logits: Tensor, wanted: Tensor) -> Float[Tensor, "n"]:
        criterion = F.cross_entropy if self.score == "token" else F.binary_cross_entropy_with_logits
        return criterion(logits, wanted.float(), reduction="none").view(len(logits), -1).mean(1)

    def _forward(
        self, model: Any, sequences: Int[np.ndarray, "seq"]
    ) -> tuple[Float[Tensor, "n vocab"], Bool[Tensor, "n vocab"], Int[np.ndarray, "n"]]:
        one = frame(self.batch, self.covered, sequences, model.device)
        wanted = torch.from_numpy(self.allowed[one.wanted.flat]).to(model.device)
        return wanted_logits(model, one), wanted, one.wanted.flat
