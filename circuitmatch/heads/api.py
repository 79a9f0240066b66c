"""Describing heads: each is chosen on the selection split, and measured on the test split."""

import pandas as pd

from circuitmatch.data.inputs import Sequences
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import InputError
from circuitmatch.experiment.framing import framed
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import Splits, split_inputs
from circuitmatch.heads.choosing import HeadChooser
from circuitmatch.heads.description import Description
from circuitmatch.heads.measuring import measure
from circuitmatch.heads.replacing import Replacer
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent, track
from circuitmatch.records.heads import HeadRecord
from circuitmatch.sites import Sites
from circuitmatch.tasks import Task


def described(
    splits: Splits, agrees: bool, credited: Sites = (), progress: Progress = silent
) -> list[tuple[Description, HeadRecord]]:
    """Describe the `credited` heads and the others that the model needs, and test each description.

    `agrees` says whether the model gives the program's answers.
    """
    chooser = HeadChooser(splits.selection, agrees, credited)
    chosen = [chooser.describe(x)[0] for x in track(chooser.heads, "Describing heads", progress)]
    if not chosen:
        return []
    test = Replacer(splits.test, agrees)
    test.watch(chooser.heads)
    return [(x, measure(x, test)) for x in chosen]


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
    settings = (settings or Settings()).sized(loaded)
    bound = framed(loaded, (vocab, None), score, where, None, task, inputs, settings)
    records = [dict(x) for _, x in described(split_inputs(bound, settings), agrees=False)]
    return pd.DataFrame(records, columns=[*HeadRecord.model_fields])
