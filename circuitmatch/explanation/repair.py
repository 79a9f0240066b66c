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

from circuitmatch.causal import Variable
from circuitmatch.causal.hypothesis import Steps
from circuitmatch.crasp import Trace, structure
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.explanation.encoding import Encoding, step_values
from circuitmatch.explanation.operations import Outputs, edit, mixed
from circuitmatch.explanation.prescribed import Prescription, prescriptions
from circuitmatch.explanation.scoring import affordable
from circuitmatch.models import Edit, Model, Runner
from circuitmatch.report.accounts import RepairKind
from circuitmatch.sites import Site, Sites, site_set

_WORK, _MOST, _LEAST = 8e9, 512, 24
_PATTERN_WORK, _PATTERN_MOST = 2e9, 128
_CARRIES = 0.95
"""A site outside the hypothesis carries a variable that explains this share of it."""
_TIE = 0.02


@dataclass(frozen=True)
class Repair:
    variable: Variable
    kind: RepairKind
    sites: Sites
    everywhere: bool = False
    """Also at the positions that do not need the step, where a wild value can still do harm."""


class Repairer:
    """`variables` are those of the hypothesis that hold up."""

    def __init__(self, model: Model, selection: Sample, variables: Sequence[Variable]) -> None:
        self.model, self.short = model, affordable(model, selection, _WORK, _MOST, _LEAST)
        self.variables = _in_order(selection, variables)
        self._prescriptions: dict[Variable, dict[Site, Prescription]] = {}
        self._encodings: dict[tuple[Variable, Site, Steps, bool], Encoding] = {}

    def options(self, variable: Variable) -> list[Repair]:
        """From the mildest. A table is never stored, so only its attention can be repaired."""
        found = []
        if (heads := self.prescribed(variable)) and all(map(self.model.values_of, heads)):
            found.append(Repair(variable, "attention", site_set(heads)))
        if self.can_write(variable):
            own = variable.location.parts
            found += [Repair(variable, "written", own), Repair(variable, "copied", own)]
            if carriers := [x for x, y in self._carriers.items() if y == variable]:
                found.append(Repair(variable, "written", site_set([*own, *carriers])))
            if len(_cells(self.short, variable, True)) > len(_cells(self.short, variable, False)):
                found.append(Repair(variable, "written", own, everywhere=True))
        return found

    def writing(self, variable: Variable, kind: RepairKind = "written") -> Repair:
        return Repair(variable, kind, variable.location.parts)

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

    def step(self, repair: Repair) -> str:
        """Of the variable's steps, the last of those that explain the repaired sites best."""
        variable = repair.variable
        if len(variable.steps) == 1 or not self.can_write(variable):
            return variable.steps[-1]
        sites = [x for x in repair.sites if x in self._activations]
        fits = {
            name: sum(self._encoding(variable, x, (name,)).explained for x in sites)
            for name in variable.steps
        }
        return next(x for x in reversed(fits) if fits[x] >= max(fits.values()) - _TIE * len(sites))

    def patch(
        self,
        runner: Runner,
        sample: Sample,
        repairs: Sequence[Repair],
        trace: Trace | None = None,
        scramble: np.random.Generator | None = None,
    ) -> dict[Site, Edit]:
        """`trace` has other values than the program's own. With `scramble` it is the control: each
        position gets what another should have."""
        edits: dict[Site, Edit] = {}

        def put(site: Site, cells: Cells, outputs: Outputs) -> None:
            new = edit(len(sample.answers), cells, outputs, self.model.device)
            if old := edits.get(site):
                rows = torch.where(new.rows >= 0, new.rows + len(old.values), old.rows)
                new = Edit(torch.cat([old.values, new.values]), rows)
            edits[site] = new

        for repair in sorted(repairs, key=lambda x: x.sites[-1].depth):
            variable, location = repair.variable, repair.variable.location
            if repair.kind == "attention":
                for head in repair.sites:
                    pairs, weights = self.prescribed(variable)[head].ideal(sample)
                    outputs = mixed(pairs, weights, runner.values(head, edits))
                    put(head, pairs.cells, scramble.permutation(outputs) if scramble else outputs)
                continue
            cells = _cells(sample, variable, repair.everywhere)
            given = scramble.permutation(cells) if scramble else cells
            steps = _read(sample, variable) if repair.kind == "copied" else variable.steps
            values = step_values(trace or sample.trace, steps, given)
            encode = Encoding.copied if repair.kind == "copied" else Encoding.written
            new = {
                x: encode(
                    self._encoding(variable, x, steps, repair.everywhere), sample, cells, values
                )
                for x in repair.sites
            }
            if location.subspace and new.keys() >= {*location.parts}:
                parts, found = location.parts, runner.everywhere(location.parts, edits)
                old = torch.cat([found[x] for x in parts], 1).cpu()[cells]
                change = torch.from_numpy(np.hstack([new[x] for x in parts])).float() - old
                moved = location.subspace.project(
                    change, torch.from_numpy(sample.batch.symbols[cells])
                )
                pieces = (old + moved).split([self.model.width(x) for x in parts], 1)
                new |= {x: y.numpy() for x, y in zip(parts, pieces, strict=True)}
            for site, outputs in new.items():
                put(site, cells, outputs)
        return edits

    @cached_property
    def _carriers(self) -> dict[Site, Variable]:
        """A location is the least that passes. A head with a small share of the same count, or an
        MLP that rescales it, can still break it."""
        taken = {x.owner or x for y in self.variables for x in y.location.sites}
        writable, found = list(filter(self.can_write, self.variables)), {}
        for site in (x for x in self._activations if (x.owner or x) not in taken):
            own = (x for x in writable if self._encoding(x, site).explained >= _CARRIES)
            if variable := next(own, None):
                found[site] = variable
        return found

    @cached_property
    def _activations(self) -> dict[Site, torch.Tensor]:
        runner = Runner(self.model, self.short.batch, self.short.answers != UNDEFINED)
        others = () if self.model.is_large else self.model.sites_of("head", "mlp")
        return runner.everywhere([*(x for y in self.variables for x in y.location.parts), *others])

    def _encoding(
        self, variable: Variable, site: Site, steps: Steps = (), everywhere: bool = False
    ) -> Encoding:
        key = variable, site, steps or variable.steps, everywhere
        if key not in self._encodings:
            cells = _cells(self.short, variable, everywhere)
            outputs = self._activations[site].cpu().numpy()[cells].astype(float)
            by_token = "token" in variable.location.context
            self._encodings[key] = Encoding(self.short, key[2], cells, outputs, by_token)
        return self._encodings[key]


def _read(sample: Sample, variable: Variable) -> Steps:
    """The steps that matter outside the variable: a depth, and not the two counts behind it."""
    readers = structure.readers(sample.program, variable.steps)
    named = sample.readout.steps.union(*(x.expr.steps for x in readers))
    return tuple(x for x in variable.steps if x in named) or variable.steps


def _cells(sample: Sample, variable: Variable, everywhere: bool) -> Cells:
    """No step is written at `<bos>` unless it is needed there: heads rest on it."""
    needs = sample.needs(variable.steps)
    if everywhere:
        needs = needs | (sample.batch.mask(sample.live) & (sample.batch.position > 0))
    return np.flatnonzero(needs)


def _in_order(sample: Sample, variables: Sequence[Variable]) -> list[Variable]:
    """By depth, and each after the variables that it reads."""
    left, found = sorted(variables, key=lambda x: x.location.depth), []
    while left:
        steps = {x for y in left for x in y.steps}
        ready = (x for x in left if structure.before(sample.program, x.steps).isdisjoint(steps))
        found.append(next(ready, left[0]))
        left.remove(found[-1])
    return found
