"""Making a step ideal: its sites get what they would hold if the step were computed rightly.

| kind | what is done |
|---|---|
| attention | its heads attend as the step prescribes, and keep their values |
| written | its sites get a linear encoding of the step's true value |
| copied | they get the activation of a training position with the same value and token |

All that a repair knows of the model comes from the selection split, at the training lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array, diags_array, hstack

from circuitmatch.batch import Cells
from circuitmatch.causal import Variable
from circuitmatch.crasp import Trace
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.operations import Outputs, Regression, edit, mixed
from circuitmatch.explanation.pairs import SMALL_ALPHABET, Pairs, Weights
from circuitmatch.explanation.prescribed import Prescription, prescriptions
from circuitmatch.explanation.scoring import affordable
from circuitmatch.models import Edit, Model, Runner
from circuitmatch.report.accounts import RepairKind
from circuitmatch.sites import Site, Sites, site_set

_WORK, _MOST, _LEAST = 8e9, 1_024, 24
_PATTERN_WORK, _PATTERN_MOST = 2e9, 128


@dataclass(frozen=True)
class Repair:
    variable: Variable
    kind: RepairKind


class Repairer:
    """`variables` are those of the hypothesis that hold up, in the order of computation."""

    def __init__(self, model: Model, selection: Sample, variables: Sequence[Variable]) -> None:
        self.model, self.variables = model, sorted(variables, key=lambda x: x.location.depth)
        self.short = affordable(model, selection, _WORK, _MOST, _LEAST)
        self._prescriptions: dict[Variable, dict[Site, Prescription]] = {}
        self._encoders: dict[Variable, tuple[bool, Regression]] = {}

    def options(self, variable: Variable) -> list[Repair]:
        """From the mildest. A table is never stored, so only its attention can be repaired."""
        kinds: list[RepairKind] = []
        if (heads := self.prescribed(variable)) and all(map(self.model.values_of, heads)):
            kinds.append("attention")
        kinds += ["written", "copied"] if self.can_write(variable) else []
        return [Repair(variable, x) for x in kinds]

    def can_write(self, variable: Variable) -> bool:
        steps = map(self.short.program.step, variable.steps)
        is_table = variable.overridden(self.short.program) != variable.steps
        return not is_table and all(len(x.indices) < 2 for x in steps)

    def prescribed(self, variable: Variable) -> dict[Site, Prescription]:
        if variable not in self._prescriptions:
            few = affordable(self.model, self.short, _PATTERN_WORK, _PATTERN_MOST, _LEAST // 2)
            others = [x for x in self.variables if x != variable]
            self._prescriptions[variable] = prescriptions(self.model, few, variable, others)
        return self._prescriptions[variable]

    def sites(self, repair: Repair) -> Sites:
        is_attention = repair.kind == "attention"
        return site_set(self.prescribed(repair.variable)) if is_attention else repair.variable.location.sites

    def patch(
        self,
        runner: Runner,
        sample: Sample,
        repairs: Sequence[Repair],
        trace: Trace | None = None,
        scramble: np.random.Generator | None = None,
    ) -> dict[Site, Edit]:
        """`trace` has other values than the program's own. With `scramble` it is the
        control: each position gets the values, or the pattern, of another."""
        edits: dict[Site, Edit] = {}
        for repair in sorted(repairs, key=lambda x: self.sites(x)[-1].depth):
            variable = repair.variable
            if repair.kind == "attention":
                for head, own in self.prescribed(variable).items():
                    pairs, weights = own.ideal(sample)
                    weights = _shuffled(pairs, weights, scramble) if scramble else weights
                    outputs = mixed(pairs, weights, runner.values(head, edits))
                    edits[head] = self._edit(sample, pairs.cells, outputs, edits.get(head))
                continue
            cells = np.flatnonzero(sample.needs(variable.steps))
            given = scramble.permutation(cells) if scramble else cells
            values = step_values(trace or sample.trace, variable.steps, given)
            outputs = self._outputs(repair, sample, cells, values)
            parts = variable.location.parts
            if subspace := variable.location.subspace:
                found = runner.everywhere(parts, edits)
                old = torch.cat([found[x] for x in parts], 1).cpu()[cells]
                symbols = torch.from_numpy(sample.batch.symbols[cells])
                change = torch.from_numpy(outputs).float() - old
                outputs = (old + subspace.project(change, symbols)).numpy()
            ends = np.cumsum([self.model.width(x) for x in parts])[:-1]
            for part, piece in zip(parts, np.split(outputs, ends, 1), strict=True):
                edits[part] = self._edit(sample, cells, piece, edits.get(part))
        return edits

    def is_averaged(self, variable: Variable) -> bool:
        """Whether its sites hold it divided by the position."""
        return self._encoder(variable)[0]

    def activations(self, parts: Sites, cells: Cells) -> Outputs:
        """Of `short`, side by side."""
        return np.hstack([self._activations[x].cpu().numpy()[cells] for x in parts]).astype(float)

    @cached_property
    def _activations(self) -> dict[Site, torch.Tensor]:
        runner = Runner(self.model, self.short.batch, self.short.answers != UNDEFINED)
        return runner.everywhere({x for y in self.variables for x in y.location.parts})

    def _edit(self, sample: Sample, cells: Cells, outputs: Outputs, first: Edit | None) -> Edit:
        own = edit(len(sample.answers), cells, outputs, self.model.device)
        if first is None:
            return own
        rows = torch.where(own.rows >= 0, own.rows + len(first.values), first.rows)
        return Edit(torch.cat([first.values, own.values]), rows)

    def _training(self, variable: Variable) -> tuple[Cells, csr_array, Outputs]:
        cells = np.flatnonzero(self.short.needs(variable.steps))
        values = step_values(self.short.trace, variable.steps, cells)
        return cells, values, self.activations(variable.location.parts, cells)

    def _encoder(self, variable: Variable) -> tuple[bool, Regression]:
        if variable not in self._encoders:
            cells, values, outputs = self._training(variable)
            is_count = not all(self.short.program.step(x).is_boolean for x in variable.steps)
            fits = []
            for is_averaged in (False, True) if is_count else (False,):
                features = _encoded(self.short, cells, values, is_averaged, variable)
                fit = Regression.fit(features, outputs)
                fits.append((np.square(fit(features) - outputs).sum(), is_averaged, fit))
            self._encoders[variable] = min(fits, key=lambda x: x[0])[1:]
        return self._encoders[variable]

    def _outputs(self, repair: Repair, sample: Sample, cells: Cells, values: csr_array) -> Outputs:
        """A value that no training position has cannot be copied, and is written."""
        is_averaged, encoder = self._encoder(variable := repair.variable)
        outputs = encoder(_encoded(sample, cells, values, is_averaged, variable))
        if repair.kind == "copied":
            sources, known, activations = self._training(variable)
            rows = _nearest(_keys(sample, cells, values), _keys(self.short, sources, known))
            outputs[rows >= 0] = activations[rows[rows >= 0]]
        return outputs


def step_values(trace: Trace, steps: Sequence[str], cells: Cells) -> csr_array:
    """A column for each plain step, and for each member of a family."""
    parts = []
    for name in steps:
        if indices := trace.steps[name].indices:
            points, values = trace.members(name, cells)
            at, shape = (points.origin, points.bound[indices[0].name]), len(trace.batch.vocab)
            parts.append(csr_array((values.astype(float), at), (len(cells), shape)))
        else:
            parts.append(csr_array(trace.at(name, cells).astype(float)[:, None]))
    return csr_array(hstack(parts, format="csr"))


def _encoded(
    sample: Sample, cells: Cells, values: csr_array, is_averaged: bool, variable: Variable
) -> csr_array:
    """The values and a constant; for each token apart, where the location's context has it."""
    batch, ones = sample.batch, np.ones((len(cells), 1))
    if is_averaged:
        values = diags_array(1 / (batch.place[cells] + 1)) @ hstack([values, ones])
    size, symbols = len(batch.vocab), batch.symbols[cells]
    tokens = csr_array((ones[:, 0], (np.arange(len(cells)), symbols)), (len(cells), size))
    if "token" in variable.location.context and size <= SMALL_ALPHABET:
        values = hstack([diags_array(1.0 * (symbols == k)) @ values for k in range(size)])
    return csr_array(hstack([values, tokens], format="csr"))


