"""The training loop: steps, evaluations, snapshots and the state that survives a kill."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from circuitmatch.arguments import checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.inputs import Sequences
from circuitmatch.errors import InputError
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import own_random_state, pick_device
from circuitmatch.progress import Progress, silent
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import source_of
from circuitmatch.training import resume
from circuitmatch.training.data import GivenStrings, training_data
from circuitmatch.training.guided.run import GuidedRun, with_bos
from circuitmatch.training.recipe import GUIDED, Recipe
from circuitmatch.training.run import TrainingRun

SAVE_SECONDS = 20.0
"""The most work that a kill loses."""


@checked
def train(
    task: Task | Program | str | Path,
    recipe: Recipe | None = None,
    device: str = "auto",
    progress: Progress = silent,
    *,
    state: str | Path | None = None,
    snapshot_every: int = 0,
    on_snapshot: Callable[[int, Checkpoint], None] | None = None,
    towards: Program | str | Path | None = None,
    inputs: Sequences | None = None,
    column: str | None = None,
    keep_empty: bool = False,
) -> Checkpoint:
    """Train a small GPT-2 on fresh samples, with learned, rotary, ALiBi or no positions.

    Parameters
    ----------
    task
        A task, or a program that gives the labels: for `inputs`, for its own task, or else for
        strings that show all its cases. A task's name or a program's path will do.
    recipe
        The model's size and the settings. By default `Recipe()`, or `GUIDED` with `towards`.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    progress
        Called with the name of a stage, the work done, and the work in all.
    state
        A file in which the run keeps its progress. A later call goes on from there, on the CPU to
        the very weights that an unbroken run would reach. Delete it once the result is safe.
    snapshot_every, on_snapshot
        Every so many steps, `on_snapshot(step, checkpoint)` is called.
    towards
        A program whose steps the model is also trained to compute, at the sites in
        `training["towards"]["truth"]`.
    inputs, column, keep_empty
        Sequences for a program to label, as for `read_inputs`.

    Returns
    -------
    Checkpoint
        It has `save(path)`, and its `training` has the accuracy in each range of lengths.

    Examples
    --------
    >>> checkpoint = train(cm.tasks.get("d2"), Recipe(max_length=8, steps=5, eval_size=20))
    >>> list(checkpoint.training["accuracy"])
    ['1-8', '9-16', '17-24']
    """
    if isinstance(task, str | Path):
        task = source_of(task)
    if isinstance(towards, str | Path):
        towards = load_program(towards)
    recipe = recipe or (GUIDED if towards else Recipe())
    if inputs is None and (column or keep_empty):
        raise InputError("--column and --keep-empty say how to read --inputs, and none were given")
    given = None if inputs is None else GivenStrings(inputs, column, keep_empty)
    if towards:
        task, towards = with_bos(task, towards)
        unsized = replace(recipe, layers=None, heads=None, d_model=None)
        data = training_data(task, unsized, given, towards.vocab)
        run: TrainingRun = GuidedRun(data, recipe, towards, pick_device(device))
    else:
        data = training_data(task, recipe, given, None)
        run = TrainingRun(data, data.recipe, pick_device(device))
    recipe, identity = run.recipe, run.identity
    step = resume.load(Path(state), identity, run.model, run.optimizer) if state else 0
    saved = time.monotonic()
    with own_random_state(run.model.device):
        for step in range(step + 1, recipe.steps + 1):  # noqa: B020
            run.step(step)
            progress("Training", step, recipe.steps)
            if on_snapshot and snapshot_every and step % snapshot_every == 0:
                on_snapshot(step, run.checkpoint(step))
            if step % recipe.eval_every == 0:
                right, loss = run.measure(run.stopping)
                progress(f"Step {step}: loss {loss:.4f}, {right:.2%} of sequences right", 1, 1)
                if right == 1 and not towards:
                    break
            if state and time.monotonic() - saved >= SAVE_SECONDS:
                resume.save(Path(state), identity, step, run.model, run.optimizer)
                saved = time.monotonic()
    return run.checkpoint(step)
