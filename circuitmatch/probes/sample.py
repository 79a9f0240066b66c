"""A batch together with the program's run on it: what probes and encoders are fitted to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.batch import Batch, Cells
from circuitmatch.crasp import Program, Trace
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import UNDEFINED, Answers, Readout
from circuitmatch.crasp.relevance import needed
from circuitmatch.models import Model
from circuitmatch.sites import Site, Sites


@dataclass(frozen=True, eq=False)
class Sample:
    program: Program
    readout: Readout
    batch: Batch

    def of(self, batch: Batch) -> "Sample":
        """The same program on other inputs."""
        return Sample(self.program, self.readout, batch)

    @cached_property
    def trace(self) -> Trace:
        return self.program.run(self.batch)

    @cached_property
    def is_scored(self) -> np.ndarray:
        return self.readout.scored(self.trace)

    @cached_property
    def predictions(self) -> csr_array:
        """One row a scored cell."""
        return self.readout.predictions(self.trace, np.flatnonzero(self.is_scored))

    @cached_property
    def answers(self) -> Answers:
        """The program's answer at every cell; `UNDEFINED` where it has none or none is read."""
        answers = np.full(len(self.batch.symbols), UNDEFINED)
        answers[self.is_scored] = self.readout.answers(self.predictions)
        return answers

    @cached_property
    def answered(self) -> Cells:
        return np.flatnonzero(self.answers != UNDEFINED)

    @cached_property
    def needed(self) -> dict[str, Points]:
        return needed(self.trace, self.readout, self.answered)

    def points(self, step: str) -> Points:
        """Where the step is needed, or everywhere if it is needed nowhere."""
        found = self.needed[step]
        return found if len(found) else Points.at(np.arange(len(self.batch.symbols)))


class Activations:
    """A model's activations at some cells of a batch, read in one pass."""

    def __init__(self, model: Model, batch: Batch, sites: Sites, cells: Cells) -> None:
        at = batch.mask(cells)
        self._row = np.cumsum(at) - 1
        found = model.run(batch, at, read=sites, logits=False).activations
        self._values = found

    def __call__(self, site: Site, cells: Cells) -> Float[Tensor, "n d"]:
        values = self._values[site]
        return values[torch.from_numpy(self._row[cells]).to(values.device)]


def thin(points: Points, batch: Batch, limit: int, seed: int) -> Points:
    """At most `limit` of the points, in their order. Equal points give equal choices.

    They come from few enough sequences that half of what the model computes is used.
    """
    if len(points) <= limit:
        return points
    rng = np.random.default_rng(seed)
    turn = rng.permutation(len(batch))[batch.sequence[points.cells]]
    near = np.argsort(turn, kind="stable")[: 2 * limit]
    return points.take(np.sort(rng.choice(near, limit, replace=False)))
