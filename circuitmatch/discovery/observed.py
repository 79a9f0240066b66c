"""What the search knows: inputs, and what the model does on them."""

import time
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED, Readout
from circuitmatch.models import Model
from circuitmatch.models.devices import exact

_PROBED_CELLS = 2_500
_DIRECTIONS = 48
_MOST_SITES = 32
_FAINT = 1e-5
_ATTENDED = 0.15
_MOST_OFFSETS = 4


@dataclass(frozen=True)
class Clock:
    end: float

    @classmethod
    def of(cls, seconds: float) -> "Clock":
        return cls(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return max(self.end - time.monotonic(), 0.0)

    def share(self, part: float) -> "Clock":
        return Clock.of(part * self.left)


@dataclass(frozen=True)
class Fit:
    agreement: float
    """Where the program has an answer."""
    coverage: float
    """The share of scored positions where it has one."""
    wrong: Int[np.ndarray, "n"]
    """The sequences on which it gives another answer than the model."""

    @property
    def share(self) -> float:
        return self.agreement * self.coverage


@dataclass(frozen=True, eq=False)
class Observed:
    """`frame` is a program with no content, whose vocabulary and score line all others get."""

    model: Model
    frame: Program
    batch: Batch

    def take(self, sequences: Int[np.ndarray, "n"]) -> "Observed":
        return replace(self, batch=self.batch.take(sequences))

    @cached_property
    def readout(self) -> Readout:
        return Readout.of(self.frame, self.model.n_logits)

    @cached_property
    def cells(self) -> Cells:
        return np.flatnonzero(self.readout.scored(self.frame.run(self.batch)))

    @cached_property
    def outputs(self) -> csr_array:
        return self.model.outputs(self.readout, self.batch, self.batch.mask(self.cells))[0]

    def says(self, token: str) -> Bool[np.ndarray, "n"]:
        """Where the model predicts the token. A label's one token is `true`."""
        vocab = self.readout.names
        column = 1 if self.readout.mode == "label" else vocab.ids[vocab.symbols[token]]
        if column >= self.readout.width:
            return np.zeros(len(self.cells), bool)
        return self.outputs[:, [column]].toarray()[:, 0] > 0

    def fit(self, program: Program) -> Fit:
        readout = Readout.of(program, self.model.n_logits, self.readout.mode)
        answers = readout.answers_at(program.run(self.batch), self.cells)
        defined, right = answers != UNDEFINED, answers == self.readout.answers(self.outputs)
        wrong = np.unique(self.batch.sequence[self.cells[defined & ~right]])
        return Fit(right.sum() / max(defined.sum(), 1), defined.mean(), wrong)

    @cached_property
    def offsets(self) -> list[int]:
        """Distances beyond the nearest at which some head's attention gathers, or ends."""
        # At one length, a head that looks a token up would seem to look a fixed distance back.
        order = np.argsort(self.batch.lengths, kind="stable")
        few = self.batch.take(
            np.unique(order[np.linspace(len(order) // 2, len(order) - 1, 12, dtype=int)])
        )
        patterns = self.model.attention(few, list(self.model.sites_of("head")))
        longest = int(few.lengths.max())
        sums = torch.zeros(len(patterns), 2, longest, device=self.model.device)
        real = torch.from_numpy(np.arange(longest) < few.lengths[:, None]).to(sums.device)
        every = torch.stack([(x * real[..., None]).sum(0) for x in patterns.values()])
        for distance in range(4, longest // 2):
            # Over the same queries, and none whose key would be the first token.
            for k in (0, 1):
                diagonal = every.diagonal(-distance - k, 1, 2)[..., 2 - k :]
                sums[:, k, distance] = diagonal.sum(1) / int((few.place > distance + 1).sum())
        here, beyond = sums.unbind(1)
        mass = torch.where(here > 4 * beyond, here, 0).amax(0).cpu().numpy()
        least = np.minimum(_ATTENDED, 0.5 / (1 + np.arange(len(mass))))
        return [int(k) for k in np.argsort(-mass)[:_MOST_OFFSETS] if mass[k] > least[k]]

    @cached_property
    def probes(self) -> list["Probes"]:
        """At the scored positions; and at all, if a step could be needed at many others."""
        every = np.flatnonzero(self.batch.position > 0)
        sets = [self.cells, *[every] * (2 * len(self.cells) < len(every))]
        return [Probes(self.model, self.batch, x[:: 1 + len(x) // _PROBED_CELLS]) for x in sets]

    def held(self, values: list[np.ndarray], kinds: tuple[str, ...]) -> Float[np.ndarray, "value"]:
        """For each array over all cells, the best R² of a probe at sites of these kinds."""
        if not values:
            return np.zeros(0)
        return np.max([x.best(values, kinds) for x in self.probes], axis=0)


class Probes:
    """Thousands of probes at once: R² is the share of a value that lies in a site's span."""

    def __init__(self, model: Model, batch: Batch, cells: Cells) -> None:
        self._cells, self._tokens = cells, batch.place[cells] + 1.0
        sites = model.sites_of("head", "mlp")
        read = model.run(batch, batch.mask(cells), sites, logits=False).activations
        self._spans: list[tuple[str, torch.Tensor]] = []
        for depth in list(dict.fromkeys(site.depth for site in sites))[:_MOST_SITES]:
            here = [site for site in sites if site.depth == depth]
            X = exact(torch.cat([read[site] for site in here], 1))
            X -= X.mean(0)
            sizes, axes = torch.linalg.eigh(X.T @ X)
            most = min(_DIRECTIONS, len(cells) // 10 + 1)
            kept = (sizes > _FAINT * sizes[-1]) & (sizes > 1e-9) & (sizes >= sizes[-most:][0])
            self._spans.append((here[0].kind, (X @ (axes[:, kept] / sizes[kept].sqrt())).float()))

    def best(self, values: list[np.ndarray], kinds: tuple[str, ...]) -> Float[np.ndarray, "value"]:
        raw = np.stack([x[self._cells] for x in values]).astype(np.float32)
        device = self._spans[0][1].device
        best = torch.zeros(len(values), device=device)
        # Attention averages, so a count may be held divided by the number of tokens.
        for encoded in [raw] if values[0].dtype == bool else [raw, raw / self._tokens]:
            Y = torch.from_numpy(encoded - encoded.mean(1, keepdims=True)).float().to(device)
            total = Y.square().sum(1).clamp(min=1e-6)
            for span in (span for kind, span in self._spans if kind in kinds):
                best = torch.maximum(best, (Y @ span).square().sum(1) / total)
        return best.cpu().numpy()
