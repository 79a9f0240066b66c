"""Writing: setting one step to a new value in the model, through a fitted encoder."""

import numpy as np
import torch

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.variables import unrelated
from circuitmatch.causal import Variable
from circuitmatch.causal.metric import Outcome, is_testable
from circuitmatch.models import Edit
from circuitmatch.probes.views import per_position
from circuitmatch.report.records import EncoderRecord, Report, WritingRecord
from circuitmatch.sites import names


def add(report: Report, selection: Experiment, test: Experiment, variable: Variable) -> None:
    """How much of its sites the variable explains, and the IIA of writing each of its steps."""
    steps, location, program = variable.steps, variable.location, test.program
    # A table is spread over positions, and an encoder sees one at a time.
    if location.sites[0].kind == "kv" or any(len(program.step(x).indices) > 1 for x in steps):
        return
    fitted, design = selection.encoder(variable), test.design(steps)
    encoding = max(design.encodings, key=lambda x: fitted.explained(fitted.design.known(), x))
    encoder, known = test.encoder(variable), design.known(design.answers)
    tells = design.says_more_than(design.answers)
    report.encoders.append(
        EncoderRecord(
            steps=list(steps),
            sites=names(location.sites),
            encoding=encoding,
            fit=encoder.explained(design.known(), encoding),
            beyond_answer=encoder.explained(known, encoding) if tells else 0,
            readable={
                x: 1 - encoder.unread(known, design.values(x)) if tells else 0 for x in steps
            },
            control=test.encoder(variable, control=True).explained(design.known(), encoding),
            rows=len(design.cells),
        )
    )
    for name in steps:
        if is_testable(data := test.counterfactuals((name,), location.context)):
            outcomes = (
                _written(selection, test, variable, name, encoding, x) for x in (False, True)
            )
            fields = test.fields(data, (name,), location.sites, *outcomes)
            report.writing.append(WritingRecord(**fields, context=[*location.context], mode="add"))


def _written(
    selection: Experiment,
    test: Experiment,
    variable: Variable,
    name: str,
    encoding: str,
    control: bool,
) -> Outcome:
    """Adds E(new) - E(old), and so keeps whatever else the sites hold."""
    data, runner = (
        test.counterfactuals((name,), variable.location.context),
        test.control if control else test.runner,
    )
    encoder, base = selection.encoder(variable, control), data.base
    cells, design = np.flatnonzero(data.interchanges[0].cells >= 0), encoder.design
    old, new = (
        np.hstack([design.values_in(run, x, cells) for x in variable.steps])
        for run in (base.trace, data.trace)
    )
    change = new - old if encoding == "raw" else per_position(new - old, base.batch, cells)
    values = encoder.write(
        change, base.batch.symbols[cells], unrelated(test.program, variable.steps), encoding
    )
    rows, parts = np.full(len(base.answers), -1), variable.location.parts
    rows[cells] = np.arange(len(cells))
    pieces = values.to(runner.model.device, torch.float32).split(
        [*map(runner.model.width, parts)], 1
    )
    edits = {x: Edit(y, runner.tensor(rows), add=True) for x, y in zip(parts, pieces, strict=True)}
    return runner.outcomes([(data, edits)])[0]
