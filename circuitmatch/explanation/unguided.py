"""Reading a model's answers, and describing its heads, where there is no program."""

from dataclasses import replace

import pandas as pd

from circuitmatch.alignment import Settings
from circuitmatch.alignment.binding import Binding, bind
from circuitmatch.alignment.inputs import prepare
from circuitmatch.crasp import Program, parse_program
from circuitmatch.crasp import syntax as s
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.explanation.heads import Describer, needed
from circuitmatch.explanation.split import Split
from circuitmatch.models import Model
from circuitmatch.models.loading import Source, load_model
from circuitmatch.report.accounts import HeadRecord
from circuitmatch.tasks import Task


def describe_heads(
    model: Source,
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    vocab: Vocab | str | None = None,
    score: str | None = None,
    where: str | None = None,
    settings: Settings | None = None,
) -> pd.DataFrame:
    """Say what each needed head does, with no program to compare it with.

    Each head is replaced by a fitted operation, and the model must keep its own answers.

    Parameters
    ----------
    model, task, inputs, settings
        As for `analyze`.
    vocab, score, where
        As for `discover`.

    Returns
    -------
    pandas.DataFrame
        One row a needed head, with the columns of `Alignment.heads`.

    Examples
    --------
    >>> cm.describe_heads("examples/d2.pt").operation[0]
    '#[j <= i] Q[a]'
    """
    loaded = load_model(model)
    if loaded.is_large:
        raise InputError("a large model has too many heads to try each; analyze it with a program")
    settings = (settings or Settings()).sized(False)
    bound = framed(loaded, (vocab, None), score, where, None, task, inputs, settings)
    drawn = prepare(bound, "", settings)
    selection, test = (
        Split(bound.model, x, settings.rng(f"{name} edits"), agrees=False, effort=1)
        for name, x in (("selection", drawn.select), ("test", drawn.report))
    )
    describers = {x: Describer(selection, test, x) for x in bound.model.sites_of("head")}
    selection.watch(chosen := needed(describers, selection))
    test.watch(chosen)
    records = [dict(describers[x].describe()[0]) for x in chosen]
    return pd.DataFrame(records, columns=[*HeadRecord.model_fields])


def framed(
    model: Model,
    names: tuple[Vocab | str | None, Vocab | str | None],
    score: str | None,
    where: str | None,
    start: Program | None,
    task: str | Task | None,
    inputs: Sequences | None,
    settings: Settings,
) -> Binding:
    """With a program that says only how the output is read. `names`: the tokens and classes."""
    tokens, classes = (Vocab.parse(x) if isinstance(x, str) else x for x in names)
    tokens, named = tokens or (start.vocab if start else None), start.task if start else None
    frame = Program((s.Step("NOTHING", (), s.Truth(True), True),), vocab=tokens, task=named)
    if not (
        tokens or model.vocab or task or frame.task or isinstance(inputs, Batch) or model.token_id
    ):
        raise InputError(
            f'{model.name} does not say what its tokens are; give --vocab "a b <bos> ..."'
        )
    classes = classes or (start and start.classes) or model.classes
    is_classifier = model.n_logits <= 2 and model.n_logits < model.n_tokens and not classes
    is_known = start or task or model.task or model.vocab
    if model.n_logits > model.n_tokens or (2 < model.n_logits < model.n_tokens and not is_known):
        classes = classes or Vocab.of(map(str, range(model.n_logits)))
    bound = bind(model, replace(frame, classes=classes), task, inputs, settings)
    assert bound.program.vocab
    own = start.scoring if start else None
    mode = (
        score
        or (own and own.mode)
        or (
            "label"
            if is_classifier
            else bound.task.score
            if bound.task and not classes
            else "token"
        )
    )
    try:
        scoring = parse_program(
            f"X := true\nscore {mode}{f' where {where}' if where else ''}"
        ).scoring
    except ProgramError as error:
        raise InputError(f"--score or --where: {error.cause}") from None
    assert scoring
    if own and own.where and not where:
        if own.where.steps:
            raise InputError("the score line of the program to mend names a step; give --where")
        scoring = replace(scoring, where=own.where)
    outputs = (
        ()
        if mode == "label"
        else (s.Output(s.Symbol((classes or bound.program.vocab).tokens[0]), s.Truth(True)),)
    )
    return replace(bound, program=replace(bound.program, outputs=outputs, scoring=scoring))
