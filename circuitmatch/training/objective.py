"""The labels of a task or a program, and the loss and accuracy on them."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch, Cells
from circuitmatch.models.frames import frame, groups
from circuitmatch.models.transformer import Transformer
from circuitmatch.tasks import Task
from circuitmatch.training.forward import Dropping

_EVALUATION_TOKENS = 8_192


@dataclass(frozen=True)
class Labelled:
    """A batch, the cells that the loss covers, and the logits that are right at each."""

    batch: Batch
    score: str
    covered: Bool[np.ndarray, "cell"]
    allowed: Bool[np.ndarray, "cell logit"]

    @classmethod
    def of(cls, task: Task, batch: Batch) -> "Labelled":
        kinds: dict[tuple[str, ...] | None, int] = {None: 0}
        vocab = batch.vocab
        kind = np.array(
            [
                kinds.setdefault(None if target is None else tuple(target), len(kinds))
                for n in range(len(batch))
                for target in task.targets(batch.tokens(n))
            ]
        )
        table = np.zeros((len(kinds), max(vocab.ids) + 1), bool)
        for tokens, row in kinds.items():
            table[row, [vocab.ids[vocab.symbols[token]] for token in tokens or ()]] = True
        return cls(batch, task.score, kind > 0, table[kind])

    @classmethod
    def by_program(cls, sample: Sample) -> "Labelled":
        allowed = np.zeros((len(sample.answers), sample.readout.width), bool)
        allowed[sample.answered] = sample.answered_predictions.toarray()
        return cls(sample.batch, sample.readout.mode, sample.answers != UNDEFINED, allowed)

    def loss(self, model: Transformer, dropout: float) -> Float[Tensor, ""]:
        logits, wanted, _ = self._forward(model, np.arange(len(self.batch)), dropout)
        return losses(logits, wanted, self.score).mean()

    @torch.no_grad()
    def measure(self, model: Transformer) -> tuple[float, float]:
        """Return the share of sequences that are right at every covered cell, and the mean loss."""
        wrong, loss = 0, 0.0
        for sequences in groups(self.batch, self.covered, _EVALUATION_TOKENS):
            logits, wanted, cells = self._forward(model, sequences)
            wrong += len(self.missed(logits, cells))
            loss += float(losses(logits, wanted, self.score).sum())
        return 1 - wrong / len(self.batch), loss / max(int(self.covered.sum()), 1)

    def missed(
        self, logits: Float[Tensor, "n logit"], cells: Cells | None = None
    ) -> Int[np.ndarray, "seq"]:
        """Return the sequences with a wrong answer, given the logits at some or all cells."""
        cells = np.flatnonzero(self.covered) if cells is None else cells
        given = logits > 0 if self.score == "set" else logits == logits.amax(1, keepdim=True)
        is_wrong = (given.cpu().numpy() != self.allowed[cells]).any(1)
        return np.unique(self.batch.sequence[cells[is_wrong]])

    def _forward(
        self, model: Transformer, sequences: Int[np.ndarray, "seq"], dropout: float = 0.0
    ) -> tuple[Float[Tensor, "n vocab"], Bool[Tensor, "n vocab"], Int[np.ndarray, "n"]]:
        one = frame(self.batch, self.covered, sequences, model.head.weight.device)
        wanted = torch.from_numpy(self.allowed[one.wanted.flat]).to(one.ids.device)
        return model.run(Dropping(one, len(model.layers), dropout)), wanted, one.wanted.flat


def losses(
    logits: Float[Tensor, "n logit"], wanted: Shaped[Tensor, "n logit"], score: str
) -> Float[Tensor, "n"]:
    if score == "set":
        return F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none").mean(1)
    return F.cross_entropy(logits, wanted.float(), reduction="none")
