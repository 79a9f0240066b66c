"""Making a step ideal: its sites get what they would hold if the step were computed rightly.

| kind | what is done |
|---|---|
| attention | its heads attend as the step prescribes, and keep their values |
| written | its sites get a linear encoding of the step's true value |
| copied | they get the activation of a training position with the same value and token |

All that a repair knows of the model comes from the selection split, at the training lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import Trace, structure
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.diagnosis import copying
from circuitmatch.experiment.criteria import CARRIES, REPAIR_TIE
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Location, Steps, Subspace, Variable
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import REPAIRING, can_survey
from circuitmatch.experiment.split import Selection
from circuitmatch.heads.prescribed import Prescription, prescriptions
from circuitmatch.models.edits import Edit, Patch
from circuitmatch.records.diagnosis import RepairKind
from circuitmatch.sites import Site, Sites, site_set

Values = dict[Site, Float[Tensor, "n d"]]


@dataclass(frozen=True)
class Repair:
    variable: Variable
    kind: RepairKind
    sites: Sites
    everywhere: bool = False
    """Also at the positions that do not need the step, where a wild value can still do harm."""


Repairs = tuple[Repair, ...]


class Repairer:
    """`variables` are those of the hypothesis that hold up. Repairs are fitted on `short`."""

    def __init__(self, selection: Selection, variables: Sequence[Variable]) -> None:
        self.selection, self.model = selection, selection.model
        self.short = REPAIRING.of(self.model, selection.sample)
        self.variables = _in_order(self.short, variables)
        self._prescriptions: dict[Variable, dict[Site, Prescription]] = {}
        self._designs: dict[tuple[Variable, Steps, bool], Design] = {}
        self._encoders: dict[tuple[Design, Site], Encoder] = {}

    def options(self, variable: Variable) -> list[Repair]:
        """Return its repairs from the mildest. A table is never stored, and cannot be written."""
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
            others = [x for x in self.variables if x != variable]
            self._prescriptions[variable] = prescriptions(self.selection, variable, others)
        return self._prescriptions[variable]

    def step(self, repair: Repair) -> str:
        """Return the last of the variable's steps that explain the repaired sites best."""
        variable = repair.variable
        if len(variable.steps) == 1 or not self.can_write(variable):
            return variable.steps[-1]
        fits = {
            name: np.mean([self._encoder(variable, x, (name,)).fit for x in repair.sites])
            for name in variable.steps
        }
        return next(x for x in reversed(fits) if fits[x] >= max(fits.values()) - REPAIR_TIE)

    def patch(
        self,
        scorer: Scorer,
        repairs: Sequence[Repair],
        trace: Trace | None = None,
        scramble: np.random.Generator | None = None,
    ) -> dict[Site, Edit]:
        """Return the edits that make these repairs on the scorer's inputs.

        `trace` has other values than the program's own. With `scramble` it is the control: each
        position gets what another should have.
        """
        sample, edits = scorer.sample, dict[Site, Edit]()
        for repair in sorted(repairs, key=lambda x: x.sites[-1].depth):
            if repair.kind == "attention":
                for head in repair.sites:
                    pairs, weights = self.prescribed(repair.variable)[head].ideal(sample)
                    outputs = pairs.mixed(weights, scorer.passes.values(head, edits))
                    outputs = scramble.permutation(outputs) if scramble else outputs
                    edits[head] = scorer.edit(pairs.cells, outputs).after(edits.get(head))
                continue
            cells = _cells(sample, repair.variable, repair.everywhere)
            given = scramble.permutation(cells) if scramble else cells
            new = self._values(repair, sample, cells, trace or sample.trace, given)
            new |= _within_subspace(scorer, repair.variable.location, cells, new, edits)
            learned = repair.variable.location.directions
            for site, values in new.items():
                projection = learned.projections.get(site) if learned else None
                edit = replace(scorer.edit(cells, values), projection=projection)
                edits[site] = edit.after(edits.get(site))
        return edits

    def _values(
        self, repair: Repair, sample: Sample, cells: Cells, trace: Trace, given: Cells
    ) -> Values:
        """Return what each site should hold at `cells`, for the steps' values at `given`.

        A value that no training position has cannot be copied, and is written.
        """
        variable, batch = repair.variable, sample.batch
        steps = _read_outside(sample, variable) if repair.kind == "copied" else variable.steps
        encoders = {x: self._encoder(variable, x, steps, repair.everywhere) for x in repair.sites}
        design = encoders[repair.sites[0]].design
        values = design.values_in(trace, steps, given)
        new = {
            x: y.encode(values, batch, cells).float().to(self.model.device)
            for x, y in encoders.items()
        }
        if repair.kind == "copied":
            short, known = Scorer(self.model, self.short), _cells(self.short, variable, False)
            seen = copying.keys(
                self.short.batch, known, design.values_in(self.short.trace, steps, known)
            )
            rows = copying.nearest(copying.keys(batch, cells, values), seen)
            at = short.tensor(np.flatnonzero(rows >= 0))
            for site, written in new.items():
                written.index_copy_(0, at, short.activations(site, known[rows[rows >= 0]]))
        return new

    @cached_property
    def _carriers(self) -> dict[Site, Variable]:
        """The sites outside the hypothesis that carry a variable.

        A location is the least that passes. A head with a small share of the same count, or an MLP
        that rescales it, can still break it.
        """
        taken = {x.owner or x for y in self.variables for x in y.location.sites}
        writable, found = list(filter(self.can_write, self.variables)), {}
        for site in self.model.sites_of("head", "mlp") if can_survey(self.model) else ():
            carried = (x for x in writable if self._encoder(x, site, x.steps).fit >= CARRIES)
            if site not in taken and (variable := next(carried, None)):
                found[site] = variable
        return found

    def _encoder(
        self, variable: Variable, site: Site, steps: Steps, everywhere: bool = False
    ) -> Encoder:
        key = variable, steps, everywhere
        if key not in self._designs:
            cells = _cells(self.short, variable, everywhere)
            self._designs[key] = Design(self.short, steps, self.selection.settings.seed, cells)
        design = self._designs[key]
        if (design, site) not in self._encoders:
            scorer = Scorer(self.model, self.short)
            scorer.read([site])
            location = Location((site,), variable.location.context)
            self._encoders[design, site] = Encoder(scorer, design, location)
        return self._encoders[design, site]


