"""Whether the program that was found is the task's at every length, and if not, what the model
does where the two part."""

from circuitmatch.crasp import Program
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.experiment.splits import Splits
from circuitmatch.records.discovery import TaskCheck
from circuitmatch.tasks import Task
from circuitmatch.verification.api import settle
from circuitmatch.verification.sides import Matchup, against_language, against_program, answer_text

_EFFORT = 0.2
_SHOWN_TOKENS = 40


def checked_against_task(program: Program, splits: Splits) -> TaskCheck | None:
    """Return None if the inputs are not a task's, or the task has no language and no program."""
    task, vocab = splits.bound.task, splits.test.sample.batch.vocab
    if splits.source != "task" or task is None or not (task.language or task.program):
        return None
    try:
        matchup = _matchup(program.with_vocab(vocab), task)
    except (InputError, ProgramError) as error:
        return TaskCheck(outcome="unknown", length=0, scope=f"nothing: {error}")
    found = settle(matchup, splits.settings.seed, _EFFORT)
    check = TaskCheck(outcome=found.outcome, length=found.length, scope=found.scope)
    if found.counterexample is None or found.answers is None:
        return check
    tokens = [BOS] * (BOS in vocab) + found.counterexample
    check.input, check.is_allowed = " ".join(tokens), True if task.language else None
    check.program, check.task = found.answers
    if len(tokens) <= splits.test.model.cfg.n_ctx:
        batch, readout = Batch.from_tokens(vocab, [tokens]), splits.test.sample.readout
        (outputs,) = splits.test.model.outputs(readout, batch, batch.is_last)
        check.model = answer_text(readout, outputs.indices.tolist())
    return check


def sentences(check: TaskCheck) -> str:
    if check.outcome == "equal":
        return "It is proved to give the task's answers at every length, wherever it is scored."
    if check.outcome == "unknown" and not check.length:
        return "It could not be compared with the task at every length."
    if check.input is None:
        return (
            f"It gives the task's answers on every string of up to {check.length:,} tokens, and "
            "no proof was found for longer ones."
        )
    tokens = check.input.split()
    shown = check.input if len(tokens) <= _SHOWN_TOKENS else f"a string of {len(tokens):,} tokens"
    other = "the task" if check.is_allowed else "the task's program"
    text = f"It parts from {other} after {shown}, with {check.program} in place of {check.task}"
    text += "." if check.is_allowed else "; the task may never draw that input."
    if check.model is None:
        return f"{text} That is longer than the model's context, so the model was not tried on it."
    if check.model == check.program:
        return f"{text} There the model gives {check.model} too, as this program predicts."
    return f"{text} There the model gives {check.model}, so this program is not the model's there."


def _matchup(program: Program, task: Task) -> Matchup:
    assert program.vocab
    if task.language:
        return against_language(program, task.language.automaton, not task.near_misses)
    assert task.program
    return against_program(program, task.program.with_vocab(program.vocab), is_reference=True)
