"""Writing: setting one step to a new value in the model, through a fitted encoder."""

from dataclasses import replace

from circuitmatch.alignment.variables import are_copies, unrelated
from circuitmatch.experiment.counterfactuals import Counterfactuals
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Steps, Variable
from circuitmatch.experiment.iia import is_testable, score_record
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.interventions import patched
from circuitmatch.experiment.scorer import Outcome, Scorer
from circuitmatch.experiment.split import Selection
from circuitmatch.experiment.views import per_position
from circuitmatch.records.diagnostics import EncoderRecord
from circuitmatch.records.report import Report
from circuitmatch.records.scores import WritingRecord
from circuitmatch.sites import names


def add(report: Report, selection: Selection, test: Experiment, variable: Variable) -> None:
    """Add how much of its sites the variable explains, and the IIA of writing each of its steps."""
    steps, location = variable.steps, variable.in_whole_sites().location
    # A table is spread over positions, and an encoder sees one at a time.
    if location.sites[0].kind == "kv" or any(len(test.program.step(x).indices) > 1 for x in steps):
        return
    fitted, control, encoding = _fit(selection, variable)
    report.encoders.append(_encoder_record(test, variable, encoding))
    for own in _apart(test, steps):
        if is_testable(data := test.counterfactuals(own, location.context)):
            real = _written(test.scorer(), fitted, encoding, variable, data)
            shuffled = _written(test.scorer(control=True), control, encoding, variable, data)
            score = score_record(data, own, location, real, shuffled)
            for name in own:
                alone = score.model_copy(update={"steps": [name]})
                report.writing.append(WritingRecord(**dict(alone), mode="add"))


def _apart(test: Experiment, steps: Steps) -> list[Steps]:
    """Return each step by itself, unless they are copies, which are measured once."""
    return [steps] if are_copies(test.sample, steps) else [(name,) for name in steps]


def _fit(selection: Selection, variable: Variable) -> tuple[Encoder, Encoder, str]:
    """Return the encoders of the model and of its control, and the encoding that fits best."""
    seen, location = selection.design(variable.steps), variable.in_whole_sites().location
    fitted, control = (
        Encoder(Scorer(model, selection.sample), seen, location)
        for model in (selection.model, selection.control)
    )
    encoding = seen.encodings[0]
    if len(seen.encodings) > 1:
        encoding = max(seen.encodings, key=lambda x: fitted.explained(seen.known(), x))
    return fitted, control, encoding


def _encoder_record(test: Experiment, variable: Variable, encoding: str) -> EncoderRecord:
    encoder, design = test.encoder(variable), test.split.design(variable.steps)
    beyond_answer, readable = 0.0, dict.fromkeys(variable.steps, 0.0)
    if design.says_more_than_answer:
        known = design.known(design.answers)
        beyond_answer = encoder.explained(known, encoding)
        for own in _apart(test, variable.steps):
            missed = encoder.unread(known, design.values(own[0])).share.value
            readable |= dict.fromkeys(own, 1 - missed)
    return EncoderRecord(
        steps=list(variable.steps),
        sites=names(variable.location.sites),
        encoding=encoding,
        fit=encoder.explained(design.known(), encoding),
        beyond_answer=beyond_answer,
        readable=readable,
        control=test.encoder(variable, control=True).explained(design.known(), encoding),
        rows=len(design.cells),
    )


def _written(
    base: Scorer, encoder: Encoder, encoding: str, variable: Variable, data: Counterfactuals
) -> Outcome:
    """Add the encoding of the new values less that of the old, so that all else stays."""
    sample, design, parts = base.sample, encoder.design, variable.location.parts
    cells = data.interchanges[0].targets
    old, new = (design.values_in(x, variable.steps, cells) for x in (sample.trace, data.trace))
    change = new - old if encoding == "raw" else per_position(new - old, sample.batch, cells)
    others = unrelated(sample.program, variable.steps)
    values = encoder.write(change, sample.batch.symbols[cells], others, encoding)
    pieces = values.split([base.model.width(x) for x in parts], 1)
    edits = {x: replace(base.edit(cells, y), add=True) for x, y in zip(parts, pieces, strict=True)}
    return patched(base, [data], [edits])[0]
