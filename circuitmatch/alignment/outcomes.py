"""Boiling patched passes down on the model's device, to be fetched all at once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array, vstack
from torch import Tensor

from circuitmatch.alignment.counterfactuals import Pairs
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.crasp.readout import Answers
from circuitmatch.models.outputs import aligned, choices
from circuitmatch.patching.interchange import Logits


@dataclass(frozen=True)
class Outcome:
    """What is kept of one forward pass: logits are too large to keep for every site."""

    answers: Answers
    recovered: dict[Steps, float]
    effect: float
    """The mean absolute change of the logits."""


class Gauge:
    """Measures passes against the unpatched one, whose logits are `clean`."""

    def __init__(self, pairs: Pairs, clean: Logits) -> None:
        self._pairs, self._readout = pairs, pairs.base.readout
        self._clean = aligned(self._readout, clean)
        self._ways: dict[Steps, csr_array] = {}
        self._table: tuple[Int[Tensor, "entry"], Float[Tensor, "steps entry"]] | None = None

    def watch(self, steps: Steps) -> None:
        """Measure `recovered` for these steps in the passes to come."""
        new = self._pairs.counterfactual(steps)
        # +1 at logits that the intervention should turn on, and -1 at those it should turn off.
        way = (new.predictions - self._pairs.predictions).multiply(new.changed[:, None])
        self._ways[steps], self._table = csr_array(way.reshape(1, -1)), None

    def outcomes(self, passes: Iterable[Logits]) -> list[Outcome]:
        readout, (entries, weights) = self._readout, self._weights()
        chosen, figures = [], []
        for logits in passes:
            moved = (aligned(readout, logits) - self._clean).flatten()
            chosen.append(choices(readout, logits))
            figures.append(torch.cat([weights @ moved[entries], moved.abs_().mean()[None]]))
        return [
            Outcome(
                readout.answers(readout.model_predictions(given)),
                dict(zip(self._ways, recovered, strict=True)),
                effect,
            )
            for given, (*recovered, effect) in zip(
                torch.stack(chosen).cpu().numpy(), torch.stack(figures).tolist(), strict=True
            )
        ]

    def _weights(self) -> tuple[Int[Tensor, "entry"], Float[Tensor, "steps entry"]]:
        """The logits that some step should move, and what turns their change into `recovered`."""
        if self._table is None:
            clean = self._clean.flatten()
            ways = vstack([csr_array((0, len(clean))), *self._ways.values()], format="csr")
            used, column = np.unique(ways.indices, return_inverse=True)
            dense = csr_array((ways.data, column, ways.indptr), (len(self._ways), len(used)))
            entries = torch.from_numpy(used).long().to(clean.device)
            weights = torch.from_numpy(dense.toarray()).float().to(clean.device)
            gap = 2 * (weights @ clean[entries]).abs()[:, None]
            self._table = entries, torch.where(gap > 0, weights / gap, 0)
        return self._table