def _within_subspace(
    scorer: Scorer, location: Location, cells: Cells, new: Values, earlier: Patch
) -> Values:
    """Return the new values cut to the location's subspace, if it has one and all of it is set."""
    parts = location.parts
    if not isinstance(location.subspace, Subspace) or not new.keys() >= {*parts}:
        return {}
    found = scorer.passes.everywhere(parts, earlier)
    old = torch.cat([found[x] for x in parts], 1)[scorer.tensor(cells)]
    change = torch.cat([new[x] for x in parts], 1) - old
    moved = location.subspace.project(change, scorer.tensor(scorer.sample.batch.symbols[cells]))
    pieces = (old + moved).split([scorer.model.width(x) for x in parts], 1)
    return dict(zip(parts, pieces, strict=True))


def _read_outside(sample: Sample, variable: Variable) -> Steps:
    """Return the steps that matter outside the variable: a depth, and not the counts behind it."""
    readers = structure.readers(sample.program, variable.steps)
    named = sample.readout.steps.union(*(x.expr.steps for x in readers))
    return tuple(x for x in variable.steps if x in named) or variable.steps


def _cells(sample: Sample, variable: Variable, everywhere: bool) -> Cells:
    """Return the cells to repair. Heads rest on `<bos>`, so it is left unless it is needed."""
    needs = sample.needs(variable.steps)
    if everywhere:
        needs = needs | (sample.batch.mask(sample.live) & (sample.batch.position > 0))
    return np.flatnonzero(needs)


def _in_order(sample: Sample, variables: Sequence[Variable]) -> list[Variable]:
    """Sort them by depth, and each after the variables that it reads."""
    left, found = sorted(variables, key=lambda x: x.location.depth), []
    while left:
        steps = {x for y in left for x in y.steps}
        ready = (x for x in left if structure.before(sample.program, x.steps).isdisjoint(steps))
        found.append(next(ready, left[0]))
        left.remove(found[-1])
    return found
