"""Probing from a notebook: a model, what to look for and a batch in; arrays or a table out."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from circuitmatch.arguments import MAX_SEED, check_range, checked
from circuitmatch.crasp import Program, load_program, parse_program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.ends import Ends
from circuitmatch.data.inputs import Sequences, read_inputs
from circuitmatch.errors import InputError, Notice, ProgramError
from circuitmatch.experiment.sizes import TRIED_SEQUENCES
from circuitmatch.experiment.treatment import by_programs
from circuitmatch.experiment.views import Labels, View, views
from circuitmatch.models import Model
from circuitmatch.probes.layers import probe_all
from circuitmatch.probes.sample import Activations
from circuitmatch.records.diagnostics import ProbeRecord
from circuitmatch.sites import Site

Wanted = Program | str | Path | Sequence[str] | None
"""A program, its file or its text; or one or more expressions."""

_EVERYWHERE = (s.Output(s.Symbol("true"), s.Truth(True)),)


@checked
def probe_data(
    model: Model,
    program: Wanted,
    batch: Sequences,
    step: str | None = None,
    site: str | Site | None = None,
    encoding: str | None = None,
) -> tuple[Float[np.ndarray, "n d"], Labels]:
    """Return activations at a site, and a step's or an expression's values at those positions.

    Parameters
    ----------
    model, batch
        A loaded model, and inputs in any form that `read_inputs` takes.
    program
        A program, or just an expression such as `"#[j <= i] Q_a"`.
    step
        One of the program's steps, by default the last; or an expression, which may name them.
    site
        Such as `"L0.post"` or `"L0H1"`.
    encoding
        By default the first that `probe_layers` lists for the step.

    Returns
    -------
    X, y
        One row for each position where the program's output needs the step, or for every position
        if no output does. Rows of one sequence are alike, so split them by `probe_groups`.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> X, y = probe_data(model, "#[j <= i] Q_1", ["<bos> 1 0 1 <sep>"], site="L0.post")
    >>> y
    array([0., 1., 1., 2., 2.])
    """
    if site is None and step is None:
        raise InputError('name the site to read, as in site="L0.post"')
    step, place = (None, model.site(str(step))) if site is None else (step, model.site(site))
    sample, step = _sample(model, program, batch, step)
    sample = _as_the_model_reads(model, sample)
    view, encoding = _view(sample, step, encoding)
    points = view.anchored(sample.points(step))
    read = Activations(model, sample.batch, (place,), points.cells)
    return read(place, points.cells).cpu().numpy(), view.target(sample.trace, points, encoding)


@checked
def probe_groups(
    model: Model, program: Wanted, batch: Sequences, step: str | None = None
) -> np.ndarray:
    """Give the sequence that each row of `probe_data` comes from.

    Rows of one sequence are alike, so cross-validation should keep them together.

    Parameters
    ----------
    model, program, batch, step
        As for `probe_data`.

    Returns
    -------
    numpy.ndarray
        One number a row, for scikit-learn's `groups`.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> batch = cm.tasks.get("bin_majority").sample(64)
    >>> len(set(probe_groups(model, "#[j <= i] Q_1", batch)))
    64
    """
    sample, step = _sample(model, program, batch, step)
    sample = _as_the_model_reads(model, sample)
    return sample.batch.sequence[np.unique(sample.points(step).cells)]


@checked
def probe_layers(
    model: Model, program: Wanted, batch: Sequences, longer: Sequences | None = None, seed: int = 0
) -> pd.DataFrame:
    """Probe every step at every site, fitting on half of the sequences and scoring on the rest.

    Parameters
    ----------
    model
        A loaded model.
    program
        A program, or C-RASP expressions.
    batch
        The sequences.
    longer
        Longer sequences, on which each probe is scored again without refitting.
    seed
        Of the split, and of the control with shuffled weights.

    Returns
    -------
    pandas.DataFrame
        A row for each `step`, `site` and `encoding`, with its `score`, its `control`, and as
        `transfer` its score on `longer`.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> batch = cm.tasks.get("bin_majority").sample(64)
    >>> "L0H0" in set(probe_layers(model, ["#[j <= i] Q_1"], batch).site)
    True
    """
    check_range("seed", seed, 0, MAX_SEED)
    rng, sample = np.random.default_rng(seed), _sample(model, program, batch)[0]
    sample = sample.of(sample.batch.distinct())
    if len(sample.batch) < 2:
        raise InputError("probing needs at least two different sequences")
    halves = np.array_split(rng.permutation(len(sample.batch)), 2)
    sample = _as_the_model_reads(model, sample, halves[0])
    fit, test = (sample.of(sample.batch.take(half)) for half in halves)
    further = None if longer is None else sample.of(read_inputs(longer, sample.batch.vocab))
    records = probe_all(model, model.shuffled(seed), fit, test, further, seed)
    return pd.DataFrame([dict(record) for record in records], columns=[*ProbeRecord.model_fields])


def _sample(
    model: Model, wanted: Wanted, batch: Sequences, step: str | None = None
) -> tuple[Sample, str]:
    """Return the sample and the step's name. An expression is a step named by its own text."""
    program, expressions = None, list[str]()
    if isinstance(wanted, Path) or (isinstance(wanted, str) and wanted.endswith((".crasp", ".cr"))):
        program = load_program(wanted)
    elif isinstance(wanted, str) and re.search(":=|≔", wanted):
        program = parse_program(wanted)
    elif isinstance(wanted, Program):
        program = wanted
    else:
        expressions = [wanted] if isinstance(wanted, str) else [*(wanted or ())]
    is_name = step and step.isidentifier() and not step.startswith("Q_") and program
    if step and not (is_name or step in (*expressions, *(program.ancestors if program else ()))):
        expressions.append(step)
    steps = [_as_step(x, program) for x in dict.fromkeys(expressions)]
    if not (program or steps):
        raise InputError('give a program, or an expression such as "#[j <= i] Q_a"')
    whole = replace(program, steps=(*program.steps, *steps)) if program else Program(tuple(steps))
    name = whole.step(step or whole.steps[-1].name).name
    vocab = model.vocab_for(whole.vocab, batch.vocab if isinstance(batch, Batch) else None)
    # With no output to go by, a step is wanted at every position.
    readout = Readout("label", _EVERYWHERE, None, vocab, 2)
    try:
        readout = model.bound(program, Batch.from_symbols(vocab, []))[1] if program else readout
    except ProgramError:
        if program and program.outputs:
            raise
    return Sample(whole.with_vocab(vocab), readout, read_inputs(batch, vocab)), name