def _keys(
    sample: Sample, cells: Cells, values: csr_array
) -> tuple[Float[np.ndarray, "n"], Int[np.ndarray, "n"]]:
    """A number that is equal where the values and the token are; and the place."""
    codes = np.random.default_rng(0).integers(1, 2**30, values.shape[1] + 1).astype(float)
    return values @ codes[1:] + codes[0] * sample.batch.symbols[cells], sample.batch.place[cells]


def _nearest(
    wanted: tuple[np.ndarray, np.ndarray], known: tuple[np.ndarray, np.ndarray]
) -> Int[np.ndarray, "n"]:
    """For each wanted key, the known row that has it at the nearest place, or -1."""
    kinds = np.unique(np.concatenate([known[0], wanted[0]]), return_inverse=True)[1]
    span = 4 * max(wanted[1].max(initial=0), known[1].max(initial=0)) + 4
    ours, asked = np.split(kinds * span + np.concatenate([known[1], wanted[1]]), [len(known[0])])
    order = np.argsort(ours, kind="stable")
    around = order[(np.searchsorted(ours[order], asked) + [[-1], [0]]).clip(0, len(ours) - 1)]
    gaps = np.abs(ours[around] - asked)
    return np.where(gaps.min(0) < span // 2, around[gaps.argmin(0), np.arange(len(asked))], -1)


def _shuffled(pairs: Pairs, weights: Weights, rng: np.random.Generator) -> Weights:
    return weights[np.lexsort([rng.random(len(weights)), pairs.row])]
