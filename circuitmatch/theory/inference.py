"""The paper's inference procedure, with training in place of its search over all transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from circuitmatch.arguments import checked
from circuitmatch.models import load_model
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.tasks import Task
from circuitmatch.theory.regularizer import Regularizer, regularizer
from circuitmatch.training import Recipe, train
from circuitmatch.training.recipe import FITS


@dataclass(frozen=True)
class Candidate:
    """One model that `infer` fitted."""

    checkpoint: Checkpoint
    regularizer: Regularizer
    seen: float
    """The share of sequences right at lengths up to n/2."""
    unseen: float
    """The same from there to n."""
    chosen: bool = False


@checked
def infer(task: Task, n: int, recipes: Sequence[Recipe], device: str = "auto") -> list[Candidate]:
    """Fit several models to lengths up to n/2 in a context of n, and choose the fit with least R.

    The theorem says that for a task with a program, the choice is right up to n once n is large
    enough.

    Parameters
    ----------
    task
        The task to learn.
    n
        The longest length that is tested.
    recipes
        One for each candidate.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns
    -------
    list of Candidate
        At most one is `chosen`, and none if none fits.

    Examples
    --------
    >>> from circuitmatch.training import Recipe
    >>> recipe = Recipe(steps=1, eval_size=20)
    >>> [x.chosen for x in infer(cm.tasks.get("d2"), 16, [recipe])]
    [False]
    """
    found = []
    for recipe in recipes:
        checkpoint = train(task, replace(recipe, max_length=n // 2, bins=2), device)
        penalty = regularizer(load_model(checkpoint, device))
        found.append(Candidate(checkpoint, penalty, *checkpoint.training["accuracy"].values()))
    fitting = [x for x in found if x.seen >= FITS]
    best = min(fitting, key=lambda x: x.regularizer.total, default=None)
    return [replace(x, chosen=x is best) for x in found]
