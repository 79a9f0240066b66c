"""Describing heads: each is chosen on the selection split, and measured on the test split."""

import pandas as pd

from circuitmatch.arguments import checked
from circuitmatch.data.inputs import Sequences
from circuitmatch.errors import InputError
from circuitmatch.experiment.framing import Names, framed
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import Splits, split_inputs
from circuitmatch.heads.choosing import HeadChooser, Leads
from circuitmatch.heads.description import Description
from circuitmatch.heads.measuring import measure
from circuitmatch.heads.readings import Reading
from circuitmatch.heads.replacing import Replacer
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent, track
from circuitmatch.records.heads import NOT_DESCRIBED, HeadRecord
from circuitmatch.sites import Site
from circuitmatch.tasks import Task


def described(
    splits: Splits, agrees: bool, leads: Leads | None = None, progress: Progress = silent
) -> list[tuple[Description, HeadRecord]]:
    """Describe the heads that the model needs, and test each description.

    `agrees` says whether the model gives the program's answers.
    """
    return _tested(HeadChooser(splits.selection, agrees, leads), splits, agrees, progress)


def readings(splits: Splits) -> dict[Site, tuple[Reading, ...]] | None:
    """Return what each head that the model needs is shown to read, if they could all be tried."""
    chooser = HeadChooser(splits.selection, agrees=True)
    if chooser.left_out or not chooser.tried_all:
        return None
    return {
        x.head: () if record.reads == NOT_DESCRIBED else x.readings
        for x, record in _tested(chooser, splits, True, silent, with_cargo=False)
    }


def _tested(
    chooser: HeadChooser, splits: Splits, agrees: bool, progress: Progress, with_cargo: bool = True
) -> list[tuple[Description, HeadRecord]]:
    teams = track(chooser.teams, "Describing heads", progress)
    groups = [x for team in teams for x in chooser.describe(team, with_cargo)]
    if not groups:
        return []
    test = Replacer(splits.test, agrees)
    test.watch(chooser.heads)
    found = [x for y in groups for x in zip(y.descriptions, measure(y, test), strict=True)]
    return sorted(found, key=lambda x: x[0].head)


@checked
def describe_heads(
    model: Source,
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    vocab: Names = None,
    score: str | None = None,
    where: str | None = None,
    settings: Settings | None = None,
    classes: Names = None,
) -> pd.DataFrame:
    """Say what each needed head does, with no program to compare it with.

    Each head is replaced by a fitted operation, and the model must keep its own answers.

    Parameters
    ----------
    model, task, inputs, settings
        As for `analyze`.
    vocab, score, where, classes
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
    settings = (settings or Settings()).sized(loaded)
    bound = framed(loaded, (vocab, classes), score, where, None, task, inputs, settings)
    splits = split_inputs(bound, settings)
    chooser = HeadChooser(splits.selection, agrees=False)
    if not chooser.tried_all:
        raise InputError("the model is too large to try each head; analyze it with a program")
    records = [dict(x) for _, x in _tested(chooser, splits, False, silent)]
    return pd.DataFrame(records, columns=[*HeadRecord.model_fields])