def _as_the_model_reads(model: Model, sample: Sample, rows: np.ndarray | None = None) -> Sample:
    """Let the program read a token such as `<s>` as `<bos>`, if the model's answers on these rows
    bear that out. The model itself is always run on the inputs as they stand."""
    if sample.readout.outputs is _EVERYWHERE:
        return sample
    rows = np.arange(len(sample.batch)) if rows is None else rows
    tried = sample.of(sample.batch.take(rows[:TRIED_SEQUENCES]))
    treatment = by_programs(model, [tried], [Ends()])
    for note in treatment.notes:
        warnings.warn(note, Notice, stacklevel=3)
    return sample.with_roles_of(treatment.vocab)


def _as_step(expression: str, program: Program | None) -> s.Step:
    before = str(Program(program.steps)) if program else ""
    try:
        found = parse_program(f"{before}PROBED_ := {expression}").steps[-1]
    except ProgramError as error:
        raise InputError(f"the expression {expression}: {error.cause}") from None
    return replace(found, name=expression)


def _view(sample: Sample, step: str, encoding: str | None) -> tuple[View, str]:
    found = views(sample.trace, sample.program.step(step), sample.points(step))
    options = {name: view for view in found for name in view.encodings}
    encoding = encoding or next(iter(options))
    if encoding not in options:
        raise InputError(f"{step} has no encoding {encoding}; it has {', '.join(options)}")
    return options[encoding], encoding
