"""Making a step ideal: its sites get what they would hold if the step were computed rightly.

| kind | what is done |
|---|---|
| nearer | its heads see far keys at distances that training showed them |
| attention | its heads attend as the step prescribes, and keep their values |
| written | its sites get a linear encoding of the step's true value |
| copied | they get the activation of a similar training position, with the same value and token |

All that a repair knows of the model comes from the selection split, at the training lengths. Only
the way to shorten distances is chosen on that split's longer inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import Trace, structure
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Cells
from circuitmatch.diagnosis import copying
from circuitmatch.experiment.criteria import CARRIES, REPAIR_TIE, SPARED
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Location, Steps, Subspace, Variable
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import REPAIRING, TRAINED, can_survey
from circuitmatch.experiment.split import Selection
from circuitmatch.experiment.views import Matrix
from circuitmatch.heads.prescribed import Prescription, prescriptions
from circuitmatch.models.adjusting import Nearer, adjusted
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
    nearer: Nearer | None = None


Repairs = tuple[Repair, ...]


class Repairer:
    """`variables` are those of the hypothesis that hold up. Repairs are fitted on `short`."""

    def __init__(self, selection: Selection, variables: Sequence[Variable]) -> None:
        self.selection, self.model = selection, selection.model
        self.short = REPAIRING.of(self.model, selection.sample)
        self.variables = _in_order(self.short, variables)
        self._prescriptions: dict[Variable, dict[Site, Prescription]] = {}
        self._is_linear: dict[Variable, bool] = {}
        self._designs: dict[tuple[Variable, Steps, bool], Design] = {}
        self._encoders: dict[tuple[Design, Site], Encoder] = {}

    def options(self, variable: Variable, nearer: Nearer | None = None) -> list[Repair]:
        """Return its repairs from the mildest. A table is never stored, and cannot be written."""
        found, heads = [], self.prescribed(variable)
        if heads and nearer:
            found.append(Repair(variable, "nearer", site_set(heads), nearer=nearer))
        if heads and all(map(self.model.values_of, heads)):
            found.append(Repair(variable, "attention", site_set(heads)))
        if self.can_write(variable):
            own = variable.location.parts
            if variable.location.directions:
                # Late directions also hold what follows from the step, which the model should add.
                layers = sorted({x.layer for x in own})[:-1]
                for last in dict.fromkeys(layers[:1] + layers[len(layers) // 2 :][:1]):
                    found.append(
                        Repair(variable, "copied", tuple(x for x in own if x.layer <= last))
                    )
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
        """Return the edits that make these repairs, which are in the program's order.

        `trace` has other values than the program's own. With `scramble` it is the control: each
        position gets what another should have.
        """
        edits = dict[Site, Edit]()
        for k, repair in enumerate(repairs):
            edits = self.added(scorer, repairs[:k], edits, repair, trace, scramble)
        return edits

    def added(
        self,
        scorer: Scorer,
        earlier: Sequence[Repair],
        edits: Patch,
        repair: Repair,
        trace: Trace | None = None,
        scramble: np.random.Generator | None = None,
    ) -> dict[Site, Edit]:
        """Return the edits of the `earlier` repairs, with those of one more."""
        sample, found = scorer.sample, dict(edits)
        if repair.kind == "nearer":
            return self._at_shorter_distances(scorer, found, repair, scramble)
        if repair.kind == "attention":
            for head in repair.sites:
                pairs, weights = self.prescribed(repair.variable)[head].ideal(sample)
                outputs = pairs.mixed(weights, scorer.passes.values(head, found))
                outputs = scramble.permutation(outputs) if scramble else outputs
                found[head] = scorer.edit(pairs.cells, outputs).after(found.get(head))
            return found
        cells = _cells(sample, repair.variable, repair.everywhere)
        given = scramble.permutation(cells) if scramble else cells
        if repair.kind == "copied":
            new = self._copied(scorer, earlier, edits, repair, trace or sample.trace, given)
        else:
            new = self._written(repair, repair.variable.steps, trace or sample.trace, cells, given)
        new |= _within_subspace(scorer, repair.variable.location, cells, new, edits)
        learned = repair.variable.location.directions
        for site, values in new.items():
            projection = learned.projections.get(site) if learned else None
            edit = replace(scorer.edit(cells, values), projection=projection)
            found[site] = edit.after(found.get(site))
        return found

    def _at_shorter_distances(
        self,
        scorer: Scorer,
        edits: dict[Site, Edit],
        repair: Repair,
        scramble: np.random.Generator | None,
    ) -> dict[Site, Edit]:
        """Add to the edits what the heads give if their own layer sees shorter distances.

        The model's own weights do the work, so this tells it nothing of the step's value.
        """
        assert self.model.transformer and repair.nearer
        for layer, own in groupby(repair.sites, lambda x: x.layer):
            heads = tuple(own)
            model = self.model.running(adjusted(self.model.transformer, repair.nearer, layer))
            outputs = Scorer(model, scorer.sample).passes.everywhere(heads, edits)
            for head in heads:
                cells = self.prescribed(repair.variable)[head].cells(scorer.sample)
                given = scramble.permutation(cells) if scramble else cells
                edit = scorer.edit(cells, outputs[head][scorer.tensor(given)])
                edits[head] = edit.after(edits.get(head))
        return edits

    def _written(
        self, repair: Repair, steps: Steps, trace: Trace, cells: Cells, given: Cells
    ) -> Values:
        """Return each site's linear encoding, at `cells`, of the steps' values at `given`."""
        found = {}
        for site in repair.sites:
            encoder = self._encoder(repair.variable, site, steps, repair.everywhere)
            values = encoder.design.values_in(trace, steps, given)
            found[site] = encoder.encode(values, trace.batch, cells).float().to(self.model.device)
        return found

    def _copied(
        self,
        scorer: Scorer,
        earlier: Sequence[Repair],
        edits: Patch,
        repair: Repair,
        trace: Trace,
        given: Cells,
    ) -> Values:
        """Return the donors' activations. A value that no training position has is written."""
        sample, variable, short = scorer.sample, repair.variable, Scorer(self.model, self.short)
        cells, known = (_cells(x, variable, False) for x in (sample, self.short))
        steps = read_outside(sample, variable)
        design = self._design(variable, steps, False)
        before = [y for x in earlier for y in read_outside(sample, x.variable)]
        before = [x for x in reversed(before) if not sample.program.step(x).indices]
        seen = design.values_in(self.short.trace, steps, known)
        values = design.values_in(trace, steps, given)
        if not self.extrapolates(variable):
            values = values.clip(seen.min(0), seen.max(0))
        parts = repair.sites
        short.read(parts)
        now = scorer.passes.everywhere(parts, edits)
        ours = {x: y[scorer.tensor(cells)] for x, y in now.items()}
        theirs = {x: short.activations(x, known) for x in parts}
        rows = copying.donors(
            copying.Positions(
                sample.batch.symbols[cells],
                values,
                _columns(trace, before, given),
                held(variable.location, ours),
            ),
            copying.Positions(
                self.short.batch.symbols[known],
                seen,
                _columns(self.short.trace, before, known),
                held(variable.location, theirs),
            ),
        )
        new = self._written(repair, steps, trace, cells, given)
        at = short.tensor(np.flatnonzero(rows >= 0))
        for site, written in new.items():
            written.index_copy_(0, at, short.activations(site, known[rows[rows >= 0]]))
        return new

    def extrapolates(self, variable: Variable) -> bool:
        """Return whether its linear encoding is right enough to give values that were never seen.

        If it is not, such a value is copied as the nearest that was. Learned directions also hold
        later steps, which are no linear function of it.
        """
        if variable.location.directions:
            return False
        if variable not in self._is_linear:
            scorer = Scorer(self.model, TRAINED.of(self.model, self.short))
            (written,) = scorer.outcomes([self.patch(scorer, [self.writing(variable)])])
            kept = scorer.sample.throughout(written.answers == scorer.answers)
            self._is_linear[variable] = bool(kept.mean() >= SPARED)
        return self._is_linear[variable]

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

    def _design(self, variable: Variable, steps: Steps, everywhere: bool) -> Design:
        key = variable, steps, everywhere
        if key not in self._designs:
            cells = _cells(self.short, variable, everywhere)
            self._designs[key] = Design(self.short, steps, self.selection.settings.seed, cells)
        return self._designs[key]

    def _encoder(
        self, variable: Variable, site: Site, steps: Steps, everywhere: bool = False
    ) -> Encoder:
        design = self._design(variable, steps, everywhere)
        if (design, site) not in self._encoders:
            scorer = Scorer(self.model, self.short)
            scorer.read([site])
            location = Location((site,), variable.location.context)
            self._encoders[design, site] = Encoder(scorer, design, location)
        return self._encoders[design, site]


def held(location: Location, activations: Values) -> Float[Tensor, "n d"]:
    """Return the sites' activations side by side, or their learned directions if they have any."""
    if location.directions:
        return torch.cat([x @ location.bases[site].read for site, x in activations.items()], 1)
    return torch.cat([*activations.values()], 1)


def _columns(trace: Trace, names: Sequence[str], cells: Cells) -> Matrix:
    return np.array([trace.at(x, cells) for x in names], float).reshape(len(names), len(cells)).T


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


def read_outside(sample: Sample, variable: Variable) -> Steps:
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
