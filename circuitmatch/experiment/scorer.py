"""Running one model on one sample, as it is or with sites replaced, and reading its answers.

An unpatched pass is made once. What it leaves is kept for as long as its sample and its model
live, or until `release`, and every part that is taken from that sample reads it from there.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.crasp.readout import UNDEFINED, Answers
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.experiment.estimate import Estimate, share
from circuitmatch.experiment.sizes import RECORDED_FLOATS
from circuitmatch.models import Model
from circuitmatch.models.edits import Edit, Patch
from circuitmatch.models.outputs import aligned, choices
from circuitmatch.models.passes import Recording
from circuitmatch.models.runner import Runner
from circuitmatch.sites import Site, Sites

Logits = Float[Tensor, "answered logit"]
Effect = Callable[[Logits], Float[Tensor, "answered"]]
"""A figure for each answered cell, from the logits under a patch."""


@dataclass(frozen=True)
class Outcome:
    """What is kept of a patched pass. Logits are too large to keep for every site."""

    choices: Shaped[np.ndarray, "answered *logit"]
    """The greatest logit at each cell, or for a set those above 0."""
    answers: Answers
    effects: Float[np.ndarray, "answered"]
    """Empty unless an `Effect` was asked for."""

    @classmethod
    def joined(cls, parts: Sequence["Outcome"]) -> "Outcome":
        return cls(
            np.concatenate([x.choices for x in parts]),
            np.concatenate([x.answers for x in parts]),
            np.concatenate([x.effects for x in parts]),
        )


@dataclass
class _Kept:
    choices: Shaped[np.ndarray, "answered *logit"] | None = None
    parts: dict[Site, Float[Tensor, "cell d"]] = field(default_factory=dict)
    can_resume: bool = False


_KEPT = WeakKeyDictionary[Sample, WeakKeyDictionary[Model, _Kept]]()


def release(sample: Sample) -> None:
    """Free the activations that are kept for a sample. Its answers stay."""
    for kept in _KEPT.get(sample, {}).values():
        kept.parts, kept.can_resume = {}, False


class Scorer:
    """Results are for the cells at which the program has an answer."""

    def __init__(self, model: Model, sample: Sample) -> None:
        self.model, self.sample = model, sample
        self._kept = _KEPT.setdefault(sample, WeakKeyDictionary()).setdefault(model, _Kept())
        self._at = sample.answers != UNDEFINED

    @cached_property
    def predictions(self) -> csr_array:
        """The unpatched model's, in the form of the program's."""
        return self.sample.readout.model_predictions(self._choices())

    @cached_property
    def answers(self) -> Answers:
        return self.sample.readout.answers(self.predictions)

    @property
    def right(self) -> Bool[np.ndarray, "answered"]:
        """Where the unpatched model gives the program's answer."""
        return self.answers == self.sample.wanted

    @property
    def agreement(self) -> Estimate:
        return share(self.right, self.sample.sequence)

    @cached_property
    def logits(self) -> Logits:
        """The unpatched model's, in the columns of the program's predictions."""
        return aligned(self.sample.readout, self.passes.run().logits)

    @property
    def confidence(self) -> Float[np.ndarray, "answered"]:
        """The probability that the model gives its answer, or a set's least sure member."""
        if self.sample.readout.mode == "set":
            return self.logits.abs().amin(1).sigmoid().float().cpu().numpy()
        return self.logits.softmax(1).amax(1).float().cpu().numpy()

    @cached_property
    def passes(self) -> Runner:
        """Its patched passes resume at their first edit."""
        self.record()
        for kept, cells in self._wholes():
            if kept.can_resume:
                recording = Recording(kept.parts, self.tensor(cells))
                return Runner(self.model, self.sample.batch, self._at, True, recording)
        return Runner(self.model, self.sample.batch, self._at, resume=True)

    def record(self) -> None:
        """Make the unpatched pass now, and keep all that parts of this sample will need of it.

        Where that would be too much, nothing is done, and each part makes its own pass.
        """
        model, written = self.model, self.model.sites_of("head", "mlp")
        parts = (Site("embed"), *written, *(Site("post", n) for n in range(model.cfg.n_layers)))
        floats = len(self._at) * sum(map(model.width, parts))
        if model.transformer is None or floats > RECORDED_FLOATS or self._can_resume:
            return
        runner = Runner(model, self.sample.batch, self._at)
        run = runner.record(parts, partial(choices, self.sample.readout))
        self._kept.choices, self._kept.can_resume = run.logits.cpu().numpy(), True
        self._kept.parts = self._kept.parts | run.activations

    def reaching(self, site: Site) -> Cells:
        """Return the cells from which the output of a head or an MLP can reach an answer."""
        is_last = site.layer == self.model.cfg.n_layers - 1
        return self.sample.answered if is_last else self.sample.live

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def taken(self, part: Site, cells: Cells) -> Edit:
        """Return the edit that gives each cell the activation at its entry of `cells`, or leaves
        it alone at -1. It is for a pass over any sample."""
        self.read([part])
        kept, rows = next(x for x in self._wholes() if part in x[0].parts)
        return Edit(kept.parts[part], self.tensor(np.where(cells >= 0, rows[cells], -1)))

    def activations(self, part: Site, cells: Cells) -> Float[Tensor, "n d"]:
        """Return the unpatched activations. They are zero where a part cannot reach an answer."""
        edit = self.taken(part, cells)
        return edit.values[edit.rows]

    def read(self, parts: Iterable[Site]) -> None:
        """Make sure that these parts are kept. Several are read in one pass."""
        parts = list(parts)
        if self._missing(parts):
            self.record()
        if not (missing := self._missing(parts)):
            return
        if self._can_resume:
            runner = Scorer(self.model, self.sample).passes
        else:
            # A whole pass is needed, so it also reads the other sites of these kinds.
            runner = Runner(self.model, self.sample.batch, self._at)
            missing = self.model.sites_of(*{x.kind for x in missing})
        self._kept.parts = self._kept.parts | runner.everywhere(missing)

    def side_by_side(self, parts: Sites, cells: Cells) -> Float[Tensor, "n d"]:
        """Return the parts' activations at these cells, which are in order.

        If no pass is kept, only the sequences of these cells are run, and nothing is kept of them.
        """
        if self._missing(parts) and not self._can_resume:
            batch = self.sample.batch
            read = self.model.run(batch, batch.mask(cells), parts, logits=False).activations
            return torch.cat([read[x] for x in parts], 1)
        self.read(parts)
        return torch.cat([self.activations(x, cells) for x in parts], 1)

    def edit(self, cells: Cells, values: Float[np.ndarray, "n d"] | Float[Tensor, "n d"]) -> Edit:
        """Return the edit that sets a site to these values at these cells."""
        rows = np.full(len(self._at), -1)
        rows[cells] = np.arange(len(cells))
        table = torch.as_tensor(values).float().to(self.model.device)
        # An edit of no cells still needs a row to look up.
        return Edit(torch.cat([table, table.new_zeros(1, table.shape[1])]), self.tensor(rows))

    def outcomes(self, patches: Sequence[Patch], effects: Sequence[Effect] = ()) -> list[Outcome]:
        """Run each patch, with its effect if any are given. The device is waited for only once."""
        if not patches:
            return []
        readout, chosen, figures = self.sample.readout, {}, {}
        for k, logits in self.passes.each(patches):
            chosen[k] = choices(readout, logits)
            figures[k] = effects[k](aligned(readout, logits)) if effects else logits[:0, 0]
        order = range(len(patches))
        given = torch.stack([chosen[k] for k in order]).cpu().numpy()
        numbers = np.split(torch.cat([figures[k] for k in order]).cpu().numpy(), len(patches))
        return [
            Outcome(x, readout.answers(readout.model_predictions(x)), y)
            for x, y in zip(given, numbers, strict=True)
        ]

    def disturbance(self, logits: Logits) -> Float[Tensor, "answered"]:
        """Return the squared change in the log-odds of the unpatched answer. It is an `Effect`."""
        if self.sample.readout.mode == "set":
            return (logits - self.logits).square().sum(1)
        own, before = self._log_odds
        return (_log_odds(logits, own) - before).square()

    @cached_property
    def _log_odds(self) -> tuple[Int[Tensor, "answered 1"], Float[Tensor, "answered"]]:
        own = self.logits.argmax(1, keepdim=True)
        return own, _log_odds(self.logits, own)

    def _choices(self) -> Shaped[np.ndarray, "answered *logit"]:
        for whole, cells in self.sample.wholes():
            kept = self._kept_for(whole)
            if kept and kept.choices is not None:
                return kept.choices[np.searchsorted(whole.answered, cells[self._at])]
        runner = Runner(self.model, self.sample.batch, self._at)
        ((_, chosen),) = runner.each([{}], partial(choices, self.sample.readout))
        self._kept.choices = chosen.cpu().numpy()
        return self._kept.choices

    @property
    def _can_resume(self) -> bool:
        return any(kept.can_resume for kept, _ in self._wholes())

    def _missing(self, parts: Iterable[Site]) -> Sites:
        held = [kept.parts for kept, _ in self._wholes()]
        return tuple(x for x in parts if not any(x in own for own in held))

    def _kept_for(self, sample: Sample) -> _Kept | None:
        return _KEPT[sample].get(self.model) if sample in _KEPT else None

    def _wholes(self) -> Iterator[tuple[_Kept, Cells]]:
        for whole, cells in self.sample.wholes():
            if kept := self._kept_for(whole):
                yield kept, cells


def _log_odds(logits: Logits, own: Int[Tensor, "answered 1"]) -> Float[Tensor, "answered"]:
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
