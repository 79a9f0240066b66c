"""Reading a model's answers where there is no program to say how."""

from collections.abc import Sequence
from dataclasses import replace

from circuitmatch.crasp import Program, parse_program
from circuitmatch.crasp import syntax as s
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.experiment.binding import Binding, bind
from circuitmatch.experiment.settings import Settings
from circuitmatch.models import Model
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import task_name
from circuitmatch.tasks.regular import line_task

Names = Vocab | str | Sequence[str | int] | None
"""Tokens or classes in order: as a vocab line has them, or a list."""


def as_vocab(names: Names) -> Vocab | None:
    if isinstance(names, Vocab | None):
        return names
    return Vocab.parse(names) if isinstance(names, str) else Vocab.of(map(str, names))


def framed(
    model: Model,
    names: tuple[Names, Names],
    score: str | None,
    where: str | None,
    start: Program | None,
    task: str | Task | None,
    inputs: Sequences | None,
    settings: Settings,
) -> Binding:
    """Bind the model to a *frame*: a program that says only how and where the output is read.

    `names` are the tokens and the classes, and `start` is a program to take the rest from.
    """
    tokens, classes = map(as_vocab, names)
    tokens, named = tokens or (start.vocab if start else None), task_name(start) if start else None
    frame = Program((s.Step("NOTHING", (), s.Truth(True), True),), vocab=tokens, task=named)
    if not (
        tokens or model.vocab or task or frame.task or isinstance(inputs, Batch) or model.token_id
    ):
        raise InputError(
            f'{model.name} does not say what its tokens are; give --vocab "a b <bos> ..."'
        )
    classes = classes or (start and start.classes) or model.classes
    has_own_logits = model.n_logits < model.n_tokens or line_task(model.task or "") is not None
    is_classifier = model.n_logits <= 2 and has_own_logits and not classes
    is_known = start or task or model.task or model.vocab
    if model.n_logits > model.n_tokens or (2 < model.n_logits < model.n_tokens and not is_known):
        classes = classes or Vocab.of(map(str, range(model.n_logits)))
    bound = bind(model, replace(frame, classes=classes), task, inputs, settings)
    assert bound.program.vocab
    own = start.scoring if start else None
    if score or own:
        mode = score or (own and own.mode)
    elif is_classifier:
        mode = "label"
    else:
        mode = bound.task.score if bound.task and not classes else "token"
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
    frame = replace(bound.program, outputs=outputs, scoring=scoring)
    return replace(bound, program=frame, is_frame=True)
